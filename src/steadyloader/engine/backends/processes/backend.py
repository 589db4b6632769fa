"""The backend whose workers are processes: it turns their replies, deaths and stalls into events."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ....diagnosis.stalls import judge_stall
from ....forensics.evidence import Death, WorkerPosition
from ....forensics.progress import REPLIED
from ....forensics.stalls import WaitHistory
from ....transport.packing import Packed
from ...core.backend import Attention, TerminatedByUser
from ...core.interruption import InterruptionGuard
from ...core.messages import Asked, CatchingUp, Died, Epoch, Event, Parting, Replied, Stalled, Tick, Told
from ...core.schedule import Task
from ...protocol import Arrival, MaySkip, NeedsSubstitutes, NoticesOnly, Stall, StartPlan
from ...state.snapshots import WorkerState
from .abandoned_locks import abandoned_lock
from .monitor import Monitor
from .pool import Pool
from .worker import WorkerHandle

_SECONDS_TO_DIE = 0.2
"""How long to wait for a death when a batch fails to unpack, which it can do a moment before one is seen."""


class ProcessBackend(abc.ABC):
    """One iterator's worker processes, as the supervisor sees them."""

    def __init__(self, pool: Pool[Any], waits: WaitHistory) -> None:
        """`waits` is the loader's memory, by which stalls are judged."""
        self._waits = waits
        waits.unreplaced.clear()
        self.pool = pool
        self.serving: dict[int, Monitor] = pool.serving

    @property
    def is_due_for_a_look(self) -> bool:
        return self.pool.a_check_is_due

    # Starting and sending

    @abc.abstractmethod
    def start(self, worker: int, state: WorkerState, plan: StartPlan | None) -> None: ...

    @abc.abstractmethod
    def finish_starting(self) -> None: ...

    @abc.abstractmethod
    def probes(self) -> Any:
        """Return the source of throwaway workers, for experiments."""

    def send(self, task: Task, epoch: Epoch) -> None:
        self.serving[task.worker].worker.request(task, epoch)

    def respond(self, worker: int, response: Any) -> None:
        self.serving[worker].worker.post(response)

    # Events

    def events(
        self, may_wait: bool, attention_of: Callable[[int], Attention], guard: InterruptionGuard
    ) -> Iterator[Event]:
        pool = self.pool
        if may_wait:
            for monitor in self.serving.values():
                monitor.worker.return_large_slabs()
        for monitor in self._with_news(may_wait, guard):
            yield from self._messages_of(monitor, will_look_again=may_wait)
            if monitor.replies.have_ended or monitor.worker.crash_log.text:
                yield from self._look_at(monitor, attention_of)
        if pool.a_check_is_due:
            yield Tick(pool.pids())
            for monitor in pool.due_for_a_check():
                yield from self._look_at(monitor, attention_of)

    @abc.abstractmethod
    def _with_news(self, may_wait: bool, guard: InterruptionGuard) -> Iterable[Monitor]:
        """Return the workers that have sent something. With `may_wait`, wait for up to one tick for any."""

    def _is_serving(self, monitor: Monitor) -> bool:
        """Say whether that worker is still wanted. Any event may have led to its dismissal."""
        return self.serving.get(monitor.worker.worker_id) is monitor

    def _messages_of(self, monitor: Monitor, will_look_again: bool = False) -> Iterator[Event]:
        """Turn the worker's waiting replies into events, for as long as it is still wanted.

        With `will_look_again` it stops at the last that the worker has told of, and saves a read in vain.
        """
        worker = monitor.worker
        worker_id, serving = worker.worker_id, self.serving
        while serving.get(worker_id) is monitor and (arrival := monitor.replies.next()):
            reply = arrival.reply
            kind = type(reply.content)
            if kind is NeedsSubstitutes or kind is MaySkip:
                yield Asked(worker_id, reply.serial, arrival)
            elif kind is not NoticesOnly:
                if (arrival.error or kind is Packed) and _is_lost_with(worker, arrival):
                    monitor.replies.drop_the_rest()
                    return
                if self._waits.unreplaced:
                    self._note_recovery(worker)
                yield Replied(worker_id, reply.serial, arrival)
            if reply.notices and self._is_serving(monitor):
                yield Told(worker_id, arrival)
            if will_look_again and reply.serial >= worker.progress.cells[REPLIED]:
                break
        if worker.channel.backlog and self._is_serving(monitor):
            worker.channel.flush()

    def _note_recovery(self, worker: WorkerHandle) -> None:
        """Note that a worker has got through a task, which its predecessor may not have."""
        self._waits.unreplaced.pop(worker.worker_id, None)

    def _look_at(self, monitor: Monitor, attention_of: Callable[[int], Attention]) -> Iterator[Event]:
        """Yield the events of a worker that has died, is catching up or has been silent for long."""
        worker = monitor.worker
        if not self._is_serving(monitor):
            return
        worker.channel.flush()
        attention = attention_of(worker.worker_id)
        if death := monitor.check(attention):
            yield from self._last_events_of(monitor, death)
            return
        if monitor.is_catching_up():
            yield CatchingUp(worker.worker_id)
        if attention is Attention.AWAITED and (stall := self._stall_of(monitor, attention_of)):
            yield Stalled(worker.worker_id, stall)

    def _last_events_of(self, monitor: Monitor, death: Death) -> Iterator[Event]:
        """Yield the replies that a dead worker had sent, and then its death."""
        worker, worker_id = monitor.worker, monitor.worker.worker_id
        if worker.terminated_on_purpose:
            raise TerminatedByUser(worker.pid)
        yield from self._messages_of(monitor)
        if self._is_serving(monitor):
            if not monitor.replies.have_ended:  # another thread has yet to get to its last batches
                return
            self.pool.discard(worker_id)
        self._waits.note_departure(worker_id, death)
        yield self._died(worker, death)

    def _died(self, worker: WorkerHandle, death: Death) -> Died:
        return Died(worker.worker_id, death)

    def _stall_of(self, awaited: Monitor, attention_of: Callable[[int], Attention]) -> Stall | None:
        """Judge the silence of the worker that the trainer waits for, if there is something to say yet."""
        worker, clock = awaited.worker, awaited.stall
        position = worker.progress.position
        with_work = [each for number, each in self.serving.items() if attention_of(number) > Attention.IDLE]
        if finding := abandoned_lock(awaited, with_work, self._waits):
            return Stall(finding, worker.pid, position, is_hopeless=True)
        if not clock.claim_warning():
            return None
        facts, state, on_a_lock = awaited.glimpse()
        finding = judge_stall(worker.worker_id, position, clock.seconds, state, on_a_lock, facts)
        return Stall(finding, worker.pid, position, is_hopeless=False, is_computing=state == "R")

    def activities(self) -> dict[int, WorkerPosition]:
        return {number: monitor.worker.progress.position for number, monitor in self.serving.items()}

    # Parting

    def dismiss(self, worker: int, parting: Parting) -> None:
        if worker not in self.serving:
            return
        if parting is Parting.KILLED:
            self.pool.discard(worker)
            return
        self.pool.dismiss(worker)
        if parting is Parting.REPLACED:
            self._waits.note_departure(worker, None)

    def dismiss_all(self) -> None:
        for worker in self.serving:
            self._waits.note_departure(worker, None)
        self.pool.shut_down(hurry=True)

    def last_deaths(self) -> list[Died]:
        """Return the deaths in mid-batch that no `next()` has seen, for an iterator that is closing."""
        deaths = []
        for monitor in list(self.serving.values()):
            worker = monitor.worker
            worker.crash_log.read()
            if worker.progress.is_between_batches or worker.terminated_on_purpose:
                continue
            has_ended = worker.crash_log.shows_a_crash or worker.has_exited()
            if has_ended and (death := monitor.check(Attention.IDLE)):
                self._waits.note_departure(worker.worker_id, death)  # it may have held a lock
                deaths.append(Died(worker.worker_id, death))
        return deaths

    def shut_down(self, hurry: bool) -> None:
        self.pool.shut_down(hurry)


def _is_lost_with(worker: WorkerHandle, arrival: Arrival) -> bool:
    """Say whether a batch needs something from its worker, such as device memory, and that has died."""
    if arrival.error:
        return worker.wait(_SECONDS_TO_DIE)
    content = arrival.reply.content
    return type(content) is Packed and content.uses_device_memory and worker.wait(0)
