"""Keep secrets out of reports, and control characters out of terminals."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable
from typing import Any

HIDDEN = "[redacted]"

_SECRET_NAME = re.compile(
    r"pass(?:word|wd|phrase)|secret|credential|authorization|cookie"
    r"|(?:api|access|private|account|auth|signing|encryption|license)_?key"
    r"|(?:^|_)(?:auth|pwd|pw|pass|creds|jwt|bearer|sas|dsn|signature)$|token(?:$|_(?:value|string|str)$)"
)
# A tokenizer's special tokens are not secrets.
_PLAIN_NAME = re.compile(r"(?:^|_)(?:pad|eos|bos|unk|sep|cls|mask)_token$")
_URL_CREDENTIALS = re.compile(
    r"(?<=://)[^\s/'\"]{1,2000}@|(?<=://)[\w.%-]{0,200}:(?!\d+[/\s])[^\s@'\"]{1,500}@"
)
_QUERY = re.compile(r"(://[^\s?'\"]{1,2000}\?)[^\s'\"]+|((?<=[\w/])\?)[\w.%-]+=[^\s'\"]*")
_SCHEME_TOKEN = re.compile(r"\b(Bearer|Basic|Token) (?=[A-Za-z]*[^A-Za-z\s])[\w.~+/=-]{8,}")
_KNOWN_TOKEN = re.compile(r"\b(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_\w{20,}|sk-[\w-]{20,}|A[KS]IA[A-Z0-9]{16})\b")
# An unquoted value counts only when it is written like data (a=b, a: b, --a b), not like code (a = b[i]).
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?P<dashes>--)?(?P<name>[A-Za-z_][\w-]{1,60})(?=(?:
        (?:["']?\]?\s?[=:]|["'],)\s?b?(?P<quote>["'])(?P<quoted>[^\n]{1,2000}?)(?:(?P=quote)|\.\.\.|$)
      | (?(dashes)[\ =]|(?:=|:\ |\ =\ (?=[\w+/=-]{8,}(?:\s|$))))(?P<bare>[^\s,;&'"=\[][^\s,;&'"]{0,2000})
    ))""",
    re.VERBOSE,
)
_SHORTEST_SECRET = 6


@functools.lru_cache(maxsize=1024)
def is_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower().strip("_")
    return bool(_SECRET_NAME.search(words)) and not _PLAIN_NAME.search(words)


def environment_secrets() -> list[str]:
    return [
        value
        for name, value in os.environ.items()
        if name not in ("PWD", "OLDPWD") and is_secret_name(name) and not value.startswith("/")
    ]


def redact_text(text: str, secrets: Iterable[str] = ()) -> str:
    """Hide what looks like a secret in a text, and the values in `secrets` wherever they turn up."""
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    return _redact_patterns(text)


@functools.lru_cache(maxsize=256)
def _redact_patterns(text: str) -> str:
    if "/" in text:
        text = _URL_CREDENTIALS.sub(HIDDEN + "@", text)
        text = _QUERY.sub(lambda match: (match[1] or match[2]) + HIDDEN, text)
    text = _KNOWN_TOKEN.sub(HIDDEN, _SCHEME_TOKEN.sub(rf"\1 {HIDDEN}", text))
    pieces, position = [], 0
    for match in _ASSIGNMENT.finditer(text):
        start, end = match.span("quoted" if match["quoted"] else "bare")
        if start >= position and is_secret_name(match["name"]):
            pieces += [text[position:start], HIDDEN]
            position = end
    return "".join([*pieces, text[position:]])


def redact(value: Any, secrets: Iterable[str] = ()) -> Any:
    """Return a copy of a JSON value without secrets."""
    if isinstance(value, str):
        return redact_text(value, secrets)
    if isinstance(value, dict):
        return {key: HIDDEN if is_secret_name(key) else redact(item, secrets) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item, secrets) for item in value]
    return value


def printable(line: str) -> str:
    """Escape what could move the cursor, reorder the text or fail to encode."""
    if line.isprintable():
        return line
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
