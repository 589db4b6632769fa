"""Pass what one iterator's workers send and do to each of the watchers that has a use for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...diagnosis import advisories
from ...options import Options
from ...system import sockets
from ..protocol import GeneratorUsed, Notice, Reply, StorageOutage, SwallowedInLibrary, WorkerConfig
from ..reporting.observer import BatchContext
from ..reporting.reporter import Reporter
from ..state.shared_sources import SharedSources
from ..state.snapshots import StreamPosition
from . import long_waits
from .duplicate_generators import DuplicateGenerators
from .memory_growth import MemoryGrowth
from .repeated_streams import RepeatedStreams


class WorkerWatchers:
    """All the watchers of one iterator's workers."""

    def __init__(
        self,
        config: WorkerConfig,
        options: Options,
        reporter: Reporter,
        shared: SharedSources,
        has_scaled_up: Callable[[], bool],
    ) -> None:
        self._config = config
        self._options = options
        self._reporter = reporter
        self._shared = shared
        self._generators = DuplicateGenerators(reporter, is_stream=not config.spec.loads_by_index)
        self._memory = MemoryGrowth(config.spec, options, reporter, has_scaled_up)
        self.start_epoch()

    def start_epoch(self) -> None:
        self._streams = RepeatedStreams(self._config, self._reporter)

    def note_stream(
        self, worker: int, reply: Reply, position: StreamPosition | None, has_ended: bool
    ) -> None:
        """Note a reply of a stream's worker that has been accepted, and the position that it leads to."""
        long_waits.check_stream(position, self._options)
        if self._streams.is_open:
            self._streams.note(worker, reply, has_ended)

    def note_notices(self, worker: int, pid: int, notices: Sequence[Notice]) -> None:
        self._generators.note(worker, [notice for notice in notices if type(notice) is GeneratorUsed])
        for notice in notices:
            if type(notice) is StorageOutage:
                self._reporter.warn_of_outage(notice.error, BatchContext(None, worker, pid))
            elif type(notice) is SwallowedInLibrary:
                self._reporter.warn_once(advisories.clean_start_differs(*notice))

    def look(self, pids: Sequence[int]) -> None:
        """Look at what no message tells of. It is called about ten times a second, within `next()`."""
        self._memory.look(pids)
        self.look_at_connections()

    def look_at_connections(self) -> None:
        """Warn if several workers use a connection that was opened before they were forked."""
        workers = self._config.num_workers
        if workers == 1:
            return
        for source in self._shared.connections_in_use():
            if peer := sockets.peer_of(source.fd):
                finding = advisories.shared_connection(source.path, peer, workers)
                self._reporter.warn_once(finding, done="the workers keep that connection")
                return
