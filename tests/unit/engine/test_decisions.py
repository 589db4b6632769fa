"""The decisions of recovery that need no process, as tables."""

import dataclasses
import signal

import pytest

from steadyloader.diagnosis import checks
from steadyloader.engine.faults.experiments.runner import Load
from steadyloader.engine.faults.experiments.trials import Fault
from steadyloader.engine.faults.map_style.doubts import Takeover, doubt_about
from steadyloader.engine.faults.streams.attempts import Attempts, Circumstances
from steadyloader.engine.protocol import FetchOverrides, Reply
from steadyloader.engine.state.fingerprint import UNREADABLE
from steadyloader.engine.state.snapshots import ResumeFrom, StreamMark, StreamPosition, StreamState
from steadyloader.forensics.evidence import (
    Caught,
    Check,
    Death,
    ExitReason,
    Failure,
    FailureKind,
    Result,
    Stage,
    WorkerPosition,
)

START, STATE, STANDBY = ResumeFrom.START, ResumeFrom.STATE, ResumeFrom.STANDBY


def position(seconds, state_at=None, digest=7):
    """Return a stream's position after ten batches, with a state that was taken after `state_at` of them."""
    saved = () if state_at is None else (StreamState(b"", StreamMark(state_at), 0, {}),)
    return StreamPosition(0, None, {}, StreamMark(10, 10, digest), seconds, saved=saved)


@pytest.mark.parametrize(
    ("at", "is_planned", "ways"),
    [
        pytest.param(None, False, [START], id="no batch yet"),
        pytest.param(position(1), False, [START], id="no state"),
        pytest.param(position(1, state_at=5), False, [START, STATE], id="early"),
        pytest.param(position(100, state_at=5), False, [STATE, START], id="late"),
        pytest.param(position(1, state_at=5), True, [STATE, START], id="a resume"),
        pytest.param(position(100, state_at=9), False, [START], id="a state too new to check"),
        pytest.param(position(301, state_at=5), False, [STATE], id="too far to repeat"),
        pytest.param(position(301), False, [], id="too far, and no state"),
        pytest.param(position(1, state_at=5, digest=UNREADABLE), False, [], id="nothing to compare"),
    ],
)
def test_the_ways_of_bringing_a_stream_back_are_each_tried_once_and_in_order(at, is_planned, ways):
    attempts, tried = Attempts(), []
    while way := attempts.next_way(at, Circumstances(300, is_planned=is_planned)):
        assert way not in tried
        tried.append(way)
        attempts.failed[way] = "it differed"
    assert tried == ways


@pytest.mark.parametrize(
    ("seconds", "is_planned", "first"), [(1, False, STANDBY), (999, False, STANDBY), (1, True, STATE)]
)
def test_a_standby_comes_first_after_a_death(seconds, is_planned, first):
    circumstances = Circumstances(300, has_standby=True, is_planned=is_planned)
    assert Attempts().next_way(position(seconds, state_at=5), circumstances) is first


OTHER_AUGMENTATIONS = Check("differs", "the labels are the same")
OTHER_RECORDS = Check("differs", "nothing is the same", doubt="the labels differ")
TAKEN = checks.takes_from("a queue")


@pytest.mark.parametrize(
    ("takeover", "begins_differently", "doubt"),
    [
        (Takeover(checks.SAME_LAST_BATCH, True, True, "a queue"), None, ""),
        (Takeover(OTHER_AUGMENTATIONS), None, ""),
        (Takeover(OTHER_RECORDS), None, "the labels differ"),
        (Takeover(OTHER_AUGMENTATIONS, shared_source="a queue"), None, TAKEN),
        (Takeover(OTHER_AUGMENTATIONS, is_late=True), None, checks.HAS_THE_TRAINERS_DATASET),
        (Takeover(checks.NO_BATCH), None, ""),
        (Takeover(checks.NO_BATCH, shared_source="a queue"), None, ""),
        (Takeover(checks.NO_BATCH, was_interrupted=True, shared_source="a queue"), None, TAKEN),
        (Takeover(checks.NO_BATCH, was_interrupted=True), False, ""),
        (Takeover(checks.NO_BATCH, was_interrupted=True), True, checks.OTHER_FIRST_RECORDS),
    ],
)
def test_whether_an_epoch_goes_on_in_a_new_worker(takeover, begins_differently, doubt):
    def experiment():
        assert begins_differently is not None, "no experiment is needed here"
        return begins_differently

    assert doubt_about(takeover, experiment) == doubt


def crash_at(slot):
    return Death(0, 1, ExitReason.CRASHED, WorkerPosition(Stage.SAMPLE, 1, slot), signal.SIGSEGV)


def caught(type_name):
    return Caught(type_name, "", "", [], b"", is_ordinary=True)


def raised_at(slot, type_name):
    return Reply(1, Failure(FailureKind.RAISED, Stage.SAMPLE, slot, caught(type_name)))


LOADED = Reply(1, None)


@pytest.mark.parametrize(
    ("evidence", "outcome", "result"),
    [
        (crash_at(2), crash_at(2), Result.FAILS),
        (crash_at(2), LOADED, Result.LOADS),
        (crash_at(2), crash_at(3), Result.LOADS),
        (crash_at(2), raised_at(3, "OSError"), Result.LOADS),
        (crash_at(2), crash_at(1), Result.INCONCLUSIVE),
        (crash_at(2), raised_at(2, "OSError"), Result.INCONCLUSIVE),
        (crash_at(2), dataclasses.replace(crash_at(2), reason=ExitReason.TIMED_OUT), Result.INCONCLUSIVE),
        (crash_at(2), "the dataset does not pickle", Result.INCONCLUSIVE),
        (caught("OSError"), raised_at(2, "OSError"), Result.FAILS),
        (caught("OSError"), LOADED, Result.LOADS),
        (caught("OSError"), raised_at(2, "KeyError"), Result.INCONCLUSIVE),
        (caught("OSError"), crash_at(2), Result.INCONCLUSIVE),
    ],
)
def test_whether_an_experiment_has_brought_a_fault_about_again(evidence, outcome, result):
    fault = Fault(evidence, Load(b"", FetchOverrides(probing=True)))
    assert fault.judge(outcome, "a fork").result is result
