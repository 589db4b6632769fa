"""Load single samples of a map-style dataset, and tell which errors can be a sample's own."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from ...forensics import opened_files
from ...forensics.exceptions import cause_other_than_sample
from ...forensics.progress import Progress
from ...system.platforms import signals
from ...system.signal_handlers import signal_behind
from ..fetch_spec import FetchSpec
from ..state.generators import Generators


class SampleSource(NamedTuple):
    """All that it takes to load the samples of one dataset."""

    spec: FetchSpec
    load_one: Callable[[Any], Any] | None
    """The function that loads one key's sample, or None if the dataset loads whole batches."""
    progress: Progress
    generators: Generators
    catches: type[BaseException]
    known_good_keys: deque[Any]
    """The key of the last sample that loaded. It shows whether loading still works."""
    checks_retries: bool = True

    def load(self, key: Any) -> Any:
        """Load one sample. A dataset that loads whole batches gives a batch of one."""
        opened_files.forget()
        return self.load_one(key) if self.load_one else self.spec.dataset.__getitems__([key])

    def can_leave_out(self, error: BaseException) -> bool:
        """Say whether the policy allows leaving a sample out, and `error` may be the sample's fault."""
        if self.spec.policy == "raise" or cause_other_than_sample(error):
            return False
        return signal_behind(error) in (None, *signals("SIGALRM"))  # the dataset's own time limit, perhaps
