"""The launcher is transparent, and explains a crash of the trainer itself."""

import os
import signal
import socket
import subprocess
import sys
import time
import venv
from pathlib import Path

import psutil
import pytest
from support import (
    LAUNCHER,
    finish,
    free_port,
    is_gone,
    reports,
    run,
    run_script,
    start,
    wait_for,
    write_script,
)

from steadyloader.forensics import launcher_link
from steadyloader.system import proc


def native(victim, function):
    return f"ctypes.CDLL({victim!r}).{function}()"


def test_a_crash_in_backward_on_another_thread(victim):
    status, output = run_script(f"""
        import ctypes, threading, torch
        from torch.utils.data import DataLoader

        def hook(gradient):
            {native(victim, "read_null")}

        for batch in DataLoader(range(100), num_workers=2):
            weight = torch.ones(1, requires_grad=True)
            weight.register_hook(hook)
            thread = threading.Thread(target=weight.sum().backward)
            thread.start()
            thread.join()
    """)
    (report,) = reports()
    assert (status, report["cause"], report["signal"], report["sample"]) == (
        139,
        "trainer-crash",
        "SIGSEGV",
        None,
    )
    for text in (
        "libvictim.so  codec::decode_block",
        "in hook",
        "No loader frame",
        "synthetic",
        "1 incident",
    ):
        assert text in output
    assert "torch" in report["environment"]["versions"]


def test_a_crash_without_workers_names_the_sample(victim):
    status, output = run_script(f"""
        import ctypes
        from torch.utils.data import DataLoader, Subset
        from support import Noisy

        dataset = Subset(Noisy(20, {{13: lambda: {native(victim, "divide")}}}), range(10, 20))
        list(DataLoader(dataset, 4))
    """)
    (report,) = reports()
    assert (status, report["sample"]) == (128 + signal.SIGFPE, {"index": 13, "sampler_index": 3}), output
    assert "while loading sample 13" in output and "No loader frame" not in output


def test_a_crash_between_batches_blames_no_sample(victim):
    run_script(f"""
        import ctypes
        from torch.utils.data import DataLoader

        for _ in DataLoader(range(8), 4):
            {native(victim, "read_null")}
    """)
    assert [(report["cause"], report["sample"]) for report in reports()] == [("trainer-crash", None)]


@pytest.mark.parametrize("before", ["pass", "faulthandler.enable()", "faulthandler.disable()"])
@pytest.mark.parametrize(
    "wrapper", [[], ["sh", "-c", '"$@"; exit $?', "sh"]], ids=["direct", "under a shell"]
)
def test_whatever_the_script_does_with_faulthandler(victim, before, wrapper):
    script = write_script(f"import ctypes, faulthandler\n{before}\n{native(victim, 'give_up')}")
    status, output = run([*LAUNCHER, "--", *wrapper, sys.executable, script])
    assert status == 128 + signal.SIGABRT and "libvictim.so  give_up" in output and "train.py:" in output


def test_a_crash_in_one_rank(victim):
    script = write_script(f"""
        import ctypes, os, time
        if os.environ["RANK"] == "1":
            {native(victim, "read_null")}
        time.sleep(60)
    """)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    status, output = run(
        [*LAUNCHER, "--", *torchrun, f"--master-port={free_port()}", script], env={"SLURM_JOB_ID": "77"}
    )
    (report,) = reports()
    assert status != 0 and (report["environment"]["rank"], report["environment"]["job"]) == (1, "77"), output
    assert "rank 1" in output


@pytest.mark.parametrize("delay", [0, 1.2], ids=["at once", "trainer held up after the fork"])
def test_a_crash_in_a_fork_handler_of_a_worker(victim, delay):
    status, output = run_script(f"""
        import ctypes, os, time
        from torch.utils.data import DataLoader

        os.register_at_fork(after_in_child=lambda: ARMED and {native(victim, "read_null")})
        delays = [{delay}]
        os.register_at_fork(after_in_parent=lambda: delays and time.sleep(delays.pop()))
        ARMED = True
        list(DataLoader(range(4), num_workers=1))
    """)
    assert status == 1 and "libvictim.so  codec::decode_block" in output, output
    (loaders,) = [report for report in reports() if report["worker"]]
    assert (loaders["action"], loaders["signal"], loaders["sample"]) == ("raised", "SIGSEGV", None)
    assert len(reports()) == 2  # the other is of the fork that pickles the dataset for a clean interpreter


def test_the_trainers_crash_is_not_given_the_stack_of_a_worker_that_crashed_before(victim):
    status, output = run_script(f"""
        import ctypes, os
        from torch.utils.data import DataLoader

        forks = []
        os.register_at_fork(
            before=lambda: forks.append(1),
            after_in_child=lambda: len(forks) == 1 and {native(victim, "read_null")},
        )

        def train_step():
            {native(victim, "give_up")}

        for _ in DataLoader(range(4), num_workers=1):
            train_step()
    """)
    (report,) = [report for report in reports() if report["cause"] == "trainer-crash"]
    assert (status, report["evidence"]["python_stack"][0]["function"]) == (134, "train_step"), output


def test_a_worker_that_crashes_in_a_fork_handler_just_after_the_trainer(victim):
    write_script(f"""
        import ctypes, os, pathlib, time
        from torch.utils.data import DataLoader

        def wait_for_turn(name):
            pathlib.Path(f"{{name}}.{{os.getpid()}}").touch()
            while not os.path.exists(f"go-{{name}}"):
                time.sleep(0.01)

        def fork_handler():
            if len(forks) == 1:  # the second is the template
                wait_for_turn("worker")
                {native(victim, "read_null")}

        def train_step():
            wait_for_turn("trainer")
            {native(victim, "give_up")}

        forks = []
        os.register_at_fork(before=lambda: forks.append(1), after_in_child=fork_handler)
        batches = iter(DataLoader(range(4), num_workers=1))
        train_step()
    """)
    launcher = start([*LAUNCHER, "train.py"])
    wait_for(lambda: all(list(Path().glob(f"{name}.*")) for name in ("trainer", "worker")))
    pids = {name: int(next(Path().glob(f"{name}.*")).suffix[1:]) for name in ("trainer", "worker")}
    launcher.send_signal(signal.SIGSTOP)  # so that it finds both crashes in the log
    try:
        for name, pid in pids.items():
            Path(f"go-{name}").touch()
            wait_for(lambda pid=pid: proc.threads(pid)[0].is_parked)
    finally:
        launcher.send_signal(signal.SIGCONT)
    status, output = finish(launcher)
    (report,) = reports()
    assert (status, report["evidence"]["python_stack"][0]["function"]) == (134, "train_step"), output
    wait_for(lambda: is_gone(pids["worker"]))


def test_the_trainers_other_children_die_of_their_crashes(victim):
    assert run_script(f"""
        import ctypes, os
        if not os.fork():
            {native(victim, "read_null")}
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """) == (0, "-11\n")


def test_a_spawned_workers_crash_is_its_trainers_business():
    status, output = run_script("""
        import time
        from torch.utils.data import DataLoader
        from support import Noisy, Times, segfault

        if __name__ == "__main__":
            dataset = Noisy(4, {1: Times(segfault)})
            batches = iter(DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))
            next(batches), time.sleep(3), list(batches)
    """)
    assert status == 0 and [report["cause"] for report in reports()] == ["transient"], output
    assert output.splitlines()[-1].startswith("steadyloader: 1 incident: 1 retried (transient)")


COUNTING = """
    import os, signal, sys, time
    seen = []
    signal.signal(int(sys.argv[1]), lambda *_: seen.append(1))
    open("ready", "w").close()
    while not os.path.exists("stop"):
        open(f"seen-{len(seen)}", "w").close()
        time.sleep(0.01)
    time.sleep(0.4)
    print(len(seen))
"""


def is_settled(launcher):
    """It is back in its poll, with no signal pending in its job or its two witnesses."""
    children = proc.children(launcher.pid)
    pending = [int(proc.fields(f"/proc/{pid}/status").get("ShdPnd", "1"), 16) for pid in children]
    return pending == [0, 0, 0] and "poll" in (proc.read(f"/proc/{launcher.pid}/wchan") or "poll").replace(
        "0", "poll"
    )


def everyone(launcher, number):
    """The launcher is held meanwhile: a busy machine can stretch this loop past its patience."""
    top = psutil.Process(launcher.pid)
    top.suspend()
    wait_for(lambda: top.status() == psutil.STATUS_STOPPED)
    for process in [top, *top.children(recursive=True)]:
        process.send_signal(number)
    top.resume()


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGXCPU]
)
@pytest.mark.parametrize("group", ["", "import os; os.setpgrp()"], ids=["in the group", "in its own group"])
def test_each_signal_arrives_once_however_it_is_sent(number, group):
    script = write_script(f"\n    {group}{COUNTING}")
    launcher = start([*LAUNCHER, script, str(int(number))], start_new_session=True)
    wait_for(Path("ready").exists)
    ways = [
        lambda: os.killpg(launcher.pid, number),
        lambda: launcher.send_signal(number),
        lambda: everyone(launcher, number),
    ]
    for count, send in enumerate([*ways, ways[1]], 1):
        send()
        wait_for(Path(f"seen-{count}").exists)
        # Signals of one kind merge until the launcher has dealt with the last.
        wait_for(lambda: is_settled(launcher))
    Path("stop").touch()
    assert finish(launcher) == (0, "4\n")


def test_a_signal_that_reaches_the_launcher_ahead_of_the_rest_arrives_once():
    patient = "from steadyloader.commands.run import relay; relay._BROADCAST_SECONDS = 60; import runpy; "
    patient += "runpy.run_module('steadyloader', run_name='__main__')"
    launcher = start([sys.executable, "-c", patient, "run", write_script(COUNTING), str(int(signal.SIGUSR1))])
    wait_for(lambda: Path("ready").exists() and is_settled(launcher))
    children = psutil.Process(launcher.pid).children()
    launcher.send_signal(signal.SIGUSR1)
    time.sleep(0.3)
    for process in children:
        process.send_signal(signal.SIGUSR1)
    wait_for(lambda: Path("seen-1").exists() and is_settled(launcher))
    Path("stop").touch()
    assert finish(launcher) == (0, "1\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_schedulers_signal_to_every_process_lets_the_checkpoint_be_written(number):
    script = write_script(f"""
        import signal, time
        from torch.utils.data import DataLoader
        from support import Noisy, ids

        handled = []
        signal.signal({int(number)}, lambda *_: (print("checkpoint"), handled.append(1)))
        batches = iter(DataLoader(Noisy(40), 2, num_workers=2))
        first = next(batches)
        open("ready", "w").close()
        while not handled:
            time.sleep(0.01)
        time.sleep(0.5)
        assert ids([first, *batches]) == list(range(40))
    """)
    launcher = start([*LAUNCHER, "--on-bad-sample", "skip", script])
    wait_for(Path("ready").exists)
    everyone(launcher, number)
    status, output = finish(launcher)
    assert status == 0 and output.count("checkpoint") == 1, output
    assert {(report["cause"], report["sample"]) for report in reports()} <= {("external-signal", None)}


def test_a_terminal_with_pdb_ctrl_c_and_job_control():
    pexpect = pytest.importorskip("pexpect")
    write_script("""
        import signal, sys, time
        print("terminals", sys.stdin.isatty(), sys.stdout.isatty())
        breakpoint()
        seen = []
        signal.signal(signal.SIGINT, lambda *_: seen.append(1))
        print("hello", input("name? "))
        while not seen:
            time.sleep(0.01)
        time.sleep(0.4)
        print("interrupts:", len(seen))
    """)
    shell = pexpect.spawn("bash --norc", env={**os.environ, "PS1": "prompt> "}, encoding="utf-8", timeout=30)
    try:
        shell.sendline(" ".join([*LAUNCHER, "train.py"]))
        for expected, answer in (
            ("terminals True True", ""),
            (r"\(Pdb\)", "continue\n"),
            (r"name\? ", "\x1a"),
            ("Stopped", "fg\n"),
            ("train.py", "you\n"),
            ("hello you", "\x03"),
            ("interrupts: 1", ""),
        ):
            shell.expect(expected)
            shell.send(answer)
        shell.sendline("echo status $?")
        shell.expect("status 0")
    finally:
        shell.close(force=True)


def test_standard_input_and_inherited_descriptors_reach_the_job():
    read_end, write_end = os.pipe()
    command = [*LAUNCHER, "--", "bash", "-c", f"cat >&{write_end}; kill -TERM $$"]
    assert subprocess.run(command, input=b"text", pass_fds=[write_end], timeout=30).returncode == 143
    os.close(write_end)
    with open(read_end, "rb") as pipe:
        assert pipe.read() == b"text"


def test_nothing_stays_parked_or_running_when_the_launcher_is_killed():
    write_script("""
        import ctypes, os, time
        open(f'pid-{os.getpid()}', 'w')
        while not os.path.exists('go'): time.sleep(0.01)
        ctypes.string_at(0)
    """)
    launcher = start([*LAUNCHER, "--", "sh", "-c", f"{sys.executable} train.py; sleep 100"])
    wait_for(lambda: list(Path().glob("pid-*")))
    family = psutil.Process(launcher.pid).children(recursive=True)
    launcher.send_signal(signal.SIGSTOP)
    Path("go").touch()
    launcher.kill()
    launcher.wait()
    wait_for(lambda: all(is_gone(process.pid) for process in family))


def test_a_python_left_in_the_background_lives_on():
    write_script("""
        import os, time
        open('started', 'w')
        while not os.path.exists('go'): time.sleep(0.01)
        open('ended', 'w')
    """)
    shell = f"{sys.executable} train.py & while [ ! -e started ]; do sleep 0.01; done"
    assert run([*LAUNCHER, "--", "sh", "-c", shell]) == (0, "")
    Path("go").touch()
    wait_for(Path("ended").exists)


def test_only_descendants_can_talk_to_the_launcher():
    launcher = start(
        [
            *LAUNCHER,
            "--",
            "sh",
            "-c",
            f'echo "${launcher_link.VARIABLE}" > a; mv a address; while [ ! -e stop ]; do sleep 0.01; done',
        ]
    )
    wait_for(Path("address").exists)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stranger:
        stranger.settimeout(30)
        stranger.connect("\0" + Path("address").read_text().strip().partition(":")[2])
        assert stranger.recv(1) == b""
    Path("stop").touch()
    assert finish(launcher) == (0, "")


def test_as_pid_1_it_passes_signals_on_and_reaps_orphans():
    as_init = ["unshare", "-rpf", "--mount-proc"]
    if subprocess.run([*as_init, "true"], capture_output=True).returncode:
        pytest.skip("needs a pid namespace")
    job = "(sleep 0.1 & echo $! > orphan); while [ -e /proc/$(cat orphan) ]; do sleep 0.01; done;"
    job += "trap 'exit 5' TERM; touch ready; while :; do sleep 0.01; done"
    outside = start([*as_init, *LAUNCHER, "--", "sh", "-c", job])
    wait_for(Path("ready").exists)
    psutil.Process(outside.pid).children()[0].terminate()
    assert finish(outside) == (5, "")


def test_a_trainer_killed_for_lack_of_memory(small_cgroup):
    status, output = run([*small_cgroup, *LAUNCHER, write_script("b'x' * (2 << 30)")])
    assert status == 137 and [report["cause"] for report in reports()] == ["host-oom"] and "700 MiB" in output


def test_it_says_so_in_a_python_without_steadyloader():
    venv.create("bare", symlinks=True)
    package = Path("torch/utils/data")  # only the module's name matters to the hook
    package.mkdir(parents=True)
    (package / "dataloader.py").write_text("class DataLoader: pass")
    status, output = run([*LAUNCHER, "--", "bare/bin/python", "-c", "import torch.utils.data.dataloader"])
    assert status == 0 and "not installed for" in output


def test_a_crash_in_a_fork_handler_of_another_child(victim):
    status, output = run_script(f"""
        import ctypes, faulthandler, os
        faulthandler.enable()
        libc = ctypes.CDLL(None)
        libc.__register_atfork(None, None, ctypes.CDLL({victim!r}).read_null, None)
        os.waitpid(os.fork(), 0)
    """)
    assert status == 0 and [report["cause"] for report in reports()] == ["fork-native-crash"], output


def test_a_thread_that_sleeps_with_its_signals_blocked_has_not_crashed():
    assert run_script("""
        import ctypes, signal, threading, time

        def sleep():
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            ctypes.CDLL(None).pause()

        threading.Thread(target=sleep, daemon=True).start()
        time.sleep(2.5)
    """) == (0, "")


def test_a_script_that_closes_every_descriptor_keeps_its_own_files_and_handlers(victim):
    status, output = run_script(f"""
        import ctypes, os, signal
        os.closerange(3, 4096)
        files = [open(f"data-{{n}}", "wb", buffering=0) for n in range(10)]
        signal.signal(signal.SIGABRT, lambda *_: None)
        if not os.fork():
            signal.raise_signal(signal.SIGABRT)
            os._exit(sum(file.write(b"x") for file in files))
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 10
        {native(victim, "read_null")}
    """)
    assert status == 139 and {path.read_bytes() for path in Path().glob("data-*")} == {b"x"}, output


def test_a_helpers_crash_does_not_explain_the_jobs_end():
    status, _ = run_script("""
        import os, subprocess, sys
        subprocess.run([sys.executable, "-c", "import ctypes; ctypes.string_at(0)"])
        os.kill(os.getpid(), 9)
    """)
    assert status == 137
