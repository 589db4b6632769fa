"""Under `run --resumable`, real frameworks give the same batches and losses after a resume, on every rank.

The jobs are in jobs/. Most compare in one process, which spares starting a framework for each checkpoint.
"""

import importlib.metadata
import json
from pathlib import Path

import pytest
import torch
from support import LAUNCHER, OFFLINE, finish, needs, reports, run_script, start, torchrun

pytestmark = [pytest.mark.timeout(500), pytest.mark.slow]

lightning = needs("lightning")
transformers = needs("transformers", "accelerate")
accelerate = needs("accelerate", "torchdata")


def job(name, *arguments, ranks=1, flags=("--resumable",)):
    script = Path(__file__).with_name("jobs") / (f"{name}.py" if "edges" in name else f"with_{name}.py")
    command = ["--", *torchrun(script, *arguments)] if ranks > 1 else [script, *arguments]
    return finish(start([*LAUNCHER, *flags, *command], env=OFFLINE), 400)


def holds(*arguments, **settings):
    status, output = job(*arguments, **settings)
    assert status == 0 and not reports() and "steadyloader:" not in output, output


@lightning
@pytest.mark.parametrize(
    ("ranks", "stride", "cases"),
    [
        (1, 1, "no-workers stream-no-workers max-steps"),
        (1, 2, "workers persistent accumulating stream"),
        (1, 2, "counts-steps two-loaders reloading"),
        (2, 4, "workers no-workers accumulating stream"),
    ],
)
def test_lightning_after_slurms_signal_at_any_moment(ranks, stride, cases):
    holds("lightning", "check_moments", str(stride), *cases.split(), ranks=ranks)


@lightning
def test_lightning_with_our_own_class_and_no_flag():
    holds("lightning", "check_moments", "2", "own-class", flags=())


@lightning
def test_lightning_when_the_signal_finds_the_ranks_at_other_moments():
    holds("lightning", "check_ranks_at_other_moments", ranks=2)


@lightning
@pytest.mark.parametrize("check", ["check_in_chunks", "check_stored_checkpoints"])
def test_lightnings_other_checkpoints(check):
    holds("lightning", check)


@lightning
@pytest.mark.parametrize(
    "kind",
    [
        "stand-in",
        pytest.param("gpu", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")),
    ],
)
def test_the_accelerators_generator(kind):
    holds("lightning", "check_the_accelerators_generator", kind)


@transformers
@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (1, "no-workers persistent stream stream-no-workers no-state"),
        (2, "workers no-workers stream stream-no-workers sharded"),
    ],
)
def test_the_trainer_from_each_step(ranks, cases):
    holds("transformers", "check_every_step", *cases.split(), ranks=ranks)


@transformers
def test_the_trainer_from_its_checkpoint_on_sigterm():
    if importlib.metadata.version("transformers").startswith("4."):
        pytest.skip("needs the checkpoint on SIGTERM of transformers 5")
    holds("transformers", "check_sigterm", "workers", "no-workers", "stream", ranks=2)


@transformers
def test_the_trainers_stream_goes_straight_to_its_place():
    holds("transformers", "check_a_stream_goes_straight_to_its_place")


@transformers
@pytest.mark.parametrize(
    ("check", "words"),
    [
        ("check_streams_are_read_again_if_they_must", "are read again and skipped"),
        ("check_a_checkpoint_without_the_file", "may not be exact: there is no such file"),
    ],
)
def test_the_trainer_skips_as_it_always_did_where_it_must(check, words):
    status, output = job("transformers", check)
    assert status == 0 and words in output, output


@accelerate
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("how", "flags"), [("stateful", ()), ("skipping", ("--resumable",))])
def test_accelerate_from_a_signal_handler_after_each_step(how, flags, ranks):
    cases = ["workers", "no-workers", "persistent", "stream", "stream-no-workers"]
    holds("accelerate", "check_every_step", how, *cases, ranks=ranks, flags=flags)


@lightning
@pytest.mark.parametrize(
    "cases",
    [
        "peeking peeking-workers twice stays-at-end cut-short arrays",
        "max-size max-size-streams cycling-streams set-epoch set-epoch-workers reloading-seldom",
    ],
)
def test_lightning_with_unusual_loaders_and_callbacks(cases):
    holds("lightning_edges", "check_moments", "3", *cases.split())


@lightning
def test_lightning_is_left_to_itself_where_it_cannot_be_exact():
    checks = [
        "check_what_cannot_be_exact",
        "check_another_batch_size",
        "check_a_checkpoint_of_plain_lightning",
        "check_plain_lightning_resumes_from_ours",
        "check_an_object_in_a_datasets_state",
        "check_stored_records",
    ]
    holds("lightning_edges", ",".join(checks))


@lightning
def test_lightnings_checkpoint_from_rank_0_alone():
    holds("lightning_edges", "check_a_dump_on_rank_0_alone", ranks=2)


@transformers
def test_the_trainer_with_callbacks_that_read_its_loader():
    cases = "peek-at-steps pass-at-steps peek-at-epochs peek-first peek-at-a-stream stays-at-end"
    holds("transformers_edges", "check_every_step", *cases.split())


@transformers
def test_the_trainer_with_a_loader_that_was_not_prepared():
    holds("transformers_edges", "check_a_loader_that_was_not_prepared")


@accelerate
@pytest.mark.parametrize(
    ("ranks", "jobs"),
    [
        (1, "break break-persistent break-stream skips-always skips-always-seedable skips-always-stream"),
        (1, "peek-first peek-first-stateful peeks peeks-stateful evaluates evaluates-stateful"),
        (2, "break skips-always peeks evaluates-stateful padding"),
        pytest.param(1, "buffer", marks=needs("datasets")),
    ],
)
def test_accelerate_with_scripts_that_peek_break_and_skip(ranks, jobs):
    holds("accelerate_edges", "check_every_step", *jobs.split(), ranks=ranks)


@accelerate
def test_accelerate_is_left_to_itself_where_the_script_has_its_own_way():
    checks = [
        "check_other_ways_to_skip",
        "check_the_checkpoint_after_an_inexact_resume",
        "check_a_rollback",
        "check_a_rollback_with_torchdata",
        "check_a_loader_that_was_not_prepared",
        "check_stored_rank_files",
    ]
    holds("accelerate_edges", ",".join(checks))


@pytest.mark.parametrize(
    "framework",
    [
        pytest.param("lightning", marks=lightning),
        pytest.param("transformers", marks=transformers),
        pytest.param("accelerate", marks=accelerate),
    ],
)
def test_every_loss_of_two_ranks_after_sigkill(framework):
    holds(framework, "train", "whole", ranks=2)
    assert job(framework, "train", "killed", "5", ranks=2)[0] != 0
    status, output = job(framework, "train", "killed", ranks=2)
    assert status == 0 and "steadyloader:" not in output, output
    for rank in (0, 1):
        whole, killed = (Path(f"{name}-{rank}.log").read_text().splitlines() for name in ("whole", "killed"))
        assert json.loads(whole[4])[0] == 4 and len(whole) > 8
        assert killed in (whole[:5] + whole[4:], whole[:6] + whole[4:])  # the other rank may be first to die


@pytest.mark.parametrize(
    ("module", "version", "words"),
    [
        pytest.param("lightning.pytorch", "2.1.4", "needs Lightning 2.2 or later", marks=lightning),
        pytest.param("accelerate", "1.2.1", "needs Accelerate 1.3 or later", marks=accelerate),
    ],
)
def test_one_warning_for_a_framework_that_is_too_old(module, version, words):
    source = f"""
        import torch, {module}
        {module}.__version__ = {version!r}
        for _ in range(2):
            list(torch.utils.data.DataLoader(range(4)))
    """
    status, output = run_script(source, "--resumable")
    assert status == 0 and output.count("steadyloader:") == 1 and words in output, output
    status, output = run_script(source)
    assert status == 0 and "steadyloader:" not in output, output
