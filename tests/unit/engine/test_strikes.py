"""When a worker that keeps dying is replaced, investigated or given up."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steadyloader.engine.faults.strikes import MAX_FRUITLESS_DEATHS, Decision, Strikes
from steadyloader.forensics.evidence import Death, ExitReason, Stage, WorkerPosition

deaths = st.builds(
    Death,
    worker=st.just(0),
    pid=st.just(1),
    reason=st.sampled_from(ExitReason),
    position=st.builds(
        WorkerPosition,
        st.sampled_from([Stage.SAMPLE, Stage.IDLE]),
        st.just(1),
        st.integers(0, 2),
        st.just(False),
    ),
    facts=st.just({}),
    stack=st.just([]),
)


@given(st.lists(deaths, min_size=MAX_FRUITLESS_DEATHS, max_size=12))
def test_retries_are_bounded_and_only_a_repeat_is_investigated(sequence):
    strikes = Strikes()
    for count, death in enumerate(sequence, 1):
        decision = strikes.add(death)
        if count >= MAX_FRUITLESS_DEATHS:
            assert decision is not Decision.RETRY
        if decision is Decision.INVESTIGATE:
            own_doing = [
                d
                for d in sequence[:count]
                if d.position == death.position and d.reason is not ExitReason.SIGNALLED
            ]
            assert len(own_doing) >= 2 or death.reason is ExitReason.RUNAWAY
            assert death.reason is not ExitReason.SIGNALLED


@pytest.mark.parametrize(
    ("reason", "stage", "retries", "then"),
    [
        (ExitReason.RUNAWAY, Stage.SAMPLE, 0, Decision.INVESTIGATE),
        (ExitReason.CRASHED, Stage.SAMPLE, 1, Decision.INVESTIGATE),
        (ExitReason.EXITED, Stage.INIT, 1, Decision.INVESTIGATE),
        (ExitReason.DEADLOCKED, Stage.COLLATE, 1, Decision.INVESTIGATE),
        (ExitReason.KILLED, Stage.SAMPLE, 2, Decision.INVESTIGATE),
        # Before a worker has its handlers, a signal from outside looks like a crash.
        (ExitReason.CRASHED, Stage.STARTING, 2, Decision.INVESTIGATE),
        (ExitReason.KILLED, Stage.STARTING, MAX_FRUITLESS_DEATHS - 1, Decision.GIVE_UP),
        (ExitReason.SIGNALLED, Stage.SAMPLE, MAX_FRUITLESS_DEATHS - 1, Decision.GIVE_UP),
        (ExitReason.CRASHED, Stage.IDLE, MAX_FRUITLESS_DEATHS - 1, Decision.GIVE_UP),
        (ExitReason.FAST_FORWARD_TOO_SLOW, Stage.SAMPLE, 0, Decision.GIVE_UP),
    ],
)
def test_the_same_death_again_and_again(reason, stage, retries, then):
    death, strikes = Death(0, 1, reason, WorkerPosition(stage)), Strikes()
    assert [strikes.add(death) for _ in range(retries + 1)] == [Decision.RETRY] * retries + [then]
