"""The one place where the launcher for `scan` and `replay` is chosen."""

from typing import TYPE_CHECKING

from ...system.platforms import IS_LINUX

if TYPE_CHECKING or IS_LINUX:
    from .launcher import Launcher
else:
    from .portable import Launcher

__all__ = ["Launcher"]
