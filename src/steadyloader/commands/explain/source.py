"""Open what `explain` is given as text. It may be gzipped, cut short or rotated, and of any size."""

from __future__ import annotations

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from typing import Any

from ...report.decoding import as_text

_CHUNK = 1 << 16
_GZIP_MAGIC = b"\x1f\x8b"
# Log rotation leaves runs of NULs, and torch writes one after the line end of each crash notice.
_NULS_OF_TEXT = re.compile(r"\0{16,}|\n\0")
_NULS_BEFORE_TEXT = re.compile(rb"\A(?:\0{4,}|\0+(?=[^\0\xfe][^\0]))")
_CONTROL = re.compile(r"[\0-\x06\x10-\x1a\x1c-\x1f\x7f]")
_MOST_CONTROLS = 0.04
_IS_BINARY = "is binary, not a log: give plain or gzipped text"


class NotText(ValueError):
    """The input cannot be read as a log.

    Its message completes a sentence that starts with the input's name.
    """


class Text:
    """An input's text, which can be read once: either in chunks or in lines."""

    def __init__(self, stream: io.BufferedReader) -> None:
        """Read the input's opening, and raise NotText if it is binary, empty or a damaged gzip file."""
        if stream.peek(2).startswith(_GZIP_MAGIC):
            chunks = _unzipped(stream)
        else:
            chunks = iter(lambda: stream.read(_CHUNK), b"")
        # Line ends stay as they are, since a progress bar's carriage return starts no new line.
        self._rest = as_text(io.BufferedReader(_Stream(_past_nuls(chunks)), _CHUNK), newline="")
        self.opening = self._rest.read(_CHUNK)
        """Enough of the start to tell what kind of text it is."""
        if _is_binary(self.opening):
            raise NotText(_IS_BINARY)
        if not self.opening.strip():
            raise NotText("is empty")

    def chunks(self) -> Iterator[str]:
        """Yield the whole text in pieces of a bounded size, however long its lines are."""
        yield self.opening
        while chunk := self._rest.read(_CHUNK):
            yield chunk

    def lines(self) -> Iterator[str]:
        """Yield the whole text, line by line."""
        yield from io.StringIO(self.opening + self._rest.readline(), newline="")
        yield from self._rest


class _Stream(io.RawIOBase):
    """A readable stream of the bytes that an iterator yields."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._unread = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread or next(self._chunks, b"")
        size = min(len(buffer), len(data))
        buffer[:size] = data[:size]
        self._unread = data[size:]
        return size


def _unzipped(stream: io.BufferedReader) -> Iterator[bytes]:
    """Yield as much of a gzip file as can be read. The log of a job that was killed ends abruptly."""
    started = False
    try:
        with gzip.GzipFile(fileobj=stream) as file:
            while chunk := file.read1(_CHUNK):
                started = True
                yield chunk
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        if not started:
            raise NotText(f"is a damaged gzip file ({error})") from None


def _past_nuls(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Leave out the NULs with which a rotated log starts, as does one that was cut after a crash notice."""
    is_empty = True
    for chunk in chunks:
        is_empty = False
        if any(chunk):
            yield _NULS_BEFORE_TEXT.sub(b"", chunk)
            yield from chunks
            return
    if not is_empty:
        raise NotText(_IS_BINARY)


def _is_binary(opening: str) -> bool:
    text = _NULS_OF_TEXT.sub("", opening)
    return len(_CONTROL.findall(text)) > max(1, _MOST_CONTROLS * len(text))
