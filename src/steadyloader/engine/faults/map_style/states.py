"""How a map-style worker's state moves on with each of its replies. No I/O."""

from __future__ import annotations

from ...core.schedule import Task
from ...protocol import FirstUse, Reply, Witnessed, dataset_state_in
from ...state.snapshots import FirstUses, MadeBatch, Witness, WorkerState, with_witness


def state_after(state: WorkerState, task: Task, reply: Reply, epoch: int) -> WorkerState:
    """Return the state that a reply leaves its worker in. Only a whole batch can serve a later check."""
    before, last, first_uses, _, _, _, dataset_state, witnesses = state
    states = before | reply.changed_states if reply.changed_states else before
    if reply.fingerprint is not None:
        for notice in reply.notices:
            if type(notice) is FirstUse:
                before = notice.states_before or before
                indices, after_first = first_uses or ((), states)
                first_uses = FirstUses((*indices, task.index), after_first)
            elif type(notice) is Witnessed:
                witness = Witness(epoch, task.index, before, notice.samples, dataset_state, task.seed)
                witnesses = with_witness(witnesses, witness)
        last = MadeBatch(epoch, task.index, before, reply.fingerprint, dataset_state, task.seed)
    if reply.notices:
        dataset_state = dataset_state_in(reply) or dataset_state
    return WorkerState(states, last, first_uses, None, None, None, dataset_state, witnesses)
