"""Advice on a fault of the fork, limited to what can work for this dataset."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ..forensics.handles import Handle
from .finding import Finding

OURS_ADVICE = (
    "Unless the traceback ends in a signal handler of yours, this is a bug in steadyloader: please report "
    "it. torch's own loader will not have it."
)
TESTED_CURE = (
    "Start workers in a clean interpreter: --clean-start, or clean_start=True. "
    "That is the cure that was just tested."
)
_FAULTS_OF_THE_FORK = ("fork-native-crash", "fork-deadlock", "fork-error", "shared-handle")
_MAY_HIDE_A_HANDLE = ("every-sample-fails", "unknown", "slow-sample")
_UNTESTED = (
    "Create threads, locks and clients on first use in the worker, not before the fork. "
    "If it loads with num_workers=0, the fork is the cause."
)


def may_involve_a_handle(finding: Finding) -> bool:
    is_suspect = finding.cause in (*_FAULTS_OF_THE_FORK, *_MAY_HIDE_A_HANDLE)
    has_begun = "python_stack" in finding.evidence and finding.evidence.get("stage") != "starting"
    return is_suspect and has_begun and finding.advice in (None, TESTED_CURE)


def with_handles(finding: Finding, handles: Sequence[Handle]) -> Finding:
    """Return the finding with advice that names the handles which were made before the fork.

    `handles` are those that the failing code may have used, the likeliest first.
    """
    if finding.cause in _MAY_HIDE_A_HANDLE:
        handles = [handle for handle in handles if handle.is_in_use]
    if not handles:
        is_untested = finding.advice is None and finding.cause in _FAULTS_OF_THE_FORK[:2]
        return dataclasses.replace(finding, advice=_UNTESTED) if is_untested else finding
    first = handles[0]
    named = ", ".join(f"{handle.path} ({handle.kind})" for handle in handles[:3])
    advice = f"{named} was made before the fork, and cannot be pickled either. "
    if len(handles) > 1:
        advice = f"These were made before the fork, and cannot be pickled either: {named}. "
    advice += "Create it on first use in the worker instead."
    if finding.cause in _MAY_HIDE_A_HANDLE:
        advice = (
            f"If it loads with num_workers=0, the fork is the cause: {advice} Otherwise, mend what is shown."
        )
    return with_fix(dataclasses.replace(finding, advice=advice), first.path, first.kind)


def with_fix(finding: Finding, path: str, kind: str) -> Finding:
    name = path.rpartition(".")[2].partition("[")[0].lstrip("_") or "handle"
    lines = [
        f"self._{name}s = {{}}  # in __init__, in place of self.{name}; close any that it needs itself",
        "@property",
        f"def {name}(self):",
        f"    if os.getpid() not in self._{name}s:  # keep the trainer's: freeing it here can hang",
        f"        self._{name}s[os.getpid()] = ...  # make the {kind} here",
        f"    return self._{name}s[os.getpid()]",
    ]
    return dataclasses.replace(finding, evidence=finding.evidence | {"handle": path, "fix": lines})
