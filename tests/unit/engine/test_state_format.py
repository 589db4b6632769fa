"""Format 1 of a loader's state, pinned key by key. A failure here means that the format has changed."""

import copy
import json
import pickle
import random
from typing import NamedTuple

import pytest
from support import STORED

from steadyloader.engine.resume import codec, state_format
from steadyloader.engine.resume.identity import Identity
from steadyloader.engine.resume.sampler_tracker import SamplerPosition, SamplerState
from steadyloader.engine.resume.state_format import InProcessBatch, LoaderState, Share
from steadyloader.engine.sampling.index_stream import IndexMark
from steadyloader.engine.state import state_text
from steadyloader.engine.state.snapshots import (
    FirstUses,
    MadeBatch,
    StreamMark,
    StreamPosition,
    StreamState,
    WorkerState,
)
from steadyloader.transport.unpacking import pack_index

TEXTS = [state_text.write(pickle.dumps(random.Random(seed).getstate())) for seed in range(3)]
A, B, C = ({"random": state_text.read(text)} for text in TEXTS)


def own(number):
    return pickle.dumps({"place": number})


# Every field has a value that is not its default, so that none can be dropped or swapped unnoticed.
STREAM = StreamPosition(
    epoch=20,
    shared_seed=21,
    start_states=A,
    mark=StreamMark(batches=22, items=23, digest=24),
    seconds=2.5,
    earlier_marks=(StreamMark(1, 2, 3),),
    fingerprint=(25, 26),
    saved=(
        StreamState(
            pickled=own(27),
            mark=StreamMark(4, 5, 6),
            seconds=1.5,
            states=C,
            one_later=(StreamMark(7, 8, 9), B),
            is_exhausted=True,
        ),
    ),
    failed=(28,),
    ended=True,
    origin=own(29),
)
STORED_STREAM = {
    "epoch": 20,
    "shared_seed": 21,
    "start_states": {"random": 0},
    "mark": [22, 23, 24],
    "seconds": 2.5,
    "earlier_marks": [[1, 2, 3]],
    "fingerprint": [25, 26],
    "saved": [[{"place": 27}, [4, 5, 6], 1.5, {"random": 2}, [[7, 8, 9], {"random": 1}], True]],
    "failed": [28],
    "ended": True,
    "origin": {"place": 29},
}
STATE = LoaderState(
    identity=Identity(
        dataset="Birds", size=90, batch_size=2, world_size=4, rank=3, num_workers=5, is_stream=False
    ),
    sampler=SamplerPosition(
        now=SamplerState(states=A, attributes={"0.epoch": 1}, own_state={"at": 2}),
        start=SamplerState(states=A, attributes={}),
        pulled=11,
        digest=12,
        is_exhausted=True,
        has_place_in_state=False,
        ahead=([13, 14],),
        before_first=A,
    ),
    loader_epoch=6,
    handed_over=7,
    is_over=True,
    base_seed=8,
    shared_seed=9,
    workers_epoch=10,
    is_autoscaled=True,
    turn=1,
    workers=[
        WorkerState(
            states=A,
            last=MadeBatch(
                epoch=15,
                packed_index=pack_index([16]),
                states_before=A,
                fingerprint=(17,),
                dataset_state_before=own(18),
                seed=19,
            ),
            first_uses=FirstUses(packed_indices=(pack_index([0]),), states_after_first=A),
            earlier_stream=STREAM,
            dataset_state=own(30),
        )
    ],
    tasks=[(31, 2, pack_index([32]))],
    indices=IndexMark(
        pulled=33,
        ahead=[pack_index([34])],
        opening=[pack_index([35])],
        recent=[pack_index([36])],
        spares=[37],
    ),
    share=Share(ranks=4, rank=3, taken_before=38),
    epoch_starts=(39,),
    interrupted_at=(40,),
    dataset_state=own(41),
    last=InProcessBatch(dataset_state_before=own(42), states_before=B, fingerprint=(43,), index=[44]),
    earlier=(InProcessBatch(None, C, (45,), {"row": 46}),),
    states_for_next=B,
    drawn_from=["random"],
)
ENTRY = {
    "dataset": "Birds",
    "size": 90,
    "batch_size": 2,
    "world_size": 4,
    "rank": 3,
    "num_workers": 5,
    "is_stream": False,
    "loader_epoch": 6,
    "handed_over": 7,
    "is_over": True,
    "base_seed": 8,
    "shared_seed": 9,
    "workers_epoch": 10,
    "turn": 1,
    "is_autoscaled": True,
    "sampler": {
        "now": {"states": {"random": 0}, "attributes": {"0.epoch": 1}, "own_state": {"at": 2}},
        "start": {"states": {"random": 0}, "attributes": {}, "own_state": None},
        "pulled": 11,
        "digest": 12,
        "is_exhausted": True,
        "has_place_in_state": False,
        "ahead": [[13, 14]],
        "before_first": {"random": 0},
    },
    "workers": [
        {
            "states": {"random": 0},
            "dataset_state": {"place": 30},
            "last": [15, [16], {"random": 0}, [17], {"place": 18}, 19],
            "first_uses": [[[0]], {"random": 0}],
            "stream": None,
            "earlier_stream": STORED_STREAM,
        }
    ],
    "tasks": [[31, 2, [32]]],
    "reader": {"pulled": 33, "ahead": [[34]], "opening": [[35]], "recent": [[36]]},
    "excluding": [[], [37]],
    "dataset_state": {"place": 41},
    "last": [{"place": 42}, {"random": 1}, [43], [44]],
    "states_for_next": {"random": 1},
    "drawn_from": ["random"],
    "share": [4, 3, 38],
    "epoch_starts": [39],
    "interrupted_at": [40],
    "earlier": [[None, {"random": 2}, [45], {"key": {"row": 46}}]],
    "fingerprints": "1",
    "generators": TEXTS,
}


def stored(entry):
    return {"format": 1, "kind": "loader-state", "rank_3": (entry,)}


def test_every_field_has_its_place_in_format_1():
    assert state_format.write(STATE) == stored(ENTRY)
    assert state_format.read(stored(ENTRY), 3) == STATE


@pytest.mark.parametrize("name", ["map", "stream"])
def test_a_stored_example_is_written_again_as_it_was(name):
    example = json.loads((STORED / "state-1.json").read_text())[name]
    (entry,) = state_format.write(state_format.read(example, 0))["rank_0"]
    assert entry["sampler"].pop("before_first") == {}  # which the example predates
    assert [entry] == example["rank_0"]


def test_indices_that_an_earlier_release_held_back_come_first():
    saved = state_format.read(stored(ENTRY | {"excluding": [[[47]], [37]]}), 3)
    assert saved.sampler.ahead == ([47], [13, 14]) and saved.indices.spares == [37]


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry["sampler"].pop("digest"),
        lambda entry: entry["sampler"].update(colour=1),
        lambda entry: entry["last"].pop(),
        lambda entry: entry["tasks"][0].append(1),
        lambda entry: entry["workers"][0]["earlier_stream"]["mark"].pop(),
        lambda entry: entry["generators"].pop(),
    ],
)
def test_damage_deep_inside_is_refused(damage):
    entry = copy.deepcopy(ENTRY)
    damage(entry)
    with pytest.raises(ValueError, match="the loader's state is damaged"):
        state_format.read(stored(entry), 3)


class Reordered(NamedTuple):
    items: int
    batches: int


def test_the_order_of_a_records_fields_does_not_reach_the_format():
    form = codec.as_list(Reordered, {"batches": codec.AS_IS, "items": codec.AS_IS})
    assert form.write(Reordered(items=8, batches=4), codec.Shared()) == [4, 8]
    assert form.read([4, 8], codec.Shared()) == Reordered(items=8, batches=4)


@pytest.mark.parametrize("form", [codec.as_list, codec.as_dict])
def test_a_renamed_field_is_an_error(form):
    with pytest.raises(TypeError, match=r"\['items', 'rows'\]"):
        form(Reordered, {"batches": codec.AS_IS, "rows": codec.AS_IS})
