"""The suspects for an exception from the dataset, the collate function or `worker_init_fn`."""

from __future__ import annotations

from collections.abc import Sequence

from ...forensics import wordings as said
from . import advice, frames, sample_errors
from .lead import Lead
from .rules import Rule, Suspect, at, blame, decide, is_cut_short, says, shows, with_message
from .tracebacks import Stage, Traceback, Tracebacks
from .transcript import Hit


def leads(tracebacks: Tracebacks, explained: Sequence[Hit]) -> list[Lead]:
    """Return the suspects for each traceback that holds none of the lines whose cause is already known."""
    found = []
    for traceback in tracebacks.in_users_code:
        if not any(traceback.start <= hit.start < traceback.end for hit in explained):
            found += decide(_WHOLE, traceback)
    if tracebacks.fragment and not explained:
        found += decide(_FRAGMENT, tracebacks.fragment)
    return found


def _of_collation(traceback: Traceback) -> list[Lead]:
    return decide(_COLLATION, traceback)


def _of_a_samples_fragment(fragment: Traceback) -> list[Lead]:
    """Judge an error that may be a dataset's, though nothing in the log shows that a loader was running."""
    if known := sample_errors.by_message(fragment):
        return known
    has_context = fragment.log.is_excerpt or bool(fragment.log.find(frames.ANY))
    if fragment.dataset_frame or (has_context and fragment.says(said.OF_SAMPLES)):
        return [lead._replace(confidence="possible") for lead in sample_errors.by_timing(fragment)]
    return []


_NOT_STACKED = "The samples of one batch could not be stacked."
_UNDER_COLLATE = "The error was raised under the collate function."
_CUT_UNDER_COLLATE = "The error was raised under the collate function, but the log stops before its message."
_UNLIKE = "torch's collate function met samples with different keys or types."
_ONLY_SOME = "It fits if only some samples hold that value, such as None for an unreadable file."

_COLLATION = (
    Rule(
        [says(said.UNEQUAL_SIZES)],
        blame(Suspect("collate-mismatch", _NOT_STACKED, "proved"), quote=with_message(said.UNEQUAL_SIZES)),
    ),
    Rule(
        [says(said.UNEQUAL_PARTS, said.UNEQUAL_BATCH)],
        blame(Suspect("collate-mismatch", _NOT_STACKED, "likely")),
    ),
    Rule([says(said.DECODER)], sample_errors.by_message),
    Rule(
        [is_cut_short],
        blame(
            Suspect("collate-mismatch", _CUT_UNDER_COLLATE),
            Suspect("collate-failure", "The function may be at fault."),
        ),
    ),
    Rule(
        [shows(frames.DEFAULT_COLLATE), says(said.UNEQUAL_KINDS)],
        blame(Suspect("collate-mismatch", _UNLIKE, "likely"), Suspect("collate-failure", _UNDER_COLLATE)),
    ),
    Rule(
        [says(said.UNCOLLATABLE)],
        blame(
            Suspect("collate-failure", _UNDER_COLLATE, "likely", advice.UNCOLLATABLE),
            Suspect("bad-sample", _ONLY_SOME),
        ),
    ),
    Rule([], blame(Suspect("collate-failure", _UNDER_COLLATE, "likely"))),
)

_IN_SETUP = Suspect("worker-init-failure", "The error came before the worker reached a sample.", "likely")
_WHOLE = (
    Rule([at(Stage.WORKER_INIT)], blame(_IN_SETUP)),
    Rule([at(Stage.COLLATE)], _of_collation),
    Rule([at(Stage.SAMPLE)], sample_errors.leads),
)
_FRAGMENT = (Rule([at(Stage.SAMPLE)], _of_a_samples_fragment), *_WHOLE)
