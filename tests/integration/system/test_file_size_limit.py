"""Under any `ulimit -f` at which torch's loader works, this one gives the same batches."""

import resource
import sys

import pytest
from support import LAUNCHER, reports, run, write_script

PRELUDE = """
import resource, signal
import numpy as np
import torch
import steadyloader
from support import Noisy, Times, error, ids, kill, segfault

signal.signal(signal.SIGXFSZ, signal.SIG_DFL)

class Mixed:
    def __init__(self, fault=None):
        self.fault, self.table = fault, np.arange(400_000)

    def __len__(self):
        return 3000

    def __getitem__(self, index):
        if index == 2500 and self.fault:
            self.fault()
        return index

    def collate(self, indices):
        first = indices[0]
        return torch.tensor(indices[:20]), self.table[first:] + np.random.randint(9), b"%d" % first * 50_000

def contents(kind, dataset, **options):
    torch.manual_seed(0)
    np.random.seed(0)
    loader = kind(dataset, 1000, collate_fn=dataset.collate, **options)
    return [(tensor.tolist(), array.tobytes(), text) for tensor, array, text in loader]
"""


def run_limited(limit, source, launcher=(sys.executable,)):
    """The output goes through a pipe, and no bytecode is cached: the limit would cut those files short."""
    setting = f"resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))\n"
    command = [*launcher, write_script(PRELUDE + setting + source)]
    piped = ["bash", "-o", "pipefail", "-c", '"$@" 2>&1 | cat', "bash"]
    return run([*piped, *command], env={"PYTHONDONTWRITEBYTECODE": "1"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "workers", "method"),
    [(0, 0, None), (512, 2, "fork"), (100_000, 1, "spawn"), (1 << 20, 2, "fork")],
)
def test_the_batches_are_torchs(limit, workers, method):
    source = f"""
if __name__ == "__main__":
    options = dict(num_workers={workers}, multiprocessing_context={method!r})
    expected = contents(torch.utils.data.DataLoader, Mixed(), **options)
    assert len(expected) == 3 and contents(steadyloader.DataLoader, Mixed(), **options) == expected
"""
    assert run_limited(limit, source) == (0, "")


def test_a_death_is_survived_though_its_report_does_not_fit():
    source = """
expected = contents(torch.utils.data.DataLoader, Mixed(), num_workers=1)
assert contents(steadyloader.DataLoader, Mixed(Times(kill)), num_workers=1) == expected
"""
    status, output = run_limited(512, source)
    assert status == 0 and "SIGKILL" in output and reports() == [], output


@pytest.mark.parametrize(("limit", "workers", "fault"), [(0, 0, "error"), (512, 1, "segfault")])
def test_a_bad_sample_is_skipped(limit, workers, fault):
    source = f"""
loader = steadyloader.DataLoader(Noisy(8, {{3: {fault}}}), 2, num_workers={workers}, on_bad_sample="skip")
assert ids(loader) == [0, 1, 2, 4, 5, 6, 7]
"""
    status, output = run_limited(limit, source)
    assert status == 0, output


def test_a_batch_can_be_shared_though_its_page_is_over_the_limit():
    source = """
queue = torch.multiprocessing.SimpleQueue()
for first, second in steadyloader.DataLoader([(torch.ones(3), torch.ones(4))], num_workers=1):
    queue.put(first)
    queue.get().add_(1)
    assert first.tolist() == [[2, 2, 2]] and second.share_memory_().is_shared()
"""
    assert run_limited(512, source) == (0, "")


def test_a_limit_that_is_set_in_a_worker():
    source = """
def limit(_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
expected = contents(torch.utils.data.DataLoader, Mixed(), num_workers=1)
assert contents(steadyloader.DataLoader, Mixed(), num_workers=1, worker_init_fn=limit) == expected
"""
    assert run_limited(resource.RLIM_INFINITY, source) == (0, "")


def test_the_launcher_runs_the_job_and_explains_its_crash():
    source = """
print(len(contents(torch.utils.data.DataLoader, Mixed(), num_workers=1)), "batches", flush=True)
segfault()
"""
    status, output = run_limited(512, source, ["sh", "-c", 'ulimit -f 1 && exec "$@"', "sh", *LAUNCHER])
    assert status == 139 and output.startswith("3 batches\n") and "trainer-crash" in output, output
