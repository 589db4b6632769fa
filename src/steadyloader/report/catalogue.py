"""The causes: what each means, how it is recognised, what mends it and what does not."""

from __future__ import annotations

from typing import NamedTuple

from ..system.platforms import IS_LINUX, IS_WINDOWS

WHOLE_GROUP_IS_KILLED = (
    "When one worker runs out of memory here, the kernel kills the whole container (memory.oom.group, set by "
    "Kubernetes 1.28+), and nothing can recover. --max-worker-memory replaces a worker before that."
)
CONVERT_OR_COLLATE = (
    "In the dataset, convert it to a tensor, an array of numbers, a number or a string, or leave it out. Or "
    "pass a collate_fn that takes it: its library may have one, and collate_fn=list keeps the samples apart."
)
SLURM_COUNTS_THE_KILL = (
    "Slurm counts this kill, though the job goes on. It can then mark the job OUT_OF_MEMORY, and jobs that "
    "depend on it with afterok will not start. --max-worker-memory replaces a worker before it is killed."
)


class Cause(NamedTuple):
    """One cause of failure, as the docs and the reports describe it."""

    id: str
    meaning: str
    sign: str
    fix: str
    wrong_advice: str = ""


CAUSES = {
    cause.id: cause
    for cause in (
        Cause(
            "native-crash-on-sample",
            "One sample makes native code crash, or otherwise ends the process that loads it.",
            "It fails again in a new worker and in a clean interpreter, while other samples load.",
            "Repair or remove the sample, or try another version of the library that crashed.",
            "`num_workers=0` moves the crash into the trainer, and `try`/`except` cannot catch a signal.",
        ),
        Cause(
            "hang-on-sample",
            "Loading one sample never finishes.",
            "It overruns `sample_timeout` or deadlocks every time, while other samples load.",
            "Repair or remove the sample, or mend the line where it is stuck.",
            "A longer `timeout` only postpones the error.",
        ),
        Cause(
            "bad-sample",
            "Loading one sample raises an exception.",
            "The same index raises, while other samples load.",
            "Repair or remove the sample.",
            "Retrying in `__getitem__` without a bound hides the next real mistake.",
        ),
        Cause(
            "every-sample-fails",
            "No sample loads, so the fault is in the code, a path or the storage.",
            "Every other sample that was tried fails too.",
            "Mend the error shown: look for a wrong path, a missing mount or a wrong setting.",
            "Skipping would leave nothing to train on.",
        ),
        Cause(
            "retry-recursion",
            "The dataset catches an error and calls itself for another sample, which fails in the same way.",
            "The stack is near the recursion limit, with the dataset's frames repeating.",
            "Mend the swallowed error, and put a bound on the retries or remove them.",
            "Smaller batches or more memory change nothing, and a higher recursion limit makes it a crash.",
        ),
        Cause(
            "collate-mismatch",
            "Samples of different shapes cannot be stacked into one batch.",
            "Stacking fails, and a sample's shape or keys differ from the others'.",
            "Resize, pad or convert the samples to one shape, or pass a collate_fn that copes.",
        ),
        Cause(
            "collate-failure",
            "The collate function raises, crashes or hangs.",
            "The batch's samples had all loaded when it failed.",
            "Mend the collate function at the line shown.",
            "Skipping samples hides a fault that is not theirs.",
        ),
        Cause(
            "worker-init-failure",
            "A worker fails before it reaches any sample.",
            "The failure is inside `worker_init_fn` or the dataset's `__iter__`.",
            "Mend that function at the line shown.",
        ),
        Cause(
            "unpicklable-batch",
            "A batch holds an object that cannot be sent from the worker to the trainer.",
            "Pickling fails at a known path in the batch.",
            "Return plain data (tensors, arrays, lists, dicts, strings) in that place.",
        ),
        Cause(
            "fork-native-crash",
            "A native library crashes because its threads did not survive the fork.",
            "It crashes in every forked worker and loads in a clean interpreter.",
            "Start workers in a clean interpreter: --clean-start, or clean_start=True.",
            "Reinstalling does not help, and the sample in hand is innocent.",
        ),
        Cause(
            "fork-deadlock",
            "A worker waits for a lock or a thread that was left behind in the trainer by the fork.",
            "Every thread waits without a timeout; a new worker or a clean interpreter loads the sample.",
            "Start workers in a clean interpreter: --clean-start, or clean_start=True.",
            "`TOKENIZERS_PARALLELISM=true` removes the guard against this.",
        ),
        Cause(
            "lock-abandoned",
            "A worker died holding, or having consumed, something that the others wait for.",
            "After a worker has gone, all wait on a lock, queue or pipe that is shared between processes.",
            "Use a lock that the kernel releases when its holder dies, such as filelock.FileLock. In "
            "worker_init_fn, choose by the worker's id instead of taking from a queue.",
            "The sample in hand is innocent, and a longer timeout only postpones the error.",
        ),
        Cause(
            "shared-handle",
            "Workers use a file that was opened before the fork, and so depend on one shared offset.",
            "Errors or repeats move from run to run, and each sample loads alone.",
            "Open the file in each worker, and divide the work by get_worker_info().",
            "If this is the cause, downloading the file again or skipping samples will not help.",
        ),
        Cause(
            "cuda-in-worker",
            "The dataset uses CUDA in a forked worker, where it cannot be initialised.",
            "CUDA's own initialisation error is raised in the worker.",
            "Keep the dataset on the CPU and move batches to the GPU in the training loop.",
        ),
        Cause(
            "spawn-unpicklable",
            "The dataset or a function cannot be sent to a worker that is not forked.",
            "Pickling fails at a known attribute when the worker starts.",
            "Open handles on first use in the worker, not in __init__. For lambdas and local classes, "
            "use --clean-start, or clean_start=True.",
            "A main guard does not make anything picklable.",
        ),
        Cause(
            "spawn-main-import",
            "A spawned worker cannot import the main script, or does not find the dataset's class in it.",
            "The worker fails while it starts, under spawn or forkserver.",
            "Put the script's work under `if __name__ == '__main__':` and its classes outside that block, "
            "or use --clean-start, or clean_start=True.",
            "`freeze_support()` alone does nothing on Linux.",
        ),
        Cause(
            "shm-exhausted",
            "`/dev/shm` is too small for what is put in it.",
            "A file under `/dev/shm` cannot be written or touched.",
            "steadyloader's batches do not use /dev/shm. For anything else, give a new container "
            "a larger --shm-size.",
            "torch suggests shared memory for every bus error, which is often wrong.",
        ),
        Cause(
            "mapped-file-truncated",
            "A memory-mapped data file became shorter or unreadable while it was mapped.",
            "A bus error at an address inside that file.",
            "Do not rewrite the file in place: write a new one and rename it. Check its mount.",
            "More shared memory has nothing to do with it.",
        ),
        Cause(
            "ipc-files-removed",
            "Something deleted the job's files in `/dev/shm`, usually systemd at logout.",
            "A shared-memory file or semaphore has vanished.",
            "Load through steadyloader, which keeps no such files, or run `loginctl enable-linger`.",
            "More shared memory has nothing to do with it.",
        ),
        Cause(
            "fd-exhausted",
            "A process ran out of file descriptors.",
            "`Too many open files`.",
            "Close the files and readers that the dataset opens, or raise `ulimit -n`. "
            "steadyloader's batches, unlike torch's, need no descriptor each.",
            "The `file_system` sharing strategy trades it for leaked shared memory.",
        ),
        Cause(
            "host-oom",
            "The machine or its cgroup ran out of memory (RAM, not GPU memory).",
            "The kernel's count of out-of-memory kills rose, or an allocation failed.",
            "Use fewer workers, smaller batches or a lower prefetch_factor, or give the job more memory.",
            "GPU settings do not affect it.",
        ),
        Cause(
            "memory-growth",
            "Memory keeps rising toward the limit.",
            "The private memory of the workers or of the trainer grows steadily.",
            "Put large lists in a `steadyloader.PackedList`; look for a cache or a leak in the dataset; "
            "detach tensors that the training loop keeps.",
            "Swap only delays the end, and `empty_cache()` frees GPU memory, not this.",
        ),
        Cause(
            "binary-mismatch",
            "A native library was built for another processor or against other libraries.",
            "An illegal instruction on every sample, in a clean interpreter too.",
            "Install a build of that library that suits this machine.",
            "Smaller batches change nothing.",
        ),
        Cause(
            "inherited-iterator",
            "A worker of torch's loader ran the clean-up of an iterator that it inherited.",
            "`can only test a child process`.",
            "Load through steadyloader, whose workers never finalise what they inherit.",
            "`persistent_workers=True` makes it rarer, not impossible.",
        ),
        Cause(
            "debugger-interference",
            "A debugger that attaches to workers breaks them.",
            "The debugger's frames are in the failing stack.",
            "Use num_workers=0 while debugging.",
        ),
        Cause(
            "external-signal",
            "Another process signalled the worker or the job.",
            "The signal did not come from the worker's own code, and the batch loads again.",
            "Nothing is wrong with the data. If it recurs, find who sends the signal: a scheduler, "
            "a watchdog or a person.",
            "`Terminated` and `Killed` do not always mean memory.",
        ),
        Cause(
            "rank-desync",
            "Ranks of a distributed job take different numbers of steps.",
            "One rank's epoch has ended, while another got more batches and then stalled or failed.",
            "Give every rank the same number of batches: cut each to the shortest, or repeat items. Or train "
            "inside DistributedDataParallel's join().",
            "`continue` on one rank causes it.",
        ),
        Cause(
            "collective-timeout",
            "This rank gave up waiting for another.",
            "NCCL's watchdog aborted it over a collective that had timed out, or gloo raised its timeout.",
            "Find the rank that did not reach the collective, in the output and the reports of every "
            "machine. It may be loading, saving or evaluating, have run out of batches, or never call that "
            "collective.",
            "NCCL did not crash, and a longer timeout only postpones the error if that rank is stuck.",
        ),
        Cause(
            "trainer-crash",
            "The training process itself crashed, outside the loader.",
            "The process that crashed is not a worker.",
            "Report it, with both stacks, to the library that crashed.",
            "Loader settings do not affect it.",
        ),
        Cause(
            "loader-lifecycle-bug",
            "An old torch's loader fails while it starts or stops.",
            "An error in torch's pin-memory thread, or a hang in its shutdown.",
            "Upgrade torch.",
            "The pin-memory thread's exit is a symptom, not the cause.",
        ),
        Cause(
            "duplicate-rng",
            "Every worker draws the same random numbers from a generator that the dataset owns.",
            "That generator starts in the same state in several workers, and is used.",
            "Seed it in worker_init_fn from torch.utils.data.get_worker_info().seed.",
            "Seeding the global generators does not reach it.",
        ),
        Cause(
            "unsharded-stream",
            "Every worker of an IterableDataset yields the same items, so an epoch has each several times.",
            "The workers' first batches have the same fingerprints.",
            "In __iter__, yield only this worker's share, by torch.utils.data.get_worker_info().",
            "Shuffling hides the repeats, and does not remove them.",
        ),
        Cause(
            "stale-dataset",
            "The trainer has changed the dataset, and persistent workers go on with their old copies.",
            "An attribute that loading reads is not what it was when the workers started.",
            "Pass persistent_workers=False. Or keep the value in shared memory, such as a "
            "multiprocessing.Value or a tensor after share_memory_(), and change it in place.",
            "Calling `set_epoch` earlier does not help: the workers never see the trainer's copy again.",
        ),
        Cause(
            "slow-sample",
            "A worker is taking very long, but is not provably stuck.",
            "No progress, and no deadlock.",
            "See where it waits. To treat this as a bad sample, set --sample-timeout, or sample_timeout.",
        ),
        Cause(
            "stream-diverged",
            "After a worker of an IterableDataset died, its replacement did not get the same batches.",
            "The fingerprints of the batches that it made again differ from those that were delivered.",
            "Use --stream-standby, or --on-stream-loss continue. Or make the stream repeatable: seed it "
            "from get_worker_info().seed, and keep clocks, process ids and queues out of it.",
        ),
        Cause(
            "fork-error",
            "Loading raises an exception only in a forked worker.",
            "It raises in a new fork, and gives the same data as ever in a clean interpreter or the trainer.",
            "Create the client or reader on first use in the worker, not in __init__.",
            "The sample and its path are innocent, so skipping it only loses data.",
        ),
        Cause(
            "clean-start-differs",
            "A clean interpreter may load something other than a fork does.",
            "A library raises there in which the trainer has other settings, or the dataset catches a "
            "library's error in its first batch.",
            "The script has probably registered or set something in a library, such as a Pillow plugin, "
            "which a clean interpreter lacks. Do that in worker_init_fn too, or go without clean_start.",
            "No error is no comfort: a dataset that catches errors gives its fallback value.",
        ),
        Cause(
            "storage-outage",
            "The storage or the network is down, so no sample is to blame.",
            "Samples that loaded before have stopped loading, with storage errors.",
            "Check the mount or the server. To wait longer, raise --max-recovery-time, or max_recovery_time.",
            "Skipping samples during an outage loses good data.",
        ),
        Cause(
            "empty-dataset",
            "The dataset has no samples.",
            "A sampler refuses a length of 0.",
            "Print len(dataset), and check the path, the pattern and the filter that build its list.",
            "`shuffle=False` hides the error, and the epoch then has no batches.",
        ),
        Cause(
            "daemon-parent",
            "The loader runs in a daemonic process, which may not start workers.",
            "`daemonic processes are not allowed to have children`.",
            "Start the training process with daemon=False, or from concurrent.futures.ProcessPoolExecutor "
            "instead of multiprocessing.Pool. Or use num_workers=0 in it.",
            "The dataset has nothing to do with it.",
        ),
        Cause(
            "tmpdir-unusable",
            "torch's workers cannot use the temporary folder: its path is too long, or it is on NFS.",
            "`AF_UNIX path too long`, or a busy `.nfs` file under `pymp-`.",
            "Set TMPDIR to a short path on a local disk, such as /tmp.",
            "A longer `timeout` does not help: the batch was never sent.",
        ),
        Cause(
            "resume-differs",
            "A loader that was given a saved state cannot give the uninterrupted run's batches.",
            "The state is another rank's or worker count's, or its last batch does not come out again.",
            "Resume with the same settings and each rank's own state, and put what the dataset or the "
            "sampler keeps for itself in its state_dict().",
        ),
        Cause(
            "autoscale-differs",
            "Under autoscale, a batch depends on more than its seed, so runs cannot be repeated exactly.",
            "Another worker made the same batch with the same seed, and got something else.",
            "Keep counters, buffers, clocks, the worker's id and unseeded generators out of the samples, or "
            "do without autoscale. If runs need not be repeatable, nothing is wrong.",
        ),
        Cause(
            "state-lost",
            "A map-style worker was lost, and a new one cannot be shown to load the right records.",
            "Loading moves a counter or a cursor, takes records from something shared, or gives samples in "
            "which no label, name or id is the same as before.",
            "Make each sample depend only on its index and on random generators, or return its label or name "
            "with it. --on-state-loss continue goes on all the same.",
            "The incident's `caused_by` says why the worker was lost. Mend that too.",
        ),
        Cause(
            "step-failed",
            "The job failed on a batch, after other steps had passed. The data may be innocent.",
            "It ended with an error in the middle of an epoch, outside the loader.",
            "Run the `replay` command: it makes the last batches again, and lists unusual samples.",
            "The last batch need not be the guilty one: frameworks read ahead, and a GPU reports late.",
        ),
        Cause(
            "repeated-order",
            "A shuffling sampler gives the same order in every epoch.",
            "A training loader begins another epoch, and its `DistributedSampler` is still at epoch 0.",
            "Call sampler.set_epoch(epoch) before each epoch. For one fixed order, pass shuffle=False.",
            "Seeding the global generators does not reach this sampler.",
        ),
        Cause(
            "loading-changes-dataset",
            "Loading a sample changes the dataset, so that the same index then gives other data.",
            "In a scan, one index with one seed gives other data each time, and an attribute has changed.",
            "Work on a copy: `x = x / 255` in place of `x /= 255`, or `.clone()` or `.copy()` first.",
            "Workers hide it only in part: each changes its own copy.",
        ),
        Cause(
            "empty-share",
            "A worker of a stream has no items, as when there are fewer shards than workers.",
            "It gives no item in a scan, or computes without giving one, or its library has too few shards.",
            "Use no more workers, over all ranks, than there are shards, or split the data into more shards.",
            "More workers do not make it faster: one shard is read by one worker.",
        ),
        Cause(
            "transient",
            "A failure that did not come back.",
            "The same work succeeded when it was tried again.",
            "Nothing, if it is rare. If it is frequent, suspect a race, the storage or the hardware.",
        ),
        Cause(
            "unknown",
            "The evidence does not settle the cause.",
            "No experiment reproduced it in one place.",
            "Run once with num_workers=0 under a debugger, and once with --clean-start: "
            "which of them fails tells the code from the fork.",
        ),
    )
}

_FIXES_WITHOUT_LINUX = {
    "slow-sample": "To see where it waits, and to treat it as a bad sample, set --sample-timeout, or "
    "sample_timeout.",
    "shm-exhausted": "Use fewer workers, smaller batches or a lower prefetch_factor.",
    "ipc-files-removed": "Find what deletes the files of torch's shared memory.",
    "stream-diverged": "Use --on-stream-loss continue. Or make the stream repeatable: seed it from "
    "get_worker_info().seed, and keep clocks, process ids and queues out of it.",
    "unknown": "Run once with num_workers=0 under a debugger.",
}
_FIXES_ON_WINDOWS = _FIXES_WITHOUT_LINUX | {
    "fd-exhausted": "Close the files and readers that the dataset opens.",
    "host-oom": "Use fewer workers, smaller batches or a lower prefetch_factor, or enlarge the paging file.",
}


def fix_for(cause: str, is_windows: bool = False) -> str:
    """Return what mends a cause on this system, or on Windows for a log that comes from there."""
    if is_windows or IS_WINDOWS:
        return _FIXES_ON_WINDOWS.get(cause, CAUSES[cause].fix)
    return CAUSES[cause].fix if IS_LINUX else _FIXES_WITHOUT_LINUX.get(cause, CAUSES[cause].fix)
