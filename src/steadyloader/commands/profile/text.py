"""A profile as text: the verdict first, in a screen."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from ...report.redaction import printable
from ...report.text import duration_text, frame_line, loader_line, sample_text, size_text
from .growth import growth_text

Loader = Mapping[str, Any]

_WHY = {
    "cpu": "computing in the dataset or the sampler",
    "starved": "a lack of processor time, not the dataset's code",
    "stragglers": "a few slow samples",
    "collate": "the collate function",
    "transport": "moving batches from the workers to the trainer",
    "startup": "the start of each epoch",
}
_WAITING = {
    "storage": "the dataset waiting for storage or the network",
    "sleep": "the dataset sleeping",
    "lock": "the dataset waiting for a lock or a thread, such as a network client's",
    "process": "the dataset waiting for a process that it starts",
    None: "the dataset waiting, not computing",
}
_LOADERS_SHOWN, _LINES_SHOWN = 3, 4


def headline(loader: Loader) -> str:
    waits = f"the trainer waits for data {loader['wait_share']:.0%} of the time"
    if loader["bottleneck"] == "none" and loader["wait_share"] >= 0.1:
        return (
            f"This loader is not the bottleneck: waiting for it is {loader['share_of_run']:.0%} of the run."
        )
    if loader["bottleneck"] == "none":
        return f"Loading is not the bottleneck: {waits}."
    why = _WAITING[loader["waits_for"]] if loader["bottleneck"] == "io" else _WHY[loader["bottleneck"]]
    return f"T{waits[1:]}. The bottleneck is {why}  [{loader['bottleneck']}]"


def by_loader(profile: Mapping[str, Any]) -> list[list[Loader]]:
    """Group the profile's entries by loader, each with all its ranks. The one that waits most comes first."""
    groups: dict[tuple[Any, ...], list[Loader]] = {}
    for loader in profile["loaders"]:
        groups.setdefault((loader["number"], loader["dataset"], loader["built_at"]), []).append(loader)
    return list(groups.values())


def render(profile: Mapping[str, Any]) -> str:
    groups = by_loader(profile)
    blocks = [_block(ranks, profile["seconds"] * (len(groups) > 1)) for ranks in groups[:_LOADERS_SHOWN]]
    if len(groups) > _LOADERS_SHOWN:
        blocks.append(
            [f"Not shown: {len(groups) - _LOADERS_SHOWN} loaders that wait less, which --json lists."]
        )
    blocks += [[f"No lines could be sampled: {reason}"] for reason in profile["missing"]]
    return "\n" + "\n\n".join("\n".join(map(printable, block)) for block in blocks)


def _block(ranks: list[Loader], whole_run: float) -> list[str]:
    lines = [headline(ranks[0])]
    for label, texts in rows(ranks, whole_run):
        lines += [f"  {label if row == 0 else '':10} {text}" for row, text in enumerate(texts)]
    return lines


def rows(ranks: list[Loader], whole_run: float) -> Iterator[tuple[str, list[str]]]:
    loader = ranks[0]
    yield "loader", [loader_line(loader)]
    if len(ranks) > 1:
        yield "ranks", [", ".join(f"{each['rank']}: {each['wait_share']:.0%}" for each in ranks[:8])]
    if loader["bottleneck"] != "none":
        of_run = f", of a run of {duration_text(whole_run)}" if whole_run else ""
        seconds, step, batch = (duration_text(loader[f"{n}seconds"]) for n in ("", "step_", "batch_"))
        amount = f"{loader['batches']:,} batches in {seconds}{of_run}, with {loader['num_workers']} workers"
        measured = [f"{amount}; a step takes {step}, and making a batch {batch}"]
        if loader["core_wait_seconds"] > loader["batch_seconds"] / 4:
            measured.append(f"each batch also waits {duration_text(loader['core_wait_seconds'])} for a core")
        yield "measured", measured
        yield (
            "lines",
            [f"{line['share']:4.0%}  {line_text(line)}" for line in costliest(loader)[:_LINES_SHOWN]],
        )
        transforms = loader["transforms"][:_LINES_SHOWN]
        yield (
            "transforms",
            [", ".join(f"{each['name']} {each['share']:.0%}" for each in transforms)] * bool(transforms),
        )
        slowest = [
            f"{sample_text(each['sample'])} ({duration_text(each['seconds'])})"
            for each in loader["slowest"][:5]
        ]
        yield (
            "slowest",
            [f"{', '.join(slowest)}; the mean is {duration_text(loader['sample_seconds'])}"] * bool(slowest),
        )
    yield (
        "copied",
        [f"{table['path']}, {size_text(table['bytes'])} for each worker" for table in loader["copied"][:3]],
    )
    yield "memory", list(map(growth_text, loader["growth"]))
    yield (
        "next",
        textwrap.wrap(printable(loader["advice"]), 96, break_long_words=False, break_on_hyphens=False),
    )


def costliest(loader: Loader) -> list[Mapping[str, Any]]:
    return sorted([*loader["lines"], *loader["library_lines"]], key=lambda line: -line["share"])


def line_text(line: Mapping[str, Any]) -> str:
    return frame_line(line) + (f", most in {frame_line(line['inside'])}" if line["inside"] else "")
