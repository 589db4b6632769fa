"""More written logs: errors in setting the loader up, libraries' own errors, and pastes of a few lines."""

# ruff: noqa: E501

from .examples import (
    COLLATING,
    DATASET,
    DEFAULT_COLLATE,
    HANDLER,
    LIB,
    LOOP,
    MODEL,
    NEXT,
    PROGRESS,
    SITE,
    SPAWNING,
    STARTING,
    TRACEBACK,
    WORKER_LOOP,
    Example,
    caught,
    frame,
    killed_by,
    loader,
)

BUILDING = TRACEBACK + frame("main.py", "<module>", "batches = DataLoader(birds, 8)") + loader("__init__", "")
IN_PROCESS = NEXT + loader("_next_data", "data = self._dataset_fetcher.fetch(index)") + DATASET
SAMPLING = NEXT + loader("_next_index", "return next(self._sampler_iter)")
RERAISING = NEXT + frame(f"{SITE}/torch/_utils.py", "reraise", "raise self.exc_type(msg)")
START = frame(
    f"{LIB}/multiprocessing/process.py", "start", "assert not _current_process._config.get('daemon'), \\"
)
DAEMONIC = "AssertionError: daemonic processes are not allowed to have children"
POOL = frame(f"{LIB}/multiprocessing/pool.py", "_repopulate_pool_static", "w.start()")
BUSY = (
    TRACEBACK
    + frame(f"{LIB}/multiprocessing/util.py", "_remove_temp_dir", "rmtree(tempdir)")
    + "OSError: [Errno 16] Device or resource busy: '.nfs00a1'\n"
)
PINNING = (
    f"{NEXT}RuntimeError: Caught RuntimeError in pin memory thread for device 0.\nOriginal {TRACEBACK}"
    + frame(f"{SITE}/torch/utils/data/_utils/pin_memory.py", "do_one_step", "data = pin_memory(data, device)")
)
COLAB = f"""\
[{SITE}/torch/utils/data/_utils/fetch.py](https://localhost:8080/#) in fetch(self, possibly_batched_index)
     53             data = self.dataset[possibly_batched_index]
---> 54         return self.collate_fn(data)

ValueError: no padding token was set
"""

EXCERPTS = {
    name: Example(cause, confidence, text)
    for (cause, confidence), texts in {
        ("empty-dataset", "proved"): {
            "no samples": BUILDING
            + "ValueError: num_samples should be a positive integer value, but got num_samples=0\n",
        },
        ("empty-share", "likely"): {
            "few shards": caught(
                "ValueError: No samples found in dataset; perhaps you have fewer shards than workers.",
                worker=5,
            ),
        },
        ("empty-share", "proved"): {
            "idle workers": "Too many dataloader workers: 8 (max is dataset.n_shards=3). Stopping 5 dataloader workers.\n",
        },
        ("empty-dataset", "likely"): {
            "no columns": IN_PROCESS + "IndexError: Invalid key: 411 is out of bounds for size 0\n",
            "all filtered": SAMPLING + "ValueError: need at least one array to concatenate\n",
            "no classes": "FileNotFoundError: Couldn't find any class folder in /data/birds.",
        },
        ("empty-dataset", "possible"): {
            "restarted in vain": f"{NEXT}StopIteration\n\nDuring handling of the above exception, another exception occurred:\n\n{NEXT}StopIteration\n",
        },
        ("loader-lifecycle-bug", "possible"): {
            "cut in shutdown": NEXT + loader("_shutdown_workers", "w.join()")
        },
        ("daemon-parent", "proved"): {"from a pool": STARTING + START + DAEMONIC},
        ("daemon-parent", "likely"): {"daemon line alone": DAEMONIC},
        ("tmpdir-unusable", "proved"): {
            "long path": TRACEBACK
            + frame(f"{LIB}/multiprocessing/resource_sharer.py", "_start")
            + f"OSError: AF_UNIX path too long\n{NEXT}RuntimeError: DataLoader timed out after 30 seconds\n",
        },
        ("tmpdir-unusable", "likely"): {"busy on NFS": PROGRESS + BUSY * 2},
        ("host-oom", "possible"): {
            "killed after NFS noise": BUSY + killed_by("Killed"),
            "cut in the handler": MODEL + HANDLER,
            "windows mapping": "RuntimeError: Couldn't open shared file mapping: <torch_88_1201_4>, error code: <1450>",
        },
        ("fork-error", "likely"): {
            "event loop": caught(
                "RuntimeError: Task <Task pending> got Future <Future pending> attached to a different loop"
            ),
        },
        ("storage-outage", "possible"): {
            "mount gone": caught(
                "OSError: [Errno 107] Transport endpoint is not connected: '/mnt/a.jpg'", worker=2
            ),
        },
        ("shared-handle", "likely"): {
            "locked": caught("sqlite3.OperationalError: database is locked", worker=1),
            "database driver": caught(
                "psycopg2.DatabaseError: error with status PGRES_TUPLES_OK and no message from the libpq"
            ),
        },
        ("shared-handle", "possible"): {
            "raster": caught(
                "rasterio.errors.RasterioIOError: Read failed. See previous exception for details.", worker=1
            ),
        },
        ("bad-sample", "likely"): {
            "format": caught("soundfile.LibsndfileError: Error opening 'a.m4a': Format not recognised."),
        },
        ("bad-sample", "possible"): {
            "old torch, cut": RERAISING
            + f"OSError: {TRACEBACK}struct.error: unpack requires a buffer of 4 bytes\n",
            "past the end": caught("IndexError: list index out of range"),
            "raster without workers": IN_PROCESS + "rasterio.errors.RasterioIOError: Read failed.\n",
            "streamed shard": caught(
                "tarfile.ReadError: unexpected end of data",
                frame(f"{SITE}/webdataset/tariterators.py", "tar_file_iterator"),
            ),
            "grey image": IN_PROCESS
            + "RuntimeError: output with shape [1, 64, 64] doesn't match the broadcast shape [3, 64, 64]\n",
        },
        ("every-sample-fails", "likely"): {
            "transform order": caught(
                "TypeError: pic should be PIL Image or ndarray. Got <class 'torch.Tensor'>"
            ),
            "pool in a worker": caught(DAEMONIC, DATASET + POOL + START),
        },
        ("every-sample-fails", "possible"): {
            "cut short": IN_PROCESS,
            "nothing read": caught(
                "cv2.error: OpenCV(4.9.0) color.cpp:196: error: (-215:Assertion failed) !_src.empty() in function 'cvtColor'"
            ),
            "one frame": frame("birds/dataset.py", "__getitem__", "return self.names[name]")
            + "KeyError: 'wren'\n",
        },
        ("collate-mismatch", "likely"): {
            "lists": frame("batching.py", "list_collate")
            + "RuntimeError: each element in list of batch should be of equal size\n",
            "one is None": caught("TypeError: 'NoneType' object is not subscriptable", DEFAULT_COLLATE),
        },
        ("collate-mismatch", "possible"): {"cut under collate": COLLATING},
        ("collate-failure", "likely"): {"colab links": COLAB},
        ("memory-growth", "likely"): {
            "mappings": "RuntimeError: unable to mmap 64 bytes from file </torch_88_1201_4>: Cannot allocate memory (12)",
        },
        ("cuda-in-worker", "likely"): {
            "apple GPU": SPAWNING + "RuntimeError: _share_filename_: only available on CPU\n"
        },
        ("binary-mismatch", "likely"): {"numpy": caught("RuntimeError: Numpy is not available")},
        ("spawn-unpicklable", "likely"): {
            "huge dataset": SPAWNING + "OSError: [Errno 22] Invalid argument\n"
        },
        ("unknown", "likely"): {
            "arguments": BUILDING + "ValueError: sampler option is mutually exclusive with shuffle\n",
            "generator": SAMPLING
            + "RuntimeError: Expected a 'cuda' device type for generator but found 'cpu'\n",
            "old next": LOOP
            + "AttributeError: '_MultiProcessingDataLoaderIter' object has no attribute 'next'\n",
            "thread limit": STARTING + "RuntimeError: can't start new thread\n",
            "no length": SAMPLING + "TypeError: object of type 'Birds' has no len()\n",
        },
        ("unknown", "possible"): {
            "hidden error": RERAISING
            + "TypeError: __init__() missing 1 required positional argument: 'operation_name'\n",
            "sampler": SAMPLING + "ZeroDivisionError: division by zero\n",
            "exhausted": NEXT + "StopIteration\n",
            "expanded": PINNING
            + "RuntimeError: unsupported operation: more than one element of the written-to tensor refers to a single memory location.\n",
            "full GPU when pinning": PINNING + "RuntimeError: CUDA error: out of memory\n",
        },
        (None, None): {
            "pool in a daemon": TRACEBACK + POOL + START + DAEMONIC,
            "NFS noise and a model's error": PROGRESS
            + BUSY
            + MODEL
            + "RuntimeError: mat1 and mat2 shapes cannot be multiplied\n",
            "a table's key": PROGRESS
            + TRACEBACK
            + frame(f"{SITE}/pandas/core/frame.py", "__getitem__")
            + "KeyError: 'age'\n",
            "the model's generator": MODEL
            + "RuntimeError: Expected a 'cuda' device type for generator but found 'cpu'\n",
            "a warning names the loader": f"{SITE}/torch/utils/data/dataloader.py:558: UserWarning: This DataLoader will create 8 worker processes\n"
            + MODEL
            + "IndexError: index out of range in self\n",
            "an empty split is skipped": PROGRESS * 2 + "No images found in extra/, skipping it\n",
        },
    }.items()
    for name, text in texts.items()
}

# A few lines, which must give their cause wherever a narrow window wraps them.
SHORT = {
    "PIL.UnidentifiedImageError: cannot identify image file 'b.jpg'": "bad-sample",
    "sqlite3.OperationalError: database is locked": "shared-handle",
    "IndexError: Invalid key: 411 is out of bounds for size 0": "empty-dataset",
    "OSError: AF_UNIX path too long": "tmpdir-unusable",
    "error: (-215:Assertion failed) !dsize.empty() in function 'resize'": "bad-sample",
    "stack expects each tensor to be equal size, but got [3] at entry 0": "collate-mismatch",
    "KeyError: Caught KeyError in DataLoader worker process 2.": "bad-sample",
    f"{WORKER_LOOP}ValueError: no such species": "every-sample-fails",
    f"{DATASET.splitlines()[2]}\nIndexError: list index out of range": "bad-sample",
}
