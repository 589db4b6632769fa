"""The warning that a rank may wait for its loader for longer than the other ranks will."""

import textwrap
import time
from pathlib import Path

import pytest
from support import OFFLINE, Batched, Noisy, run_script

from steadyloader import DataLoader
from steadyloader.engine.watchers.long_waits import timeouts_for_a_verdict

pytestmark = pytest.mark.slow

TWO_RANKS = """
import datetime, os, time, torch, torch.distributed as dist, torch.multiprocessing as mp
from steadyloader import DataLoader
from support import Batched, Noisy, NoisyStream, wait_for

def train(rank):
    store, timeout = "file://" + os.path.abspath("store"), datetime.timedelta(seconds={timeout})
    dist.init_process_group("gloo", store, rank=rank, world_size=2, timeout=timeout)
    dist.barrier()
{body}
    open(f"done-{{rank}}", "w").close()
    wait_for(lambda: os.path.exists(f"done-{{1 - rank}}"))

mp.start_processes(train, nprocs=2, start_method="fork")
"""


def on_two_ranks(body, timeout):
    """Return the lines that the job printed."""
    body = textwrap.indent(textwrap.dedent(body), "    ")
    status, output = run_script(TWO_RANKS.format(body=body, timeout=timeout), env=OFFLINE)
    assert status == 0, output
    return [line for line in output.splitlines() if line.startswith("steadyloader")]


@pytest.mark.parametrize(
    ("dataset", "option", "value", "fitting"),
    [
        ("Noisy(8)", "sample_timeout", "5m", "180"),
        ("Batched(8)", "sample_timeout", "2m", "54"),
        ("NoisyStream()", "max_recovery_time", "20m", "540"),
    ],
)
def test_one_warning_gives_a_value_that_fits(dataset, option, value, fitting):
    body = f"""
        for _ in range(2):
            loader = DataLoader({dataset}, 4, num_workers=1, {option}={{!r}})
            list(loader), list(loader)
    """
    (warning,) = on_two_ranks(body.format(value), timeout=600)
    assert "timeout is 600 s" in warning and f"Set {option} to {fitting} or less" in warning
    for file in ("store", "done-0", "done-1"):
        Path(file).unlink(missing_ok=True)
    assert on_two_ranks(body.format(fitting), timeout=600) == []


def test_default_options_get_no_warning_under_a_short_timeout():
    body = """
        list(DataLoader(Noisy(8), 4, num_workers=1))
        list(DataLoader(NoisyStream(), 4, num_workers=1))
    """
    assert on_two_ranks(body, timeout=60) == []


@pytest.mark.parametrize("standby", [False, True])
def test_a_stream_is_warned_of_once_reading_it_again_would_take_too_long(standby):
    body = f"""
        dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout = datetime.timedelta(seconds=1)
        stream = NoisyStream([8], dict.fromkeys(range(8), lambda: time.sleep(0.25)))
        list(DataLoader(stream, num_workers=1, stream_standby={standby}))
    """
    warnings = on_two_ranks(body, timeout=60)
    assert len(warnings) == (0 if standby else 1)
    assert all("read its stream again" in line and "to 0.9 or less" in line for line in warnings)


def test_one_process_gets_no_warning(caplog):
    assert len(list(DataLoader(Noisy(8), 4, num_workers=1, sample_timeout="1h"))) == 2
    assert not caplog.text


def hang():
    with open("hangs", "a") as file:
        file.write(".")
    time.sleep(1000)


@pytest.mark.parametrize(("kind", "whole_batches"), [(Noisy, 0), (Batched, 2)])
def test_the_count_of_timeouts_is_that_of_a_real_verdict(kind, whole_batches):
    loader = DataLoader(kind(4, {1: hang}), 2, num_workers=1, sample_timeout=1, on_bad_sample="skip")
    assert sum(map(len, loader)) == 3
    # A hang in a whole batch of two gets two timeouts.
    assert len(Path("hangs").read_text()) + whole_batches == timeouts_for_a_verdict(loader)
