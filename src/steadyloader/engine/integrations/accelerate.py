"""Make Accelerate's `save_state` and `load_state` resume exactly, on every rank.

With `use_stateful_dataloader`, a loader goes on from its place by itself. Otherwise that is the script's job,
and it may well skip batches in its own loop. So there the place is used only to serve `skip_first_batches`.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from ... import options
from ...diagnosis import resumes
from ...report.console import warn
from . import loops, rank_files, skipping
from .hooks import wrap
from .points import Loaded
from .rank_files import RankState
from .readings import Reading, reading_of
from .torchdata import extra_key
from .trainer_state import TrainerState

Original = Callable[..., Any]


def hook(package: str) -> None:
    loaders = importlib.import_module(f"{package}.data_loader")
    accelerator = importlib.import_module(f"{package}.accelerator")
    wrap(
        {
            (loaders.DataLoaderAdapter, "_update_state_dict"): _before_a_fetch,
            (loaders.DataLoaderAdapter, "state_dict"): _state_dict,
            (loaders.DataLoaderAdapter, "load_state_dict"): _load_state_dict,
            (loaders.DataLoaderShard, "__iter__"): _iterate,
            (loaders.DataLoaderDispatcher, "__iter__"): _iterate,
            (accelerator.Accelerator, "prepare_data_loader"): _prepare,
            (accelerator.Accelerator, "backward"): _backward,
            (accelerator, "save_accelerator_state"): _save,
            (accelerator, "load_accelerator_state"): _load,
        }
    )


# The prepared loader


def _prepare(original: Original, *arguments: Any, **keywords: Any) -> Any:
    prepared = original(*arguments, **keywords)
    reading_of(prepared)  # the script may only ever read what `skip_first_batches` makes of it
    return prepared


def _before_a_fetch(original: Original, prepared: Any) -> None:
    reading = reading_of(prepared)
    if reading and reading.fetching:
        reading.fetching.before_a_fetch(prepared)
    else:
        original(prepared)


def _state_dict(original: Original, prepared: Any) -> Any:
    reading = reading_of(prepared)
    point = reading and reading.now(prepared)
    return point.note.write() if point else original(prepared)


def _load_state_dict(original: Original, prepared: Any, state_dict: Any) -> None:
    reading = reading_of(prepared)
    original(prepared, state_dict)
    if reading:
        reading.has_been_given(prepared, state_dict)


def _iterate(original: Original, prepared: Any) -> Iterator[Any]:
    reading = reading_of(prepared)
    if reading is None:
        batches: Iterator[Any] = original(prepared)
        return batches
    if (source := skipping.source_of(prepared)) is not None:
        return skipping.batches_of(original, prepared, source)
    return reading.whole_epoch(prepared, original(prepared))


def _backward(original: Original, *arguments: Any, **keywords: Any) -> Any:
    loops.count_a_backward_pass()
    return original(*arguments, **keywords)


# The checkpoint


def _arguments_of(function: Original, *arguments: Any, **keywords: Any) -> dict[str, Any]:
    return dict(inspect.signature(function).bind(*arguments, **keywords).arguments)


def _followed(dataloaders: list[Any]) -> list[tuple[Any, Reading]]:
    return [(prepared, reading) for prepared in dataloaders if (reading := reading_of(prepared))]


def _checkpoint_id(folder: str, rank: int) -> int:
    with contextlib.suppress(OSError):
        return xxhash.xxh3_64_intdigest(Path(folder, f"random_states_{rank}.pkl").read_bytes()) >> 1
    return 0


def _save(original: Original, *arguments: Any, **keywords: Any) -> Any:
    given = _arguments_of(original, *arguments, **keywords)
    followed = _followed(given["dataloaders"])
    with contextlib.ExitStack() as stack:
        for prepared, reading in followed:
            reading.has_met_a_checkpoint = True
            stack.enter_context(_as_torchdata_alone_would_save_it(prepared))
        result = original(*arguments, **keywords)

    def take_state() -> RankState:
        points = [reading.now(prepared) for prepared, reading in followed]
        return RankState(points, TrainerState.now([prepared.base_dataloader for prepared, _ in followed]))

    if followed:
        folder = given["output_dir"]
        rank_files.save(folder, take_state, _checkpoint_id(folder, given["process_index"]))
    return result


@contextlib.contextmanager
def _as_torchdata_alone_would_save_it(prepared: Any) -> Iterator[None]:
    """All ranks write the one `dl_state_dict.bin` at once, which is torn if their states differ in size."""
    is_stateful = prepared.use_stateful_dataloader
    state = prepared.state_dict() if is_stateful else {}
    prepared.state_dict = lambda: {name: value for name, value in state.items() if name != extra_key.NAME}
    prepared.use_stateful_dataloader &= sys.modules["accelerate"].PartialState().is_local_main_process
    try:
        yield
    finally:
        prepared.use_stateful_dataloader = is_stateful
        del prepared.state_dict


def _load(original: Original, *arguments: Any, **keywords: Any) -> Any:
    given = _arguments_of(original, *arguments, **keywords)
    followed = _followed(given["dataloaders"])
    # A run that goes back to a checkpoint, as after a bad step, gets new batches as it does without us.
    is_a_rollback = any(reading.has_met_a_checkpoint and reading.loop for _, reading in followed)
    result = original(*arguments, **keywords)
    if not given["dataloaders"] and options.is_resumable():
        warn(resumes.NO_PREPARED_LOADER)
    if is_a_rollback or not followed:
        return result
    folder, bases = given["input_dir"], [prepared.base_dataloader for prepared, _ in followed]
    checkpoint_id = _checkpoint_id(folder, given["process_index"])
    state = rank_files.load(folder, bases, checkpoint_id, given.get("load_kwargs") or {})
    for number, (prepared, reading) in enumerate(followed):
        reading.has_met_a_checkpoint = True
        reading.load(None)
        if state and (point := state.points[number]):
            reading.load(Loaded(point, state.trainer, number))
            prepared.iteration = point.skipping.sources_iteration if point.skipping else point.iteration
    return result
