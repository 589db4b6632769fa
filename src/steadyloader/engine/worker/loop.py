"""A worker's life: set up as torch would, take its predecessor's state, and answer requests."""

from __future__ import annotations

import abc
import os
from collections.abc import Sequence
from typing import Any

from torch.utils.data import IterDataPipe

from ... import torch_private
from ...forensics.evidence import Check, Failure, Stage
from ...forensics.exceptions import capture
from ...forensics.progress import BATCH_BYTES, PICKLED_BYTES, REPLIED, SERIAL, Progress, Stopped
from ...forensics.recursion import trace_until_retry
from ...forksafety import offsets
from ...report.console import carry_on
from ...transport.collation import collate_into
from ...transport.ends import WorkersEnd
from ...transport.flat import pack_flat
from ...transport.packing import pack
from ..protocol import (
    BatchRequest,
    Content,
    MemoryLimitExceeded,
    Notice,
    NoticesOnly,
    Opened,
    PackedBatch,
    Reply,
    SwallowedError,
    WorkerArgs,
    encode_reply,
)
from ..state.fingerprint import Fingerprint
from ..state.generators import Generators, prepare_for_forks
from ..state.snapshots import States, StreamStep
from ..state.state_bytes import are_equal
from .checks import WorkerChecks
from .fetcher import Fetcher, describe_failure
from .inbox import Inbox
from .memory_limit import MemoryLimit
from .seeding import become_worker
from .self_check import SelfCheck
from .swallowed_errors import SwallowedErrors

_TOO_MANY_TO_SPARE = 1 << 40


class Worker(abc.ABC):
    """The loop of a worker process. A subclass makes the batches of one kind of dataset."""

    _fetcher: Fetcher | None = None
    _swallowed: SwallowedErrors | None = None
    _unknown_bytes = 0
    """What stands for the accelerator memory in a batch, so that no extra batches are prefetched."""
    _notes_who_asks = False
    """Whether to record which fields of `get_worker_info()` the user's code reads."""
    _compares_new_generators = True
    """Whether generators made after the start should differ between workers too."""

    def __init__(
        self, args: WorkerArgs, channel: WorkersEnd, progress: Progress, self_check: SelfCheck
    ) -> None:
        self._config = args.config
        self._id = args.worker_id
        self._inherited = args.state
        self._is_replacement = args.is_replacement
        self._may_load_twice = args.may_load_twice
        self._spec = self._config.spec
        self._progress, self._self_check = progress, self_check
        self._connect(channel)
        self.finalises_dataset = self._config.finalises_dataset
        prepare_for_forks()  # which imports numpy.random, to be seeded
        self._batches = 0
        self._states: States = {}
        self._check: Check | None = None
        """The result of this worker's check of itself, which goes out with the next reply."""

    def _connect(self, channel: WorkersEnd) -> None:
        self._channel = channel
        self._slabs = channel.new_slab_pool(self._config.prefetch)
        self._inbox = Inbox(channel, self._progress, self._slabs.take_back, self._config.known)
        self._slabs.look_for_returns = self._inbox.read_ahead
        self._max_inline = channel.max_inline // 2  # a reply also has the generators' states
        self._reported: States = {}

    @abc.abstractmethod
    def _answer(self, request: BatchRequest) -> None: ...

    def set_up(self) -> None:
        """Take the steps with which torch's own worker begins, in its order."""
        config = self._config
        torch_private.name_this_thread("pt_data_worker")
        self._info_read = become_worker(
            self._id,
            config.num_workers,
            config.base_seed,
            config.shared_seed,
            self._spec.dataset,
            self._notes_who_asks,
        )
        collate_into(self._slabs)
        self._progress.enter(Stage.INIT)
        if config.worker_init_fn is not None:
            config.worker_init_fn(self._id)
        if config.generators and not (config.worker_init_fn or self._inherited.states):
            self._generators = config.generators
        else:
            self._generators = Generators(self._spec.roots, is_quick=not self._inherited.states)

    def serve(self) -> None:
        """Answer requests until the channel closes or the trainer says to stop."""
        self._self_check.start_loading()
        self._take_over_states()
        self._memory_limit = MemoryLimit(self._config.max_memory) if self._config.max_memory else None
        if exceeded := self._memory_limit_exceeded():
            self._inbox.send(NoticesOnly(), [exceeded])
            self._await_dismissal()
        if self._config.watches_for_swallowed_errors and not self._is_replacement:
            self._swallowed = SwallowedErrors()
        try:
            while True:
                self._progress.enter(Stage.IDLE)
                request = self._inbox.next_request()
                self._progress.cells[SERIAL] = request.serial
                self._self_check.start_batch()
                if request.overrides and request.overrides.traced_cycle:
                    trace_until_retry(request.overrides.traced_cycle, self._reply_swallowed)
                self._answer(request)
        finally:
            self._progress.enter(Stage.EXITING)
            self._leave()

    def _leave(self) -> None:
        self._fetcher = None  # runs the `finally` blocks of a half-read generator

    def _take_over_states(self) -> None:
        """Restore the generators that this worker inherits, and start the checks that follow each batch."""
        inherited = self._inherited.states
        fresh = self._generators.capture()
        self._fresh_states = fresh
        self._has_drawn = any(not are_equal(fresh.get(name, b""), state) for name, state in inherited.items())
        self._generators.restore(inherited)
        self._states = self._generators.capture()
        # Datapipes share their seed on purpose.
        is_a_datapipe = isinstance(self._spec.dataset, IterDataPipe)
        compare = self._config.compare_generators and not inherited and not is_a_datapipe
        self._checks = WorkerChecks(
            self._generators,
            self._states if compare else None,
            self._compares_new_generators,
            self._info_read,
        )

    def _restore(self, states: States) -> None:
        self._generators.search_and_restore(states)
        self._states = self._generators.capture()

    def _memory_limit_exceeded(self) -> MemoryLimitExceeded | None:
        size = self._memory_limit.excess() if self._memory_limit else None
        return None if size is None else MemoryLimitExceeded(size, self._batches)

    def _ask_to_be_replaced(self, failure: Failure, notices: tuple[Notice, ...] = ()) -> None:
        """Reply with `failure` and make no more batches. Another process goes on from this one's last."""
        self._memory_limit = None
        self._reply(failure, None, notices)
        self._await_dismissal()

    def _await_dismissal(self) -> None:
        """Ignore all requests until the trainer ends this worker.

        It does not exit by itself, since some batches can be unpacked only while their worker lives.
        """
        self.finalises_dataset = False
        self._progress.enter(Stage.IDLE)
        while True:
            self._inbox.next_request()

    def _reply_swallowed(self, error: BaseException | None) -> None:
        """Send the error that the dataset caught before it called itself again, and exit at once."""
        try:
            self._inbox.send(SwallowedError(None if error is None else capture(error)))
        finally:
            os._exit(0)

    def _pack(self, batch: Any, reduced: dict[int, Any]) -> PackedBatch:
        self._progress.enter(Stage.PACK)
        slabs, max_inline = self._slabs, self._max_inline
        if flat := pack_flat(batch, slabs, max_inline):
            return flat
        packed = pack(batch, slabs, max_inline, reduced)
        self._progress.cells[PICKLED_BYTES] = packed.pickle_size
        if packed.uses_device_memory:
            self._unknown_bytes = _TOO_MANY_TO_SPARE
        return packed

    def _failure(self, error: BaseException, batch: Any) -> Failure:
        """Give up the batch's slabs and describe `error`. Raises `Stopped` if told to stop."""
        self._progress.check_stop()
        if isinstance(error, Stopped):
            raise error
        self._slabs.cancel_leases()
        return describe_failure(error, self._progress.position, self._fetcher, batch)

    def _reply(
        self,
        content: Content,
        fingerprint: Fingerprint | None = None,
        notices: tuple[Notice, ...] = (),
        stream_step: StreamStep | None = None,
        standby_fds: Sequence[int] = (),
    ) -> None:
        """Answer the request in hand, with the generators' new states and all notices that are due."""
        failures = self._fetcher.failures if self._fetcher else ()
        if self._fetcher:
            self._fetcher.forget()
        if self._swallowed and type(content) is not Opened:
            swallowed = self._swallowed.stop()
            self._swallowed = None
            if swallowed and fingerprint and not failures:
                notices += (swallowed,)
        if self._config.num_workers == 1 and not self._config.is_experiment:
            offsets.share_moves()
        self._batches += 1
        self._generators.batch_made()
        changed = self._changed_states()
        exceeded = None
        try:
            notices += tuple(self._checks.after_batch(changed))
            if exceeded := self._memory_limit_exceeded():
                notices += (exceeded,)
        except Exception as error:
            carry_on("checking a worker", error)
        slab_bytes = self._slabs.outgoing_bytes
        news, handles = self._slabs.end_batch()
        self._progress.enter(Stage.IDLE)
        handles += standby_fds
        serial = self._inbox.serial
        reply = Reply(
            serial, content, news, changed, failures, stream_step, notices, fingerprint, self._check
        )
        self._check = None
        try:
            message = encode_reply(reply)
            self._progress.cells[BATCH_BYTES] = slab_bytes + len(message) + self._unknown_bytes
            self._channel.send(message, handles)
            self._progress.cells[REPLIED] = serial
        finally:
            for handle in handles:
                self._slabs.release(handle)
        if exceeded:
            self._after_exceeding_memory_limit()

    def _changed_states(self) -> States:
        """Capture the generators, and return the states that the trainer has not been sent yet."""
        self._states = states = self._generators.capture()
        changed = {name: state for name, state in states.items() if state is not self._reported.get(name)}
        self._reported = states
        return changed

    def _after_exceeding_memory_limit(self) -> None:
        self._await_dismissal()
