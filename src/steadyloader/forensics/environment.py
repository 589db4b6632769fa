"""What a maintainer would ask about the process that reports."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import shutil
import sys
import time
from collections.abc import Mapping
from typing import Any

from .._version import __version__
from ..report.redaction import redact
from ..system import memory, proc
from ..system.platforms import IS_LINUX, usable_processors

if IS_LINUX:
    import resource

_LIBRARIES = (
    "torch", "torchvision", "torchaudio", "numpy", "PIL", "cv2", "h5py", "lmdb", "av", "decord", "polars",
    "pyarrow", "numba", "sklearn", "tokenizers", "datasets", "transformers", "accelerate", "lightning",
    "albumentations", "monai",
)  # fmt: skip
_VARIABLES = (
    "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_THREADING_LAYER",
    "KMP_DUPLICATE_LIB_OK", "NUMBA_THREADING_LAYER", "POLARS_MAX_THREADS", "RAYON_NUM_THREADS",
    "TOKENIZERS_PARALLELISM", "CUDA_VISIBLE_DEVICES", "LD_PRELOAD", "MALLOC_ARENA_MAX", "PYTHONHASHSEED",
    "RANK", "LOCAL_RANK", "WORLD_SIZE", "SLURM_JOB_ID", "SLURM_PROCID", "TORCHELASTIC_RUN_ID",
)  # fmt: skip
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID", "TORCHELASTIC_RUN_ID")
_THREAD_POOL = re.compile(
    r"lib(gomp|omp|iomp|tbb|mkl_rt|blis|(scipy_)?openblas|arrow\.)|cv2\.|_?polars|tokenizers\.|(omp|tbb)pool|cygrpc"
)
_FRESH_SECONDS = 10

_latest: tuple[tuple[int, float], dict[str, Any]] | None = None


def describe_environment() -> dict[str, Any]:
    """Return the `environment` of an incident in this process.

    Incidents that come in a burst share one record.
    """
    global _latest
    moment = (os.getpid(), time.monotonic() // _FRESH_SECONDS)
    if _latest is None or _latest[0] != moment:
        _latest = moment, _gather(os.getpid())
    return _latest[1] | _from_variables(os.environ) | own_rank()


def own_rank() -> dict[str, int | None]:
    """Return this process's `rank` and `world_size`, or None for what is not known."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return {"rank": distributed.get_rank(), "world_size": distributed.get_world_size()}
    return _rank_in(os.environ)


def environment_of(pid: int) -> dict[str, Any]:
    """Return as much of an incident's `environment` as can be seen of another process on this machine."""
    return _gather(pid) | _from_variables(proc.environment(pid) if proc.is_alive(pid) else os.environ)


def _gather(pid: int) -> dict[str, Any]:
    modules = {name: vars(module) for name in _LIBRARIES if (module := sys.modules.get(name))}
    libraries = {os.path.basename(mapping.path) for mapping in proc.mappings(pid)}
    return {
        "host": platform.node(),
        "pid": pid,
        "system": " ".join([platform.system(), platform.release(), platform.machine()]),
        "versions": {
            "python": platform.python_version(),
            "steadyloader": __version__,
            **{name: str(names["__version__"]) for name, names in modules.items() if "__version__" in names},
        },
        "thread_pools": sorted(filter(_THREAD_POOL.match, libraries)),
        "limits": _limits(),
    }


def _rank_in(environment: Mapping[str, str]) -> dict[str, int | None]:
    def number(*names: str) -> int | None:
        return next((int(text) for name in names if (text := environment.get(name, "")).isdecimal()), None)

    return {"rank": number("RANK", "SLURM_PROCID"), "world_size": number("WORLD_SIZE", "SLURM_NTASKS")}


def _from_variables(environment: Mapping[str, str]) -> dict[str, Any]:
    return {
        **_rank_in(environment),
        "job": next((environment[name] for name in _JOB_VARIABLES if environment.get(name)), None),
        "variables": redact({name: environment[name] for name in _VARIABLES if name in environment}),
    }


def _limits() -> dict[str, Any]:
    limits: dict[str, Any] = {"cpus": usable_processors(), "recursion": sys.getrecursionlimit()}
    if not IS_LINUX:
        return limits
    limits["open_files"] = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    limits["stack"] = resource.getrlimit(resource.RLIMIT_STACK)[0]
    if room := memory.room():
        limits["memory"] = room.limit
    with contextlib.suppress(OSError):
        limits["dev_shm"] = shutil.disk_usage("/dev/shm").total
    return limits
