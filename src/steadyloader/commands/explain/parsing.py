"""Find a log's tracebacks from inside the loader, and their stages. Nothing here names a cause."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

from ...forensics import wordings as said
from ...forensics.clues import Clue, squash
from . import frames
from .cut_off import may_hide_the_loader
from .tracebacks import Stage, Traceback, Tracebacks
from .transcript import A_MESSAGE, Hit, Transcript

# In letters and digits.
_A_PATH = 60
_A_FEW_FRAMES = 800
_A_LONG_TRACEBACK = 20_000

# The first that has a frame in the traceback is the stage, so inner ones come before those that call them.
_FRAMES_OF_STAGES: dict[Stage, tuple[Clue, ...]] = {
    Stage.PIN: (said.CAUGHT_PINNING, frames.PINNING),
    Stage.SEND: (frames.FEEDER,),
    Stage.RECEIVE: (frames.RECEIVING,),
    Stage.WORKER_INIT: (frames.WORKER_INIT,),
    Stage.COLLATE: (frames.COLLATE,),
    Stage.SAMPLE: (frames.GETITEM, frames.FETCH),
    Stage.BATCH: (said.CAUGHT, frames.WORKER_LOOP, frames.RERAISE),
    Stage.SHUTDOWN: (frames.SHUTDOWN,),
    Stage.WAIT: (frames.WAITING, frames.PIN_LOOP),
    Stage.SAMPLER: (frames.SAMPLER,),
    Stage.START: (frames.EPOCH_START, frames.SPAWNING, frames.FORKING),
    Stage.BUILD: (frames.BUILDING,),
}
_FRAMES_OF_A_WORKER = (said.CAUGHT, frames.WORKER_LOOP, frames.FEEDER, frames.RERAISE)
_INTERRUPTIONS = (said.INTERRUPT, said.WORKER_SIGNALLED, said.WORKER_GONE, said.LOADER_TIMEOUT)


class _Error(NamedTuple):
    """A line that names an exception."""

    line: Hit
    is_chained_to_next: bool
    is_interruption: bool
    """Whether it is Ctrl-C, a worker's death or a timeout, for which the frames above it are not to blame."""
    announces_pinning: bool
    """Whether torch only says here that the pin-memory thread's traceback follows."""


def parse(log: Transcript) -> Tracebacks:
    """Return what the log's tracebacks show of the loader."""
    errors = _errors(log)
    in_users_code = _in_users_code(log, errors)
    fragment = None if in_users_code else _fragment(log)
    return Tracebacks(in_users_code, fragment, _through_loader(log, errors))


# Exceptions


def _errors(log: Transcript) -> list[_Error]:
    """Return the log's exceptions, without the lines in which torch announces a worker's traceback."""
    errors = []
    for line in log.exceptions:
        is_wrapped = "tracebackmostrecent" in squash(line.text)  # as torch before 1.2 does it
        if is_wrapped or log.within(line, said.CAUGHT):
            continue
        error = _Error(
            line,
            is_chained_to_next=bool(log.find(said.CHAINED, line.end, line.end + A_MESSAGE)),
            is_interruption=log.within(line, *_INTERRUPTIONS),
            announces_pinning=log.within(line, said.CAUGHT_PINNING),
        )
        errors.append(error)
    return errors


def _chain_after(frame: Hit, errors: Iterable[_Error]) -> list[_Error]:
    """Return the exception that ends this frame's traceback, and those that are chained to it."""
    chain = []
    reached = frame.end
    for error in errors:
        if error.line.start < frame.end:
            continue
        if error.line.start > reached + _A_LONG_TRACEBACK:
            break
        chain.append(error)
        if not error.is_chained_to_next:
            break
        reached = error.line.end
    return chain


# Tracebacks from the user's code


def _in_users_code(log: Transcript, errors: list[_Error]) -> list[Traceback]:
    """Return the first and the last traceback from the dataset, the collate function or `worker_init_fn`."""
    in_worker = log.find(said.CAUGHT) or log.find(frames.WORKER_LOOP)
    entries = in_worker or _entries_without_workers(log)
    found: list[Traceback] = []
    for entry in entries[:1] + entries[-1:]:
        if found and entry.start < found[-1].end:
            continue
        chain = _chain_after(entry, errors)
        # Without torch's word for it, a stack may have been printed for Ctrl-C or as a dump.
        if not log.find(said.CAUGHT) and not _was_raised_under(log, entry, chain):
            continue
        own = [error.line for error in itertools.takewhile(lambda error: not error.is_interruption, chain)]
        if own:
            end = own[-1].end + A_MESSAGE
        else:
            end = entry.end + _A_LONG_TRACEBACK
        traceback = Traceback(log, entry.start, end, Stage.SAMPLE, own, own[-1:], bool(in_worker))
        found.append(_placed(traceback))
    return found


def _entries_without_workers(log: Transcript) -> list[Hit]:
    """Return the frames at which a loader in the trainer goes into the user's code."""
    if fetching := log.find(frames.FETCH):
        return fetching
    if log.find(frames.LOADER):
        return log.find(frames.COLLATE) or log.find(frames.GETITEM)
    return log.find(frames.DEFAULT_COLLATE)


def _was_raised_under(log: Transcript, entry: Hit, chain: list[_Error]) -> bool:
    """Say whether the chain comes from the code under this frame, and not from a wait for a batch."""
    if not chain or any(error.is_interruption for error in chain):
        return False
    return not log.find(frames.WAITING, entry.end, chain[0].line.start)


def _placed(traceback: Traceback) -> Traceback:
    """Return a traceback from the user's code with its stage, and with the lines that show that stage."""
    error = traceback.errors[-1:]
    evidence = [*traceback.find(said.CAUGHT)[:1], *error]
    if setup := traceback.find(frames.WORKER_INIT) or traceback.log.find(said.NO_FETCHER):
        return traceback._replace(stage=Stage.WORKER_INIT, evidence=[setup[0], *evidence])
    collate = traceback.find(frames.COLLATE)
    dataset = traceback.find(frames.GETITEM)
    # A dataset may call a collate function itself.
    if collate and not (dataset and dataset[0].start < collate[0].start):
        return traceback._replace(stage=Stage.COLLATE, evidence=[collate[-1], *error])
    if dataset:
        return traceback._replace(stage=Stage.SAMPLE, evidence=evidence, dataset_frame=dataset[-1])
    if traceback.says(said.UNEQUAL_SIZES):
        return traceback._replace(stage=Stage.COLLATE, evidence=evidence)
    return traceback._replace(stage=Stage.SAMPLE, evidence=evidence)


def _fragment(log: Transcript) -> Traceback | None:
    """Return the log's last error, if it may be the end of a traceback from the user's code.

    The paste may hold its last line alone, perhaps without the error's type.
    """
    if log.exceptions:
        error = log.exceptions[-1]
    elif log.is_excerpt:
        error = log.everything()
    else:
        return None
    start = max(error.start - _A_FEW_FRAMES, 0)
    fragment = Traceback(log, start, error.end + A_MESSAGE, Stage.SAMPLE, [error], [error])
    if log.find(said.NO_FETCHER):
        return _placed(fragment)
    has_frames = bool(log.find(frames.ANY))
    if fragment.says(said.UNCOLLATABLE) or fragment.says(said.UNEQUAL_BATCH):
        return fragment._replace(stage=Stage.COLLATE)
    if fragment.says(said.UNEQUAL_SIZES) and not has_frames:
        return fragment._replace(stage=Stage.COLLATE)
    # Only the frames of this error's own traceback say where it was raised.
    top = log.exceptions[-2].end if len(log.exceptions) > 1 else 0
    if log.find(frames.MODEL, top, error.start):
        return None
    if collate := log.find(frames.COLLATE, max(top, start), error.start):
        return fragment._replace(stage=Stage.COLLATE, evidence=[collate[-1], error])
    for frame in reversed(log.find(frames.GETITEM, max(top, error.start - _A_LONG_TRACEBACK), error.start)):
        if not log.before(frame, frames.CONTAINER, _A_PATH):
            return fragment._replace(evidence=[frame, error], dataset_frame=frame)
    is_cut = may_hide_the_loader(log)
    if is_cut and not fragment.find(frames.PREPARING):
        for frame in log.find(frames.DATA_LIBRARY, max(top, start), error.start)[-1:]:
            named = fragment.says(said.DATA_FILE)[:1]
            return fragment._replace(evidence=[error, *named], dataset_frame=frame)
    return fragment if is_cut or fragment.find(frames.DATA_CODE) else None


# Any traceback through torch's loader


def _through_loader(log: Transcript, errors: list[_Error]) -> Traceback | None:
    """Return a worker's own traceback if there is one, and otherwise the first through torch's loader."""
    caught = log.find(said.CAUGHT)
    entries = caught or log.find(said.CAUGHT_PINNING) or log.find(frames.THROUGH_LOADER)
    if not entries:
        return None
    entry = entries[0]
    chain = _chain_after(entry, (error for error in errors if not error.announces_pinning))
    last = [error.line for error in chain[-1:]]
    end_of_frames = last[0].start if last else entry.end + _A_LONG_TRACEBACK
    stage, frame = _stage(log, entry, end_of_frames)
    has_workers_frames = any(log.find(clue, entry.start, end_of_frames) for clue in _FRAMES_OF_A_WORKER)
    return Traceback(
        log,
        start=frame.start,
        end=last[0].end + A_MESSAGE if last else frame.start,
        stage=stage,
        errors=last,
        evidence=[frame, *last],
        in_worker=has_workers_frames and stage is not Stage.PIN,
        worker=_worker_id(log, entry) if caught else None,
    )


def _stage(log: Transcript, entry: Hit, end: int) -> tuple[Stage, Hit]:
    """Return the innermost stage that has a frame between `entry` and `end`, and that frame."""
    for stage, clues in _FRAMES_OF_STAGES.items():
        for clue in clues:
            if hits := log.find(clue, entry.start, end):
                return stage, hits[-1]
    return Stage.ITERATE, entry


def _worker_id(log: Transcript, caught: Hit) -> int | None:
    # From these lines only: the transcript has no line ends, so the number could run on into another.
    written = "".join(log.lines[index].text for index in caught.lines)
    found = re.search(r"workerprocess(\d{1,4})", squash(written))
    return int(found[1]) if found else None
