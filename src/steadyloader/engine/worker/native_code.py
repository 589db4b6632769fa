"""In a worker: tell whether it has run native code that could open a file without Python's knowledge.

A process has a page of a library in its page table only once it has used that page, or one near it.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable
from typing import Any

from ... import torch_private
from ...system import libc, memory, proc, references

_KNOWN = re.compile(
    r"""
      /lib-dynload/ | /python[\d.]*t?$
    | -packages/(numpy|pandas|PIL|torch|nvidia|xxhash)/
    | /(ld-|libpython|libtorch[._]|libc10|libmkl|lib\w*openblas)[^/]*$
    | /lib(
        c|m|dl|rt|pthread|stdc\+\+|gcc_s|ffi|crypto|g?omp|iomp5|jemalloc|tcmalloc\w*|c?blas|shm
        |z|bz2|lzma|zstd|deflate|jpeg|png16|tiff|webp\w*|sharpyuv|avif|openjp2
      )[-.][^/]*$
    """,
    re.VERBOSE,
)
"""The code of Python, torch, numpy, pandas and Pillow, and what it calls. Its ways to a file are watched."""


class UnknownCode:
    """The code of every other library, torch's for opening a file, and all that is called through ctypes."""

    def __init__(self, before_a_foreign_call: Callable[[], None]) -> None:
        def call(function: Any, *arguments: Any, **keywords: Any) -> Any:
            before_a_foreign_call()
            return libc.ForeignFunction.__call__(function, *arguments, **keywords)

        self._file_openers = [
            libc.set_page_apart(libc.address_of_symbol(torch_private.extension_path(), spellings))
            for spellings in torch_private.FILE_OPENERS
        ]
        self._function_types = libc.foreign_function_types()
        for function_type in self._function_types:
            function_type.__call__ = call
        namespace = references.namespace_of(libc.ForeignFunction)
        self._hears_every_call = references.are_held_only_by([namespace], [namespace["__call__"]])
        self._find()
        for mapping in self._mappings:  # forget what has run so far, such as handlers of the fork
            if not memory.has_edited(os.getpid(), mapping):
                with contextlib.suppress(OSError):  # its pages are locked, and count as run
                    libc.drop_pages(mapping.start, mapping.end - mapping.start)

    def _find(self) -> None:
        self._size_of_all_code = proc.own_status("VmLib")
        code = proc.executable_mappings(os.getpid())
        self._mappings = [each for each in code if each.inode and not _KNOWN.search(each.path)]
        for page in self._file_openers:
            self._mappings += [each for each in code if each.start <= page < each.end]

    def has_run(self) -> bool:
        if not (self._hears_every_call and libc.foreign_function_types() <= self._function_types):
            return True
        if proc.own_status("VmLib") != self._size_of_all_code:
            self._find()
        return memory.has_touched(os.getpid(), self._mappings)
