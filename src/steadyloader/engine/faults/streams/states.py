"""How the state of a stream's worker moves on with each of its replies. No I/O."""

from __future__ import annotations

from ....forensics.evidence import Failure
from ...core.messages import Epoch
from ...protocol import Opened, Reply, dataset_state_in
from ...state.snapshots import StreamPosition, WorkerState


def state_after(state: WorkerState, reply: Reply, epoch: Epoch, age: float) -> WorkerState:
    """Return the state that a reply leaves its worker in.

    That keeps one of the dataset's own states which `age` seconds of work have followed.
    """
    step = reply.stream_step
    states = state.states | reply.changed_states if reply.changed_states else state.states
    if type(reply.content) is Opened:
        return state._replace(states=states, dataset_state=dataset_state_in(reply), resumption=None)
    if step is None:
        return ended(state._replace(states=states), epoch)._replace(dataset_state=dataset_state_in(reply))

    position, earlier = state.stream, state.earlier_stream
    if step.start_states is not None:  # this batch has opened the stream
        position = StreamPosition(*epoch, step.start_states)
        earlier = state.stream_before(epoch.number)
    assert position is not None
    has_failed = isinstance(reply.content, Failure)
    position = position.advanced(step, reply.fingerprint or (), states, has_failed, age)
    return WorkerState(states, None, None, position, earlier, None, step.saved)


def ended(state: WorkerState, epoch: Epoch) -> WorkerState:
    """Return the state of a worker that gives no more batches in this epoch."""
    outline = position_in(state, epoch).outline()._replace(ended=True)
    return WorkerState(state.states, stream=outline, earlier_stream=state.stream_before(epoch.number))


def position_in(state: WorkerState, epoch: Epoch) -> StreamPosition:
    """Return the worker's position, which is the epoch's start if it has answered nothing yet."""
    return state.stream_in(epoch.number) or StreamPosition(*epoch, start_states={})
