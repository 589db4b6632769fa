"""The fault policy of a loader with workers: which decision each event goes to, and what a task raises."""

from __future__ import annotations

import errno
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ... import torch_private
from ...diagnosis import advisories, checks
from ...diagnosis.finding import SAMPLE, Finding
from ...diagnosis.stalls import as_an_empty_share
from ...forensics.evidence import CHECKING, Death, ExitReason, Failure, Stage, WorkerPosition
from ...forensics.exceptions import capture
from ...options import Options
from ...system.signal_handlers import raise_if_from_a_handler
from ..core import messages
from ..core.messages import Action, Dismiss, Epoch, Event, Need, Parting, Pause
from ..core.schedule import Schedule, Task, WorkerQueue
from ..protocol import (
    Arrival,
    FilesMoved,
    MemoryLimitExceeded,
    Opened,
    PinError,
    Stall,
    WorkerConfig,
    overrides_of,
)
from ..reporting.observer import BatchContext
from ..reporting.reporter import Reporter
from ..state.shared_sources import SharedSources
from ..watchers.workers import WorkerWatchers
from .bad_samples import BadSamples
from .experiments.probes import Probes
from .experiments.runner import Runner
from .losses import Dismissal, Losses
from .map_style.recovery import MapRecovery
from .recovery import Parts, Recovery
from .streams.recovery import Checkpoints, StreamRecovery

_START_CAUSES = {errno.ENOMEM: "host-oom", errno.EMFILE: "fd-exhausted", errno.ENFILE: "fd-exhausted"}
_SECONDS_AFTER_A_FAILED_START = 0.3
"""Memory or process slots may come free."""
_FRESH_WORKERS_OVER_THE_LIMIT = 3
"""One large sample can take a new worker over `max_worker_memory`. So many in a row show that any would."""


@dataclass
class _SharedSearch:
    """Whether the last search of a loader's dataset found no queue, counter or the like."""

    found_nothing: bool = False


class FaultHandler:
    """The supervisor's fault policy, for workers that are processes."""

    def __init__(
        self,
        config: WorkerConfig,
        options: Options,
        schedule: Schedule,
        reporter: Reporter,
        probes: Probes,
        checkpoints: Checkpoints | None = None,
        has_scaled_up: Callable[[], bool] = bool,
    ) -> None:
        """`checkpoints` is None for a loader that keeps no place. `has_scaled_up` is for autoscale."""
        self._config, self._schedule, self._reporter = config, schedule, reporter
        search = reporter.loader_record.memory(_SharedSearch)
        is_large = bool(config.generators and config.generators.is_costly_to_find)
        shared = SharedSources(config.spec.roots, can_wait=is_large and search.found_nothing)
        search.found_nothing = shared.are_none
        self._losses = Losses(config, schedule, reporter)
        self._parts = Parts(
            config,
            options,
            schedule,
            reporter,
            Runner(config, probes),
            self._losses,
            BadSamples(config.spec, options, reporter),
            shared,
            WorkerWatchers(config, options, reporter, shared, has_scaled_up),
        )
        self._recovery: Recovery
        if config.spec.loads_by_index:
            self._recovery = MapRecovery(self._parts)
        else:
            self._recovery = StreamRecovery(self._parts, checkpoints)
        self._over_the_limit_at_once: Counter[int] = Counter()

    def start_epoch(self, epoch: Epoch, indices: Any, is_a_resume: bool) -> None:
        parts = self._parts
        # As in torch, workers begin with the seed that was drawn before the first epoch's.
        self._reporter.shared_seed = epoch.shared_seed if epoch.number else self._config.shared_seed
        parts.runner.epoch = epoch
        parts.shared.start_epoch()
        parts.watchers.start_epoch()
        self._recovery.start_epoch(epoch, indices)
        if is_a_resume:
            self._losses.resuming = {queue.id for queue in self._schedule.queues}

    # Events

    def decide(self, event: Event) -> Sequence[Action]:
        queues = self._schedule.queues
        match event:
            case messages.Replied():
                return self._on_reply(queues[event.worker], event.reply)
            case messages.Asked(worker, _, arrival):
                return self._recovery.answer_question(queues[worker], arrival)
            case messages.Told(worker, arrival):
                return self._on_notices(queues[worker], arrival)
            case messages.Died(worker, _, is_excused=True):
                self._losses.interrupted.add(worker)
            case messages.Died(worker, death):
                return self._recovery.take_death(queues[worker], death)
            case messages.Stalled(worker, stall):
                return self._on_stall(queues[worker], stall)
            case messages.Vacant(worker, need):
                return self._on_vacancy(queues[worker], need)
            case messages.FailedToStart(start, error):
                return self._on_failed_start(start, error)
            case messages.Tick(pids):
                self._parts.watchers.look(pids)
            case messages.Interrupted():
                self._on_interruption()
            case messages.Closing(deaths):
                self._on_closing(deaths)
            case messages.Closed():
                for queue in queues:
                    self._losses.report(queue, None)
        return ()

    def _on_reply(self, queue: WorkerQueue, arrival: Arrival) -> list[Action]:
        actions = self._recovery.take_reply(queue, arrival)
        if self._config.spec.loads_by_index or self._config.is_persistent or arrival.reply.notices:
            return actions  # with notices, `Told` comes next
        first = actions[0]
        if type(first) is messages.Settle and first.answer.state.has_ended_in(self._schedule.epoch):
            actions.append(Dismiss(queue.id, Parting.RETIRED))
        return actions

    def _on_notices(self, queue: WorkerQueue, arrival: Arrival) -> list[Action]:
        notices = arrival.reply.notices
        self._parts.watchers.note_notices(queue.id, arrival.pid, notices)
        for notice in notices:
            if type(notice) is MemoryLimitExceeded and (actions := self._recycle(queue, arrival.pid, notice)):
                return actions
        # A stream that was given up for how it reads its files does not know that it has ended.
        may_read_on = any(type(notice) is FilesMoved for notice in notices)
        if queue.has_ended and (may_read_on or not self._config.is_persistent):
            return [Dismiss(queue.id, Parting.RETIRED)]
        return []

    def _recycle(self, queue: WorkerQueue, pid: int, notice: MemoryLimitExceeded) -> list[Action]:
        """Replace a worker that is over `max_worker_memory`, unless that is no use or not safe."""
        limit, counts = self._config.max_memory, self._over_the_limit_at_once
        assert limit is not None
        counts[queue.id] = counts[queue.id] + 1 if notice.batches <= 1 else 0
        if not notice.batches or counts[queue.id] >= _FRESH_WORKERS_OVER_THE_LIMIT:
            if not queue.pending:
                return [Dismiss(queue.id)]
            too_low = advisories.limit_too_low(notice.size, limit)
            return [Dismiss(queue.id), *self._recovery.give_up(queue, too_low)]
        if not self._recovery.can_recycle(queue):
            return []
        finding = advisories.memory_limit_exceeded(queue.id, notice.size, limit, notice.batches)
        done = "the worker was replaced between batches; what it kept for itself starts afresh"
        dismissal = Dismissal(finding, BatchContext(None, queue.id, pid), "recycled", done)
        self._losses.dismissals[queue.id].append(dismissal)
        return [Dismiss(queue.id)]

    def _on_stall(self, queue: WorkerQueue, stall: Stall) -> list[Action]:
        if stall.is_hopeless:
            # All that have work, or the error would wait for them to leave.
            kills = [Dismiss(other.id, Parting.KILLED) for other in self._schedule.queues if other.pending]
            return [*kills, *self._recovery.give_up(queue, stall.finding)]
        task = None if stall.position.serial == CHECKING else queue.pending[0]
        context = self._parts.context_of(task, queue.id, stall.pid)
        finding = stall.finding
        if (
            stall.is_computing
            and stall.position.stage is Stage.SAMPLE
            and not self._config.spec.loads_by_index
        ):
            finding = as_an_empty_share(finding, queue.id)
        self._reporter.record(finding, context, "warned", "still waiting")
        return []

    def _on_vacancy(self, queue: WorkerQueue, need: Need) -> list[Action]:
        if self._takes_over(queue, need):
            return self._recovery.replace(queue, need)
        return self._recovery.start(queue, need)

    def _takes_over(self, queue: WorkerQueue, need: Need) -> bool:
        """Say whether a new worker is to go on with the work of a lost worker, or of a checkpoint's."""
        return need is Need.REPLACEMENT or (bool(queue.pending) and queue.id in self._losses.resuming)

    def _on_failed_start(self, start: messages.Start, error: Exception) -> list[Action]:
        raise_if_from_a_handler(error)
        queue = self._schedule.queues[start.worker]
        if start.need is Need.EXTRA:  # the workers that there are go on
            return []
        is_worth_a_retry = isinstance(error, OSError) and self._takes_over(queue, start.need)
        if start.need is Need.FIRST and not is_worth_a_retry:
            try:
                raise error  # as torch's `iter()` would
            finally:
                del error  # or its traceback would keep the iterator in a cycle
        if self._recovery.after_failed_start(start):
            return []
        cause = _START_CAUSES.get(error.errno or 0) if isinstance(error, OSError) else None
        position, facts = WorkerPosition(Stage.STARTING), capture(error).as_evidence()
        death = Death(queue.id, None, ExitReason.NEVER_STARTED, position, facts=facts, cause=cause)
        return [*self._recovery.take_death(queue, death), Pause(_SECONDS_AFTER_A_FAILED_START)]

    def _on_interruption(self) -> None:
        self._losses.interrupted |= {queue.id for queue in self._schedule.queues if queue.pending}
        summary = "The trainer was interrupted while it handled a worker's message"
        finding = Finding("external-signal", "likely", summary, advice="Nothing is wrong with the data.")
        context = BatchContext(None, check=checks.NOT_YET)
        self._reporter.record(finding, context, "retried", "all workers were replaced")

    def _on_closing(self, deaths: Sequence[messages.Died]) -> None:
        try:
            for died in deaths:
                self._losses.strikes[died.worker].deaths.append(died.evidence)
            self._parts.watchers.look_at_connections()
        finally:
            self._recovery.close()
            self._parts.shared.close()

    # A task's turn

    def account_for(self, task: Task) -> None:
        answer = task.answer
        assert answer is not None
        result = answer.result
        if isinstance(result, (Failure, Finding)):
            raise self._error_for(task, result, self._parts.context_of(task, task.worker, answer.pid))
        if (answer.failures or task.overrides) and type(result) is not Opened:
            self._recovery.account_for(task, self._parts.context_of(task, task.worker, answer.pid))
        if type(result) is PinError:
            raise torch_private.rebuild_error(*result, "in pin memory thread")

    def _error_for(self, task: Task, failure: Failure | Finding, context: BatchContext) -> BaseException:
        """Report why a task has failed, and return what to raise in its batch's place."""
        assert task.answer is not None
        self._parts.bad_samples.report_failed_batch(task.answer.failures, context, task.serial)
        if isinstance(failure, Finding):
            return self._reporter.worker_error(failure, context)
        finding = self._recovery.judge_exception(task, failure)
        return self._reporter.error_from_worker(failure, finding, context)

    def report_unused(self, task: Task, result: Any) -> None:
        if not (isinstance(result, Finding) or overrides_of(task).crashing_slots):
            return
        context = self._parts.context_of(task, task.worker)
        done = "its batch was prefetched but never asked for"
        self._parts.bad_samples.report_unused(task.serial, context, done)
        if isinstance(result, Finding):
            self._reporter.record(result, context, "warned", done)

    def timeout_error(self, seconds: float, activities: Mapping[int, WorkerPosition]) -> Exception:
        lines = [f"DataLoader timed out after {seconds} seconds"]
        for queue in self._schedule.queues:
            if queue.pending and (position := activities.get(queue.id)):
                line = f"worker {queue.id} is {position.stage.activity.replace('a sample', SAMPLE)}"
                context = self._parts.context_of(queue.pending[0], queue.id)
                lines.append(self._reporter.shareable(line, position.slot, context))
        return RuntimeError("\n  ".join(lines))
