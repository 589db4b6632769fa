"""Leave the last recipes for the launcher, for as long as the loop may be at work on their batches."""

from __future__ import annotations

import functools
import marshal
import os
import sys
import time
import weakref
from multiprocessing import util
from typing import Any

from ...forensics import launcher_link
from ...forensics.recipe_ring import MARSHAL_VERSION, RecipeRing
from ...system.signal_handlers import suppress_faults
from ..state.generators import only_global
from ..state.snapshots import States
from .lines import Recipe
from .loops import Loop, is_reading_ahead
from .recent import KEPT

_MOST_START_BYTES = 64 << 10
_LONGEST_MESSAGE = 2000


class Steps:
    """Whether a step has passed on one of a loader's batches in this process."""

    has_passed = False


class InHand:
    """One epoch's entries in the ring.

    Each has the epoch's line, how many batches to name if it is the last (0 in the very first step), the
    recipe, and the states that its stream was opened with. The first and the last are marshalled once.
    """

    def __init__(self, ring: RecipeRing, epoch_line: dict[str, Any], steps: Steps) -> None:
        self._ring, self._owner = ring, ring.new_owner()
        self._epoch, self._steps = marshal.dumps(epoch_line, MARSHAL_VERSION), steps
        self._loop = Loop()
        self._to_name = KEPT if steps.has_passed else 0
        self._starts: dict[int | None, tuple[States, bytes]] = {}
        self._is_exhausted = False
        _living.add(self)
        _tell_how_it_ends(os.getpid())

    def add(self, recipe: Recipe, start_states: States | None) -> None:
        loop = self._loop
        if not loop.has_come_round:
            loop.note_fetch()
            self._steps.has_passed |= loop.has_come_round
            if self._steps.has_passed:
                self._to_name = KEPT + loop.batches_per_step - 1
        start = None if start_states is None else self._marshalled(recipe[1], start_states)
        if self._ring.put(self._owner, (self._epoch, self._to_name, recipe, start)):
            return
        smaller = (*recipe[:-1], only_global(recipe[-1]))
        if not self._ring.put(self._owner, (self._epoch, self._to_name, smaller, start)):
            self.clear()  # or the earlier ones would pass for the last

    def _marshalled(self, worker: int | None, states: States) -> bytes:
        known = self._starts.get(worker)
        if known is None or known[0] is not states:
            is_small = sum(map(len, states.values())) <= _MOST_START_BYTES
            kept = states if is_small else only_global(states)
            known = self._starts[worker] = states, marshal.dumps(kept, MARSHAL_VERSION)
        return known[1]

    def clear(self) -> None:
        self._ring.clear(self._owner)

    def on_exhaustion(self) -> None:
        """Take the entries out, unless whoever has found the end has a batch left for the loop."""
        self._is_exhausted = True
        if not is_reading_ahead():
            self.clear()

    def on_exit(self, error: BaseException | None) -> None:
        """Take the entries out if the iterator has outlived its loop, as a persistent one does."""
        is_in_the_loop = None if error is None else self._loop.is_where_it_arose(error)
        if is_in_the_loop is False or (is_in_the_loop is None and self._is_exhausted):
            self.clear()

    def on_drop(self) -> None:
        """Keep the entries only if the iterator is dropped because the job is failing."""
        _living.discard(self)
        if not self._loop.is_ended_by_an_error():
            self.clear()


_living: weakref.WeakSet[InHand] = weakref.WeakSet()


@functools.cache
def _tell_how_it_ends(pid: int) -> None:
    # Unlike atexit, this also runs in a child of multiprocessing, while its exception is still at hand.
    util.Finalize(None, _tell_of_the_end, exitpriority=100)


def _tell_of_the_end() -> None:
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    if isinstance(error, SystemExit):  # with which torch.multiprocessing.spawn follows an exception
        error = error.__context__
    for in_hand in list(_living):
        with suppress_faults():
            in_hand.on_exit(error)
    ending: dict[str, Any] = {"at": time.monotonic()}
    if error is not None:
        with suppress_faults():
            ending["error"] = {"type": type(error).__name__, "message": str(error)[:_LONGEST_MESSAGE]}
    launcher_link.tell(ending=ending)
