"""In the command: run the job for one sample, and say whether its fault came back."""

from __future__ import annotations

import dataclasses
import signal
import sys
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...forensics.crashes import FATAL_SIGNALS
from ...report.console import say
from ...report.incident import Incident
from ...report.text import render
from ...system import ntstatus
from ...system.platforms import IS_WINDOWS
from ..mailbox import Mailbox
from ..output import never_reached
from ..run.this_system import Launcher
from .text import sample_text

LOADED, FAILED, NOT_REPLAYED = 0, 1, 2
HANGS = ("hang-on-sample", "slow-sample")


class Verdict(NamedTuple):
    """The exit status and the last lines of a replay."""

    status: int
    text: str


class ReplayLauncher(Launcher):
    """A launcher that compares the job's failure with the recorded one."""

    def __init__(self, mailbox: Mailbox, recorded: Incident) -> None:
        super().__init__(None)
        self._mailbox, self._recorded = mailbox, recorded
        self._crash: Incident | None = None

    def publish(self, incident: Incident) -> None:
        if incident.environment.get("pid") not in [news["pid"] for news in self._mailbox.read("replay")]:
            super().publish(incident)
            return
        self._crash = incident
        evidence = {name: value for name, value in incident.evidence.items() if name != "notes"}
        shown = dataclasses.replace(incident, evidence=evidence, done="", advice="")
        say("the process died while it loaded the sample")
        print(render(shown.to_dict()).partition("\n")[2], file=sys.stderr, flush=True)

    def verdict(self, command: list[str], environment: Mapping[str, str]) -> Verdict:
        status = self.run(command, environment)
        if not (all_news := self._mailbox.read("replay")):
            return Verdict(NOT_REPLAYED, f"Nothing was replayed: {never_reached(self._mailbox, status)}.")
        news = all_news[0]
        if news["stage"] == "not-found":
            return Verdict(NOT_REPLAYED, f"Nothing was replayed: {news['what']}.")
        if "fields" in news:
            return Verdict(LOADED, sample_text(news))
        if news["stage"] == "loaded":
            doubts = news["doubts"] or [
                "it may depend on the fork, the epoch, earlier samples, the order of files, or changed data"
            ]
            what = "the sample loads"
            if news["may_be_another"]:
                what = "the item at that position loads, though it may be another if the stream shuffles"
            return Verdict(LOADED, f"The fault did not come back: {what}. But {'; '.join(doubts)}.")
        if (failure := self._failure(news, status)) is None:
            return Verdict(NOT_REPLAYED, "The replay was ended before the sample had loaded or failed.")
        is_same, what = failure
        if not self._recorded.loader:
            return Verdict(FAILED, f"The sample fails: {what}")
        opening = "The fault came back" if is_same else "The sample fails, but not as in the report"
        return Verdict(FAILED, f"{opening}: {what}")

    def _failure(self, news: Mapping[str, Any], status: int) -> tuple[bool, str] | None:
        recorded, timeout = self._recorded, self._mailbox.request["timeout"]
        if news["stage"] == "same":
            return True, news["what"]
        if news["stage"] == "raised":
            same_type = news["type"] == (recorded.evidence.get("error") or {}).get("type")
            return same_type or news["cause"] == recorded.cause, news["what"]
        if crash := self._crash:
            library = f" in {crash.evidence['library']}" if "library" in crash.evidence else ""
            return crash.signal == recorded.signal, f"{crash.signal}{library}"
        if timeout and time.monotonic() - news["began"] >= timeout:
            return recorded.cause in HANGS, f"it had not loaded after {timeout:g} s; its stack is above"
        if status > 0 and status == recorded.evidence.get("exit_code"):
            return True, f"the process exited with code {status}"
        if status < 0 and -status == signal.Signals.__members__.get(str(recorded.signal)):
            return True, f"the process was killed ({recorded.signal})"
        if -status in FATAL_SIGNALS:
            return False, signal.Signals(-status).name
        if IS_WINDOWS and status == ntstatus.EXIT_AFTER_A_SIGNAL and recorded.signal:
            return True, f"{recorded.signal}; its stack is above"
        if ntstatus.is_an_exception(status):
            name = ntstatus.exception_name(status)
            return name == recorded.signal or (recorded.signal, status) == (
                "SIGABRT",
                ntstatus.FAIL_FAST,
            ), name
        return None
