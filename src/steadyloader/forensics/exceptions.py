"""What an exception says about its cause."""

from __future__ import annotations

import errno
import itertools
import pickle
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

from ..report.redaction import redact_text
from ..system.platforms import IS_LINUX, machine_memory
from . import opened_files, recursion, variables
from .evidence import Caught, Frame, Variable, bounded
from .frame_locals import locals_of
from .stacks import PACKAGE

if IS_LINUX:
    import resource

_STORAGE_ERRNOS = {
    errno.EIO,
    errno.ESTALE,
    errno.ETIMEDOUT,
    errno.ENOTCONN,
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
}
_BUSY_SERVER = {408, 429, 500, 502, 503, 504}
_HTTP_ERRORS = {"HTTPError", "HTTPStatusError", "ClientError"}
_OUTAGE = "_steadyloader_outage"
_MACHINE_ERRNOS = {
    errno.ENOMEM: "host-oom",
    errno.EMFILE: "fd-exhausted",
    errno.ENFILE: "fd-exhausted",
    errno.ENOSPC: "unknown",
    errno.EDQUOT: "unknown",
}
_MACHINE_MESSAGES = {
    "DefaultCPUAllocator: ": "host-oom",
    "Too many open files": "fd-exhausted",
    "error code: <1455>": "host-oom",  # torch's words for Windows's ERROR_COMMITMENT_LIMIT
    "[WinError 1455]": "host-oom",
    "re-initialize CUDA in forked subprocess": "cuda-in-worker",
    "CUDA error: initialization error": "cuda-in-worker",
    "file </torch_": "shm-exhausted",
    "unable to allocate shared memory": "shm-exhausted",
}


_outer = threading.local()


def ignore_current_exception() -> None:
    """Leave the exception that is being handled out of this thread's later chains.

    Loading may run inside the trainer's own `except` block, whose error then ends every chain.
    """
    _outer.id = id(sys.exc_info()[1])


def chain(error: BaseException) -> Iterator[BaseException]:
    """Yield the exception, and then each one that led to it."""
    yield error
    seen = {id(error), getattr(_outer, "id", None)}
    link = error.__cause__ or error.__context__
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or link.__context__


def is_storage_trouble(error: BaseException) -> bool:
    """Whether waiting and trying again might help."""
    return any(_is_storage_error(link) for link in itertools.islice(chain(error), 5))


def _is_storage_error(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno in _STORAGE_ERRNOS:
        return True
    # Network clients have their own classes, by much the same names. TimeoutExpired is subprocess's.
    names = {kind.__name__ for kind in type(error).__mro__} - {"TimeoutExpired"}
    if any("Timeout" in name or name.endswith(("ConnectionError", "IncompleteRead")) for name in names):
        return True
    return bool(names & _HTTP_ERRORS) and _http_status(error) in _BUSY_SERVER


def _http_status(error: BaseException) -> int | None:
    response = vars(error).get("response")
    if type(response) is dict:  # botocore's
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = (
            vars(error).get("code") or vars(error).get("status") or getattr(response, "status_code", None)
        )
    return status if isinstance(status, int) else None


def blame_an_outage(error: BaseException) -> None:
    vars(error)[_OUTAGE] = True


def cause_other_than_sample(error: BaseException) -> str | None:
    if _OUTAGE in vars(error):
        return "storage-outage"
    if _endless_retry(error)[0]:
        return "retry-recursion"
    for link in itertools.islice(chain(error), 5):
        if _asks_for_more_than_exists(link):
            return None
        if isinstance(link, MemoryError):
            return "host-oom"
        if isinstance(link, OSError) and link.errno in _MACHINE_ERRNOS:
            return _MACHINE_ERRNOS[link.errno]
        message = message_of(link)
        for text, cause in _MACHINE_MESSAGES.items():
            if text in message:
                return cause
    return None


def _asks_for_more_than_exists(error: BaseException) -> bool:
    """Say whether the error is a request for more memory than the machine has, as a damaged header makes.

    No machine of this size could load that sample.
    """
    size = getattr(error, "_total_size", 0) if isinstance(error, MemoryError) else 0  # numpy's
    if match := re.search(r"DefaultCPUAllocator: .* allocate (\d+) bytes", message_of(error)):
        size = int(match[1])
    return bool(size and size > machine_memory())


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<the exception's __str__ failed>"


def capture(error: BaseException) -> Caught:
    start = _past_own_frames(error.__traceback__)
    frames = _frames(start)
    stack = bounded([frame for frame, _ in frames])
    live = dict(reversed(frames))
    looks_on_disk = not is_storage_trouble(error)  # storage that is in trouble may not answer
    shown = {
        position: _variables_of(live[stack[position]], looks_on_disk)
        for position in variables.frames_to_show(stack)
    }
    involved = [
        frame for link in itertools.islice(chain(error), 5) for _, frame in _frames(link.__traceback__)[:60]
    ]
    secrets = {secret for frame in involved for secret in variables.secrets_in(locals_of(frame))}
    facts: dict[str, Any] = {"python_stack": variables.as_evidence(stack, shown, secrets)}
    in_hand = [name for _, frame in frames[:20] for name in variables.files_in(locals_of(frame))]
    if files := in_hand or opened_files.latest():
        facts["open_files"] = [redact_text(name, secrets) for name in dict.fromkeys(files)][:10]
    if item := variables.stream_item_in((locals_of(frame) for _, frame in frames[:60]), secrets):
        facts["item"] = item
    cycle, swallowed = _endless_retry(error)
    if cycle:  # its traceback would run to thousands of lines
        text = "".join(traceback.format_exception_only(type(error), error))
        if IS_LINUX:
            facts["peak_memory"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    else:
        text = "".join(traceback.format_exception(type(error), error, start or error.__traceback__))
    return Caught(
        type_name=type(error).__name__,
        message=redact_text(message_of(error), secrets),
        traceback=redact_text(text, secrets),
        stack=stack,
        pickled_type=_pickled_type(type(error)),
        is_ordinary=isinstance(error, Exception) and not isinstance(error, StopIteration),
        cause=cause_other_than_sample(error),
        facts=facts,
        cycle=cycle,
        swallowed=None if swallowed is None else capture(swallowed),
    )


def _endless_retry(error: BaseException) -> tuple[list[Frame], BaseException | None]:
    """Return the functions that repeat, and the first error that they swallowed if the chain still has it."""
    if not isinstance(error, RecursionError):
        return [], None
    stack = [frame for frame, _ in _frames(error.__traceback__)]
    cycle = recursion.repeating_functions(stack)
    swallowed = [link for link in chain(error) if not isinstance(link, RecursionError)]
    if not (recursion.dataset_calls_itself(stack) or len(swallowed) >= recursion.MIN_REPEATS):
        return [], None
    # The root of the chain may be a library's inner error; the dataset saw the one that wraps it.
    functions = {(frame.file, frame.function) for frame in cycle}
    caught_there = [
        e for e in swallowed if any((f.file, f.function) in functions for f, _ in _frames(e.__traceback__))
    ]
    return cycle, next(reversed(caught_there or swallowed), None)


def _frames(start: TracebackType | None) -> list[tuple[Frame, FrameType]]:
    """Return a traceback's frames, innermost first, without this package's own."""
    frames = [
        (Frame(f.f_code.co_filename, line or 0, f.f_code.co_name), f) for f, line in traceback.walk_tb(start)
    ]
    return [pair for pair in reversed(frames) if not pair[0].file.startswith(PACKAGE)]


def _variables_of(frame: FrameType, looks_on_disk: bool) -> dict[str, Variable]:
    if frame.f_code.co_name == "<module>":
        return {}
    return {name: variables.describe(value, looks_on_disk) for name, value in locals_of(frame).items()}


def _past_own_frames(entry: TracebackType | None) -> TracebackType | None:
    while entry and entry.tb_frame.f_code.co_filename.startswith(PACKAGE):
        entry = entry.tb_next
    return entry


def _pickled_type(kind: type[BaseException]) -> bytes:
    """Pickle an exception's class, or its nearest base that can be pickled.

    One that was defined inside a function cannot be.
    """
    for base in kind.__mro__:
        if issubclass(base, BaseException):
            try:
                return pickle.dumps(base)
            except Exception:
                continue
    raise AssertionError("BaseException pickles")
