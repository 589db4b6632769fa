"""Make this Python look like one on macOS, and take from it what Windows lacks as far as Python allows.

With HIDE_LINUX set, `sitecustomize` calls this in every process, before steadyloader is imported.
"""

import importlib
import sys
import sysconfig

MODULES = ("fcntl", "resource")
NAMES = {
    "os": "memfd_create eventfd pidfd_open pipe2 sched_getaffinity sched_getscheduler sched_setscheduler "
    "wait4 pread pwrite posix_spawnp",
    "select": "epoll EPOLLIN EPOLLOUT EPOLLET",
    "mmap": "MAP_POPULATE",
    "signal": "SIGRTMIN SIGRTMAX SIGURG SIGPWR",
    "socket": "SOCK_SEQPACKET SOCK_NONBLOCK MSG_NOSIGNAL MSG_CMSG_CLOEXEC SO_PEERCRED",
    "faulthandler": "register unregister",
}


def refuse_linuxs_files(event, arguments):
    if event in ("open", "os.listdir") and str(arguments[0]).startswith(("/proc/", "/sys/")):
        assert "steadyloader" not in sys._getframe(1).f_globals.get("__name__", ""), arguments


def hide():
    assert not any(name.startswith("steadyloader.system") for name in sys.modules)
    # These choose their own code by the system, and must go on working.
    sysconfig.get_config_vars()
    for name in ("ctypes.util", "filelock", "psutil", "selectors", "subprocess", "urllib.request"):
        importlib.import_module(name)
    sys.platform = "darwin"
    sys.modules.update(dict.fromkeys(MODULES))
    for module, names in NAMES.items():
        for name in names.split():
            vars(importlib.import_module(module)).pop(name, None)
    sys.modules["selectors"].DefaultSelector = sys.modules["selectors"].PollSelector
    sys.addaudithook(refuse_linuxs_files)
