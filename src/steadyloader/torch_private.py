"""The private functions and classes of torch that the package calls, across the supported versions."""

from __future__ import annotations

import contextlib
import functools
import inspect
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from multiprocessing import reduction
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.utils.data.graph_settings
from torch._utils import ExceptionWrapper
from torch.multiprocessing import reductions
from torch.utils.data import dataloader
from torch.utils.data._utils import collate, pin_memory, worker

from .system import references
from .system.attribution import caller_in

BaseIterator = dataloader._BaseDataLoaderIter
WorkerIterator = dataloader._MultiProcessingDataLoaderIter
InProcessIterator = dataloader._SingleProcessDataLoaderIter

STREAM_KIND = dataloader._DatasetKind.Iterable

shard_then_init = dataloader._sharding_worker_init_fn
reduce_storage: Any = reductions.reduce_storage
is_shared_by_torch: Callable[[torch.UntypedStorage], bool] = torch.UntypedStorage.is_shared
"""torch's own `is_shared`, as it is before `wrap_storage_sharing`."""
new_shared_storage: Callable[[int], torch.UntypedStorage] = torch.UntypedStorage._new_shared
"""torch's own, as it is before `redirect_shared_storage`."""
numpy_seed: Any = worker._generate_state
collate_functions = collate.default_collate_fn_map
collate_tensors = collate.collate_tensor_fn
rebuild_subclass: Any = torch._tensor._rebuild_from_type_v2
rebuild_plain_tensor: Any = torch._utils._rebuild_tensor_v2
_profiling_here = torch._C._autograd._profiler_enabled
_WorkerInfo = worker.WorkerInfo
_WORKERS_RELEASE_DATASET = "dataset_holder" in inspect.signature(worker._worker_loop).parameters  # since 2.14


_ITERATOR_ATTRIBUTES = (
    "_dataset", "_dataset_kind", "_auto_collation", "_drop_last", "_index_sampler", "_num_workers",
    "_timeout", "_collate_fn", "_sampler_iter", "_base_seed", "_shared_seed", "_persistent_workers",
    "_num_yielded", "_pin_memory", "_pin_memory_device", "_world_size", "_rank",
    "_IterableDataset_len_called",
)  # fmt: skip
_STORAGE_METHODS = (
    "_new_shared",
    "_share_fd_cpu_",
    "_share_filename_cpu_",
    "_get_shared_fd",
    "_shared_incref",
)


def check_iterators() -> None:
    """Raise AttributeError if torch's base iterator no longer offers what the engine uses."""
    set_by_init = inspect.unwrap(BaseIterator.__init__).__code__.co_names
    methods: list[tuple[type, str]] = [(BaseIterator, "_reset"), (BaseIterator, "_next_data")]
    methods += [(torch.UntypedStorage, name) for name in _STORAGE_METHODS]
    missing = [name for name in _ITERATOR_ATTRIBUTES if name not in set_by_init]
    if "_dataset_fetcher" not in inspect.unwrap(InProcessIterator.__init__).__code__.co_names:
        missing.append("_dataset_fetcher")
    if missing := missing + [name for owner, name in methods if not hasattr(owner, name)]:
        raise AttributeError(f"no {', '.join(missing)}")


def init_base_iterator(iterator: Any, loader: Any, in_place_of: Any = WorkerIterator) -> None:
    """Run the base iterator's `__init__`, whose warnings then come from the class `in_place_of`."""
    caller_in(in_place_of.__init__, "__init__").call(BaseIterator.__init__, iterator, loader)


def world_size_and_rank() -> tuple[int, int]:
    world_size, rank = dataloader._get_distributed_settings()
    return int(world_size), int(rank)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def collective_timeout() -> float | None:
    """Return the default process group's shortest timeout in seconds, or None if its backends do not tell."""
    group: Any = torch.distributed.group.WORLD
    timeouts = []
    for device in getattr(group, "_device_types", None) or map(torch.device, ("cpu", "cuda")):
        with contextlib.suppress(RuntimeError, AttributeError, TypeError):  # no backend, or not torch's own
            timeouts.append(group._get_backend(device).options._timeout.total_seconds())
    return min(filter(None, timeouts), default=None)


def set_worker_info(
    worker_id: int, num_workers: int, seed: int, dataset: Any, notes_who_asks: bool
) -> set[str]:
    """Make `get_worker_info()` answer, also for code that imported it by name.

    If `notes_who_asks`, the set that is returned collects the names of the attributes that get read.
    """
    names_read: set[str] = set()

    class WorkerInfo(_WorkerInfo):
        """A `WorkerInfo` that records which of its attributes are read."""

        def __getattribute__(self, name: str) -> Any:
            names_read.add(name)
            return super().__getattribute__(name)

    kind = WorkerInfo if notes_who_asks else _WorkerInfo
    worker._worker_info = kind(id=worker_id, num_workers=num_workers, seed=seed, dataset=dataset)
    return names_read


def set_worker_seed(seed: int) -> None:
    object.__setattr__(worker._worker_info, "seed", seed)


def items_of(iterator: Any) -> Iterator[Any]:
    """Return the stream that torch's in-process iterator has opened."""
    items: Iterator[Any] = iterator._dataset_fetcher.dataset_iter
    return items


def name_this_thread(name: str) -> None:
    if set_name := getattr(torch.multiprocessing, "_set_thread_name", None):
        set_name(name)


def seed_datapipe(datapipe: Any, seed: int) -> None:
    torch.utils.data.graph_settings.apply_random_seed(datapipe, torch.Generator().manual_seed(seed))


def is_profiling() -> bool:
    """Say whether torch's profiler is on, in this thread or in any other."""
    return _profiling_here() or getattr(torch.autograd.profiler, "_is_profiler_enabled", False)


def default_device() -> torch.device:
    """Return torch's default device.

    `torch.get_default_device` may start CUDA, and long missed `with torch.device(...)`.
    """
    modes = torch.overrides._get_current_function_mode_stack()
    devices = [mode.device for mode in modes if type(mode).__name__ == "DeviceContext"]
    return torch.device(devices[-1] if devices else "cpu")


def storage_identity(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


identity_of_storage_in: Callable[[torch.Tensor], int] = getattr(
    torch._C, "_storage_address", lambda tensor: tensor.untyped_storage()._cdata
)
"""The same number. Making the storage's Python object would cost as much as making the tensor."""


def keep_alive(value: object, storage: torch.UntypedStorage) -> None:
    """Keep a value alive for as long as the storage lives. Before 2.2, torch leaks the attribute instead."""
    storage.steadyloader_memory = value  # type: ignore[attr-defined]


def is_shared_by_name(storage: torch.UntypedStorage) -> bool:
    """Say whether torch has shared this storage under the `file_system` strategy, whichever is in force."""
    try:
        storage._get_shared_fd()  # type: ignore[attr-defined]
    except RuntimeError:
        return is_shared_by_torch(storage)
    return False


def descriptor_of(storage: torch.UntypedStorage) -> int | None:
    """Return the descriptor that a storage which torch has shared keeps. One from `from_file` keeps none."""
    if is_shared_by_name(storage):
        return None
    fd: int = storage._get_shared_fd()  # type: ignore[attr-defined]
    return fd if fd >= 0 else None


def reduce_by_name(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    """Pickle a storage that is shared by name. torch's reducer would move it under the other strategy."""
    manager, name, size = storage._share_filename_cpu_()
    storage._shared_incref()
    return reductions.rebuild_storage_filename, (type(storage), manager, name, size)


def reduce_as_shared(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    """Pickle a shared storage by its name or its descriptor, whichever it has."""
    if (fd := descriptor_of(storage)) is None:
        return reduce_by_name(storage)
    return reductions.rebuild_storage_fd, (type(storage), reduction.DupFd(fd), storage.nbytes())


def count_a_receiver(storage: torch.UntypedStorage) -> None:
    """Keep a storage's name, if it is shared by one, for one more process that will unpickle it."""
    storage._shared_incref()


def forget_the_sender(storage: torch.UntypedStorage) -> None:
    """Let a storage's name go as soon as either process frees it, since one of them may be killed."""
    storage._shared_decref()


@contextlib.contextmanager
def noting_pickled_storages() -> Iterator[list[torch.UntypedStorage]]:
    """Collect the storages that multiprocessing's picklers hand to torch's sharing within this block."""
    reducers: dict[type, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    original, storages = reducers[torch.UntypedStorage], list[torch.UntypedStorage]()

    def reduce(storage: torch.UntypedStorage) -> Any:
        storages.append(storage)
        return original(storage)

    reducers[torch.UntypedStorage] = reduce
    try:
        yield storages
    finally:
        reducers[torch.UntypedStorage] = original


def copy_small_storages_on_arrival(most_bytes: int) -> None:
    """Make each small shared storage that this process unpickles from now on a private copy."""

    def copying(original: Any) -> Any:
        @functools.wraps(original)  # so that it pickles by name, when this process sends a storage
        def rebuild(*arguments: Any) -> Any:
            storage = original(*arguments)
            return storage.clone() if storage.nbytes() <= most_bytes else storage

        return rebuild

    for name in ("rebuild_storage_fd", "rebuild_storage_filename"):
        setattr(reductions, name, copying(getattr(reductions, name)))


def remember_storage(key: object, storage: torch.UntypedStorage) -> None:
    """Put a storage in torch's cache of those that have been received, which does not keep it alive."""
    reductions.shared_cache[key] = reductions.StorageWeakRef(storage)


def remembered_storage(key: object) -> torch.UntypedStorage | None:
    storage: torch.UntypedStorage | None = reductions.storage_from_cache(torch.UntypedStorage, key)
    return storage


SharingWrapper = Callable[[torch.UntypedStorage, Callable[[], Any]], Any]


def wrap_storage_sharing(
    share: SharingWrapper, move: SharingWrapper, is_shared: SharingWrapper, reduce: SharingWrapper
) -> None:
    """Wrap the methods by which torch shares a storage.

    Each wrapper gets the storage, and a function that does what torch would have done.
    """

    def wrapped(original: Any, wrapper: SharingWrapper) -> Any:
        @functools.wraps(original)
        def method(storage: torch.UntypedStorage) -> Any:
            return wrapper(storage, functools.partial(original, storage))

        return method

    kind = torch.UntypedStorage
    wrappers = {"share_memory_": share, "_share_fd_cpu_": move, "_share_filename_cpu_": move}
    for name, wrapper in {**wrappers, "is_shared": is_shared}.items():
        setattr(kind, name, wrapped(getattr(kind, name), wrapper))
    ForkingPickler.register(kind, wrapped(reduce_storage, reduce))


def redirect_shared_storage(
    allocate: Callable[[int, Callable[[], torch.UntypedStorage]], torch.UntypedStorage],
) -> None:
    """Serve collate functions that ask for shared memory (torch's, MONAI's, PyG's).

    `allocate` gets the size, and a function that does what torch would have done.
    """
    original: Any = torch.UntypedStorage._new_shared

    def new_shared(size: int, *, device: Any = "cpu") -> Any:
        torchs_own = functools.partial(original, size, device=device)
        return allocate(size, torchs_own) if torch.device(device).type == "cpu" else torchs_own()

    torch.UntypedStorage._new_shared = staticmethod(new_shared)  # type: ignore[method-assign]


def rebuild_error(kind: type[BaseException], text: str, where: str) -> BaseException:
    """Return the exception that torch raises in the trainer for one caught elsewhere."""
    wrapper = ExceptionWrapper.__new__(ExceptionWrapper)
    wrapper.exc_type, wrapper.exc_msg, wrapper.where = kind, text, where
    try:
        wrapper.reraise()
    except BaseException as error:
        # That traceback holds the error in a cycle, which would keep the workers alive.
        return error.with_traceback(None)
    raise AssertionError("reraise() returned")


def pinning_on_current_device(device_type: str | None) -> tuple[Callable[[], None], Callable[[Any], Any]]:
    """Return a function that moves another thread to this thread's device, and one that pins a batch."""
    set_device: Callable[[int], object]
    if hasattr(getattr(torch, "accelerator", None), "current_device_index"):
        device, set_device = torch.accelerator.current_device_index(), torch.accelerator.set_device_index
    else:
        backend = getattr(torch, (device_type or "cuda").partition(":")[0])
        device, set_device = backend.current_device(), backend.set_device

    def adopt_device() -> None:
        set_device(device)

    return adopt_device, lambda batch: pin(batch, device_type)


def pin(batch: Any, device_type: str | None) -> Any:
    return pin_memory.pin_memory(batch, device_type)


def finish_queued_work(device: torch.device) -> None:
    if current_stream := getattr(getattr(torch, device.type, None), "current_stream", None):
        getattr(current_stream(device), "synchronize", lambda: None)()


def workers_finalise_dataset(loader: Any) -> bool:
    """Whether the dataset's `__del__` would run as one of torch's workers exits."""
    method = (loader.multiprocessing_context or multiprocessing).get_start_method()
    return method != "fork" and _WORKERS_RELEASE_DATASET


def leave_worker() -> None:
    worker._worker_info = None


_opening_callbacks: list[Callable[[], None]] = []
"""Kept out of the wrappers' closures, where it would pass for state of a dataset that calls one."""


def before_opening_by_name(callback: Callable[[], None]) -> None:
    """Call back before `from_file`, an archive or a `FileStore` opens a file in C++, unseen by Python."""

    def calling_back(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            if any(isinstance(each, str | bytes) for each in (*arguments, *keywords.values())):
                _opening_callbacks[-1]()
            return function(*arguments, **keywords)

        return wrapper

    _opening_callbacks.append(callback)
    kinds: list[Any] = [torch._C.PyTorchFileReader, torch._C.PyTorchFileWriter]
    if file_store := getattr(torch.distributed, "FileStore", None):  # in a build with distributed
        kinds.append(file_store)
    for kind in kinds:
        kind.__init__ = calling_back(kind.__init__)

    storage: Any = torch.UntypedStorage
    storage.from_file = staticmethod(calling_back(storage.from_file))
    from_file = calling_back(torch.from_file)
    for namespace in references.namespaces_with("from_file", torch.from_file):
        namespace["from_file"] = from_file
    torch.from_file.__qualname__ = "from_file"  # where pickle is to find it
    if torchscript := sys.modules.get("torch.jit._builtins"):  # which torch is removing
        torchscript._register_builtin(torch.from_file, "aten::from_file")


_TYPES_OF_A_FILE_NAME = (
    "St17basic_string_viewIcSt11char_traitsIcEE",
    "N3c1017basic_string_viewIcEE",
    "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
    "Ss",
)
"""As they are spelled in a symbol, from the newest torch to the oldest and its two C++ ABIs."""
FILE_OPENERS = (
    [f"_ZN2at12MapAllocator11makeDataPtrE{name}imPm" for name in _TYPES_OF_A_FILE_NAME],
    ["_ZNSt13basic_filebufIcSt11char_traitsIcEE4openEPKcSt13_Ios_Openmode"],
)
"""The spellings of the function that every `from_file` ends in, and of the one that opens a C++ stream."""


def extension_path() -> str:
    return torch._C.__file__
