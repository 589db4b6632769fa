"""The drop-in class."""

from __future__ import annotations

import inspect
import operator
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import torch.utils.data

from . import options
from .engine import selection
from .engine.reporting.loader_record import copy_loader, note_prefetch_factor, record_of
from .engine.selection import given_options, make_iterator
from .installation import Incidents, RecentBatches, Stats
from .options import UNSET, Loss, Paths, Policy
from .report.incident import Incident

_Sample = TypeVar("_Sample", covariant=True)


class _InForce:
    """The attribute for an option that was not an argument. One that was is in the loader's `__dict__`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, loader: Any, owner: type | None = None) -> Any:
        return self if loader is None else getattr(options.resolve(given_options(loader)), self._name)


def _refuse_a_stream_without_state(dataset: Any) -> None:
    from .engine.fetch_spec import can_recycle

    if not can_recycle(dataset):
        raise ValueError(
            "max_worker_memory is not for an IterableDataset without state_dict(): replaying it leaks again"
        )


class DataLoader(torch.utils.data.DataLoader[_Sample]):
    """torch's DataLoader, with workers that are replaced when they die and failures that are explained.

    It takes all of torch's arguments and gives the same batches. An option that is not given comes
    from `install()`, then from the environment (STEADYLOADER_ON_BAD_SAMPLE and so on).
    """

    takes_steadyloader_options = True
    incidents = Incidents()
    stats = Stats()
    recent_batches = RecentBatches()

    if TYPE_CHECKING:

        def __getattr__(self, option: str) -> Any: ...

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[_Sample],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        on_bad_sample: Policy = UNSET,
        max_bad_samples: float | None = UNSET,
        sample_timeout: float | None = UNSET,
        max_worker_memory: int | str | None = UNSET,
        max_recovery_time: float = UNSET,
        clean_start: bool = UNSET,
        report_dir: str | os.PathLike[str] | bool = UNSET,
        on_incident: Callable[[Incident], object] | None = UNSET,
        on_stream_loss: Loss = UNSET,
        stream_standby: bool = UNSET,
        exclude: Paths = UNSET,
        autoscale: bool = UNSET,
        max_workers: int | None = UNSET,
        on_state_loss: Loss = UNSET,
        show_locals: bool = UNSET,
        record: bool = UNSET,
        **kwargs: Any,
    ) -> None:
        given = options.check_arguments(locals())
        if given.get("max_worker_memory") and isinstance(dataset, torch.utils.data.IterableDataset):
            _refuse_a_stream_without_state(dataset)
        if not options.switched_on(options.DISABLE_VARIABLE):
            options.resolve(given)  # a bad variable should fail here, not at the first epoch
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            **kwargs,
        )
        # Under the parameters' own names, from which Lightning rebuilds a loader.
        vars(self).update(given)
        note_prefetch_factor(self, kwargs)
        record_of(self)

    def _get_iterator(self) -> Any:
        return make_iterator(self, torch.utils.data.DataLoader._get_iterator)


for _name, _option in options.OPTIONS.items():
    if _option.of_a_loader:
        setattr(DataLoader, _name, _InForce(_name))
        DataLoader.__doc__ = f"{DataLoader.__doc__}\n    {_name}: {_option.help}"


class StatefulDataLoader(DataLoader[_Sample]):
    """A `DataLoader` that can stop at any batch, and go on in another process with the same batches.

    It takes torchdata's `snapshot_every_n_steps` too: how many batches a worker makes between calls of an
    `IterableDataset`'s own `state_dict()`.
    """

    def __init__(self, *args: Any, snapshot_every_n_steps: int | None = 1, **kwargs: Any) -> None:
        if snapshot_every_n_steps is not None and operator.index(snapshot_every_n_steps) < 0:
            raise ValueError(f"snapshot_every_n_steps must be 0 or more, not {snapshot_every_n_steps}")
        self.snapshot_every_n_steps = snapshot_every_n_steps
        super().__init__(*args, **kwargs)
        selection.join_frameworks(self)

    state_dict = selection.state_dict
    load_state_dict = selection.load_state_dict
    __copy__ = copy_loader


# Lightning rebuilds a loader from its signature.
_parameters = list(inspect.signature(DataLoader.__init__).parameters.values())
_own = inspect.signature(StatefulDataLoader.__init__).parameters["snapshot_every_n_steps"]
StatefulDataLoader.__init__.__signature__ = inspect.Signature([*_parameters[:-1], _own, _parameters[-1]])  # type: ignore[attr-defined]
