"""What differs among iterators with workers: how their epochs begin, and how many workers they have.

The defaults here are torch's. A policy may be handed the iterator, but must not keep it: the iterator's
last reference has to stop the workers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from ... import torch_private
from ...options import Options
from ..core.policies import EpochStart, Listener, ReadAhead
from ..core.schedule import Schedule
from ..core.supervisor import Supervisor
from ..protocol import WorkerConfig
from ..reporting.reporter import Reporter
from ..resume.checkpointer import Checkpointer
from ..sampling.index_stream import IndexStream, IndexWatcher
from ..state.snapshots import WorkerState


class NewEpoch(NamedTuple):
    """An epoch that is about to begin, as an `Epochs` policy sees it."""

    loader: Any
    iterator: Any
    """It has the attributes of torch's iterator, such as `_base_seed` and `_num_yielded`."""
    is_first: bool
    """Whether it is this iterator's first."""
    supervisor: Supervisor
    config: WorkerConfig
    reporter: Reporter
    reopen: Callable[[], Iterator[Any]]
    """Draws the epoch's seeds as torch does, and returns the sampler's new iterator."""
    stream_of: Callable[[Iterator[Any]], IndexStream]


class Epochs:
    """How an iterator's epochs begin. Here each begins at its start; a subclass can resume one."""

    checkpointer: Checkpointer | None = None
    """That of a loader which keeps its place in this package's way."""
    is_resuming = False
    """Whether the first workers need a checkpoint's states, and so must wait for their epoch to begin."""
    listeners: Sequence[Listener] = ()

    def construct(self, iterator: Any, loader: Any, is_autoscaled: bool) -> None:
        """Run the constructor of torch's base iterator, which draws the workers' seed."""
        torch_private.init_base_iterator(iterator, loader)

    def configured(self, config: WorkerConfig, loader: Any) -> WorkerConfig:
        """Return the workers' config with this policy's needs, such as for the dataset's states."""
        return config

    def begin(self, epoch: NewEpoch) -> EpochStart:
        indices = epoch.stream_of(epoch.reopen())
        return EpochStart(indices, epoch.iterator._shared_seed)

    def after_beginning(self, epoch: NewEpoch) -> None:
        """Finish what `begin` has begun, now that the workers have their first tasks."""


class Pool(Protocol):
    """How many workers an iterator has, and which of them gets each batch."""

    is_autoscaled: bool
    samples_first: bool
    """Whether the sampler runs before the workers start, so that each begins to load as soon as it has."""
    longest_window: int
    """The most indices that can be pulled and not yet handed over."""

    @property
    def read_ahead(self) -> ReadAhead | None: ...

    @property
    def scaling(self) -> Any:
        """The supervisor's `Scaling`, which is also a `Listener`; or None."""

    @property
    def has_scaled_up(self) -> Callable[[], bool]:
        """Says whether more workers or batches are in use than the job asked for."""

    def configured(self, config: WorkerConfig) -> WorkerConfig:
        """Return the workers' config with this policy's needs."""

    def new_schedule(self, config: WorkerConfig, in_order: bool, backend: Any) -> Schedule:
        """Return the iterator's schedule. `longest_window` and the policies are known from then on."""

    def index_watchers(self) -> list[IndexWatcher]:
        """Return those that are to follow a new epoch's sampler."""


class FixedPool:
    """torch's pool: `num_workers` workers, which take turns."""

    is_autoscaled = samples_first = False
    scaling = None
    read_ahead: ReadAhead | None = None
    has_scaled_up: Callable[[], bool] = bool

    def __init__(self, loader: Any, options: Options) -> None:
        self.longest_window = 0

    def configured(self, config: WorkerConfig) -> WorkerConfig:
        return config

    def new_schedule(self, config: WorkerConfig, in_order: bool, backend: Any) -> Schedule:
        self.longest_window = config.num_workers * config.prefetch
        return Schedule([WorkerState({})] * config.num_workers, self.longest_window, in_order)

    def index_watchers(self) -> list[IndexWatcher]:
        return []
