"""The one way from a finding to an incident, so that nothing escapes redaction."""

from __future__ import annotations

import datetime
from typing import Any

from ..report.catalogue import fix_for
from ..report.incident import Action, Incident
from ..report.redaction import environment_secrets, redact
from .disclosure import disclose
from .finding import Finding


def compose(
    finding: Finding,
    action: Action,
    done: str,
    environment: dict[str, Any],
    replay: dict[str, Any] | None = None,
    show_locals: bool = False,
    **context: Any,
) -> Incident:
    """Make a redacted incident from a finding and what was done about it.

    `context` has the incident's `sample`, `worker`, `loader` and `epoch`.
    """
    fields = {
        "summary": finding.summary,
        "done": done,
        "advice": finding.advice or fix_for(finding.cause),
        "tested": finding.tested,
        "evidence": disclose(finding.evidence, context.get("sample"), show_locals),
    }
    secrets = environment_secrets()
    # States are random bits, in which redaction could only do damage. A record's other parts have had theirs.
    kept = {name: part for name, part in (replay or {}).items() if name in ("states", "record")}
    return Incident(
        finding.cause,
        finding.confidence,
        action,
        signal=finding.signal,
        time=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds"),
        environment=environment,
        replay=replay and redact(replay | dict.fromkeys(kept), secrets) | kept,
        **redact(fields | context, secrets),
    )
