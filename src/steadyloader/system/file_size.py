"""The limit that `ulimit -f` puts on the size of a file, which holds for memory files too.

The kernel answers an attempt to pass it with SIGXFSZ. Python ignores that signal, but a script may undo
that. So the limit is looked up beforehand, and each time, because a job may lower it.
"""

from __future__ import annotations

import errno
import os
import sys

from .platforms import IS_LINUX


def limit() -> int:
    """Return the most bytes that this process may give a file."""
    if not IS_LINUX:
        return sys.maxsize
    import resource

    soft, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return sys.maxsize if soft < 0 else soft


def check(size: int) -> None:
    """Raise the kernel's error for a file of this size, without its signal."""
    if size > limit():
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
