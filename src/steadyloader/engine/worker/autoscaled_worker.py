"""The worker of a map-style dataset under autoscale, which seeds every generator anew for each batch.

A dataset that seeds generators itself on first use would make each worker's first batch depend on the
worker. So a worker first loads a sample and throws it away; in a ConcatDataset, one of each member.
It does so in every epoch, since a dataset that needs none in one may seed itself in the next.
"""

from __future__ import annotations

import time
from typing import Any

from ... import torch_private
from ...dataset import indices
from ...diagnosis import checks
from ...forensics.evidence import CHECKING, Check
from ...forensics.progress import CPU_NS, IS_READY, LONGEST_NS, MADE, SERIAL, WALL_NS, WARM_UPS
from ...system.platforms import IS_LINUX
from ...system.signal_handlers import suppress_faults
from ...transport.unpacking import unpack_index
from ..protocol import BatchRequest, FetchOverrides
from ..state.snapshots import MadeBatch, States, Witness
from .map_worker import MapWorker
from .replacement_check import ReplacementCheck, make_again

if IS_LINUX:
    import resource

_MOST_MEMBERS = 32
"""Warm up at most this many members of a ConcatDataset. Each warm-up loads part of a batch twice."""


class AutoscaledWorker(MapWorker):
    """A worker that can make any batch, from its index and its seed alone. It tells what each costs."""

    _epoch = -1

    def serve(self) -> None:
        self._progress.cells[IS_READY] = 1
        super().serve()

    def _answer(self, request: BatchRequest) -> None:
        """Make the batch, and add what it cost to the counts in the progress page."""
        self._began: tuple[int, int] | None = None
        super()._answer(request)
        if self._began and not request.overrides:
            cells = self._progress.cells
            wall, cpu = self._began
            cells[CPU_NS] += _cpu_ns() - cpu
            cells[WALL_NS] += self._ended - wall
            cells[LONGEST_NS] = max(cells[LONGEST_NS], self._ended - wall)
            cells[MADE] += 1

    def _prepare_for(self, request: BatchRequest) -> None:
        """Make any check or warm-up that is due, and seed the generators for this batch."""
        overrides, seed = request.overrides, request.seed or 0
        if request.epoch != self._epoch:  # it may seed itself in each
            self._epoch = request.epoch
            self._used: set[int] = set()
            self._members = min(len(indices.member_ids(self._spec.dataset)) or 1, _MOST_MEMBERS)
        last = request.recheck
        if last is None and not self._has_taken_over:
            last = self._inherited.last
        if last and self._config.is_training and self._may_load_twice:
            self._progress.cells[SERIAL] = CHECKING
            self._check = self._checked(last, is_a_recheck=request.recheck is not None)
            self._progress.cells[SERIAL] = request.serial
            self._progress.cells[WARM_UPS] += 1
        elif self._is_replacement and not self._has_taken_over:
            self._check = checks.NO_BATCH if self._may_load_twice else checks.NOT_LOADED_TWICE
        self._has_taken_over = True
        self._use_new_members(request.packed_index, seed, overrides)
        self._states = self._seed(seed)
        if overrides and overrides.start_states:
            self._restore(overrides.start_states)
        self._began = time.monotonic_ns(), _cpu_ns()

    def _checked(self, last: MadeBatch, is_a_recheck: bool) -> Check:
        """Make another worker's batch `last` again, and say how the two compare."""
        if last.epoch != self._epoch:
            return Check("unchecked", "the last batch was another epoch's")
        fetcher = self._new_fetcher()
        if not is_a_recheck:
            return ReplacementCheck(self._spec, fetcher, self._inherited, self._prepare).run(self._epoch)
        check = make_again(last, fetcher, self._prepare)
        if check.outcome == "verified":  # once is not enough: two workers' counters can be equal
            return make_again(last, fetcher, self._prepare)
        return check

    def _prepare(self, batch: MadeBatch | Witness) -> States:
        """Warm up and seed for a batch that is to be made again. Returns the generators' states."""
        self._progress.cells[WARM_UPS] += 1
        self._use_new_members(batch.packed_index, batch.seed or 0, None)
        return self._seed(batch.seed or 0)

    def _seed(self, seed: int) -> States:
        self._generators.seed(seed)
        torch_private.set_worker_seed(seed)
        return self._generators.capture()

    def _use_new_members(self, packed_index: bytes, seed: int, overrides: FetchOverrides | None) -> None:
        """Warm up the members that this batch is the first to use, by loading its samples up to theirs."""
        if len(self._used) >= self._members:
            return
        index = unpack_index(packed_index)
        overrides = overrides or FetchOverrides()
        keys = self._spec.keys_in(index)
        slots = [slot for slot in range(len(keys)) if slot not in overrides.crashing_slots]
        if new := [slot for slot in slots if self._is_first_use(keys[slot])]:
            # From the batch's start, with its random numbers: with others a sample might crash in vain.
            self._seed(seed)
            rest = overrides.crashing_slots | frozenset(range(new[-1] + 1, len(keys)))
            with suppress_faults():  # the real attempt will meet the same
                self._new_fetcher().rehearse(index, overrides._replace(crashing_slots=rest))
            self._generators.search()
            self._progress.cells[WARM_UPS] += 1

    def _is_first_use(self, key: Any) -> bool:
        """Say whether the member that holds `key` is new in this epoch, and count it as used."""
        member, before = 0, len(self._used)
        with suppress_faults():  # a subclass may take keys of its own kind
            member = id(indices.member_with(self._spec.dataset, key))
        if before < self._members:
            self._used.add(member)
        return len(self._used) > before

    def _changed_states(self) -> States:
        """Note when the batch was done, and report states only in an experiment, which goes on from them."""
        self._ended = time.monotonic_ns()
        return {} if self._config.is_training else super()._changed_states()


def _cpu_ns() -> int:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time_ns() + int((children.ru_utime + children.ru_stime) * 1e9)
