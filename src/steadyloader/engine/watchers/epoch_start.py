"""The watchers that look once, when an epoch has begun, with or without workers."""

from __future__ import annotations

from typing import Any

from ...report.console import carry_on
from ..reporting.reporter import Reporter
from . import double_split, repeated_order


def look(loader: Any, reporter: Reporter) -> None:
    if not reporter.observer.is_training:
        return
    try:
        repeated_order.look(loader, reporter)
        double_split.look(loader.dataset, reporter.loader_record)
    except Exception as error:
        carry_on("looking at a new epoch", error)
