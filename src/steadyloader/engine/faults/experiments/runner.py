"""Load a batch, or parts of it, in throwaway workers. Each load has a deadline."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ....dataset import indices
from ....diagnosis.deaths import DIFFERS_WHEN_CLEAN
from ....forensics.evidence import (
    Caught,
    Death,
    ExitReason,
    Failure,
    Frame,
    Result,
    Stage,
    Trial,
    WorkerPosition,
)
from ....system.signal_handlers import raise_if_from_a_handler
from ....transport.unpacking import pack_index
from ...core.messages import Epoch
from ...core.schedule import Task
from ...protocol import (
    FetchOverrides,
    FilesReadInTurn,
    Reply,
    SamplesLoaded,
    SwallowedError,
    WorkerArgs,
    WorkerConfig,
    overrides_of,
)
from ...state.snapshots import States, Witness, WorkerState
from .probes import Probe, Probes

SECONDS = 60
QUICK_SECONDS = 10
"""The deadline of an experiment that holds up an exception, or a healthy job."""
SECONDS_FOR_REPEATS = 5
MOST_OTHERS = 8
_ATTEMPTS = 3
_LOADS_TO_TRUST = 12
"""A fault that comes on half of all loads is missed once in 4,096 times."""

Outcome = Reply | Death | str
"""What came of a load. A string says why there is no result."""


class Load(NamedTuple):
    """A packed index, and how to load it."""

    packed_index: bytes
    overrides: FetchOverrides | None = None

    @property
    def is_one_at_a_time(self) -> bool:
        """Say whether the samples are loaded singly, and not collated."""
        return self.overrides is not None and self.overrides.probing


def has_loaded(outcome: Outcome) -> bool:
    return isinstance(outcome, Reply) and not isinstance(outcome.content, Failure)


def content_of(outcome: Outcome) -> object:
    return outcome.content if isinstance(outcome, Reply) else None


class Runner:
    """The maker of all of one iterator's experiments."""

    def __init__(self, config: WorkerConfig, probes: Probes) -> None:
        self.probes = probes
        self.epoch = Epoch(-1, None)
        self._config = dataclasses.replace(
            config,
            max_memory=None,
            compare_generators=False,
            finalises_dataset=False,
            is_training=False,
            standby_interval=None,
            is_experiment=True,
            watches_for_swallowed_errors=False,
        )

    def on(self, task: Task, state: WorkerState, seconds: float, **changes: Any) -> Experiments:
        """Prepare experiments on a task, whose workers start from `state`, with `changes` to their config."""
        config = dataclasses.replace(self._config, **changes)
        return Experiments(config, self.probes, self.epoch, task, state, seconds)


@dataclasses.dataclass
class Experiments:
    """The experiments on one task, each in a new process that starts from the same state."""

    config: WorkerConfig
    probes: Probes
    epoch: Epoch
    task: Task
    state: WorkerState
    seconds: float
    opened_files: list[str] | None = dataclasses.field(default=None, init=False)
    """What a failing sample was last seen to open; None if none has been seen to fail."""

    @property
    def forks(self) -> bool:
        return self.probes.start_method == "fork"

    # What to load

    def load_of_batch(self, one_at_a_time: bool = False) -> Load:
        """Return the load of the task as its worker had it, or with its samples apart."""
        if not one_at_a_time:
            return Load(self.task.index, self.task.overrides)
        overrides = overrides_of(self.task)._replace(probing=True, start_states=self.state.states)
        return Load(self.task.index, overrides)

    def load_of(self, keys: Sequence[Any], states: States, **overrides: Any) -> Load:
        """Return the load of some samples, one at a time, from those states of the generators."""
        index = list(keys) if self.config.spec.auto_collation else keys[-1]
        return Load(pack_index(index), FetchOverrides(probing=True, start_states=states, **overrides))

    # Running

    def run(self, load: Load, suspect: WorkerPosition | None = None, is_clean: bool = False) -> Outcome:
        return self.run_in_one_process([load], suspect, is_clean)[-1]

    def run_in_one_process(
        self, loads: Sequence[Load], suspect: WorkerPosition | None = None, is_clean: bool = False
    ) -> list[Outcome]:
        """Do the loads up to the first that fails, or until they have taken long.

        A process that is killed from outside is tried again. At the `suspect` position, a kill counts.
        """
        for _ in range(_ATTEMPTS):
            try:
                probe = self._start(self.config, self.state, is_clean)
            except Exception as error:
                raise_if_from_a_handler(error)
                return [str(error)]
            with contextlib.closing(probe):
                outcomes = self._load_in_turn(probe, loads)
            if not _is_from_outside(outcomes[-1], suspect):
                break
        return outcomes

    def _start(self, config: WorkerConfig, state: WorkerState, is_clean: bool = False) -> Probe:
        return self.probes.start(WorkerArgs(config, self.task.worker, state, is_replacement=True), is_clean)

    def _load_in_turn(self, probe: Probe, loads: Sequence[Load]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        enough = math.inf
        for index, overrides in loads:
            if len(outcomes) > _ATTEMPTS and time.monotonic() > enough:
                break
            task = Task(self.task.worker, self.task.number, index, self.task.serial)
            task.overrides, task.seed = overrides, self.task.seed
            result = probe.load(task, self.epoch, self.seconds)
            outcome = f"no result within {self.seconds:.0f} s" if result is None else result
            outcomes.append(outcome)
            enough = min(enough, time.monotonic() + SECONDS_FOR_REPEATS)
            if not has_loaded(outcome):
                self.opened_files = probe.opened_files() or self.opened_files or []
                break
        return outcomes

    def run_in_a_clean_interpreter(
        self, load: Load, good_keys: Sequence[Any], suspect: WorkerPosition | None = None
    ) -> list[Outcome]:
        """Do a load again and again there. It counts only if a good sample is the same there as in a fork."""
        repeats = [load] * (_LOADS_TO_TRUST if load.is_one_at_a_time else 1)
        if not good_keys:
            return self.run_in_one_process(repeats, suspect, is_clean=True)
        good = self.load_of(good_keys, {}, compares=True)
        outcomes = self.run_in_one_process([good, *repeats], suspect, is_clean=True)
        if isinstance(outcomes[0], str):
            return outcomes
        if not has_loaded(outcomes[0]):
            return ["a sample that loads in a fork fails there"]
        if has_loaded(outcomes[-1]) and self._differs_in_forks(good, outcomes[0]):
            return [f"a good sample is {DIFFERS_WHEN_CLEAN}"]
        return outcomes[1:]

    def _differs_in_forks(self, load: Load, when_clean: Outcome) -> bool:
        """Say whether two forks agree on another result. Samples that always differ show nothing."""
        in_a_fork = content_of(self.run(load))
        if type(in_a_fork) is not SamplesLoaded or in_a_fork == content_of(when_clean):
            return False
        return in_a_fork == content_of(self.run(load))

    # Questions that take one run

    def swallowed_error(self, cycle: Sequence[Frame]) -> Caught | None:
        """Return the error that those functions catch before they call themselves again, if there is one."""
        if not cycle:
            return None
        overrides = overrides_of(self.task)._replace(traced_cycle=tuple(cycle))
        content = content_of(self.run(Load(self.task.index, overrides)))
        return content.error if isinstance(content, SwallowedError) else None

    def files_read_in_turn(self) -> FilesReadInTurn:
        content = content_of(self.run(Load(self.task.index, FetchOverrides(probing=True, repeating=True))))
        return content if isinstance(content, FilesReadInTurn) else FilesReadInTurn([], [])

    def gives_other_records(self, witness: Witness) -> bool:
        content = content_of(self.run(Load(self.task.index, FetchOverrides(witness=witness))))
        return isinstance(content, SamplesLoaded) and content.are_other_records

    def fast_forwards(self) -> bool:
        """Say whether this task's worker gives the stream that the state is from."""
        return has_loaded(self.run(Load(self.task.index)))

    # Other samples

    def try_others(self, suspect_key: Any, other_keys: Iterable[Any], limit: int = MOST_OTHERS) -> Trial:
        """Find out whether any sample but the suspect loads."""
        keys = itertools.islice(self._others(suspect_key, other_keys), limit)
        try:
            return self._try_in_turn(keys)
        except Exception as error:
            raise_if_from_a_handler(error)
            return Trial(Result.INCONCLUSIVE, f"other samples could not be tried: {error}")

    def _try_in_turn(self, keys: Iterable[Any]) -> Trial:
        spec = dataclasses.replace(self.config.spec, policy="raise")
        overrides = FetchOverrides(probing=True, is_patient=False)
        failed, probe, enough = 0, None, math.inf
        with contextlib.ExitStack() as running:
            for key in keys:
                # Other seeds each time: the same random draw might crash any sample.
                if probe is None:
                    config = dataclasses.replace(self.config, spec=spec, base_seed=failed)
                    probe = self._start(config, WorkerState({}))
                    running.callback(probe.close)
                index = pack_index([key] if spec.auto_collation else key)
                task = Task(self.task.worker, 0, index, overrides=overrides, seed=failed)
                result = probe.load(task, self.epoch, min(self.seconds, enough - time.monotonic()))
                enough = min(enough, time.monotonic() + self.seconds)
                if result is None:
                    break
                if has_loaded(result):
                    name = indices.describe(spec.dataset, key)["index"]
                    return Trial(Result.LOADS, f"sample {name!r} loads", witness=(key,))
                if _has_failed_on_a_sample(result):
                    failed += 1
                if isinstance(result, Death):
                    running.close()
                    probe = None
        if failed:
            return Trial(Result.FAILS, f"{failed} other samples were tried, and all fail")
        return Trial(Result.INCONCLUSIVE, "no other sample could be tried")

    def _others(self, suspect_key: Any, other_keys: Iterable[Any]) -> Iterator[Any]:
        """Give some of the sampler's keys, and some from all over: damage is often in one stretch."""
        dataset, known = self.config.spec.dataset, list(other_keys)
        size, spread = indices.size_of(dataset), []
        if size and type(suspect_key) is int:
            spread = [size * eighth // 8 for eighth in (4, 7, 2, 6, 0)]
        step = max(len(known) // MOST_OTHERS, 1)
        seen = {indices.identity(dataset, suspect_key)}
        for key in [*known[-1:], *spread, *known[::step]]:
            if (name := indices.identity(dataset, key)) not in seen:
                seen.add(name)
                yield key


def _has_failed_on_a_sample(result: Reply | Death) -> bool:
    if isinstance(result, Death):
        return result.position.stage is Stage.SAMPLE and result.reason is not ExitReason.SIGNALLED
    return isinstance(result.content, Failure) and result.content.stage is Stage.SAMPLE


def _is_from_outside(outcome: Outcome, suspect: WorkerPosition | None) -> bool:
    if not isinstance(outcome, Death):
        return False
    if outcome.reason is ExitReason.KILLED:
        return outcome.position != suspect
    return outcome.reason is ExitReason.SIGNALLED
