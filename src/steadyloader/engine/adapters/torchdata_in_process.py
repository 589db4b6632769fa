"""torchdata's StatefulDataLoader without workers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ... import torch_private
from ...options import Options
from ..resume import saved
from ..resume.identity import identity_of
from ..resume.sampler_place import SamplerMark, Snapshot
from ..resume.saved import Saved
from ..state.generators import Generators
from ..state.snapshots import States
from ..trainer.in_process import in_process_iterator
from ..worker.dataset_state import is_stateful
from . import extra_key


class _SameShuffle:
    """The iterator of a sampler that has no state, where torchdata would skip into another shuffle."""

    def __init__(self, indices: Iterator[Any], generators: Generators, start: States) -> None:
        self._indices, self._generators, self.start = indices, generators, start
        self._has_begun = False

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self._has_begun:
            return next(self._indices)
        generators, self._has_begun = self._generators, True
        found = generators.capture()
        spared = {name: found[name] for name in found.keys() & self.start.keys() - generators.owned.keys()}
        self.start = self.start or found
        generators.restore(self.start)
        try:
            return next(self._indices)
        finally:
            generators.restore(spared)


class InProcess(torch_private.BaseIterator):
    """torchdata's own iterator keeps the state, and the engine's loads the batches."""

    def __init__(self, loader: Any, options: Options, theirs: Any, state: Mapping[str, Any] | None) -> None:
        self._identity, self._shuffle = identity_of(loader), None
        sampler = loader._index_sampler
        if not (self._identity.is_stream or is_stateful(sampler) or is_stateful(theirs._sampler_iter)):
            extra = (
                saved.read(state[extra_key.NAME], self._identity.rank)
                if state and extra_key.NAME in state
                else None
            )
            start = extra.sampler.now.states if extra and extra.identity == self._identity else {}
            generators = Generators({"generator": loader.generator, "sampler": sampler})
            theirs._sampler_iter = self._shuffle = _SameShuffle(theirs._sampler_iter, generators, start)
        self._theirs, self._ours = theirs, in_process_iterator(loader, options, theirs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_theirs"), name)

    def __next__(self) -> Any:
        theirs, fetcher = self._theirs, self._ours._fetcher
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

    def parts_of_state(self) -> tuple[dict[str, Any], Saved | None, bool]:
        """Return torchdata's state, the extra key's unwritten content, and whether a batch has been made."""
        theirs = dict(self._theirs.state_dict())
        if self._shuffle is None:
            return theirs, None, False
        start = self._shuffle.start
        return theirs, Saved(self._identity, SamplerMark(Snapshot(start, {}))), bool(start)
