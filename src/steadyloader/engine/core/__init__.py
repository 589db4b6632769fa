"""The engine's one loop. It knows nothing of torch, of the operating system or of diagnosis.

Read `supervisor.py` first. `schedule.py` is its only record, `messages.py` is what it hears and does, and
`backend.py` and `policies.py` are what it is given.

                 pull                 start, send, dismiss
    Indices ◄─────────── Supervisor ───────────────────────► Backend ══ workers
                          │  ▲   ▲ ◄───────────────────────
               assign,    │  │   │          events
               settle,    │  │   └────── actions ──┐
               hand over  ▼  │                     │
                        Schedule ···· is read by ► FaultPolicy, Scaling, ReadAhead
                          │
                          ▼
              Listeners, and the loop that called `next()`

All of it runs on the thread that calls `iter()`, `next()` or `close()`, and only during that call. So an
error always comes from one of those, and a worker that dies in a training step is noticed after that step.

A batch
-------
1. The supervisor pulls an index. The schedule makes it a `Task` with a new serial number, and puts it in the
   queue of the worker whose turn it is. The supervisor sends it to that worker.
2. The worker's reply names the serial number, and carries the batch and the worker's *state* after it: its
   random generators, and its place in its stream. The backend gives that as a `Replied` event.
3. The fault policy answers with `Settle`. The task now has its `Answer`, and the queue has the new state.
4. When the task is the oldest (or, with `in_order=False`, the oldest that has an answer), `next()` pulls one
   more index, takes the task off the schedule, and returns its batch. A checkpoint moves on only then.

A crash
-------
1. The backend gives the replies that the worker had finished, and then `Died`, with the evidence. The worker
   is gone, but its queue is not: that still has the unanswered tasks, and the state after the last answer.
2. At a first death the fault policy usually does nothing. The queue now has tasks and no worker, so the
   supervisor asks about that with `Vacant`, and the policy answers with `Start`.
3. The new worker begins from the queue's state, and is sent the unanswered tasks again. It first makes its
   predecessor's last batch again, and says in its first reply whether that was the same. If the policy is
   satisfied it settles the task and reports the death. If not, it settles the task with an error.
4. If workers die in the same place again, the policy runs experiments in throwaway processes, while the
   supervisor waits for its decision. It may `Amend` the task, so that the next worker leaves the guilty
   sample out. Otherwise it settles the task with an error.
5. An error waits for its task's turn, like a batch. `FaultPolicy.account_for` then raises it, and a later
   `next()` goes on with the following task.

What does not work
------------------
- A thread that watches the workers could replace one sooner. But it would fork from a process in the middle
  of a training step, and its errors would have no call to come out of.
- A dead worker's tasks cannot go to the other workers. Each worker's random numbers and stream depend on all
  that it has loaded, so the batches would change.
- A reply cannot be taken to answer the oldest request. When a stream ends its other tasks are dropped, and a
  late reply to one of those would pass for a batch of the next epoch.
- The next epoch's first batches cannot be made early. The loop may change the dataset before it begins.
- An experiment is not an action. Its result decides which experiment comes next, so the policy would become
  a state machine, and no batch can be handed over meanwhile anyway.
- Bookkeeping cannot be made atomic against Ctrl-C. See `interruption.py` for what is done instead.
"""
