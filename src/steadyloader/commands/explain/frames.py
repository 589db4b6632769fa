"""Places in a stack, as Python, faulthandler, notebooks, rich, py-spy and gdb print them."""

from __future__ import annotations

from ...forensics.clues import Clue

_IN = "py (line)? (#)? in"


def _frame(*functions: str, also: tuple[str, ...] = ()) -> Clue:
    """Return the clue for a frame of one of these functions.

    Notebooks put the class before the function, and py-spy puts the function before the file.
    """
    names = "|".join(functions)
    bare = "|".join(function.strip("_").replace("_", "_?") for function in functions)
    return Clue(
        f"{_IN} ({names})",
        *also,
        line=rf"\.py:\d+, in \w{{1,80}}\.[_*]*(?:{bare})[_*]*\(|^[_*]*(?:{bare})[_*]* \(\S+:\d+\)",
    )


ANY = Clue("py line #", "py # in", "ipython input #", line=r"\.py in |\.py:\d+\)|^Cell In|^File \"")
GETITEM = _frame("__getitem__")
DATASET_FILE = Clue("dataset * py line # in (?!getattr)")
WORKER_LOOP = _frame("_worker_loop")
FETCH = _frame("fetch", also=("self.dataset idx for idx in", "self.dataset i for i in", "self.dataset_iter"))
LOADER = Clue("dataloader.py", "utils/data/_utils", "DataLoaderIter")
THROUGH_LOADER = Clue(
    "utils/data/(dataloader|sampler|distributed).py (line|(#)? in)",
    "utils/data/_utils/",
    "self._next_data",
    "data.reraise",
    "self._dataset_fetcher.fetch",
    "self.dataset idx for idx in",
    "ProcessingDataLoaderIter self",
)
"""The frames of torch's loader.

Unlike LOADER, it matches no warning that names the file, nor someone's own dataloader.py.
"""
IN_PROCESS = Clue("self._dataset_fetcher.fetch", "self.collate_fn self.dataset i for i in")
BUILDING = Clue(f"dataloader.{_IN} (DataLoader)? (__init__|__setattr__)")
SAMPLER = _frame("_next_index", also=("utils/data/(sampler|distributed).py",))
INDEXING = Clue("build_dataloader", "_serialize_data", "_try_put_index", "_next_index", "sampler.py")
RERAISE = _frame("reraise", "_process_next_batch", also=("data.reraise",))
PINNING = _frame("pin_memory_batch", also=("pin_memory (data|sample)",))
CONTAINER = Clue(
    "pandas", "numpy", "h5py", "os.py", "configparser", "container.py", "(dict|list)config", "tokenization"
)
"""Libraries whose `__getitem__` is not a dataset's."""
DATA_CODE = Clue("(transforms?|augment|augmentations?|functional|loading|datasets?|dataloaders?).py")
DATA_LIBRARY = Clue(
    line=r"[/\\](?:datasets?|data_?loaders?|transforms)[/\\]\w{1,60}\.py\b"
    r"|-packages[/\\](?:datasets|webdataset|litdata|streaming|torchcodec|albumentations)[/\\][\w/\\]{1,80}\.py\b"
)
"""A file of code that loads samples."""
PREPARING = _frame(
    "__init__", "map", "_map_single", "setup", also=("datasets/(load|builder|data_files|inspect).py",)
)
OUTERMOST = Clue("most recent call last", f"{_IN} (module|main)", "ipython input #", line=r"^Cell In")
SAVING = Clue("torch/serialization.py", f"{_IN} deepcopy")
STREAMED = Clue("webdataset", "tariterators", line=r"__url__|'\**url\**':")
COLLATE = Clue(
    "return self.collate_fn",
    "collate.py (line|#|in)",
    "collator.py (line|#|in)",
    f"{_IN} (default|custom|my|pad|fast)? collate",
    line=r"\bin \w{0,40}collat\w{0,40}$|^\w{0,40}collat\w{0,40} \(\S+:\d+\)",
)
DEFAULT_COLLATE = Clue("_utils/collate.py", f"{_IN} default_collate")
WORKER_INIT = _frame(
    "worker_init", "seed_worker", "init_worker", "create_fetcher", also=("init_fn worker_id",)
)
FEEDER = _frame("_feed")
PIN_LOOP = _frame("_pin_memory_loop", "_worker_manager_loop")
WAITING = _frame("_try_get_data", "_get_data", "_try_get_batch", "_get_batch", also=("self.data_queue.get",))
SHUTDOWN = _frame("_shutdown_workers")
EPOCH_START = _frame("_get_iterator", "_reset", also=("return _DataLoaderIter self",))
FORKING = Clue("os.fork", "popen_fork.py", "_posixsubprocess.fork_exec")
SPAWNING = Clue(
    "popen_spawn",
    "popen_forkserver",
    "reduction.dump (process_obj|prep_data)",
    "ForkingPickler file, protocol",
)
SPAWNED = Clue("spawn_main", "pickle.load from_parent", "spawn.py (line)? (#)? in _main", "_serve_one")
OTHER_STARTER = Clue("multiprocessing/pool.py", "concurrent/futures/process.py", "in start_processes")
SEMAPHORE = Clue("SemLock", "sem_unlink")
POOL_AFTER_FORK = Clue(
    "set_num_threads", "setNumThreads", "pthreadpool_destroy", "libc_fork", "run_fork_handlers"
)
ARCHIVE = Clue("zipfile (.py|__init__.py)", "tarfile.py", "_io.BytesIO", "ZipExtFile", "ExFileObject")
MAPPED_FILE = Clue("memmap", "mmap_mode", "memory_map", "mdb_(get|page|cursor)", "indexed_dataset")
MODEL = Clue(
    f"{_IN} (backward|forward|_engine_run_backward|_call_impl|step)",
    "torch::autograd",
    "at::native",
    "lib(cudnn|cublas|cuda.so|nccl|torch_cuda)",
    "pt_autograd",
)
LOCK = Clue(
    "gomp_(team_)?barrier_wait",
    "GOMP_parallel",
    "kmp_(suspend|join_barrier)",
    "rayon_core",
    "lll_lock_wait",
    "pthread_mutex_lock",
    "PyThread_acquire_lock",
    "futex_(abstimed_)?wait",
    "pthread_cond_wait",
    "polars/lazyframe",
    line=r"^(?:acquire|_acquireLock|_wait_for_tstate_lock|wait) \((?:\S*/)?(?:threading|logging)",
)
LEFT_BY_FORK = Clue(
    "cxa_atexit",
    "lll_lock_wait",
    "gomp_(team_)?barrier_wait",
    "GOMP_parallel",
    "kmp_(suspend|join_barrier)",
    "rayon_core",
)
DEBUGGER = Clue("pydevd", "debugpy", "ptvsd")
DEBUGGER_AT_WORK = Clue(
    "pydevd_(frame|comm|cython|trace_dispatch|tracing|sys_monitoring|daemon_thread)",
    "pydev_monkey",
    "do_wait_suspend",
    "settrace_forked",
)
RECEIVING = Clue("rebuild_storage_fd")
SHARING = Clue("resource_sharer", "reduce_storage")
BINDING = Clue("self._socket.bind address")
FINALIZER = Clue("_run_finalizers", "_remove_temp_dir", "pymp-", "multiprocessing/util.py")
