"""Notice that several workers draw the same numbers from a generator that the dataset owns."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ...diagnosis import advisories
from ..protocol import GeneratorUsed
from ..reporting.reporter import Reporter


@dataclass
class Duplicates:
    """Whether a loader's workers have drawn the same numbers. If so, later ones need not compare theirs."""

    are_found: bool = False


class DuplicateGenerators:
    """The first use that each of one iterator's workers has made of each generator."""

    def __init__(self, reporter: Reporter, is_stream: bool) -> None:
        self._reporter, self._is_stream = reporter, is_stream
        self._uses: dict[str, dict[int, GeneratorUsed]] = {}
        """The uses so far, by the generator's path and then by worker."""

    def note(self, worker: int, uses: Iterable[GeneratorUsed]) -> None:
        duplicated = []
        for use in uses:
            others = self._uses.setdefault(use.path, {})
            others[worker] = use
            if any(use.repeats(other) for number, other in others.items() if number != worker):
                duplicated.append(use.path)
        if duplicated:
            self._reporter.loader_record.memory(Duplicates).are_found = True
            self._reporter.warn_once(advisories.duplicate_generators(duplicated, self._is_stream))
