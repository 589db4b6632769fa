"""Every raw call into Linux's C library, and the handling of raw memory, which works on any system."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
from typing import Any

from . import file_size, standard_streams
from .platforms import IS_LINUX

if IS_LINUX:
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    _libc.mremap.restype = ctypes.c_void_p
    _libc.mremap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]

    _mmap_holding_gil = ctypes.PyDLL(None, use_errno=True).mmap
    _mmap_holding_gil.restype, _mmap_holding_gil.argtypes = _libc.mmap.restype, _libc.mmap.argtypes

    waitpid = _libc.waitpid
    """The C library's `waitpid`. Unlike Python's, it raises nothing if another has reaped the process."""

MEMORY_FILE_NAME = "steadyloader"
"""The name of each of our memory files begins with this."""

_READ_WRITE = 3  # PROT_READ | PROT_WRITE
_MAP_FIXED = 0x10
_MADV_POPULATE_WRITE = 23
_MREMAP_TO_FIXED = 3  # MREMAP_MAYMOVE | MREMAP_FIXED
_MFD_CLOEXEC = 1
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}
_SYS_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250}
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_SA_SIGINFO = 4
_SA_ONSTACK = 0x08000000
_SA_RESTART = 0x10000000
_SS_DISABLE = 2
_RTLD_DI_TLS_MODID, _RTLD_DI_TLS_DATA = 9, 10
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
_POOL_VARIABLES = ("blas_server_avail", "blas_num_threads")
_PYBUF_READ = 0x100
_memoryview_from_memory = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
)(("PyMemoryView_FromMemory", ctypes.pythonapi))

copy_memory = ctypes.memmove
fill_memory = ctypes.memset
ForeignFunction: Any = vars(ctypes)["_CFuncPtr"]


def _last_error() -> OSError:
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number))


def is_ours(library: Any) -> bool:
    return library is _libc


def foreign_function_types() -> set[Any]:
    """Return the types of the C functions that ctypes can call, but for ours and those that only use memory.

    Each loaded library has one, and so has each prototype.
    """
    of_ctypes = copy_memory, fill_memory, vars(ctypes)["_cast"], vars(ctypes)["_string_at"]
    ours = _libc.mmap, _mmap_holding_gil, _memoryview_from_memory
    return set(ForeignFunction.__subclasses__()) - set(map(type, (*of_ctypes, *ours)))


def memory_file(size: int, name: str = MEMORY_FILE_NAME) -> int:
    """Return a descriptor of anonymous shared memory. /dev/shm does not limit it, though `ulimit -f` does."""
    file_size.check(size)
    # Pythons built against an old glibc (conda's) have no os.memfd_create.
    with standard_streams.reserved:
        if hasattr(_libc, "memfd_create"):
            fd = int(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))
        else:
            fd = _libc.syscall(_SYS_MEMFD_CREATE[os.uname().machine], name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise _last_error()
    try:
        os.ftruncate(fd, size)
    except OSError:
        os.close(fd)
        raise
    return fd


def map_shared(fd: int, size: int, populate: bool = True) -> mmap.mmap:
    """Map a file without keeping a descriptor, as `mmap.mmap(fd, ...)` would.

    The file is laid over an anonymous mapping, whose object unmaps it when the last reference goes.
    """
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    map_over(address_of(mapping), size, fd, populate)
    return mapping


def map_over(address: int, size: int, fd: int, populate: bool = True, offset: int = 0) -> None:
    """Put a shared mapping of the file in place of what is at that address."""
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE * populate | _MAP_FIXED
    if _libc.mmap(address, size, _READ_WRITE, flags, fd, offset) != address:
        raise _last_error()


def populate_for_writing(mapping: mmap.mmap) -> None:
    """Get a new mapping's pages in one call, if the kernel can (Linux 5.14). Otherwise each write does it.

    MAP_POPULATE is slower for a new file, since it looks for each page's neighbours too.
    """
    with contextlib.suppress(OSError):
        mapping.madvise(_MADV_POPULATE_WRITE)


def drop_pages(address: int, size: int) -> None:
    """Take a file's pages out of the page table. They come back on use, but without any private edit."""
    if _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_DONTNEED):
        raise _last_error()


def address_of_symbol(library_path: str, spellings: list[str]) -> int:
    """Find a function in a library or in those that it links. Raises unless just one spelling is there."""
    library = ctypes.CDLL(library_path)
    (symbol,) = (symbol for symbol in spellings if hasattr(library, symbol))
    return ctypes.addressof(ctypes.c_char.in_dll(library, symbol))


def set_page_apart(address: int) -> int:
    """Make a page a mapping of its own, which a fault nearby does not bring in, and return its start."""
    start = address - address % mmap.PAGESIZE
    if _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(mmap.PAGESIZE), mmap.MADV_RANDOM):
        raise _last_error()
    return start


def map_zeros_over(address: int, size: int) -> None:
    """Put private memory in place of what is at that address."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    if _libc.mmap(address, size, _READ_WRITE, flags, -1, 0) != address:
        raise _last_error()


def move_to_file(address: int, size: int, fd: int) -> None:
    """Swap a mapping for a shared copy at the same address, holding the GIL so that no write starts."""
    with map_shared(fd, size) as copy:
        copy[:] = view_memory(address, size)
        if _mmap_holding_gil(address, size, _READ_WRITE, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) != address:
            raise _last_error()


def address_of(buffer: mmap.mmap | bytearray | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def exporter_type(size: int) -> Any:
    """Return a type whose `from_buffer(mapping)` stays alive for as long as any view made from it.

    A memoryview does not: a view of a memoryview refers to the mapping beneath it.
    """
    return ctypes.c_char * size


def view_memory(address: int, size: int) -> memoryview:
    """Return a read-only view of some memory, which is valid only while the memory's owner lives."""
    view: memoryview = _memoryview_from_memory(address, size, _PYBUF_READ) if size else memoryview(b"")
    return view


def make_immortal(value: object) -> None:
    """Keep an object alive for good, so that not even the interpreter's own shutdown will finalise it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def keep_freed_memory() -> None:
    """Let malloc reuse image-sized blocks instead of asking the kernel for fresh pages each time."""
    tuned = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")
    if hasattr(_libc, "mallopt") and not any(name in os.environ for name in tuned):
        _libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)


class _SignalAction(ctypes.Structure):
    """C's `struct sigaction`, as glibc and musl lay it out on every processor but MIPS and s390."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_ulong * (128 // ctypes.sizeof(ctypes.c_ulong))),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class _SignalStack(ctypes.Structure):
    """C's `stack_t`."""

    _fields_ = (("base", ctypes.c_void_p), ("flags", ctypes.c_int), ("size", ctypes.c_size_t))


def pause_on(number: int, also_blocked: int, until: int | None = None) -> None:
    """Make this signal stop the thread that gets it, with its stack intact, until it handles `until`."""
    action = _SignalAction(ctypes.cast(_libc.pause, ctypes.c_void_p), flags=_SA_ONSTACK | _SA_SIGINFO)
    _libc.sigfillset(ctypes.byref(action.mask))  # or any handled signal would end the pause
    ctypes.c_uint64.from_buffer(action.mask).value |= also_blocked
    if until:
        _libc.sigdelset(ctypes.byref(action.mask), until)
    _libc.sigaction(number, ctypes.byref(action), None)


def do_nothing_on(number: int) -> None:
    """Give this signal a handler that has no effect. Unlike an ignored signal, it then ends a pause."""
    restore_action(number, _SignalAction(ctypes.cast(_libc.getpid, ctypes.c_void_p), flags=_SA_RESTART))


def signal_thread(pid: int, thread_id: int, number: int) -> None:
    """Send a signal to one thread of another process. It does nothing on a processor that is not known."""
    if call := _SYS_TGKILL.get(os.uname().machine):
        _libc.syscall(call, pid, thread_id, number)


def action_on(number: int) -> Any:
    """Return a signal's present action, with its `handler`'s address and all that `restore_action` needs."""
    action = _SignalAction()
    _libc.sigaction(number, None, ctypes.byref(action))
    return action


def restore_action(number: int, action: Any) -> None:
    _libc.sigaction(number, ctypes.byref(action), None)


def default_on(number: int) -> None:
    """Give a signal its default action. Unlike `signal.signal`, this works from any thread."""
    restore_action(number, _SignalAction())


def save_signal_details(number: int) -> None:
    """Have the kernel put the fault address and the sender on the stack of the present handler."""
    action = action_on(number)
    action.flags |= _SA_SIGINFO
    restore_action(number, action)


def use_signal_stack(stack: mmap.mmap | None) -> None:
    """Set where this thread's handlers run, so that they can when its own stack has overflowed."""
    setting = _SignalStack(address_of(stack), 0, len(stack)) if stack else _SignalStack(None, _SS_DISABLE, 0)
    _libc.sigaltstack(ctypes.byref(setting), None)


def allow_reading_by(pid: int) -> None:
    """Let that process's descendants (py-spy) read this one's memory, where Yama would forbid it."""
    _libc.prctl(_PR_SET_PTRACER, *(ctypes.c_ulong(value) for value in (pid, 0, 0, 0)))


def demangle(symbol: str) -> str:
    if not symbol.startswith("_Z"):
        return symbol
    try:
        function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except (OSError, AttributeError):
        return symbol
    function.restype = ctypes.c_void_p
    address = function(symbol.encode(), None, None, ctypes.byref(ctypes.c_int()))
    if not address:
        return symbol
    try:
        return ctypes.string_at(address).decode(errors="replace")
    finally:
        _libc.free(ctypes.c_void_p(address))


def make_private(address: int, size: int) -> None:
    """Swap a shared mapping for a private copy at the same address."""
    copy = _libc.mmap(None, size, _READ_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if copy == ctypes.c_void_p(-1).value:
        raise _last_error()
    copy_memory(copy, address, size)
    if _libc.mremap(copy, size, size, _MREMAP_TO_FIXED, ctypes.c_void_p(address)) != address:
        raise _last_error()


def replace_by_copy(address: int, size: int) -> None:
    """Make private the whole pages that hold those bytes."""
    start = address - address % mmap.PAGESIZE
    make_private(start, address + size - start)


def release_freed_memory() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


@functools.cache
def _dynamic_linker() -> ctypes.CDLL:
    """Return the library that has `dladdr` and its kin. Before glibc 2.34 that was not the C library."""
    return _libc if hasattr(_libc, "dladdr") else ctypes.CDLL("libdl.so.2")


def library_at(address: int) -> int | None:
    """Return where the library that holds this address begins, or None if none holds it."""
    info = (ctypes.c_void_p * 4)()
    return info[1] if _dynamic_linker().dladdr(ctypes.c_void_p(address), info) else None


def _library_of(function: Any) -> int:
    return library_at(ctypes.cast(function, ctypes.c_void_p).value or 0) or 0


def is_the_interpreters(address: int) -> bool:
    return library_at(address) == _library_of(ctypes.pythonapi.Py_GetVersion)


class GnuOpenMp:
    """One loaded copy. Raises OSError or AttributeError if its thread-local storage cannot be found."""

    def __init__(self, library: str) -> None:
        self._runtime = ctypes.CDLL(library, os.RTLD_NOLOAD)
        self.base = _library_of(self._runtime.GOMP_parallel_start)
        self.storage_size = 0
        self._module = self._ask(_RTLD_DI_TLS_MODID)
        self._allocate = _libc["__tls_get_addr"]

    def _ask(self, request: int) -> int:
        answer = ctypes.c_size_t()
        _dynamic_linker().dlinfo(ctypes.c_void_p(self._runtime._handle), request, ctypes.byref(answer))
        if not answer.value:
            raise OSError("it has no thread-local storage")
        return answer.value

    @staticmethod
    def read(address: int, size: int) -> bytes:
        return ctypes.string_at(address, size)

    def forget_pool(self) -> None:
        """Make a fork forget the pool.

        The next parallel region starts new threads, as many as it would have had.
        """
        threads = self._runtime.omp_get_max_threads()
        self._allocate((ctypes.c_ulong * 2)(self._module, 0))  # until then, dlinfo may not know of it
        fill_memory(self._ask(_RTLD_DI_TLS_DATA), 0, self.storage_size)
        self._runtime.omp_set_num_threads(threads)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent exits."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, *(ctypes.c_ulong(value) for value in (1, 0, 0, 0)))


class OpenBlas:
    """One loaded copy. Each build decorates the names of its functions differently."""

    def __init__(self, library: str) -> None:
        self._blas = ctypes.CDLL(library, os.RTLD_NOLOAD)
        names = (f"{start}openblas_%s{end}" for start in ("", "scipy_") for end in ("", "64_", "_64"))
        self._name = next((name for name in names if hasattr(self._blas, name % "set_num_threads")), None)

    @property
    def threads(self) -> int:
        """How many threads it uses; 0 for a build whose names are not known."""
        return int(self._blas[self._name % "get_num_threads"]()) if self._name else 0

    @property
    def base(self) -> int:
        return _library_of(self._blas[str(self._name) % "get_num_threads"])

    @property
    def pool_size(self) -> int | None:
        """How many threads its pool has, without the caller; None for a build that does not tell."""
        try:
            is_up, size = (ctypes.c_int.in_dll(self._blas, name) for name in _POOL_VARIABLES)
        except ValueError:
            return None
        return size.value - 1 if is_up.value else 0

    @property
    def version(self) -> str:
        describe = self._blas[str(self._name) % "get_config"]
        describe.restype = ctypes.c_char_p
        return str(describe().decode().split()[1])

    def start_pool(self, count: int) -> None:
        """Set the number of threads by the library's own setter.

        That also restarts a pool that a fork has stopped.
        """
        self._blas[str(self._name) % "set_num_threads"](count)

    def use_threads(self, count: int) -> None:
        """Set the number of threads, which must not exceed what it was.

        A stopped pool stays so, if the build allows.
        """
        with contextlib.suppress(ValueError):  # not every build exports the variable
            ctypes.c_int.in_dll(self._blas, "blas_cpu_number").value = count
        if self.threads != count:
            self.start_pool(count)


def thread_state(thread_id: int) -> str:
    """Return the kernel's letter for a thread of this process, without letting go of the interpreter lock."""
    holding = ctypes.PyDLL(None)
    fd, text = (
        holding.open(b"/proc/self/task/%d/stat" % thread_id, os.O_RDONLY),
        ctypes.create_string_buffer(128),
    )
    if fd >= 0:
        holding.read(fd, text, ctypes.c_size_t(127))
        holding.close(fd)
    return text.value.rpartition(b") ")[2][:1].decode()
