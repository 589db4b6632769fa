"""`except: return self[other]`, and the error that it hides."""

import contextlib
import random
import sys
import time

import pytest
import torch
from support import Noisy, ids, outline, raised_by, segfault

from steadyloader import DataLoader
from steadyloader.engine.backends.linux import stall


class Retrying:
    def __len__(self):
        return 16

    def load(self, index):
        return self.mask_store[index]

    def another(self):
        return self[random.randrange(16)]


class InsideExcept(Retrying):
    def __getitem__(self, index):
        try:
            return self.load(index)
        except Exception:
            return self.another()


class OutsideExcept(Retrying):
    def load_or_none(self, index):
        try:
            return self.load(index)
        except AttributeError:
            return None

    def __getitem__(self, index):
        sample = self.load_or_none(index)
        return self.another() if sample is None else sample


class InAHelper(Retrying):
    def patiently(self, index):
        try:
            return self.load(index)
        except AttributeError:
            return self.patiently(index + 1)

    def __getitem__(self, index):
        return self.patiently(index)


class Spinning(Retrying):
    def __getitem__(self, index):
        try:
            return self.another() if index % 2 else self.load(index)
        except BaseException:
            return self.another()


class ThroughC(Retrying):
    """With a high recursion limit, the real stack runs out first."""

    def __getitem__(self, index):
        sys.setrecursionlimit(10**7)
        try:
            return self.load(index)
        except AttributeError:
            pass
        return next(map(self.__getitem__, [random.randrange(16)]))


@pytest.mark.parametrize("policy", ["raise", "skip"])
@pytest.mark.parametrize(
    ("dataset", "workers"),
    [(kind, workers) for kind in (InsideExcept, OutsideExcept, InAHelper) for workers in (0, 2)]
    + [(Spinning, 1)],
)
def test_the_swallowed_error_comes_first_in_one_screen(dataset, workers, policy, monkeypatch):
    monkeypatch.setattr(stall, "FIRST_LOOK", 0.5)
    incident, text = raised_by(DataLoader(dataset(), 4, num_workers=workers, on_bad_sample=policy))
    assert incident.cause == "retry-recursion"
    if workers or dataset is not OutsideExcept:  # that takes an experiment, and the trainer is not forked
        assert "mask_store" in incident.summary
        assert incident.evidence["python_stack"][0]["line"] == Retrying.load.__code__.co_firstlineno + 1
    assert "Memory is ruled out" in " ".join(text.split()) and len(text.splitlines()) < 25


def test_when_it_ends_in_a_stack_overflow():
    incident, _ = raised_by(DataLoader(ThroughC(), 4, num_workers=1, on_bad_sample="skip"))
    assert incident.cause == "retry-recursion" and "mask_store" in incident.summary


def test_without_workers_it_is_still_a_recursion_error_but_without_its_chain():
    with pytest.raises(RecursionError) as caught:
        list(DataLoader(InsideExcept()))
    assert caught.value.__suppress_context__


def parse(node):
    return parse(node)


def test_one_sample_that_is_too_deep_for_its_parser_is_just_bad():
    loader = DataLoader(Noisy(8, {1: lambda: parse(None)}), 4, num_workers=1, on_bad_sample="skip")
    assert len(ids(loader)) == 7 and outline(loader) == [("bad-sample", "skipped", 1)]


class PastTheDeleted(Noisy):
    def __getitem__(self, index):
        if index < 300:
            return self[index + 1]
        deadline = time.monotonic() + 2.5
        while time.monotonic() < deadline:
            pass
        return index


def test_retries_that_have_found_a_slow_good_sample_are_left_alone(monkeypatch):
    monkeypatch.setattr(stall, "FIRST_LOOK", 0.5)
    assert list(DataLoader(PastTheDeleted(1), None, num_workers=1)) == [300]


@pytest.mark.usefixtures("_no_clean_probe")
def test_a_crash_deep_inside_a_parser_is_not_a_retry():
    def descend(depth=120):
        with contextlib.suppress(ValueError):
            int("x")
        return descend(depth - 1) if depth else segfault()

    assert (
        raised_by(DataLoader(Noisy(4, {1: descend}), 4, num_workers=1))[0].cause == "native-crash-on-sample"
    )


def headroom():
    try:
        return headroom() + 1
    except RecursionError:
        return 0


@pytest.mark.uses_torchs_workers
def test_a_dataset_can_recurse_as_deep_as_under_torch():
    ours, torchs = (
        next(iter(kind([0], collate_fn=lambda _: headroom(), num_workers=1)))
        for kind in (DataLoader, torch.utils.data.DataLoader)
    )
    assert ours >= torchs


@pytest.mark.parametrize("spare", [5, 600])
def test_a_slow_recursion_that_ends_is_left_alone(spare, monkeypatch):
    monkeypatch.setattr(stall, "FIRST_LOOK", 0.5)

    class Rejecting(Noisy):
        def __getitem__(self, index, left=None):
            left = headroom() - spare if left is None else left
            deadline = time.monotonic() + 0.3 * (left < 10)
            while time.monotonic() < deadline:
                pass
            return self.__getitem__(index, left - 1) if left else index

    loader = DataLoader(Rejecting(1), None, num_workers=1)
    assert list(loader) == [0] and loader.incidents == []
