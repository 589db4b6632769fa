"""Run the rules over a log, and rank what they find."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, get_args

from ...forensics import wordings as said
from ...forensics.clues import Clue, squash
from ...report.catalogue import CAUSES, fix_for
from ...report.incident import Confidence
from . import bystanders, deaths, frames, memory, messages, raised, setup_errors, stages, stalls
from .cleaning import clean
from .cut_off import may_hide_the_loader
from .lead import Lead, ends
from .next_steps import Step, next_step
from .parsing import parse
from .quoting import Quote, quote
from .sieve import Excerpt
from .signals import BUS, KILL
from .tracebacks import Stage, Traceback, Tracebacks
from .transcript import Transcript

_CONFIDENCES: tuple[Confidence, ...] = get_args(Confidence)
# A failure sets off the symptoms that come after it here, so the first one present is the one to explain.
_SYMPTOMS = (
    deaths.worker_crash,
    deaths.trainer_crash,
    stalls.told_to_stop,
    deaths.worker_killed,
    stalls.loader_waits,
    deaths.trainer_killed,
    stalls.ranks_wait,
    deaths.trainer_abort,
    deaths.terminated,
    bystanders.lost_semaphore,
    deaths.worker_gone,
    stalls.interrupted,
    bystanders.guesses,
)
_OWN_VERDICT = Clue(line=r"\[[a-z\s-]{7,32},[a-z\s]{7,14}\]")
_OWN_VERDICTS = {squash(cause + level): (cause, level) for cause in CAUSES for level in _CONFIDENCES}
_LONGEST_OWN_REPORT = 40


class Finding(NamedTuple):
    """A cause that fits the log, with the lines that show it."""

    cause: str
    confidence: Confidence
    reason: str
    lines: list[Quote]
    summary: str
    fix: str
    wrong_advice: str
    step: Step


class Place(NamedTuple):
    """Where a traceback through torch's loader shows its error to have come, whatever the cause."""

    stage: Stage
    in_worker: bool
    worker: int | None
    error: Quote | None
    """The error's own line; None if the paste stops before it."""


class Bystander(NamedTuple):
    """A line that looks alarming but is not the cause."""

    line: Quote
    reason: str


class Explanation(NamedTuple):
    """All that `explain` has to say about one log."""

    findings: list[Finding]
    """The findings, best first."""
    bystanders: list[Bystander]
    other_error: Quote | None
    """The last exception of a log in which nothing points to the loader."""
    place: Place | None


def explain(excerpts: Iterable[Excerpt]) -> Explanation:
    """Return what these parts of a log show."""
    log = Transcript([line for excerpt in excerpts for line in clean(excerpt)])
    tracebacks = parse(log)
    leads = _ranked(_own_verdicts(log) or _leads(log, tracebacks))
    findings = [_finding(log, lead) for lead in leads]
    others = [Bystander(quote(log, [hit])[0], why) for hit, why in bystanders.find(log, leads)]
    other_error = None if leads else _last_error_of_its_own(log)
    return Explanation(findings, sorted(others), other_error, _place(tracebacks.through_loader))


def _finding(log: Transcript, lead: Lead) -> Finding:
    """Put a lead into the catalogue's words for its cause, or into those of its own advice."""
    cause, is_windows = CAUSES[lead.cause], bool(log.find(said.ON_WINDOWS))
    finding = Finding(
        lead.cause,
        lead.confidence,
        lead.reason,
        quote(log, lead.hits),
        summary=cause.meaning,
        fix=fix_for(cause.id, is_windows),
        wrong_advice=cause.wrong_advice,
        step=next_step(lead.cause, is_windows),
    )
    if not lead.advice:
        return finding
    if lead.advice.summary:
        # With another summary, the catalogue's warning would be about something else.
        finding = finding._replace(summary=lead.advice.summary, wrong_advice="")
    return finding._replace(fix=lead.advice.fix, step=lead.advice.step or finding.step)


def _place(traceback: Traceback | None) -> Place | None:
    if traceback is None:
        return None
    quotes = quote(traceback.log, traceback.errors)
    return Place(traceback.stage, traceback.in_worker, traceback.worker, quotes[0] if quotes else None)


def _last_error_of_its_own(log: Transcript) -> Quote | None:
    """Quote the last exception that does not merely follow from a failure elsewhere."""
    effects = (said.LAUNCHER_ERROR, said.WORKER_SIGNALLED, said.WORKER_GONE, said.NFS_BUSY)
    for error in reversed(log.exceptions):
        if not log.within(error, *effects):
            return quote(log, [error])[-1]
    return None


def _leads(log: Transcript, tracebacks: Tracebacks) -> list[Lead]:
    """Return the leads of a log that may be a training job's, and none for any other."""
    if log.find(said.TRAINING) or log.find(frames.THROUGH_LOADER):
        return _by_the_rules(log, tracebacks)
    if not log.find(frames.ANY):
        return _by_the_rules(log, tracebacks) if log.is_excerpt else []
    leads = _by_the_rules(log, tracebacks) if may_hide_the_loader(log) else []
    return [lead._replace(confidence="possible") for lead in leads]  # nothing shows that a loader ran


def _by_the_rules(log: Transcript, tracebacks: Tracebacks) -> list[Lead]:
    """Run the rules, from those that read a message down to those that have only a stage to go by."""
    leads = [*messages.leads(log), *memory.leads(log), *setup_errors.leads(log)]
    explained = [hit for lead in leads for hit in lead.hits]
    if errors := raised.leads(tracebacks, explained):
        leads += errors
        leads += deaths.worker_crash(log) or deaths.worker_killed(log)
    elif all(lead.confidence == "possible" for lead in leads):
        leads = _with_debugger(log, leads + _of_first_symptom(log))
    # Last, since it is often harmless and so must not hide another failure.
    if hits := log.find(said.WRONG_PARENT):
        reason = "A process tried to stop workers that were not its own."
        leads.append(Lead("inherited-iterator", "proved", reason, hits[:1]))
    if not leads and tracebacks.through_loader:
        leads = stages.leads(tracebacks.through_loader)
    return leads or setup_errors.busy_temporary_folder(log) or setup_errors.idle_workers(log)


def _of_first_symptom(log: Transcript) -> list[Lead]:
    for rule in _SYMPTOMS:
        if leads := rule(log):
            return leads
    return []


def _with_debugger(log: Transcript, leads: list[Lead]) -> list[Lead]:
    """Add a debugger to the suspects, if the job ran under one.

    Every traceback of a debugged program starts in the debugger; only its tracing code is a real sign.
    """
    if not log.find(frames.DEBUGGER) and not log.find(frames.DEBUGGER_AT_WORK):
        return leads
    vague = log.find(said.WORKER_GONE) or log.find(said.WORKER_SIGNALLED) or log.find(frames.WAITING)
    if not (failure := ends(vague or log.find(frames.WORKER_LOOP))):
        return leads
    if busy := log.find(frames.DEBUGGER_AT_WORK):
        reason = "The debugger's own code is in the failing stack."
        return [Lead("debugger-interference", "likely", reason, [busy[0], *failure]), *leads]
    hits = [log.find(frames.DEBUGGER)[0], *failure]
    debugged = Lead("debugger-interference", "possible", "The job ran under a debugger.", hits)
    if log.find(KILL.in_worker) or log.find(BUS.in_worker):  # these point to the machine
        return [*leads, debugged]
    return [debugged, *leads]


def _own_verdicts(log: Transcript) -> list[Lead]:
    """Return the verdicts that steadyloader printed during the run, and the leads of what follows the last.

    Its reports rest on experiments, so their lines are not judged again.
    """
    leads = []
    for hit in reversed(log.find(_OWN_VERDICT)):
        if known := _OWN_VERDICTS.get(squash(hit.text)):
            cause, confidence = known
            leads.append(Lead(cause, confidence, "steadyloader reported this during the run.", [hit]))
    if not leads:
        return []
    later = leads[0].hits[0].lines.stop + _LONGEST_OWN_REPORT
    rest = Transcript(log.lines[later:])
    return [*_shifted(_leads(rest, parse(rest)), log, later), *leads]


def _shifted(leads: Sequence[Lead], log: Transcript, lines: int) -> list[Lead]:
    """Move leads that were found in the log without its first `lines` lines to their places in the whole."""
    return [
        lead._replace(hits=[log.whole_line(index + lines) for hit in lead.hits for index in hit.lines])
        for lead in leads
    ]


def _ranked(leads: Sequence[Lead]) -> list[Lead]:
    """Sort the leads by confidence and then in the order of the rules, and keep the best of each cause."""
    best: dict[str, Lead] = {}
    for lead in sorted(leads, key=lambda lead: _CONFIDENCES.index(lead.confidence)):
        best.setdefault(lead.cause, lead)
    return list(best.values())
