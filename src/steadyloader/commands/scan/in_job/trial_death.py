"""Kill a worker of the scan's own, to find what its death would do to the training run."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from .... import options
from ....engine.reporting.loader_record import record_of
from ....engine.selection import given_options
from ....engine.state import shared_sources
from ....engine.worker.dataset_state import is_stateful
from ....report.incident import Incident, WorkerError
from ....system.platforms import IS_LINUX
from ....system.signal_handlers import suppress_faults
from ...inject.reader import read_like
from ...inject.reading import Quiet

KEYS = 32
"""How many samples are loaded, which is as many as a new worker can be checked against."""
_BEFORE_THE_DEATH, _AFTER = 2, 4
_SECONDS = 30
_FLAGS = {"state-lost": "--on-state-loss continue", "stream-diverged": "--on-stream-loss continue"}


class Outcome(NamedTuple):
    """What a worker's death gives: `verified`, `differs` or `raises`. None if that could not be tried."""

    recovery: str | None = None
    note: str | None = None


class _LikeTraining(Quiet):
    """The observer of the trial, which keeps every incident."""

    is_training = True

    def __init__(self, loader: Any, chosen: options.Options) -> None:
        super().__init__(record_of(loader).blank_copy(), chosen)
        self.incidents: list[Incident] = []

    def on_incident(self, incident: Incident) -> None:
        self.incidents.append(incident)


def queue_in(loader: Any) -> shared_sources.Source | None:
    return next((each for each in shared_sources.find({"dataset": loader.dataset}) if each.is_a_queue), None)


def try_a_death(loader: Any, batches: Sequence[list[Any]] | None, epoch_seconds: float) -> Outcome:
    """Load some of `batches` or of a stream, kill the worker, and go on. An epoch takes `epoch_seconds`."""
    if not (IS_LINUX and loader.num_workers) or (batches is not None and not batches):
        return Outcome()
    if queue := queue_in(loader):  # which the scan has emptied
        return Outcome("raises", f"What a dead worker had taken from {queue} is gone.")
    # The variable for this option is the scan's own.
    policy = {"on_bad_sample": options.installed.get("on_bad_sample", "raise")}
    chosen = options.resolve(policy | given_options(loader))
    chosen = dataclasses.replace(chosen, sample_timeout=chosen.sample_timeout or _SECONDS, record=False)
    outcome = Outcome()
    with suppress_faults():  # the scan itself tells of a sample that fails
        outcome = _outcome_of(_incidents_of_a_death(loader, chosen, batches))
    can_only_read_again = batches is None and not (chosen.stream_standby or is_stateful(loader.dataset))
    if outcome.recovery == "verified" and can_only_read_again and epoch_seconds > chosen.max_recovery_time:
        return Outcome(
            "raises",
            f"A new worker reads the stream from its start, so a death after {chosen.max_recovery_time:g} s "
            "of an epoch raises. --stream-standby prevents that, as does a state_dict().",
        )
    return outcome


def _incidents_of_a_death(
    loader: Any, chosen: options.Options, batches: Sequence[list[Any]] | None
) -> list[Incident]:
    observer, workers = _LikeTraining(loader, chosen), 1 if batches else loader.num_workers
    keys = batches and list(itertools.islice(itertools.cycle(batches), len(batches) + _AFTER))
    reader = read_like(loader, chosen, observer, loader.collate_fn, keys, workers)
    try:
        for _ in range(max(len(batches) - _BEFORE_THE_DEATH, 1) if batches else _BEFORE_THE_DEATH * workers):
            next(reader)
        reader._supervisor.finish_prefetching()
        reader._workers[0].kill()
        for _ in itertools.islice(reader, _AFTER * workers):
            pass
    except WorkerError:
        pass
    finally:
        reader._shutdown_workers()
    return observer.incidents


def _outcome_of(incidents: list[Incident]) -> Outcome:
    for incident in incidents:
        if incident.action == "raised":
            if flag := _FLAGS.get(incident.cause):
                return Outcome("raises", f"{incident.summary}. {flag} goes on all the same.")
            return (
                Outcome("raises", f"{incident.summary}.") if incident.cause == "lock-abandoned" else Outcome()
            )
    for incident in incidents:
        if (recovery := incident.evidence.get("recovery")) in ("verified", "differs"):
            return Outcome(recovery, incident.evidence["recovery_note"] if recovery == "differs" else None)
    return Outcome()
