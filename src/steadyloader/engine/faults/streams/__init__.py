"""Recovery for an `IterableDataset`, where a new worker has to find its predecessor's place in the stream.

A map-style worker can make any batch from its index. A stream's next item depends on all that came before
it, inside an iterator that died with its process. So the trainer keeps a `StreamPosition` for each worker:
how many batches it has given, a running digest of their fingerprints, and a few of the dataset's own
states.

    epoch's start           a state_dict()        a standby        last batch
         ●────────────────────────●───────────────────●────────────────● ✗ death
         └─ START ────────────────┼───────────────────┼───────────────►│
                                  └─ STATE ───────────┼───────────────►│  digest equal?
                                                      └─ STANDBY ─────►│

A new worker begins at one of those points, and *fast-forwards*: it makes the batches again and throws them
away. It counts as back only if it arrives at the same digest. Otherwise it says so, and is dismissed.

    Vacant ──► choose a way (`attempts.py`) ──► Start ──► first reply ──► same: settle, report `verified`
      ▲              │ none is left                            │ differs, or a storage error, or a death
      │              ▼                                         ▼
      │     raise, or with on_stream_loss="continue"    mark that way as failed
      │     go on unchecked from a state                       │
      └────────────────────────────────────────────────────────┘

The ways that are exact by construction come first, if they are quick: a standby, which is a sleeping fork
of the worker, and the epoch's start. A state comes first only for a resume or a recycling, where the user
has asked to rely on it. Each way gets a worker of its own, since a failed attempt leaves the dataset in an
unknown state. The worker's half is in `worker/stream_reader.py`.

What does not work
------------------
- Trusting `state_dict()`. Many leave out a shuffle buffer or a half-filled bucket, and the next batch can
  be right all the same. So a state that much work has followed is used, and the check covers many batches.
- Checking only the last batch. A stream that skips or repeats items can fall back into step.
- Restarting a stream that takes its work from a queue, a counter or a server. What it had claimed is gone,
  and a fast-forward would take more. Such a stream is given up, unless the user prefers going on.
- Retrying a storage error in place. A generator that has raised is finished, and would end the epoch early
  in silence. So the worker is replaced, as if it had died.
- Leaving an item out. It can be reached only through those before it, so `on_bad_sample` does not apply.
"""
