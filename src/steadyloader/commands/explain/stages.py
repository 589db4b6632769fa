"""The suspects for a traceback through torch's loader whose error is not a known one, by its stage."""

from __future__ import annotations

from ...forensics import wordings as said
from . import advice, deaths, sample_errors
from .lead import Lead
from .rules import Rule, Suspect, at, blame, decide, is_cut_short, says, unless
from .tracebacks import Stage, Traceback
from .transcript import A_MESSAGE, Hit


def leads(traceback: Traceback) -> list[Lead]:
    """Return the suspects for a log in which no other rule has found anything."""
    return decide(_BY_STAGE, traceback)


def _where(traceback: Traceback) -> str:
    """Return a sentence that says at which stage the error came."""
    if traceback.errors:
        return f"The error came while {traceback.stage.doing}."
    return f"The error came while {traceback.stage.doing}, but the log stops before it."


def _signs_of_an_exit(traceback: Traceback) -> list[Hit]:
    """Return the hits of the two places from which torch raises only when a worker has ended."""
    log = traceback.log
    if in_handler := log.find(said.SIGCHLD_HANDLER):
        return in_handler
    return [hit for hit in log.find(said.EMPTY_QUEUE) if log.around(hit, said.CHAINED, A_MESSAGE)]


def _of_an_exit(traceback: Traceback) -> list[Lead]:
    return deaths.unexplained_exit(traceback.log, _signs_of_an_exit(traceback)[-1:])


def _fails_twice(traceback: Traceback) -> bool:
    """Say whether one error came while another was being handled."""
    return bool(traceback.log.find(said.CHAINED, traceback.start))


_NOT_REBUILT = "The TypeError is torch's own: it called the exception's class with a message alone."
_ONE = Suspect("bad-sample", "It fits if other samples load.")
_EMPTY = Suspect("empty-dataset", "It fits on the first batch; drop_last can leave none.")
_USED_UP = Suspect("unknown", _where, advice=advice.EXHAUSTED)

_BY_STAGE = (
    # The rules for deaths have seen these, and have blamed something outside the loader.
    Rule([says(said.WORKER_SIGNALLED, said.WORKER_GONE)], blame()),
    Rule([_signs_of_an_exit], _of_an_exit),
    Rule(
        [at(Stage.BATCH), says(said.REBUILD_FAILED)],
        blame(
            Suspect("unknown", _NOT_REBUILT, advice=advice.HIDDEN_ERROR),
            Suspect("every-sample-fails", "It fits if no batch had loaded."),
            _ONE,
        ),
    ),
    Rule([at(Stage.SAMPLE, Stage.BATCH), is_cut_short], blame(Suspect("every-sample-fails", _where), _ONE)),
    Rule([at(Stage.SAMPLE, Stage.BATCH)], sample_errors.leads),
    Rule(
        [at(Stage.COLLATE)],
        blame(Suspect("collate-mismatch", _where), Suspect("collate-failure", "It may be that function's.")),
    ),
    Rule(
        [at(Stage.PIN), says(said.OVERLAPPING)],
        blame(Suspect("unknown", _where, advice=advice.OVERLAPPING)),
    ),
    Rule([at(Stage.PIN)], blame(Suspect("unknown", _where, advice=advice.PINNING))),
    # A loop that restarts its loader and fails again at once had no batch to give.
    Rule([says(said.STOP_ITERATION), _fails_twice], blame(_EMPTY, _USED_UP)),
    Rule([says(said.STOP_ITERATION)], blame(_USED_UP, _EMPTY)),
    Rule(
        [at(Stage.SHUTDOWN)],
        blame(Suspect("loader-lifecycle-bug", _where), Suspect("unknown", "A worker may have died first.")),
    ),
    Rule(
        [at(Stage.BUILD, Stage.SAMPLER, Stage.ITERATE), says(said.NO_LENGTH)],
        blame(Suspect("unknown", _where, "likely", advice.NO_LENGTH)),
    ),
    Rule(
        [at(Stage.BUILD, Stage.SAMPLER), unless(is_cut_short)],
        blame(Suspect("unknown", _where, advice=advice.IN_THE_TRAINER)),
    ),
    Rule([], blame(Suspect("unknown", _where))),
)
