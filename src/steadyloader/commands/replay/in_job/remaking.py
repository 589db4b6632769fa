"""Make one worker's batches again from their recipes, in a process that has loaded nothing yet."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .... import torch_private
from ....dataset import indices
from ....engine.core.messages import Epoch
from ....engine.fetch_spec import FetchSpec, IterableSpec, MapSpec
from ....engine.protocol import FetchOverrides
from ....engine.recipes import keys
from ....engine.resume import dataset_epochs
from ....engine.state import state_text
from ....engine.state.fingerprint import (
    DIGEST_KIND,
    differing_parts,
    fingerprint_of,
    fingerprint_of_attributes,
)
from ....engine.state.generators import Generators
from ....engine.state.snapshots import States
from ....engine.worker.map_fetcher import MapFetcher
from ....engine.worker.seeding import become_worker, with_sharding
from ....engine.worker.stream_fetcher import EndOfStream
from ....engine.worker.stream_reader import StreamReader
from ....engine.worker.trainer_link import TrainerLink
from ....forensics.progress import Progress
from ....system.signal_handlers import suppress_faults
from ....transport.unpacking import Shrunk, pack_index
from .collating import Collating, Made

Line = Mapping[str, Any]

_ALL_DETAIL = 1 << 30


@dataclasses.dataclass
class Remaking:
    """The work for one worker of one recorded epoch. It pickles if the loader's own parts do."""

    dataset: Any
    collating: Collating
    worker_init_fn: Callable[[int], None] | None
    batch_size: int | None
    drop_last: bool
    epoch: Line
    lines: Sequence[Line]
    """The worker's batches in their order, with those that only bring the generators to a wanted one."""
    wanted: Sequence[int]
    described_keys: Mapping[str, Any]
    """The sampler's keys that a record can only describe, by the `repr` of that description."""

    def __call__(self) -> dict[int, Made]:
        """Return what came of each wanted batch, by its number."""
        made: dict[int, Made] = {}
        try:
            self._begin()
            if self.epoch["is_stream"]:
                self._read_stream(made)
            else:
                self._load_by_keys(made)
        except EndOfStream:
            return {number: Made(error="the stream now ends before it") for number in self.wanted} | made
        except Exception as error:
            return {number: Made.of_error(error) for number in self.wanted} | made
        return made

    def _begin(self) -> None:
        """Give the dataset its epoch's number, and this process the seeds and the identity of the worker."""
        epoch, dataset, worker = self.epoch, self.dataset, self.lines[0]["worker"]
        dataset_epochs.set_epoch(dataset, epoch.get("dataset_epoch"))
        if worker is not None:
            become_worker(worker, epoch["workers"], epoch["base_seed"], epoch.get("shared_seed"), dataset)
            if init := with_sharding(self.worker_init_fn, dataset, epoch["world_size"], epoch["rank"]):
                init(worker)
        self._generators = Generators({"dataset": dataset, "collate_fn": self.collating.collate_fn})

    def _spec(self, kind: type[MapSpec | IterableSpec], dataset: Any) -> FetchSpec:
        epoch = self.epoch
        settings = epoch["is_batched"], self.drop_last, epoch["policy"], epoch["refill_empty"]
        return kind(dataset, self.collating, *settings)

    def _checked(self, line: Line, batch: Any) -> Made:
        """Compare a batch with the one that training got."""
        expected = tuple(line["fingerprint"])
        if not expected or self.epoch["fingerprints"] != DIGEST_KIND:
            return Made()
        take = fingerprint_of_attributes if line["worker"] is None else fingerprint_of
        found = take(batch, expected[0])
        if found == expected:
            return Made("verified", is_a_spot_check=take(batch, _ALL_DETAIL)[1:] != found[1:])
        return Made("differs", differing_parts(batch, found, expected))

    # A map-style dataset

    def _load_by_keys(self, made: dict[int, Made]) -> None:
        for line in self.lines:
            try:
                outcome, batch, slots = self._make(line)
            except Exception as error:
                outcome = Made.of_error(error)
            else:
                outcome.slots = slots
                if line["batch"] in self.wanted:
                    self.collating.complete(outcome, batch, line["batch"])
            if line["batch"] in self.wanted:
                made[line["batch"]] = outcome

    def _make(self, line: Line) -> tuple[Made, Any, list[int] | None]:
        """Make a batch, and try again if it differs: a dataset may seed or make its generators on first use.

        The last try is for a sample that was left out then, and loads now.
        """
        states = self._generators.capture() | _states_in(line, "states")
        crashing = frozenset(line.get("crashing", ()))
        left_out = frozenset(range(line.get("size", 0))).difference(line.get("slots", ()))
        self.collating.is_watching = line["batch"] in self.wanted
        for absent in (crashing, crashing, *([crashing | left_out] if left_out - crashing else ())):
            self._generators.search_and_restore(states)
            if "seed" in line:
                self._generators.seed(line["seed"])
                torch_private.set_worker_seed(line["seed"])
            batch, slots = self._fetch(line, absent)
            outcome = self._checked(line, batch)
            if outcome.check != "differs":
                break
        return outcome, batch, slots

    def _fetch(self, line: Line, absent: frozenset[int]) -> tuple[Any, list[int] | None]:
        dataset, by_slot = self._located(line)
        size = line.get("size", len(by_slot))
        index: Any = by_slot[:size] if self.epoch["is_batched"] else by_slot[0]
        index = keys.with_its_type(index, line)
        if "excluded" in line:
            index = Shrunk(index)
            index.excluded = line["excluded"]
        overrides = None
        if absent or by_slot[size:] or line.get("redrawn"):
            overrides = FetchOverrides(absent, (pack_index(by_slot[size:]),), tuple(line.get("redrawn", ())))
        fetcher = MapFetcher(self._spec(MapSpec, dataset), Progress(), self._generators, Exception, (), False)
        return fetcher.fetch(index, None, overrides, TrainerLink()), fetcher.slots

    def _located(self, line: Line) -> tuple[Any, list[Any]]:
        """Return a dataset that holds the batch's samples, and their keys there.

        An unseeded `random_split` gives each sample another key in every run, or to another split.
        """
        by_slot = list(map(self._key_from, line["keys"]))
        if not by_slot:
            raise LookupError("its keys could not be recorded")
        recorded = line.get("indices")
        if recorded is None or list(map(indices.plain, indices.innermost(self.dataset, by_slot))) == recorded:
            return self.dataset, by_slot
        inner = indices.past_subsets(self.dataset)
        if inner is self.dataset or not all(type(index) is int for index in recorded):
            return inner, recorded
        subset = copy.copy(self.dataset)  # it may be a subclass with transforms of its own
        subset.dataset, subset.indices = inner, recorded
        return subset, list(range(len(recorded)))

    def _key_from(self, stored: Any) -> Any:
        key = keys.key_from(stored)
        if isinstance(stored, dict) and "described" in stored:
            if repr(key) not in self.described_keys:
                raise LookupError(f"the sampler does not give the key {key!r}")
            return self.described_keys[repr(key)]
        return key

    # A stream

    def _read_stream(self, made: dict[int, Made]) -> None:
        """Read the stream from its epoch's start, with each batch's generators where they are known."""
        epoch, generators = self.epoch, self._generators
        generators.search_and_restore(_states_in(self.lines[0], "start_states"))
        if self.lines[0]["worker"] is None:  # torch draws a seed for the workers that it does not have
            torch.empty((), dtype=torch.int64).random_()
        reader = StreamReader(self._spec(IterableSpec, self.dataset), Progress(), generators)
        fetcher = reader.open(Epoch(epoch["workers_epoch"], epoch.get("shared_seed")))
        fetch = functools.partial(fetcher.fetch, [None] * (self.batch_size or 1))
        for line in itertools.takewhile(lambda line: line["batch"] <= max(self.wanted), self.lines):
            self.collating.is_watching = False
            while fetcher.mark.items < line["position"]:
                if fetcher.is_exhausted:
                    raise EndOfStream
                with suppress_faults():  # an iterator may go on after an error, as it did in training
                    fetch()
                fetcher.count(())
            if states := _states_in(line, "states"):
                generators.search_and_restore(states)
            self.collating.is_watching = line["batch"] in self.wanted
            batch = fetch()
            fetcher.count(())
            if self.collating.is_watching:
                outcome = made[line["batch"]] = self._checked(line, batch)
                outcome.item_keys = fetcher.span[2]
                self.collating.complete(outcome, batch, line["batch"])


def _states_in(line: Line, name: str) -> States:
    try:
        return {path: state_text.read(text) for path, text in line.get(name, {}).items()}
    except ValueError as error:
        raise ValueError(f"the record's random state cannot be read: {error}") from None
