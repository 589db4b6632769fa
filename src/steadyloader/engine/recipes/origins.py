"""How a batch that is being handed over was made: by a worker, or by the trainer itself."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import Subset

from ...dataset import indices
from ...report.console import carry_on
from ...transport.unpacking import BUILTIN, unpack_index
from ..backends.inline import Loading
from ..core.schedule import Task
from ..fetch_spec import FetchSpec
from ..protocol import overrides_of
from ..state.fingerprint import LEAST_DETAIL, Fingerprint, fingerprint_of_attributes
from ..state.generators import Generators
from ..state.snapshots import Span, States
from ..worker.fetcher import Fetcher
from ..worker.map_fetcher import MapFetcher
from ..worker.stream_fetcher import StreamFetcher
from . import keys
from .lines import Keys, More

Samples = tuple[int | None, Keys, More]
"""A batch's worker, its keys, and more."""
Making = tuple[Fingerprint, States, States, States | None]
"""A batch's fingerprint, the generators before it and after it, and those that its stream was opened with."""

_NOTHING: Any = {}


class Origin(abc.ABC):
    """The source of one iterator's batches."""

    def __init__(self, spec: FetchSpec) -> None:
        self._dataset, self._keys_in = spec.dataset, spec.keys_in
        self._is_a_subset = isinstance(spec.dataset, Subset)
        self._is_a_stream = not spec.loads_by_index

    @abc.abstractmethod
    def samples(self, task: Task) -> Samples:
        """Say which samples the task's batch holds. It is called for every batch, and must be quick."""

    @abc.abstractmethod
    def making(self, task: Task) -> Making:
        """Return the rest of the batch's recipe."""

    def _stored(self, index: Any, substitutes: list[Any], more: More) -> tuple[list[Any], More]:
        """Return the stored keys, and add what they meant just now: a Subset may be split anew."""
        if excluded := getattr(index, "excluded", 0):
            more["excluded"] = excluded
        plain, of_its_type = keys.as_plain(index)
        by_slot = self._keys_in(plain)
        if "slots" in more:
            more["size"] = len(by_slot)
            by_slot += substitutes
        if self._is_a_subset:
            inner = indices.innermost(self._dataset, by_slot)
            more["indices"] = inner if keys.are_stored_as_they_are(inner) else list(map(indices.plain, inner))
        return keys.stored(by_slot), more | of_its_type


class FromWorkers(Origin):
    """Workers, whose replies have brought all that is needed."""

    def __init__(self, spec: FetchSpec, wants_plain_keys: bool) -> None:
        """With `wants_plain_keys`, an index stays packed only if any Python can unpickle it."""
        super().__init__(spec)
        self._wants_plain_keys = wants_plain_keys

    def samples(self, task: Task) -> Samples:
        contents = task.answer.contents  # type: ignore[union-attr]
        if self._is_a_stream:
            return task.worker, [], _as_more(contents)
        is_usual = contents is None and not self._is_a_subset
        if is_usual and (task.index.endswith(BUILTIN) or not self._wants_plain_keys):
            return task.worker, task.index, _NOTHING
        if contents is None:
            return task.worker, *self._stored(unpack_index(task.index), [], {})
        overrides = overrides_of(task)
        more = {
            "slots": contents.slots,
            "crashing": sorted(overrides.crashing_slots),
            "redrawn": list(overrides.redrawn),
        }
        substitutes = [key for page in overrides.substitute_keys for key in unpack_index(page)]
        return task.worker, *self._stored(unpack_index(task.index), substitutes, more)

    def making(self, task: Task) -> Making:
        answer = task.answer
        assert answer is not None
        state = answer.state
        if stream := state.stream:
            return stream.fingerprint, _NOTHING, _NOTHING, stream.start_states
        if mended := answer.contents:
            return mended.fingerprint, mended.states_before, state.states, None
        last = state.last
        if last is None or last.packed_index is not task.index:
            return (), _NOTHING, _NOTHING, None
        return last.fingerprint, last.states_before, state.states, None


class FromTheTrainer(Origin):
    """The trainer's own loading. Its last batch is always the one that is being handed over."""

    _making: Making = ((), _NOTHING, _NOTHING, None)

    def __init__(
        self, spec: FetchSpec, loading: Loading, generators: Generators | None, start_states: States | None
    ) -> None:
        """`generators` is None if no recipe is wanted. A stream's epoch began in `start_states`."""
        super().__init__(spec)
        self._loading, self._generators, self._start_states = loading, generators, start_states
        self._is_batched = spec.auto_collation
        self.detail = 8 * LEAST_DETAIL
        self.position = 0
        """That of a stream's next item."""

    def watching(self, fetch: Callable[[], Any], index: Any, fetcher: Fetcher) -> Any:
        """Return what `fetch` does, and note what it takes to make that batch again."""
        self._making = FromTheTrainer._making
        before = self._captured()
        batch = fetch()
        after = self._captured()
        if before is not None and after is not None:
            fingerprint = fingerprint_of_attributes(batch, self.detail)
            self._making = fingerprint, before, after, self._start_states
        if self._is_a_stream and self._generators:
            self._generators.batch_made()
        return batch

    def _captured(self) -> States | None:
        try:
            return self._generators.capture() if self._generators else None
        except Exception as error:
            carry_on("noting a batch's random states", error)
            return None

    def samples(self, task: Task) -> Samples:
        fetcher, index = self._loading.fetcher, task.index
        if isinstance(fetcher, StreamFetcher):
            _, count, item_keys = fetcher.span
            self.position += count
            return None, [], _as_more((self.position - count, count, item_keys))
        assert isinstance(fetcher, MapFetcher)
        if self._is_batched and not _can_be_read_again(index):
            return None, [], _NOTHING
        if fetcher.slots is not None:
            substitutes = list(self._loading.context_of(index).keys or ())[len(self._keys_in(index)) :]
            return None, *self._stored(index, substitutes, {"slots": list(fetcher.slots)})
        if self._generators or self._is_a_subset:
            return None, *self._stored(index, [], {})
        return None, (_safe_from_reuse(index),), _NOTHING

    def making(self, task: Task) -> Making:
        return self._making


def _can_be_read_again(index: Any) -> bool:
    """Say whether a batch's keys are still there after it has been loaded, as a generator's are not."""
    return isinstance(index, list | tuple | range | torch.Tensor) or keys.is_an_array(index)


def _safe_from_reuse(index: Any) -> Any:
    """Copy a tensor or an array, which a sampler may fill anew. A list is a copy already."""
    if isinstance(index, torch.Tensor):
        return index.clone()
    return index.copy() if keys.is_an_array(index) else index


def _as_more(span: Span) -> More:
    position, count, item_keys = span
    if item_keys:
        return {"position": position, "count": count, "item_keys": item_keys}
    return {"position": position, "count": count}
