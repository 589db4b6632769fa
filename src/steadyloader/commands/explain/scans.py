"""Find the result of `scan --json` in what was passed on, and show it as `scan` does."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from typing import Any

from ...report.reading import BadReport
from ..scan import result, text

_KIND = re.compile(r'"kind":\s*"scan"')
_LOADERS = re.compile(r'"loaders":\s*\[')
_OF_A_LOADER = re.compile(r'"(?:bad_samples|problems|built_at)":')
_START = re.compile(r'\{\s*"(?:format|kind|clean|complete|unfinished|loaders|reports|findings)":')
_MOST_STARTS = 100


def is_in(content: str) -> bool:
    """Say whether a text holds a scan's result.

    Its keys can be in any order, so `kind` may come only after a very long list of loaders.
    """
    if _LOADERS.search(content):
        return bool(_KIND.search(content) or _OF_A_LOADER.search(content))
    return bool(_KIND.search(content)) and '"format":' in content


def render(content: str, name: str, form: str) -> str:
    """Return the scan's result in a text, in that form. It may be fenced, or follow the job's own output."""
    try:
        stored = _decoded(content)
        if stored["format"] <= result.FORMAT:
            if form == "json":
                return json.dumps({"findings": result.findings(stored), **stored}, indent=2)
            return text.bug_report(stored) if form == "markdown" else text.render(stored)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise BadReport(f"{name} is a scan's result, but damaged ({error!r})") from None
    raise BadReport(f"{name} has format {stored['format']}, which needs a newer steadyloader")


def _decoded(content: str) -> dict[str, Any]:
    for start in itertools.islice(_START.finditer(content), _MOST_STARTS):
        with contextlib.suppress(ValueError, RecursionError):
            stored: dict[str, Any] = json.JSONDecoder().raw_decode(content, start.start())[0]
            if stored.get("kind") == result.KIND:
                return stored
    raise ValueError("it is cut short, or is no longer JSON")
