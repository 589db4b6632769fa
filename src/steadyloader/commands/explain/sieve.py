"""Keep the parts of a huge log that could matter, at the speed of a substring search."""

from __future__ import annotations

import functools
import string
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_BLOCK = 1 << 15
_HEAD_BLOCKS = 4
_TAIL_BLOCKS = 16
_LAST_BLOCKS_PER_ANCHOR = 2

# Letters only. Each clue that can start a finding holds one; the clues that qualify it lie nearby.
_ANCHORS = b"""
    brokenpipe exitcode spawnmain encounteredinworker dataloaderworker dataloadertimed workerloop
    pinmemory trygetdata shutdownworkers getitem fetchpy collate equalsize notresizable
    recursion stackoverflow pickle bootstrapping getattribute reinitializecuda initializationerror
    sharedmemory filetorch semlock nospaceleft openfiles ancdata filedescriptor
    allocatememory memoryerror badalloc oomkill outofmemory memorylimit pagingfile errorcode winerror
    childprocess forksafe forkcalled forkhandlers forkwascalled hasforked
    segmentationfault sigsegv sigabrt sigkill sighup buserror illegalinstruction coredumped fatalpython
    killed aborted terminated hangup keyboardinterrupt cancelled deathsignal gotsignal jobkilled
    operationtimeout timedoutwaiting crc signature readersfull undefinedsymbol steadyloader
    utilsdata numsamples daemonic afunix temporarydirectory pymp busynfs newthread threadcreat
    forsize shardsthan subfolders classfolder validfile emptyiterable sharedfile objectisnot
    dataloaderiter availableoncpu onearray collectivetimeout numshards nshards
""".split()
_LONGEST_ANCHOR = max(map(len, _ANCHORS))
_ALPHABET = string.ascii_lowercase.encode()
_LOWER = bytes.maketrans(_ALPHABET.upper(), _ALPHABET)
_NOT_LETTERS = bytes(set(range(256)) - set(string.ascii_letters.encode() + b"\r\n"))


class Excerpt(NamedTuple):
    """A stretch of the log that deserves a close reading."""

    first_line: int
    text: str


class _Block(NamedTuple):
    """A piece of the log's bytes, with its place in the whole."""

    position: int
    first_line: int
    data: bytes


def sift(chunks: Iterable[str]) -> list[Excerpt]:
    """Return the log's head, its tail, and the surroundings of each anchor's first and last appearances."""
    kept: list[_Block] = []
    tail: deque[_Block] = deque(maxlen=_TAIL_BLOCKS)
    first: dict[bytes, list[_Block]] = {}
    last: dict[bytes, deque[list[_Block]]] = {}
    around: list[_Block] = []
    letters = b""
    for block in _blocks(chunks):
        around.append(block)  # it follows the previous block, whoever holds that
        around = [tail[-1], block] if tail else [block]
        tail.append(block)
        if block.position < _HEAD_BLOCKS:
            kept.append(block)
        letters = letters[-_LONGEST_ANCHOR:] + _letters(block.data)
        for anchor in _anchors_in(letters):
            first.setdefault(anchor, around)
            last.setdefault(anchor, deque(maxlen=_LAST_BLOCKS_PER_ANCHOR)).append(around)
    for anchor, blocks in first.items():
        kept += [block for group in (blocks, *last[anchor]) for block in group]
    return _joined(sorted({*kept, *tail}))


def _letters(data: bytes) -> bytes:
    # Without their numbers most lines of a training log are repeats, which need no second search.
    return b"".join(dict.fromkeys(data.translate(_LOWER, _NOT_LETTERS).splitlines()))


def _anchors_in(letters: bytes) -> list[bytes]:
    alphabet = bytes(letter for letter in _ALPHABET if letter in letters)
    return [anchor for anchor in _spelt_with(alphabet) if anchor in letters]


@functools.lru_cache(maxsize=1024)
def _spelt_with(alphabet: bytes) -> list[bytes]:
    """Return the anchors that use only these letters.

    Text of few different letters is the slowest to search, and can hold few anchors.
    """
    return [anchor for anchor in _ANCHORS if not anchor.translate(None, alphabet)]


def _blocks(chunks: Iterable[str]) -> Iterator[_Block]:
    """Cut the log into blocks of UTF-8, each of which ends with a line unless that line is very long."""
    position, line, rest = 0, 1, b""
    for chunk in chunks:
        rest += chunk.encode()
        while len(rest) >= _BLOCK:
            end = rest.rfind(b"\n", _BLOCK // 2, _BLOCK) + 1 or _BLOCK
            yield _Block(position, line, rest[:end])
            position += 1
            line += rest.count(b"\n", 0, end)
            rest = rest[end:]
    yield _Block(position, line, rest)


def _joined(blocks: list[_Block]) -> list[Excerpt]:
    """Make one excerpt of each run of adjacent blocks."""
    runs: list[list[_Block]] = []
    for block in blocks:
        if runs and runs[-1][-1].position + 1 == block.position:
            runs[-1].append(block)
        else:
            runs.append([block])
    return [
        Excerpt(run[0].first_line, b"".join(block.data for block in run).decode(errors="replace"))
        for run in runs
    ]
