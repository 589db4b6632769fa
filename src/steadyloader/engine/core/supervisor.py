"""The loop: pull indices, keep a worker on every queue that has tasks, and hand batches over in turn."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from .backend import Attention, Backend, TerminatedByUser
from .interruption import InterruptionGuard
from .messages import (
    Action,
    Add,
    Amend,
    Asked,
    Closed,
    Closing,
    Died,
    Dismiss,
    Epoch,
    Event,
    FailedToStart,
    Interrupted,
    Need,
    Parting,
    Pause,
    Reopen,
    Replied,
    Resize,
    Respond,
    SetState,
    Settle,
    Stalled,
    Start,
    Tick,
    Vacant,
    Withdraw,
)
from .policies import EpochStart, FaultPolicy, Indices, Listener, Opening, ReadAhead, Scaling
from .schedule import Batch, Schedule, Task, WorkerQueue

_SECONDS_FOR_THE_LOCK = 2
_LOST_AN_INDEX = (
    "this DataLoader iterator was interrupted while it read its sampler, and may have lost a batch; "
    "start a new epoch with iter(loader)"
)
_HAS_NOT_BEGUN = "this DataLoader iterator's epoch failed to begin; start a new one with iter(loader)"


class Supervisor:
    """The life of one iterator's workers, from the first epoch to the shutdown.

    It holds nothing that leads back to the iterator, whose last reference must stop the workers.
    """

    _indices: Indices
    _epoch: Epoch
    _is_waiting = False
    """Whether the present step is waiting for a worker."""

    def __init__(
        self,
        schedule: Schedule,
        backend: Backend,
        faults: FaultPolicy,
        scaling: Scaling | None = None,
        listeners: Sequence[Listener] = (),
        is_persistent: bool = False,
        read_ahead: ReadAhead | None = None,
    ) -> None:
        """Without `scaling` the workers are fixed, and without `read_ahead` the window.

        Persistent workers outlive an epoch.
        """
        self.schedule, self._backend, self._faults = schedule, backend, faults
        self._scaling, self._listeners, self._is_persistent = scaling, listeners, is_persistent
        self._read_ahead = read_ahead
        self.is_closed = False
        self._guard = InterruptionGuard()
        self._lock = threading.RLock()
        self._has_started_workers = False
        self._wanted: dict[int, Need] = {}
        """The workers that are to be started whether or not they have tasks."""
        self._last_sent = [0] * len(schedule.queues)
        """By worker id, the serial number of the last task that its present worker was sent."""
        self._has_begun = False
        """Whether the latest `start_epoch` got to its end."""
        self._is_pulling = False
        """Whether an index may have left the sampler, and not reached the schedule."""

    # The loop

    def next_batch(self, timeout: float) -> Any:
        """Return the next batch, or raise its error in its place, or StopIteration. 0 means no timeout."""
        with self._lock:
            while task := self._guarded(self._next_task, timeout):
                for listener in self._listeners:
                    listener.on_hand_over(task)
                self._faults.account_for(task)
                if type(task.answer.result) is Batch:  # or else, say, all its samples were left out
                    return task.answer.result.data
            self.schedule.has_finished = True
            self._tell_of_the_epochs_end()
            if not self._is_persistent:
                self.close()
            raise StopIteration

    def _next_task(self, timeout: float) -> Task | None:
        """Wait for the task whose turn it is, and take it off the schedule. Return None at the end."""
        schedule = self.schedule
        if self.is_closed:
            return None
        if not self._has_begun:
            self._guard.fail(RuntimeError(_HAS_NOT_BEGUN))
        if self._is_pulling or self._indices.may_have_lost_one:
            self._guard.fail(RuntimeError(_LOST_AN_INDEX))

        if not (schedule.window or schedule.tasks or schedule.queues[0].has_ended):
            self._pull()  # nothing is read ahead, as with num_workers=0
        is_far_ahead = schedule.tasks and schedule.tasks[-1].is_early  # each reply may let another be sent
        if self._backend.is_due_for_a_look or is_far_ahead or (self._scaling and schedule.ready()):
            self._step(may_wait=False)
        self._wait_until(self._can_hand_over, timeout)

        task = schedule.ready()
        if task is None or self.is_closed:
            return None
        # One index for each batch that is handed over, as in torch, unless more have been pulled early.
        if not task.is_followed and len(schedule.tasks) <= schedule.window:
            self._pull(leaving=task)
        schedule.hand_over(task)
        return task

    def _can_hand_over(self) -> bool:
        """Give the policies their turn, and say whether the next task has its answer, or there is none."""
        if self._scaling and not self.is_closed:
            self._scale(self._scaling)
        if self._read_ahead and not self.is_closed:
            if self._read_ahead.has_tasks_to_check:
                self._check_early_tasks(self._read_ahead)
            self._pull_early(self._read_ahead)
        return not self.schedule.tasks or self.schedule.ready() is not None

    def _wait_until(self, is_done: Callable[[], bool], timeout: float) -> None:
        """Take steps until `is_done`. The timeout is for a stretch in which nothing moves."""
        last_moved = time.monotonic() if timeout else 0
        while not (is_done() or self.is_closed):
            has_moved = self._step(may_wait=True)
            if not timeout:
                continue
            if has_moved:
                last_moved = time.monotonic()
            elif time.monotonic() >= last_moved + timeout:
                self._guard.fail(self._faults.timeout_error(timeout, self._backend.activities()))

    def _step(self, may_wait: bool) -> bool:
        """Start the workers that are missing, and act on what has happened. Return whether anything moved."""
        has_moved = self._reconcile()
        if self.is_closed:  # by a signal handler or another thread, perhaps before those were started
            self._shut_down(hurry=True)
            return True
        self._is_waiting = may_wait and not has_moved
        for event in self._backend.events(self._is_waiting, self._attention_of, self._guard):
            kind = type(event)
            if kind is not Tick and kind is not Stalled:
                has_moved = True
            if (kind is Replied or kind is Asked) and self._is_stale(event):  # type: ignore[arg-type]
                continue
            if kind is Replied and self._read_ahead:
                self._take_reply(self._read_ahead, event)  # type: ignore[arg-type]
            else:
                self._decide(event)
        return has_moved

    def _is_stale(self, event: Replied | Asked) -> bool:
        """Say whether it is about a task that has been dropped, as those of a stream that has ended are."""
        pending = self.schedule.queues[event.worker].pending
        if pending and event.serial > pending[0].serial:
            raise RuntimeError(f"DataLoader worker {event.worker} has passed over one of its batches")
        return not pending or event.serial < pending[0].serial

    def _attention_of(self, worker: int) -> Attention:
        if not self._has_work(self.schedule.queues[worker]):
            return Attention.IDLE
        if not self._is_waiting:
            return Attention.AHEAD
        oldest = next(task for task in self.schedule.tasks if task.answer is None)
        if oldest.worker == worker:
            return Attention.AWAITED
        return Attention.WAITING

    def _has_work(self, queue: WorkerQueue) -> bool:
        """Say whether a queue has an unanswered task, other than early ones that are held back."""
        return bool(queue.pending) and (not queue.pending[0].is_early or self._is_sent(queue.pending[0]))

    def _is_sent(self, task: Task) -> bool:
        return task.worker in self._backend.serving and task.serial <= self._last_sent[task.worker]

    # Events in, actions out

    def _decide(self, event: Event) -> None:
        for action in self._faults.decide(event):
            self._apply(action)

    def _apply(self, action: Action) -> None:
        match action:
            case Settle():
                self.schedule.settle(action.worker, action.answer)
            case SetState(worker, state):
                self.schedule.set_state(worker, state)
            case Amend(task, overrides, recheck):
                task.overrides, task.recheck = overrides, recheck
            case Resize(workers):
                self.schedule.resize(workers)
            case Withdraw(tasks):
                self.schedule.withdraw(tasks)
            case Reopen(task):
                self.schedule.reopen(task)
            case Start():
                self._start(action)
            case Add(worker):
                self._wanted[worker] = Need.EXTRA
            case Respond(worker, response):
                self._backend.respond(worker, response)
            case Dismiss(worker, parting):
                self._backend.dismiss(worker, parting)
            case Pause(seconds):
                time.sleep(seconds)

    # Workers

    def start_workers(self) -> None:
        """Start the first workers, unless that has been done. Otherwise the first epoch does it."""
        if self._has_started_workers:
            return
        self._has_started_workers = True
        self._wanted = {queue.id: Need.FIRST for queue in self.schedule.open}
        while self._wanted:
            self._reconcile()

    def _reconcile(self) -> bool:
        """Ask the policy about each queue that needs a worker. Return whether there was any.

        Every worker is started from here, whatever the reason.
        """
        queues, serving = self.schedule.queues, self._backend.serving
        if len(serving) == len(queues):
            return False
        vacancies = [
            Vacant(queue.id, self._wanted.get(queue.id, Need.REPLACEMENT))
            for queue in queues
            if queue.id not in serving and (self._has_work(queue) or queue.id in self._wanted)
        ]
        for vacancy in vacancies:
            self._decide(vacancy)
        if vacancies:
            self._backend.finish_starting()
        return bool(vacancies)

    def _start(self, start: Start) -> None:
        queue = self.schedule.queues[start.worker]
        self._wanted.pop(queue.id, None)
        self._last_sent[queue.id] = 0
        try:
            self._backend.start(queue.id, queue.state, start.plan)
        except Exception as error:
            self._decide(FailedToStart(start, error))
        else:
            self._send(queue)

    def _send(self, queue: WorkerQueue) -> None:
        """Send the queue's worker, if it has one, each unanswered task that it may have, and has not had."""
        if queue.id not in self._backend.serving:
            return
        for task in queue.pending:
            if task.serial > self._last_sent[queue.id]:
                if task.is_early and self._read_ahead and not self._read_ahead.may_send(task):
                    return
                self._last_sent[queue.id] = task.serial
                self._backend.send(task, self._epoch)

    def _scale(self, scaling: Scaling) -> None:
        for action in scaling.adjust():
            self._apply(action)
        if self._wanted:
            self._reconcile()

    # Indices

    def _pull(self, leaving: Task | None = None) -> None:
        """Move one index from the sampler to a worker. `leaving` is the task whose place it takes."""
        self._is_pulling = True
        if leaving:
            leaving.is_followed = True
        try:
            number, index = self._indices.pull()
        except StopIteration:
            self._is_pulling = False
            return
        except Exception as error:  # the sampler's own. As in torch, the window is one smaller after it
            self._is_pulling = False
            self._guard.fail(error)
        task = self.schedule.assign(number, index, leaving)
        self._is_pulling = False
        if task:
            self._dispatch(task, is_early=False)

    def _take_reply(self, read_ahead: ReadAhead, event: Replied) -> None:
        queue = self.schedule.queues[event.worker]
        if not queue.pending[0].notes_inputs:
            self._decide(event)
            return
        for action in read_ahead.refuse(queue.pending[0], event.reply) or self._faults.decide(event):
            self._apply(action)
        self._send(queue)

    def _check_early_tasks(self, read_ahead: ReadAhead) -> None:
        while (actions := read_ahead.check(self._indices, self._is_sent)) is not None:
            self._is_pulling = True  # `rebuild` could not finish these
            for action in actions:
                self._apply(action)
            self._is_pulling = False
        self._reconcile()  # there may be no wait before the next step, in which torch's worker would load
        for queue in self.schedule.queues:
            self._send(queue)

    def _give_up_reading_ahead(self) -> None:
        """Go back to the tasks that torch would have, with none of them made early."""
        schedule, self._read_ahead = self.schedule, None
        for task in [task for task in schedule.tasks if task.is_early]:
            self._backend.dismiss(task.worker, Parting.REPLACED)
            schedule.reopen(task)
            task.is_early = False
        schedule.withdraw(max(len(schedule.tasks) - schedule.window, 0))

    def _pull_early(self, read_ahead: ReadAhead) -> None:
        while read_ahead.may_read_ahead(self._indices.pulled):
            self._is_pulling = True
            pulled = self._indices.pull_early()
            task = self.schedule.assign(*pulled) if pulled else None
            self._is_pulling = False
            if task is None:
                return
            self._dispatch(task, is_early=True)

    def _dispatch(self, task: Task, is_early: bool) -> None:
        if self._scaling:
            for action in self._scaling.after_pulling(task, is_early):
                self._apply(action)
        if self._read_ahead:
            self._read_ahead.before_sending(task, is_early)
        self._send(self.schedule.queues[task.worker])

    # Epochs

    def start_epoch(self, begin: Callable[[], EpochStart], timeout: float) -> None:
        """Finish the last epoch's tasks, call `begin` to restart the sampler, and fill the window."""
        with self._lock:
            self.is_closed = False
            self._guarded(self._start_epoch, begin, timeout)

    def _start_epoch(self, begin: Callable[[], EpochStart], timeout: float) -> None:
        schedule = self.schedule
        self._has_begun = self._is_pulling = False
        if any(task.is_early for task in schedule.tasks):  # `_reset` was called by hand
            self._give_up_reading_ahead()
        # Batches that nobody will take still move the workers' generators, as they do in torch.
        self._wait_until(lambda: schedule.is_idle, timeout)
        self._discard_prefetched()
        if self._scaling:
            for action in self._scaling.start_epoch():
                self._apply(action)

        start = self._guard.pause_for(begin)
        if start.position:
            schedule.go_to(start.position)
        else:
            schedule.start_epoch()
        self._indices, self._epoch = start.indices, Epoch(schedule.epoch, start.shared_seed)
        self._faults.start_epoch(self._epoch, start.indices, is_a_resume=start.position is not None)
        if not self._scaling and (early := list(schedule.tasks)[schedule.window :]):  # a checkpoint's
            start.indices.put_back([task.index for task in early])
            schedule.withdraw(len(early))

        if start.opening:
            self._open(start.opening, timeout)
        for _ in range(schedule.window - len(schedule.tasks)):
            self._pull()
        if self._read_ahead:
            self._pull_early(self._read_ahead)
        self.start_workers()
        self._has_begun = True

    def _open(self, opening: Opening, timeout: float) -> None:
        """Have every worker answer the opening task, and raise the first error among the answers."""
        schedule = self.schedule
        tasks = []
        for queue in schedule.queues:
            tasks.append(schedule.add(Task(queue.id, 0, opening.index, overrides=opening.overrides)))
            self._send(queue)
        self.start_workers()
        self._wait_until(lambda: schedule.is_idle, timeout)
        for task in tasks:
            schedule.hand_over(task)
        for task in tasks:
            self._guard.pause_for(self._faults.account_for, task)

    def finish_prefetching(self) -> None:
        """Wait until every task has its answer, but for early ones that are held back."""
        with self._lock:
            self._guarded(self._wait_until, lambda: not any(map(self._has_work, self.schedule.queues)), 0)

    def _discard_prefetched(self) -> None:
        """Free the batches that will never be handed over, and report the crashes that they met."""
        for task in self.schedule.tasks:
            self._faults.report_unused(task, self.schedule.discard(task))
        self._tell_of_the_epochs_end()

    def _tell_of_the_epochs_end(self) -> None:
        for listener in self._listeners:
            listener.on_epoch_end()

    # Interruptions, and the end

    def _guarded(self, update: Callable[..., Any], *arguments: Any) -> Any:
        """Call `update`, but first start over if an exception has cut the last update short."""
        guard = self._guard
        try:
            if guard.is_updating:
                self._start_over()
            guard.begin()
            result = update(*arguments)
            guard.end()
        except TerminatedByUser as pid:
            self.close()
            raise RuntimeError(f"DataLoader worker (pid(s) {pid}) exited unexpectedly") from None
        return result

    def _start_over(self) -> None:
        """Drop every worker, since a message may have been lost. New ones start from the queues' states."""
        self.schedule.rebuild()
        if self._backend.serving:
            self._decide(Interrupted())
        self._backend.dismiss_all()

    def close(self) -> None:
        """Shut the workers down, if that has not been done. A later epoch starts new ones."""
        if self.is_closed:
            return
        self.is_closed = True
        is_locked = False
        try:
            # Another thread's `next()` may be in a long experiment.
            is_locked = self._lock.acquire(timeout=_SECONDS_FOR_THE_LOCK)
            if self._scaling:
                for action in self._scaling.before_closing():
                    self._apply(action)
        except BaseException:
            self._shut_down(hurry=True)
            raise
        else:
            self._shut_down(hurry=self._guard.has_raised or _is_ending_by_ctrl_c())
            self._decide(Closed())
            self._discard_prefetched()
        finally:
            if is_locked:
                self._lock.release()

    def _shut_down(self, hurry: bool) -> None:
        deaths: Sequence[Died] = ()
        try:
            if not hurry:
                deaths = self._backend.last_deaths()
        finally:
            try:
                self._decide(Closing(deaths))
            finally:
                self._backend.shut_down(hurry)


def _is_ending_by_ctrl_c() -> bool:
    if threading.main_thread().is_alive():  # a prompt keeps `last_type` long after it has gone on
        return sys.exc_info()[0] is KeyboardInterrupt
    return getattr(sys, "last_type", None) is KeyboardInterrupt
