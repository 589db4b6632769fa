"""What an error from the dataset says about whose fault it is: one sample's, all of theirs, or the fork's."""

from __future__ import annotations

from ...forensics import wordings as said
from . import advice, frames
from .lead import Lead
from .rules import Outcome, Rule, Suspect, blame, decide, in_worker, says, shows, unless, with_message
from .tracebacks import Traceback
from .transcript import Hit


def leads(traceback: Traceback) -> list[Lead]:
    """Return the suspects for an error that came while a sample was loaded."""
    return by_message(traceback) or by_timing(traceback)


def by_message(traceback: Traceback) -> list[Lead]:
    """Return the causes to which the error's message points by itself, if there are any."""
    return decide(_BY_MESSAGE, traceback)


def by_timing(traceback: Traceback) -> list[Lead]:
    """Return the suspects for an error that says little, going by whether anything had loaded before it."""
    words = next((words for clue, words in _ADVICE if traceback.says(clue)), None)
    found = []
    for lead in decide(_BY_TIMING, traceback):
        if lead.cause in ("bad-sample", "every-sample-fails"):
            lead = lead._replace(advice=words)
        found.append(lead)
    return found


# By the message


def _may_be_forked(traceback: Traceback) -> bool:
    """Say whether a worker may have raised it. A whole stack can rule that out, but an excerpt cannot."""
    return traceback.in_worker or not traceback.log.find(frames.IN_PROCESS)


_LEFT_BY_FORK = "This error is typical of a client, a thread or an event loop that the fork left behind."
_OPENED_BEFORE_FORK = "This error is typical of a handle or connection that was opened before the fork."
_REJECTED = "An image or media decoder rejected what it was given."
_SHARED = Suspect(
    "shared-handle",
    "Workers that read through one handle get each other's bytes, even from a sound file.",
    only_if=[_may_be_forked],
)
_DAMAGED = Suspect("bad-sample", "The file may really be damaged.")

_BY_MESSAGE = (
    Rule(
        [says(said.NOT_FORK_SAFE), in_worker],
        blame(Suspect("fork-error", _LEFT_BY_FORK, "likely"), quote=with_message(said.NOT_FORK_SAFE)),
    ),
    Rule(
        [says(said.NOT_FORK_SAFE), _may_be_forked],
        blame(Suspect("fork-error", _LEFT_BY_FORK), quote=with_message(said.NOT_FORK_SAFE)),
    ),
    Rule(
        [says(said.SHARED_STATE), in_worker],
        blame(
            Suspect("shared-handle", _OPENED_BEFORE_FORK, "likely"),
            _DAMAGED,
            quote=with_message(said.SHARED_STATE),
        ),
    ),
    Rule(
        [says(said.SHARED_STATE)],
        blame(_SHARED, _DAMAGED, quote=with_message(said.SHARED_STATE)),
    ),
    Rule(
        [says(said.DAMAGED_ARCHIVE), shows(frames.STREAMED)],  # each worker opens its own shards
        blame(
            _DAMAGED,
            Suspect("transient", "A download that broke off looks the same."),
            quote=with_message(said.DAMAGED_ARCHIVE),
        ),
    ),
    Rule(
        [says(said.DAMAGED_ARCHIVE), says(said.SHORT_READ), unless(in_worker)],
        blame(_DAMAGED, _SHARED, quote=with_message(said.DAMAGED_ARCHIVE)),
    ),
    Rule(
        [says(said.DAMAGED_ARCHIVE)],
        blame(_SHARED, _DAMAGED, quote=with_message(said.DAMAGED_ARCHIVE)),
    ),
    Rule(
        [says(said.DECODER), in_worker, shows(frames.ARCHIVE)],
        blame(Suspect("bad-sample", _REJECTED, "likely"), _SHARED, quote=with_message(said.DECODER)),
    ),
    Rule(
        [says(said.DECODER), says(said.UNKNOWN_FORMAT)],
        blame(
            Suspect("bad-sample", _REJECTED, "likely"),
            Suspect("every-sample-fails", "The decoder may lack this format."),
            quote=with_message(said.DECODER),
        ),
    ),
    Rule(
        [says(said.DECODER), in_worker],
        blame(Suspect("bad-sample", _REJECTED, "proved"), quote=with_message(said.DECODER)),
    ),
    Rule(
        [says(said.DECODER)],
        blame(Suspect("bad-sample", _REJECTED, "likely"), quote=with_message(said.DECODER)),
    ),
    Rule(
        [says(said.WRONG_NUMPY)],
        blame(
            Suspect("binary-mismatch", "A library was built for another version of NumPy.", "likely"),
            quote=with_message(said.WRONG_NUMPY),
        ),
    ),
)


# By what had loaded before


def _progress(traceback: Traceback) -> list[Hit]:
    """Return the lines before the traceback that show training at work."""
    return traceback.log.find(said.PROGRESS, 0, traceback.start)


def _with_dataset(traceback: Traceback) -> list[Hit]:
    if traceback.dataset_frame:
        return [*traceback.evidence, traceback.dataset_frame]
    return list(traceback.evidence)


def _with_progress(traceback: Traceback) -> list[Hit]:
    return [_progress(traceback)[-1], *_with_dataset(traceback)]


def _blame_at_dataset(*suspects: Suspect) -> Outcome:
    """Name these suspects, and quote the dataset's frame too."""
    return blame(*suspects, quote=_with_dataset)


_ONE = Suspect("bad-sample", "It fits if other samples load.")
_EVERY = Suspect("every-sample-fails", "Nothing in the log shows that this loader gave a batch.")
_PASSING = Suspect("transient", "The storage or the network may have failed for a moment.")
_OUTAGE = Suspect("storage-outage", "The error is about the mount or the server, not about one file.")
_SHARED_CONNECTION = Suspect("shared-handle", "It fits if workers share a connection.", only_if=[in_worker])
_SHARED_FILE = Suspect(
    "shared-handle",
    "It fits if the file was opened before the fork.",
    only_if=[in_worker, says(said.DAMAGED_FILE)],
)
_AFTER_FIRST_BATCH = Suspect(
    "bad-sample",
    "The first batch comes from worker 0, so some samples had loaded before this error.",
    "likely",
)
_MISTAKE = Suspect(
    "every-sample-fails", "This kind of error comes from the code, whatever the sample.", "likely"
)
_ODD = Suspect("bad-sample", "This error depends on the sample's index, size or values.")
_NOT_INSTALLED = Suspect(
    "binary-mismatch", "The system's linker refused it.", "likely", advice.MISSING_LIBRARY
)

_BY_TIMING = (
    Rule([says(said.MISSING_LIBRARY)], _blame_at_dataset(_NOT_INSTALLED)),
    Rule([says(said.WEIGHTS_ONLY)], _blame_at_dataset(_MISTAKE)),
    Rule([says(said.OUTAGE)], _blame_at_dataset(_OUTAGE, _PASSING, _EVERY)),
    Rule([says(said.STORAGE)], _blame_at_dataset(_PASSING, _OUTAGE, _ONE, _EVERY, _SHARED_CONNECTION)),
    Rule([shows(said.CAUGHT_AFTER_FIRST_BATCH)], _blame_at_dataset(_AFTER_FIRST_BATCH, _SHARED_FILE)),
    Rule([says(said.CODE_MISTAKE)], _blame_at_dataset(_MISTAKE, _ONE)),
    Rule([says(said.WRONG_TYPE), unless(says(said.NOTHING_READ))], _blame_at_dataset(_MISTAKE, _ONE)),
    Rule(
        [_progress],
        blame(
            Suspect("bad-sample", "Training had made progress, so other samples load."),
            _SHARED_FILE,
            Suspect("every-sample-fails", "It fits if this was the first batch of another loader."),
            quote=_with_progress,
        ),
    ),
    Rule([says(said.ODD_SAMPLE, said.PAST_THE_END)], _blame_at_dataset(_ODD, _EVERY)),
    Rule([says(said.DAMAGED_FILE)], _blame_at_dataset(_ONE, _SHARED_FILE, _EVERY)),
    Rule(
        [
            says(said.DATA_FILE),
            unless(shows(frames.GETITEM)),
            unless(in_worker),
            unless(says(said.NOT_FOUND)),
        ],
        _blame_at_dataset(_ONE, _EVERY),
    ),
    Rule([], _blame_at_dataset(_EVERY, _ONE)),
)
_ADVICE = (
    (said.WEIGHTS_ONLY, advice.WEIGHTS_ONLY),
    (said.NOTHING_READ, advice.NOTHING_READ),
    (said.WRONG_TYPE, advice.WRONG_TYPE),
    (said.PAST_THE_END, advice.PAST_THE_END),
    (said.MISSING_ROW, advice.MISSING_ROW),
)
