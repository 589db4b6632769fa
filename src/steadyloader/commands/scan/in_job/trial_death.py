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
_STREAMS_BATCHES = 12
"""About how many batches each worker of a stream makes in the trial."""
_SECONDS_AT_ANY_RATE, _SHARE_OF_THE_SCAN = 2, 0.15
_SECONDS_TO_START = 10
_FLAGS = {"state-lost": "--on-state-loss continue", "stream-diverged": "--on-stream-loss continue"}


class Outcome(NamedTuple):
    """What a worker's death gives: `verified`, `differs` or `raises`. None if that could not be tried."""

    recovery: str | None = None
    note: str | None = None


class Pace(NamedTuple):
    """How long the scan of a loader has taken, in seconds."""

    scan: float
    sample: float
    has_ended: bool
    """Whether it has read a whole epoch, and not stopped at `--max-samples`."""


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


def try_a_death(loader: Any, batches: Sequence[list[Any]] | None, pace: Pace) -> Outcome:
    """Load some of `batches` or of a stream, kill the worker, and go on."""
    if not (IS_LINUX and loader.num_workers) or (batches is not None and not batches):
        return Outcome()
    # The variable for this option is the scan's own.
    policy = {"on_bad_sample": options.installed.get("on_bad_sample", "raise")}
    chosen, is_stream = options.resolve(policy | given_options(loader)), batches is None
    if queue := queue_in(loader):  # which the scan has emptied
        return _after_a_loss(f"What a dead worker had taken from {queue} is gone.", chosen, is_stream)
    loads = _STREAMS_BATCHES * (loader.batch_size or 1) if is_stream else 2 * KEYS
    seconds, allowed = loads * pace.sample, max(_SECONDS_AT_ANY_RATE, _SHARE_OF_THE_SCAN * pace.scan)
    outcome = Outcome(None, f"That would take {seconds:.0f} s.")
    if seconds <= allowed:
        outcome = Outcome(None, "The samples could not be loaded again.")
        timeout = _SECONDS_TO_START + 2 * seconds
        with suppress_faults():  # the scan itself tells of a sample that fails
            for_the_trial = dataclasses.replace(chosen, sample_timeout=2 * timeout, record=False)
            outcome = _outcome_of(_incidents_of_a_death(loader, for_the_trial, batches, timeout))
    can_only_read_again = is_stream and not (chosen.stream_standby or is_stateful(loader.dataset))
    is_long = not pace.has_ended or pace.scan > chosen.max_recovery_time
    if outcome.recovery in (None, "verified") and can_only_read_again and is_long:
        reason = (
            f"A new worker reads the stream from its start, which is refused after "
            f"{chosen.max_recovery_time:g} s of an epoch. "
            "--stream-standby prevents that, as does a state_dict()."
        )
        return _after_a_loss(reason, chosen, is_stream)
    return outcome


def _after_a_loss(reason: str, chosen: options.Options, is_stream: bool) -> Outcome:
    if (chosen.on_stream_loss if is_stream else chosen.on_state_loss) == "continue":
        return Outcome("differs", f"records may be lost or repeated. {reason}")
    flag = _FLAGS["stream-diverged" if is_stream else "state-lost"]
    return Outcome("raises", f"{reason} {flag} goes on all the same.")


def _incidents_of_a_death(
    loader: Any, chosen: options.Options, batches: Sequence[list[Any]] | None, timeout: float
) -> list[Incident]:
    observer, workers = _LikeTraining(loader, chosen), 1 if batches else loader.num_workers
    keys = batches and list(itertools.islice(itertools.cycle(batches), len(batches) + _AFTER))
    reader = read_like(loader, chosen, observer, loader.collate_fn, keys, workers)
    reader._timeout = timeout  # it may be a stream that can be read only once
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
