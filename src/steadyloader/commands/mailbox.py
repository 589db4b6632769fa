"""The private folder through which a command instructs the job's processes, and hears from them."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..options import MAILBOX_VARIABLE


class Mailbox:
    """A folder of JSON files, with one for each topic and process."""

    def __init__(self, path: str) -> None:
        self.path = path

    @property
    def request(self) -> dict[str, Any]:
        return self.read("request")[0]

    def write(self, topic: str, **message: Any) -> None:
        """Replace what this process last said on that topic, all at once."""
        name = os.path.join(self.path, f"{topic}-{os.getpid()}.json")
        draft = f"{name}.{threading.get_ident()}"
        with open(draft, "w", encoding="utf-8") as file:
            file.write(json.dumps({"pid": os.getpid(), **message}))
        _patiently(os.replace, draft, name)

    def read(self, topic: str) -> list[dict[str, Any]]:
        """Return the last message of each process on that topic."""
        messages = []
        for name in sorted(glob.glob(os.path.join(glob.escape(self.path), f"{topic}-*.json"))):
            with contextlib.suppress(FileNotFoundError):
                messages.append(json.loads(_patiently(Path(name).read_bytes)))
        return messages


def _patiently(call: Callable[..., Any], *arguments: str) -> Any:
    """Make a call again for a while if it is refused. Windows replaces no file that is being read."""
    for _ in range(200):
        with contextlib.suppress(PermissionError):
            return call(*arguments)
        time.sleep(0.01)
    return call(*arguments)


@contextlib.contextmanager
def new_mailbox(environment: dict[str, str], **request: Any) -> Iterator[Mailbox]:
    """Make a mailbox that holds the request, and tell the job through `environment` where it is."""
    with tempfile.TemporaryDirectory(prefix="steadyloader-", ignore_cleanup_errors=True) as path:
        mailbox = Mailbox(path)
        mailbox.write("request", **request)
        environment[MAILBOX_VARIABLE] = path
        yield mailbox
