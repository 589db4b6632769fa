"""Another number of ranks finishes an epoch of torch's DistributedSampler."""

import itertools
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import OFFLINE, Noisy, ids, reports, run, torchrun, write_script
from torch.utils.data import DistributedSampler

from steadyloader import StatefulDataLoader


def build(rank, ranks, size=50, batch_size=2, workers=0, state=None, **settings):
    sampler = DistributedSampler(range(size), ranks, rank, **settings)
    sampler.set_epoch(3)
    loader = StatefulDataLoader(Noisy(size), batch_size, sampler=sampler, num_workers=workers)
    loader.load_state_dict(state or {})
    return loader


@settings(max_examples=40)
@given(
    st.integers(20, 70),
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(0, 4)), min_size=2, max_size=4),
    st.sampled_from([0, 0, 1]),
)
def test_each_sample_comes_once_but_for_the_padding(size, jobs, workers):
    """Each job has its ranks, batch size and steps. All its ranks begin with the first rank's state."""
    seen, state, last_ranks = [], None, None
    for number, (ranks, batch_size, steps) in enumerate(jobs):
        if ranks == last_ranks:  # only with other ranks may the batch size change
            batch_size = state["rank_0"][0]["batch_size"]
        loaders = [build(rank, ranks, size, batch_size, workers, state) for rank in range(ranks)]
        batches = [
            list(itertools.islice(each, None if number == len(jobs) - 1 else steps)) for each in loaders
        ]
        assert len(set(map(len, batches))) == 1
        seen += [index for own in batches for index in ids(own)]
        state = loaders[0].state_dict()
        last_ranks = state["rank_0"][0]["share"][0]
        if state["rank_0"][0]["is_over"]:
            break
    assert set(seen) == set(range(size)) and len(seen) - size < max(ranks for ranks, _, _ in jobs)


def stopped(loader, steps=3):
    list(itertools.islice(loader, steps))
    return loader.state_dict()


def test_the_next_epoch_is_torchs_and_a_second_resume_is_exact():
    loader = build(1, 3, workers=2, state=stopped(build(0, 2, workers=2)))
    list(itertools.islice(batches := iter(loader), 2))
    again = build(1, 3, workers=2, state=loader.state_dict())
    assert str(list(again)) == str(list(batches)) and not again.incidents
    assert ["these 3 divide the rest" in incident.summary for incident in loader.incidents] == [True]
    assert ids(again) == list(again.sampler)


def test_an_earlier_releases_state_for_a_sampler_over_some_of_the_ranks(monkeypatch):
    """As under tensor parallelism. That state has the world's size, and not the sampler's."""
    monkeypatch.setattr("steadyloader.torch_private.world_size_and_rank", lambda: (4, 0))
    state = stopped(build(0, 2))
    del state["rank_0"][0]["share"]
    assert ids(build(0, 2, state=state)) == ids(build(0, 2))[6:]


def test_new_ranks_have_augmentations_of_their_own():
    state = stopped(build(0, 2, workers=1))
    noise = [next(iter(build(rank, 3, workers=1, state=state)))[0, 2].item() for rank in range(3)]
    assert len(set(noise)) == 3


def test_drop_last_keeps_the_ranks_in_step_without_padding():
    state = stopped(build(0, 2, drop_last=True))
    rests = [ids(build(rank, 4, state=state, drop_last=True)) for rank in range(4)]
    assert list(map(len, rests)) == [9] * 4 and max(Counter(itertools.chain(*rests)).values()) == 1


def test_another_order_is_refused():
    with pytest.raises(ValueError, match="this sampler gives another order"):
        iter(build(0, 3, state=stopped(build(0, 2)), seed=1))


def test_more_ranks_through_distributed_checkpoint():
    script = write_script("""
        import itertools, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        from steadyloader import StatefulDataLoader

        dist.init_process_group("gloo")
        sampler = torch.utils.data.DistributedSampler(range(60))
        loader = StatefulDataLoader(range(60), 2, sampler=sampler, num_workers=1)
        if sys.argv[1] == "rest":
            dcp.load({"loader": loader}, checkpoint_id="saved")
        with open(f"seen-{sys.argv[1]}-{dist.get_rank()}", "w") as file:
            for batch in itertools.islice(loader, 6 if sys.argv[1] == "first" else None):
                print(*batch.tolist(), file=file)
        dcp.save({"loader": loader}, checkpoint_id="saved" if sys.argv[1] == "first" else "again")
        dist.destroy_process_group()
    """)
    for command in (torchrun(script, "first"), torchrun(script, "rest", ranks=3)):
        status, output = run(command, env=OFFLINE)
        assert status == 0, output
    seen = [int(word) for path in Path().glob("seen-*") for word in path.read_text().split()]
    assert sorted(seen) == list(range(60)) and {report["cause"] for report in reports()} == {"resume-differs"}
