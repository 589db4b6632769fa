"""The record of one thing that went wrong, and the error that carries it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from .text import render

FORMAT = 1

Confidence = Literal["proved", "likely", "possible"]
Action = Literal["retried", "skipped", "replaced", "recycled", "warned", "raised"]


@dataclass(frozen=True, repr=False)
class Incident:
    """One thing that went wrong, in plain JSON values. A line of a report is this, field for field."""

    cause: str
    confidence: Confidence
    action: Action
    sample: dict[str, Any] | None = None
    signal: str | None = None
    summary: str = ""
    done: str = ""
    advice: str = ""
    tested: list[str] = field(default_factory=list)
    evidence: dict[str, Any] = field(default_factory=dict)
    worker: dict[str, Any] | None = None
    loader: dict[str, Any] = field(default_factory=dict)
    epoch: int | None = None
    time: str = ""
    environment: dict[str, Any] = field(default_factory=dict)
    format: int = FORMAT
    replay: dict[str, Any] | None = None

    def to_dict(self) -> dict[str, Any]:
        return {"format": self.format} | {f.name: getattr(self, f.name) for f in fields(self)}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Incident:
        return cls(**{f.name: record[f.name] for f in fields(cls) if f.name in record})

    def __str__(self) -> str:
        return render(self.to_dict())

    def __repr__(self) -> str:
        return (
            f"Incident(cause={self.cause!r}, confidence={self.confidence!r}, action={self.action!r}, "
            f"sample={self.sample!r}, signal={self.signal!r})"
        )


def stream_item(position: int, worker: int | None) -> dict[str, Any]:
    """Return the `sample` of an incident in an `IterableDataset`, whose items have no index."""
    return {"index": None, "sampler_index": None, "position": position, "worker": worker}


class WorkerError(RuntimeError):
    """A batch could not be loaded. The text starts as torch's would; `incident` has the whole record."""

    __module__ = "steadyloader"  # as tracebacks should name it

    def __init__(self, message: str, incident: Incident) -> None:
        super().__init__(message)
        self.incident = incident

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.incident)
