"""The command that was given to `run` or `scan`, for lines that can be pasted."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from .redaction import HIDDEN, environment_secrets, is_secret_name, redact_text

VARIABLE = "STEADYLOADER_COMMAND"
_MAX_LENGTH = 20_000


def redacted(words: Sequence[str]) -> list[str]:
    secrets, shown = environment_secrets(), []
    for before, word in zip(["", *words], words, strict=False):
        name, equals, _ = word.partition("=")
        if before.startswith("-") and "=" not in before and is_secret_name(before) and word[:1] != "-":
            shown.append(HIDDEN)
        else:
            shown.append(
                f"{name}={HIDDEN}" if equals and is_secret_name(name) else redact_text(word, secrets)
            )
    return shown


def as_variable(words: Sequence[str]) -> dict[str, str]:
    text = json.dumps(redacted(words))
    return {VARIABLE: text if len(text) <= _MAX_LENGTH else ""}


def as_record(environment: Mapping[str, str] = os.environ) -> dict[str, Any]:
    with contextlib.suppress(KeyError, ValueError):
        return {"command": json.loads(environment[VARIABLE])}
    return {}
