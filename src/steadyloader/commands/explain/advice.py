"""Advice for logs that say more than their cause's entry in the catalogue does."""

from __future__ import annotations

from typing import NamedTuple

from .next_steps import Step


class Advice(NamedTuple):
    """What replaces the catalogue's words for one finding. An empty field replaces nothing."""

    fix: str
    summary: str = ""
    step: Step | None = None


_WITHOUT_WORKERS = Step("python train.py", "with num_workers=0, prints the dataset's own traceback")
_AGAIN = Step("python train.py", "gets past this line once it is mended")

PAST_THE_END = Advice(
    "Check that `__len__` does not exceed the data, as when it counts another list or rows that were "
    "filtered out. If the index is not the sample's own, repair the sample or the line that assumes its size."
)
MISSING_ROW = Advice(
    "If the key is the sample's index in a DataFrame, use `.iloc[index]`, or `reset_index(drop=True)` after "
    "splitting or filtering. Check too that `__len__` does not exceed the data."
)
NOTHING_READ = Advice(
    "Print the path at the line shown: cv2.imread gives None, not an error, for a missing or damaged file."
)
WRONG_TYPE = Advice("Check the order of the transforms, and the type that each takes: PIL, array or tensor.")
UNCOLLATABLE = Advice(
    "Return tensors, arrays, numbers or strings from the dataset (add ToTensor for images), or pass a "
    "collate_fn that takes the type named. If it is NoneType, find the samples that lack a value."
)
HIDDEN_ERROR = Advice(
    "Run with num_workers=0, or through steadyloader, to see the real error. A newer torch shows it too.",
    "A worker raised an exception, and torch could not rebuild it in the trainer.",
    _WITHOUT_WORKERS,
)
NO_COLUMNS = Advice(
    "If transformers' Trainer is used, it has probably dropped every column that the model's forward() does "
    "not name. Tokenise the dataset first, or set remove_unused_columns=False."
)
ALL_FILTERED = Advice(
    "Check the annotation file's path, and that the class names in the config match those in it: "
    "OpenMMLab's datasets drop every image that has no known class."
)
OFF_THE_CPU = Advice(
    "Keep the dataset and the collate function on the CPU, and move batches in the training loop.",
    "A tensor on a device such as MPS cannot be passed to or from a worker.",
)
MISSING_LIBRARY = Advice(
    "Install the library that the error names, in the version that it names, or put its folder on the "
    "linker's path. torchcodec needs FFmpeg's libraries, and a release of its own that matches torch's.",
    "A native library that the dataset needs cannot be loaded.",
    _AGAIN,
)
WEIGHTS_ONLY = Advice(
    "If you trust these files, pass weights_only=False to the dataset's torch.load, or allow the class that "
    "the error names with torch.serialization.add_safe_globals.",
    "Since torch 2.6, torch.load refuses by default a file that holds objects of other classes.",
    _AGAIN,
)
NESTED_PROCESSES = Advice(
    "Use threads or a plain loop inside the dataset (for example n_jobs=1), or set num_workers=0.",
    "The dataset starts processes of its own, which a worker may not do.",
)
MAPPINGS = Advice(
    "Do not keep tensors that come from workers: `.clone()` those that you store, and send fewer, larger "
    "ones. Or raise the limit, with `sysctl -w vm.max_map_count=1048576`.",
    "A process keeps so many tensors from workers that it has run out of memory mappings.",
    Step("sysctl vm.max_map_count", "compare it with the number of lines in the trainer's maps file"),
)
HUGE_DATASET = Advice(
    "Keep paths in the dataset, not the data, and open or map the files on first use in the worker.",
    "The dataset is too large to be sent to a worker that is not forked.",
)
THREAD_LIMIT = Advice(
    "Use fewer workers, set OMP_NUM_THREADS=1, or raise `ulimit -u` or the container's limit on pids.",
    "No more processes or threads could be started.",
    Step("ulimit -u; ps -eL | wc -l", "shows the limit, and how many threads there are"),
)
BAD_ARGUMENTS = Advice(
    "Change the argument that the message names. With num_workers=0, leave out prefetch_factor, "
    "persistent_workers and multiprocessing_context; with a sampler or a stream, leave out shuffle.",
    "DataLoader refused its arguments.",
    _AGAIN,
)
GENERATOR_DEVICE = Advice(
    "Do not make the GPU torch's default device or tensor type; move batches in the training loop. "
    "Or pass generator=torch.Generator(device='cuda').",
    "The sampler's random generator is not on torch's default device.",
    _AGAIN,
)
NOT_AN_ITERATOR = Advice(
    "Loop over the loader, or take one batch with next(iter(loader)). For one sample, use loader.dataset[i].",
    "The loader or its iterator was used in a way that it does not offer.",
    _AGAIN,
)
NO_LENGTH = Advice(
    "Give the dataset a `__len__`, or derive it from IterableDataset and do not ask for the loader's length.",
    "The loader needs the dataset's length, and it has none.",
    _AGAIN,
)
EXHAUSTED = Advice(
    "Loop with `for`, or catch StopIteration and call iter(loader) again.",
    "next() was called on a loader that had no batches left.",
    _AGAIN,
)
OVERLAPPING = Advice(
    "Call `.contiguous()` or `.clone()` on tensors made by expand(), in the dataset or the collate function.",
    "A batch holds an expanded tensor, which cannot be pinned.",
    _AGAIN,
)
PINNING = Advice(
    "Try pin_memory=False. For a CUDA error, see whether the GPU is full, and run with "
    "CUDA_LAUNCH_BLOCKING=1: an earlier error in the model can surface here."
)
IN_THE_TRAINER = Advice("Mend what the error names. No sample is being loaded at this stage.")
