"""What becomes of a sample that ends its worker: it is left out, or given other random numbers."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence

from ....dataset import indices
from ....diagnosis import deaths
from ....diagnosis.finding import Finding
from ....forensics.evidence import Death, ExitReason, Result, Stage
from ...core.messages import Amend
from ...core.schedule import Task, WorkerQueue
from ...protocol import overrides_of
from ..experiments.runner import SECONDS_FOR_REPEATS
from ..experiments.trials import FORKS_TO_TRUST, Fault, Trials
from ..losses import Dismissal
from ..recovery import Parts
from .samples import BatchSamples

_REDRAWS = 3


@dataclasses.dataclass
class _Crashers:
    """The samples of one loader that have been found guilty, each with how it ended its worker, and why."""

    verdicts: dict[Hashable, tuple[ExitReason, Finding]] = dataclasses.field(default_factory=dict)


class CrashingSamples:
    """The consequences of verdicts that blame a sample. Each is an `Amend`, or a finding to raise."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._spec = parts, parts.config.spec
        self._known = parts.reporter.loader_record.memory(_Crashers).verdicts

    def after_known_death(self, queue: WorkerQueue, death: Death) -> Amend | Finding | None:
        """Act at once if the worker has died of a sample that was judged before; or else return None."""
        stage, serial, slot, _ = death.position
        if not (self._known and queue.pending and stage is Stage.SAMPLE):
            return None
        task = queue.pending[0]
        if serial != task.serial:
            return None
        known = self._known.get(self._identity(task, slot))
        if known is None or known[0] is not death.reason:
            return None
        return self._blame(task, self._parts.with_draws(deaths.judge_known(death, known[1]), queue))

    def after_verdict(self, queue: WorkerQueue, death: Death, finding: Finding) -> Amend | Finding:
        task, slot = queue.pending[0], finding.slot
        if not finding.blames_sample:
            return finding
        assert slot is not None
        redrawn = self._redraws_that_load(queue, slot, death)
        if not redrawn:
            self._known[self._identity(task, slot)] = death.reason, finding
            return self._blame(task, finding)
        finding = deaths.judge_redrawn(finding)
        if self._spec.policy == "raise":
            return finding
        context = self._parts.context_of(task, queue.id)
        dismissal = Dismissal(finding, context, "retried", "loaded with other random numbers")
        self._parts.losses.dismissals[queue.id].append(dismissal)
        return Amend(task, overrides_of(task)._replace(redrawn=redrawn), task.recheck)

    def leave_out(self, task: Task, findings: Sequence[Finding]) -> Amend:
        """Have the next worker step over the samples of those findings, which wait for the batch's turn."""
        keys, overrides = BatchSamples(self._parts, task).keys, overrides_of(task)
        slots = overrides.crashing_slots
        for finding in findings:
            assert finding.slot is not None
            self._parts.bad_samples.add_crash(
                task.worker, task.serial, finding.slot, keys[finding.slot], finding
            )
            slots |= {finding.slot}
        return Amend(task, overrides._replace(crashing_slots=slots), task.recheck)

    def _blame(self, task: Task, finding: Finding) -> Amend | Finding:
        if self._spec.policy == "raise":
            return finding
        return self.leave_out(task, [finding])

    def _identity(self, task: Task, slot: int) -> Hashable:
        return indices.identity(self._spec.dataset, BatchSamples(self._parts, task).keys[slot])

    def _redraws_that_load(self, queue: WorkerQueue, slot: int, death: Death) -> tuple[int, ...]:
        """Return the `redrawn` override with which the sample loads, or an empty one if there is none.

        The fault may be in a record that the sample chose at random, or in the numbers themselves. Those
        would pass from a sample that is left out to the next, and each be blamed in turn.
        """
        task, state, forks = queue.pending[0], queue.state, self._parts.reporter.forks
        last_batch_drew_nothing = state.last is not None and state.last.states_before == state.states
        if (last_batch_drew_nothing and task.seed is None) or death.reason is not ExitReason.CRASHED:
            return ()
        suspect = dataclasses.replace(death, position=death.position._replace(stage=Stage.SAMPLE, slot=slot))
        overrides = overrides_of(task)
        while overrides.redrawn.count(slot) < _REDRAWS:
            overrides = overrides._replace(redrawn=(*overrides.redrawn, slot))
            experiments = self._parts.experiments_after(dataclasses.replace(task, overrides=overrides), death)
            trials = Trials(experiments, Fault.of_death(suspect, experiments))
            trial = trials.while_it(Result.LOADS, FORKS_TO_TRUST if forks else 1, seconds=SECONDS_FOR_REPEATS)
            if trial.result is Result.LOADS:
                return overrides.redrawn
            if trial.is_sporadic:
                break
        return ()
