"""In the job: wait for the recorded loaders, make this rank's batches again, and compare their samples."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset

from ....dataset import file_tables, indices
from ....engine.recipes import keys
from ....engine.reporting.loader_names import answers_to, name_of
from ....report.console import say
from ....report.redaction import environment_secrets, printable, redact
from ....report.text import loader_line
from ...inject.loaders import existing, is_still_to_come, rank_and_world, those_named
from ...inject.peers import AT_WORK, local_share, wait_for_peers
from ...inject.reading import in_a_new_worker
from ...mailbox import Mailbox
from ...output import say_job_runs_on
from ...unusual.comparison import REAL, Column
from ..choice import SAVED
from .collating import Collating, Made
from .others import Compared
from .remaking import Remaking

_MAX_KEYS_SEARCHED = 1_000_000
_ITEMS_WORTH_A_WORD = 10_000

Part = Mapping[str, Any]
"""The `epoch` line of a record, the `lines` of some of its batches, and the numbers of those `wanted`."""


class BatchReplay:
    """The part of a replay of batches that runs in one process of the job."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self._request = mailbox, mailbox.request
        self._parts: list[Part] = mailbox.read("recipes")[0]["parts"]

    def on_loader(self, iterated: Any) -> bool:
        """Do the work if the recorded loaders exist by now, and return whether the replay is over."""
        loaders = [self._pick(part["epoch"]["loader"], existing(iterated)) for part in self._parts]
        if any(loader is None for loader in loaders):
            say_job_runs_on()
            return False
        self._mailbox.write("progress", stage=AT_WORK)
        try:
            own = [(place, loader) for place, loader in enumerate(loaders) if self._is_ours(place)]
            batches = []
            for loader in {id(loader): loader for _, loader in own}.values():
                batches += self._replay(loader, [place for place, each in own if each is loader])
            self._mailbox.write("batches", batches=batches)
            if self._request["save"]:
                self._save_if_all_are_made()
        finally:
            self._mailbox.write("progress", stage="done")
        wait_for_peers(self._mailbox, patient=True)
        return True

    def _pick(self, recorded: Mapping[str, Any], loaders: list[Any]) -> Any:
        """Return the loader for a recorded one. One that is just like it will do: a resume builds more."""
        if selector := self._request["loader"]:
            loaders = [loader for loader in loaders if answers_to(loader, selector)]
            return next(iter(those_named(recorded, loaders) or loaders), None)
        alike = those_named(recorded, loaders)
        if (
            alike
            and is_still_to_come(recorded, loaders)
            and name_of(alike[0])["size"] != recorded.get("size")
        ):
            return None
        return next(iter(alike), None)

    def _is_ours(self, place: int) -> bool:
        """Say whether a part is this process's: that of its rank, or if it is the first, of no rank here."""
        (rank, world), share = rank_and_world(), local_share()
        here = range(rank - share.part, rank - share.part + share.parts) if share else range(world)
        recorded = self._parts[place]["epoch"]["rank"]
        return bool(rank == (recorded if recorded in here else here[0]))

    def _replay(self, loader: Any, places: list[int]) -> list[dict[str, Any]]:
        say(printable(f"making batches again, from loader {loader_line(name_of(loader))}"))
        compared, batches = Compared(loader), []
        for place in places:
            part = self._parts[place]
            made = self._remake(loader, place)
            for line in part["lines"]:
                if line["batch"] in part["wanted"]:
                    batches.append(_entry(loader, part["epoch"], line, made[line["batch"]], compared))
        compared.finish([key for place in places for key in self._parts[place]["lines"][0]["keys"]])
        for batch in batches:
            fields = compared.as_fields()
            views = batch.pop("views")
            batch |= fields | {"notes": batch["notes"] + fields["notes"]}
            batch |= redact(batch, environment_secrets()) | {"views": views}
        return batches

    def _remake(self, loader: Any, place: int) -> dict[int, Made]:
        part = self._parts[place]
        made: dict[int, Made] = {}
        epoch = part["epoch"]
        if epoch["is_stream"] != isinstance(loader.dataset, IterableDataset):
            error = "one of this loader and the recorded one is a stream, and the other is not"
            return {number: Made(error=error) for number in part["wanted"]}
        described = _described_keys(loader, part["lines"])
        prefix = self._saved_prefix(place) if self._request["save"] else None
        for worker in dict.fromkeys(line["worker"] for line in part["lines"]):
            lines = [line for line in part["lines"] if line["worker"] == worker]
            wanted = [line["batch"] for line in lines if line["batch"] in part["wanted"]]
            if (position := lines[-1].get("position", 0)) > _ITEMS_WORTH_A_WORD:
                say(f"reading a stream from the start of its epoch, up to item {position:,}")
            collating = Collating(loader, epoch["is_batched"], self._request["html"], prefix)
            settings = loader.worker_init_fn, loader.batch_size, loader.drop_last
            remaking = Remaking(loader.dataset, collating, *settings, epoch, lines, wanted, described)
            try:
                made |= remaking() if worker is None else in_a_new_worker(loader, remaking)
            except RuntimeError as error:
                made |= {number: Made(error=str(error)) for number in wanted}
        return made

    def _saved_prefix(self, place: int) -> str:
        return os.path.join(self._mailbox.path, f"saved-{place}-")

    def _save_if_all_are_made(self) -> None:
        """Put the batches into one file, for the command to move. The last rank to finish finds them all."""
        wanted = [
            (number, part["epoch"]["rank"], part["epoch"]["loader"]["number"], place)
            for place, part in enumerate(self._parts)
            for number in part["wanted"]
        ]
        paths = [f"{self._saved_prefix(place)}{number}" for number, *_, place in sorted(wanted)]
        if not all(map(os.path.exists, paths)):
            return
        batches = [torch.load(path, map_location="cpu", weights_only=False) for path in paths]
        draft = os.path.join(self._mailbox.path, f"{SAVED}.{os.getpid()}")
        torch.save(batches[0] if len(batches) == 1 else batches, draft)
        try:
            torch.load(draft, weights_only=True)
        except Exception:
            self._mailbox.write("saved", has_objects=True)
        os.replace(draft, os.path.join(self._mailbox.path, SAVED))


def _described_keys(loader: Any, lines: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Find among the sampler's keys those that the record could only describe."""
    stored = [key for line in lines for key in line["keys"] if isinstance(key, dict)]
    missing = {repr(key["described"]) for key in stored if "described" in key}
    found: dict[str, Any] = {}
    if missing:
        batches = loader.batch_sampler
        sampled = loader.sampler if batches is None else itertools.chain.from_iterable(batches)
        for key in itertools.islice(sampled, _MAX_KEYS_SEARCHED):
            if (description := repr(indices.plain(key))) in missing:
                found[description] = key
            if len(found) == len(missing):
                break
    return found


def _entry(
    loader: Any, epoch: Mapping[str, Any], line: Mapping[str, Any], made: Made, compared: Compared
) -> dict[str, Any]:
    """Return a batch as the result has it, and have its samples compared if they are training's."""
    samples = keys.samples_of(line, loader.dataset, made.slots)
    opened = made.opened if len(made.opened) == len(samples) else [[]] * len(samples)
    for sample, names in zip(samples, opened, strict=True):
        in_tables = [] if "position" in sample else file_tables.files_of(loader.dataset, sample)
        sample |= {"files": in_tables or names, "unusual": []}

    notes = []
    views, is_compared = made.views, False
    if made.check == "differs" and name_of(loader)["number"] != epoch["loader"]["number"]:
        number = epoch["loader"]["number"]
        notes.append(f"training's loader was number {number}, for which --loader {number} would wait")
    if made.error:
        pass
    elif epoch["is_stream"] and not _are_the_same_items(line, made):
        notes.append("the stream now gives other items there, so none was compared")
        views = []
    elif made.count == len(samples):
        compared.add(made.columns, samples)
        is_compared = True
        if not any(_non_finite_paths(made.columns)):
            notes += [
                f"{path} is not finite after collating"
                for path in _non_finite_paths(made.columns_of_the_batch)
            ]
    else:
        notes.append("the dataset gives the batch as a whole, so its samples were not compared")
        notes += [f"{path} is not finite" for path in _non_finite_paths(made.columns)]
    return {
        **{name: epoch[name] for name in ("epoch", "rank", "world_size", "loader", "is_batched")},
        "batch": line["batch"],
        "worker": line["worker"],
        "check": made.check,
        "is_a_spot_check": made.is_a_spot_check,
        "differing_parts": made.differing_parts,
        "error": made.error,
        "is_compared": is_compared,
        "samples": samples,
        "notes": notes,
        "views": views,
    }


def _are_the_same_items(line: Mapping[str, Any], made: Made) -> bool:
    if made.check != "differs":
        return True
    if line.get("item_keys") and made.item_keys:
        return bool(line["item_keys"] == redact(made.item_keys, environment_secrets()))
    return False


def _non_finite_paths(columns: list[Column]) -> Iterator[str]:
    for column in columns:
        if column.kind == REAL and not all(map(math.isfinite, (*column.lows, *column.highs))):
            yield column.path
