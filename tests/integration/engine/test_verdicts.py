"""Each cause of a worker's death, on a real fault, with the experiments that prove it."""

import ctypes
import os
import random
import shutil
import sys
import threading

import numpy as np
import pytest
import torch
from support import (
    Native,
    Noisy,
    Times,
    ids,
    kill,
    outline,
    raised_by,
    reports,
    run,
    run_script,
    segfault,
    write_script,
)
from torch.utils.data import default_collate

from steadyloader import DataLoader
from steadyloader.engine.backends.linux import probe
from steadyloader.system import cgroups, memory, proc


def skipping(dataset, **options):
    return DataLoader(dataset, 4, num_workers=2, on_bad_sample="skip", **options)


def test_a_bad_sample_is_proved_once_and_the_verdict_reused(victim, monkeypatch):
    probes, dumps = [], probe.dumps_for_probe
    monkeypatch.setattr(probe, "dumps_for_probe", lambda assignment: probes.append(1) or dumps(assignment))
    loader = skipping(Noisy(24, dict.fromkeys([2, 10, 19], Native(victim, "read_null"))))
    assert len(ids(loader)) == 21 and len(probes) == 1
    assert [incident.confidence for incident in loader.incidents] == ["proved", "likely", "likely"]
    assert "fails in a clean interpreter too" in loader.incidents[0].tested
    environment, settings = loader.incidents[0].environment, loader.incidents[0].loader
    assert environment["versions"]["torch"] == torch.__version__ and environment["limits"]["open_files"] > 0
    assert any("gomp" in pool for pool in environment["thread_pools"]) and environment["rank"] is None
    assert (settings["start_method"], settings["num_workers"], loader.incidents[0].epoch) == ("fork", 2, 0)


class CrashOnOneCrop(Noisy):
    def __getitem__(self, index):
        crop = random.random()
        if index == 2 and crop == self.faults["crop"]:
            segfault()
        return torch.tensor([index, crop], dtype=torch.float64)


def test_every_probe_has_the_random_state_that_crashed():
    def loader(crop):
        return skipping(CrashOnOneCrop(8, {"crop": crop}), generator=torch.Generator().manual_seed(1))

    crashing = loader(next(iter(loader(None)))[2, 1].item())
    assert len(ids(crashing)) == 8 and outline(crashing) == [("native-crash-on-sample", "retried", None)]
    assert "fails in a clean interpreter too" in crashing.incidents[0].tested


@pytest.mark.parametrize(("indices", "confidence"), [(range(8), "proved"), ([1], "likely")])
def test_a_fork_hazard_raises_and_names_the_cure(victim, indices, confidence):
    library = shutil.copy(victim, f"libpool{confidence}.so")
    use_pool = Native(os.path.abspath(library), "use_pool")
    use_pool()
    dataset = Noisy(8, dict.fromkeys(indices, use_pool))
    incident, text = raised_by(skipping(dataset))
    assert (incident.cause, incident.confidence, incident.sample) == ("fork-native-crash", confidence, None)
    assert "--clean-start" in text and "libpool" in incident.summary
    assert confidence == "likely" or ids(skipping(dataset, clean_start=True)) == list(range(8))


@pytest.mark.parametrize(
    ("function", "cause"), [("read_null", "every-sample-fails"), ("illegal", "binary-mismatch")]
)
def test_when_nothing_loads_even_in_a_clean_interpreter(victim, function, cause):
    incident, _ = raised_by(skipping(Noisy(8, dict.fromkeys(range(8), Native(victim, function)))))
    assert (incident.cause, incident.confidence) == (cause, "likely")


def test_a_crash_in_the_collate_function_is_never_skipped(victim):
    loader = skipping(Noisy(8), collate_fn=lambda _: Native(victim, "read_null")())
    for _ in range(2):  # whichever worker's crash was tried in a clean interpreter
        raised_by(loader)
    raised = [(i.cause, i.confidence, i.sample) for i in loader.incidents if i.action == "raised"]
    assert raised == [("collate-failure", "proved", None)] * 2


@pytest.mark.parametrize("action", ["check", "name"], ids=["in a shared helper", "in Python's C API"])
def test_another_native_fault_behind_the_same_line_gets_its_own_trial(victim, action):
    library = os.path.abspath(shutil.copy(victim, "libtwofaults.so"))
    bad_data, use_pool = (Native(library, f"{action}_{what}", ctypes.PyDLL) for what in ("data", "pool"))
    use_pool()
    loader = DataLoader(Noisy(8, {1: bad_data, 5: use_pool}), 4, num_workers=1, on_bad_sample="skip")
    raised_by(loader)
    assert outline(loader) == [
        ("native-crash-on-sample", "skipped", 1),
        ("fork-native-crash", "raised", None),
    ]


def test_a_reused_trial_proves_nothing_without_a_native_stack():
    loader = DataLoader(Noisy(8), 4, num_workers=1, collate_fn=lambda _: os._exit(3))
    for _ in range(2):
        raised_by(loader)
    assert [i.confidence for i in loader.incidents if i.action == "raised"] == ["proved", "likely"]


def test_a_sample_that_loads_alone_is_not_blamed_for_what_came_before(victim):
    incident, text = raised_by(
        skipping(Noisy(8, dict.fromkeys(range(8), Native(victim, "third_use_crashes"))))
    )
    assert incident.cause == "unknown" and "only after the samples before it" in text


def test_two_crashes_by_chance_do_not_blame_the_fork():
    loader = skipping(Noisy(8, {1: Times(segfault, 2)}))
    assert ids(loader) == list(range(8)) and outline(loader) == [("transient", "retried", 1)] * 2


def test_a_sample_that_kills_its_own_process_everywhere_is_skipped():
    loader = skipping(Noisy(8, {1: kill}))
    assert len(ids(loader)) == 7 and loader.incidents[0].confidence == "likely"


def test_a_dataset_that_does_not_pickle_lowers_the_confidence():
    dataset = Noisy(8, {1: segfault})
    dataset.cache = {"lock": threading.Lock()}
    loader = skipping(dataset)
    assert len(ids(loader)) == 7 and loader.incidents[0].confidence == "likely"
    assert "dataset.cache['lock']" in str(loader.incidents[0])


class CrashesWhenPickled(Noisy):
    def __reduce__(self):
        segfault()


def test_a_crash_in_pickling_for_the_probe_does_not_reach_the_trainer():
    loader = skipping(CrashesWhenPickled(8, {1: segfault}))
    assert len(ids(loader)) == 7 and "the process died" in str(loader.incidents[0])


def test_a_dataset_too_large_to_copy_is_inconclusive(monkeypatch):
    monkeypatch.setattr(memory, "room", lambda: memory.Room(10 << 20, 9 << 20, "machine"))
    dataset = Noisy(8, {1: segfault})
    dataset.table = np.ones(1 << 20)
    loader = skipping(dataset)
    assert len(ids(loader)) == 7 and "too little memory" in str(loader.incidents[0])


def test_a_truncated_mapping_is_named_and_never_skipped():
    np.save("features.npy", np.ones((64, 4096), np.float32))
    rows = np.load("features.npy", mmap_mode="r")
    os.truncate("features.npy", 100_000)
    incident, text = raised_by(skipping(Rows(rows)))
    assert (incident.cause, incident.signal) == ("mapped-file-truncated", "SIGBUS")
    assert "features.npy, which has 100,000 bytes" in text


def stack_into_a_slab_without_pages(samples):
    """A slab that is cut short faults as one does whose pages strict overcommit refuses."""
    batch = default_collate([torch.zeros(100_000)])
    for fd, link in proc.descriptors(os.getpid()).items():
        if link == "/memfd:steadyloader (deleted)":
            os.ftruncate(fd, 0)
    return batch.fill_(1)


def test_a_bus_error_in_a_slab_is_a_lack_of_memory():
    incident, text = raised_by(skipping(Noisy(8), collate_fn=stack_into_a_slab_without_pages))
    assert (incident.cause, incident.signal) == ("host-oom", "SIGBUS")
    assert "no memory left for a worker's batch" in text and "fault_file" not in incident.evidence


class Rows:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index].copy()


def test_a_kill_from_outside_rules_memory_out():
    loader = skipping(Noisy(8, {1: Times(kill)}))
    list(loader)
    assert loader.incidents[0].cause == "external-signal" and "ruled out" in str(loader.incidents[0])


def test_out_of_memory_is_survived_once_and_raised_when_it_repeats(small_cgroup):
    script = write_script("""
        from steadyloader import DataLoader
        from support import Noisy, Times, ids, kill

        def hog():
            return b"x" * (2 << 30)

        assert len(ids(DataLoader(Noisy(8, {1: Times(hog), 6: Times(kill)}), 4, num_workers=1))) == 8
        list(DataLoader(Noisy(8, {1: hog}), 4, num_workers=1, on_bad_sample="skip"))
    """)
    status, output = run([*small_cgroup, sys.executable, script])
    deaths = [report for report in reports() if report["cause"] != "memory-growth"]
    found = [(death["cause"], death["action"]) for death in deaths]
    assert status == 1 and found == [
        ("host-oom", "retried"),
        ("external-signal", "retried"),
        ("host-oom", "raised"),
    ], output
    assert "the limit is 700 MiB (cgroup v" in output and deaths[0]["evidence"]["peak_memory"] > 200 << 20


@pytest.mark.parametrize(("is_under_slurm", "is_for_memory"), [(True, True), (True, False), (False, True)])
def test_a_survived_kill_for_memory_says_what_slurm_makes_of_it(is_under_slurm, is_for_memory, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    if is_under_slurm:
        monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(memory.OomCounter, "claim_kill", lambda _: is_for_memory)
    loader = DataLoader(Noisy(8, {5: Times(kill)}), 4, num_workers=1)
    assert len(ids(loader)) == 8
    (incident,) = loader.incidents
    notes = " ".join(incident.evidence.get("notes", []))
    assert ("OUT_OF_MEMORY" in notes and "afterok" in notes) == (is_under_slurm and is_for_memory)


@pytest.mark.parametrize(
    ("membership", "mount", "files"),
    [
        (
            "0::/job/step\n",
            "/ {} rw - cgroup2 cgroup2 rw",
            {
                "job/memory.max": "5000\n",
                "job/step/memory.max": "max\n",
                "job/step/memory.events": "oom 1\noom_kill 3\n",
                "job/memory.stat": "anon 700\nfile 9000\nshmem 20\n",
            },
        ),
        (
            "4:memory:/docker/abc\n0::/\n",
            "/docker/abc {} rw - cgroup cgroup rw,memory",
            {
                "memory.limit_in_bytes": "5000\n",
                "memory.oom_control": "under_oom 0\noom_kill 3\n",
                "memory.stat": "total_rss 700\ntotal_shmem 20\n",
            },
        ),
    ],
    ids=["v2", "v1 in a container"],
)
def test_cgroup_files_are_found_and_read(membership, mount, files, tmp_path):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    cgroup = cgroups.find_cgroup(
        membership, f"1 0 8:1 / / rw - ext4 /dev/a rw\n30 1 0:26 {mount.format(tmp_path)}\n"
    )
    assert (cgroup.oom_kills(), cgroup.tightest()) == (3, (5000, 720))


def record(index, **changes):
    return {"image": torch.zeros(3, 8, 8), "boxes": torch.zeros(1, 4), "label": index} | changes


def pads_boxes(samples):
    return torch.stack([sample["image"] for sample in samples])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("odd", "text"),
    [
        (
            record(0, image=torch.zeros(1, 8, 8)),
            "sample['image'] has shape [1, 8, 8], where others have shape [3, 8, 8]",
        ),
        ({"image": torch.zeros(3, 8, 8), "label": 0}, "sample['boxes'] has nothing"),
    ],
)
@pytest.mark.parametrize(("batch_size", "index"), [(4, 6), (2, 4)])
def test_the_odd_sample_of_a_batch_that_does_not_stack(batch_size, index, odd, text, workers):
    if "boxes" not in odd:  # only a key that the first sample has is missed
        index |= 1
    records = [odd if number == index else record(number) for number in range(8)]
    incident, _ = raised_by(DataLoader(records, batch_size, num_workers=workers, on_bad_sample="skip"))
    assert (incident.cause, incident.sample["index"]) == (
        "collate-mismatch",
        index,
    ) and text in incident.summary


def test_a_field_that_the_collate_function_pads_is_not_the_odd_one():
    records = [
        record(n, boxes=torch.zeros(1 + (n == 0), 4), image=torch.zeros(3, 8 + (n == 2), 8)) for n in range(4)
    ]
    assert raised_by(DataLoader(records, 4, collate_fn=pads_boxes))[0].sample["index"] == 2
    assert raised_by(DataLoader(records, 4, collate_fn=lambda _: 1 / 0))[0].cause == "collate-failure"


def test_with_nothing_to_compare_no_sample_is_called_odd():
    incident, _ = raised_by(DataLoader([torch.zeros(2), torch.zeros(3)], 2))
    assert (incident.cause, incident.sample) == ("collate-mismatch", None)


def test_an_error_about_a_type_is_not_blamed_on_a_padded_field():
    def pad_then_collate(samples):
        return default_collate([sample["picture"] for sample in samples])

    records = [{"words": torch.zeros(2 + (n == 2)), "picture": object()} for n in range(4)]
    assert raised_by(DataLoader(records, 4, collate_fn=pad_then_collate))[0].cause == "collate-failure"


def test_a_timeout_that_only_the_fork_causes_is_not_skipped():
    status, output = run_script(
        """
        import concurrent.futures, functools, os
        from torch.utils.data import DataLoader
        from steadyloader.engine.worker import storage_errors
        from support import Noisy

        storage_errors.BACK_OFF = (0,)
        pool = functools.cache(lambda: concurrent.futures.ThreadPoolExecutor(1))
        owner = functools.cache(lambda: os.getpid())
        download = lambda: pool().submit(os.getpid).result(timeout=30 if owner() == os.getpid() else 0.2)
        download()
        list(DataLoader(Noisy(4, {1: download}), 4, num_workers=1))
        """,
        *["--on-bad-sample", "skip"],
    )
    assert status == 1 and [report["cause"] for report in reports()] == ["fork-deadlock"], output
