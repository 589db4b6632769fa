"""What a report says about a real native crash."""

import ctypes
import os
import signal
import threading
from pathlib import Path

import pytest
from support import Native, Noisy, Times, ids, outline, raised_by, reports, run_script, wait_for

from steadyloader import DataLoader
from steadyloader.forensics import pyspy
from steadyloader.forensics.native import symbols

pytestmark = pytest.mark.usefixtures("_no_clean_probe")


def crash_report(fault):
    return raised_by(DataLoader(Noisy(4, {1: fault}), 4, num_workers=1))


def functions(incident):
    return [frame["function"] for frame in incident.evidence["native_stack"]]


def test_both_stacks_the_library_and_the_address(victim):
    incident, text = crash_report(Native(victim, "read_null"))
    evidence = incident.evidence
    assert functions(incident)[:3] == ["codec::decode_block", "codec::decode_row", "read_null"]
    assert (incident.signal, evidence["library"], evidence["fault_address"]) == (
        "SIGSEGV",
        "libvictim.so",
        "0x10",
    )
    assert [frame["function"] for frame in evidence["python_stack"]] == ["__call__", "__getitem__"]
    assert (
        "libvictim.so  codec::decode_block" in text and "address 0x10" in text and "missing" not in evidence
    )
    assert len(text.splitlines()) < 25


@pytest.mark.parametrize(
    ("function", "name", "frame"),
    [
        ("in_libc", "SIGSEGV", "in_libc"),
        ("divide", "SIGFPE", "divide"),
        ("illegal", "SIGILL", "illegal"),
        ("give_up", "SIGABRT", "abort"),
        ("overflow", "SIGSEGV", "codec::descend"),
        ("call_null", "SIGSEGV", "call_null"),
        ("smash", "SIGSEGV", "smash"),
        ("in_thread", "SIGSEGV", "crash_here"),
    ],
)
def test_each_kind_of_crash(victim, function, name, frame):
    incident, _ = crash_report(Native(victim, function))
    assert (incident.cause, incident.sample["index"], incident.signal) == ("native-crash-on-sample", 1, name)
    assert incident.evidence["library"] == "libvictim.so"
    assert any(found and found.startswith(frame) for found in functions(incident))
    assert incident.evidence["python_stack"][-1]["function"] == "__getitem__"
    assert incident.evidence.get("stack_overflow", False) is (function == "overflow")


def test_an_overflow_on_a_python_thread(victim):
    def on_a_thread():
        thread = threading.Thread(target=Native(victim, "overflow"))
        thread.start()
        thread.join()

    assert crash_report(on_a_thread)[0].evidence["stack_overflow"]


def test_pythons_own_fatal_error(capfd):
    incident, _ = crash_report(lambda: ctypes.pythonapi.Py_FatalError(b"gone wrong"))
    assert incident.signal == "SIGABRT" and incident.evidence["python_stack"][0]["function"] == "<lambda>"


def test_a_workers_own_child_dies_of_its_crash(victim):
    def wait_for_a_crashing_child():
        if not (pid := os.fork()):
            Native(victim, "read_null")()
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGSEGV

    assert len(list(DataLoader(Noisy(2, {1: wait_for_a_crashing_child}), num_workers=1))) == 2


@pytest.mark.parametrize("name", ["plain.jpg", "café.jpg", "写真 1.jpg", "😀" + "x" * 150 + ".jpg"])
def test_the_path_being_decoded(victim, name, tmp_path):
    (tmp_path / name).touch()

    def decode(folder=tmp_path, name=name):
        unused_path, used_path = folder / "not" / name, folder / name
        with open(used_path):
            Native(victim, "read_null")()
        return unused_path

    incident, text = crash_report(decode)
    found = next(f["locals"] for f in incident.evidence["python_stack"] if f["function"] == "decode")
    assert (found["name"], found["used_path"]) == (repr(name), repr(str(tmp_path / name)))
    assert found["unused_path"] == repr(str(tmp_path / "not" / name))
    assert incident.evidence["open_files"] == [str(tmp_path / name)] and name in text


def test_the_sender_of_a_signal_is_named_and_no_sample_is_blamed(tmp_path):
    def wait_to_be_hit():
        (tmp_path / f"waiting-{os.getpid()}").touch()
        threading.Event().wait(60)

    def hit_each():
        for count in range(3):
            wait_for(lambda: len(list(tmp_path.glob("waiting-*"))) > count)  # noqa: B023
            newest = max(tmp_path.glob("waiting-*"), key=lambda path: path.stat().st_mtime_ns)
            os.kill(int(newest.name.split("-")[1]), signal.SIGSEGV)

    loader = DataLoader(Noisy(4, {1: Times(wait_to_be_hit, 3)}), 4, num_workers=1, on_bad_sample="skip")
    attacker = threading.Thread(target=hit_each)
    attacker.start()
    assert ids(loader) == [0, 1, 2, 3]
    attacker.join()
    assert outline(loader) == [("external-signal", "retried", None)] * 3
    assert loader.incidents[0].confidence == "proved" and f"came from pid {os.getpid()}" in str(
        loader.incidents[0]
    )


def test_without_py_spy_the_rest_is_kept(victim, monkeypatch):
    monkeypatch.setattr(pyspy.shutil, "which", lambda *_, **__: None)
    incident, text = crash_report(Native(victim, "read_null"))
    assert "local variables: py-spy is not installed" in text and "read_null" in functions(incident)


def test_on_another_processor_py_spy_gives_the_native_stack(victim, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "riscv64")
    incident, _ = crash_report(Native(victim, "read_null"))
    assert incident.sample["index"] == 1
    assert incident.evidence.get("library") == "libvictim.so" or "py-spy" in incident.evidence["missing"][0]


def test_names_are_made_readable():
    assert (
        symbols._readable("_RNvMNtCs6aGTdHylTKP_11polars_core7runtimeNtB2_5RAYON11install_dyn")
        == "polars_core::runtime::RAYON::install_dyn"
    )
    assert symbols._readable("_ZN2at6native12_GLOBAL__N_14fillIfEEvRKNS_6TensorE") == "at::native::fill"
    assert symbols._readable("_Znonsense") == "_Znonsense"


RESTRICTED = """
    import ctypes, os, struct, sys
    import steadyloader.engine.iterators.with_workers, steadyloader.engine.iterators.in_process
    from torch.utils.data import DataLoader
    from support import Noisy, ids, segfault

    libc = ctypes.CDLL(None)
    list(DataLoader([0], num_workers=1))  # nothing is left to import
    {restriction}
    assert ids(DataLoader(Noisy(8, {{3: segfault}}), 4, num_workers=2)) == [0, 1, 2, 4, 5, 6, 7]
"""
RESTRICTIONS = {
    # A seccomp filter that answers ptrace and process_vm_readv with EPERM.
    "ptrace": """
    rules = [(0x20, 0, 0, 0), (0x15, 2, 0, 101), (0x15, 1, 0, 310), (6, 0, 0, 0x7FFF0000), (6, 0, 0, 0x50001)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    assert libc.prctl(38, 1, 0, 0, 0) == 0
    assert libc.prctl(22, 2, struct.pack("HP", 5, ctypes.addressof(code)), 0, 0) == 0
    """,
    "user": "os.setgid(65534), os.setuid(65534), libc.prctl(4, 1, 0, 0, 0)",
    "unreadable": "os.setgid(65534), os.setuid(65534)",  # having changed user, it may not read itself
    "proc": """
    if libc.unshare(0x20000) or libc.mount(None, b"/", None, 0x44000, None):  # a private mount namespace
        sys.exit(77)
    assert libc.mount(b"none", b"/proc", b"tmpfs", 0, None) == 0
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("restriction", RESTRICTIONS)
def test_when_evidence_is_denied_recovery_still_works(restriction):
    if os.uname().machine != "x86_64" or (restriction != "ptrace" and os.getuid()):
        pytest.skip("needs x86-64, and root to give up")
    if restriction == "proc" and "/libomp" in Path("/proc/self/maps").read_text():
        pytest.skip("LLVM's OpenMP aborts every fork that has no /proc")
    Path("reports").mkdir()
    Path("reports").chmod(0o777)
    folder = os.open("reports", os.O_RDONLY)  # the path to it may be closed to another user
    flags = [
        "--on-bad-sample",
        "skip",
        "--report-dir",
        "reports" if restriction == "proc" else f"/proc/self/fd/{folder}",
    ]
    try:
        status, output = run_script(
            RESTRICTED.format(restriction=RESTRICTIONS[restriction]), *flags, pass_fds=[folder]
        )
    finally:
        os.close(folder)
    if status == 77:
        pytest.skip("needs a mount namespace")
    assert status == 0 and "Sample 3 crashes its worker (SIGSEGV" in output and "in segfault" in output, (
        output
    )
    assert ("  native  " in output) is (restriction in ("ptrace", "user")), output
    assert restriction in ("ptrace", "user") or "  missing  " in output
    assert restriction == "unreadable" or reports("reports")[0]["action"] == "skipped"
