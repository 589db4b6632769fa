"""The result of a replay as text: each batch's check, the unusual samples, and the verdict last."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...report.redaction import printable
from ...report.text import batches_text, loader_line, sample_name
from ..unusual.comparison import COMPARED

Batch = Mapping[str, Any]

_KEYS_SHOWN = 64


def render(batches: Sequence[Batch]) -> str:
    lines = []
    for title, group in by_loader(batches).items():
        lines += [title, *(f"  {line}" for line in _lines(group)), ""]
    lines += textwrap.wrap(verdict(batches), 110)
    return "\n".join(map(printable, lines))


def by_loader(batches: Sequence[Batch]) -> dict[str, list[Batch]]:
    """Return the batches of each loader and rank, by a title."""
    groups: dict[str, list[Batch]] = {}
    for batch in sorted(batches, key=lambda batch: batch["rank"]):
        rank = f", on rank {batch['rank']}" if batch["world_size"] > 1 else ""
        groups.setdefault(f"Loader {loader_line(batch['loader'])}{rank}", []).append(batch)
    return groups


def _lines(batches: Sequence[Batch]) -> Iterator[str]:
    for (epoch, check), run in itertools.groupby(batches, lambda batch: (batch["epoch"], check_text(batch))):
        numbers = [batch["batch"] for batch in run]
        yield f"{batches_text({'first': numbers[0], 'last': numbers[-1]})}, of epoch {epoch}: {check}"
    for note in dict.fromkeys(note for batch in batches for note in batch["notes"]):
        numbers = [str(batch["batch"]) for batch in batches if note in batch["notes"]]
        yield (
            f"note: {note}" if len(numbers) == len(batches) else f"note on batch {', '.join(numbers)}: {note}"
        )
    for batch in batches:
        if batch["samples"] and "position" in batch["samples"][0]:
            yield _items_line(batch)
    for batch in batches:
        for sample in batch["samples"]:
            yield from (f"{sample_name(sample)}: {reason}" for reason in sample["unusual"])
            if sample["unusual"]:
                yield "    " + ", ".join([f"in batch {batch['batch']}", *sample["files"]])


def check_text(batch: Batch) -> str:
    if batch["error"]:
        return f"could not be made again: {batch['error']}"
    if batch["check"] == "differs":
        parts = ", ".join(batch["differing_parts"][:4])
        return "made again, but not as in training" + (f"; it differs in {parts}" if parts else "")
    if batch["check"] == "verified":
        how = ", by a spot check of its large parts" if batch["is_a_spot_check"] else ""
        return f"verified to be the same as in training{how}"
    return "made again, but unchecked: training's had no fingerprint"


def _items_line(batch: Batch) -> str:
    items = batch["samples"]
    owner = "the stream" if batch["worker"] is None else f"worker {batch['worker']}"
    line = f"batch {batch['batch']} held items {items[0]['position']} to {items[-1]['position']} of {owner}"
    if keys := [item["key"] for item in items if "key" in item]:
        return f"{line}: {', '.join(keys[:_KEYS_SHOWN])}" + (", ..." if len(keys) > _KEYS_SHOWN else "")
    return line


def verdict(batches: Sequence[Batch]) -> str:
    samples = [sample for batch in batches if batch["is_compared"] for sample in batch["samples"]]
    if not samples:
        return "No sample could be compared."
    others = max(batch["compared_with"] for batch in batches)
    method = f"They were compared with each other and with {others:,} more, for {COMPARED}."
    if any(batch["check"] != "verified" for batch in batches if batch["is_compared"]):
        method += " Training may have had other augmentations, or other data."
    count = sum(bool(sample["unusual"]) for sample in samples)
    if not count and any(batch["is_a_spot_check"] for batch in batches):
        method += " A spot check can miss a few values that were wrong only then, as after a bad read."
    if not count:
        return f"None of the {len(samples):,} samples stands out. {method}"
    finding = f"{count:,} of the {len(samples):,} samples {'stands' if count == 1 else 'stand'} out"
    return f"{finding}. {method} That is a lead, not a verdict."


def sample_text(found: Mapping[str, Any]) -> str:
    """Describe a sample that was loaded without a report."""
    name = sample_name(found)
    lines = [f"{name[0].upper()}{name[1:]} loads.", *(f"  {line}" for line in found["fields"])]
    lines += [f"  note: {note}" for note in found["notes"]]
    lines += [f"{name}: {reason}" for reason in found["unusual"]]
    finding = "It stands out" if found["unusual"] else "It does not stand out"
    lines += textwrap.wrap(f"{finding} among {found['compared_with']:,} others, by {COMPARED}.", 110)
    return "\n".join(map(printable, lines))
