"""Count the forms that samples have at each path, in bounded memory, and pick out the odd ones. No I/O."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

MAX_EXAMPLES = 1000
_MAX_PATHS = 256
_MAX_FORMS = 32
_OTHER = "yet another form"
_USUAL_SHARE = 0.9
_MUST_AGREE = re.compile(r"shape |\d+ items|the keys ")

Counts = dict[str, dict[str, list[Any]]]
"""How many samples have each form at each path, and the first of them."""


class Tally:
    """A count of the samples that have each shape, with some examples."""

    def __init__(self) -> None:
        self.counts: Counts = {}

    def add(self, path: str, form: str, count: int, examples: Callable[[], Iterable[Any]]) -> None:
        if (forms := self.counts.get(path)) is None:
            if len(self.counts) >= _MAX_PATHS:
                return
            forms = self.counts[path] = {}
        entry = forms.setdefault(form if form in forms or len(forms) < _MAX_FORMS else _OTHER, [0, []])
        entry[0] += count
        if (room := MAX_EXAMPLES - len(entry[1])) > 0:
            entry[1] += list(examples())[:room]

    def merge(self, counts: Counts) -> None:
        for path, forms in counts.items():
            for form, (count, examples) in forms.items():
                self.add(path, form, count, examples.copy)


class Oddity(NamedTuple):
    """A shape that only a few of the samples have."""

    path: str
    form: str
    usual: str | None
    """The form that most samples have; None if there is no such form."""
    samples: int
    examples: list[Any]
    breaks_batches: bool


def oddities(counts: Counts, stacking: str, misfits: Counts) -> Iterator[Oddity]:
    """`misfits` counts only the samples of batches that really failed to stack. `stacking` is one of:

    sure      any samples may meet in torch's collate function
    own       any samples may meet, in another
    fixed     only the samples that did meet can
    presumed  the loader is not known
    """
    for path, forms in counts.items():
        if len(forms) < 2:
            continue
        sizes: Mapping[str, int] = {form: entry[0] for form, entry in forms.items()}
        usual, total = max(sizes, key=sizes.__getitem__), sum(sizes.values())
        is_rule = usual != _OTHER and sizes[usual] >= _USUAL_SHARE * total
        cannot_stack = path in misfits or (stacking == "sure" and any(map(_MUST_AGREE.match, forms)))
        if usual == _OTHER or 2 * sizes[usual] <= total:
            if cannot_stack:
                yield Oddity(path, ", ".join(list(forms)[:3]), None, total, [], True)
        elif cannot_stack or is_rule:
            breaks = cannot_stack or stacking == "presumed"
            odd = misfits[path] if stacking == "fixed" and cannot_stack else forms
            yield from (
                Oddity(path, form, usual, odd[form][0], odd[form][1], breaks) for form in odd if form != usual
            )
