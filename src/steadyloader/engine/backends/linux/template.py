"""Start every later worker of an iterator as its first ones were started.

The training loop may change the dataset, open pipes or switch autocast on, and torch's workers never see it.
So replacements, autoscale's additions and experiments do not come from the trainer. Where workers are forked,
they come from a sleeping copy of it, the *template*. Elsewhere they get the first worker's pickle.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import weakref
from multiprocessing import util
from typing import Any

from ....forensics import crashes, launcher_link
from ....forksafety import worker_start
from ....report.console import carry_on
from ....spawning.worker_pickling import Pickle, pickler_of
from ....system import lifeline, quick_exit, standard_streams
from ....system.close_on_fork import no_forks
from ...protocol import WorkerArgs, WorkerConfig
from ...worker import template
from .process import FromTrainer, WorkerProcess
from .sleeper import Sleeper

_SECONDS_TO_LEAVE = 1

_templates: weakref.WeakSet[Template] = weakref.WeakSet()


def _forget_in_child() -> None:
    for each in list(_templates):
        each._forget()


os.register_at_fork(after_in_child=_forget_in_child)


class Template:
    """The source of one iterator's workers, which stands in for multiprocessing's context."""

    def __init__(self, context: Any, config: WorkerConfig) -> None:
        self._context, self._config = context, config
        self._reservation = contextlib.ExitStack()
        """A hold that keeps descriptors 0 to 2 from being reused, also while no worker lives."""
        self._forget()
        _templates.add(self)

    def _forget(self) -> None:
        self._is_made = self._has_forked = False
        self._sleeper: Sleeper | None = None
        self._pid = 0
        self._pickle: Pickle | None = None
        self._survey: worker_start.Survey | None = None
        self._first_workers: list[int] = []

    def get_start_method(self) -> str:
        return str(self._context.get_start_method())

    @property
    def is_lost(self) -> bool:
        """Say whether a new worker would get the dataset as the trainer has it now."""
        return self._is_made and not (self._sleeper or (self._pickle and self._pickle.can_be_used_again))

    def start(self, args: WorkerArgs) -> WorkerProcess:
        """Start a worker. Until `make` these are the first workers, which are the trainer's own children."""
        if not self._is_made:
            return self._start_first(args)
        if self._sleeper:
            self._has_forked = True
            try:
                worker = WorkerProcess(self._sleeper, args)
            except ConnectionError:
                self.give_up()
            else:
                worker.is_from_template = True
                return worker
        if self._pickle and self._pickle.can_be_used_again:
            return WorkerProcess(FromTrainer(self._context, self._pickle), args)
        return self.start_from_trainer(args)

    def start_from_trainer(self, args: WorkerArgs) -> WorkerProcess:
        """Start a worker from the trainer as it is now, which may have changed the dataset since `iter()`."""
        worker = start_worker(self._context, args)
        worker.is_late = True
        return worker

    def _start_first(self, args: WorkerArgs) -> WorkerProcess:
        if self.get_start_method() != "fork":
            pickle = Pickle(args.config.users_objects, pickler_of(self._context))
            worker = WorkerProcess(FromTrainer(self._context, pickle), args)
            self._pickle = self._pickle or pickle
            return worker
        if self._survey is None:
            self._survey = worker_start.survey_descriptors()
        is_alone = args.config.num_workers == 1
        worker = WorkerProcess(FromTrainer(self._context, files=[] if is_alone else self._survey.files), args)
        self._first_workers.append(worker.pid)
        return worker

    def make(self) -> None:
        """Fork the template, if the first workers have just been started. It may be called again."""
        if self._is_made or (self._survey is None and self._pickle is None):
            return
        self._is_made = True
        self._reservation.enter_context(standard_streams.reserved)
        if self._survey is not None:
            try:
                self._fork(self._survey)
            except OSError as error:
                carry_on("making a template for later workers", error)

    def _fork(self, survey: worker_start.Survey) -> None:
        with contextlib.ExitStack() as childs_ends:
            with no_forks:
                ours, requests = (end.detach() for end in socket.socketpair(type=socket.SOCK_SEQPACKET))
                childs_ends.callback(os.close, requests)
                life, our_life = os.pipe()
                childs_ends.callback(os.close, life)
                sleeper = Sleeper((ours, our_life))
                os.close(ours)
                os.close(our_life)
            util._flush_std_streams()  # type: ignore[attr-defined]  # or each worker would print it again
            with worker_start.starting_a_worker("fork", survey.files) as inheritance:
                crashes.forking_a_worker.now = False  # nobody would see that it has parked
                pid = os.fork()
                if pid == 0:
                    template.main(
                        requests,
                        life,
                        inheritance,
                        self._context,
                        self._config,
                        self._first_workers,
                        survey.channels,
                    )
                self._sleeper, self._pid = sleeper, pid
                lifeline.tie(life, pid)
        launcher_link.tell(worker=pid)

    def give_up(self) -> None:
        """End a template that has died, or that holds a lock for ever. Its workers go on."""
        if sleeper := self._sleeper:
            self._sleeper = None
            sleeper.close()
            self._kill()

    def _kill(self) -> None:
        with contextlib.suppress(ChildProcessError):  # SIGCHLD is ignored, or the user reaps
            if not os.waitpid(self._pid, os.WNOHANG)[0]:
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)

    def prepare_to_close(self) -> None:
        """Let the template leave beside the workers, unless it has to reap some of them."""
        if self._sleeper and not self._has_forked:
            self._sleeper.dismiss()

    def close(self) -> None:
        """End the template, once its workers have gone. Those that are started next count as the first."""
        sleeper = self._sleeper
        try:
            if sleeper:
                sleeper.dismiss()
                if sleeper.has_left_within(_SECONDS_TO_LEAVE) and quick_exit.reap_later(self._pid):
                    self._sleeper = None
                    sleeper.close()
        finally:
            self.give_up()
            self._forget()
            self._reservation.close()


def start_worker(origin: Any, args: WorkerArgs) -> WorkerProcess:
    """Start a worker from `origin`, which is a `Template` or a context of multiprocessing's."""
    if isinstance(origin, Template):
        return origin.start(args)
    if origin.get_start_method() == "fork":
        return WorkerProcess(FromTrainer(origin), args)
    return WorkerProcess(FromTrainer(origin, Pickle(args.config.users_objects, pickler_of(origin))), args)
