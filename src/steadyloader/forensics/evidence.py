"""Plain records of what was observed."""

from __future__ import annotations

import enum
import itertools
import os
import re
import signal
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from ..system import ntstatus

_INTERPRETER = re.compile(r"(lib)?python\d")


class Stage(enum.IntEnum):
    """What a worker is doing."""

    STARTING = 0
    INIT = 1
    IDLE = 2
    OPENING = 3
    SAMPLE = 4
    BATCH = 5
    COLLATE = 6
    PACK = 7
    WAITING = 8
    EXITING = 9
    SAVING = 10

    @property
    def activity(self) -> str:
        return (
            "starting",
            "running worker_init_fn",
            "idle",
            "running the dataset's __iter__",
            "loading a sample",
            "running the dataset's __getitems__",
            "running the collate function",
            "pickling a batch",
            "waiting to try again",
            "exiting",
            "running state_dict(), which steadyloader calls between batches",
        )[self]


CHECKING = -2


class WorkerPosition(NamedTuple):
    """What a worker is doing, and on which sample of which batch."""

    stage: Stage
    serial: int = -1
    """The batch's serial number, or CHECKING while a replacement makes an earlier one again."""
    slot: int = 0
    """The sample's position in its batch, or in its worker's stream."""
    fast_forwarding: bool = False


class Draws(NamedTuple):
    """The random state in which a sample was loaded."""

    states: dict[str, bytes]
    """The state of each generator. One that is left out is as the worker's seed left it, or was not used."""
    after: tuple[int, ...] = ()
    """The slots that were loaded between those states and the sample."""
    stream: tuple[int, int] | None = None
    """How many batches of the stream came before the sample's, and their digest."""


class Frame(NamedTuple):
    """One frame of a Python stack."""

    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Variable:
    """A local variable, before it is decided how much of it to show. JSON cannot hold one by mistake."""

    outline: str
    """The value's type and size."""
    shown: str | None = field(default=None, repr=False)
    """The value, redacted; None if it cannot be printed."""
    text: str | None = field(default=None, repr=False)
    """The string itself, if it is one."""
    is_harmless: bool = False
    """Whether it is a number, or is known to name a file or a record."""
    members: dict[str, Variable] = field(default_factory=dict, repr=False)
    """The strings in the value, if it is a dict."""


def bounded(stack: list[Frame]) -> list[Frame]:
    """Return as much of a stack as a report keeps: its innermost 50 frames and its outermost 10."""
    return stack if len(stack) <= 60 else stack[:50] + stack[-10:]


@dataclass(frozen=True)
class Caught:
    """An exception, in a form that can cross processes."""

    type_name: str
    message: str
    traceback: str
    stack: list[Frame]
    """The frames, innermost first."""
    pickled_type: bytes
    is_ordinary: bool
    """Whether it is an Exception other than StopIteration."""
    cause: str | None = None
    """The cause, if the exception alone shows that no sample is to blame."""
    facts: dict[str, Any] = field(default_factory=dict)
    cycle: list[Frame] = field(default_factory=list)
    """The functions that repeat, if the dataset retries without end."""
    swallowed: Caught | None = None

    def with_files(self, opened: Sequence[str]) -> Caught:
        """Return a copy that names these files as open, unless the error has its own list of them."""
        return replace(self, facts={"open_files": list(opened)} | self.facts) if opened else self

    @property
    def signature(self) -> Hashable:
        """A key that is equal for errors of one type from one place."""
        return self.type_name, tuple(self.stack[:5])

    def as_evidence(self) -> dict[str, Any]:
        return {"error": {"type": self.type_name, "message": self.message[:2000]}, **self.facts}


class ExitReason(enum.Enum):
    """How a worker came to its end."""

    CRASHED = enum.auto()
    EXITED = enum.auto()
    KILLED = enum.auto()
    """It was killed by a signal that does not tell who sent it."""
    SIGNALLED = enum.auto()
    """It was sent a signal that certainly came from another process."""
    OUT_OF_MEMORY = enum.auto()
    DEADLOCKED = enum.auto()
    TIMED_OUT = enum.auto()
    RUNAWAY = enum.auto()
    FAST_FORWARD_TOO_SLOW = enum.auto()
    NEVER_STARTED = enum.auto()


@dataclass(frozen=True)
class Death:
    """The end of one worker process, with the evidence that it left."""

    worker: int
    pid: int | None
    reason: ExitReason
    position: WorkerPosition
    signal: int | None = None
    """The signal, or on Windows the exception's code."""
    exit_code: int | None = None
    stack: list[Frame] = field(default_factory=list)
    """The Python frames, innermost first."""
    facts: dict[str, Any] = field(default_factory=dict)
    cause: str | None = None
    """The cause, if the evidence alone shows that no sample is to blame."""
    lifetime: float = 0

    @property
    def signal_name(self) -> str | None:
        if self.signal is None:
            return None
        if ntstatus.is_an_exception(self.signal):
            return ntstatus.exception_name(self.signal)
        try:
            return signal.Signals(self.signal).name
        except ValueError:
            return f"signal {self.signal}"

    @property
    def signature(self) -> Hashable:
        """A key that is equal for deaths with the same stack.

        A timeout lands on any line of the innermost loop, so that line is left out.
        """
        python = self.stack[:5]
        if self._was_on_the_move:
            python = [frame._replace(line=0) for frame in python[:1]] + python[1:]
        return self.reason, self.position.stage, self.signal, self.exit_code, tuple(python), self.native_site

    @property
    def native_site(self) -> tuple[tuple[str, str], ...]:
        """The frames from the blamed library out to the interpreter. Empty if there are none to go by."""
        if self._was_on_the_move:
            return ()
        frames = (
            (os.path.basename(frame["library"]), str(frame["function"] or frame["address"]))
            for frame in self.facts.get("native_stack", ())
            if frame["library"]
        )
        site = list(itertools.dropwhile(lambda frame: frame[0] != self.facts.get("library"), frames))
        # The interpreter's own frames vary as it warms up, and a recursion's with its depth.
        beneath = itertools.takewhile(lambda frame: not frame[1].startswith("_PyEval_EvalFrame"), site[1:])
        past_c_api = itertools.dropwhile(lambda frame: _INTERPRETER.match(frame[0]), beneath)
        callers = itertools.takewhile(lambda frame: not _INTERPRETER.match(frame[0]), past_c_api)
        return tuple(dict.fromkeys((*site[:1], *callers)))

    @property
    def _was_on_the_move(self) -> bool:
        return self.reason is ExitReason.TIMED_OUT and not self.facts.get("on_a_lock")

    def is_like(self, other: Death) -> bool:
        """Say whether two deaths agree in position, in reason, and in whether they were on a lock.

        A cold start that overruns the timeout is not the deadlock that it was meant to reproduce.
        """
        ways = [(death.position, death.reason, death.facts.get("on_a_lock")) for death in (self, other)]
        return ways[0] == ways[1]

    def as_evidence(self) -> dict[str, Any]:
        evidence = {
            "stage": self.position.stage.name.lower(),
            "python_stack": [f._asdict() for f in bounded(self.stack)],
        }
        return evidence | ({} if self.exit_code is None else {"exit_code": self.exit_code}) | self.facts


class Result(enum.Enum):
    """What an experiment showed."""

    LOADS = enum.auto()
    FAILS = enum.auto()
    INCONCLUSIVE = enum.auto()


class Trial(NamedTuple):
    """One experiment."""

    result: Result
    account: str = ""
    """What was tried and what came of it, for the report."""
    reused: bool = False
    draws: Draws | None = None
    witness: tuple[Any, ...] = ()
    """The key of another sample that loaded."""
    is_sporadic: bool = False
    """Whether it had loaded, in the same way, before it failed."""


NOT_TRIED = Trial(Result.INCONCLUSIVE)


class FailureKind(enum.Enum):
    """The ways in which a living worker can fail to make a batch."""

    RAISED = enum.auto()
    NOTHING_LOADS = enum.auto()
    DIVERGED = enum.auto()
    """The worker could not find its predecessor's place in the stream."""
    INTERRUPTED = enum.auto()
    """A storage error has ended its stream, or may have damaged it. A new worker may get further."""
    STALE = enum.auto()
    """Its dataset would begin this epoch at a state that it was given in the last."""


@dataclass(frozen=True)
class Failure:
    """Why a living worker could not produce a batch."""

    kind: FailureKind
    stage: Stage
    slot: int | None
    error: Caught | None
    count: int = 0
    """How many other samples failed too, or the batch at which the stream was found to differ."""
    draws: Draws | None = None
    parts: tuple[str, ...] = ()
    """The parts of that batch that differ, or the sign of the damage that a storage error has done."""


class Check(NamedTuple):
    """Whether a replacement was found to make the same batches as the worker before it."""

    outcome: Literal["verified", "differs", "unchecked"]
    account: str
    """What was compared and what that means for training, or why nothing could be."""
    parts: tuple[str, ...] = ()
    doubt: str = ""
    """Why the new worker may not load the right records. Empty if nothing speaks against it."""

    def as_evidence(self) -> dict[str, Any]:
        parts = {"differing_parts": list(self.parts)} if self.parts else {}
        return {"recovery": self.outcome, "recovery_note": self.account, **parts}
