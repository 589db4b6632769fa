"""The experiments that tell a bad sample from a bad fork, a bad machine and bad code.

Each runs in a throwaway process, with a deadline.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...dataset import indices
from ...diagnosis.deaths import DIFFERS_WHEN_CLEAN, what_happened
from ...forensics import opened_files
from ...forensics.evidence import (
    NOT_TRIED,
    Caught,
    Death,
    Draws,
    ExitReason,
    Failure,
    Frame,
    Result,
    Stage,
    Trial,
    WorkerPosition,
)
from ...options import Options
from ...spawning.clean_start import CleanContext
from ...spawning.worker_pickling import dumps_for_probe
from ...system.signal_handlers import raise_if_from_a_handler
from ...transport.unpacking import pack_index
from ..protocol import (
    FetchOverrides,
    FilesReadInTurn,
    Reply,
    SamplesLoaded,
    SwallowedError,
    WorkerArgs,
    WorkerConfig,
)
from ..state.snapshots import Epoch, States, Witness, WorkerState
from ..trainer.scheduler import Task
from .probe import Probe

_MAX_OTHERS = 8
_ATTEMPTS = 3
LOADS_TO_TRUST = 12
"""A fault that comes on half of all loads is missed once in 4,096 times."""
FORKS_TO_TRUST = 8
_SECONDS_FOR_REPEATS = 5

Outcome = Reply | Death | str
"""A string says why there is no result."""
Load = tuple[bytes, FetchOverrides | None]
"""A packed index, and how to load it."""


class Experiments:
    """The experiments on one batch, each from the state in which its worker began it."""

    def __init__(
        self,
        config: WorkerConfig,
        options: Options,
        epoch: Epoch,
        task: Task,
        state: WorkerState,
        seconds: float,
    ) -> None:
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
        self._options, self._epoch, self._task = options, epoch, task
        self._state, self._seconds = state, seconds
        self.opened_files: list[str] | None = None
        """What a failing sample was last seen to open; None if none has been seen to fail."""

    def _probe(self, context: Any, config: WorkerConfig, state: WorkerState) -> Probe:
        return Probe(
            context, WorkerArgs(config, self._task.worker, state, is_replacement=True), self._options
        )

    def _load_of_batch(self, singly: bool) -> Load:
        task = self._task
        probing = (task.overrides or FetchOverrides())._replace(probing=True, start_states=self._state.states)
        return task.packed_index, probing if singly else task.overrides

    def rerun(
        self, context: Any, suspect: WorkerPosition | None, singly: bool, traced_cycle: Sequence[Frame] = ()
    ) -> Outcome:
        """Load the batch again."""
        overrides = self._load_of_batch(singly)[1]
        if traced_cycle:
            overrides = (overrides or FetchOverrides())._replace(traced_cycle=tuple(traced_cycle))
        return self._run(context, suspect, overrides)

    def _run(self, context: Any, suspect: WorkerPosition | None, overrides: FetchOverrides | None) -> Outcome:
        return self.in_one_process(context, [(self._task.packed_index, overrides)], suspect)[-1]

    def in_one_process(
        self, context: Any, loads: Sequence[Load], suspect: WorkerPosition | None = None
    ) -> list[Outcome]:
        """Up to the first that fails. Repeats stop early if they are slow."""
        for _ in range(_ATTEMPTS):
            try:
                probe = self._probe(context, self._config, self._state)
            except Exception as error:
                raise_if_from_a_handler(error)
                return [str(error)]
            with contextlib.closing(probe):
                outcomes = self._load_in_turn(probe, loads)
            if not (isinstance(last := outcomes[-1], Death) and _is_from_outside(last, suspect)):
                break
        return outcomes

    def _load_in_turn(self, probe: Probe, loads: Sequence[Load]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        enough = math.inf
        for packed_index, overrides in loads:
            if len(outcomes) > _ATTEMPTS and time.monotonic() > enough:
                break
            probe.worker.request(self._task.serial, self._epoch, packed_index, overrides, self._task.seed)
            result = probe.result(time.monotonic() + self._seconds)
            outcomes.append(f"no result within {self._seconds:.0f} s" if result is None else result)
            enough = min(enough, time.monotonic() + _SECONDS_FOR_REPEATS)
            if not has_loaded(outcomes[-1]):
                self.opened_files = opened_files.of_worker(probe.worker.progress) or self.opened_files or []
                break
        return outcomes

    def load_of(self, keys: Sequence[Any], states: States, **overrides: Any) -> Load:
        index = list(keys) if self._config.spec.auto_collation else keys[-1]
        return pack_index(index), FetchOverrides(probing=True, start_states=states, **overrides)

    def in_a_clean_interpreter(
        self, context: Any, load: Load, witness: Sequence[Any], suspect: WorkerPosition | None = None
    ) -> list[Outcome]:
        """That load, again and again. It counts only if a good sample is the same there as in a fork."""
        good = [self.load_of(witness, {}, compares=True)] if witness else []
        loads = [*good, *[load] * (LOADS_TO_TRUST if load[1] and load[1].probing else 1)]
        outcomes = self.in_one_process(CleanContext(dumps_for_probe), loads, suspect)
        if not good or isinstance(outcomes[0], str):
            return outcomes
        if not has_loaded(outcomes[0]):
            return ["a sample that loads in a fork fails there"]
        if has_loaded(outcomes[-1]):
            forks = (self.in_one_process(context, good)[0] for _ in range(2))
            first = _content(next(forks))
            # Samples that differ from one fork to the next say nothing about the interpreter.
            if type(first) is SamplesLoaded and _content(outcomes[0]) != first == _content(next(forks)):
                return [f"a good sample is {DIFFERS_WHEN_CLEAN}"]
        return outcomes[1:]

    def swallowed_error(self, context: Any, cycle: Sequence[Frame]) -> Caught | None:
        result = self.rerun(context, None, singly=False, traced_cycle=cycle) if cycle else None
        content = _content(result)
        return content.error if isinstance(content, SwallowedError) else None

    def files_read_in_turn(self, context: Any) -> FilesReadInTurn:
        result = self._run(context, None, FetchOverrides(probing=True, repeating=True))
        content = _content(result)
        return content if isinstance(content, FilesReadInTurn) else FilesReadInTurn([], [])

    def gives_other_records(self, context: Any, witness: Witness) -> bool:
        content = _content(self._run(context, None, FetchOverrides(witness=witness)))
        return isinstance(content, SamplesLoaded) and content.are_other_records

    def fast_forwards(self, context: Any) -> bool:
        """Whether this task's worker gives the stream that the state is from."""
        result = self._run(context, None, None)
        return isinstance(result, Reply) and not isinstance(result.content, Failure)

    def whole_batch(self, context: Any, setting: str) -> Trial:
        result = self.rerun(context, None, singly=False)
        if isinstance(result, Reply) and not isinstance(result.content, Failure):
            return Trial(Result.LOADS, f"the batch loads in {setting}")
        return Trial(Result.INCONCLUSIVE, f"the batch could not be made in {setting} either")

    def trial(self, context: Any, death: Death, setting: str, processes: int = 1) -> Trial:
        """Does the failure come back in any of so many processes? `setting` names their kind."""
        deadline = time.monotonic() + _SECONDS_FOR_REPEATS
        for number in range(processes):
            trial = self._judge(self.rerun(context, death.position, self._is_singly(death)), death, setting)
            if trial.result is not Result.LOADS:
                return trial._replace(is_sporadic=number > 0)
            if number and time.monotonic() > deadline:
                break
        return trial

    def clean_trial(self, context: Any, death: Death, witness: Sequence[Any]) -> Trial:
        load = self._load_of_batch(self._is_singly(death))
        outcomes = self.in_a_clean_interpreter(context, load, witness, death.position)
        return self._judge(outcomes[-1], death, "a clean interpreter")._replace(is_sporadic=len(outcomes) > 1)

    def _is_singly(self, death: Death) -> bool:
        return death.position.stage is Stage.SAMPLE and self._config.spec.loads_by_index

    def _judge(self, result: Outcome, death: Death, setting: str) -> Trial:
        suspect, singly = death.position, self._is_singly(death)
        slot: int | None
        if isinstance(result, str):
            return Trial(Result.INCONCLUSIVE, f"could not be tried in {setting}: {result}")
        if isinstance(result, Death):
            if result.is_like(death):
                return Trial(Result.FAILS, f"fails in {setting} too")
            stage, slot, problem = result.position.stage, result.position.slot, f"it {what_happened(result)}"
        elif isinstance(result.content, Failure):
            failure = result.content
            stage, slot = failure.stage, failure.slot
            problem = (
                f"{failure.error.type_name}: {failure.error.message[:300]}"
                if failure.error
                else "it differed"
            )
        else:
            return Trial(Result.LOADS, f"loads in {setting}")
        if singly and stage is Stage.SAMPLE and slot is not None and slot > suspect.slot:
            return Trial(Result.LOADS, f"loads in {setting}")
        return Trial(
            Result.INCONCLUSIVE, f"could not be tried in {setting}: while {stage.activity}, {problem}"
        )

    def alone(self, context: Any, keys: list[Any], death: Death) -> Trial:
        """Does the suspect fail without the samples before it, which may have damaged the process?"""
        slot = death.position.slot
        first = dataclasses.replace(death, position=death.position._replace(slot=0))

        def only(some: list[Any], state: WorkerState, overrides: FetchOverrides) -> Experiments:
            task = dataclasses.replace(self._task, packed_index=pack_index(some), overrides=overrides)
            return Experiments(self._config, self._options, self._epoch, task, state, self._seconds)

        def from_state(state: WorkerState) -> Trial:
            redrawn = (0,) * self._task.redrawn.count(slot)
            lone = only(keys[slot : slot + 1], state, FetchOverrides(redrawn=redrawn))
            trial = lone.trial(context, first, "a worker that loads it alone", FORKS_TO_TRUST)
            self.opened_files = self.opened_files if lone.opened_files is None else lone.opened_files
            return trial

        crashing = frozenset(earlier for earlier in self._task.crashing_slots if earlier < slot)
        before = (self._task.overrides or FetchOverrides())._replace(crashing_slots=crashing)
        reply = only(keys[:slot], self._state, before).rerun(context, None, singly=True)
        its_turn = (
            reply.changed_states
            if isinstance(reply, Reply) and type(reply.content) is SamplesLoaded
            else None
        )
        trial = from_state(WorkerState(its_turn) if its_turn else self._state)
        if not its_turn:  # it may need the very random numbers that its turn gives it
            return NOT_TRIED if trial.result is Result.LOADS else trial
        return trial._replace(draws=Draws(its_turn))

    def other_samples(
        self, context: Any, suspect_key: Any, other_keys: Iterable[Any], limit: int = _MAX_OTHERS
    ) -> Trial:
        return self._any_loads(context, itertools.islice(self._others(suspect_key, other_keys), limit))

    def _any_loads(self, context: Any, keys: Iterable[Any]) -> Trial:
        spec = dataclasses.replace(self._config.spec, policy="raise")
        deadline = time.monotonic() + self._seconds
        failed = 0
        probe = None
        try:
            for key in keys:
                # Other seeds each time: the same random draw might crash any sample.
                config = dataclasses.replace(self._config, spec=spec, base_seed=failed)
                probe = probe or self._probe(context, config, WorkerState({}))
                index = pack_index([key] if spec.auto_collation else key)
                overrides = FetchOverrides(probing=True, is_patient=False)
                probe.worker.request(0, self._epoch, index, overrides, failed)
                result = probe.result(deadline)
                if result is None:
                    break
                if isinstance(result, Death):
                    probe.close()
                    probe = None
                    failed += (
                        result.position.stage is Stage.SAMPLE and result.reason is not ExitReason.SIGNALLED
                    )
                elif isinstance(result.content, Failure):
                    failed += result.content.stage is Stage.SAMPLE
                else:
                    name = indices.describe(spec.dataset, key)["index"]
                    return Trial(Result.LOADS, f"sample {name!r} loads", witness=(key,))
        except Exception as error:
            raise_if_from_a_handler(error)
            return Trial(Result.INCONCLUSIVE, f"other samples could not be tried: {error}")
        finally:
            if probe:
                probe.close()
        if failed:
            return Trial(Result.FAILS, f"{failed} other samples were tried, and all fail")
        return Trial(Result.INCONCLUSIVE, "no other sample could be tried")

    def _others(self, suspect_key: Any, other_keys: Iterable[Any]) -> Iterator[Any]:
        """Some of the sampler's, and some from all over the dataset: damage is often in one stretch."""
        dataset = self._config.spec.dataset
        known = list(other_keys)
        size = indices.size_of(dataset) or 0
        spread = (
            [size * eighth // 8 for eighth in (4, 7, 2, 6, 0)] if size and type(suspect_key) is int else []
        )
        seen = {indices.identity(dataset, suspect_key)}
        for key in [*known[-1:], *spread, *known[:: max(len(known) // _MAX_OTHERS, 1)]]:
            if (name := indices.identity(dataset, key)) not in seen:
                seen.add(name)
                yield key


def has_loaded(outcome: Outcome) -> bool:
    return isinstance(outcome, Reply) and not isinstance(outcome.content, Failure)


def _content(result: object) -> object:
    return result.content if isinstance(result, Reply) else None


def _is_from_outside(death: Death, suspect: WorkerPosition | None) -> bool:
    return death.reason is ExitReason.SIGNALLED or (
        death.reason is ExitReason.KILLED and death.position != suspect
    )
