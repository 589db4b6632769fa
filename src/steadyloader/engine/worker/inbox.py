"""What the trainer has sent to this worker."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from ...forensics import opened_files
from ...forensics.evidence import Caught, Failure, Stage
from ...forensics.progress import Progress, Stopped
from ...spawning import library_settings
from ...transport.ends import ChannelClosed, WorkersEnd
from ...transport.unpacking import unpack_index
from ..protocol import (
    BatchRequest,
    Content,
    KnownFaults,
    MaySkip,
    NeedsSubstitutes,
    Notice,
    NoticesOnly,
    Reply,
    ReturnedSlabs,
    SkipDecision,
    StorageOutage,
    SubstituteKeys,
    decode_request,
    encode_reply,
)
from ..state.snapshots import States
from .trainer_link import TrainerLink


class Inbox(TrainerLink):
    """The trainer's messages to this worker, each kind in its order, and the questions that they answer."""

    def __init__(
        self,
        channel: WorkersEnd,
        progress: Progress,
        take_back: Callable[[list[int]], object],
        known: KnownFaults,
    ) -> None:
        """Read from `channel`, and pass to `take_back` the slabs that the trainer has returned."""
        self._channel, self._progress, self._take_back = channel, progress, take_back
        self.serial = -1
        """The serial of the request in hand."""
        self._requests: deque[BatchRequest] = deque()
        self._answers: deque[SubstituteKeys | SkipDecision] = deque()
        self._bad_sample_errors = known.bad_sample_errors
        if any(known.bad_sample_errors.values()):
            opened_files.watch(progress)

    def _receive(self, wait: bool) -> bool:
        """Take in one message. Returns False if there was none."""
        if (received := self._channel.receive(wait)) is None:
            return False
        message = decode_request(received[0])
        if isinstance(message, BatchRequest):
            self._requests.append(message)
            self._take_back(message.returned_slabs)
        elif isinstance(message, ReturnedSlabs):
            self._take_back(message.ids)
        else:
            self._answers.append(message)
        return True

    def _wait_for(self, queue: deque[Any]) -> Any:
        while not queue:
            self._receive(wait=True)
        self._progress.check_stop()
        return queue.popleft()

    def read_ahead(self) -> None:
        """Take in the messages that have arrived, for the sake of the slabs that they return."""
        with contextlib.suppress(ChannelClosed):  # the next wait meets it again
            while self._receive(wait=False):
                pass

    def next_request(self) -> BatchRequest:
        request: BatchRequest = self._wait_for(self._requests)
        self.serial = request.serial
        return request

    def send(self, content: Content, notices: Sequence[Notice] = ()) -> None:
        """Send a message about the request in hand that has no batch, and moves no state on."""
        self._channel.send(encode_reply(Reply(self.serial, content, notices=notices)))

    def _ask(self, question: NeedsSubstitutes | MaySkip) -> Any:
        self._progress.enter(Stage.WAITING)
        self.send(question)
        try:
            return self._wait_for(self._answers)
        except ChannelClosed:  # which must not pass for the sample's error
            raise Stopped from None

    def more_substitutes(self) -> list[Any] | None:
        keys = self._ask(NeedsSubstitutes()).packed_keys
        return None if keys is None else list(unpack_index(keys))

    def may_skip(self, slot: int, key: Any, error: Caught, states: States) -> SkipDecision:
        """Ask the trainer whether the sample may be left out, unless its error is known to be a sample's."""
        if error.signature in self._bad_sample_errors:
            return SkipDecision(blames_sample=True)
        settings = library_settings.of_libraries_in(frame.file for frame in error.stack)
        decision: SkipDecision = self._ask(MaySkip(slot, error, states, settings))
        if decision.blames_sample:
            self._bad_sample_errors[error.signature] = bool(decision.opened_files)
        if decision.opened_files:
            opened_files.watch(self._progress)
        return decision

    def warn_of_outage(self, error: Caught) -> None:
        self.send(NoticesOnly(), [StorageOutage(error)])


def refuse_requests(reason: Failure, channel: WorkersEnd, progress: Progress) -> None:
    """Answer every request with the reason why this worker could not be set up."""
    inbox = Inbox(channel, progress, lambda slab_ids: None, KnownFaults())
    progress.enter(Stage.IDLE)
    while True:
        inbox.next_request()
        inbox.send(reason)
