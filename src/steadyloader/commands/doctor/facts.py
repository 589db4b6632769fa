"""Gather what `doctor` judges and compares, as plain data. Nothing here imports torch."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from importlib import metadata
from typing import Any

from ..._version import __version__
from ...report.redaction import environment_secrets, redact
from ...system.platforms import IS_LINUX
from . import importer

_IMPORT_SECONDS = 120
_PROCESSOR_FEATURES = ("sse4_2", "avx", "avx2", "fma", "avx512f", "avx512_bf16", "amx_tile", "asimd", "sve")
_BUILT_AGAINST_TORCH = ("torchvision", "torchaudio")


def gather() -> dict[str, Any]:
    imported = _import_in_a_child()
    packages = {
        _canonical(found.metadata["Name"] or ""): found for found in reversed(list(metadata.distributions()))
    }
    versions = {name: found.version for name, found in sorted(packages.items()) if name}
    versions |= {"python": platform.python_version(), "steadyloader": __version__}
    facts = {
        "host": platform.node(),
        "system": {
            "name": platform.system(),
            "kernel": platform.release(),
            "machine": platform.machine(),
            "libc": " ".join(platform.libc_ver()).strip(),
            "start_method": imported.get("start_method"),
        },
        "versions": versions | ({"torch": imported["torch"]} if imported.get("torch") else {}),
        "import_errors": imported["errors"],
        "built_for_torch": {
            name: match[1]
            for name in _BUILT_AGAINST_TORCH
            for requirement in (packages[name].requires or [] if name in packages else [])
            if (match := re.fullmatch(r"torch ?\(?==([\d.]+)\S*", requirement))
        },
        "libraries": _libraries(imported.get("libraries", [])),
        "unprotected_openmp": imported.get("unprotected_openmp", []),
        "limits": {},
        "variables": {},
        "evidence": {},
    }
    if IS_LINUX:
        _add_linux_facts(facts)
    return facts


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _import_in_a_child() -> dict[str, Any]:
    """Import the libraries in a child, and return what it finds.

    If one ends the child, try again without it.
    """
    errors: dict[str, str] = {}
    while True:
        with tempfile.TemporaryFile() as output:
            command = [sys.executable, "-m", importer.__name__, *errors]
            try:
                status = subprocess.call(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.DEVNULL,
                    timeout=_IMPORT_SECONDS,
                )
                ending = (
                    f"exited with code {status}" if status >= 0 else f"crashed ({signal.strsignal(-status)})"
                )
            except subprocess.TimeoutExpired:
                ending = f"had not finished after {_IMPORT_SECONDS} s"
            output.seek(0)
            news = [json.loads(line) for line in output if line.startswith(b'{"') and line.endswith(b"}\n")]
        errors |= {item["failed"]: item["error"] for item in news if "failed" in item}
        if not news or "importing" not in news[-1]:
            return {**(news[-1] if news else {}), "errors": redact(errors, environment_secrets())}
        errors[news[-1]["importing"]] = f"the import {ending}"


def _libraries(paths: list[str]) -> dict[str, list[str]]:
    """Return the copies of each library, by its name without version or wheel's hash.

    The size tells builds apart.
    """
    found: dict[str, list[str]] = {}
    for path in paths:
        file = os.path.basename(path)
        with contextlib.suppress(OSError):
            copy = f"{file} ({os.path.getsize(path):,} bytes)"
            found.setdefault(re.sub(r"(-[0-9a-f]{8}\b.*|[-.]\d.*)?(\.so.*)?$", "", file, count=1), []).append(
                copy
            )
    return {name: sorted(copies) for name, copies in sorted(found.items())}


def _add_linux_facts(facts: dict[str, Any]) -> None:
    import resource

    from ...forensics.environment import describe_environment
    from ...system import cgroups, kernel, memory
    from . import trial_crash

    around = describe_environment()
    limits = {name: value for name, value in around["limits"].items() if name != "recursion"}
    limits["open_files_hard"] = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    limits["address_space"] = resource.getrlimit(resource.RLIMIT_AS)[0]
    limits["cpu_quota"] = cgroups.cpu_quota(cgroups.own_cgroup("cpu"))
    limits["machine_memory"] = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cgroup = cgroups.own_cgroup()
    limits["memory"] = min([limits["machine_memory"], *((cgroup and cgroup.tightest()) or ())[:1]])
    limits["oom_kills_whole_group"] = memory.oom_kills_whole_group()
    limits["overcommit"] = kernel.overcommit_mode()
    features = kernel.processor_features()
    facts["system"]["processor"] = " ".join(name for name in _PROCESSOR_FEATURES if name in features)
    facts |= {"limits": limits, "variables": around["variables"], "evidence": trial_crash.layers()}
    facts["shows_private_memory"] = kernel.offers().private_memory
    with contextlib.suppress(OSError):
        facts["dev_shm_free"] = shutil.disk_usage("/dev/shm").free
