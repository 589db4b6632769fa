"""Pass on to the job the signals that reached the launcher but not the job.

The job stays in the launcher's process group, so that the terminal and job control work untouched.
But then a terminal, `killpg` or a scheduler signals both, and passing that on would deliver it twice.
*Catchers* tell the cases apart: idle processes in which such signals stay pending. One is in the
group; the other is not, and so hears only what is sent to every process.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys
import time
from typing import Any

from ...system import lifeline, proc

RELAYED = frozenset(
    {
        signal.Signals[f"SIG{name}"]
        for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU", "PWR")
    }
    | set(range(signal.SIGRTMIN, signal.SIGRTMAX + 1))
)
_FROM_A_TERMINAL = {signal.SIGINT, signal.SIGQUIT}
_BROADCAST_SECONDS = 0.1
"""How long a signal for the whole job may take to reach all of it.

A scheduler goes through its processes one by one.
"""
_STALE_SECONDS = 0.5


class _SignalCatcher:
    """An idle process in which every relayed signal stays pending, where /proc shows it."""

    def __init__(self, life: int, in_group: bool) -> None:
        self._life, self._in_group = life, in_group
        self._pid = self._start()

    def _start(self) -> int:
        # Not a copy of this process, which `pkill` would match by name.
        cat = shutil.which("cat")
        command = [cat] if cat else [sys.executable, "-IS", "-c", "open(0).read()"]
        streams: list[Any] = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
        streams.append((os.POSIX_SPAWN_DUP2, self._life, 0))
        group: dict[str, Any] = {} if self._in_group else {"setpgroup": 0}
        return os.posix_spawn(command[0], command, {}, file_actions=streams, setsigmask=RELAYED, **group)

    def heard(self) -> set[int]:
        pending = int(proc.status(self._pid).get("ShdPnd", "0"), 16)
        return {number for number in RELAYED if pending >> (number - 1) & 1}

    def take(self) -> set[int]:
        """Return the signals that it has heard, and forget them.

        A pending signal cannot be cleared, so another process takes its place.
        """
        if not self.heard():
            return set()
        successor = self._start()
        heard = self.heard()
        self.dismiss()
        self._pid = successor
        return heard

    def dismiss(self) -> None:
        with contextlib.suppress(ChildProcessError):  # someone else killed it, and it has been reaped
            if not os.waitpid(self._pid, os.WNOHANG)[0]:
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)


class Relay:
    """The launcher's signal handling, which gives each signal to the job exactly once."""

    def __init__(self, job: int) -> None:
        """Call it with the relayed signals and SIGCHLD blocked."""
        self._job = job
        # The catchers hold the job's lifeline, so that SIGKILL for the launcher ends the job too.
        life, self._life_writer = os.pipe()
        lifeline.tie(life, job)
        os.set_blocking(life, True)
        self._insider, self._outsider = (
            _SignalCatcher(life, in_group=True),
            _SignalCatcher(life, in_group=False),
        )
        self.heard: set[int] = set()
        """The signals that would end a job, of those that have come."""
        self._heard_since: float | None = None
        self.wakeup, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in (*RELAYED, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)

    def _received(self) -> set[int]:
        try:
            return set(os.read(self.wakeup, 4096)) & RELAYED
        except BlockingIOError:
            return set()

    def pass_on(self) -> None:
        received = self._received()
        deadline = time.monotonic() + _BROADCAST_SECONDS
        while not received <= self._outsider.heard() and time.monotonic() < deadline:
            time.sleep(0.005)
        if not received:
            return
        received |= self._received()
        self.heard |= received & {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
        to_the_group, to_everyone = self._insider.take(), self._outsider.take()
        if not proc.is_available() and _is_in_the_foreground():
            to_the_group = set(_FROM_A_TERMINAL)
        self._heard_since = None
        with contextlib.suppress(ProcessLookupError):
            group = os.getpgid(self._job)
            for number in received - to_everyone:
                if number not in to_the_group:
                    os.kill(self._job, number)
                elif group != os.getpgrp():  # it has left the group, as `timeout` does
                    os.killpg(group, number)

    def forget_stray_signals(self) -> None:
        """Forget a signal that reached a catcher but never the launcher.

        It must not be held against the next.
        """
        now = time.monotonic()
        if not (self._insider.heard() or self._outsider.heard()):
            self._heard_since = None
        elif self._heard_since is None:
            self._heard_since = now
        elif now - self._heard_since > _STALE_SECONDS:
            self._insider.take()
            self._outsider.take()

    def close(self) -> None:
        self._insider.dismiss()
        self._outsider.dismiss()


def _is_in_the_foreground() -> bool:
    try:
        return os.tcgetpgrp(2) == os.getpgrp()
    except OSError:
        return False
