"""What the trainer keeps of each worker, so that another process can go on in its place."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import NamedTuple

from .fingerprint import Fingerprint

States = dict[str, bytes]
"""The state of each random generator, by its name. One that has not changed is the very same object."""

Span = tuple[int, int, list[str] | None]
"""A batch of a stream: its first item's position, the number of its items, and their keys if any."""

_FAILURES_KEPT = 1000
_SAMPLES_WITNESSED = 48


# A map-style dataset


class MadeBatch(NamedTuple):
    """A batch that a worker has made, with all that it takes to make it again and compare."""

    epoch: int
    packed_index: bytes
    states_before: States
    fingerprint: Fingerprint
    dataset_state_before: bytes | None = None
    seed: int | None = None
    """The batch's seed, which under autoscale takes the place of the states."""


class Witness(NamedTuple):
    """The first samples of a batch that a worker has made, by the hashes of their fields."""

    epoch: int
    packed_index: bytes
    states_before: States
    samples: list[dict[str, int]]
    dataset_state_before: bytes | None = None
    seed: int | None = None


def with_witness(earlier: tuple[Witness, ...], new: Witness) -> tuple[Witness, ...]:
    """Return `new` and the latest earlier witnesses of its epoch, newest first, until there are enough."""
    kept = [new]
    count = len(new.samples)
    for witness in earlier:
        if witness.epoch != new.epoch or count >= _SAMPLES_WITNESSED:
            break
        kept.append(witness)
        count += len(witness.samples)
    return tuple(kept)


class MendedBatch(NamedTuple):
    """A batch that has met trouble, so that its index alone may not tell what it holds."""

    slots: list[int]
    """The slots of its samples, substitutes included, in their order."""
    states_before: States
    """Those of the generators that it drew from."""
    fingerprint: Fingerprint


class FirstUses(NamedTuple):
    """The batches in which a dataset that seeds itself on first use would have done so."""

    packed_indices: tuple[bytes, ...]
    """The worker's first batch, and each that was the first to use a member of a ConcatDataset."""
    states_after_first: States


# An IterableDataset


class StreamMark(NamedTuple):
    """A place in one worker's stream, between two batches."""

    batches: int = 0
    items: int = 0
    digest: int = 0
    """The digest of the fingerprints of all the batches so far."""


class Shuffles(NamedTuple):
    """What it takes to bring back the shuffle buffers of a Hugging Face stream."""

    can_be_rebuilt: bool
    source_draws: bool = False
    """Whether a step before a shuffle draws random numbers."""
    seconds_to_rebuild: float = 0


class StreamStep(NamedTuple):
    """What a worker tells about its stream with each batch."""

    items: int
    digest: int
    seconds: float
    start_states: States | None = None
    """The generators just before `iter(dataset)`, if this batch opened the stream."""
    saved: bytes | None = None
    """The dataset's and the iterator's `state_dict()` after this batch, if they were taken."""
    has_standby: bool = False
    """Whether the reply carries a copy of the worker as it is after this batch."""
    is_exhausted: bool = False
    held: dict[str, int] | None = None
    """How many items wait in each of the lists of a stream that has a state."""
    shuffles: Shuffles | None = None
    span: Span | None = None


class Held(NamedTuple):
    """How many items waited in a stream's lists after its latest batch."""

    batches: int = 0
    counts: Mapping[str, int] = {}
    varying: frozenset[str] = frozenset()
    """The lists that have changed in this epoch. The others are tables, not buckets."""

    def advanced(self, batches: int, counts: Mapping[str, int]) -> Held:
        """Return the record after one more batch, which left these `counts`."""
        changed = {
            name for name, count in counts.items() if self.counts.get(name, 0) != count and self.batches
        }
        return Held(batches, counts, self.varying | changed)

    def missing_from(self, counts: Mapping[str, int]) -> list[str]:
        """Return the names of the varying lists that have fewer items in `counts` than they had."""
        return sorted(name for name in self.varying if counts.get(name, 0) < self.counts.get(name, 0))


class StreamState(NamedTuple):
    """A stream's own `state_dict`, and the place at which it was taken."""

    pickled: bytes
    mark: StreamMark
    seconds: float
    states: States
    one_later: tuple[StreamMark, States] | None = None
    """The place and the generators one batch later.

    They serve an `__iter__` that seeds a generator, and so undoes restoring it before the first batch.
    """
    is_exhausted: bool = False
    """Whether a short batch had used the iterator up, so that the state may be the next epoch's start."""


class StreamPosition(NamedTuple):
    """How far one worker has got in its stream, and how to recognise that place."""

    epoch: int
    shared_seed: int | None
    start_states: States
    mark: StreamMark = StreamMark()
    seconds: float = 0
    earlier_marks: tuple[StreamMark, ...] = ()
    """The marks after 1, 2, 4, 8 batches and so on, so that a wrong fast-forward stops early."""
    fingerprint: Fingerprint = ()
    """The fingerprint of the last batch."""
    saved: tuple[StreamState, ...] = ()
    """The latest states, oldest first. Two batches follow the oldest, if so many were made, to check it."""
    failed: tuple[int, ...] = ()
    """The latest batches that raised, and after which the iterator was asked again."""
    ended: bool = False
    origin: bytes | None = None
    """The `state_dict` from which the epoch was opened, if it began at one of torchdata's checkpoints."""
    aged: tuple[StreamState, ...] = ()
    """States older than `saved`, oldest first, so that a check from one covers many batches."""
    held: Held = Held()
    """The items that wait in the stream. Neither this nor `aged` is stored in a checkpoint."""

    @property
    def has_checkable_state(self) -> bool:
        return bool(self.saved) and self.saved[0].mark.batches + 2 <= self.mark.batches

    def state_aged(self, seconds: float) -> StreamState:
        """Return the newest state that `seconds` of work have followed, or else the oldest."""
        states = (*self.aged, self.saved[0])
        for state in reversed(states):
            if self.seconds - state.seconds >= seconds:
                return state
        return states[0]

    def advanced(
        self, step: StreamStep, fingerprint: Fingerprint, states: States, has_failed: bool, age: float
    ) -> StreamPosition:
        """Return the position after one more batch. It keeps a state that `age` seconds of work follow."""
        mark = StreamMark(self.mark.batches + 1, step.items, step.digest)
        seconds = self.seconds + step.seconds
        marks = (*self.earlier_marks, mark) if mark.batches.bit_count() == 1 else self.earlier_marks
        saved = self.saved
        if saved and saved[-1].one_later is None:
            saved = (*saved[:-1], saved[-1]._replace(one_later=(mark, states)))
        if len(saved) > 1 and saved[1].mark.batches + 2 <= mark.batches:
            saved = saved[1:]
        if step.saved is not None:
            saved = (*saved, StreamState(step.saved, mark, seconds, states, None, step.is_exhausted))
        failed = (*self.failed[-_FAILURES_KEPT:], mark.batches) if has_failed else self.failed
        held = self.held
        if step.held is not None:
            held = held.advanced(mark.batches, step.held)
        aged = self.aged
        if self.has_checkable_state and not (aged and self.saved[0].seconds - aged[-1].seconds < age):
            aged = (*aged[-1:], self.saved[0])
        return StreamPosition(
            self.epoch,
            self.shared_seed,
            self.start_states,
            mark,
            seconds,
            marks,
            fingerprint,
            saved,
            failed,
            False,
            self.origin,
            aged,
            held,
        )

    def rewound_to(self, saved: StreamState) -> StreamPosition:
        """Return the position at which `saved` was taken.

        What follows will not be the same batches, so nothing that is known of them is kept.
        """
        marks = tuple(mark for mark in self.earlier_marks if mark.batches <= saved.mark.batches)
        return StreamPosition(
            self.epoch,
            self.shared_seed,
            self.start_states,
            mark=saved.mark,
            seconds=saved.seconds,
            earlier_marks=marks,
            saved=(saved._replace(one_later=None),),
            origin=self.origin,
        )

    def outline(self) -> StreamPosition:
        """Return all that later epochs need: how this one began, its last saved state and how far it got."""
        return StreamPosition(
            self.epoch,
            self.shared_seed,
            self.start_states,
            mark=self.mark,
            seconds=self.seconds,
            earlier_marks=self.earlier_marks[:1],
            saved=self.saved[-1:],
            ended=self.ended,
        )


class ResumeFrom(enum.Enum):
    """How a new worker finds its predecessor's place in the stream."""

    STATE = "from its state_dict"
    STANDBY = "from a standby"
    START = "from the start of the epoch"
    UNCHECKED_STATE = "from its state_dict, unchecked"


class Resumption(NamedTuple):
    """The trainer's instructions to a new worker of a stream."""

    way: ResumeFrom = ResumeFrom.START
    delay: float = 0
    """Seconds to wait first, after a storage error."""
    is_last_try: bool = False
    """Whether a storage error in the next batch goes to the user, with no further retry."""
    seconds_for_earlier_epochs: float = 0
    """The time that a persistent worker may spend on giving its dataset the effects of earlier epochs."""
    opens_as_at_first: bool = False
    """Whether a stream that is given its state is opened with the generators of the epoch's start."""
    takes_states: bool = True
    keeps_items: bool = False
    """Whether the stream carries items over from one epoch to the next."""
    keeps_what_it_loads: bool | None = None
    """Whether it begins every later epoch at a state that it was given; None if that is yet to be tried."""
    may_differ: bool = False
    """Whether the user prefers going on to an error."""
    age: float = 0
    """The seconds of work that should have followed the state that it starts from."""


class WorkerState(NamedTuple):
    """All that a new worker needs to go on exactly where another left off, and to check that it does."""

    states: States
    last: MadeBatch | None = None
    """The last of a map-style dataset's batches in which nothing failed."""
    first_uses: FirstUses | None = None
    stream: StreamPosition | None = None
    earlier_stream: StreamPosition | None = None
    """The outline of a persistent worker's stream in the epoch before `stream`'s."""
    resumption: Resumption | None = None
    dataset_state: bytes | None = None
    """The dataset's `state_dict()` at this very place, for a loader that has one itself."""
    witnesses: tuple[Witness, ...] = ()

    def has_ended_in(self, epoch: int) -> bool:
        """Say whether the worker's stream has no more batches in that epoch."""
        stream = self.stream
        return stream is not None and stream.ended and stream.epoch == epoch

    def stream_in(self, epoch: int) -> StreamPosition | None:
        """Return the stream's position in `epoch`, or None if the worker has answered nothing in it."""
        return self.stream if self.stream and self.stream.epoch == epoch else None

    def stream_before(self, epoch: int) -> StreamPosition | None:
        """Return the outline of the worker's stream in the last epoch before `epoch`, if it had one."""
        if self.stream is None:
            return None
        if self.stream.epoch == epoch:
            return self.earlier_stream
        return self.stream.outline()
