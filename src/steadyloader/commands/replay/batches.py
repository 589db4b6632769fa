"""In the command: run the job for some batches, and gather and store what came of them."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

from ...report.console import say
from ...report.reading import BATCHES_FORMAT
from ...report.redaction import printable
from ..mailbox import Mailbox
from ..output import never_reached
from ..run.this_system import Launcher
from . import page
from .choice import SAVED


class NothingReplayed(Exception):
    """The job ended without a result, for the reason in the message."""


def replay(
    mailbox: Mailbox, parts: Sequence[Mapping[str, Any]], command: list[str], environment: Mapping[str, str]
) -> list[dict[str, Any]]:
    """Run the job, and return the batches in their order. Raises OSError if the command cannot start."""
    mailbox.write("recipes", parts=parts)
    status = Launcher(None).run(command, environment)
    found = {
        (batch["batch"], batch["rank"], batch["loader"]["number"]): batch
        for news in mailbox.read("batches")
        for batch in news["batches"]
    }
    if not found:
        was_begun = bool(mailbox.read("progress"))
        raise NothingReplayed(
            "the job ended while it made them" if was_begun else never_reached(mailbox, status)
        )
    if missing := {part["epoch"]["rank"] for part in parts} - {rank for _, rank, _ in found}:
        raise NothingReplayed(f"rank {min(missing)} was not heard from; --rank picks another")
    return [found[key] for key in sorted(found)]


def as_result(batches: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return what `--json` prints, which has none of the samples' contents."""
    entries = [{name: value for name, value in batch.items() if name != "views"} for batch in batches]
    return {"format": BATCHES_FORMAT, "kind": "batches", "batches": entries}


def to_exclude(batches: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Return the unusual samples if each is sure to be the same one in another run, and otherwise none."""
    unusual = [(batch, sample) for batch in batches for sample in batch["samples"] if sample["unusual"]]
    for batch, sample in unusual:
        is_a_batchs_keys = (
            isinstance(sample["index"], list) and len(sample["index"]) > 1 and not batch["is_batched"]
        )
        if batch["check"] == "differs" or is_a_batchs_keys:
            return []
    return [sample for _, sample in unusual]


def write_files(
    batches: Sequence[Mapping[str, Any]], mailbox: Mailbox, save: str | None, html: str | None
) -> bool:
    """Write the files that were asked for, and return whether all could be."""
    saved = os.path.join(mailbox.path, SAVED)
    try:
        if html:
            with open(html, "w", encoding="utf-8") as file:
                file.write(page.render(batches))
            say(printable(f"wrote {html}"))
        if save and not os.path.exists(saved):
            say(printable(f"{save} was not written: a batch could not be made again, or not be pickled"))
            return False
        if save:
            shutil.copyfile(saved, save)
            what = "the batch" if len(batches) == 1 else f"a list of the {len(batches)} batches"
            more = ", weights_only=False" if mailbox.read("saved") else ""
            say(printable(f"torch.load({save!r}{more}) gives {what}"))
    except OSError as error:
        say(printable(f"cannot write {error.filename or 'the file'}: {error.strerror}"))
        return False
    return True
