import json
import os
import re
import signal
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import command, finish, free_port, is_gone, reports, start, wait_for, write_script
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from steadyloader.commands.scan import tally
from steadyloader.commands.scan.in_job.plan import plan_for
from steadyloader.commands.scan.in_job.sharing import Share
from steadyloader.report.sample_files import files_of

DATA = """
import os, sys, time, torch, support
from torch.utils.data import DataLoader, IterableDataset, random_split

class Records:
    def __init__(self, size=64, **faults):
        self.size, self.faults = size, {int(name[1:]): fault for name, fault in faults.items()}
    def __len__(self):
        return self.size
    def __getitem__(self, index):
        path = f"records/{index:04}.bin"
        odd = self.faults.get(index, lambda: None)()
        return {"image": torch.ones(3, 4) if odd is None else odd, "label": index}

class Validation(Records):
    pass

def train(loader):
    try:
        for batch in loader:
            print("TRAINING")
    finally:
        open("checkpoint", "w")
"""


def scan(source, *flags, target=("train.py",)):
    write_script(DATA, "data.py")
    write_script("from data import *\n" + textwrap.dedent(source))
    status, output, errors = command("scan", "--json", *flags, *target)
    assert output, errors
    return status, json.loads(output)


def found(loader):
    return {entry["sample"]["index"]: entry["cause"] for entry in loader["bad_samples"]}


def coverage(result):
    return [(loader["dataset"], loader["read"], loader["complete"]) for loader in result["loaders"]]


@pytest.mark.slow
def test_every_kind_of_bad_sample_is_listed_and_nothing_is_trained():
    status, result = scan(
        """
        print("the script's own output")
        records = Records(
            100, _3=support.segfault, _17=support.error, _40=lambda: time.sleep(60),
            _41=lambda: torch.ones(1, 4), _99=support.error,
            _55=lambda: torch.full((3, 4), float("nan")),
        )
        loader = DataLoader(random_split(records, [100])[0], 8, shuffle=True, num_workers=2, drop_last=True)
        other = DataLoader(Validation(10), 4)
        train(loader)
        """,
        "--sample-timeout=1",
    )
    assert (status, result["clean"], result["complete"]) == (1, False, True)
    assert coverage(result) == [("Records", 100, True), ("Validation", 10, True)]
    first = result["loaders"][0]
    assert found(first) == {
        3: "native-crash-on-sample",
        17: "bad-sample",
        40: "hang-on-sample",
        41: "collate-mismatch",
        99: "bad-sample",
    }
    assert [entry["files"] for entry in first["bad_samples"][:2]] == [
        ["records/0003.bin"],
        ["records/0017.bin"],
    ]
    assert [sample["index"] for sample in first["notes"]["non_finite"]["samples"]] == [55]
    assert not Path("checkpoint").exists()
    assert {incident["sample"]["index"] for incident in reports()} == {3, 17, 40, 99}

    Path("scan.json").write_text(json.dumps(result))
    text = command("explain", "scan.json")[1]
    assert "bad-sample: 2 samples" in text
    assert "sample 3  records/0003.bin  SIGSEGV" in text
    assert "Found 5 bad samples in 110 samples of 2 loaders" in text


def test_a_scan_says_what_it_covered_and_notes_do_not_fail_it():
    write_script(DATA, "data.py")
    write_script(
        """from data import *
def pad(samples):
    return torch.nn.utils.rnn.pad_sequence([sample["image"] for sample in samples])
records = Records(_5=lambda: torch.ones(9, 4), _6=lambda: torch.ones(3, 4) / 0, _40=lambda: time.sleep(2))
train(DataLoader(records, 8, collate_fn=pad))
"""
    )
    status, output, errors = command("scan", "train.py")
    assert status == 0
    assert "read 64 of 64 samples" in output
    assert "has shape [9, 4], where most have shape [3, 4]: sample 5" in output
    assert "NaN or infinite values: sample 6" in output
    assert float(re.search(r"slowest: sample 40 \(([\d.]+)", output)[1]) >= 2
    assert "All 64 samples of 1 loader load, but 1 stands out" in output and "Clean" not in output
    assert "64/64" in errors
    assert "samples/s" in errors
    assert not reports()


@pytest.mark.parametrize(
    ("in_hand", "message", "files"),
    [
        (["7.jpg", "pictures/7.jpg", "masks/7.jpg"], "cannot read pictures/7.jpg", ["pictures/7.jpg"]),
        (["7.jpg", "masks/7.jpg"], "cannot read pictures/7.jpg", ["7.jpg"]),
        (["7.jpg", "masks/7.jpg"], "empty image", ["7.jpg", "masks/7.jpg"]),
        (["half an emoji \ud83d at example.com", "7.jpg"], "empty image", ["7.jpg"]),
    ],
)
def test_which_of_the_files_in_hand_is_named(in_hand, message, files):
    frame = {"locals": {f"name{number}": repr(name) for number, name in enumerate(in_hand)}}
    assert files_of({"python_stack": [frame], "error": {"message": message}}) == files


def test_the_parts_of_paths_do_not_crowd_out_the_files():
    files = ["pictures/2.jpg", "masks/2.png"]
    for file in map(Path, files):
        file.parent.mkdir()
        file.touch()
    frame = {"locals": {f"name{n}": repr(name) for n, name in enumerate(["2.jpg", "2.png", *files])}}
    assert files_of({"python_stack": [frame], "error": {"message": "empty mask"}}) == files


def test_a_truncated_jpeg_is_named_though_no_variable_or_message_has_its_path():
    status, result = scan(
        """
        import numpy
        from PIL import Image
        for number in range(6):
            Image.effect_noise((64, 64), 50).save(f"{number}.jpg")
        os.truncate("4.jpg", 900)
        class Pictures(Records):
            def __getitem__(self, index):
                return numpy.array(Image.open(f"{index}.jpg").convert("RGB"))
        train(DataLoader(Pictures(6), 2))
        """
    )
    assert (status, [entry["files"] for entry in result["loaders"][0]["bad_samples"]]) == (1, [["4.jpg"]])


def test_the_collate_function_is_part_of_loading():
    status, result = scan(
        """
        def decode(indices):
            if 5 in indices:
                support.error()
            if 20 in indices:
                support.segfault()
            return [{}.keys() if index == 9 else index for index in indices]
        def stack(samples):
            return torch.stack([sample.pop("image") for sample in samples])
        class Views(Records):
            def __getitem__(self, index):
                return {"x": {}.keys() if index == 9 else index}
        loaders = [
            DataLoader(range(32), 4, collate_fn=lambda some: len(decode(some))),
            DataLoader(Records(_7=lambda: torch.ones(2)), 4, collate_fn=stack),
            DataLoader(Views(), 4, collate_fn=list, num_workers=1),
        ]
        train(loaders[0])
        """
    )
    assert (status, result["complete"]) == (1, True)
    assert list(map(found, result["loaders"])) == [
        {5: "bad-sample", 20: "collate-failure"},
        {7: "collate-mismatch"},
        {9: "unpicklable-batch"},
    ]
    assert [loader["read"] for loader in result["loaders"]] == [32, 64, 64]


def test_a_loader_is_clean_just_when_its_own_batches_can_be_made():
    status, result = scan(
        """
        class Keyed(Records):
            def __getitem__(self, index):
                return 0, {"x": 1} if index == 0 else {"x": 1, "y": 2}
        class Short(support.NoisyStream):
            def __len__(self):
                return 100
        class Pooled(IterableDataset):
            def __iter__(self):
                with torch.multiprocessing.Pool(1) as pool:
                    yield from pool.map(abs, range(5))
        odd = lambda: torch.ones(2)
        shared = Records(_9=odd)
        loaders = [
            DataLoader(shared, 1),
            DataLoader(shared, 8),
            DataLoader(Records(), batch_sampler=[[0, 1], [2, 3]], collate_fn=lambda some: some.typo),
            DataLoader(Records(_1=odd, _7=odd), batch_sampler=[[0, 1, 2], [7]]),
            DataLoader(Keyed(), 8, shuffle=True),
            DataLoader(Records(_0=odd, _1=odd), 2, worker_init_fn=sys.exit),
            DataLoader(Pooled()),
            DataLoader(Short()),
        ]
        train(loaders[0])
        """
    )
    misfit = "collate-mismatch"
    assert status == 1
    assert list(map(found, result["loaders"])) == [{}, {9: misfit}, {}, {1: misfit}, {0: misfit}, {}, {}, {}]
    assert result["loaders"][2]["problems"][0]["cause"] == "collate-failure"
    assert [loader["complete"] for loader in result["loaders"]] == [True] * 7 + [False]


def test_a_sampler_of_ones_own_is_taken_at_its_word():
    status, result = scan(
        """
        from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler
        class Mapped:
            def __init__(self, sampler, change):
                self.sampler, self.change = sampler, change
            def __iter__(self):
                return map(self.change, self.sampler)
        class Own:
            def __init__(self, keys):
                self.keys = keys
            def __iter__(self):
                return iter(self.keys)
        class Lists(Records):
            def __getitem__(self, keys):
                return torch.stack([Records.__getitem__(self, key)["image"] for key in keys])
        class Pairs(Lists):
            def __getitem__(self, keys):
                return super().__getitem__(keys)[1]
        class Clips(Records):
            def __getitem__(self, key):
                return 1 // (key != [1, 2])
        class ByTensor(Records):
            def __getitem__(self, key):
                return super().__getitem__(key.item())
        def stack(samples):
            return torch.stack([sample["image"] for sample in samples])
        def at_most_eight(samples):
            assert len(samples) <= 8
        odd = lambda: torch.ones(2)
        two_shapes = {f"_{index}": odd for index in range(0, 16, 2)}
        buckets = [*range(0, 16, 2), *range(1, 16, 2)]
        lists = BatchSampler(SequentialSampler(range(12)), 4, False)
        loaders = [
            DataLoader(Records(_40=support.error), 4, sampler=Mapped(range(8), lambda key: key + 36)),
            DataLoader(Records(16, **two_shapes), 4, sampler=Own(buckets)),
            DataLoader(Records(16, **two_shapes), 4, sampler=buckets),
            DataLoader(Records(9, _8=odd), 4, sampler=Own(range(9)), drop_last=True),
            DataLoader(Records(17), 8, shuffle=True, collate_fn=at_most_eight),
            DataLoader(Lists(12, _1=support.error, _6=odd), None, sampler=lists),
            DataLoader(Lists(12), None, sampler=Own([[0, 1, 2], list(range(2, 12))])),
            DataLoader(Records(12, _9=odd), 4, sampler=Own([0, 1, 2, 3] * 3), collate_fn=stack),
            DataLoader(Records(5, _4=odd), batch_sampler=Own([[0, 1, 2, 3], [4]]), collate_fn=stack),
            DataLoader(Clips(4), None, sampler=Own([[0, 1], [0, 2], [1, 1], [1, 2]])),
            DataLoader(ByTensor(8, _7=support.error), 4, sampler=Own(torch.tensor([0, 1] * 4))),
            DataLoader(Pairs(12), None, sampler=lists),
        ]
        train(loaders[0])
        """
    )
    assert (status, result["complete"]) == (1, True)
    bad = [[entry["sample"]["index"] for entry in loader["bad_samples"]] for loader in result["loaders"]]
    assert bad == [[40], [], [], [8], [], [[1], [4, 5, 6, 7]], [], [9], [4], [[1, 2]], [7], []]
    assert [loader["read"] for loader in result["loaders"]] == [64, 16, 16, 9, 17, 12, 12, 12, 5, 4, 8, 12]
    assert not any(loader["problems"] for loader in result["loaders"])


def test_a_spawned_process_without_a_rank_is_waited_for_and_a_manager_is_not():
    status, result = scan(
        """
        def work(number):
            time.sleep(2 * number)
            train(DataLoader(Records(**{"_3": support.error} if number else {}), 8))
        manager = torch.multiprocessing.Manager()
        open("manager", "w").write(str(manager._process.pid))
        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
        """
    )
    assert (status, result["complete"]) == (1, True)
    wait_for(lambda: is_gone(int(Path("manager").read_text())))
    assert [(one["rank"], one["read"], found(one)) for one in result["loaders"]] == [
        (0, 64, {}),
        (1, 64, {3: "bad-sample"}),
    ]


def test_a_process_with_another_target_is_waited_for():
    status, result = scan(
        """
        def evaluate():
            train(DataLoader(Validation(8), 4))
        def learn():
            time.sleep(2)
            train(DataLoader(Records(_3=support.error), 4))
        for target in (evaluate, learn):
            torch.multiprocessing.Process(target=target).start()
        """
    )
    assert (status, list(map(found, result["loaders"]))) == (1, [{}, {3: "bad-sample"}])


def test_what_has_no_end_is_never_called_clean_unless_its_keys_are_known():
    status, result = scan(
        """
        import itertools
        class Cycle:
            def __init__(self, keys):
                self.keys = keys
            def __iter__(self):
                return itertools.cycle(self.keys)
        class Forever(IterableDataset):
            def __iter__(self):
                return itertools.count()
        class Broken(IterableDataset):
            def __iter__(self):
                return (1 // (7 - n) for n in range(20))
        loaders = [
            DataLoader(Records(_50=support.error), 4, sampler=Cycle([0, 1])),
            DataLoader({"a": 1, "b": 2}, 4, sampler=Cycle("a")),
            DataLoader(Forever(), 4),
            DataLoader(support.NoisyStream(), 4, num_workers=2),
            DataLoader(Broken(), 4),
        ]
        train(loaders[0])
        """,
        "--max-samples=100",
    )
    assert (status, result["complete"]) == (1, False)
    assert coverage(result) == [
        ("Records", 64, True),
        ("dict", 104, False),
        ("Forever", 104, False),
        ("NoisyStream", 23, True),
        ("Broken", 4, False),
    ]
    assert found(result["loaders"][0]) == {50: "bad-sample"}
    assert result["loaders"][4]["bad_samples"][0]["sample"]["position"] == 7


def test_it_stops_early_when_nothing_loads_but_not_for_a_damaged_start():
    status, result = scan(
        """
        class Missing(Records):
            def __getitem__(self, index):
                return open(f"/nowhere/{index}.bin")
        class BadStart(Records):
            def __getitem__(self, index):
                return 1 // (index >= 1100)
        loaders = [DataLoader(Missing(10**8), 16), DataLoader(BadStart(3000), 16)]
        train(loaders[0])
        """
    )
    missing, bad_start = result["loaders"]
    assert (status, missing["complete"], missing["bad_samples"]) == (1, False, [])
    assert [problem["cause"] for problem in missing["problems"]] == ["every-sample-fails"]
    assert (bad_start["complete"], list(found(bad_start))) == (True, list(range(1100)))


LATE = """
    train(DataLoader(Validation(8), 4))
    train_loader = DataLoader(Records(_9=support.error), 4)
    train(train_loader)
"""


def test_loader_waits_for_the_one_that_it_names():
    status, result = scan(LATE, "--loader", "train")
    assert (status, coverage(result), found(result["loaders"][0])) == (
        1,
        [("Records", 64, True)],
        {9: "bad-sample"},
    )


def test_a_loader_that_never_comes_is_not_clean():
    status, result = scan(LATE, "--loader", "test")
    assert (status, result["clean"], result["loaders"]) == (1, False, [])
    assert "1: Validation, built at" in result["unfinished"]


def test_lightnings_sanity_check_does_not_hide_the_training_loader():
    status, result = scan(
        """
        import lightning
        class Model(lightning.LightningModule):
            def train_dataloader(self):
                return DataLoader(Records(_60=support.error), 4, shuffle=True)
            def val_dataloader(self):
                return DataLoader(Validation(8, _1=support.error), 4)
            def training_step(self, batch):
                sys.exit("trained")
            def validation_step(self, batch):
                pass
            def configure_optimizers(self):
                pass
        lightning.Trainer(logger=False, enable_checkpointing=False, accelerator="cpu").fit(Model())
        """
    )
    assert (status, coverage(result)) == (1, [("Validation", 8, True), ("Records", 64, True)])
    assert list(map(found, result["loaders"])) == [{1: "bad-sample"}, {60: "bad-sample"}]


def test_a_callable_may_give_datasets():
    status, result = scan(
        """
        class Boxes(Records):
            def __getitem__(self, index):
                return torch.ones(index % 7, 4)
        def make():
            list(DataLoader(Validation(4)))
            return Records(_2=lambda: torch.ones(4)), Boxes(), 10
        """,
        target=["train:make"],
    )
    assert (status, list(map(found, result["loaders"]))) == (1, [{2: "collate-mismatch"}, {}])
    assert not result["loaders"][1]["problems"]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("nowhere:make", "there is no module nowhere"),
        ("os:make", "os has no make"),
        ("no.py", "no such script"),
    ],
)
def test_a_wrong_target_is_named(target, message):
    status, _, errors = command("scan", target)
    assert status
    assert message in errors


def test_ranks_share_the_work_and_what_follows_the_job_is_not_run():
    torchrun = f"{sys.executable} -m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1"
    status, result = scan(
        """
        class Logged(Records):
            def __getitem__(self, index):
                with open(f"rank{os.environ['RANK']}", "a") as log:
                    print(index, file=log)
                return super().__getitem__(index)
        torch.distributed.init_process_group("gloo")
        records = Logged(61, _13=lambda: torch.ones(2))
        train(DataLoader(records, 4, sampler=torch.utils.data.DistributedSampler(records), num_workers=1))
        """,
        target=["--", "sh", "-c", f"{torchrun} --master-port={free_port()} train.py; touch published"],
    )
    assert (status, coverage(result), found(result["loaders"][0])) == (
        1,
        [("Logged", 61, True)],
        {13: "collate-mismatch"},
    )
    shares = [set(map(int, Path(f"rank{rank}").read_text().split())) for rank in (0, 1)]
    assert shares[0] | shares[1] == set(range(61))
    assert len(shares[0] & shares[1]) <= 1  # the last sample is also tried beside another
    assert min(map(len, shares)) > 20
    assert not Path("published").exists()


def test_an_interrupted_scan_keeps_what_it_found():
    write_script(DATA, "data.py")
    write_script(
        "from data import *\nrecords = Records(_0=support.error, _33=lambda: time.sleep(99))\n"
        "train(DataLoader(records, 2, num_workers=2))"
    )
    process = start([sys.executable, "-m", "steadyloader", "scan", "train.py"], start_new_session=True)
    wait_for(reports)
    children = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)
    status, output = finish(process)
    assert status == 130
    assert "sample 0  records/0000.bin  ValueError: broken record" in output
    assert "Incomplete: it was interrupted" in output
    assert "Traceback" not in output
    wait_for(lambda: all(is_gone(child.pid) for child in children))


@given(st.integers(1, 300), st.integers(1, 40), st.booleans(), st.integers(1, 5))
def test_the_shares_of_a_plan_hold_each_sample_once(size, batch_size, shuffle, parts):
    loader = DataLoader(range(size), batch_size, shuffle, drop_last=True)
    plans = [plan_for(loader, Share(part, parts)) for part in range(parts)]
    batches = [batch for plan in plans for batch in plan.batches if batch.added]
    assert sorted(key for batch in batches for key in batch.keys) == list(range(size))
    assert all(len(batch.keys) == batch_size for batch in batches if batch.is_real)


def test_a_plan_keeps_to_the_samplers_keys():
    def keys(**settings):
        return [
            key for batch in plan_for(DataLoader(range(9), **settings), Share()).batches for key in batch.keys
        ]

    assert sorted(keys(sampler=SubsetRandomSampler([7, 2]))) == [2, 7]
    assert sorted(map(int, keys(sampler=SubsetRandomSampler(torch.tensor([7, 2]))))) == [2, 7]
    assert sorted(keys(sampler=[4, 5], batch_size=2)) == [4, 5]
    assert set(keys(batch_sampler=[[4, 5], [1]])) == set(range(9))
    assert sorted(keys(sampler=iter([3, 1, 30, 2]))) == [1, 2, 3, 30]
    assert sorted(keys(sampler=WeightedRandomSampler([1] * 11, 2))) == list(range(11))
    lists = BatchSampler(SequentialSampler(range(9)), 4, drop_last=True)
    assert keys(sampler=lists, batch_size=None) == [[key] for key in range(9)]


def test_the_tally_does_not_grow_with_the_samples():
    counter = tally.Tally()
    for number in range(40_000):
        counter.add(f"sample[{number % 300}]", f"shape [{number}]", 1, lambda: [0])
        counter.add("sample", "a mapping", 1, lambda: [0])
    assert len(counter.counts) == 256
    assert max(map(len, counter.counts.values())) == 33
    assert counter.counts["sample"]["a mapping"] == [40_000, [0] * tally.MAX_EXAMPLES]


def test_a_sample_that_stands_out_is_not_called_clean_and_can_be_excluded():
    script = write_script("""
        import torch
        rows, labels = torch.rand(600, 4), torch.arange(600) % 10
        rows[40, 1], labels[371] = torch.nan, 10
        for x, y in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(rows, labels), 8):
            assert x.isfinite().all() and y.max() < 10
    """)
    status, output, _ = command("scan", script)
    assert status == 0 and "Clean" not in output and "but 2 stand out" in output
    assert "sample 371: batch[1] is 10; in 599 others it is 0 to 9" in output
    assert "sample 40: batch[0] has a NaN" in output
    assert command("run", *output.rpartition("steadyloader run ")[2].split())[0] == 0
    assert command("run", "--exclude", "steadyloader-reports", script)[0] == 1  # which has only bad ones


def test_a_dataset_that_reorders_its_keys_has_the_right_sample_named():
    script = write_script("""
        import torch
        class Sorting:
            def __len__(self):
                return 400
            def __getitems__(self, keys):
                return [10 if key == 71 else key % 10 for key in sorted(keys, reverse=True)]
        list(torch.utils.data.DataLoader(Sorting(), 16, shuffle=True))
    """)
    (loader,) = json.loads(command("scan", "--json", script)[1])["loaders"]
    assert [entry["sample"]["index"] for entry in loader["unusual"]] == [71]
