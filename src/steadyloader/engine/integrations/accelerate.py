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

from ... import torch_private
from ..reporting.loader_record import keeps_its_place
from ..resume.checkpointer import checkpointer_of
from . import rank_files
from .hooks import wrap
from .rank_files import RankState
from .readings import Loaded, Reading, all_prepared, is_dispatcher, reading_of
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
            (accelerator, "save_accelerator_state"): _save,
            (accelerator, "load_accelerator_state"): _load,
        }
    )


# The prepared loader


def _before_a_fetch(original: Original, prepared: Any) -> None:
    if reading := reading_of(prepared):
        reading.before_a_fetch(prepared)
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
    if (source := _source_of(prepared)) is not None:
        return _skipping(original, prepared, source)
    loaded = reading.loaded
    if loaded and keeps_its_place(prepared.base_dataloader) and not loaded.point.is_over:
        loaded = None  # the script has not asked to skip, so it expects a whole epoch
    return reading.follow(prepared, original(prepared), loaded)


def _skipper_in(prepared: Any) -> Any:
    samplers = (prepared.batch_sampler, prepared.sampler)
    return next((each for each in samplers if type(each).__name__ == "SkipBatchSampler"), None)


def _source_of(prepared: Any) -> Any:
    """Return the loader from which `skip_first_batches` has made this one, if it has."""
    if "_is_accelerate_prepared" in vars(prepared):
        return None
    skipper = _skipper_in(prepared)
    for other in all_prepared():
        if "_is_accelerate_prepared" not in vars(other) or not keeps_its_place(other.base_dataloader):
            continue
        if skipper is None:
            is_its_source = (
                other.dataset is prepared.dataset and other._dataset_kind == torch_private.STREAM_KIND
            )
        else:
            is_its_source = (
                skipper.batch_sampler is other.batch_sampler or skipper.batch_sampler is other.sampler
            )
        if is_its_source and other.collate_fn is prepared.collate_fn:
            return other
    return None


def _skipping(original: Original, skipping: Any, source: Any) -> Iterator[Any]:
    """Give the batches of a loader that skips: from the checkpoint's place, if that is where it skips to."""
    own, reading, skipper = reading_of(skipping), reading_of(source), _skipper_in(skipping)
    assert own is not None and reading is not None
    loaded, count = reading.loaded, (skipping if skipper is None else skipper).skip_batches
    is_served = loaded is not None and loaded.is_reached_by_skipping(count)
    if is_dispatcher(skipping):  # whose ranks skip together
        is_served = all(sys.modules["accelerate.utils"].gather_object([is_served]))
    if not is_served:
        reading.give_way(own if skipper is None else None)
        yield from own.follow(skipping, original(skipping))
        return
    assert loaded is not None
    loaded.before_resuming()
    if loaded.point.is_over and count and not loaded.skips_across_epochs:
        return
    source.iteration = loaded.point.iteration
    checkpointer_of(source.base_dataloader).may_read_again = True
    yield from reading.follow(source, original(source), loaded)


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
        for prepared, _ in followed:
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
    result = original(*arguments, **keywords)
    if not followed:
        return result
    folder, bases = given["input_dir"], [prepared.base_dataloader for prepared, _ in followed]
    checkpoint_id = _checkpoint_id(folder, given["process_index"])
    state = rank_files.load(folder, bases, checkpoint_id, given.get("load_kwargs") or {})
    for number, (prepared, reading) in enumerate(followed):
        reading.loaded = None
        if state and (point := state.points[number]):
            reading.loaded, prepared.iteration = Loaded(point, state.trainer, number), point.iteration
    return result
