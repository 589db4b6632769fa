"""Logs written for these tests, in the shapes that many versions of torch and Python print."""

# ruff: noqa: E501

from typing import NamedTuple

SITE = "/opt/conda/lib/python3.10/site-packages"
LIB = "/opt/conda/lib/python3.10"


class Example(NamedTuple):
    cause: str | None
    confidence: str | None
    text: str


def frame(file, function, code="", line=120):
    return f'  File "{file}", line {line}, in {function}\n' + (f"    {code}\n" if code else "")


def loader(function, code):
    return frame(f"{SITE}/torch/utils/data/dataloader.py", function, code, 630)


def dumped(*places):
    return "".join(f'  File "{file}", line 77 in {function}\n' for file, function in places)


TRACEBACK = "Traceback (most recent call last):\n"
LOOP = TRACEBACK + frame("main.py", "<module>", "for images, labels in batches:", 88)
NEXT = LOOP + loader("__next__", "data = self._next_data()")
WAITING = (
    NEXT
    + loader("_try_get_data", "data = self._data_queue.get(timeout=timeout)")
    + frame(f"{LIB}/multiprocessing/queues.py", "get", "if not self._poll(timeout):")
)
STARTING = (
    LOOP
    + loader("_get_iterator", "return _MultiProcessingDataLoaderIter(self)")
    + loader("__init__", "w.start()")
)
SPAWNING = STARTING + frame(
    f"{LIB}/multiprocessing/popen_spawn_win32.py", "__init__", "reduction.dump(process_obj, to_child)"
)
SPAWNED = TRACEBACK + frame(
    f"{LIB}/multiprocessing/spawn.py", "_main", "self = reduction.pickle.load(from_parent)"
)
HANDLER = frame(
    f"{SITE}/torch/utils/data/_utils/signal_handling.py", "handler", "_error_if_any_worker_fails()"
)
WORKER_LOOP = frame(
    f"{SITE}/torch/utils/data/_utils/worker.py", "_worker_loop", "data = fetcher.fetch(index)"
)
FETCH = f"{SITE}/torch/utils/data/_utils/fetch.py"
DATASET = frame(FETCH, "<listcomp>", "data = [self.dataset[idx] for idx in possibly_batched_index]") + frame(
    "/home/kim/birds/data.py", "__getitem__", "item = self.read(index)", 41
)
COLLATING = frame(FETCH, "fetch", "return self.collate_fn(data)")
DEFAULT_COLLATE = COLLATING + frame(
    f"{SITE}/torch/utils/data/_utils/collate.py", "default_collate", "return torch.stack(batch, 0)"
)
PINNING = (
    "Exception in thread Thread-2:\n"
    + TRACEBACK
    + frame(f"{SITE}/torch/utils/data/_utils/pin_memory.py", "_pin_memory_loop", "idx, data = r")
)
PIN_THREAD_GONE = (
    NEXT
    + "    raise RuntimeError('Pin memory thread exited unexpectedly')\nRuntimeError: Pin memory thread exited unexpectedly\n"
)
GONE = NEXT + "RuntimeError: DataLoader worker (pid(s) 5120) exited unexpectedly\n"
MODEL = TRACEBACK + frame(f"{SITE}/torch/nn/modules/module.py", "_call_impl", "return forward_call(*args)")
PROGRESS = "".join(f"epoch 1 step {step}00 loss 0.{9 - step}1\n" for step in range(1, 5))
SEGFAULT_NOTICE = "ERROR: Unexpected segmentation fault encountered in worker.\n\0"
TOKENIZERS = (
    "huggingface/tokenizers: The current process just got forked, after parallelism has already been used. "
    "Disabling parallelism to avoid deadlocks...\n"
)
WATCHDOG = (
    "[E ProcessGroupNCCL.cpp:475] [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=90, "
    "OpType=ALLREDUCE, Timeout(ms)=600000) ran for 600012 milliseconds before timing out.\n"
)
CANCELLED = (
    "slurmstepd: error: *** JOB 7781 ON gpu04 CANCELLED AT 2024-03-09T11:02:45 DUE TO TIME LIMIT ***\n"
)
LANCE = "x.py:3: UserWarning: lance is not fork-safe. If you are using multiprocessing, use spawn instead.\n"
GRPC = "I0000 fork_posix.cc:77] Other threads are currently calling into gRPC, skipping fork() handlers\n"


def killed_by(words, stack=WAITING):
    return f"{stack}{HANDLER}RuntimeError: DataLoader worker (pid 5120) is killed by signal: {words}. \n"


def caught(error, frames=DATASET, worker=0):
    kind = error.partition(":")[0]
    return (
        f"{NEXT}{frame(f'{SITE}/torch/_utils.py', 'reraise', 'raise exception')}"
        f"{kind}: Caught {kind.rpartition('.')[2]} in DataLoader worker process {worker}.\n"
        f"Original {TRACEBACK}{WORKER_LOOP}{frames}{error}\n"
    )


NOTEBOOK = f"""\
---------------------------------------------------------------------------
RuntimeError                              Traceback (most recent call last)
Cell In[7], line 2
      1 model.train()
----> 2 for images in batches:
      3     step(images)

File {SITE}/torch/utils/data/dataloader.py:1146, in _MultiProcessingDataLoaderIter._try_get_data(self, timeout)
   1144 if len(failed_workers) > 0:
-> 1145     raise RuntimeError(f'DataLoader worker (pid(s) {{pids_str}}) exited unexpectedly') from e
   1146 if e.errno == errno.EMFILE:
   1147     raise RuntimeError(
   1148         "Too many open files. Communication with the workers is no longer possible. Please increase the limit"
   1149     )

RuntimeError: DataLoader worker (pid 5120) is killed by signal: Bus error.
"""
RICH = f"""\
╭───────────────────── Traceback (most recent call last) ──────────────────────╮
│ {SITE}/torch/cuda/__init__.py:284 in _lazy_init │
│                                                                              │
│   281 │   │   │   │   "Cannot re-initialize CUDA in forked subprocess. To "  │
│   282 │   │   │   )                                                          │
│ ❱ 283 │   │   │   raise AssertionError("Torch not compiled with CUDA")       │
│   284 │   │   if _cudart is None:                                            │
╰──────────────────────────────────────────────────────────────────────────────╯
AssertionError: Torch not compiled with CUDA
"""
PY_SPY = """\
Process 5120: python main.py
Thread 5120 (idle): "MainThread"
{}    __getitem__ (data.py:41)
    fetch (torch/utils/data/_utils/fetch.py:51)
    _worker_loop (torch/utils/data/_utils/worker.py:308)
"""
GDB = """\
Thread 9 "pt_autograd_0" received signal SIGSEGV, Segmentation fault.
#0  0x00007f31c2a41b20 in at::native::index_put_kernel () from libtorch_cpu.so
#1  0x00007f31c2a40a11 in torch::autograd::Engine::evaluate_function () from libtorch_cpu.so
"""
OLD_TORCH = (
    LOOP
    + loader("_process_next_batch", "raise batch.exc_type(batch.exc_msg)")
    + "{0}: " + TRACEBACK
    + loader("_worker_loop", "samples = collate_fn([dataset[i] for i in batch_indices])")
    + "{1}{0}: {2}\n"
)  # fmt: skip
OWN_REPORT = """\
steadyloader.WorkerError: DataLoader worker (pid 5120) is killed by signal: Segmentation fault.
Workers crash after the fork (SIGSEGV)  [fork-native-crash, proved]
  where     data.py:41 in __getitem__
  tested    loads in a clean interpreter
"""
RETRY = frame("data.py", "__getitem__", "return self[index + 1]", 52)

EXAMPLES = {
    name: Example(cause, confidence, text)
    for (cause, confidence), texts in {
        ("native-crash-on-sample", "possible"): {
            "many ranks": killed_by("Segmentation fault", WAITING + frame("dataset.py", "batches")) * 16,
            "lone segfault": PROGRESS + SEGFAULT_NOTICE + killed_by("Segmentation fault") + GONE,
            "segfault raised in the model": killed_by("Segmentation fault", MODEL),
            "damaged heap": "double free or corruption (!prev)\n" + killed_by("Aborted"),
            "division by zero": killed_by("Floating point exception"),
            "torch 0.4 segfault": SEGFAULT_NOTICE + killed_by("Unknown signal: 0"),
            "segfault line alone": "RuntimeError: DataLoader worker (pid 7) is killed by signal: Segmentation fault.",
            "segfault, then other ranks time out": killed_by("Segmentation fault") + WATCHDOG + CANCELLED,
            "segfault without workers": "Fatal Python error: Segmentation fault\n\nCurrent thread 0x00007f (most recent call first):\n"
            + dumped(("data.py", "__getitem__"), (FETCH, "fetch")),
        },
        ("hang-on-sample", "possible"): {
            "timeout": NEXT + "RuntimeError: DataLoader timed out after 120 seconds\n",
            "py-spy in a decoder": PY_SPY.format("    read_frames (video.py:12)\n"),
        },
        ("bad-sample", "proved"): {
            "truncated image": caught("OSError: image file is truncated (9 bytes not processed)"),
            "video": caught("av.error.InvalidDataError: Invalid data found when processing input: 'a.mp4'"),
            "torch 0.4 image": OLD_TORCH.format(
                "OSError", frame("data.py", "__getitem__"), "cannot identify image file 'b.jpg'"
            ),
        },
        ("bad-sample", "likely"): {
            "later worker": caught("KeyError: 'wren'", worker=3),
            "image without workers": NEXT
            + DATASET
            + "PIL.UnidentifiedImageError: cannot identify image file 'b.jpg'\n",
            "stacking inside a sample": caught(
                "RuntimeError: stack expects each tensor to be equal size, but got [3] at entry 0", worker=2
            ),
        },
        ("bad-sample", "possible"): {
            "missing file after progress": PROGRESS
            + caught("FileNotFoundError: [Errno 2] No such file or directory: 'c.jpg'"),
        },
        ("every-sample-fails", "likely"): {"typo": caught("NameError: name 'tranform' is not defined")},
        ("every-sample-fails", "possible"): {
            "wrong path": caught("FileNotFoundError: [Errno 2] No such file or directory: '/data/0.jpg'"),
            "missing audio": caught("soundfile.LibsndfileError: Error opening '/data/0.wav': System error."),
        },
        ("retry-recursion", "proved"): {
            "overflow": "Fatal Python error: Cannot recover from stack overflow.\n\nCurrent thread 0x00007f (most recent call first):\n"
            + dumped(*[("data.py", "__getitem__")] * 20)
            + "  ...\n"
            + killed_by("Aborted"),
            "helpers only": "Fatal Python error: Cannot recover from stack overflow.\n"
            + dumped(*[("dataset.py", "pick"), ("dataset.py", "read")] * 50)
            + killed_by("Aborted"),
            "repeated line": caught(
                "RecursionError: maximum recursion depth exceeded",
                RETRY * 3 + "  [Previous line repeated 980 more times]\n",
            ),
        },
        ("collate-mismatch", "proved"): {
            "sizes": caught(
                "RuntimeError: stack expects each tensor to be equal size, but got [3, 9] at entry 0 and [1, 9] at entry 4",
                DEFAULT_COLLATE,
            ),
            "storage line alone": "RuntimeError: Trying to resize storage that is not resizable",
        },
        ("collate-mismatch", "likely"): {
            "torch 0.4 sizes": OLD_TORCH.format(
                "RuntimeError",
                loader("default_collate", "return torch.stack(batch, 0, out=out)"),
                "invalid argument 0: Sizes of tensors must match except in dimension 0.",
            ),
            "keys": caught("KeyError: 'mask'", DEFAULT_COLLATE),
        },
        ("collate-failure", "likely"): {
            "own function": caught(
                "ValueError: too many values to unpack (expected 2)",
                COLLATING + frame("data.py", "pad_batch"),
            ),
            "images": caught(
                "TypeError: default_collate: batch must contain tensors, numpy arrays, numbers, dicts or lists; found <class 'PIL.Image.Image'>",
                DEFAULT_COLLATE,
            ),
        },
        ("worker-init-failure", "likely"): {
            "seed": caught(
                "ValueError: Seed must be between 0 and 2**32 - 1",
                "    init_fn(worker_id)\n" + frame("main.py", "reseed"),
            ),
            "no fetcher": caught(
                "UnboundLocalError: local variable 'fetcher' referenced before assignment", ""
            ),
        },
        ("unpicklable-batch", "proved"): {
            "feeder": TRACEBACK
            + frame(f"{LIB}/multiprocessing/queues.py", "_feed", "obj = _ForkingPickler.dumps(obj)")
            + "TypeError: cannot pickle 'generator' object\n^C"
            + WAITING
            + "KeyboardInterrupt\n",
        },
        ("fork-native-crash", "proved"): {
            "numba": "Terminating: fork() called from a process already using GNU OpenMP, this is unsafe.\n"
            + killed_by("Terminated"),
            "own report": OWN_REPORT,
            "gRPC": GRPC + killed_by("Aborted"),
        },
        ("fork-native-crash", "likely"): {
            "second epoch": PROGRESS + SEGFAULT_NOTICE * 4 + killed_by("Segmentation fault", STARTING)
        },
        ("fork-native-crash", "possible"): {
            "gdb in a pool": "Program terminated with signal SIGSEGV, Segmentation fault.\n#1  0x00007f31 in pthreadpool_destroy () from libtorch_cpu.so\n",
            "after an epoch": "epoch 0 done\n" + SEGFAULT_NOTICE + killed_by("Segmentation fault"),
            "several workers": SEGFAULT_NOTICE * 3 + killed_by("Segmentation fault"),
        },
        ("fork-error", "proved"): {"says so": caught("RuntimeError: This class is not fork-safe")},
        ("fork-deadlock", "likely"): {
            "py-spy in OpenMP": PY_SPY.format("    gomp_team_barrier_wait_end (libgomp.so.1)\n")
        },
        ("fork-deadlock", "possible"): {
            "ctrl-c in a wait": "^C" + WAITING + "KeyboardInterrupt\n",
            "warning and timeout": TOKENIZERS
            + NEXT
            + "RuntimeError: DataLoader timed out after 60 seconds\n",
        },
        ("shared-handle", "likely"): {
            "hdf5": caught("OSError: Can't read data (wrong B-tree signature)", worker=1),
            "lmdb": caught(
                "lmdb.ReadersFullError: mdb_txn_begin: MDB_READERS_FULL: Environment maxreaders limit reached"
            ),
        },
        ("shared-handle", "possible"): {
            "video decoder": caught(
                "RuntimeError: Could not push packet to decoder: Invalid data found when processing input"
            ),
            "zip": caught("zipfile.BadZipFile: Bad CRC-32 for file 'x.npy'", worker=2),
        },
        ("cuda-in-worker", "proved"): {
            "refused": caught(
                "RuntimeError: Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you must use the 'spawn' start method"
            ),
        },
        ("cuda-in-worker", "likely"): {
            "abort": "terminate called after throwing an instance of 'c10::Error'\n  what():  CUDA error: initialization error\n"
            + killed_by("Aborted"),
        },
        ("spawn-unpicklable", "proved"): {
            "windows": (SPAWNED + "EOFError: Ran out of input\n" + SPAWNING)
            .replace("/opt/conda", "C:/Users/kim")
            .replace("/", "\\")
            + "AttributeError: Can't pickle local object 'build.<locals>.<lambda>'\n",
        },
        ("spawn-unpicklable", "possible"): {"the child alone": SPAWNED + "EOFError: Ran out of input\n"},
        ("spawn-main-import", "proved"): {
            "no guard": STARTING
            + "RuntimeError: \n        An attempt has been made to start a new process before the\n"
            "        current process has finished its bootstrapping phase.\n" + GONE,
            "notebook class": SPAWNED
            + "AttributeError: Can't get attribute 'Birds' on <module '__main__' (built-in)>\n"
            + GONE,
        },
        ("spawn-main-import", "possible"): {
            "macOS exit": GONE.replace("/opt/conda", "/Users/kim/miniconda3"),
            "broken pipe": SPAWNING + "BrokenPipeError: [Errno 32] Broken pipe\n",
        },
        ("shm-exhausted", "proved"): {
            "cannot write": caught(
                "RuntimeError: unable to write to file </torch_51_2201_3>: No space left on device (28)",
                DEFAULT_COLLATE,
            )
            + killed_by("Bus error"),
        },
        ("shm-exhausted", "possible"): {"bus error": killed_by("Bus error"), "notebook": NOTEBOOK},
        ("mapped-file-truncated", "possible"): {
            "memmap": "Fatal Python error: Bus error\n\nCurrent thread 0x00007f (most recent call first):\n"
            + dumped((f"{SITE}/numpy/core/memmap.py", "__getitem__"))
            + killed_by("Bus error"),
        },
        ("ipc-files-removed", "likely"): {
            "unlink": "  what():  could not unlink the shared memory file /torch_51_2201 : No such file or directory (2)\n"
            + killed_by("Aborted"),
        },
        ("ipc-files-removed", "possible"): {
            "semaphore": SPAWNED
            + frame(
                f"{LIB}/multiprocessing/synchronize.py",
                "__setstate__",
                "self._semlock = _multiprocessing.SemLock._rebuild(*state)",
            )
            + "FileNotFoundError: [Errno 2] No such file or directory\n"
            + GONE,
        },
        ("fd-exhausted", "likely"): {
            "select": PINNING + "ValueError: filedescriptor out of range in select()\n"
        },
        ("fd-exhausted", "proved"): {
            "ancdata": PINNING + "RuntimeError: received 0 items of ancdata\n" + PIN_THREAD_GONE,
            "poses as shm": caught(
                "RuntimeError: unable to open shared memory object </torch_51_2201> in read-write mode: Too many open files (24)",
                DEFAULT_COLLATE,
            ),
            "errno line alone": "OSError: [Errno 24] Too many open files: 'a.jpg'",
        },
        ("fd-exhausted", "possible"): {
            "manager": caught(
                "RuntimeError: Shared memory manager connection has timed out", DEFAULT_COLLATE
            ),
            "pin thread alone": PIN_THREAD_GONE,
        },
        ("host-oom", "proved"): {
            "slurm": killed_by("Killed")
            + "slurmstepd: error: Detected 1 oom_kill event in StepId=7781.batch.\n",
            "dmesg": "[8121.33] Out of memory: Killed process 5120 (pt_data_worker) total-vm:91422kB",
            "fork": STARTING
            + frame(f"{LIB}/multiprocessing/popen_fork.py", "_launch", "self.pid = os.fork()")
            + "OSError: [Errno 12] Cannot allocate memory\n",
            "paging file": "OSError: [WinError 1455] The paging file is too small for this operation to complete.\n"
            + SPAWNING
            + "BrokenPipeError: [Errno 32] Broken pipe\n",
        },
        ("host-oom", "likely"): {
            "allocation": caught("MemoryError: Unable to allocate 9.1 GiB for an array", worker=1)
        },
        ("host-oom", "possible"): {
            "worker killed": PROGRESS + killed_by("Killed") + WATCHDOG,
            "trainer killed": PROGRESS + "Killed\n",
            "script killed": "run.sh: line 4: 5101 Killed                  python main.py\n",
            "rank killed": "torch.distributed.elastic.multiprocessing.api: [ERROR] failed (exitcode: -9) local_rank: 0\n",
            "zsh": "zsh: killed     python main.py",
            "job": "[1]+  Killed                  python main.py",
            "no reason given": GONE,
        },
        ("memory-growth", "likely"): {
            "rising": "".join(f"epoch {n} rss={n * 9}.5 GB\n" for n in range(1, 7)) + killed_by("Killed"),
        },
        ("binary-mismatch", "likely"): {
            "worker instruction": killed_by("Illegal instruction"),
            "trainer instruction": "Illegal instruction (core dumped)",
        },
        ("inherited-iterator", "proved"): {
            "test": TRACEBACK
            + loader("_shutdown_workers", "if w.is_alive():")
            + "AssertionError: can only test a child process\n",
            "join": TRACEBACK
            + loader("_shutdown_workers", "w.join()")
            + "AssertionError: can only join a child process\n",
        },
        ("debugger-interference", "likely"): {
            "tracing": TRACEBACK
            + WORKER_LOOP
            + frame("_pydevd_bundle/pydevd_frame.py", "do_wait_suspend")
            + "KeyboardInterrupt\n"
            + GONE,
        },
        ("debugger-interference", "possible"): {
            "launched": killed_by("Aborted", frame("debugpy/server/cli.py", "main") + WAITING)
        },
        ("external-signal", "proved"): {
            "time limit": PROGRESS + CANCELLED + killed_by("Terminated"),
            "hang-up": "torch.distributed.elastic.multiprocessing.api.SignalException: Process 5101 got signal: 1\n",
            "ctrl-c in the model": PROGRESS + "^C" + MODEL + "KeyboardInterrupt\n",
        },
        ("external-signal", "possible"): {"terminated": killed_by("Terminated")},
        ("collective-timeout", "proved"): {
            "watchdog": PROGRESS + WATCHDOG + "Signal 6 (SIGABRT) received by PID 5101\n" + CANCELLED,
            "gloo's timeout": MODEL
            + "RuntimeError: Timed out waiting 1800000ms for recv operation to complete\n",
        },
        ("collective-timeout", "possible"): {
            "heartbeat monitor": PROGRESS
            + "[F ProcessGroupNCCL.cpp:1653] [Rank 1] Terminating the process after attempting to dump debug info, "
            "due to collective timeout or exception.\nSignal 6 (SIGABRT) received by PID 5101\n"
        },
        ("trainer-crash", "likely"): {"gdb": GDB},
        ("trainer-crash", "possible"): {
            "shell": PROGRESS + "Segmentation fault (core dumped)\n",
            "spawn": "torch.multiprocessing.spawn.ProcessExitedException: process 0 terminated with signal SIGSEGV\n",
        },
        ("loader-lifecycle-bug", "likely"): {
            "torch 1.7": PINNING
            + "ValueError: not enough values to unpack (expected 2, got 0)\n"
            + PIN_THREAD_GONE,
        },
        ("loader-lifecycle-bug", "possible"): {
            "abort in shutdown": killed_by("Aborted", NEXT + loader("_shutdown_workers", "w.join()")),
            "shutdown": NEXT + loader("_shutdown_workers", "w.join()") + "KeyboardInterrupt\n",
        },
        ("transient", "possible"): {"storage": caught("OSError: [Errno 116] Stale file handle", worker=2)},
        (None, None): {
            "healthy": TOKENIZERS * 4
            + GRPC
            + LANCE
            + PROGRESS
            + "OOMKilled: false\nskipped 0 corrupt images\ndone\n",
            "innocent words": PROGRESS
            + "episodes: 112 terminated\nTask 3 aborted\nstopping early due to time limit\n",
            "handled image": PROGRESS + "skipping b.jpg: cannot identify image file\n" + PROGRESS,
            "gpu memory": MODEL + "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
            "Sending process 5101 closing signal SIGTERM\n" + killed_by("Terminated") + WATCHDOG,
            "stacking in the model": MODEL
            + "RuntimeError: stack expects each tensor to be equal size, but got [3]\n",
            "checkpoint": TRACEBACK
            + frame(f"{SITE}/torch/serialization.py", "_load")
            + "AttributeError: Can't get attribute 'Net' on <module '__main__'>\n",
            "saving": TRACEBACK
            + frame(f"{SITE}/torch/serialization.py", "_save")
            + "TypeError: cannot pickle '_thread.lock' object\n",
            "recursion in the model": MODEL
            + "  [Previous line repeated 990 more times]\nRecursionError: maximum recursion depth exceeded\n",
            "download": PROGRESS
            + "requests.exceptions.ConnectionError: ('Connection aborted.', ConnectionResetError(104))\n",
            "rich listing": RICH,
            "web server": TRACEBACK
            + frame("/srv/shop/app.py", "upload")
            + "OSError: [Errno 24] Too many open files\n",
            "proxy": "2024/03/09 11:02:45 [crit] 31#31: accept4() failed (24: Too many open files)\n",
            "compiler": "make: Entering directory '/src'\n"
            + "cc -O2 -c part.c\n" * 9
            + "Segmentation fault (core dumped)\n",
            "database": "[8121.33] Out of memory: Killed process 812 (mysqld) total-vm:91422kB\n",
        },
    }.items()
    for name, text in texts.items()
}
