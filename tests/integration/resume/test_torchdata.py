"""torchdata's own StatefulDataLoader on this engine, beside itself without it."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from support import Noisy, Times, command, ids, needs, outline, segfault, wait_for, worker_id, write_script
from torch.distributed import checkpoint

import steadyloader

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
pytestmark = [pytest.mark.uses_torchs_workers, pytest.mark.filterwarnings("ignore:.*set_vital")]


class Lines(torch.utils.data.IterableDataset):
    def __init__(self, size, faults=None):
        self.rows, self.place = Noisy(size, faults), 0

    def __iter__(self):
        while self.place < 11 + 4 * worker_id():
            self.place += 1
            yield self.rows[self.place + 100 * worker_id()]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def built(dataset, is_ours, faults=None, **settings):
    (steadyloader.install if is_ours else steadyloader.uninstall)()
    torch.manual_seed(0)
    return StatefulDataLoader(dataset(24, faults), 2, shuffle=dataset is Noisy, **settings)


def rows(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("dataset", [Noisy, Lines])
@pytest.mark.parametrize("is_persistent", [False, True])
def test_the_same_batches_through_a_crash(dataset, is_persistent):
    settings = {"num_workers": 2, "persistent_workers": is_persistent}
    theirs = built(dataset, False, **settings)
    expected = [rows(theirs), rows(theirs)]
    ours = built(dataset, True, {9: Times(segfault)}, **settings)
    assert [rows(ours), rows(ours)] == expected and [entry[1] for entry in outline(ours)] == ["retried"]


@pytest.mark.parametrize("dataset", [Noisy, Lines])
@pytest.mark.parametrize(("workers", "every"), [(0, 1), (2, 1), (2, 4)])
@pytest.mark.parametrize(("we_save", "we_load"), [(True, False), (False, True), (True, True)])
def test_checkpoints_open_both_ways(dataset, workers, every, we_save, we_load):
    settings = {"num_workers": workers, "snapshot_every_n_steps": every}
    first = built(dataset, we_save, **settings)
    list(itertools.islice(batches := iter(first), 3 + workers))
    torch.save(first.state_dict(), "state.pt")
    rest = list(batches)
    second = built(dataset, we_load, **settings)
    second.load_state_dict(torch.load("state.pt"))
    resumed = list(second)
    assert ids(resumed) == ids(rest) and rest
    assert (rows(resumed) == rows(rest)) == bool(we_save and we_load and workers)


@pytest.mark.parametrize("we_save", [False, True])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoint_opens_both_ways(we_save):
    first = built(Noisy, we_save, num_workers=2)
    list(itertools.islice(batches := iter(first), 3))
    checkpoint.save({"loader": first}, checkpoint_id="saved")
    rest = list(batches)
    checkpoint.load({"loader": (second := built(Noisy, True, num_workers=2))}, checkpoint_id="saved")
    assert ids(resumed := list(second)) == ids(rest) and (rows(resumed) == rows(rest)) == we_save


def test_torchs_sampler_without_workers_resumes_in_the_same_shuffle():
    def build(seed):
        steadyloader.install()
        torch.manual_seed(seed)
        sampler = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(range(24)), 2, False)
        return StatefulDataLoader(Noisy(), batch_sampler=sampler)

    list(itertools.islice(batches := iter(first := build(0)), 3))
    (second := build(1)).load_state_dict(first.state_dict())
    assert ids(second) == ids(batches)


def test_out_of_order_a_batch_that_is_late_is_not_lost():
    def build():
        steadyloader.install()
        dataset = Noisy(10, {0: lambda: wait_for(Path("go").exists)})
        return StatefulDataLoader(dataset, num_workers=2, in_order=False)

    seen = ids(itertools.islice(batches := iter(first := build()), 2))
    (second := build()).load_state_dict(first.state_dict())
    rest = iter(second)
    Path("go").touch()
    assert sorted(seen + ids(rest)) == sorted(seen + ids(batches)) == list(range(10))


@needs("datasets")
@pytest.mark.parametrize(("every", "steps"), [(1, 1), (4, 2)])
def test_a_hugging_face_stream_early_in_persistent_workers_second_epoch(every, steps):
    import datasets

    def build():
        steadyloader.install()
        stream = datasets.Dataset.from_dict({"x": range(24)}).to_iterable_dataset(2)
        settings = {"num_workers": 2, "persistent_workers": True, "snapshot_every_n_steps": every}
        return StatefulDataLoader(stream, 2, collate_fn=list, **settings)

    list(first := build())
    list(itertools.islice(batches := iter(first), steps))
    (second := build()).load_state_dict(first.state_dict())
    assert list(second) == list(batches) != []


@pytest.mark.slow
def test_scan_and_replay():
    script = write_script("""
        from torchdata.stateful_dataloader import StatefulDataLoader
        from support import Noisy, error

        list(StatefulDataLoader(Noisy(24, {7: error}), 4, shuffle=True, num_workers=2))
    """)
    status, output, errors = command("scan", "--json", script)
    (scanned,) = json.loads(output)["loaders"]
    assert status == 1 and [bad["sample"]["index"] for bad in scanned["bad_samples"]] == [7], errors
    assert command("run", script)[0] == 1
    status, output, errors = command("replay", "steadyloader-reports", script)
    assert status == 1 and "broken record" in output + errors
