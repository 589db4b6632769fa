"""For each cause, the command that would confirm it or rule it out."""

from __future__ import annotations

from typing import NamedTuple

from ...system.platforms import IS_LINUX


class Step(NamedTuple):
    """A command to run next, and what it would show."""

    command: str
    shows: str


_RUN = "steadyloader run train.py"
_SCAN = "steadyloader scan train.py"
_CLEAN_START = "steadyloader run --clean-start train.py"
_DOCTOR = "steadyloader doctor"

_ON_LINUX_ONLY = ("host-oom", "ipc-files-removed", "tmpdir-unusable", "shm-exhausted", "fd-exhausted")
_GENERAL = Step(_RUN, "reports the sample, the stacks and a tested verdict")
_STEPS = {
    cause: step
    for causes, step in {
        "native-crash-on-sample bad-sample": Step(_SCAN, "lists every sample that fails"),
        "every-sample-fails": Step(_SCAN, "stops early if nothing loads"),
        "hang-on-sample slow-sample": Step(
            "steadyloader run --sample-timeout 60 train.py", "names the sample and where it waits"
        ),
        "retry-recursion": Step(_RUN, "shows the swallowed error"),
        "collate-mismatch": Step(_SCAN, "lists the samples with odd shapes"),
        "unpicklable-batch": Step(_RUN, "names the sample and the object"),
        "fork-native-crash fork-deadlock spawn-main-import": Step(_CLEAN_START, "works if this is the cause"),
        "spawn-unpicklable": Step(_CLEAN_START, "works, or names the attribute that does not pickle"),
        "fork-error": Step(_RUN, "tests whether the sample loads without a fork"),
        "storage-outage": Step(_SCAN, "shows whether the samples load now"),
        "empty-dataset": Step(
            "python -m pdb -c continue train.py", "stops at the error, to look at the dataset"
        ),
        "empty-share": Step("python train.py", "with fewer workers, no longer says so"),
        "daemon-parent": Step("python train.py", "works if it is started directly, not from a pool"),
        "tmpdir-unusable": Step("TMPDIR=/tmp python train.py", "works if this is the cause"),
        "shared-handle": Step(_RUN, "gives each worker its own offset in read-only files"),
        "shm-exhausted": Step(_DOCTOR, "shows the size of /dev/shm; run it where the job runs"),
        "mapped-file-truncated": Step(_RUN, "names the file that the fault lies in"),
        "ipc-files-removed": Step("loginctl show-user $USER -p Linger", "`no` lets systemd remove them"),
        "fd-exhausted": Step(_DOCTOR, "shows the descriptor limit"),
        "host-oom": Step("dmesg -T | grep -i 'killed process'", "shows whether the kernel killed it"),
        "memory-growth": Step(_RUN, "says whose memory is growing"),
        "binary-mismatch": Step(_DOCTOR, "lists known bad versions and clashing runtimes"),
        "inherited-iterator loader-lifecycle-bug": Step(_RUN, "does not use that code of torch's"),
        "debugger-interference": Step("python train.py", "passes without the debugger if this is the cause"),
        "external-signal": Step(_RUN, "tells a worker's death from outside from a lack of memory"),
        "rank-desync": Step("steadyloader run -- torchrun ...", "reports a stuck worker, if there is one"),
        "collective-timeout": Step("steadyloader run -- torchrun ...", "names a rank that is inside next()"),
        "trainer-crash": Step(_RUN, "gives the Python and native stacks of the process that crashes"),
    }.items()
    for cause in causes.split()
}


def next_step(cause: str, is_windows: bool = False) -> Step:
    step = _STEPS.get(cause, _GENERAL)
    if (is_windows or not IS_LINUX) and cause in _ON_LINUX_ONLY:
        return _GENERAL
    return step
