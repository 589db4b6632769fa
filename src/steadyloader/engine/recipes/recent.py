"""`loader.recent_batches`. It is read seldom, so a batch's samples are described only then."""

from __future__ import annotations

from collections import deque
from typing import Any

from ...transport.unpacking import unpack_index
from ..reporting.loader_record import record_of
from . import keys
from .lines import Keys, More

KEPT = 8


class Recent:
    """One loader's last batches."""

    def __init__(self) -> None:
        self.batches: deque[tuple[int, int, int | None, Keys, More]] = deque(maxlen=KEPT + 1)
        """The number, epoch, worker, keys and more of each. The newest may yet be taken back."""


def recent_batches_of(loader: Any) -> list[dict[str, Any]]:
    loader_record = record_of(loader)
    batches = []
    for number, epoch, worker, index, more in list(loader_record.memory(Recent).batches):
        if not isinstance(index, list):
            unpacked, _ = keys.as_plain(unpack_index(index) if isinstance(index, bytes) else index[0])
            index = keys.stored(list(unpacked) if loader._auto_collation else [unpacked])
        samples = keys.samples_of({"worker": worker, "keys": index, **more}, loader.dataset)
        batches.append({"batch": number, "epoch": epoch, "samples": samples})
    return batches[-KEPT:]
