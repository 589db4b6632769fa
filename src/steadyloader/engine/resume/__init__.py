"""Save a loader's position, and go on from it in another process.

A resume is a recovery in which every process has died, the trainer too. So a state holds what the supervisor
would start a replacement from, and the sampler's position as well. All of it is as of the last batch that
was *handed over*. The sampler and the workers are ahead of that, by the batches that were read ahead.

                   handed over │ read ahead │ still to come
    sampler      ●─────────────┼────────────●─ ─ ─ ─ ─ ─ ─►
                 start         │            now ─────────────► SamplerPosition ─┐
    schedule                   ├── tasks ───┤ ───────────────► their indices ───┼─► LoaderState ─► a dict
    each worker  ──────────────● ────────────────────────────► WorkerState ─────┘   (`state_format.py`)

`checkpointer.py` has one object for each loader, which is behind `state_dict()` and `load_state_dict()`.
Loading only checks the state (`identity.py`) and keeps it. The next `iter()` does the work:

1. The sampler is brought to `now` (`sampler_tracker.py`). It is given its own `state_dict()`, if that follows
   its progress. Otherwise it is run again from `start`, and a digest of its indices shows whether they are
   the same. No sample is loaded for this.
2. The schedule gets the tasks back, each for the worker that had it (`with_workers.py`).
3. Each worker starts from its `WorkerState`, and is checked as a replacement is: it makes the last batch
   again, or fast-forwards its stream. See `faults/`.

With `num_workers=0` the trainer's own generators and dataset are the worker's. `in_process.py` keeps the
batches since the dataset's last state, and `in_process_restore.py` makes them again and compares.

A state whose epoch is over has no tasks. It has the workers' states only if they are persistent, and the
next epoch begins as it would have. `epoch_starts.py` keeps that epoch from repeating an earlier shuffle.
With another number of workers their states are dropped, and the tasks are dealt out anew; with another number
of ranks, `other_ranks.py` divides the rest of the epoch. Each way in which a resume is not exact is reported.

The frameworks decide when a state is taken and where it is stored. That is in `integrations/`.

What does not work
------------------
- Saving only a count, and skipping that many batches. It loads them all again, or else leaves each worker's
  random numbers at the epoch's start.
- Saving the workers' latest states. They have made batches that the loop has not seen, and those would be
  lost. So the schedule keeps each worker's state as of its last batch that was handed over.
- Asking the workers when `state_dict()` is called. It may be called from a signal handler, when they are
  already dead. Every reply brings its state along instead.
- Reading the position in the middle of `next()`, as such a handler would. The sampler may have given an index
  that the schedule does not have yet. So each call first notes the position, and the handler gets the note.
- Pickling the sampler's iterator. It is usually a generator. And a state must open with `weights_only=True`,
  so it holds only plain data, apart from what the user's own `state_dict()` returns.
- Restoring the trainer's global generators for good. The model draws from them too, and the script or its
  framework may have restored them already. They are borrowed to run the sampler again, and then put back.
"""
