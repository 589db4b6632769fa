"""An incident as text: the verdict first, then the evidence, then the next step."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from . import shell
from .redaction import printable

Record = Mapping[str, Any]
"""An incident as `Incident.to_dict()` gives it."""

_FRAMES_SHOWN = 6
_LOCALS_SHOWN = 4
_BARE_TYPE = re.compile(r"<[\w.]+>")
_UP_TO_THE_PACKAGE = re.compile(r"^.*-packages[/\\]")
_WIDTH = 100


def render(incident: Record, report_file: str | None = None) -> str:
    rows = list(_rows(incident))
    if report_file:
        rows += [("report", [report_file]), ("replay", replay_lines(incident, report_file))]
    lines = [f"{incident['summary']}  [{incident['cause']}, {incident['confidence']}]"]
    for label, texts in rows:
        lines += [f"  {label if row == 0 else '':9} {text}" for row, text in enumerate(texts)]
    return "\n".join(map(printable, lines))


def _rows(incident: Record) -> Iterator[tuple[str, Sequence[str]]]:
    evidence = incident["evidence"]
    if (error := evidence.get("error")) and error_line(error) not in incident["summary"]:
        yield "error", [error_line(error)]
    yield "where", _shortened([_with_locals(frame) for frame in evidence.get("python_stack", [])])
    yield "cycle", [frame_line(frame) for frame in evidence.get("cycle", [])]
    yield "native", _native_lines(evidence.get("native_stack", []), evidence.get("library"))
    yield "fault", _fault_lines(evidence)
    yield "open", evidence.get("open_files", [])[:3]
    yield "memory", _memory_lines(evidence)
    yield "sample", _sample_lines(incident["sample"] or {})
    yield "in hand", [batches_text(held) for held in evidence.get("batches", [])[:1]]
    yield "item", [item_line(evidence["item"])] if "item" in evidence else []
    if loader := incident["loader"]:
        yield (
            "loader",
            [", built at ".join(filter(None, [_dataset_and_role(loader), loader.get("built_at")]))],
        )
    if ((where := incident["environment"]).get("world_size") or 1) > 1:
        yield "process", [f"rank {where['rank']} of {where['world_size']}, on {where['host']}"]
    yield "tested", incident["tested"]
    yield "missing", evidence.get("missing", [])
    yield "note", _wrapped(*evidence.get("notes", []))
    yield "done", _wrapped(incident["done"])
    if "recovery_note" in evidence:
        yield "recovery", _wrapped(f"{evidence['recovery']}: {evidence['recovery_note']}")
    yield "next", _wrapped(incident["advice"])
    yield "fix", evidence.get("fix", [])


def batches_text(held: Mapping[str, Any]) -> str:
    if held["first"] == held["last"]:
        return f"batch {held['last']}"
    return f"batches {held['first']} to {held['last']}"


def replay_lines(incident: Record, report_file: str) -> list[str]:
    """Return the command that makes an incident's sample or batches again, if it has any."""
    if "batches" in incident["evidence"]:
        words = [report_file]
    elif incident["sample"] and incident["action"] in ("raised", "skipped", "replaced"):
        words = [f"--sample={sample_choice(incident['sample'])}", report_file]
    else:
        return []
    command = (incident.get("replay") or {}).get("command") or ["SCRIPT", "ARGS"]
    return [f"steadyloader replay {shell.join([*words, *map(str, command)])}"]


def sample_choice(sample: Mapping[str, Any]) -> str:
    """Return the name by which `replay --sample` knows a sample."""
    return str(sample.get("position", sample.get("index")))


def _with_locals(frame: Mapping[str, Any]) -> str:
    line = frame_line(frame)
    telling = [pair for pair in frame.get("locals", {}).items() if not _BARE_TYPE.fullmatch(str(pair[1]))]
    for name, shown in telling[:_LOCALS_SHOWN]:
        line += f", {name}={shown}"
    return line


def _native_lines(frames: Sequence[Mapping[str, Any]], blamed: str | None) -> list[str]:
    """Return a line for each frame from the caller of the C runtime's last function to the interpreter."""
    names = [os.path.basename(frame["library"] or "") for frame in frames]
    first = max(names.index(blamed) - 1, 0) if blamed in names else 0
    lines: list[str] = []
    for name, frame in list(zip(names, frames, strict=True))[first:]:
        if len(lines) >= 2 and name.startswith(("libpython", "python")):
            break
        line = f"{name or 'no library'}  {frame['function'] or frame['address']}"
        if line not in lines:
            lines.append(line)
    return lines[:_FRAMES_SHOWN]


def _fault_lines(evidence: Mapping[str, Any]) -> list[str]:
    lines = ["the stack overflowed"] if evidence.get("stack_overflow") else []
    if file := evidence.get("fault_file"):
        size = "" if file["size"] is None else f", which has {file['size']:,} bytes"
        lines.append(f"at offset {file['offset']:,} of {file['path']}{size}")
    if (sender := evidence.get("sender")) and not sender["itself"]:
        who = (
            f"pid {sender['pid']} ({sender['name'] or 'now gone'})"
            if sender["pid"]
            else "outside this container"
        )
        lines.append(f"the signal came from {who}")
    return lines


def _memory_lines(evidence: Mapping[str, Any]) -> list[str]:
    if "out_of_memory" not in evidence:
        return []
    lines = {
        True: ["the kernel's count of out-of-memory kills rose"],
        False: ["ruled out: the kernel's count of out-of-memory kills did not rise"],
        None: ["not ruled out: the kernel's count of out-of-memory kills cannot be read"],
    }[evidence["out_of_memory"]]
    figures = [f"it peaked at {size_text(evidence['peak_memory'])}"] if "peak_memory" in evidence else []
    if limit := evidence.get("memory_limit"):
        figures.append(f"the limit is {size_text(limit['bytes'])} ({limit['source']})")
    return [*lines, "; ".join(figures)] if figures else lines


def size_text(size: float) -> str:
    return f"{size / (1 << 30):.1f} GiB" if size >= 1 << 30 else f"{size / (1 << 20):.0f} MiB"


def duration_text(seconds: float) -> str:
    if seconds >= 120:
        return f"{seconds / 60:,.0f} min"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.{int(seconds < 0.01)}f} ms"


def sample_name(sample: Mapping[str, Any]) -> str:
    if "position" not in sample:
        return f"sample {sample['index']!r}"
    owner = "the stream" if sample["worker"] is None else f"worker {sample['worker']}"
    key = f" (key {sample['key']})" if "key" in sample else ""
    return f"item {sample['position']} of {owner}{key}"


def sample_text(sample: Mapping[str, Any]) -> str:
    return f"item {sample['position']}" if "position" in sample else repr(sample["index"])[:60]


def item_line(item: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {item[name]}" for name in ("shard", "key") if name in item)


def error_line(error: Mapping[str, Any]) -> str:
    message = textwrap.shorten(error["message"][:2000], 300, placeholder=" ...") if error["message"] else ""
    return f"{error['type']}: {message}" if message else str(error["type"])


def frame_line(frame: Mapping[str, Any]) -> str:
    file = _UP_TO_THE_PACKAGE.sub("", frame["file"])
    return f"{file}:{frame['line']} in {frame['function']}"


def loader_line(loader: Mapping[str, Any]) -> str:
    built_at = f", built at {loader['built_at']}" if loader.get("built_at") else ""
    return f"{loader.get('number', '?')}: {_dataset_and_role(loader)}{built_at}"


def _dataset_and_role(loader: Mapping[str, Any]) -> str | None:
    dataset: str | None = loader.get("dataset")
    return f"{dataset} ({loader['role']})" if loader.get("role") else dataset


def _sample_lines(sample: Mapping[str, Any]) -> list[str]:
    lines = []
    if sample.get("sampler_index") != sample.get("index"):
        lines.append(f"index {sample['index']!r}, which the sampler knows as {sample['sampler_index']!r}")
    if part := sample.get("part"):
        lines.append(f"index {part['index']!r} of {part['dataset']}, in a ConcatDataset")
    return lines


def _shortened(lines: list[str]) -> list[str]:
    """Keep the lines of the innermost frames, and of the outermost, which is the dataset's own."""
    if len(lines) <= _FRAMES_SHOWN + 1:
        return lines
    return [*lines[: _FRAMES_SHOWN - 2], f"... {len(lines) - _FRAMES_SHOWN} more frames", *lines[-2:]]


def _wrapped(*paragraphs: str) -> list[str]:
    return [
        line
        for paragraph in paragraphs
        for line in textwrap.wrap(
            printable(paragraph), _WIDTH, break_long_words=False, break_on_hyphens=False
        )
    ]
