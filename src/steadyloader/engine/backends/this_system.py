"""The one place where the backend for worker processes is chosen."""

from __future__ import annotations

from typing import Any

from ...forensics.stalls import WaitHistory
from ...options import Options
from ...system.platforms import IS_LINUX
from ..protocol import WorkerConfig
from .processes.backend import ProcessBackend

if IS_LINUX:
    from .linux.backend import LinuxBackend
else:
    from .portable.backend import PortableBackend


def new_backend(config: WorkerConfig, context: Any, options: Options, waits: WaitHistory) -> ProcessBackend:
    kind = LinuxBackend if IS_LINUX else PortableBackend
    return kind(config, context, options, waits)
