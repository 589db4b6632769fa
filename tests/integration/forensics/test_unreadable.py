"""Where the kernel hides a process from its reader, as under Yama's scopes 2 and 3, a crash still ends it."""

import ctypes
import sys

import pytest
from support import LAUNCHER, reports, run, write_script

PR_CAPBSET_DROP, CAP_SYS_PTRACE = 24, 19
HIDE = "ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)"  # PR_SET_DUMPABLE
DENIED_LAUNCHER = """
    import runpy
    from steadyloader.system import proc

    read = proc.read
    proc.read = lambda path: None if path.endswith("/syscall") else read(path)
    runpy.run_module("steadyloader", run_name="__main__")
"""


def give_up_ptrace():
    """Root could read a process that is not dumpable. For another user this fails, and is not needed."""
    ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_SYS_PTRACE, 0, 0, 0)


@pytest.mark.parametrize("before", ["pass", "faulthandler.enable()"])
def test_a_trainer_that_cannot_be_read_dies_of_its_own_signal(before):
    script = write_script(f"import ctypes, faulthandler\n{before}\ndef step(): ctypes.string_at(0)\nstep()")
    status, output = run([sys.executable, write_script(DENIED_LAUNCHER, "denied.py"), "run", script])
    assert status == 139 and "in step" in output
    assert [report["cause"] for report in reports()] == ["trainer-crash"] * (before == "pass")


def test_a_trainer_that_hides_itself_later_is_still_found():
    script = write_script(f"import ctypes, faulthandler\nfaulthandler.enable()\n{HIDE}\nctypes.string_at(0)")
    status, output = run([*LAUNCHER, script], preexec_fn=give_up_ptrace)
    (report,) = reports()
    assert status > 128 and report["cause"] == "trainer-crash", output
    assert "/proc does not show" in report["evidence"]["missing"][0]


def test_a_hidden_thread_that_only_blocks_its_signals_is_left_alone():
    script = write_script(f"""
        import ctypes, signal, time
        {HIDE}
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        time.sleep(2.5)  # the launcher looks once a second
    """)
    assert run([*LAUNCHER, script], preexec_fn=give_up_ptrace) == (0, "")


def test_a_hidden_worker_that_crashes_unheard_on_another_thread_is_replaced():
    script = write_script(f"""
        import ctypes, faulthandler, threading
        from steadyloader import DataLoader
        from support import Noisy, Times, ids, segfault

        def crash():
            {HIDE}
            faulthandler.enable()
            thread = threading.Thread(target=segfault)
            thread.start()
            thread.join()

        print(ids(DataLoader(Noisy(4, {{2: Times(crash)}}), num_workers=1)))
    """)
    status, output = run([sys.executable, script], preexec_fn=give_up_ptrace)
    assert status == 0 and "[0, 1, 2, 3]" in output, output
