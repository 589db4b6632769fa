"""Keep a worker on every queue that has work, and move the workers' replies into the schedule."""

from __future__ import annotations

import errno
import time
from typing import Any

from ...diagnosis import advisories
from ...diagnosis.finding import Finding
from ...forensics import launcher_link
from ...forensics.evidence import Death, ExitReason, Failure, FailureKind, Stage, WorkerPosition
from ...forensics.exceptions import capture
from ...options import Options
from ...system.signal_handlers import raise_if_from_a_handler
from ...transport.unpacking import pack_index
from ..fetch_spec import IterableSpec, MapSpec
from ..observer import BatchContext
from ..protocol import (
    AllSkipped,
    FilesMoved,
    GeneratorUsed,
    MemoryLimitExceeded,
    NeedsRuling,
    NeedsSubstitutes,
    NoticesOnly,
    Opened,
    Reply,
    StorageOutage,
    StreamEnded,
    SubstituteKeys,
    SwallowedInLibrary,
    WorkerConfig,
)
from ..recovery.abandoned_locks import abandoned_lock
from ..recovery.base import Recovery
from ..recovery.iterable import IterableRecovery
from ..recovery.map_style import MapRecovery
from ..recovery.notices import Notices
from ..recovery.reporter import Reporter
from ..state.snapshots import Epoch
from .monitor import WorkerMonitor
from .pool import Pool
from .process import WorkerProcess
from .replies import Arrival
from .sampler_reader import SamplerReader
from .scheduler import Answer, Scheduler, Task, WorkerQueue
from .stall import Attention

_RECOVERIES: dict[type, type[Recovery]] = {MapSpec: MapRecovery, IterableSpec: IterableRecovery}
_START_CAUSES = {errno.ENOMEM: "host-oom", errno.EMFILE: "fd-exhausted", errno.ENFILE: "fd-exhausted"}


class TerminatedByUser(Exception):
    """The user has terminated a worker through `iterator._workers`. It holds the pid."""


class Dispatcher:
    """The link between the schedule and the worker processes, which acts on replies, deaths and stalls."""

    def __init__(
        self,
        config: WorkerConfig,
        context: Any,
        options: Options,
        scheduler: Scheduler,
        reporter: Reporter,
    ) -> None:
        self._config, self._scheduler, self._reporter = config, scheduler, reporter
        self._waits = reporter.history.waits
        self._waits.unreplaced.clear()
        self.pool = Pool(config, context, options, self._waits)
        self.recovery = _RECOVERIES[type(config.spec)](
            config, self.pool.template, options, scheduler, reporter, self.pool.wait_until_idle
        )
        self._notices = Notices(config, reporter)
        self._template_deadlocks: dict[int, bool] = {}
        """The workers that have deadlocked in a fork of the template; True until the trainer forks one."""

    def start_workers(self) -> None:
        for queue in self._scheduler.open:
            self._start(queue)
        self.pool.template.make()

    def _start(self, queue: WorkerQueue) -> None:
        self.pool.start(queue.id, queue.state)
        for task in queue.pending:
            self.send(task)

    def resume_workers(self) -> None:
        """From the scheduler's states, as after a death."""
        self.recovery.note_resume()
        for queue in self._scheduler.open:
            if queue.pending:
                self._replace(queue)
            if len(self.pool.processes) <= queue.id:  # it has no task in this epoch, or its fork has failed
                self._start(queue)
        self.pool.template.make()

    def start_epoch(self, sampler: SamplerReader, shared_seed: int | None) -> None:
        self._sampler = sampler
        self.recovery.start_epoch(Epoch(self._scheduler.epoch, shared_seed))

    def send(self, task: Task | None) -> None:
        if task and (monitor := self.pool.serving.get(task.worker)):
            monitor.worker.request(
                task.serial, self.recovery.epoch, task.packed_index, task.overrides, task.seed, task.recheck
            )

    def start_over(self) -> None:
        """After an interruption that may have lost a message: new workers, from the scheduler's states."""
        had_workers = bool(self.pool.serving)
        for worker_id in self.pool.serving:
            self._waits.note_departure(worker_id, None)
        self.pool.shut_down(hurry=True)
        self._scheduler.rebuild()
        if had_workers:
            self.recovery.report_restart()

    def shut_down(self, hurry: bool) -> None:
        """A worker may have died in a prefetched batch since the last check, and with a lock."""
        try:
            for monitor in list(self.pool.serving.values()):
                worker = monitor.worker
                worker.crash_log.read()
                has_died = not worker.progress.is_between_batches and (
                    worker.crash_log.shows_a_crash or worker.has_exited()
                )
                if has_died and not (hurry or worker.terminated_on_purpose):
                    death = monitor.check(Attention.IDLE)
                    assert death is not None
                    self._waits.note_departure(worker.worker_id, death)
                    self.recovery.note_last_death(death)
            self.recovery.warn_of_shared_connections()
        finally:
            for queue in self._scheduler.queues:
                self.recovery.release(queue)
            self.recovery.shared.close()
            try:
                self.pool.template.prepare_to_close()
                self.pool.shut_down(hurry)
            finally:
                self.pool.template.close()

    def prepare_to_poll(self, will_wait: bool) -> bool:
        """Replace the missing workers that have work. Returns whether there were any."""
        serving, queues = self.pool.serving, self._scheduler.queues
        missing = (
            [] if len(serving) == len(queues) else [q for q in queues if q.pending and q.id not in serving]
        )
        for queue in missing:
            self._replace(queue)
        if missing:
            self.pool.template.make()
        for monitor in serving.values() if will_wait else ():
            monitor.worker.return_large_slabs()
        return bool(missing)

    def handle(self, with_news: list[WorkerMonitor], is_waiting: bool) -> bool:
        """Read those workers, and check all when that is due. Returns whether anything moved."""
        has_moved = False
        for monitor in with_news:
            has_moved |= self._collect(monitor, just_one=is_waiting)
            if monitor.replies.have_ended or monitor.worker.crash_log.text:
                has_moved |= self._check(monitor, is_waiting)
        if self.pool.a_check_is_due:
            self._reporter.watch_memory(self.pool.pids)
            self.recovery.warn_of_shared_connections()
        for monitor in self.pool.due_for_a_check():
            monitor.worker.channel.flush()
            has_moved |= self._check(monitor, is_waiting) or monitor.worker.progress.position.fast_forwarding
        return has_moved

    # Deaths and stalls

    def _replace(self, queue: WorkerQueue) -> None:
        plan = self.recovery.before_replacing(queue)
        if isinstance(plan, Finding | Failure):
            self._fail(queue, plan)
            return
        if self._template_deadlocks.get(queue.id):
            plan, self._template_deadlocks[queue.id] = plan._replace(avoids_template=True), False
        try:
            self.pool.start(queue.id, queue.state, plan)
        except Exception as error:
            raise_if_from_a_handler(error)
            if plan.standby:
                self.recovery.standby_failed(queue)
                return
            cause = _START_CAUSES.get(error.errno or 0) if isinstance(error, OSError) else None
            position, facts = WorkerPosition(Stage.STARTING), capture(error).as_evidence()
            self._on_death(
                queue, Death(queue.id, None, ExitReason.NEVER_STARTED, position, facts=facts, cause=cause)
            )
            time.sleep(0.3)  # memory or process slots may come free
            return
        for task in queue.pending:
            self.send(task)

    def _attention(self, queue: WorkerQueue, is_waiting: bool) -> Attention:
        if not (queue.pending and is_waiting):
            return Attention.AHEAD if queue.pending else Attention.IDLE
        oldest = next(task for task in self._scheduler.tasks if task.answer is None)
        return Attention.AWAITED if oldest.worker == queue.id else Attention.WAITING

    def _check(self, monitor: WorkerMonitor, is_waiting: bool) -> bool:
        """Act on the worker's death or stall, if there is one. Returns whether anything moved."""
        worker = monitor.worker
        queue = self._scheduler.queues[worker.worker_id]
        if self.pool.serving.get(queue.id) is not monitor:
            return False
        attention = self._attention(queue, is_waiting)
        if not (death := monitor.check(attention)):
            return attention is Attention.AWAITED and self._on_stall(queue, monitor)
        if worker.terminated_on_purpose:
            raise TerminatedByUser(worker.pid)
        arrived = self._collect(monitor)
        if self.pool.serving.get(queue.id) is monitor:
            if not monitor.replies.have_ended:  # the pin thread has yet to get to its last batches
                return arrived
            self.pool.discard(queue.id)
        self._waits.note_departure(queue.id, death)
        launcher_link.tell(worker_died=True)
        if (
            worker.is_from_template
            and death.facts.get("on_a_lock")
            and queue.id not in self._template_deadlocks
        ):
            self._template_deadlocks[queue.id] = True
            self.recovery.note_interruption(queue)
        else:
            self._on_death(queue, death)
        return True

    def _judge_template(self, worker: WorkerProcess) -> None:
        """A worker has made a batch. If one from the template could not, that was forked with a lock held."""
        if self._template_deadlocks.pop(worker.worker_id, None) is not None and worker.is_late:
            self.pool.template.give_up()

    def _on_stall(self, queue: WorkerQueue, awaited: WorkerMonitor) -> bool:
        """Returns whether its batch was given up."""
        queues = self._scheduler.queues
        with_work = [monitor for number, monitor in self.pool.serving.items() if queues[number].pending]
        if finding := abandoned_lock(awaited, with_work, self._waits):
            for monitor in with_work:  # or the error would wait for them to leave
                self.pool.discard(monitor.worker.worker_id)
            self._fail(queue, finding)
        elif awaited.stall.claim_warning():
            self.recovery.warn_of_stall(queue, awaited)
        return finding is not None

    def _on_death(self, queue: WorkerQueue, death: Death) -> None:
        if finding := self.recovery.after_death(queue, death):
            self._fail(queue, finding)

    def _fail(self, queue: WorkerQueue, reason: Finding | Failure) -> None:
        self.recovery.report_departures(queue, None)
        self.recovery.release(queue)
        pid = reason.pid if isinstance(reason, Finding) else None
        self._scheduler.answer(queue, Answer(reason, self.recovery.given_up(queue.state), pid=pid))

    # Replies

    def _collect(self, monitor: WorkerMonitor, just_one: bool = False) -> bool:
        """Returns whether anything arrived."""
        worker = monitor.worker
        queue = self._scheduler.queues[worker.worker_id]
        if self.pool.serving.get(queue.id) is not monitor:
            return False
        arrived = False
        while arrival := monitor.replies.next():
            arrived, reply = True, arrival.reply
            if not queue.pending and not reply.notices:  # one that could not be set up answers every request
                continue
            if type(reply.content) is NeedsSubstitutes:
                self._send_substitutes(queue.pending[0], worker)
            elif type(reply.content) is NoticesOnly:
                pass
            elif type(reply.content) is NeedsRuling:
                if not (ruling := self.recovery.rule(queue, reply.content, worker.pid)):
                    self._dismiss(queue)
                    return True
                worker.post(ruling)
            elif reply.check and (objection := self.recovery.objection_to(queue, reply, worker.is_late)):
                self._dismiss(queue)
                self._fail(queue, objection)
                return True
            elif queue.pending and self.recovery.wants_another_worker(queue, reply, worker.pid):
                self._dismiss(queue)
                return True
            elif answer := self._answer(queue, worker, arrival):
                answer.check = reply.check
                if self._template_deadlocks:
                    self._judge_template(worker)
                self.recovery.on_answer(queue, answer)
                self._waits.unreplaced.pop(queue.id, None)
                self._scheduler.answer(queue, answer)
                self.recovery.note(queue, reply)
            else:
                monitor.replies.drop_the_rest()
                break
            if reply.notices and not self._on_notices(queue, worker, reply):
                return True
            if just_one:  # the next poll tells of more, for less than a read that finds nothing
                break
        if worker.channel.backlog:
            worker.channel.flush()
        if queue.ended and not (self._config.is_persistent or monitor.death):
            self.pool.dismiss(queue.id)
        return arrived

    def _answer(self, queue: WorkerQueue, worker: WorkerProcess, arrival: Arrival) -> Answer | None:
        """None if the batch needs something from its worker, which has died: it must be made again."""
        reply, result, error, needed_its_worker = arrival
        state = self.recovery.advanced(queue, reply)
        if needed_its_worker and worker.wait(0.2 if error else 0):
            return None
        if error:
            return Answer(
                Failure(FailureKind.RAISED, Stage.PACK, None, error), state, reply.failures, worker.pid
            )
        if result is None:
            assert isinstance(reply.content, Failure | AllSkipped | StreamEnded | Opened)
            return Answer(reply.content, state, reply.failures, worker.pid)
        for notice in reply.notices:
            if type(notice) is FilesMoved and (
                finding := self.recovery.judge_files(queue.pending[0], notice, state)
            ):
                return Answer(finding, self.recovery.given_up(state), pid=worker.pid)
        return Answer(result, state, reply.failures, worker.pid)

    def _on_notices(self, queue: WorkerQueue, worker: WorkerProcess, reply: Reply) -> bool:
        """Act on a worker's warnings. Returns False if the worker was dismissed."""
        self._notices.generators_used(queue.id, [n for n in reply.notices if type(n) is GeneratorUsed])
        for notice in reply.notices:
            if type(notice) is StorageOutage:
                self._reporter.warn_of_outage(notice.error, BatchContext(None, queue.id, worker.pid))
            elif type(notice) is SwallowedInLibrary:
                self._notices.error_swallowed(notice)
            elif type(notice) is MemoryLimitExceeded and self._recycle(queue, worker, notice):
                return False
        if queue.ended and any(type(notice) is FilesMoved for notice in reply.notices):
            self.pool.dismiss(queue.id)  # it may not know that it has ended
            return False
        return True

    def _recycle(self, queue: WorkerQueue, worker: WorkerProcess, notice: MemoryLimitExceeded) -> bool:
        """Returns whether the worker was dismissed."""
        limit, is_too_low = self._config.max_memory, self._notices.is_limit_too_low(queue.id, notice)
        assert limit is not None
        if not (is_too_low or self.recovery.can_recycle(queue)):
            return False
        self._dismiss(queue)
        if not is_too_low:
            finding = advisories.memory_limit_exceeded(queue.id, notice.size, limit, notice.batches)
            self.recovery.note_recycling(queue, finding, worker.pid)
        elif queue.pending:
            self._fail(queue, advisories.limit_too_low(notice.size, limit))
        return True

    def _dismiss(self, queue: WorkerQueue) -> None:
        self.pool.dismiss(queue.id)
        self._waits.note_departure(queue.id, None)

    def _send_substitutes(self, task: Task, worker: WorkerProcess) -> None:
        keys = self._sampler.substitutes(task.number, page=len(task.substitute_keys))
        packed = (
            None
            if keys is None
            else pack_index(self.recovery.bad_samples.without_crashers(task.worker, keys))
        )
        if packed is not None:
            task.override(substitute_keys=(*task.substitute_keys, packed))
        worker.post(SubstituteKeys(packed))
