"""A rank that knows of the others only from its starter's variables keeps its batches whole."""

import pytest
from support import LAUNCHER, OFFLINE, Noisy, error, reports, run, write_script

from steadyloader import DataLoader


def sizes(loader):
    return [len(batch) for batch in loader]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_skip_acts_as_replace(name, workers, monkeypatch):
    monkeypatch.setenv(name, "2")
    loader = DataLoader(Noisy(8, {5: error}), 4, num_workers=workers, on_bad_sample="skip")
    assert sizes(loader) == [4, 4]
    (incident,) = loader.incidents
    assert incident.action == "replaced" and "all ranks need" in incident.done


@pytest.mark.parametrize("workers", [0, 1])
def test_excluded_samples_are_replaced_too(workers, monkeypatch, caplog):
    dataset = Noisy(12, dict.fromkeys([1, 4, 5, 6, 7], error))
    assert sizes(DataLoader(dataset, 4, on_bad_sample="skip", report_dir="found")) == [3, 4]
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = DataLoader(dataset, 4, num_workers=workers, on_bad_sample="skip", exclude="found")
    assert sizes(loader) == [4, 4, 4] and not loader.incidents
    assert "other samples take their places" in caplog.text


@pytest.mark.parametrize(
    "variables",
    [{"SLURM_NTASKS": "8"}, {"WORLD_SIZE": "1", "SLURM_STEP_NUM_TASKS": "8"}, {"WORLD_SIZE": "auto"}],
    ids=["a batch script", "independent tasks", "not a number"],
)
def test_a_lone_process_still_skips(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert sizes(DataLoader(Noisy(8, {5: error}), 4, on_bad_sample="skip")) == [4, 3]


def test_a_process_group_outranks_the_variables():
    script = write_script("""
        import os, torch
        from support import Noisy, error

        store = "file://" + os.path.abspath("store")
        torch.distributed.init_process_group("gloo", store, rank=0, world_size=1)
        list(torch.utils.data.DataLoader(Noisy(8, {5: error}), 4))
    """)
    status, output = run([*LAUNCHER, "--on-bad-sample", "skip", script], env=OFFLINE | {"PMI_SIZE": "4"})
    assert status == 0 and [report["action"] for report in reports()] == ["skipped"], output
