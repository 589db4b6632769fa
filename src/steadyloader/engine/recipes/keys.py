"""A sampler's keys as a batch record stores them, and the samples that a line of one means."""

from __future__ import annotations

import importlib
import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...dataset import indices
from ...report.incident import stream_item
from ..reporting import replay_record

_AS_THEY_ARE = frozenset({int, str})


def are_stored_as_they_are(keys: Sequence[Any]) -> bool:
    return _AS_THEY_ARE.issuperset(map(type, keys))


def is_an_array(index: Any) -> bool:
    return isinstance(index, getattr(sys.modules.get("numpy"), "ndarray", ()))


def as_plain(index: Any) -> tuple[Any, dict[str, Any]]:
    """Return an index that is a tensor or an array as Python's numbers, with the field that says so."""
    if isinstance(index, torch.Tensor):
        return index.tolist(), {"index_type": "tensor"}
    if is_an_array(index):
        return index.tolist(), {"index_type": "array"}
    return index, {}


def with_its_type(index: Any, line: Mapping[str, Any]) -> Any:
    """Undo `as_plain` for the index of a line."""
    if line.get("index_type") == "tensor":
        return torch.tensor(index)
    if line.get("index_type") == "array":
        return importlib.import_module("numpy").array(index)
    return index


def stored(keys: list[Any]) -> list[Any]:
    """Return keys as JSON can hold them: as they are, or as literals, or else only described."""
    if are_stored_as_they_are(keys):
        return keys
    if all(issubclass(kind, numbers.Integral) for kind in set(map(type, keys))):
        return list(map(int, keys))
    return list(map(_stored, keys))


def _stored(key: Any) -> Any:
    if type(key) in _AS_THEY_ARE:
        return key
    if type(key) is list and are_stored_as_they_are(key):
        return key.copy()
    if (text := replay_record.key_text(key)) is not None:
        return {"literal": text}
    return {"described": indices.plain(key)}


def key_from(key: Any) -> Any:
    """Return the key that was stored, or else its description. Raises ValueError if it is damaged."""
    if not isinstance(key, dict):
        return key
    if "described" in key:
        return key["described"]
    return replay_record.read_key(key.get("literal"))


def slots_of(line: Mapping[str, Any]) -> Sequence[int]:
    """Return the slots of the samples that a batch held, in their order."""
    slots: Sequence[int] = line.get("slots", range(line.get("size", len(line["keys"]))))
    return slots


def samples_of(line: Mapping[str, Any], dataset: Any, slots: Sequence[int] | None = None) -> list[Any]:
    """Describe the samples of a batch's line, or those in `slots`, each as a report does."""
    if "position" in line:
        items = [stream_item(line["position"] + n, line["worker"]) for n in range(line["count"])]
        for item, key in zip(items, line.get("item_keys") or (), strict=False):
            item["key"] = key
        return items
    inner, samples = indices.past_subsets(dataset), []
    for slot in slots_of(line) if slots is None else slots:
        key = key_from(line["keys"][slot])
        index = line["indices"][slot] if "indices" in line else key
        samples.append(indices.describe(inner, index) | {"sampler_index": indices.plain(key)})
    return samples
