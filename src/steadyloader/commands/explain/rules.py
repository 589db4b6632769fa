"""The parts of a table that leads from a traceback to its suspects.

A table is a sequence of `Rule`s, and the first whose conditions all hold decides.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ...forensics.clues import Clue
from ...report.incident import Confidence
from .advice import Advice
from .lead import Lead
from .tracebacks import Stage, Traceback
from .transcript import Hit

Condition = Callable[[Traceback], object]
"""A test of a traceback, which holds if its result is true."""
Outcome = Callable[[Traceback], list[Lead]]
Evidence = Callable[[Traceback], Sequence[Hit]]
"""A function that chooses the lines to quote."""


class Rule(NamedTuple):
    """One row of a table. Without conditions it always applies."""

    when: Sequence[Condition]
    then: Outcome


class Suspect(NamedTuple):
    """A cause that a rule names."""

    cause: str
    reason: str | Callable[[Traceback], str]
    confidence: Confidence = "possible"
    advice: Advice | None = None
    only_if: Sequence[Condition] = ()


def decide(table: Iterable[Rule], traceback: Traceback) -> list[Lead]:
    """Return the leads of the first rule that applies, or none if no rule does."""
    for rule in table:
        if _all_hold(rule.when, traceback):
            return rule.then(traceback)
    return []


def _all_hold(conditions: Iterable[Condition], traceback: Traceback) -> bool:
    return all(condition(traceback) for condition in conditions)


# Conditions


def says(*clues: Clue) -> Condition:
    """Return the condition that an error's message has one of these wordings."""
    return lambda traceback: any(map(traceback.says, clues))


def shows(clue: Clue) -> Condition:
    """Return the condition that the clue is somewhere in the traceback, frames included."""
    return lambda traceback: traceback.find(clue)


def at(*stages: Stage) -> Condition:
    """Return the condition that the error came at one of these stages."""
    return lambda traceback: traceback.stage in stages


def unless(condition: Condition) -> Condition:
    """Return the opposite of a condition."""
    return lambda traceback: not condition(traceback)


def in_worker(traceback: Traceback) -> bool:
    return traceback.in_worker


def is_cut_short(traceback: Traceback) -> bool:
    """Say whether the log stops before the error's own line."""
    return not traceback.errors


# Outcomes


def with_message(clue: Clue) -> Evidence:
    """Return a choice of lines that adds the place where the error says this."""
    return lambda traceback: [*traceback.evidence, traceback.says(clue)[-1]]


def blame(*suspects: Suspect, quote: Evidence = lambda traceback: traceback.evidence) -> Outcome:
    """Return the outcome that names these suspects, best first."""

    def outcome(traceback: Traceback) -> list[Lead]:
        hits = quote(traceback)
        leads = []
        for suspect in suspects:
            if not _all_hold(suspect.only_if, traceback):
                continue
            reason = suspect.reason
            if callable(reason):
                reason = reason(traceback)
            leads.append(Lead(suspect.cause, suspect.confidence, reason, hits, suspect.advice))
        return leads

    return outcome
