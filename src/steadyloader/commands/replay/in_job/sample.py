"""Put this process in the state of the worker that failed, and find its sample."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
from collections.abc import Callable, Iterator
from typing import IO, Any

import torch
from torch.utils.data import IterableDataset, Subset

from ....dataset import indices
from ....engine.fetch_spec import IterableSpec
from ....engine.reporting import replay_record
from ....engine.state import state_text
from ....engine.state.fingerprint import fingerprint_of
from ....engine.state.generators import Generators
from ....engine.worker.seeding import become_worker, with_sharding
from ....engine.worker.stream_fetcher import EndOfStream, StreamFetcher
from ....forensics.progress import Progress
from ....forksafety import throwaway
from ....report.incident import Incident, stream_item
from ....system.platforms import IS_LINUX

_SECONDS_FOR_EARLIER_SAMPLES = 300
_MAX_KEYS_SEARCHED = 1_000_000


class NotFound(Exception):
    """The report's sample cannot be had, for the reason in the message."""


class RecordedSample:
    """An incident's sample, and the state in which its worker loaded it."""

    def __init__(self, loader: Any, incident: Incident) -> None:
        self._loader, self._incident = loader, incident
        self._sample, self._record = incident.sample or {}, incident.replay or {}
        self.doubts: list[str] = []
        """How this differs from the original."""
        self.may_be_another = False
        """Whether a stream's item was found only by its position, with nothing to confirm it."""

    def prepare(self) -> Callable[[], Any]:
        """Put this process in the worker's state, and return the function that loads the sample."""
        loader, index = self._loader, self._sample.get("index")
        is_reported = bool(self._incident.loader)
        if not is_reported and isinstance(loader.dataset, IterableDataset):
            if not isinstance(index, int):
                raise NotFound("an item of a stream is known by its position")
            self._sample.update(stream_item(index, None))
        if not is_reported and "position" not in self._sample:
            self._record = {"key": repr(index)}
        if isinstance(loader.dataset, IterableDataset) != ("position" in self._sample):
            raise NotFound("one of this loader and the report's is a stream, and the other is not")
        if isinstance(loader.dataset, IterableDataset):
            self._become_the_worker()
            self._restore_generators()
            return self._stream_item
        dataset, key = self._locate(self._key(), index)
        if isinstance(key, int) and key >= (indices.size_of(dataset) or key + 1):
            raise NotFound(f"the dataset now has only {len(dataset):,} samples")
        if is_reported and indices.describe(dataset, key).get("part") != self._sample.get("part"):
            raise NotFound("the parts of the ConcatDataset hold other samples than in the report's run")
        self._become_the_worker()
        generators = self._restore_generators()
        if after := self._record.get("after"):
            self._draw_as_earlier_samples_did(generators, after)
        return lambda: self._load(dataset, key)

    def _stream_item(self) -> Any:
        """Return the stream's item, by way of the batches before it.

        Their digest tells whether this is the report's stream.
        """
        loader, position = self._loader, self._sample["position"]
        spec = IterableSpec(
            loader.dataset, loader.collate_fn, loader.batch_size is not None, False, "raise", False
        )
        fetcher = StreamFetcher(spec, Progress(), iter(loader.dataset))
        batches, digest = replay_record.read_stream(self._record.get("stream"))
        with contextlib.suppress(EndOfStream):
            for _ in range(batches):
                fetcher.count(fingerprint_of(fetcher.fetch([None] * (loader.batch_size or 1))))
        item = _item(fetcher.items, max(position - fetcher.mark.items, 0), position)
        key = (self._incident.evidence.get("item") or {}).get("key")
        if batches and fetcher.mark.digest != digest:
            raise NotFound(
                f"the stream gives other items than in the report's run, so item {position} is another"
            )
        if key and type(item) is dict and str(item.get("__key__", key)) != key:
            raise NotFound(f"item {position} is now {item['__key__']}, where the report's was {key}")
        if not batches and not (key and type(item) is dict and "__key__" in item):
            self.may_be_another = True
        return item

    def _load(self, dataset: Any, key: Any) -> Any:
        if self._loader.batch_sampler is None or indices.one_at_a_time(dataset):
            return dataset[key]
        loaded = dataset.__getitems__([key])
        return loaded[0] if isinstance(loaded, list) else loaded

    def _key(self) -> Any:
        wanted = self._sample.get("sampler_index", self._sample.get("index"))
        with contextlib.suppress(ValueError):
            return replay_record.read_key(self._record.get("key"))
        if isinstance(wanted, int):
            return wanted
        for key in itertools.islice(self._sampled_keys(), _MAX_KEYS_SEARCHED):
            if indices.plain(key) == wanted:
                return key
        raise NotFound(f"the sampler does not give the key {wanted!r}")

    def _sampled_keys(self) -> Iterator[Any]:
        batches = self._loader.batch_sampler
        return iter(self._loader.sampler) if batches is None else itertools.chain.from_iterable(batches)

    def _locate(self, key: Any, index: Any) -> tuple[Any, Any]:
        """Return the dataset that now holds the sample, and its key there.

        An unseeded `random_split` gives the sample another key in every run, or to another split.
        """
        dataset = self._loader.dataset
        is_gone = isinstance(key, int) and key >= (indices.size_of(dataset) or key + 1)
        has_moved = isinstance(index, int) and (is_gone or indices.describe(dataset, key)["index"] != index)
        return _holder_of(dataset, index) if has_moved else (dataset, key)

    def _become_the_worker(self) -> None:
        worker, base_seed = (self._incident.worker or {}).get("id"), self._record.get("base_seed")
        workers = self._incident.loader.get("num_workers")
        if not (isinstance(worker, int) and isinstance(base_seed, int) and isinstance(workers, int)):
            return
        dataset, shared_seed = self._loader.dataset, self._record.get("shared_seed")
        become_worker(
            worker, workers, base_seed, shared_seed if isinstance(shared_seed, int) else None, dataset
        )
        rank, world_size = (self._incident.environment.get(name) for name in ("rank", "world_size"))
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if not (isinstance(rank, int) and isinstance(world_size, int) and is_distributed):
            rank, world_size = 0, 1
        if init := with_sharding(self._loader.worker_init_fn, dataset, world_size, rank):
            init(worker)

    def _restore_generators(self) -> Generators:
        generators = Generators({"dataset": self._loader.dataset, "collate_fn": self._loader.collate_fn})
        states = self._record.get("states")
        if not isinstance(states, dict):
            self.doubts.append("the report has no random state")
            return generators
        known = generators.capture()
        for name, text in states.items():
            if name.startswith("collate_fn"):
                continue
            try:
                if name not in known:
                    raise ValueError("it does not exist yet")
                generators.restore({name: state_text.read(text)})
            except (ValueError, TypeError, LookupError, RuntimeError, OverflowError) as error:
                self.doubts.append(f"the generator {name} was not restored: {error}")
        return generators

    def _draw_as_earlier_samples_did(self, generators: Generators, after: object) -> None:
        """Bring the generators to where the batch's earlier samples left them.

        On Linux those are loaded in a copy of this process, so that a debugger here sees only the one sample.
        """

        def load_them() -> None:
            for key, index in replay_record.read_key(after):
                with contextlib.suppress(Exception):
                    self._load(*self._locate(key, index))

        def load_them_in_a_fork(output: IO[bytes]) -> None:
            with open(os.devnull, "r+b") as nowhere:
                for fd in range(3):
                    os.dup2(nowhere.fileno(), fd)
            os.environ["PYTHONBREAKPOINT"] = "0"
            generators.restore(start)  # Python seeds `random` anew in a fork
            load_them()
            pickle.dump(generators.capture(), output)

        if not IS_LINUX:
            load_them()
            return
        start = generators.capture()
        try:
            pickled = throwaway.run(load_them_in_a_fork, _SECONDS_FOR_EARLIER_SAMPLES)
            generators.restore(pickle.loads(pickled))
        except throwaway.Failed as failure:
            self.doubts.append(f"the random state is that of its batch's start ({failure})")


def _holder_of(dataset: Any, index: int) -> tuple[Any, int]:
    """Return the outermost dataset that has the innermost one's `index`, and its key there."""
    if not isinstance(dataset, Subset):
        return dataset, index
    inner, key = _holder_of(dataset.dataset, index)
    if inner is dataset.dataset:
        with contextlib.suppress(ValueError):
            return dataset, list(map(int, dataset.indices)).index(key)
    return inner, key


def _item(items: Iterator[Any], skipped: int, position: int) -> Any:
    for item in itertools.islice(items, skipped, None):
        return item
    raise NotFound(f"the stream ends before item {position}")
