"""A rank that ends over a collective. NCCL's threads are stood in for by `nccl_threads.cpp`; gloo is real."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import LAUNCHER, OFFLINE, ROOT, command, reports, run, torchrun, write_script

pytestmark = pytest.mark.slow

WATCHDOG, MONITOR = "pt_nccl_watchdg", "pt_nccl_heartbt"
TIMEOUT = (
    "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=4, OpType=ALLREDUCE, "
    "Timeout(ms)=3000) ran for 3011 milliseconds before timing out."
)
CUDA_ERROR = "CUDA error: an illegal memory access was encountered"
TERMINATING = "[Rank 0] Terminating the process after attempting to dump debug info, due to "
TIMEOUT_OR_ERROR = TERMINATING + "collective timeout or exception."
STUCK_WATCHDOG = TERMINATING + "ProcessGroupNCCL watchdog hang."

ALONE = """
    import ctypes, resource, sys, time
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    library, *arguments = sys.argv[1:]
    {before}
    for _ in range({threads}):
        ctypes.CDLL(library).start_nccl_thread(*map(str.encode, arguments))
    time.sleep(60)
"""

# Rank 1 gets stuck in its third step. Three seconds later, a thread of NCCL's ends one of the ranks.
RANKS = """
    import ctypes, os, resource, sys, threading, time, torch, torch.distributed as dist
    from support import wait_for
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    stuck_in, aborted, library, *arguments = sys.argv[1:]
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    def get_stuck():
        open("stuck", "w").close()
        time.sleep(60)

    def abort():
        wait_for(lambda: os.path.exists("stuck") and os.path.exists("waiting"), 60)
        time.sleep(3)
        ctypes.CDLL(library).start_nccl_thread(*map(str.encode, arguments))

    class Numbers:
        def __len__(self):
            return 8
        def __getitem__(self, index):
            if (rank, index) == (1, 2) and stuck_in != "step":
                get_stuck()
            return index

    if rank == int(aborted):
        threading.Thread(target=abort, daemon=True).start()
    for batch in torch.utils.data.DataLoader(Numbers(), num_workers=int(stuck_in == "worker")):
        if (rank, batch) == (1, 2):
            get_stuck()
        if (rank, batch) == (0, 2):
            open("waiting", "w").close()
        dist.all_reduce(torch.ones(1))
"""

GLOO = """
    import datetime, os, sys, time, torch, torch.distributed as dist, torch.multiprocessing as mp
    from torch.distributed.elastic.multiprocessing.errors import record
    from support import Noisy, wait_for

    def get_stuck():
        open("stuck", "w").close()
        time.sleep(60)

    def train(rank):
        dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
        for step, _ in enumerate(torch.utils.data.DataLoader(Noisy(8, {2: get_stuck} if rank else {}))):
            if step == 2:
                wait_for(lambda: os.path.exists("stuck"))
                options = dist.AllreduceOptions()
                options.timeout = datetime.timedelta(seconds=2)
                dist.group.WORLD.allreduce([torch.ones(1)], options).wait()

    if "RANK" in os.environ:
        record(train)(int(os.environ["RANK"]))
    else:
        mp.start_processes(train, nprocs=2, start_method="fork")
"""


def build(folder, *flags):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    library, source = folder / "libnccl_threads.so", ROOT / "tests/nccl_threads.cpp"
    subprocess.run(["c++", "-O2", "-shared", "-fPIC", "-pthread", source, *flags, "-o", library], check=True)
    return str(library)


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    return build(tmp_path_factory.mktemp("nccl"))


@pytest.fixture(scope="module")
def with_c10(tmp_path_factory):
    """The same library, with the exception class and the logger of the installed torch."""
    folder = Path(torch.__file__).parent
    flags = ["-std=c++20", "-DWITH_C10", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    flags += [f"-I{folder}/include", f"-L{folder}/lib", f"-Wl,-rpath,{folder}/lib", "-lc10"]
    return build(tmp_path_factory.mktemp("c10"), *flags)


def abort_alone(library, *arguments, before="", threads=1):
    """Return the one report, and the status that the process's own parent saw."""
    script = write_script(ALONE.format(before=before, threads=threads))
    parent = "import subprocess, sys; print('status', subprocess.call(sys.argv[1:]))"
    _, output = run(
        [*LAUNCHER, "--", sys.executable, "-c", parent, sys.executable, script, library, *arguments]
    )
    assert len(reports()) == 1, output
    return reports()[0], int(output.partition("status ")[2].split()[0])


def abort_a_rank(*arguments):
    status, output = run([*LAUNCHER, "--", *torchrun(write_script(RANKS), *arguments)], env=OFFLINE)
    raised = [each for each in reports() if each["action"] == "raised" and each["cause"] != "step-failed"]
    assert status == 1 and len(raised) == 1, output
    assert "exitcode: -6" in output and "exitcode: -9" not in output
    return raised[0], output


def verdict(report):
    return report["cause"], report["confidence"]


@pytest.mark.parametrize(
    ("thread", "way", "message", "expected"),
    [
        (WATCHDOG, "rethrow", TIMEOUT, ("collective-timeout", "proved")),
        ("", "rethrow", TIMEOUT, ("collective-timeout", "proved")),
        ("", "throw", TIMEOUT, ("collective-timeout", "proved")),
        (WATCHDOG, "rethrow", CUDA_ERROR, ("trainer-crash", "likely")),
        (MONITOR, "log", TIMEOUT_OR_ERROR, ("collective-timeout", "possible")),
        (MONITOR, "log", STUCK_WATCHDOG, ("trainer-crash", "possible")),
        (WATCHDOG, "abort", "", ("trainer-crash", "possible")),
    ],
    ids=[
        "timeout",
        "unnamed thread",
        "not rethrown",
        "CUDA error",
        "monitor",
        "stuck watchdog",
        "no message",
    ],
)
def test_the_verdict_follows_the_threads_message_and_the_abort_goes_on(
    stand_in, thread, way, message, expected
):
    report, status = abort_alone(stand_in, thread, way, message)
    assert (verdict(report), report["signal"], status) == (expected, "SIGABRT", -signal.SIGABRT)
    assert message.removeprefix("[Rank 0] ") in report["evidence"].get("error", {"message": ""})["message"]
    assert "library" not in report["evidence"]


@pytest.mark.parametrize(
    ("way", "message", "confidence"), [("rethrow", TIMEOUT, "proved"), ("log", TIMEOUT_OR_ERROR, "possible")]
)
def test_the_message_is_read_from_torchs_own_exception_and_logger(with_c10, way, message, confidence):
    report, status = abort_alone(with_c10, "", way, message)
    assert (verdict(report), status) == (("collective-timeout", confidence), -signal.SIGABRT)


@pytest.mark.parametrize(("thread", "way"), [(WATCHDOG, "segfault"), ("decoder", "throw")])
def test_any_other_crash_on_a_native_thread_is_still_the_librarys(stand_in, thread, way):
    report, _ = abort_alone(stand_in, thread, way, "a bad frame")
    assert verdict(report) == ("trainer-crash", "proved") and report["evidence"]["native_stack"]


def test_the_watchdogs_of_several_groups_abort_at_once(stand_in):
    report, status = abort_alone(stand_in, WATCHDOG, "rethrow", TIMEOUT, threads=3)
    assert (verdict(report), status) == (("collective-timeout", "proved"), -signal.SIGABRT)


def test_a_process_that_cannot_be_woken_is_killed(stand_in):
    before = "import signal; signal.signal(signal.SIGURG, signal.SIG_IGN)"
    report, status = abort_alone(stand_in, WATCHDOG, "rethrow", TIMEOUT, before=before)
    assert (report["cause"], status) == ("collective-timeout", -signal.SIGKILL)


def test_the_launcher_ends_with_the_abort(stand_in):
    script = write_script(ALONE.format(before="", threads=1))
    status, output = run([*LAUNCHER, script, stand_in, WATCHDOG, "rethrow", TIMEOUT])
    assert status == 128 + signal.SIGABRT and "can see no other rank" in output and "train.py:" in output


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_still_answers_the_signal_that_wakes_a_trainer(method):
    script = write_script(f"""
        import signal, torch

        def has_own_handler(_):
            return callable(signal.getsignal(signal.SIGURG))

        if __name__ == "__main__":
            options = {{"collate_fn": has_own_handler, "multiprocessing_context": {method!r}}}
            print(list(torch.utils.data.DataLoader([0], num_workers=1, **options)))
    """)
    assert run([*LAUNCHER, script]) == (0, "[True]\n")


@pytest.mark.parametrize("stuck_in", ["worker", "trainer"])
def test_the_rank_inside_next_is_named_with_its_sample(stand_in, stuck_in):
    report, output = abort_a_rank(stuck_in, "0", stand_in, WATCHDOG, "rethrow", TIMEOUT)
    assert verdict(report) == ("collective-timeout", "proved") and report["environment"]["rank"] == 0
    assert "Rank 1 had been inside next()" in report["summary"] and "sample 2 " in report["summary"]
    assert "--sample-timeout" in report["advice"] and report["sample"] is None
    assert "all_reduce" in [frame["function"] for frame in report["evidence"]["python_stack"]]
    for source in ("output.txt", "steadyloader-reports"):
        findings = json.loads(command("explain", "--json", source)[1])["findings"]
        assert findings[0]["cause"] == "collective-timeout", output


def test_no_loader_is_blamed_when_the_late_rank_is_elsewhere(stand_in):
    report, _ = abort_a_rank("step", "0", stand_in, WATCHDOG, "rethrow", TIMEOUT)
    assert verdict(report) == ("collective-timeout", "proved") and "No other rank" in report["summary"]
    assert [(rank["rank"], rank["is_loading"]) for rank in report["evidence"]["other_ranks"]] == [(1, False)]


def test_a_wait_in_next_that_is_short_beside_the_timeout_is_not_blamed(stand_in):
    report, _ = abort_a_rank("worker", "0", stand_in, WATCHDOG, "rethrow", TIMEOUT.replace("3000", "600000"))
    assert "does not explain a wait of 10 min" in report["evidence"]["notes"][0]
    assert "--sample-timeout" not in report["advice"]


@pytest.mark.parametrize(
    ("aborted", "thread", "way", "message", "expected"),
    [
        ("0", WATCHDOG, "rethrow", CUDA_ERROR, ("trainer-crash", "likely")),
        ("0", MONITOR, "log", STUCK_WATCHDOG, ("collective-timeout", "possible")),
        ("1", MONITOR, "log", TIMEOUT_OR_ERROR, ("slow-sample", "possible")),
    ],
    ids=["CUDA error", "stuck watchdog", "the late rank itself"],
)
def test_other_aborts_while_a_rank_is_loading(stand_in, aborted, thread, way, message, expected):
    report, _ = abort_a_rank("worker", aborted, stand_in, thread, way, message)
    assert verdict(report) == expected and "not the cause" not in report["summary"]


@pytest.mark.parametrize("starter", ["torchrun", "multiprocessing"])
def test_gloos_timeout_is_reported_once_and_names_the_late_rank(starter):
    script = write_script(GLOO)
    job = torchrun(script) if starter == "torchrun" else [sys.executable, script]
    status, output = run([*LAUNCHER, "--", *job], env=OFFLINE)
    assert status == 1 and list(map(verdict, reports())) == [("collective-timeout", "proved")], output
    (summary,) = [report["summary"] for report in reports()]
    assert "Rank 1 ha" in summary and "inside next()" in summary and "Timed out waiting" in output
