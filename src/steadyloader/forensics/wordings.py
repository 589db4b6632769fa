"""What torch, its neighbours, kernels, shells and schedulers print, from torch 0.4 on.

Both `explain` and the verdicts on a running job go by this table.
"""

from __future__ import annotations

from .clues import Clue

TRAINING = Clue(
    "torch", "dataloader", "encountered in worker", "pin memory", "pt_(data_worker|main_thread|autograd)",
    "getitem", "spawn_main", "bootstrapping phase", "items of ancdata", "only (test|join) a child process",
    "ForkingPickler", "load from_parent", "slurmstepd", "fork called from", "SemLock",
    "collate", "monai", "ultralytics", "albumentations", "mm(det|cv|engine|seg)", "num_samples",
    "daemonic processes", "_run_finalizers", "_remove_temp_dir", "resource_sharer", "AF_UNIX path",
    "killed process # python", "task python", "python (#)? invoked oom",
    line=r"(?i)\b(?:epoch|loss\b|train|dataset|cuda|nccl|num_?workers)"
    r"|(?:killed|fault|dumped\)|aborted|terminated|error) +python|^\W{0,3}python[\d.]* ",
)  # fmt: skip
PROGRESS = Clue(
    line=r"(?i)\b(?:step|iter(?:ation)?|batch|epoch)\b[ :=\[]{1,4}\d[^\n]{0,120}\bloss\w{0,20}[ :=]{1,3}\d"
    r"|\bepoch:? \[?\d+\]? (?:done|finished|complete)"
)

EPOCH_END = Clue(line=r"(?i)\bepoch:? \[?\d+\]? (?:done|finished|complete)|\b(?:end of|finished) epoch \d")

# An exception in the loader.
CAUGHT = Clue("caught * in DataLoader worker process")
CAUGHT_AFTER_FIRST_BATCH = Clue("in DataLoader worker process (?!0) #")
CAUGHT_PINNING = Clue("caught * in pin memory thread")
TRACEBACK = Clue("most recent call (last|first)")
CHAINED = Clue("During handling of the above", "was the direct cause of the following")
UNEQUAL_SIZES = Clue("stack expects each tensor to be equal size", "resize storage that is not resizable")
UNEQUAL_PARTS = Clue(
    "Sizes of tensors must match", "Tensors must have same number of dimensions", "inconsistent tensor size",
    "must have the same shape", "expected sequence of length # at dim", "inhomogeneous shape",
    "must match the (existing)? size", "all the input array dimensions",
)  # fmt: skip
UNEQUAL_BATCH = Clue(
    "each element in list of batch should be of equal size", "should probably activate (truncation|padding)"
)
UNEQUAL_KINDS = Clue(
    "KeyError", "can't be cast to the desired output type", "expected Tensor as element", "NoneType object",
    "has no len", "must be real number", "too many dimensions 'str'", "invalid data type 'str'",
)  # fmt: skip
UNCOLLATABLE = Clue("batch must contain tensors")
NO_FETCHER = Clue("local variable 'fetcher'")
UNKNOWN_FORMAT = Clue(
    "Format not recognised", "File contains data in an unknown format", "Unsupported image file",
    "CouldntDecodeError", "InvalidDicomError", "file does not start with RIFF",
)  # fmt: skip
DECODER = UNKNOWN_FORMAT | Clue(
    "image file is truncated", "cannot identify image file", "UnidentifiedImageError", "broken PNG file",
    "broken data stream when reading", "unrecognized data stream contents", "Truncated File Read",
    "DecompressionBombError", "Decompressed Data Too Large", "OSError: decoder error", "Not a JPEG file",
    "Unsupported marker type", "Image is incomplete or truncated", "Invalid data found when processing input",
    "InvalidDataError", "moov atom not found", "cannot find video stream",
    "LibsndfileError: (?!** System error)", "flac decoder lost sync", "Failed to decode (audio|image)",
    "TiffFileError", "No valid stream found in input file",
)  # fmt: skip
SHARED_STATE = Clue(
    "wrong B-tree signature", "bad (object header|symbol table node|local heap|global heap)",
    "MDB_(READERS_FULL|BAD_RSLOT)", "ReadersFullError", "already open in this process",
    "decryption failed or bad record mac", "lost synchronization with server", "Packet sequence number wrong",
    "MDB_(BAD_TXN|BAD_DBI)", "lmdb.(BadRslot|BadTxn|Lock)Error", "database (table)? is locked",
    "Unable to * lock (the)? file", "Could not set lock on file", "file is already open for",
    "SSL: (WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE|CIPHER_OPERATION_FAILED)", "alert bad record mac",
    "SSL error: (wrong version number|record layer failure)", "no message from the libpq",
    "message contents do not agree with length", "insufficient data in D message",
    "Commands? out of sync", "another (command|operation) is (already)? in progress",
    "InvalidResponse: Protocol Error", "got response id * but expected",
)  # fmt: skip
DAMAGED_ARCHIVE = Clue(
    "Bad CRC-32", "CRC check failed", "Bad magic number for file header", "Truncated file header",
    "File name in directory ** and header", "Overlapped entries", "Error -3 while decompressing",
    "inflate failed", "filter returned failure", "incorrect metadata checksum", "tarfile.ReadError",
    "HDF5ExtError", "Can't (synchronously)? read data", "addr overflow", "disk image is malformed",
    "Could not (push packet to|receive frame from) decoder", "IReadBlock failed",
    "TIFF(ReadEncoded|Fill)(Tile|Strip)", "RasterioIOError: Read (or write)? failed", "(ZIP|LZW)Decode: ",
    "NetCDF: (HDF error|Not a valid ID)", "Invalid RecordIO File", "BadGzipFile", "bgzf_read",
    "Invalid BGZF header", "MDB_(CORRUPTED|PAGE_NOTFOUND)", "server closed the connection unexpectedly",
    "SSL SYSCALL error", "Lost connection to MySQL server", "MySQL server has gone away", "BadStatusLine",
)  # fmt: skip
SHORT_READ = Clue("got # bytes, expected #", "unexpected end of data", "Compressed file ended before")
DAMAGED_FILE = Clue(
    "UnpicklingError", "JSONDecodeError", "UnicodeDecodeError", "PytorchStreamReader failed", "EOFError",
    "cannot reshape array of size", "File is not a zip file", "Failed to interpret file", "ParseError",
    "truncated file", "file signature not found", "corrupt", "struct.error", "DECORDError",
)  # fmt: skip
OUTAGE = Clue(
    "Transport endpoint is not connected", "Cannot send after transport endpoint shutdown", "Host is down",
    "Network is unreachable", "No route to host", "Temporary failure in name resolution",
    "Could not connect to the endpoint URL", "Service Unavailable", "Bad Gateway", "Gateway Timeout",
)  # fmt: skip
STORAGE = OUTAGE | Clue(
    "Input/output error", "Stale file handle", "ReadTimeout", "ConnectTimeout", "Too Many Requests",
    "Connection (reset|timed out|aborted|Error)", "TimeoutError", "Remote I/O error", "IncompleteRead",
)  # fmt: skip
CODE_MISTAKE = Clue(
    "NameError", "ModuleNotFoundError", "ImportError", "NotImplementedError", "unexpected keyword argument",
    "required positional argument", "positional arguments? but", "object is not callable",
    "module * has no attribute", "Dataset object has no attribute",
)  # fmt: skip
WRONG_TYPE = Clue(
    "(pic|img|tensor) should be (a)? (PIL Image|Tensor|torch tensor|float tensor)", "is not a torch image",
    "is not a numpy array, neither a scalar", "pass data to augmentations as named arguments",
    "image must be numpy array type", "Unexpected type class",
)  # fmt: skip
NOTHING_READ = Clue(
    "(src|ssize|buf).empty in function", "NoneType object has no attribute '(shape|astype|copy|ndim)'",
    "Got class 'NoneType'", "Error: Image Not Found",
)  # fmt: skip
ODD_IMAGE = Clue(
    "dsize.empty in function", "doesn't match the broadcast shape", "Required crop size",
    "Expected (x|y)_(min|max) for bbox", "less than or equal to (x|y)_min", "Height and Width of image, mask",
    "crop ROI is larger than the image",
)  # fmt: skip
ODD_SAMPLE = ODD_IMAGE | Clue(
    "empty range (for|in) randrange", "low >= high", "zero-size array to reduction", "could not broadcast",
    "larger (sample)? than population", "from an empty sequence", "need at least one array",
    "unless no samples are taken", "too many indices for", "could not convert string to float",
)  # fmt: skip
OF_SAMPLES = (
    WRONG_TYPE
    | NOTHING_READ
    | ODD_IMAGE
    | Clue("applying transform monai", "find valid image after", "Invalid frame index #")
    | Clue("timestamps unexpectedly violate the tolerance")
)
"""Errors that hardly come from anything but loading a sample."""
PAST_THE_END = Clue(
    "index out of range", "is out of (bounds|range)", "Index # out of range", "Invalid frame index #"
)
MISSING_ROW = Clue(line=r"^KeyError: (?:np\.int\d+\()?\d+\)?$")
WRONG_NUMPY = Clue("Numpy is not available", "numpy.dtype size changed", "Could not infer dtype of numpy")
MISSING_LIBRARY = Clue(
    "cannot open shared object file", "Could not load libtorchcodec", "DLL load failed", "Library not loaded"
)
WEIGHTS_ONLY = Clue("Weights only load failed", "WeightsUnpickler error")
DATA_FILE = Clue(line=r"(?i)[\w\-]\.(?:jpe?g|png|tiff?|webp|mp4|mkv|avi|webm|wav|flac|mp3|dcm|nii|npy|npz)\b")
REBUILD_FAILED = Clue("required (positional|keyword-only) argument", "takes * arguments?", "missing required")
RECURSION = Clue("RecursionError", "maximum recursion depth exceeded", "Cannot recover from stack overflow")
REPEATED_LINE = Clue("Previous line repeated # more", "skipping similar frames", "last # frames repeated")

# Building and using the loader.
NO_SAMPLES = Clue(
    "num_samples should be a positive (integer|integeral|integral) value, but got num_samples 0"
)
NO_ARRAYS = Clue("need at least one array to concatenate")
DATASET_CLASS = Clue("class * Dataset in mm")
NO_ROWS = Clue("Invalid key: # is out of bounds for size 0")
FEW_SHARDS = Clue("fewer shards than workers")
IDLE_WORKERS = Clue("Too many dataloader workers: # max is dataset.(num|n)_shards")
NOTHING_FOUND = Clue(
    "Found 0 (files|images) in subfolders", "Found no valid file for the classes",
    "Couldn't find any class folder", "datasets should not be an empty iterable", "No images found in",
    "Dataloader returned 0 length", "Error: Dataset (*)? is empty",
)  # fmt: skip
BAD_ARGUMENTS = Clue(
    "persistent_workers option needs", "prefetch_factor option (could|should)",
    "num_workers option should be", "sampler option is mutually exclusive",
    "DataLoader with IterableDataset: expected unspecified",
    "multiprocessing_context (can only be used|option should)", "batch_size should be a positive integer",
    "should not be set after DataLoader is initialized",
)  # fmt: skip
GENERATOR_DEVICE = Clue("Expected a * device type for generator but found")
NOT_AN_ITERATOR = Clue(
    "DataLoaderIter' object has no attribute 'next'",
    "DataLoader' object is not (an iterator|subscriptable|callable)",
    "DataLoader' object does not support indexing",
)
NO_LENGTH = Clue("has no len")
STOP_ITERATION = Clue(line=r"^StopIteration\b")
OVERLAPPING = Clue("more than one element of the written-to tensor")
DAEMON = Clue("daemonic processes are not allowed to have children")

# Starting workers, and sending things between processes.
PICKLING = Clue(
    "can(no)?'t pickle", "PicklingError(?<!UnpicklingError)", "cannot be pickled", "Can't get local object",
    "cannot serialize", "Pickling * is (not supported|explicitly not)", "no default __reduce__",
    "refusing to serialize",
)  # fmt: skip
TOO_LARGE = Clue("larger than 4 GiB")
INVALID_ARGUMENT = Clue("Errno 22 Invalid argument")
BOOTSTRAPPING = Clue("finished its bootstrapping phase", "start a new process before the current process")
NOT_IN_MAIN = Clue("Can't get attribute * on module (mp)? main", "module (mp)? main has no attribute")
CUDA_AFTER_FORK = Clue("Cannot re-initialize CUDA in forked subprocess")
CUDA_INITIALISATION = Clue("CUDA * initialization error", "cudaErrorInitializationError")
DEVICE_TENSOR = Clue("_share_(filename|fd)_: only available on CPU")
CUDA_BATCH = Clue("cannot pin 'torch.cuda")
WRONG_PARENT = Clue("can only (test|join) a child process")
NUMBA_FORK = Clue("fork called from a process already using GNU OpenMP")
GRPC_FORK = Clue("calling into gRPC, skipping fork handlers", "Attempted to fork from a non-main thread")
APPLE_FORK = Clue("in progress in another thread when fork was called", "process has forked and you cannot")
SAYS_NOT_FORK_SAFE = Clue("not fork-safe")
NOT_FORK_SAFE = SAYS_NOT_FORK_SAFE | Clue(
    "attached to a different loop", "bound to a different event loop", "Event loop is closed",
    "RuntimeError: Loop is not running", "event loop is already running", "cannot schedule new futures after",
    "Timeout context manager should be used inside a task", "objects created in a thread can only be used",
    "(used|reused|shared|supported) (after|across) (a)? fork", "in a forked (child|process)", "fork detected",
    "Cannot invoke RPC on closed channel", "Attempt to operate on closed/deleted/dropped object",
)  # fmt: skip
FORK_WARNING = Clue(
    "current process just got forked", "use of fork may lead to deadlocks", "os.fork was called",
    "Using fork can cause Polars to deadlock", "opened before fork", "Leaking Caffe2 thread-pool",
    "not fork-safe", "skipping fork handlers", "Attempted to fork from a non-main thread",
)  # fmt: skip
UNPACKING = Clue("values to unpack", "cannot unpack non-iterable")
GONE_AT_EXIT = Clue("has no attribute 'python_exit_status'")

# The machine's limits.
NO_DESCRIPTORS = Clue(
    "received 0 items of ancdata", "Errno 24 (?!#)", "error Too many open files", "Too many open files 24",
    "Too many open files (os error|Communication with)", "error message 'Too many open files",
)  # fmt: skip
MANY_DESCRIPTORS = Clue("filedescriptor out of range in select")
SHM_FULL = Clue(
    "unable to (write to|resize) file /torch_ (?!* File too large)",
    "unable to allocate shared memory * /torch_",
)
SHM_FULL_ELSEWHERE = Clue(
    "Error while (creating|extending) shared memory segment",
    "/dev/shm * No space left on device",
    "SemLock ** No space left on device",
)
SHM_UNOPENED = Clue("unable to open shared memory object", "torch_shm_manager", "Shared memory manager")
SHM_UNMAPPED = Clue("unable to mmap # bytes from file (/torch_|filename not specified)")
SMALL_MAPPING_REFUSED = Clue(line=r"unable to mmap \d{1,6} bytes")
WINDOWS_MAPPING = Clue("Couldn't (open|map view of) shared (file|event)")
BAD_TMPDIR = Clue(
    "AF_UNIX path too long",
    "No usable temporary directory found",
    "(No space left on device|Permission denied|Read-only file system|Disk quota exceeded) * /pymp-",
)
NFS_BUSY = Clue("Device or resource busy: (*)? .nfs")
NO_THREADS = Clue("can't start new thread", "Thread creation failed", "pthread_create failed")
TRY_AGAIN = Clue("Errno 11 Resource temporarily unavailable")
SHM_REMOVED = Clue(
    "could not unlink the shared memory file",
    "unable to open shared memory object * mode: No such file",
)
NOT_FOUND = Clue("FileNotFoundError", "No such file or directory")
OOM_KILL = Clue(
    "Out of memory: Kill(ed)? process", "invoked oom-killer", "oom-kill (event|constraint)",
    "OOMKilled (?!false)", "killed by the (cgroup)? (OOM|out-of-memory) (killer|handler)",
    "Exceeded (job|step) memory limit", "TERM_MEMLIMIT", "task # Out Of Memory",
)  # fmt: skip
NAMED_VICTIM = Clue("Kill(ed)? process #", "invoked oom-killer")
ON_WINDOWS = Clue("WinError #", "popen_spawn_win32", line=r"\b[A-Za-z]:\\\w")
PAGING_FILE = Clue("WinError 1455", "error code: 1455", "paging file is too small")
ERRNO_12 = Clue("Errno 12 (?!#)")
ALLOCATION_FAILED = Clue(
    "Errno 12 (?!#)", "DefaultCPUAllocator: (can't allocate|not enough) memory", "std::bad_alloc",
    "ArrayMemoryError", "node running low on memory", "Unable to allocate # (g|m|t)iB for an array",
    "crashed after using all available RAM", "tried to allocate more memory than is available",
    line=r"^MemoryError\b",
)  # fmt: skip
MEMORY_READING = Clue(
    line=r"(?i)(?<!gpu.)(?<!max.)(?<!cuda.)\b(?:rss|pss|uss|ram|(?:host|cpu).mem(?:ory)?|mem(?:ory)?.us\w{2,3})"
    r"[ :=]{1,3}\d{1,9}(?:\.\d{1,9})? ?[GM%]"
)
GPU_ERROR = Clue("CUDA out of memory", "CUDA error", "CUDNN_STATUS_", "CUBLAS_STATUS_")
WRONG_BUILD = Clue(
    "symbol lookup error", "OMP: Error 15", "MKL FATAL ERROR", "compiled to use * instructions"
)
HEAP_DAMAGE = Clue(
    "double free or corruption", "free: (invalid|double free)", "malloc: (corrupted|invalid|memory corr)",
    "corrupted (size vs|double-linked)", "munmap_chunk", "stack smashing detected",
)  # fmt: skip

# Signals and waits.
WORKER_GONE = Clue(
    "worker pid s? # (exited|quit) unexpectedly", "DataLoader worker (pid s)? exited unexpectedly"
)
SEVERAL_GONE = Clue(line=r"pid\s?\(s\)[\d\s]{2,12},\s*\d")
WORKER_SIGNALLED = Clue("is killed by signal")
CRASH_NOTICE = Clue("Unexpected (segmentation fault|floating-point exception) encountered in worker")
LOADER_TIMEOUT = Clue("DataLoader timed out after #")
COLLECTIVE_TIMEOUT = Clue(
    "caught collective operation timeout",
    "Timed out waiting #ms for (send|recv) operation",
    "failed to pass monitoredBarrier",
    "ran for # milliseconds before timing out",
)
# NCCL's heartbeat monitor, which says this after any rank's watchdog has failed, for whatever reason.
TIMEOUT_OR_ERROR = Clue("due to (a)? collective timeout", "watchdog detected a collective timeout")
CTRL_C = Clue(line=r"^\^C$")
INTERRUPT = Clue(line=r"^KeyboardInterrupt\b")
STACK_DUMP = Clue(line=r"^Thread (?:\w+ )?\((?:idle|active)|^Timeout \(\d+:|^#\d{1,2} +(?:0x\w+ in |\w+ \()")
CANCELLED = Clue(
    "(job|step) # on * CANCELLED AT", "CANCELLED AT * DUE TO", "PBS: job killed: walltime",
    "TERM_(RUNLIMIT|OWNER|PREEMPT|ADMIN)",
)  # fmt: skip
HANG_UP = Clue(
    "got signal: 1 (?!#)", "Received (1|Signals.SIGHUP) death signal", "closing signal SIGHUP",
    "killed by signal: Hangup", "Signal 1 SIGHUP", "received SIGHUP", line=r"^Hangup$",
)  # fmt: skip
ASKED_TO_STOP = Clue(
    "got signal: (15|2)", "Received (15|2|Signals.SIG(TERM|INT)) death signal", "Received SIGTERM",
    "killed by signal: Interrupt",
)  # fmt: skip
LAUNCHER_CLEANUP = Clue("Sending process # closing signal SIGTERM", "Killing subprocess #")
PIN_THREAD_GONE = Clue("Pin memory thread exited unexpectedly")
WORKER_CRASHED = Clue("killed by signal: (Segmentation|Aborted)", "segmentation fault encountered in worker")
WARNING = Clue("warning")

# What one process's failure does to the others.
LOST_PEER = Clue("ConnectionResetError", "BrokenPipeError", "ConnectionRefusedError", line=r"^EOFError$")
NO_INPUT = Clue("EOFError: Ran out of input", "pickle data was truncated")
LOST_RANK = Clue(
    "Connection closed by peer", "ncclRemoteError", "NCCL communicator was aborted", "remote process exited",
    "gloo ** Connection reset by peer",
)  # fmt: skip
LAUNCHER_ERROR = Clue("errors.ChildFailedError", "ProcessExitedException")
SIGCHLD_HANDLER = Clue("_error_if_any_worker_fails")
EMPTY_QUEUE = Clue(line=r"^_?queue\.Empty|^Empty\b")
HALF_BUILT = Clue("DataLoaderIter' object has no attribute '_?(shutdown|workers_status|worker_pids_set)")
LEAKED = Clue("leaked (semaphore|shared_memory)")
