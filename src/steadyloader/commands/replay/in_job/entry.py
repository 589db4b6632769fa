"""In the job: wait for the incident's loader, and load its sample here."""

from __future__ import annotations

import bdb
import faulthandler
import os
import pdb
import sys
import time
from collections.abc import Callable
from typing import Any

from ....dataset.shapes import outline
from ....engine.reporting.loader_names import answers_to, name_of
from ....engine.reporting.loader_record import record_of
from ....forensics.exceptions import capture
from ....report.console import say
from ....report.incident import Incident
from ....report.redaction import environment_secrets, printable, printable_lines, redact_text
from ....report.text import error_line, loader_line
from ....system import process_tree, windows
from ....system.platforms import IS_LINUX, IS_WINDOWS
from ....transport.unpacking import pack_index
from ...inject.loaders import existing, is_before_training, is_still_to_come, rank_and_world, those_named
from ...mailbox import Mailbox
from ...output import say_job_runs_on
from ...unusual.measures import measure
from .contents import outline_lines
from .others import Compared
from .sample import NotFound, RecordedSample


class Replay:
    """The part of `replay` that runs in one process of the job."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self._request = mailbox, mailbox.request
        self._incident = Incident.from_dict(self._request["incident"])
        self._doubts: list[str] = []

    def on_loader(self, iterated: Any) -> bool:
        """Replay the sample if the incident's loader exists by now, and return whether the replay is over."""
        if (loader := self._pick(existing(iterated), iterated)) is None:
            say_job_runs_on()
            return False
        rank, world = rank_and_world()
        recorded = self._incident.environment.get("rank")
        if rank == (recorded if isinstance(recorded, int) and recorded < world else 0):
            self._replay(loader)
        else:
            self._wait_for_that_rank()
        return True

    def _pick(self, loaders: list[Any], iterated: Any) -> Any:
        if selector := self._request["loader"]:
            return next((loader for loader in loaders if answers_to(loader, selector)), None)
        recorded = self._incident.loader
        if not recorded:  # there is no report
            return None if is_before_training() else iterated
        if is_still_to_come(recorded, loaders):
            return None  # one function may build the training loader, and later the one that is meant
        alike = those_named(recorded, loaders)
        if len(alike) > 1:
            numbers = ", ".join(str(record_of(one).number) for one in alike)
            self._doubts = [f"loaders {numbers} all fit the report, and --loader picks another"]
        return next(iter(alike), None)

    def _wait_for_that_rank(self) -> None:
        while not any(
            news["stage"] != "loading" or not process_tree.is_alive(news["pid"])
            for news in self._mailbox.read("replay")
        ):
            time.sleep(0.05)

    def _replay(self, loader: Any) -> None:
        recorded = RecordedSample(loader, self._incident)
        try:
            load = recorded.prepare()
            say(printable(f"loading it in process {os.getpid()}, from loader {loader_line(name_of(loader))}"))
            self._mailbox.write("replay", stage="loading", began=time.monotonic())
            outcome = self._outcome_of(load, loader)
        except NotFound as reason:
            outcome = {"stage": "not-found", "what": str(reason)}
        except Exception as error:
            outcome = {"stage": "not-found", "what": f"setting up as its worker raised {error!r}"}
        self._mailbox.write(
            "replay", doubts=self._doubts + recorded.doubts, may_be_another=recorded.may_be_another, **outcome
        )

    def _outcome_of(self, load: Callable[[], Any], loader: Any) -> dict[str, Any]:
        if not IS_LINUX:  # whose launcher would show the stacks
            faulthandler.enable(2)
        if IS_WINDOWS and not self._request["pdb"]:
            windows.crash_without_a_dialog()
        if timeout := self._request["timeout"]:
            faulthandler.dump_traceback_later(timeout, exit=True, file=2)
        try:
            sample = _stepping_into(load) if self._request["pdb"] else load()
            if self._incident.evidence.get("stage") == "collate" and loader.batch_sampler is not None:
                loader.collate_fn([sample])
        except (NotFound, KeyboardInterrupt):
            raise
        except bdb.BdbQuit:
            raise NotFound("the debugger was quit") from None
        except BaseException as error:
            faulthandler.cancel_dump_traceback_later()
            caught = capture(error)
            print(
                printable_lines(redact_text(caught.traceback, environment_secrets())), end="", file=sys.stderr
            )
            if self._request["pdb"]:
                pdb.post_mortem(error.__traceback__)
            what = error_line(caught.as_evidence()["error"])
            return {"stage": "raised", "type": caught.type_name, "cause": caught.cause, "what": what}
        faulthandler.cancel_dump_traceback_later()
        if not self._incident.loader:
            return self._compared(sample, loader)
        return self._look_at(sample)

    def _compared(self, sample: Any, loader: Any) -> dict[str, Any]:
        """Describe a sample of which no report tells, and compare it with others."""
        compared, described = Compared(loader), dict(self._incident.sample or {})
        compared.add(measure([sample]), [described])
        compared.finish([described.get("sampler_index")])
        return {"stage": "loaded", "fields": outline_lines(sample), **described, **compared.as_fields()}

    def _look_at(self, sample: Any) -> dict[str, Any]:
        evidence = self._incident.evidence
        mismatch = evidence.get("mismatch") or {}
        if (
            "found" in mismatch
            and outline(sample).get(mismatch.get("path", ""), "nothing") == mismatch["found"]
        ):
            return {"stage": "same", "what": mismatch.get("description", "it has the same odd shape")}
        if self._incident.cause == "unpicklable-batch":
            try:
                pack_index(sample)
            except Exception as error:
                return {"stage": "same", "what": f"it cannot be pickled: {error}"}
        return {"stage": "loaded"}


def _stepping_into(load: Callable[[], Any]) -> Any:
    """Call `load` under the debugger, which stops at the first line of the dataset's code."""
    debugger = pdb.Pdb(skip=["steadyloader.*", "torch.utils.data.*"])
    debugger.reset()
    sys.settrace(debugger.trace_dispatch)
    try:
        return load()
    finally:
        sys.settrace(None)
