"""Hook into the frameworks that this process has imported. Imports no torch, and no framework.

A framework cannot use a loader before that has been built, so building one is the moment to look.
"""

from __future__ import annotations

import importlib
import re
import sys
from typing import NamedTuple

from ...report.console import warn
from ...report.redaction import printable


class Framework(NamedTuple):
    """A framework, and the module of this package whose `hook` makes it resume exactly."""

    name: str
    package: str
    module: str
    """Once this is imported, so is all that the hooks need."""
    least_version: tuple[int, ...]
    integration: str


LIGHTNING_VERSION, ACCELERATE_VERSION, TRANSFORMERS_VERSION = (2, 2), (1, 3), (4, 57)
ACCELERATE = Framework("Accelerate", "accelerate", "accelerate.accelerator", ACCELERATE_VERSION, "accelerate")
FRAMEWORKS = (
    Framework("Lightning", "lightning.pytorch", "lightning.pytorch", LIGHTNING_VERSION, "lightning"),
    Framework("Lightning", "pytorch_lightning", "pytorch_lightning", LIGHTNING_VERSION, "lightning"),
    ACCELERATE,
    Framework("transformers", "transformers", "transformers.trainer", TRANSFORMERS_VERSION, "transformers"),
)

_joined: set[Framework] = set()


def join(frameworks: tuple[Framework, ...] = FRAMEWORKS) -> None:
    for framework in frameworks:
        if framework not in _joined and _is_imported(framework.module):
            _joined.add(framework)
            _hook_into(framework)


def _is_imported(name: str) -> bool:
    module = sys.modules.get(name)
    return module is not None and not getattr(module.__spec__, "_initializing", False)


def _hook_into(framework: Framework) -> None:
    version = str(getattr(sys.modules[framework.package], "__version__", ""))
    if tuple(map(int, re.findall(r"\d+", version))) < framework.least_version:
        least = ".".join(map(str, framework.least_version))
        obstacle = f"an exact resume needs {framework.name} {least} or later, and this is {version}"
    else:
        try:
            importlib.import_module(f"{__package__}.{framework.integration}").hook(framework.package)
        except (ImportError, AttributeError) as error:
            obstacle = f"{framework.name} {version} has changed inside ({error})"
        else:
            return
    warn(printable(f"{obstacle}, so its checkpoints may not bring the loader back to its place"))
