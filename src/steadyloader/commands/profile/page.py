"""A profile as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import html
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from ...report.redaction import printable
from ...report.text import duration_text, size_text
from . import text
from .recording import TRAINER, LoaderRecording, Recording, Span

_LEFT, _WIDTH, _LANE = 80, 880, 16
_MOST_LOADERS, _MOST_LANES = 16, 33
_KINDS = {
    "training step": ("#009e73", "step"),
    "waiting for a batch": ("#d55e00", "waiting"),
    "loading samples": ("#0072b2", "sample", "batch"),
    "collating": ("#56b4e9", "collate"),
    "moving a batch": ("#cc79a7", "pack", "receiving"),
    "starting or stopping": ("#e69f00", "starting", "init", "opening", "exiting", "saving"),
    "idle": ("#e3e6ea", "idle"),
}
_COLOURS = {doing: colour for colour, *members in _KINDS.values() for doing in members}
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 980px;
  margin: 24px auto; padding: 0 16px }
h1 { font-size: 14px; color: #5a6475; font-weight: normal } h2 { font-size: 20px; margin: 8px 0 }
h3 { font-size: 15px; margin: 18px 0 4px } section { margin-bottom: 40px }
table { border-collapse: collapse } td, th { padding: 2px 12px 2px 0; text-align: left; vertical-align: top;
  overflow-wrap: anywhere } th { color: #5a6475; font-weight: normal; white-space: nowrap }
svg { width: 100%; font-size: 11px; fill: #5a6475 } code { font-size: 13px }
polyline { fill: none; stroke-width: 2; stroke-linecap: round }
.key { font-size: 12px; margin-right: 14px; white-space: nowrap }
i { display: inline-block; width: 10px; height: 10px; margin-right: 4px; background: #0072b2 }
"""


def _safe(value: object) -> str:
    return html.escape(printable(str(value)))


def render(profile: Mapping[str, Any], recording: Recording) -> str:
    records = {(record.pid, record.loader["number"]): record for record in recording.loaders.values()}
    began = recording.began or 0
    sections = [
        "".join(_section(ranks, records[ranks[0]["pid"], ranks[0]["number"]], began, recording.ended - began))
        for ranks in text.by_loader(profile)[:_MOST_LOADERS]
    ]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width"><title>steadyloader profile</title>'
        f"<style>{_STYLE}</style><h1>steadyloader profile, {duration_text(profile['seconds'])}</h1>\n"
        + "".join(f"<section>{section}</section>\n" for section in sections)
        + "".join(f"<p>No lines could be sampled: {_safe(reason)}</p>" for reason in profile["missing"])
        + "</html>\n"
    )


def _section(
    ranks: list[text.Loader], record: LoaderRecording, began: float, seconds: float
) -> Iterator[str]:
    yield f"<h2>{_safe(text.headline(ranks[0]))}</h2><table>"
    for label, texts in text.rows(ranks, 0):
        if texts and label != "lines":
            cell = (" " if label == "next" else "<br>").join(map(_safe, texts))
            yield f"<tr><th>{label}</th><td>{cell}</td></tr>"
    yield "</table><h3>Timeline" + f" of rank {_safe(ranks[0]['rank'])}" * (len(ranks) > 1) + "</h3>"
    yield from _timeline(record, began, seconds or 1)
    yield _key({name: colour for name, (colour, *_) in _KINDS.items()})
    if record.memory:
        yield "<h3>Memory (PSS)</h3>"
        yield from _memory(record, began, seconds or 1)
    yield "<h3>Lines, by share of the loading time</h3><table>"
    for line in text.costliest(ranks[0])[:12]:
        bar = f'<i style="width: {100 * line["share"]:.0f}px"></i>'
        code = _safe(text.line_text(line))
        yield f"<tr><th>{line['share']:.0%}</th><th>{bar}</th><td><code>{code}</code></td></tr>"
    yield "</table>"


def _key(colours: Mapping[str, str]) -> str:
    return " ".join(
        f'<span class="key"><i style="background: {c}"></i>{name}</span>' for name, c in colours.items()
    )


def _chart(height: int, seconds: float, label: str) -> str:
    marks = (
        f'<text x="{_LEFT + _WIDTH * n / 4}" y="{height + 13}" text-anchor="{"end" if n == 4 else "start"}">'
        f"{seconds * n / 4:.1f} s</text>"
        for n in range(5)
    )
    return (
        f'<svg viewBox="0 0 {_LEFT + _WIDTH} {height + 18}" role="img" aria-label="{label}">{"".join(marks)}'
    )


def _timeline(record: LoaderRecording, began: float, seconds: float) -> Iterator[str]:
    lanes = sorted(record.lanes.items())[:_MOST_LANES]
    yield _chart(_LANE * len(lanes), seconds, "timeline")
    for row, (lane, spans) in enumerate(lanes):
        yield f'<text y="{row * _LANE + 11}">{"trainer" if lane == TRAINER else f"worker {lane}"}</text>'
        paths: dict[str, list[str]] = defaultdict(list)
        for column, shares in _columns(spans, began, seconds).items():
            top, total = float(row * _LANE), sum(shares.values())
            for colour, share in sorted(shares.items()):
                height = (_LANE - 3) * share / total
                paths[colour].append(f"M{_LEFT + 2 * column} {top:.1f}h2v{height:.1f}h-2z")
                top += height
        yield from (f'<path fill="{colour}" d="{"".join(parts)}"/>' for colour, parts in paths.items())
    yield "</svg>"


def _columns(spans: list[Span], began: float, seconds: float) -> dict[int, dict[str, float]]:
    """Divide the spans into columns two units wide, each with the time that it has of each colour."""
    columns: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for span in spans:
        start, end = ((time - began) / seconds * (_WIDTH // 2) for time in span[:2])
        for column in range(max(int(start), 0), min(int(end) + 1, _WIDTH // 2)):
            if (overlap := min(end, column + 1) - max(start, column)) > 0:
                columns[column][_COLOURS[span.doing]] += overlap
    return columns


def _memory(record: LoaderRecording, began: float, seconds: float) -> Iterator[str]:
    height, top = 90, max(max(reading[1:]) for reading in record.memory)
    colours = {"the trainer": "#009e73", "all its workers": "#0072b2"}
    yield (
        _chart(height, seconds, "memory") + f'<text y="11">{size_text(top)}</text><text y="{height}">0</text>'
    )
    yield f'<path d="M{_LEFT} 0V{height}h{_WIDTH}" fill="none" stroke="#c5cad3"/>'
    for place, colour in enumerate(colours.values(), 1):
        points = " ".join(
            f"{_LEFT + _WIDTH * (time - began) / seconds:.1f},{height - (height - 6) * size / top:.1f}"
            for time, size in ((each[0], each[place]) for each in [record.memory[0], *record.memory])
        )
        yield f'<polyline points="{points}" stroke="{colour}"/>'
    yield "</svg>" + _key(colours)
