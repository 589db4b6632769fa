"""Load other samples than one that keeps meeting storage errors, to learn whether the storage is down."""

from __future__ import annotations

import math
from typing import Any

from ...forensics.evidence import Stage
from ...forensics.exceptions import is_storage_trouble
from .batch_keys import BatchKeys
from .sample_source import SampleSource

_OTHERS_TRIED = 12
_FAILURES_ALLOWED = 2


def storage_works(source: SampleSource, keys: BatchKeys, loaded_before: list[Any], slot: int) -> bool | None:
    """Say whether other samples load. Returns None if none has loaded before, so that nothing can be told.

    The keys in `loaded_before` are tried first, and timed in `slot`. They may come from a cache, so samples
    of other workers are tried too.
    """
    if not loaded_before:
        return None
    if any(_meets_storage_trouble(source, key, slot) for key in loaded_before):
        return False
    while len(keys) < keys.batch_size + 2 * _OTHERS_TRIED:
        if not keys.ask_for_more():
            break
    failures = 0
    for other in range(0, len(keys), math.ceil(len(keys) / _OTHERS_TRIED)):
        if other not in keys.crashing and _meets_storage_trouble(source, keys[other], other):
            failures += 1
    return failures <= _FAILURES_ALLOWED


def _meets_storage_trouble(source: SampleSource, key: Any, slot: int) -> bool:
    source.progress.enter(Stage.SAMPLE, slot)
    try:
        source.load(key)
    except Exception as error:
        return is_storage_trouble(error)
    return False
