"""Pastes that have lost torch's own frames, and look-alikes whose frames show that no loader was running."""

import pytest
from logs.examples import LIB, MODEL, SITE, TRACEBACK, caught, frame

from steadyloader.commands.explain import rendering, sieve, verdict

TOP = TRACEBACK + frame("tool.py", "<module>", "main()")
HDF5 = frame(f"{SITE}/h5py/_hl/base.py", "__getnewargs__", "raise TypeError(message)")
UNPICKLABLE = "TypeError: h5py objects cannot be pickled\n"
CLIPS = frame("/code/birds/datasets/clips.py", "frames_at", "assert gap < limit, message")
LATE_FRAME = "AssertionError: the frame is 9 s late\nclip: /data/heron-004.mp4\n"
WEIGHTS = "_pickle.UnpicklingError: Weights only load failed. This file can still be loaded"
IDLE = "Too many dataloader workers: 8 (max is dataset.num_shards=3). Stopping 5 dataloader workers.\n"


def explain(text):
    return verdict.explain(sieve.sift([text]))


@pytest.mark.parametrize(
    ("text", "cause", "words"),
    [
        (HDF5 + UNPICKLABLE, "spawn-unpicklable", "h5py"),
        (
            frame(f"{LIB}/multiprocessing/connection.py", "__init__", "") + "OSError: AF_UNIX path too long",
            "tmpdir-unusable",
            "TMPDIR",
        ),
        (
            4 * frame(f"{SITE}/PIL/ImageFile.py", "load", "raise OSError(msg)")
            + "OSError: image file is truncated",
            "bad-sample",
            "decoder",
        ),
        (CLIPS + LATE_FRAME + TOP, "bad-sample", "heron-004.mp4"),
        ("ERROR 1: TIFFFillTile:Read error at row 8; got 90 bytes, expected 512", "bad-sample", "damaged"),
        (
            caught("OSError: libavcodec.so.60: cannot open shared object file: No such file or directory"),
            "binary-mismatch",
            "Install the library",
        ),
        (caught(WEIGHTS), "every-sample-fails", "weights_only=False"),
        ("OSError: [WinError 1455] The paging file is too small", "host-oom", "enlarge the paging file"),
        (IDLE + caught("OSError: image file is truncated"), "bad-sample", "truncated"),
    ],
)
def test_a_known_wording_or_a_data_librarys_frame_is_a_sign(text, cause, words):
    explanation = explain(text)
    shown = " ".join(rendering.as_text(explanation).split())
    assert explanation.findings[0].cause == cause and words in shown
    assert "dmesg" not in shown and "intact" not in shown


@pytest.mark.parametrize(
    "text",
    [
        TOP + HDF5 + UNPICKLABLE,
        frame(f"{SITE}/torch/serialization.py", "_save", "pickler.dump(obj)") + HDF5 + UNPICKLABLE,
        frame(f"{LIB}/multiprocessing/pool.py", "_handle_tasks", "put(task)") + HDF5 + UNPICKLABLE,
        TOP + CLIPS + LATE_FRAME,
        frame(f"{SITE}/datasets/load.py", "load_dataset", "build()") + "ValueError: no such split\n",
        MODEL + "RuntimeError: shapes cannot be multiplied\n",
        frame("/data/datasets/birds/train.py", "step_once", "loss.backward()") + "RuntimeError: no graph\n",
        frame("serve.py", "words", "pickle.load(file)")
        + "AttributeError: Can't get attribute 'V' on <module '__main__'>",
        WEIGHTS,
        "ImportError: libGL.so.1: cannot open shared object file: No such file or directory",
        IDLE + TOP + "ZeroDivisionError: division by zero\n",
    ],
)
def test_what_may_as_well_have_come_from_elsewhere_gets_no_cause(text):
    assert not explain(text).findings
