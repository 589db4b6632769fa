"""The random state in which a sample was loaded, which a report needs for `replay`."""

from __future__ import annotations

import dataclasses

from ...diagnosis.finding import Finding
from ...forensics.evidence import Draws
from ..core.schedule import Task
from ..protocol import WorkerConfig, overrides_of
from ..state.generators import Generators
from ..state.snapshots import States, WorkerState


def with_draws(
    finding: Finding, config: WorkerConfig, task: Task | None, state: WorkerState, epoch: int
) -> Finding:
    """Add them to a finding on a sample of a task, which its worker began in `state`."""
    if finding.draws or finding.slot is None or task is None:
        return finding
    if config.spec.loads_by_index:
        draws = _in_a_batch(config, task, state, finding.slot)
    elif stream := state.stream_in(epoch):
        draws = Draws(stream.start_states, (), (stream.mark.batches, stream.mark.digest))
    else:
        draws = Draws(_states_of(config, state))
    return dataclasses.replace(finding, draws=draws)


def _in_a_batch(config: WorkerConfig, task: Task, state: WorkerState, slot: int) -> Draws:
    left_out = overrides_of(task).crashing_slots
    loaded_before = tuple(earlier for earlier in range(slot) if earlier not in left_out)
    if task.seed is None:
        return Draws(_states_of(config, state), loaded_before)
    return Draws(Generators(config.spec.roots).states_after_seeding(task.seed), loaded_before)


def _states_of(config: WorkerConfig, state: WorkerState) -> States:
    if state.states or config.worker_init_fn is not None:
        return state.states
    owned = Generators(config.spec.roots).owned  # a new worker has the trainer's copies
    return {path: held.generator.capture() for path, held in owned.items()}
