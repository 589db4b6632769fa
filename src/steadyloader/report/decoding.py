"""Read a file that a user gives us as text, however it was saved."""

from __future__ import annotations

import io
import json


def as_text(stream: io.BufferedReader, newline: str | None = None) -> io.TextIOWrapper:
    """Wrap a stream of UTF-8, UTF-16 or UTF-32. A byte that does not fit becomes U+FFFD.

    `newline` is as for `open`, so by default a line may end in LF, CRLF or CR.
    """
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek()), "replace", newline)
