"""In the command: run the job, record it, and end it when the time is up."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import Any

from ...report.console import say
from ...report.redaction import environment_secrets, printable, redact
from ...system import proc
from ..mailbox import Mailbox
from ..run.launcher import Launcher
from . import verdict
from .copies import Copies
from .recording import SECONDS_BETWEEN_LOOKS, Recording
from .sampling import StackSampler

FORMAT = 1
_LOOKS_A_TICK = 5
_SECONDS_AFTER_A_SIGNAL = 3
_SECONDS_FOR_A_STEP = 30


class ProfileLauncher(Launcher):
    """A launcher that profiles the job's loaders from outside."""

    def __init__(self, report_folder: str | None, mailbox: Mailbox, seconds: float) -> None:
        super().__init__(report_folder)
        self._mailbox, self._seconds = mailbox, seconds
        self.recording, self._sampler, self._copies = Recording(), StackSampler(mailbox.path), Copies(mailbox)
        self._signalled_at: float | None = None
        self._is_recording = True
        self._logs: set[str] = set()
        """The files that were open for writing from the start."""
        self._has_told_of_a_file = False
        self.has_ended_the_job = False

    @property
    def was_interrupted(self) -> bool:
        return signal.SIGINT in self._relay.heard

    def wait_for_news(self) -> None:
        for _ in range(_LOOKS_A_TICK):
            self._monitor.step(SECONDS_BETWEEN_LOOKS)
            if self._is_recording and time.monotonic() > self.recording.ended + SECONDS_BETWEEN_LOOKS / 2:
                had_begun = self.recording.began
                self.recording.look(self._monitor.trainers)
                if self.recording.began and not had_begun:
                    self._logs = self._files_being_written()
                    say(f"profiling for at most {self._seconds:g} s (--seconds); Ctrl-C stops sooner")
            elif not self._is_recording and not self.has_ended_the_job and self._may_end_the_job():
                self._end_the_job()

    def tick(self) -> None:
        now = time.monotonic()
        if self._relay.heard:
            self._signalled_at = self._signalled_at or now
        if self._is_recording and (self._signalled_at or now > (self.recording.began or now) + self._seconds):
            self.after_the_job()
        if self._is_recording:
            self._sampler.follow(self.recording)
            self._copies.measure(self.recording)

    def after_the_job(self) -> None:
        if self._is_recording:
            self._is_recording = False
            if not self._signalled_at:  # or it would see the job's clean-up
                self.recording.look(self._monitor.trainers)
            self._copies.measure(self.recording, is_last=True)
            self._sampler.stop()

    def _may_end_the_job(self) -> bool:
        """Say whether the job can be ended now, when no rank may be writing a checkpoint.

        Each must be in a loader, or have just left one.
        """
        now = time.monotonic()
        is_overdue = now > self.recording.ended + _SECONDS_FOR_A_STEP
        if self._signalled_at:
            is_a_good_time = now > self._signalled_at + _SECONDS_AFTER_A_SIGNAL
        else:
            is_a_good_time = is_overdue or all(
                any(e.is_waiting or (e.is_open and now - e.since < SECONDS_BETWEEN_LOOKS) for e in epochs)
                for epochs in (each.epochs() for each in self._monitor.trainers if proc.is_alive(each.pid))
            )
        if not is_a_good_time or not (files := self._files_being_written() - self._logs):
            return is_a_good_time
        if is_overdue:
            say(printable(f"ended the job with {min(files)} still open for writing; it may be incomplete"))
        elif not self._has_told_of_a_file:
            self._has_told_of_a_file = True
            say(
                printable(f"waiting up to {_SECONDS_FOR_A_STEP} s for the job to finish writing {min(files)}")
            )
        return is_overdue

    def _files_being_written(self) -> set[str]:
        return {path for pid in proc.with_descendants(self.job) for path in proc.files_being_written(pid)}

    def _end_the_job(self) -> None:
        """Kill all of the job's processes.

        No `finally` block or exit hook runs: one might save a barely trained model over a good one.
        """
        self.has_ended_the_job = True
        for pid in proc.with_descendants(self.job):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)

    def _compare_ranks(self, status: int | None) -> None:
        if not self.has_ended_the_job:
            super()._compare_ranks(status)

    def profile(self) -> dict[str, Any]:
        recording, sampler = self.recording, self._sampler
        loaders = [
            verdict.judge(record, recording, sampler, self._copies) for record in recording.loaders.values()
        ]
        is_missing_lines = any(each["bottleneck"] != "none" for each in loaders) and not any(
            each["lines"] or each["library_lines"] for each in loaders
        )
        profile = {
            "format": FORMAT,
            "kind": "profile",
            "seconds": round(recording.seconds, 2),
            "loaders": sorted(loaders, key=lambda loader: -loader["wait_seconds"]),
            "missing": [sampler.problem] if sampler.problem and is_missing_lines else [],
        }
        return dict(redact(profile, environment_secrets()))
