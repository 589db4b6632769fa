"""The verdict on an exception, from experiments on its sample."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Protocol

from ..forensics import wordings
from ..forensics.clues import Clue
from ..forensics.evidence import Caught, Result, Trial
from ..report.incident import Confidence
from .cures import TESTED_CURE
from .finding import SAMPLE, Finding


class Trials(Protocol):
    """The experiments on one sample. Each runs when it is asked for."""

    has_other_workers: bool

    @property
    def is_forked(self) -> bool: ...

    @property
    def is_clean_start(self) -> bool: ...

    def alone(self) -> Trial:
        """Load the sample in new workers, while the others are idle."""

    def others(self) -> Trial: ...
    def clean(self) -> Trial: ...
    def again(self) -> Trial:
        """Load the sample in new workers once more, after the clean interpreter.

        The storage may have come back.
        """


def _says(error: Caught, *clues: Clue) -> bool:
    """Say whether the error, or one that led to it, has one of these wordings.

    Lines of code, which are indented, do not count.
    """
    messages = [line[:2000] for line in error.traceback.splitlines() if not line.startswith(" ")]
    return any(clue.is_in("\n".join(messages[-20:])) for clue in clues)


def suggests_sharing(error: Caught) -> bool:
    return _says(error, wordings.SHARED_STATE, wordings.DAMAGED_ARCHIVE)


def is_doubtful(error: Caught) -> bool:
    """Whether its wording is known from faults that are not the sample's."""
    return suggests_sharing(error) or _says(error, wordings.NOT_FORK_SAFE)


def _finding(cause: str, confidence: Confidence, summary: str, error: Caught, *trials: Trial) -> Finding:
    tested = tuple(dict.fromkeys(trial.account for trial in trials if trial.account))
    evidence = {"stage": "sample"} | error.as_evidence()
    return Finding(cause, confidence, summary, evidence, tested, blames_sample=cause == "bad-sample")


def judge_shared(error: Caught, *trials: Trial) -> Finding:
    summary = f"Workers get in each other's way, and raise {error.type_name}; the data is intact"
    return _finding("shared-handle", "likely", summary, error, *trials)


def judge(error: Caught, trials: Trials) -> Finding:
    """Run the experiments that an error needs, and return the verdict. The caller adds the slot."""
    alone = trials.alone()
    if alone.result is Result.LOADS:
        return _loads_alone(error, trials, alone)
    raises = f"{SAMPLE} raises {error.type_name}"
    if alone.result is Result.INCONCLUSIVE:
        return _finding("bad-sample", "likely", raises, error, alone)
    if not trials.is_forked:
        if trials.is_clean_start:
            untried = Trial(Result.INCONCLUSIVE, "a clean start lacks what the script has set in libraries")
            return _finding("bad-sample", "likely", raises, error, alone, untried)
        return _finding("bad-sample", "proved", raises, error, alone)
    clean = trials.clean()
    if clean.result is Result.FAILS:
        return _finding("bad-sample", "proved", raises, error, alone, clean)
    if clean.result is Result.LOADS:
        if (again := trials.again()).result is Result.LOADS:
            return _loads_alone(error, trials, again)
        return dataclasses.replace(_the_fork(error, "proved", alone, clean), advice=TESTED_CURE)
    is_the_handles = _says(error, wordings.SHARED_STATE) and trials.others().result is Result.FAILS
    if is_the_handles or _says(error, wordings.NOT_FORK_SAFE):
        return _the_fork(error, "likely", alone, clean, trials.others())
    return _finding("bad-sample", "likely", raises, error, alone, clean)


def _loads_alone(error: Caught, trials: Trials, alone: Trial) -> Finding:
    if "returned_none" in error.facts:  # perhaps for the random numbers of its turn, which are not known
        return _finding("bad-sample", "likely", f"{SAMPLE} gives None", error, alone)
    if trials.has_other_workers and suggests_sharing(error):
        return judge_shared(error, alone)
    return _finding("transient", "likely", f"{SAMPLE} raised {error.type_name}, then loaded", error, alone)


def _the_fork(error: Caught, confidence: Confidence, *trials: Trial) -> Finding:
    cause = "fork-error"
    if _says(error, wordings.SHARED_STATE):
        cause = "shared-handle"
    elif "Timeout" in error.type_name:  # a wait for a thread that the fork left behind
        cause, confidence = "fork-deadlock", "likely"
    effect = "give None" if "returned_none" in error.facts else f"raise {error.type_name}"
    summary = f"The fork is at fault, not the data: forked workers {effect}"
    return _finding(cause, confidence, summary, error, *trials)


def judge_recurring(transient: Finding) -> Finding:
    return dataclasses.replace(
        transient,
        cause="unknown",
        confidence="possible",
        summary=f"{SAMPLE} raises in each worker that makes its batch, but loads alone",
        advice="Look for what the samples before it leave behind, and for what the workers share.",
    )


def judge_lacking(error: Caught, settings: Sequence[str]) -> Finding:
    """Return the verdict on an error in a clean interpreter that lacks a library's settings."""
    summary = f"{SAMPLE} raises {error.type_name} in a clean interpreter, which lacks {settings[0]}"
    return _finding("clean-start-differs", "likely", summary, error)
