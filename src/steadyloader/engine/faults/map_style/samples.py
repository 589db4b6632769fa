"""The samples of a batch under suspicion, and the trials that tell the suspect from the others."""

from __future__ import annotations

import dataclasses
from typing import Any

from ....diagnosis import deaths
from ....forensics.evidence import NOT_TRIED, Death, Draws, ExitReason, Result, Trial
from ....transport.unpacking import pack_index
from ...core.schedule import Task
from ...protocol import FetchOverrides, Reply, SamplesLoaded, overrides_of
from ...state.snapshots import States, WorkerState
from ..experiments.runner import MOST_OTHERS, SECONDS_FOR_REPEATS, Experiments
from ..experiments.trials import FORKS_TO_TRUST, Fault, Trials
from ..recovery import Parts

_OTHERS_THAT_MAY_HANG = 3
_KEYS_FROM_EACH_BATCH = 64


class BatchSamples:
    """The samples of one task, among those of the other tasks."""

    def __init__(self, parts: Parts, task: Task) -> None:
        self._spec, self._schedule, self._task = parts.config.spec, parts.schedule, task
        self.keys = self._keys_of(task)
        """By slot, with the substitutes."""

    def _keys_of(self, task: Task) -> list[Any]:
        return self._spec.keys_by_slot(task.index, overrides_of(task).substitute_keys) or []

    def other_keys(self) -> list[Any]:
        """Return keys from all the tasks. Those that have loaded come last."""
        own = self._task
        tasks = sorted([own, *self._schedule.tasks], key=lambda t: t.answer is not None and t is not own)
        return [key for task in tasks for key in self._keys_of(task)[:_KEYS_FROM_EACH_BATCH]]

    def try_others(self, experiments: Experiments, death: Death) -> Trial:
        slot = death.position.slot
        if slot and self._spec.policy == "raise":  # the worker would have stopped at a failure
            return Trial(Result.LOADS, "the samples before it in its batch load", witness=(self.keys[0],))
        limit = _OTHERS_THAT_MAY_HANG if death.reason in deaths.HANGS else MOST_OTHERS
        return experiments.try_others(self.keys[slot], self.other_keys(), limit)

    def try_alone(self, experiments: Experiments, death: Death) -> Trial:
        slot = death.position.slot
        batch_size = len(self._spec.keys_by_slot(self._task.index) or ())
        if not 0 < slot < batch_size or death.reason is ExitReason.TIMED_OUT:
            return NOT_TRIED
        its_turn = self._states_before(experiments, slot)
        redrawn = (0,) * overrides_of(self._task).redrawn.count(slot)
        alone = self._on_keys(experiments, self.keys[slot : slot + 1], FetchOverrides(redrawn=redrawn))
        if its_turn:
            alone.state = WorkerState(its_turn)
        as_the_first = dataclasses.replace(death, position=death.position._replace(slot=0))
        trial = Trials(alone, Fault.of_death(as_the_first, alone)).while_it(
            Result.LOADS, FORKS_TO_TRUST, "a worker that loads it alone", SECONDS_FOR_REPEATS
        )
        if alone.opened_files is not None:
            experiments.opened_files = alone.opened_files
        if its_turn:
            return trial._replace(draws=Draws(its_turn))
        if trial.result is Result.LOADS:  # it may need the very random numbers that its turn gives it
            return NOT_TRIED
        return trial

    def _states_before(self, experiments: Experiments, slot: int) -> States | None:
        """Return the states in which the samples before a slot leave the generators, if those load."""
        overrides = overrides_of(self._task)
        left_out = frozenset(earlier for earlier in overrides.crashing_slots if earlier < slot)
        earlier = self._on_keys(experiments, self.keys[:slot], overrides._replace(crashing_slots=left_out))
        reply = earlier.run(earlier.load_of_batch(one_at_a_time=True))
        if isinstance(reply, Reply) and type(reply.content) is SamplesLoaded:
            return reply.changed_states
        return None

    def _on_keys(self, experiments: Experiments, keys: list[Any], overrides: FetchOverrides) -> Experiments:
        task = dataclasses.replace(self._task, index=pack_index(keys), overrides=overrides)
        return dataclasses.replace(experiments, task=task)
