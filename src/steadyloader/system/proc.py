"""Another process as /proc shows it. Anything here may be denied, and then is None or empty."""

from __future__ import annotations

import bisect
import contextlib
import glob
import os
import re
import signal
from collections.abc import Sequence
from typing import NamedTuple

from .platforms import IS_LINUX

MACHINE = os.uname().machine if IS_LINUX else ""
_FUTEX = {"x86_64": 202, "aarch64": 98, "ppc64le": 221}.get(MACHINE)
_PAUSE = {"x86_64": 34, "aarch64": 73, "ppc64le": 29}.get(MACHINE)  # on Arm, an empty ppoll
_NOT_DATA = re.compile("/dev/(?!shm/)|/proc/|/sys/|/memfd:steadyloader")
_FUTEX_WAITS = (0, 9)  # FUTEX_WAIT, FUTEX_WAIT_BITSET
_FUTEX_PRIVATE = 128
_CLASSIC_SIGNALS = sum(1 << (n - 1) for n in range(1, 32) if n not in (9, 19, 23))
"""The mask of signals 1 to 31, but for SIGKILL, SIGSTOP and SIGURG.

The first two cannot be blocked, and the third may wake a parked thread.
"""
PARKING_MARK = 1 << 32
"""Signal 33, in a signal mask. A parked thread blocks it, and not signal 32.

The C library keeps both for itself, and lets no program block either. It blocks both, or only 32.
"""
_RESERVED_SIGNALS = 0b11 << 31


def read(path: str) -> str | None:
    if not IS_LINUX:  # where a /proc has other files
        return None
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return None


def fields(path: str) -> dict[str, str]:
    """Read a file of `name: value` or `name value` lines."""
    pairs = (line.split(None, 1) for line in (read(path) or "").splitlines())
    return {pair[0].rstrip(":"): pair[1] for pair in pairs if len(pair) == 2}


def status(pid: int) -> dict[str, str]:
    return fields("/proc/self/status" if pid == os.getpid() else f"/proc/{pid}/status")


def own_status(*names: str) -> list[str | None]:
    """Return these fields of this process's status.

    It makes few objects, since around a fork each page that is touched is copied.
    """
    text = read("/proc/self/status") or ""
    return [text.partition(f"\n{name}:")[2].partition("\n")[0].strip() or None for name in names]


def bytes_read(pid: int) -> int | None:
    count = fields(f"/proc/{pid}/io").get("rchar")
    return None if count is None else int(count)


def command_line(pid: int) -> str:
    return read(f"/proc/{pid}/cmdline") or ""


def environment(pid: int) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in (read(f"/proc/{pid}/environ") or "").split("\0"))
    return {name: value for name, _, value in pairs}


def descriptor_path(fd: int) -> str:
    """Return a path that opens the same file with a new offset, even after it was renamed or deleted."""
    return f"/proc/self/fd/{fd}"


def descriptor_info(fd: int) -> dict[str, str]:
    return fields(f"/proc/self/fdinfo/{fd}")


def holds_a_lock(fd: int) -> bool:
    return "lock" in descriptor_info(fd)


def locked_inodes() -> set[int] | None:
    """Return the inodes of the files on which any process holds a lock."""
    locks = read("/proc/locks")
    return None if locks is None else set(map(int, re.findall(r" \w+:\w+:(\d+) ", locks)))


def may_have_open(pid: int, fd: int, name: str) -> bool:
    """Whether that descriptor of that process is still this file, or the kernel will not tell."""
    try:
        return os.readlink(f"/proc/{pid}/fd/{fd}") == name
    except FileNotFoundError:
        return False
    except OSError:
        return is_alive(pid)


def count_descriptors() -> int:
    return len(os.listdir("/proc/self/fd"))


def memory_of(pid: int) -> contextlib.closing[Memory]:
    return contextlib.closing(Memory(f"/proc/{pid}/mem"))


def is_available() -> bool:
    """Whether /proc is there, knows this process by its own pid, and shows signal masks."""
    pid, mask = own_status("Pid", "SigBlk")
    return pid == str(os.getpid()) and mask is not None


class Thread(NamedTuple):
    """One thread of a process at one moment."""

    id: int
    state: str
    switches: tuple[str | None, str | None]
    blocks_all_signals: bool
    expects_signal: bool
    """Whether it handles SIGALRM, or SIGCHLD while it has children."""
    syscall: tuple[int, ...] | None
    """The system call's number, six arguments, stack pointer and program counter; () while running."""
    has_parking_mark: bool = False

    @property
    def is_parked(self) -> bool:
        if self.could_be_parked:
            return self.has_parking_mark
        if not (self.blocks_all_signals and self.syscall and self.syscall[0] == _PAUSE):
            return False
        return MACHINE != "aarch64" or not any(self.syscall[1:4])

    @property
    def could_be_parked(self) -> bool:
        """Whether its signal mask, which anyone may read, is that of a parked thread.

        This counts only when its system call cannot be seen or understood.
        """
        return (self.syscall is None or _PAUSE is None) and self.blocks_all_signals and self.state == "S"

    @property
    def futex(self) -> int | None:
        """The address of the lock that it waits on."""
        is_waiting = self.syscall and self.syscall[0] == _FUTEX and self.syscall[2] & 127 in _FUTEX_WAITS
        return self.syscall[1] if self.syscall and is_waiting else None

    @property
    def waits_for_a_thread(self) -> bool:
        """Whether it waits on a lock that only a thread of its own process could release."""
        return bool(self.futex and self.syscall and self.syscall[2] & _FUTEX_PRIVATE)

    @property
    def waits_for_ever(self) -> bool:
        """Whether it waits for another thread, with no timeout."""
        return bool(self.waits_for_a_thread and self.syscall and not self.syscall[4])


def threads(pid: int) -> list[Thread]:
    """Return a process's threads, the main thread first."""
    try:
        ids = sorted(map(int, os.listdir(f"/proc/{pid}/task")), key=lambda tid: (tid != pid, tid))
    except OSError:
        return []
    return [_thread(f"/proc/{pid}/task/{tid}", tid) for tid in ids]


def main_thread(pid: int) -> Thread:
    return _thread(f"/proc/{pid}/task/{pid}", pid)


def _thread(folder: str, tid: int) -> Thread:
    status, syscall = fields(f"{folder}/status"), read(f"{folder}/syscall")
    blocked = int(status.get("SigBlk", "0"), 16)

    def handles(number: int) -> bool:
        return bool(int(status.get("SigCgt", "0"), 16) >> (number - 1) & 1)

    return Thread(
        tid,
        state=status.get("State", "?")[0],
        switches=(status.get("voluntary_ctxt_switches"), status.get("nonvoluntary_ctxt_switches")),
        blocks_all_signals=blocked & _CLASSIC_SIGNALS == _CLASSIC_SIGNALS,
        expects_signal=handles(signal.SIGALRM)
        or (handles(signal.SIGCHLD) and bool(read(f"{folder}/children"))),
        syscall=None
        if syscall is None
        else tuple(int(word, 0) for word in syscall.split() if word != "running"),
        has_parking_mark=blocked & _RESERVED_SIGNALS == PARKING_MARK,
    )


def may_inspect(pid: int) -> bool:
    """Say whether this process may see where that one has stopped. Yama's scopes 2 and 3 forbid it."""
    return is_available() and read(f"/proc/{pid}/syscall") is not None


def may_have_parked(pid: int) -> bool:
    """Say whether a thread may have parked, by a first look that reads one small file for each."""
    calls = (read(f"{folder}/syscall") for folder in glob.glob(f"/proc/{pid}/task/*"))
    return any(call is None or _PAUSE is None or call.startswith(f"{_PAUSE} ") for call in calls)


def is_alive(pid: int) -> bool:
    return fields(f"/proc/{pid}/status").get("State", "Z")[0] not in "ZX"


def has_died_unreaped(pid: int) -> bool:
    """Whether it is a zombie that did not exit with 0, or has crashed and parked."""
    after_name = (read(f"/proc/{pid}/stat") or "").rpartition(")")[2].split()
    if after_name[:1] == ["Z"]:
        return after_name[-1] != "0"
    return may_have_parked(pid) and any(thread.is_parked for thread in threads(pid))


def exists(pid: int) -> bool:
    """Say whether the process exists, even as a zombie."""
    return bool(status(pid))


def parent(pid: int) -> int:
    return int(fields(f"/proc/{pid}/status").get("PPid", 0))


def descends_from(pid: int, ancestor: int) -> bool:
    while pid and (pid := parent(pid)) != ancestor:
        pass
    return pid == ancestor


def children(pid: int) -> set[int]:
    return {
        int(child)
        for file in glob.glob(f"/proc/{pid}/task/*/children")
        for child in (read(file) or "").split()
    }


class Mapping(NamedTuple):
    """One range of a process's address space."""

    start: int
    end: int
    permissions: str
    offset: int
    inode: int
    path: str


def mappings(pid: int) -> list[Mapping]:
    return list(map(_mapping, _lines_of_maps(pid)))


def shared_mappings(pid: int) -> list[Mapping]:
    """Return the mappings that are shared, without the milliseconds that parsing all the others takes."""
    likely = (_mapping(line) for line in _lines_of_maps(pid) if "s " in line)
    return [mapping for mapping in likely if mapping.permissions.endswith("s")]


def executable_mappings(pid: int) -> list[Mapping]:
    likely = (_mapping(line) for line in _lines_of_maps(pid) if "xp " in line)
    return [mapping for mapping in likely if mapping.permissions.endswith("xp")]


def _lines_of_maps(pid: int) -> list[str]:
    return (read(f"/proc/{pid}/maps") or "").split("\n")[:-1]


def _mapping(line: str) -> Mapping:
    span, permissions, offset, _, inode, *path = line.split(None, 5)
    start, end = (int(address, 16) for address in span.split("-"))
    return Mapping(start, end, permissions, int(offset, 16), int(inode), "".join(path))


def mapping_at(mappings: Sequence[Mapping], address: int) -> Mapping | None:
    position = bisect.bisect_right(mappings, address, key=lambda mapping: mapping.start)
    return mappings[position - 1] if position and address < mappings[position - 1].end else None


def descriptors(pid: int) -> dict[int, str]:
    """Return what each of a process's descriptors refers to.

    Only the links are read: stat() of a file would hang on the mount that hung the worker.
    """
    found = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd") if IS_LINUX else ():
            with contextlib.suppress(OSError):
                found[int(name)] = os.readlink(f"/proc/{pid}/fd/{name}")
    return found


def files_being_written(pid: int) -> list[str]:
    """Return the files that a process has open only for writing, except those that it appends to."""
    paths = []
    for fd, path in open_files(pid).items():
        if not path.endswith(" (deleted)"):
            flags = int(fields(f"/proc/{pid}/fdinfo/{fd}").get("flags", "0"), 8)
            paths += [path] * (flags & (os.O_ACCMODE | os.O_APPEND) == os.O_WRONLY)
    return paths


def all_processes() -> list[int]:
    return sorted(int(os.path.basename(folder)) for folder in glob.glob("/proc/[0-9]*"))


def own_processes() -> list[int]:
    """Return the pids of this user's processes."""
    pids = []
    for pid in all_processes():
        with contextlib.suppress(OSError):
            pids += [pid] * (os.stat(f"/proc/{pid}").st_uid == os.geteuid())
    return pids


def with_descendants(pid: int) -> list[int]:
    """Return a process and its descendants, parents first.

    It does not use the kernel's lists of children, which some kernels lack.
    """
    parents, family = {other: parent(other) for other in all_processes()}, [pid]
    for member in family:
        family += [child for child, its_parent in parents.items() if its_parent == member]
    return family


def open_memory_files(pid: int, name: str) -> list[int]:
    """Open a process's memory files with that name, and return the descriptors.

    The kernel refuses them to other users.
    """
    opened = []
    for fd, path in descriptors(pid).items():
        with contextlib.suppress(OSError):
            if path.startswith(f"/memfd:{name}"):
                opened.append(os.open(f"/proc/{pid}/fd/{fd}", os.O_RDONLY | os.O_NONBLOCK))
    return opened


class Activity(NamedTuple):
    """What the kernel's scheduler knows of a process."""

    is_runnable: bool
    """Whether its main thread runs, or waits only for a processor."""
    cpu_seconds: float
    """The processor time of all its threads, and of the children that it has waited for."""


def activity(pid: int) -> Activity | None:
    after_name = (read(f"/proc/{pid}/stat") or "").rpartition(")")[2].split()
    ticks = sum(map(int, after_name[11:15]))
    return Activity(after_name[0] == "R", ticks / os.sysconf("SC_CLK_TCK")) if after_name else None


def seconds_in_run_queue(pid: int) -> float:
    """Return how long a process's main thread has waited for a processor; 0 if the kernel does not tell."""
    words = (read(f"/proc/{pid}/schedstat") or "").split()
    return int(words[1]) / 1e9 if len(words) > 1 else 0


def open_files(pid: int) -> dict[int, str]:
    """Return a process's open files by descriptor, without pipes, sockets and devices."""
    return files_among(descriptors(pid))


def files_among(names: dict[int, str]) -> dict[int, str]:
    return {fd: path for fd, path in names.items() if is_data(path)}


def is_data(path: str) -> bool:
    """Say whether an absolute path is a file's, and not a device's or one that the kernel makes up."""
    return path.startswith("/") and not _NOT_DATA.match(path)


def command_name(pid: int) -> str | None:
    return (read(f"/proc/{pid}/comm") or "").strip() or None


def thread_name(pid: int, thread_id: int) -> str:
    return (read(f"/proc/{pid}/task/{thread_id}/comm") or "").strip()


def has_handler(pid: int, number: int) -> bool:
    return bool(int(status(pid).get("SigCgt", "0"), 16) >> (number - 1) & 1)


def set_command_name(name: str) -> None:
    """Set the name that `ps` shows for this process."""
    with contextlib.suppress(OSError), open("/proc/self/comm", "wb", buffering=0) as file:
        file.write(name.encode())


class Unreadable(Exception):
    """The memory is not there, or does not hold what it should."""


class Memory:
    """Another process's memory. It needs no ptrace call, so it works in containers that forbid one."""

    def __init__(self, path: str) -> None:
        self._fd = os.open(path, os.O_RDONLY)

    def read(self, address: int, size: int) -> bytes:
        try:
            data = os.pread(self._fd, size, address)
        except (OSError, OverflowError):
            data = b""
        if len(data) != size:
            raise Unreadable(f"nothing at {address:#x}")
        return data

    def word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), "little")

    def close(self) -> None:
        os.close(self._fd)
