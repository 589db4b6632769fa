"""Later workers and experiments start as the first workers did, whatever the loop has changed since."""

import contextlib
import multiprocessing
import os
import subprocess
import threading

import psutil
import pytest
import torch
from support import Noisy, Times, ids, is_gone, kill, outline, recoveries, run_script, segfault, wait_for

from steadyloader import DataLoader, WorkerError


class Splits:
    split = "train"

    def __init__(self, fault):
        self.fault, self.table = fault, torch.arange(40.0).share_memory_()

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 30:
            self.fault()
        return f"{self.split}/{int(self.table[index])}"


TRAINING = [f"train/{index}" for index in range(40)]


def template():
    children = psutil.Process().children
    wait_for(lambda: any(child.name() == "pt_data_spare" for child in children()))
    return next(child for child in children() if child.name() == "pt_data_spare")


@pytest.mark.parametrize(
    "how",
    [{"multiprocessing_context": method} for method in ("fork", "forkserver", "spawn")]
    + [{"clean_start": True}],
    ids=str,
)
def test_a_replacement_has_the_dataset_as_it_was_at_the_start(how):
    dataset = Splits(Times(kill))
    batches = iter(loader := DataLoader(dataset, None, num_workers=1, **how))
    dataset.split = "val"
    assert list(batches) == TRAINING and recoveries(loader) == ["verified"]


@pytest.mark.usefixtures("_no_clean_probe")
def test_so_has_an_experiment():
    dataset = Noisy(12, {9: segfault})
    batches = iter(loader := DataLoader(dataset, 2, num_workers=1, on_bad_sample="skip"))
    dataset.faults = dict.fromkeys(range(12), segfault)
    assert len(ids(batches)) == 11 and outline(loader) == [("native-crash-on-sample", "skipped", 9)]


def test_a_replacement_holds_no_pipe_that_the_loop_has_opened():
    batches = iter(DataLoader(Noisy(40, {20: Times(kill)}), 2, num_workers=1))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as encoder:
        assert len([next(batches) for _ in range(15)]) == 15
        encoder.stdin.close()
        assert encoder.wait(10) == 0


def test_the_first_workers_are_the_trainers_only_children_that_multiprocessing_knows():
    batches = iter(DataLoader(Noisy(), num_workers=2))
    assert set(multiprocessing.active_children()) == set(batches._workers)
    assert {psutil.Process(worker.pid).ppid() for worker in batches._workers} == {os.getpid()}


@pytest.mark.parametrize("is_changed", [False, True])
def test_without_the_template_a_replacement_must_be_verified(is_changed):
    dataset = Splits(Times(kill))
    batches = iter(loader := DataLoader(dataset, None, num_workers=1))
    (spare := template()).kill()
    wait_for(lambda: is_gone(spare.pid))
    dataset.split = "val" if is_changed else "train"
    if is_changed:
        with pytest.raises(WorkerError, match="state-lost"):
            list(batches)
    else:
        assert list(batches) == TRAINING and recoveries(loader) == ["verified"]


def test_a_worker_outlives_its_template():
    batches = iter(loader := DataLoader(Noisy(40, {4: Times(kill)}), 2, num_workers=1))
    seen = [next(batches) for _ in range(5)]
    template().kill()
    assert ids([*seen, *batches]) == list(range(40)) and len(loader.incidents) == 1


def test_a_template_that_was_forked_with_a_lock_held_is_given_up():
    lock = threading.Lock()

    def locked(samples):
        with lock:
            return samples[0]

    loader = DataLoader(range(8), num_workers=1, collate_fn=locked)
    with lock:
        batches = iter(loader)
    assert list(batches) == list(range(8)) and outline(loader) == [("fork-deadlock", "retried", None)]


def test_a_file_that_the_workers_inherited_is_closed_when_the_epoch_ends():
    source = """
        import fcntl
        from torch.utils.data import DataLoader
        for _ in range(20):
            with open("data", "wb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                list(DataLoader(range(4), num_workers=1))
    """
    assert run_script(source) == (0, "")


def test_buffered_output_is_not_printed_again():
    source = """
        from support import Noisy, Times, kill
        from torch.utils.data import DataLoader
        print("only once", end="")
        list(DataLoader(Noisy(8, {5: Times(kill)}), num_workers=1))
    """
    status, output = run_script(source)
    assert status == 0 and output.count("only once") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "flags"),
    [
        ("num_workers=0", []),
        ("num_workers=1", ["--clean-start"]),
        ("num_workers=1", ["--clean-start", "--autoscale"]),
    ],
    ids=["no workers", "clean start", "autoscale"],
)
def test_a_loader_that_does_not_fork_is_never_forked(arguments, flags):
    source = f"""
        import os
        from support import Noisy, error, segfault
        from torch.utils.data import DataLoader
        os.register_at_fork(before=os.abort)
        faults = dict.fromkeys([2], error) | dict.fromkeys([5] * {bool(flags)}, segfault)
        print("loaded", len(list(DataLoader(Noisy(8, faults), {arguments}))))
    """
    status, output = run_script(source, "--on-bad-sample", "skip", *flags)
    assert status == 0 and f"loaded {6 if flags else 7}" in output, output


def test_a_pipe_ends_when_the_trainer_and_its_worker_have_closed_it():
    class Fed(torch.utils.data.IterableDataset):
        def __iter__(self):
            writing.close()
            with contextlib.suppress(EOFError):
                while True:
                    yield reading.recv()

    reading, writing = multiprocessing.Pipe(duplex=False)
    with reading:
        batches = iter(DataLoader(Fed(), None, num_workers=1, timeout=30))
        with writing:
            writing.send(7)
        assert list(batches) == [7]


def test_an_iterator_is_finalised_after_its_templates_files():
    batches = iter(DataLoader(range(40), num_workers=1))
    next(batches)
    template = batches._backend.pool.template
    pid = template._pid
    template._sleeper.close()  # as the collector may, when all of them are in one cycle
    batches.__del__()
    assert not os.path.exists(f"/proc/{pid}")
