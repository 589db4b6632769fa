"""Undo what terminals, launchers, notebooks and pasting do to a log."""

from __future__ import annotations

import html
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from .sieve import Excerpt

CTRL_C = "^C"
EXCEPTION = re.compile(
    r"(?:(?:[\w*]{1,60}\.){0,8}[A-Z]\w{0,60}(?:Error|Exception|Interrupt|Iteration)|Exception)"
    r"(?::|$| {2,}Traceback)|[a-z_][\w.]{0,60}\.(?:[A-Z]\w{1,60}|error|timeout)(?::|$)|BadZip[Ff]ile:"
    r"|error: (?:OpenCV|\(-\d)"
)

_COLOUR = re.compile(
    r"(?:\x1b|\^\[|\\(?:033|x1b|u001b|e)|#033|[␛←\ufffd])\[[\d;?]{0,30}[A-Za-z]"
    r"|\x1b\][^\x07\x1b]{0,500}(?:\x07|\x1b\\)|\x1b\(B|\[\d{1,2}(?:;\d{1,3}){0,9}m|[\0\b\ufeff\u200b]"
)
_TYPOGRAPHY = str.maketrans(
    "\u2018\u2019\u201c\u201d\u2013\u2014\xa0\u202f\t\u2502\u2503", "''\"\"--" + " " * 5
)
_TIME = r"\d\d?:\d\d:\d\d(?:[.,]\d{1,9})?"
_PREFIX = re.compile(
    rf"""(?:\s*(?:
        > | `+ | \#\s | [-*+|]\s | </?(?:pre|code|p)>
      | [IWEF]\d{{4}}\ {_TIME}\ +\d+\ \S{{1,120}}\]                          # glog
      | \d{{2,4}}[-/]\d\d[-/]\d{{2,4}}[T\ _]{_TIME}(?:Z|\ ?[+-]\d\d:?\d\d|\ UTC)?:?
      | [A-Z][a-z]{{2}}\ +\d\d?\ {_TIME}(?:\ \S{{1,60}}\ [\w.-]{{1,40}}(?:\[\d+\])?:)?   # syslog
      | {_TIME}:? | \d+\.\d+s\ +\d+\b | \d{{1,4}}:\s                          # clocks, Kaggle, srun
      | \[(?!Errno|WinError|Previous)(?:[^\]]{{0,80}}\d[^\]]{{0,80}}|[A-Z]{{4,8}}|std(?:out|err))\]
        (?:<std(?:out|err)>)?:?
      | \([\w.\ ]{{0,60}}pid=\d+[^)]{{0,60}}\)                               # Ray
      | std(?:out|err)\ [FP]\ | [\w.-]{{1,60}}\ +\|\s                        # containers
      | (?:INFO|WARNING|DEBUG|ERROR|CRITICAL)\s | E\ {{3}}
      | (?:[a-z][\w.-]{{0,40}}\d|(?:\d{{1,3}}\.){{3}}\d{{1,3}}|[Rr]ank\ \d+):\s   # hosts
    )){{0,12}}\s*""",
    re.VERBOSE,
)
_BAR = re.compile(
    r"\d{1,3}%\s?\|[^|]{0,300}\|\s?(?:[\d.]+\w?/[\d.?]+\w?)?"
    r"(?:\s?\[[\d:]+<[\d:?]+(?:,[^\]]{0,300}\]|,\s*[\d.?]*\w{0,5}/(?:s|it))?)?"
    r"|\b\d{1,12}it \[[\d:]+,[^\]]{0,300}\]|[━╸╺]{5,}(?: +\d+[%/]\d*)?"
)
_BAR_TITLE = re.compile(r"(?:^|(?<=[.\]]))[\w ()/\[\]-]{0,40}:\s*$")
# Where a line break was escaped or lost, or another process wrote into the middle of a line.
_BREAK = re.compile(
    r"""\\n(?=\s|["']|$|[A-Z]\w{1,40}Error|Traceback)|<br\s?/?>|[\x85\u2028]"""
    r"""|(?<=[\s)])(?=File\ "|raise\ [A-Z]\w{1,40}\(|[A-Z]\w{1,40}Error:\ |KeyboardInterrupt$)"""
)
# Colab and VS Code turn the file and the line number of each frame into links.
_LINK = re.compile(r"\[([^][]{1,300})\]\((?:https://localhost|vscode-|file:|https://vscode-)[^)]{0,600}\)")
_NUMBERED = re.compile(r"(?P<arrow>-*>|[❱→])?\s*(?P<number>\d{1,6})(?:\s+|$)")
_HOLDS_A_MESSAGE = re.compile(r"raise [\w.]+(?:\(|$| from )|assert |(?:warnings\.warn|print)\(")
_FRAME = re.compile(r"File |Traceback |During handling|The above exception|\S+\.py[: ]")
_LONGEST_WRAP = 3


class Line(NamedTuple):
    """One line of a log, with its prefix set apart."""

    number: int
    text: str
    """What the program itself wrote."""
    prefix: str = ""


def clean(excerpt: Excerpt) -> list[Line]:
    """Return what the programs themselves wrote. One line of the file may give several lines, or none."""
    separator = "\n" if "\n" in excerpt.text or _BAR.search(excerpt.text) else "\r"
    lines = [
        line
        for number, written in enumerate(excerpt.text.split(separator), excerpt.first_line)
        for line in _parts(number, written)
    ]
    kept = list(_without_messages_in_code(_without_listings(lines)))
    if not kept and lines and lines[0].text.startswith("raise "):
        # A paste that holds nothing but a `raise` was made because it ran.
        return lines[:_LONGEST_WRAP]
    return kept


def _parts(number: int, written: str) -> Iterator[Line]:
    """Yield the messages in one line of the file, without colours, escapes and progress bars."""
    if written.startswith('{"'):
        written = _from_json(written)
    written = _COLOUR.sub("", written)
    if "](" in written:
        written = _LINK.sub(r"\1", written)
    if "&" in written:
        written = html.unescape(re.sub(r"&(?!(?:[a-z]{2,6}|#\w{1,6});)", "&amp;", written))
    if "\\_" in written and not re.search(r"\\\w(?<!_)", written):  # Markdown's escapes, not a Windows path
        written = written.replace("\\_", "_")
    for drawn in re.findall("[^\r\n]+", written.translate(_TYPOGRAPHY)):
        *before_bars, rest = _BAR.split(drawn)
        for stretch in (*map(_without_title, before_bars), rest):
            yield from _messages(number, stretch)


def _without_title(text: str) -> str:
    """Remove a progress bar's title from the end of the text that comes before the bar."""
    return text[:-80] + _BAR_TITLE.sub("", text[-80:])


def _messages(number: int, text: str) -> Iterator[Line]:
    """Set the prefix apart, and split the rest where a line break was lost."""
    found = _PREFIX.match(text)
    prefix = found[0] if found else ""
    text = text[len(prefix) :].rstrip(" `")
    if text.startswith(CTRL_C) or text.endswith(CTRL_C):
        yield Line(number, CTRL_C)
        text = text.replace(CTRL_C, "")
    for part in filter(None, map(str.strip, _BREAK.split(text))):
        yield Line(number, part, prefix)


def _from_json(written: str) -> str:
    """Take a line out of the JSON object in which Docker or a log service has wrapped it."""
    try:
        record = json.loads(written)
    except (ValueError, RecursionError):
        return written
    texts = (record.get(key) for key in ("log", "message", "msg", "textPayload"))
    return next((text for text in texts if isinstance(text, str)), written)


def _without_listings(lines: list[Line]) -> Iterator[Line]:
    """Drop the code that notebooks and rich show around each frame, except the marked line, which ran."""
    numbered = [(index, found) for index, line in enumerate(lines) if (found := _NUMBERED.match(line.text))]
    listed: set[int] = set()
    for position, (index, found) in enumerate(numbered):
        for later, other in numbered[position + 1 : position + 3]:
            if int(other["number"]) == int(found["number"]) + 1 and later - index <= _LONGEST_WRAP:
                wrapped = [i for i in range(index + 1, later) if not _starts_afresh(lines[i].text)]
                listed.update([index, *wrapped, later])
    marked = {index: found.end() for index, found in numbered if found["arrow"]}
    for index, line in enumerate(lines):
        if index in marked:
            yield line._replace(text=line.text[marked[index] :])
        elif index not in listed or _is_numbered_output(line.text):
            yield line


def _is_numbered_output(text: str) -> bool:
    """Say whether this is a traceback's own line with a number before it, as some viewers show a log."""
    found = _NUMBERED.match(text)
    return bool(found and _starts_afresh(text[found.end() :]))


def _without_messages_in_code(lines: Iterator[Line]) -> Iterator[Line]:
    """Drop source lines such as `raise Error("...")`, even wrapped. Their text is no sign that they ran."""
    code: list[str] = []
    for line in lines:
        if _HOLDS_A_MESSAGE.match(line.text):
            code = [line.text]
        elif code and len(code) <= _LONGEST_WRAP and _continues("".join(code), line.text):
            code.append(line.text)
        else:
            code = []
            yield line


def _continues(code: str, text: str) -> bool:
    """Say whether the text goes on with a string of that code, or starts another."""
    in_string = re.search("[\"']", re.sub("\"[^\"]*\"|'[^']*'", "", code))
    return not _starts_afresh(text) and bool(in_string or text.startswith(('"', "'", 'f"', "f'")))


def _starts_afresh(text: str) -> bool:
    return bool(EXCEPTION.match(text) or _FRAME.match(text))
