"""The fault policy of a loader without workers, where nothing can be replaced or tried elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...diagnosis import checks
from ...diagnosis.errors import judge_exception
from ...forensics.evidence import NOT_TRIED, Failure
from ...options import Options
from ...report.console import warn
from ..core.messages import Action, Epoch, Event, Replied, Settle, Start, Tick, Vacant
from ..core.schedule import Task
from ..fetch_spec import FetchSpec
from ..protocol import SampleFailure
from ..reporting.observer import BatchContext
from ..reporting.reporter import Reporter
from ..watchers.memory_growth import MemoryGrowth
from ..worker.retry import NothingLoads
from ..worker.retry_check import Damaged
from .bad_samples import BadSamples


class InlineFaults:
    """The supervisor's fault policy for the inline backend, whose replies are answers already."""

    def __init__(
        self, spec: FetchSpec, options: Options, reporter: Reporter, context_of: Callable[[Any], BatchContext]
    ) -> None:
        """`context_of` describes the batch of an index that has just been loaded."""
        self._reporter, self._context_of = reporter, context_of
        self._bad_samples = BadSamples(spec, options, reporter)
        self._memory = MemoryGrowth(spec, options, reporter)

    def start_epoch(self, epoch: Epoch, indices: Any, is_a_resume: bool) -> None:
        pass

    def decide(self, event: Event) -> Sequence[Action]:
        if type(event) is Replied:
            return (Settle(event.worker, event.reply),)
        if type(event) is Vacant:
            return (Start(event.worker, event.need),)
        if type(event) is Tick:
            self._memory.look(event.pids)
        return ()

    def account_for(self, task: Task) -> None:
        if task.answer and task.answer.failures:
            self._bad_samples.account_for(task.answer.failures, self._context_of(task.index))

    def report_unused(self, task: Task, result: Any) -> None:
        pass

    def timeout_error(self, seconds: float, activities: Mapping[int, Any]) -> Exception:
        raise NotImplementedError("torch allows no timeout without workers")

    def explain(
        self,
        error: BaseException,
        failure: Failure,
        failures: Sequence[SampleFailure],
        index: Any,
        any_batch_made: bool,
    ) -> None:
        """Add the report to an exception that is on its way out of `next()`, or raise a clearer one.

        `failure` describes it, and `failures` are the other samples of its batch that have failed.
        """
        context = self._context_of(index)
        self._bad_samples.report_failed_batch(failures, context)
        if isinstance(error, Damaged):
            failure, error = checks.retry_given_up(failure, error.reason, False), error.error
        finding = judge_exception(failure, any_batch_made, lambda cycle: None, lambda: NOT_TRIED)
        # A RecursionError's own chain would print thousands of lines.
        if isinstance(error, NothingLoads | StopIteration) or finding.cause == "retry-recursion":
            raise self._reporter.error_from_worker(failure, finding, context) from None
        text = self._reporter.raised(finding, context)[1]
        if hasattr(error, "add_note"):
            error.add_note(text)
        else:  # Python 3.10
            warn(text)
