"""The messages between the trainer and a worker, with all their encoding and decoding.

The trainer sends a `BatchRequest` for each batch, and the worker answers each with a `Reply` that names it.
The usual messages travel as plain tuples and lists, which pickle several times faster than named ones.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..diagnosis.finding import Finding
from ..forensics.evidence import Caught, Check, Draws, Failure, Frame, WorkerPosition
from ..spawning.library_settings import Settings
from ..spawning.modes import Modes
from ..transport.flat import Flat
from ..transport.packing import Packed
from ..transport.slabs import News
from .core.schedule import Batch, Task
from .fetch_spec import FetchSpec
from .state.fields import Hashes
from .state.fingerprint import Fingerprint
from .state.generators import Generators
from .state.inputs import Inputs
from .state.snapshots import MadeBatch, MendedBatch, Span, States, StreamStep, Witness, WorkerState

# What a worker starts with


@dataclass
class KnownFaults:
    """What a loader has found out so far. A worker has it as it was at that worker's start."""

    bad_sample_errors: dict[Hashable, bool] = field(default_factory=dict)
    """The signature of each error that was found to be the sample's, with whether it had opened files."""
    witness: tuple[bytes, ...] = ()
    """A packed list with the key of a sample that has loaded."""


@dataclass(frozen=True)
class WorkerConfig:
    """What is the same for every worker of one iterator."""

    spec: FetchSpec
    worker_init_fn: Callable[[int], object] | None
    num_workers: int
    prefetch: int
    base_seed: int
    shared_seed: int | None
    modes: Modes
    """The trainer's modes, which a worker applies after a clean start."""
    max_memory: int | None
    compare_generators: bool
    finalises_dataset: bool
    """Whether the dataset's `__del__`, which may delete files, runs when a worker's epoch is over."""
    is_persistent: bool
    is_training: bool
    """Whether the job is training. In an experiment or a scan, a map-style worker does not check itself."""
    standby_interval: float | None
    """The most seconds of a stream's work between one standby and the next; None for no standbys."""
    known: KnownFaults
    takes_cheap_states: bool = False
    """Whether a stream's `state_dict()` is taken after each batch if it is cheap, for checkpoints."""
    batches_per_state: int | None = None
    """How often a stream's `state_dict()` is taken: 0 for only at its ends; None for as time allows.

    A map-style dataset's is taken after each batch, unless this is None.
    """
    autoscale: bool = False
    """Whether autoscale chooses the count of workers. `num_workers` is then the most that there can be."""
    is_torchdatas: bool = False
    """Whether `state_dict()` is called by torchdata's rules, so that an error in it is the user's to see."""
    is_experiment: bool = False
    """Whether the worker is an experiment's, and so is cut off from whatever it could take records from."""
    shifts_offsets: int | None = None
    """`os.SEEK_CUR` or `os.SEEK_END`, for an experiment on whether the dataset seeks in inherited files."""
    watches_for_swallowed_errors: bool = False
    takes_full_fingerprints: bool = False
    """Whether a map-style batch's fingerprint has all detail, whatever that costs."""
    generators: Generators | None = None
    """The generators that the trainer has found in the dataset, which a fork inherits."""

    @property
    def users_objects(self) -> dict[str, Any]:
        return self.spec.roots | {"worker_init_fn": self.worker_init_fn}

    def with_users_objects(self, objects: dict[str, Any]) -> WorkerConfig:
        spec = replace(self.spec, dataset=objects["dataset"], collate_fn=objects["collate_fn"])
        return replace(self, spec=spec, worker_init_fn=objects["worker_init_fn"])


class WorkerArgs(NamedTuple):
    """All that one worker process is started with."""

    config: WorkerConfig
    worker_id: int
    state: WorkerState
    is_replacement: bool = False
    may_load_twice: bool = True
    """Whether it may make batches only to throw them away."""


def encode_args(args: WorkerArgs) -> bytes:
    """Pickle `args` for a worker that is no fork of the trainer, without the user's objects.

    It gets those from elsewhere.
    """
    config = args.config.with_users_objects(dict.fromkeys(args.config.users_objects))
    return pickle.dumps(args._replace(config=replace(config, generators=None)))


def decode_args(message: bytes, users_objects: dict[str, Any]) -> WorkerArgs:
    args: WorkerArgs = pickle.loads(message)
    return args._replace(config=args.config.with_users_objects(users_objects))


# From the trainer


class ThrownAway(NamedTuple):
    """What an early load came to. It may have used a record up or filled a cache, so the next must match."""

    fingerprint: Fingerprint
    states: States
    """Those of the generators that it drew from, as it left them."""


class FetchOverrides(NamedTuple):
    """Instructions for a batch that has met trouble, or for an experiment on it.

    A *slot* is a sample's place in its batch. The numbers go on through `substitute_keys`.
    """

    crashing_slots: frozenset[int] = frozenset()
    substitute_keys: tuple[bytes, ...] = ()
    """Packed lists of other keys from the sampler."""
    redrawn: tuple[int, ...] = ()
    """Slots that get other random numbers than their turn would give them: further on for each mention."""
    probing: bool = False
    """Load the samples one at a time, and reply with `SamplesLoaded` instead of a batch."""
    traced_cycle: tuple[Frame, ...] = ()
    """Reply with the `SwallowedError` of these functions, and exit."""
    repeating: bool = False
    """Load one sample again and again, and reply with `FilesReadInTurn`."""
    start_states: States | None = None
    """When probing, the generators' states to begin with. The others are as the worker's seed left them."""
    compares: bool = False
    """When probing, take the samples' fingerprint."""
    refuses_none: bool = False
    """When probing, raise for a sample that is or holds None."""
    witness: Witness | None = None
    """A witness whose samples to load. The reply is `SamplesLoaded`, which says if they are other records."""
    opening: bool = False
    """Begin the epoch, and reply with `Opened` instead of a batch."""
    is_patient: bool = True
    """Whether to wait out storage errors."""
    thrown_away: ThrownAway | None = None

    @property
    def changes_the_batch(self) -> bool:
        return bool(self.crashing_slots or self.redrawn)


_NO_OVERRIDES = FetchOverrides()


def overrides_of(task: Task) -> FetchOverrides:
    overrides: FetchOverrides = task.overrides or _NO_OVERRIDES
    return overrides


class BatchRequest(NamedTuple):
    """The trainer's request for one batch."""

    serial: int
    epoch: int
    shared_seed: int | None
    packed_index: bytes
    returned_slabs: list[int]
    overrides: FetchOverrides | None
    seed: int | None = None
    """Under autoscale, the seed from which all of the batch's random numbers come."""
    recheck: MadeBatch | None = None
    """Under autoscale, another worker's batch to make again first."""
    notes_inputs: bool = False
    is_early: bool = False
    """Whether to reply with `StoppedShort`, rather than do anything that could not be done twice."""


class ReturnedSlabs(NamedTuple):
    """A message that gives slabs back ahead of the next request."""

    ids: list[int]


class SubstituteKeys(NamedTuple):
    """The answer to `NeedsSubstitutes`."""

    packed_keys: bytes | None
    """A packed list of keys, or None when the sampler has no more."""


class SkipDecision(NamedTuple):
    """The answer to `MaySkip`."""

    blames_sample: bool
    """Whether the sample is to blame, and may be left out. If not, the worker raises the error."""
    opened_files: tuple[str, ...] = ()
    """The files that the sample opened last in an experiment."""


Request = BatchRequest | ReturnedSlabs | SubstituteKeys | SkipDecision


def encode_request(request: Request) -> bytes:
    if type(request) is ReturnedSlabs:
        return pickle.dumps(request.ids)
    return pickle.dumps(tuple(request) if type(request) is BatchRequest else request)


def decode_request(message: bytes) -> Request:
    request = pickle.loads(message)
    if type(request) is tuple:
        return BatchRequest._make(request)
    return ReturnedSlabs(request) if type(request) is list else request


# From a worker: the content of a reply


@dataclass(frozen=True)
class AllSkipped:
    """Every sample of the batch was left out."""


@dataclass(frozen=True)
class StoppedShort:
    """An early batch was about to act on something outside its worker, which now waits to be dismissed."""


@dataclass(frozen=True)
class StreamEnded:
    """This worker's stream has no more batches."""


@dataclass(frozen=True)
class Opened:
    """The worker has begun its epoch."""


@dataclass(frozen=True)
class NeedsSubstitutes:
    """A request for other keys, in the middle of a batch whose own reply is still to come."""


@dataclass(frozen=True)
class MaySkip:
    """A question in the middle of a batch: may this sample, which keeps raising, be left out?"""

    slot: int
    error: Caught
    states: States
    """The generators' states in which the sample was begun."""
    library_settings: Settings


@dataclass(frozen=True)
class NoticesOnly:
    """The content of a reply that answers no request."""


@dataclass(frozen=True)
class SamplesLoaded:
    """The result of an experiment that makes no batch."""

    fingerprint: Fingerprint = ()
    are_other_records: bool = False


@dataclass(frozen=True)
class SwallowedError:
    """The error that a dataset catches before it calls itself again, if there is one."""

    error: Caught | None


@dataclass(frozen=True)
class FilesReadInTurn:
    """The inherited files in which loading one sample again and again keeps moving forward."""

    paths: list[str]
    others: list[str]
    """The files that it read in, but not in turn."""


PackedBatch = Flat | Packed
Content = (
    PackedBatch
    | Failure
    | AllSkipped
    | StoppedShort
    | StreamEnded
    | Opened
    | NeedsSubstitutes
    | MaySkip
    | NoticesOnly
    | SamplesLoaded
    | SwallowedError
    | FilesReadInTurn
)


class SampleFailure(NamedTuple):
    """A sample that failed, in a batch that was made all the same."""

    slot: int
    error: Caught | None
    """What the sample raised, or None for one of the `crashing_slots`."""
    left_out: bool
    substitute: int | None = None
    draws: Draws | None = None
    was_redrawn: bool = False
    """Whether it loaded once it had other random numbers."""
    was_refilled: bool = False
    """Whether it has a substitute because the collate function failed on the smaller batch."""


# From a worker: notices, which tell of something other than a failed batch


class GeneratorUsed(NamedTuple):
    """One of the dataset's own generators has been drawn from for the first time in this worker."""

    path: str
    start_digest: int
    digest: int
    went_on: bool
    """Whether it got here from its start by drawing."""

    def repeats(self, other: GeneratorUsed) -> bool:
        """Say whether this use and another worker's drew the same numbers from the generator."""
        same_start = self.start_digest == other.start_digest
        return same_start and (self.digest == other.digest or (self.went_on and other.went_on))


class FilesMoved(NamedTuple):
    """This worker has read in files that were opened before the fork."""

    offsets: dict[str, int]
    """The worker's offset in each file, by path; -1 if it got to the end."""
    number: int
    """The notice's number, from 1. A worker tells of its first two moves, and later of each new file."""
    may_shard: bool
    """Whether the dataset, or worker_init_fn, has asked which worker this is."""
    jumped_in: frozenset[str]
    """The files in which it has gone back, or further than it has read."""


class Witnessed(NamedTuple):
    """The fields of this batch's first samples, by which a new worker can tell that it has those records."""

    samples: list[Hashes]


@dataclass(frozen=True)
class RetriedInPlace:
    """This batch met storage errors, and was made all the same."""

    has_assigned: bool
    """Whether a failed load may have changed something. Then one harmless error says nothing of the next."""


@dataclass(frozen=True)
class KeepsItems:
    """At the end of its epoch, the stream has items left in one of its attributes."""


class KeepsWhatItLoads(NamedTuple):
    """A trial has shown whether the stream begins every later epoch at a state that it was given."""

    does: bool


class SwallowedInLibrary(NamedTuple):
    """In its first batch, the user's code has caught an error that a library raised."""

    type_name: str
    caught_at: Frame


class MemoryLimitExceeded(NamedTuple):
    """The worker is over `max_worker_memory`. Unless it reads a stream, it will make no more batches."""

    size: int
    batches: int


class FirstUse(NamedTuple):
    """This batch was the worker's first, or its first with some member of a ConcatDataset."""

    states_before: States
    """The generators' states before the batch; empty if an earlier reply has told them."""


class CannotBeCopied(NamedTuple):
    """This worker can have no standby."""

    reason: str
    remedy: str | None = None
    """A change to the dataset that would allow one."""


class DatasetState(NamedTuple):
    """The dataset's `state_dict()`, where no `StreamStep` carries it."""

    pickled: bytes


class StorageOutage(NamedTuple):
    """Samples that loaded before fail too. The worker waits, in the middle of its batch."""

    error: Caught


Notice = (
    GeneratorUsed
    | FilesMoved
    | Witnessed
    | MendedBatch
    | RetriedInPlace
    | KeepsItems
    | KeepsWhatItLoads
    | SwallowedInLibrary
    | MemoryLimitExceeded
    | Inputs
    | FirstUse
    | CannotBeCopied
    | StorageOutage
    | DatasetState
)


class Reply(NamedTuple):
    """One message from a worker."""

    serial: int
    """The serial of the request which it answers, or in the middle of which it is sent."""
    content: Content
    slab_news: News = ([], [])
    changed_states: States | None = None
    failures: tuple[SampleFailure, ...] = ()
    stream_step: StreamStep | None = None
    """The stream's new place; None when the stream has ended, and for a map-style dataset."""
    notices: Sequence[Notice] = ()
    fingerprint: Fingerprint | None = None
    """The batch's fingerprint, if any. A map-style batch has none if a sample was left out or redrawn."""
    check: Check | None = None
    """The result of a replacement's check of itself, which comes with its first reply."""
    standby: Any = None
    """The trainer's handle on a new standby, which is made from the message's descriptors."""


def dataset_state_in(reply: Reply) -> bytes | None:
    return next((notice.pickled for notice in reply.notices if type(notice) is DatasetState), None)


def inputs_in(reply: Reply) -> Inputs | None:
    return next((notice for notice in reply.notices if type(notice) is Inputs), None)


def contents_in(reply: Reply) -> Span | MendedBatch | None:
    """Return what a reply says of the samples in its batch, or None if they are those of its index."""
    if reply.stream_step:
        return reply.stream_step.span
    for notice in reply.notices:
        if type(notice) is MendedBatch:
            return notice
    return None


def encode_reply(reply: Reply) -> bytes:
    serial, content, news, states, failures, step, notices, fingerprint, check, _ = reply
    plain: Any = content
    if type(content) is Flat:
        plain = list(content)
    elif type(content) is Packed:
        plain = tuple(content)
    plain_step = None if step is None else tuple(step)
    return pickle.dumps((serial, plain, news, states, failures, plain_step, notices, fingerprint, check))


def decode_reply(message: bytes) -> Reply:
    serial, content, news, states, failures, step, notices, fingerprint, check = pickle.loads(message)
    if type(content) is list:
        content = Flat._make(content)
    elif type(content) is tuple:
        content = Packed._make(content)
    if step is not None:
        step = StreamStep._make(step)
    return Reply(serial, content, news, states, failures, step, notices, fingerprint, check)


# Between a backend and the fault policy


class StartPlan(NamedTuple):
    """How a worker is to be started, if not in the usual way."""

    standby: Any = None
    """The sleeping copy of its predecessor that is to fork it."""
    may_load_twice: bool = True
    """Whether it may make batches only to throw them away."""


class PinError(NamedTuple):
    """An exception from pinning a batch."""

    kind: type[BaseException]
    traceback: str


class Arrival(NamedTuple):
    """A reply as the trainer has it, with what came of unpacking its batch if it has one."""

    reply: Reply
    pid: int
    is_late: bool = False
    """Whether its worker has the dataset as the trainer had it in the middle of an epoch."""
    batch: Batch | PinError | None = None
    error: Caught | None = None
    """The exception that unpacking the batch raised, if any."""


class Stall(NamedTuple):
    """A worker's long silence, as its backend judges it."""

    finding: Finding
    pid: int
    position: WorkerPosition
    is_hopeless: bool
    """Whether every worker that has work waits for something that a dead one took with it."""
    is_computing: bool = False
