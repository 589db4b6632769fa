"""torchdata's StatefulDataLoader without workers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .... import torch_private
from ....options import Options
from ...iterators.in_process import InProcessIterator
from ...reporting.loader_record import record_of
from ...resume import state_format
from ...resume.identity import identity_of
from ...resume.sampler_tracker import SamplerPosition, SamplerState
from ...resume.state_format import LoaderState
from ...sampling.index_stream import IndexWatcher
from ...state.generators import Generators, only_global
from ...state.snapshots import States
from ...worker.dataset_state import is_stateful
from . import extra_key


class _SameShuffle(IndexWatcher):
    """A watcher that gives a sampler with no state its old generators.

    Otherwise torchdata would skip into another shuffle.
    """

    def __init__(self, generators: Generators, start: States) -> None:
        self._generators, self.start = generators, start
        self._has_begun = False
        self._trainers: States = {}

    def before_drawing(self, drawn: int) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        found = self._generators.capture()
        self._trainers = {name: state for name, state in only_global(found).items() if name in self.start}
        self.start = self.start or found
        self._generators.restore(self.start)

    def after_drawing(self, drawn: int) -> None:
        if self._trainers:
            self._generators.restore(self._trainers)
            self._trainers = {}


class InProcess(torch_private.BaseIterator):
    """An iterator in which torchdata's own keeps the state, and the engine's loads the batches."""

    def __init__(self, loader: Any, options: Options, theirs: Any, state: Mapping[str, Any] | None) -> None:
        self._identity = identity_of(loader)
        self._shuffle: _SameShuffle | None = None
        self._counters = record_of(loader).counters
        sampler = loader._index_sampler
        follows_a_shuffle = not (
            self._identity.is_stream or is_stateful(sampler) or is_stateful(theirs._sampler_iter)
        )
        extra = None
        if follows_a_shuffle and state and extra_key.NAME in state:
            extra = state_format.read(state[extra_key.NAME], self._identity.rank)
        if state:
            self._counters.next_batch = (extra and extra.next_batch) or theirs._num_yielded
        self._ours = InProcessIterator(loader, options, opened=theirs)
        self._theirs = theirs
        if not follows_a_shuffle:
            return
        start = extra.sampler.now.states if extra and extra.identity == self._identity else {}
        self._shuffle = _SameShuffle(Generators({"generator": loader.generator, "sampler": sampler}), start)
        self._ours.loading.indices.watchers.append(self._shuffle)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_theirs"), name)

    def __next__(self) -> Any:
        theirs, fetcher = self._theirs, self._ours.loading.fetcher
        try:
            batch = next(self._ours)
        except StopIteration:
            theirs._finished = True
            raise
        finally:
            if getattr(fetcher, "is_exhausted", False):
                theirs._dataset_fetcher.ended = True
        theirs._num_yielded += 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        return extra_key.added_to(*self.parts_of_state())

    def parts_of_state(self) -> tuple[dict[str, Any], LoaderState | None, bool]:
        """Return torchdata's state, the extra key's unwritten content, and whether a batch has been made."""
        theirs = dict(self._theirs.state_dict())
        if self._shuffle is None:
            return theirs, None, False
        start = self._shuffle.start
        sampler = SamplerPosition(SamplerState(start, {}))
        return theirs, LoaderState(self._identity, sampler, next_batch=self._counters.next_batch), bool(start)
