"""Stop anywhere, resume with new objects, and get the batches of torch's uninterrupted run."""

import copy
import errno
import functools
import io
import itertools
import json
import os
import random
import re
import signal
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import STORED, Noisy, NoisyStream, Times, error, ids, kill, needs, outline, segfault, worker_id
from torch.utils import data

from steadyloader import DataLoader, StatefulDataLoader

pytestmark = pytest.mark.uses_torchs_workers


def seed(number):
    for function in (torch.manual_seed, random.seed, np.random.seed):
        function(number)


def trainers_generators():
    return torch.get_rng_state(), random.getstate(), np.random.get_state()


def restore(states):
    for function, state in zip(
        (torch.set_rng_state, random.setstate, np.random.set_state), states, strict=True
    ):
        function(state)


def stored(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def train(build, kind, stops=(), epochs=3):
    """Each stop is a step, or "end" and an epoch. The trainer draws at each step, as dropout does."""
    seed(0)
    loader, seen, epoch, incidents = build(kind), [], 0, []

    def restart():
        state, generators = stored(loader.state_dict()), trainers_generators()
        incidents.extend(loader.incidents)
        seed(0)
        resumed = build(kind)
        resumed.load_state_dict(state)
        restore(generators)
        return resumed

    while epoch < epochs:
        getattr(loader.sampler, "set_epoch", id)(epoch)
        for batch in loader:
            seen.append((batch.tolist(), torch.rand(()).item()))
            if len(seen) in stops:
                loader = restart()
                break
        else:
            epoch += 1
            if ("end", epoch) in stops:
                loader = restart()
    return seen, [*incidents, *getattr(loader, "incidents", ())]


class OwnsAGenerator(Noisy):
    rng = None

    def __getitem__(self, index):
        self.rng = self.rng or np.random.default_rng(worker_id() + 1)
        return super().__getitem__(index) + self.rng.random() / 2


class Counts(Noisy):
    count = 0

    def __getitem__(self, index):
        self.count += 1
        return super().__getitem__(index) + self.count / 1000


class CountsInItsState(Counts):
    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class ShufflesInPlace(data.Sampler):
    def __init__(self, size):
        self.order = np.arange(size)

    def __iter__(self):
        np.random.shuffle(self.order)
        return iter(self.order)


class CountsItsEpochs(data.Sampler):
    def __init__(self, size):
        self.size, self.passes = size, 0

    def __iter__(self):
        yield from random.Random(self.passes).sample(range(self.size), self.size)
        self.passes += 1


class KeepsItsPlace(data.Sampler):
    def __init__(self, size):
        self.size, self.place, self.start = size, 0, 0

    def __iter__(self):
        order = torch.randperm(self.size).tolist()
        self.place, self.start = self.start, 0
        while self.place < self.size:
            self.place += 1
            yield order[self.place - 1]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state["place"]


class SavesOnlyItsSeed(data.Sampler):
    def __init__(self, size):
        self.size, self.settings = size, type("Settings", (), {"seed": 5})

    def __iter__(self):
        return iter(random.Random(self.settings.seed).sample(range(self.size), self.size))

    def state_dict(self):
        return {"seed": self.settings.seed}

    def load_state_dict(self, state):
        self.settings.seed = state["seed"]


class SavesOnlyItsGenerator(data.Sampler):
    def __init__(self, size):
        self.size, self.generator = size, torch.Generator().manual_seed(1)

    def __iter__(self):
        return (int(torch.randint(self.size, (), generator=self.generator)) for _ in range(self.size))

    def state_dict(self):
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])


SAMPLERS = {
    "in order": lambda size: {},
    "shuffled": lambda size: {"shuffle": True},
    "own generator": lambda size: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "with replacement": lambda size: {"sampler": data.RandomSampler(range(size), True, 45)},
    "weighted": lambda size: {"sampler": data.WeightedRandomSampler(range(1, size + 1), size)},
    "distributed": lambda size: {"sampler": data.DistributedSampler(range(size), 2, 1)},
    **{
        kind.__name__: lambda size, kind=kind: {"sampler": kind(size)}
        for kind in (ShufflesInPlace, CountsItsEpochs, KeepsItsPlace, SavesOnlyItsSeed, SavesOnlyItsGenerator)
    },
}
STOPS = st.sets(st.integers(1, 30) | st.tuples(st.just("end"), st.integers(1, 2)), min_size=1, max_size=4)
WORKERS = st.sampled_from([(0, False), (1, False), (2, False), (3, False), (1, True), (2, True)])


@pytest.mark.slow
@settings(max_examples=60)
@given(
    st.sampled_from([Noisy, OwnsAGenerator, CountsInItsState]),
    st.integers(5, 24),
    st.sampled_from(list(SAMPLERS)),
    st.sampled_from([None, 2, 5]),
    WORKERS,
    STOPS,
)
def test_a_map_style_loader_resumes_exactly(dataset, size, sampler, batch_size, workers, stops):
    def build(kind):
        arguments = {"num_workers": workers[0], "persistent_workers": workers[1], **SAMPLERS[sampler](size)}
        return kind(dataset(size), batch_size, **arguments)

    assert train(build, StatefulDataLoader, stops) == train(build, data.DataLoader)


class Lines(data.IterableDataset):
    """With a state, which counts its epochs too."""

    def __init__(self, lengths):
        self.lengths, self.place, self.passes = lengths, 0, 0

    def __iter__(self):
        while self.place < self.lengths[max(worker_id(), 0) % 2]:
            self.place += 1
            yield Noisy()[1000 * self.passes + self.place]
        self.place, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"place": self.place, "passes": self.passes}

    def load_state_dict(self, state):
        self.place, self.passes = state["place"], state["passes"]


@pytest.mark.slow
@settings(max_examples=30)
@given(
    st.sampled_from([NoisyStream, Lines]),
    st.tuples(st.integers(1, 16), st.integers(0, 16)),
    st.sampled_from([None, 2, 3]),
    WORKERS,
    STOPS,
)
def test_a_stream_resumes_exactly(dataset, lengths, batch_size, workers, stops):
    def build(kind):
        return kind(dataset(lengths), batch_size, num_workers=workers[0], persistent_workers=workers[1])

    assert train(build, StatefulDataLoader, stops) == train(build, data.DataLoader)


@pytest.mark.usefixtures("_no_clean_probe")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("policy", ["skip", "replace", "exclude"])
def test_skipped_and_excluded_samples(policy, workers):
    faults = dict.fromkeys([2, 3, 10, 11, 17], error) | {20: segfault if workers else error}
    list(DataLoader(Noisy(24, faults), num_workers=workers, on_bad_sample="skip", report_dir="found"))
    options = {"exclude": "found"} if policy == "exclude" else {"on_bad_sample": policy}

    def build(kind):
        return kind(Noisy(24, faults), 2, num_workers=workers, **options)

    assert train(build, StatefulDataLoader, {1, 4, 5, 14}, 2)[0] == train(build, DataLoader, (), 2)[0]


def test_a_worker_may_die_before_and_after_the_checkpoint():
    faults = {5: Times(kill), 14: Times(kill)}
    ours = train(lambda kind: kind(CountsInItsState(24, faults), 2, num_workers=2), StatefulDataLoader, {6})
    assert ours[0] == train(lambda kind: kind(Counts(24), 2, num_workers=2), data.DataLoader)[0]


def stopped(loader, steps=5):
    """What it gave, and its state after a `break`."""
    return ids(itertools.islice(loader, steps)), loader.state_dict()


def resumed(loader, state):
    loader.load_state_dict(state)
    return loader


def test_no_sample_is_loaded_to_skip_ahead_and_the_trainers_generators_are_left_alone():
    loads = Times(None, 0)
    state = stopped(StatefulDataLoader(Noisy(400), 4, True, num_workers=2), 90)[1]
    loader = resumed(
        StatefulDataLoader(Noisy(400, dict.fromkeys(range(400), loads)), 4, True, num_workers=2), state
    )
    seed(7)
    before = str(trainers_generators())
    assert len(ids(loader)) == 40 and str(trainers_generators()) == before
    assert loads.path.stat().st_size == 40 + 2 * 2 * 4  # each worker makes its last batch again, twice


@pytest.mark.parametrize("workers", [0, 2])
def test_saving_straight_after_loading_gives_the_same_state(workers):
    state = stopped(StatefulDataLoader(Noisy(), 2, True, num_workers=workers))[1]
    loader = resumed(StatefulDataLoader(Noisy(), 2, True, num_workers=workers), copy.deepcopy(state))
    assert loader.state_dict() == state
    batches = iter(loader)
    assert loader.state_dict() == state
    next(batches)
    assert loader.state_dict() != state


def test_a_state_from_before_the_first_epoch_starts_no_worker_and_draws_nothing():
    loader, before = StatefulDataLoader(Noisy(), 2, True, num_workers=2), str(trainers_generators())
    state = loader.state_dict()
    assert str(trainers_generators()) == before and loader._iterator is None
    assert sorted(ids(resumed(loader, state))) == list(range(24))


@pytest.mark.parametrize(
    ("dataset", "before", "after", "words"),
    [
        (Noisy, {"num_workers": 2}, {"num_workers": 3}, "from 2 workers, and this loader has 3"),
        (Noisy, {"num_workers": 2}, {}, "from 2 workers, and this loader has 0"),
        (Noisy, {}, {"num_workers": 2}, "from 0 workers, and this loader has 2"),
        (Noisy, {}, {}, "the trainer's generators"),
        (Counts, {}, {}, "does not make the batch"),
        (Counts, {"num_workers": 2}, {"num_workers": 2}, "does not make the batch"),
        (Noisy, *[{"num_workers": 2, "in_order": False}] * 2, "in_order=False"),
    ],
)
def test_an_inexact_resume_keeps_the_indices_and_says_so(dataset, before, after, words):
    if "in_order" in before and not hasattr(data.DataLoader([]), "in_order"):
        pytest.skip("needs in_order")
    seed(0)
    first, state = stopped(StatefulDataLoader(dataset(24), 2, True, **before))
    seed(99)
    loader = resumed(StatefulDataLoader(dataset(24), 2, True, **after), state)
    assert sorted(first + ids(loader)) == list(range(24))
    assert (
        set(outline(loader)) == {("resume-differs", "warned", None)} and words in loader.incidents[0].summary
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_a_script_that_seeds_each_epoch_before_it_loads_the_state(workers):
    list(loader := StatefulDataLoader(Noisy(), 2, True, num_workers=workers))
    state = loader.state_dict()
    seed(1)
    expected = ids(loader)
    seed(1)
    assert ids(resumed(StatefulDataLoader(Noisy(), 2, True, num_workers=workers), state)) == expected


@pytest.mark.parametrize("persistent", [False, True])
def test_a_batch_sampler_that_shuffles_tuples_in_place(persistent):
    class Pairs:
        def __init__(self):
            self.pairs = [(index, index + 1) for index in range(0, 12, 2)]

        def __iter__(self):
            random.shuffle(self.pairs)
            return iter(self.pairs)

    def build(kind):
        return kind(Noisy(), batch_sampler=Pairs(), num_workers=1, persistent_workers=persistent)

    assert train(build, StatefulDataLoader, {8, ("end", 2)}) == train(build, data.DataLoader)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_state_taken_while_the_trainer_loads_a_batch_has_that_batch_to_come(is_interrupted):
    def interrupt():
        raise KeyboardInterrupt

    states = []
    fault = interrupt if is_interrupted else lambda: states.append(loader.state_dict())
    loader = StatefulDataLoader(Noisy(8, {5: fault}), 2)
    try:
        list(loader)
    except KeyboardInterrupt:
        states.append(loader.state_dict())
    assert ids(resumed(StatefulDataLoader(Noisy(8), 2), states[0])) == [4, 5, 6, 7]


class Preempted(Exception):
    pass


@pytest.fixture
def handle():
    """Sets the handler of SIGUSR1."""
    yield functools.partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)


@pytest.mark.parametrize("raises", [False, True])
def test_generators_that_a_signal_handler_has_saved_in_the_middle_of_a_batch(raises, handle):
    def save(*_):
        checkpoints.append((stored(loader.state_dict()), trainers_generators()))

    def preempt(*_):
        raise Preempted

    def build(faults=None):
        seed(0)
        return StatefulDataLoader(Noisy(8, faults), 2)

    whole, checkpoints = [batch.tolist() for batch in build()], []
    loader = build({5: lambda: signal.raise_signal(signal.SIGUSR1)})
    handle(preempt if raises else save)
    try:
        list(loader)
    except Preempted:
        save()
    again = resumed(build(), checkpoints[0][0])
    restore(checkpoints[0][1])
    assert [batch.tolist() for batch in again] == whole[2:] and not again.incidents


def raises_and_leaves(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise Preempted


def raises_without_its_arguments(number, frame):
    del number, frame
    raise Preempted


class SignalledInItsState(CountsInItsState):
    def state_dict(self):
        signal.raise_signal(signal.SIGUSR1)
        return super().state_dict()


@pytest.mark.parametrize("handler", [raises_and_leaves, raises_without_its_arguments])
@pytest.mark.parametrize("is_in_a_sample", [False, True])
def test_what_a_signal_handler_raises_reaches_the_script(handler, is_in_a_sample, handle):
    handle(handler)
    faults = {1: lambda: signal.raise_signal(signal.SIGUSR1)}
    dataset = Noisy(8, faults) if is_in_a_sample else SignalledInItsState(8)
    with pytest.raises(Preempted):
        list(StatefulDataLoader(dataset, 2, on_bad_sample="skip"))


def test_persistent_workers_of_which_one_had_ended_its_stream_in_a_later_epoch():
    def build(kind):
        return kind(Lines([2, 12]), 2, num_workers=2, persistent_workers=True)

    for stop in (12, 19):
        assert train(build, StatefulDataLoader, {stop}, 4) == train(build, data.DataLoader, (), 4)


def test_a_streams_state_from_before_an_epochs_first_batch():
    list(loader := StatefulDataLoader(Lines([4, 4]), 2))
    batches, state = iter(loader), loader.state_dict()
    assert (
        ids(resumed(StatefulDataLoader(Lines([4, 4]), 2), state)) == ids(batches) == [1001, 1002, 1003, 1004]
    )


@needs("datasets")
@pytest.mark.parametrize("stop", [1, 3, 6, ("end", 1)])
@pytest.mark.parametrize("start", [0, 2])
def test_a_hugging_face_stream_without_workers_begins_later_epochs_as_before(stop, start):
    import datasets

    def build(kind):
        stream = datasets.Dataset.from_dict({"x": range(10)}).to_iterable_dataset(2)
        if start:
            list(itertools.islice(stream, start))
            stream.load_state_dict(stream.state_dict())
        return kind(stream, 2, collate_fn=lambda rows: torch.tensor([row["x"] for row in rows]))

    assert train(build, StatefulDataLoader, {stop}) == train(build, data.DataLoader)


class ByTheClock(data.Sampler):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(24), 24))


def test_a_sampler_that_cannot_be_run_again_is_reported():
    state = stopped(StatefulDataLoader(Noisy(), 2, sampler=ByTheClock(), num_workers=1))[1]
    loader = resumed(StatefulDataLoader(Noisy(), 2, sampler=ByTheClock(), num_workers=1), state)
    assert len(ids(loader)) == 14 and "the sampler gave other indices" in loader.incidents[0].summary


class Buffered(Lines):
    """Its state leaves its shuffle buffer out."""

    def __iter__(self):
        buffer = []
        for row in super().__iter__():
            buffer.append(row)
            if len(buffer) > 8:
                yield buffer.pop(random.SystemRandom().randrange(4))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_with_hidden_state_goes_on_and_says_so(workers):
    state = stopped(StatefulDataLoader(Buffered([60, 60]), 2, num_workers=workers), 12)[1]
    loader = resumed(StatefulDataLoader(Buffered([60, 60]), 2, num_workers=workers), state)
    assert min(ids(loader)) > 12 and "resume-differs" in [incident.cause for incident in loader.incidents]


@pytest.mark.parametrize(
    ("loader", "complaint"),
    [
        (StatefulDataLoader(Noisy(25), 2), "dataset size 24, but this loader has 25"),
        (StatefulDataLoader(Noisy(24), 3), "batch size 2, but this loader has 3"),
        (StatefulDataLoader(Counts(24), 2), "dataset Noisy, but this loader has Counts"),
    ],
)
def test_a_state_for_another_loader_is_refused(loader, complaint):
    with pytest.raises(ValueError, match=complaint):
        loader.load_state_dict(stopped(StatefulDataLoader(Noisy(24), 2))[1])


def test_a_stream_needs_the_same_number_of_workers():
    state = stopped(StatefulDataLoader(NoisyStream(), 2, num_workers=2))[1]
    with pytest.raises(ValueError, match="number of workers 2, but this loader has 1"):
        StatefulDataLoader(NoisyStream(), 2, num_workers=1).load_state_dict(state)


def test_a_damaged_or_newer_state_is_refused():
    loader = StatefulDataLoader(Noisy(), 2, num_workers=2)
    state = stopped(loader)[1]
    (entry,) = state["rank_0"]
    needed = entry.keys() - {"epoch_starts", "next_batch"}  # which the first states of this format lacked
    damages = [{name: entry[name] for name in entry if name != missing} for missing in needed]
    for damaged in (*damages, entry | {"turn": 7}, entry | {"generators": ["raw:AAAA"]}):
        with pytest.raises(ValueError, match="damaged"):
            loader.load_state_dict(state | {"rank_0": (damaged,)})
    with pytest.raises(ValueError, match="format 2, which needs a newer"):
        loader.load_state_dict(state | {"format": 2})
    with pytest.raises(ValueError, match="not the state of a steadyloader loader"):
        loader.load_state_dict({"model": 1})


PINNED = {
    "map": lambda kind: kind(CountsInItsState(24), 2, True, num_workers=2),
    "stream": lambda kind: kind(Lines([12, 12]), 2, num_workers=2),
}


@pytest.mark.parametrize("name", PINNED)
def test_a_stored_state_resumes_exactly(name):
    """Each was taken after seed(0) and seven batches."""
    seed(0)
    expected = [batch.tolist() for batch in PINNED[name](data.DataLoader)][7:]
    loader = resumed(
        PINNED[name](StatefulDataLoader), json.loads((STORED / "state-1.json").read_text())[name]
    )
    assert [batch.tolist() for batch in loader] == expected and not loader.incidents


def test_the_plain_loader_has_no_state():
    assert not hasattr(DataLoader([]), "state_dict")


def test_a_script_that_saves_only_the_loader_gets_a_new_shuffle_in_each_epoch():
    """It seeds at its start, validates after each epoch, and is stopped once in each."""

    def build():
        seed(0)
        return StatefulDataLoader(Noisy(), 4, True, num_workers=1), data.DataLoader([0])

    loader, validation = build()
    epochs = []
    for _ in range(5):
        first, state = stopped(loader, 2)
        loader, validation = build()
        epochs.append(tuple(first + ids(resumed(loader, stored(state)))))
        list(validation)
    assert len(set(epochs)) == 5 and {tuple(sorted(epoch)) for epoch in epochs} == {tuple(range(24))}


@pytest.mark.parametrize("validates_first", [False, True])
def test_persistent_workers_get_a_new_shuffle_after_a_resume_between_epochs(validates_first):
    """The validation's draw then stands in for that of the workers' seed, which is not made again."""
    epochs, state = [], {}
    for _ in range(3):
        seed(0)
        loader = resumed(StatefulDataLoader(Noisy(), 4, True, num_workers=1, persistent_workers=True), state)
        if state and validates_first:
            list(data.DataLoader([0]))
        epochs.append(tuple(ids(loader)))
        state = stored(loader.state_dict())
    assert len(set(epochs)) == 3


@pytest.mark.parametrize("stop", [2, 8, ("end", 2)])
def test_a_script_that_wants_all_its_epochs_alike_and_saves_only_the_loader(stop):
    def build():
        return StatefulDataLoader(Noisy(), 4, True, num_workers=1)

    loader, seen = build(), []
    while len(seen) < 24:
        seed(1)
        for batch in loader:
            seen.append((batch.tolist(), torch.rand(()).item()))
            if len(seen) == stop:
                break
        if stop in (len(seen), ("end", len(seen) / 6)):
            loader = resumed(build(), stored(loader.state_dict()))
    assert seen == seen[:6] * 4


def test_two_loaders_without_workers_that_are_read_together():
    def build():
        return [StatefulDataLoader(range(24), 2, True) for _ in range(2)]

    pairs = zip(*(first := build()), strict=True)
    list(itertools.islice(pairs, 3))
    second = [resumed(one, other.state_dict()) for one, other in zip(build(), first, strict=True)]
    assert str(list(zip(*second, strict=True))) == str(list(pairs)) and not second[1].incidents


class ShufflesByTheClock(data.IterableDataset):
    def __iter__(self):
        return iter(torch.tensor(random.SystemRandom().sample(range(60), 60)).unsqueeze(1))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_does_not_repeat_itself_is_never_spliced(workers):
    def build(**options):
        return StatefulDataLoader(ShufflesByTheClock(), 6, num_workers=workers, **options)

    state = stopped(build())[1]
    with pytest.raises(RuntimeError, match="could not resume"):
        list(resumed(build(), state))
    loader = resumed(build(on_stream_loss="continue"), state)
    assert sorted(ids(loader)) == list(range(60)) and loader.incidents


def states_at_every_line_of_next(loader):
    """Those that a signal handler would get in the second `next()`, in this package or in the sampler."""
    states, asking = [], [loader]

    def trace(frame, event, _):
        if event == "line" and asking:
            states.append(asking[0].state_dict())
        return trace if re.search("steadyloader|sampler", frame.f_code.co_filename) else None

    next(batches := iter(loader))
    sys.settrace(trace)
    try:
        next(batches)
    finally:
        sys.settrace(None)
        asking.clear()  # Python cannot collect a generator's trace function
    return [next(equal) for _, equal in itertools.groupby(states, str)]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("sampler", ["shuffled", "KeepsItsPlace"])
def test_a_state_from_a_signal_handler_at_any_line_of_next(workers, sampler):
    def build():
        seed(0)
        return StatefulDataLoader(CountsInItsState(12), 2, num_workers=workers, **SAMPLERS[sampler](12))

    whole = ids(build())
    rests = [ids(resumed(build(), state)) for state in states_at_every_line_of_next(build())]
    # Only in its last lines, when the batch is on its way to the loop, has that been handed over.
    assert len(rests) > 1 and rests == [whole[2:]] * (len(rests) - 1) + [whole[4:]]


class CountsItsStates(Lines):
    def state_dict(self):
        self.calls = getattr(self, "calls", 0) + 1
        return super().state_dict()


@pytest.mark.parametrize("stop", [1, 5, 6, 13])
def test_snapshot_every_n_steps_without_workers(stop):
    def build(kind):
        every = {"snapshot_every_n_steps": 5} if kind is StatefulDataLoader else {}
        return kind(CountsItsStates([40]), 2, **every)

    assert train(build, StatefulDataLoader, {stop}) == train(build, data.DataLoader)
    assert len(list(loader := build(StatefulDataLoader))) == 20 and loader.dataset.calls == 5


@pytest.mark.parametrize("dataset", [CountsInItsState, lambda size, faults: Lines([size])])
def test_a_state_from_within_a_batch_that_is_long_after_a_snapshot(dataset, monkeypatch):
    def build():
        seed(0)
        return StatefulDataLoader(dataset(24, {}), 2, snapshot_every_n_steps=5)

    def load(self, index, load=Noisy.__getitem__):
        if index == 17:
            states.append((loader.state_dict(), generators))
        return load(self, index)

    loader, whole, states = build(), [], []
    with monkeypatch.context() as patch:
        patch.setattr(Noisy, "__getitem__", load)
        for batch in loader:
            whole.append(batch.tolist())
            torch.rand(())
            generators = trainers_generators()
    ((state, generators),) = states
    second = resumed(build(), stored(state))
    restore(generators)
    assert [(batch.tolist(), torch.rand(()))[0] for batch in second] == whole[8:] and not second.incidents


@pytest.mark.needs_linux
@pytest.mark.parametrize("failing", [{1}, {2}, {1, 2}, range(1000)])
def test_a_fork_that_fails_during_a_resume(failing, monkeypatch):
    def fork(fork=os.fork, forks=itertools.count(1)):  # noqa: B008
        if next(forks) in failing:
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        return fork()

    first, state = stopped(StatefulDataLoader(Noisy(), 2, num_workers=2))
    loader = resumed(StatefulDataLoader(Noisy(), 2, num_workers=2), state)
    monkeypatch.setattr(os, "fork", fork)
    if len(failing) > 2:
        with pytest.raises(RuntimeError, match="Cannot allocate memory"):
            list(loader)
    else:
        assert first + ids(loader) == list(range(24))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_has_a_place_of_its_own(duplicate):
    loader = StatefulDataLoader(Noisy(), 2, num_workers=1)
    state = stopped(loader, 3)[1]
    assert stopped(other := duplicate(loader), 8)[0] == list(range(16))
    assert ids(resumed(StatefulDataLoader(Noisy(), 2, num_workers=1), loader.state_dict()))[0] == 6
    assert ids(duplicate(resumed(other, state))) == ids(other) == list(range(6, 24))


def mutable_parts(value):
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    own = {id(value)} if isinstance(value, dict | list | torch.Tensor) else set()
    return own.union(*map(mutable_parts, members))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [CountsInItsState, lambda size: Lines([size, size])])
def test_states_share_nothing_that_can_be_changed(dataset, workers):
    def build():
        sampler = {"sampler": ShufflesInPlace(24)} if dataset is CountsInItsState else {}
        return StatefulDataLoader(dataset(24), 2, num_workers=workers, on_bad_sample="skip", **sampler)

    list(loader := build())
    states = [stopped(loader)[1], loader.state_dict()]
    second = resumed(build(), states[0])
    states += [second.state_dict(), second.state_dict()]
    parts = list(map(mutable_parts, states))
    assert len(set.union(*parts)) == sum(map(len, parts))
