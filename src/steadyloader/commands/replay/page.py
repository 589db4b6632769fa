"""Replayed batches as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import html
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...report.redaction import printable_lines
from ...report.text import sample_name
from . import text
from .text import Batch

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_LONG_TEXT = 80
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 1180px;
  margin: 24px auto; padding: 0 16px }
h1 { font-size: 14px; color: #5a6475; font-weight: normal } h2 { font-size: 20px; margin: 8px 0 }
h3 { font-size: 15px; margin: 22px 0 2px } p { margin: 2px 0 8px; overflow-wrap: anywhere }
.quiet, dt { color: #5a6475 } .verified { color: #00734f } .differs, .unchecked, .reason { color: #b34700 }
.samples { display: grid; gap: 10px; grid-template-columns: repeat(auto-fill, minmax(170px, 1fr)) }
.samples.wide { grid-template-columns: repeat(auto-fill, minmax(340px, 1fr)) }
article { border: 1px solid #d5dae1; border-radius: 6px; padding: 8px; font-size: 12px; min-width: 0;
  overflow-wrap: anywhere }
article.unusual { border: 2px solid #d55e00 } .reason { font-size: 14px; margin: 2px 0 6px }
dl, dd { margin: 0 } dt { margin-top: 4px; font-family: ui-monospace, monospace; font-size: 11px }
img { display: block; width: 128px; height: 128px; object-fit: contain; object-position: left;
  image-rendering: pixelated }
.text { white-space: pre-wrap; max-height: 9em; overflow: auto; background: #f3f5f8; padding: 4px;
  font-size: 13px }
"""


def render(batches: Sequence[Batch]) -> str:
    """Return the page. Each batch has `views`: for each of its samples, the view of each field."""
    finding, _, method = text.verdict(batches).partition(". ")
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width">',
        f"<title>steadyloader replay</title><style>{_STYLE}</style>",
        f'<h1>steadyloader replay</h1><h2>{_safe(finding)}</h2><p class="quiet">{_safe(method)}</p>',
    ]
    unusual = [(batch, *pair) for batch in batches for pair in _samples(batch) if pair[0]["unusual"]]
    if unusual:
        cards = [_card(sample, views, _name(batch)) for batch, sample, views in unusual]
        parts += ['<div class="samples wide">', *cards, "</div>"]
    for title, group in text.by_loader(batches).items():
        for batch in group:
            parts += _batch_parts(batch, title)
    return "\n".join(parts) + "\n</html>\n"


def _safe(value: object) -> str:
    return html.escape(printable_lines(str(value)))


def _name(batch: Batch) -> str:
    return f"batch {batch['batch']}" + (f" of rank {batch['rank']}" if batch["world_size"] > 1 else "")


def _samples(batch: Batch) -> list[tuple[Mapping[str, Any], Sequence[Mapping[str, str]]]]:
    views = batch["views"] if len(batch["views"]) == len(batch["samples"]) else [[]] * len(batch["samples"])
    return list(zip(batch["samples"], views, strict=True))


def _batch_parts(batch: Batch, title: str) -> Iterator[str]:
    yield f"<h3>{_safe(_name(batch).capitalize())}, epoch {_safe(batch['epoch'])}</h3>"
    check = f'<span class="{_safe(batch["check"])}">{_safe(text.check_text(batch))}</span>'
    yield f'<p>{check} <span class="quiet">&middot; {_safe(title)}</span></p>'
    yield from (f'<p class="quiet">{_safe(note)}</p>' for note in batch["notes"])
    has_long_text = any(len(view.get("text", "")) > _LONG_TEXT for views in batch["views"] for view in views)
    yield f'<div class="samples{" wide" * has_long_text}">'
    for sample, views in sorted(_samples(batch), key=lambda pair: not pair[0]["unusual"]):
        yield _card(sample, views, None)
    yield "</div>"


def _card(sample: Mapping[str, Any], views: Sequence[Mapping[str, str]], batch_name: str | None) -> str:
    """Return one sample's card. With the name of its batch it stands alone, and gives its reasons."""
    parts = [f'<article class="{"unusual" if sample["unusual"] else ""}"><b>{_safe(sample_name(sample))}</b>']
    if batch_name:
        parts.append(f" in {_safe(batch_name)}")
        parts += [f'<p class="reason">{_safe(reason)}</p>' for reason in sample["unusual"]]
    parts += [f'<div class="quiet">{_safe(file)}</div>' for file in sample["files"]]
    parts.append("<dl>")
    for view in views:
        parts.append(f"<dt>{_safe(view['path'])}</dt><dd>")
        if "picture" in view:
            parts.append(f'<img alt="" src="data:image/png;base64,{_safe(view["picture"])}">')
        if "text" in view:
            parts.append(f'<div class="text" dir="auto">{_safe(view["text"])}</div>')
        parts.append(f"{_safe(view['outline'])}</dd>")
    return "".join(parts) + "</dl></article>"
