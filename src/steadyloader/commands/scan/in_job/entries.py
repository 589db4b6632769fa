"""One line of a scan's list, from an incident."""

from __future__ import annotations

from typing import Any

from ....forensics.stacks import is_library
from ....report.incident import Incident
from ....report.sample_files import files_of
from ....report.text import error_line, frame_line


def entry_for(incident: Incident) -> dict[str, Any]:
    evidence = incident.evidence
    stack = evidence.get("python_stack", [])
    own = next((frame for frame in stack if not is_library(frame["file"])), stack[0] if stack else None)
    return {
        "cause": incident.cause,
        "confidence": incident.confidence,
        "sample": incident.sample,
        "signal": incident.signal,
        "summary": incident.summary,
        "error": error_line(evidence["error"]) if "error" in evidence else None,
        "library": evidence.get("library"),
        "where": own and frame_line(own),
        "files": files_of(evidence),
        **{name: evidence[name] for name in ("item", "indexed_files", "uncollatable") if name in evidence},
    }
