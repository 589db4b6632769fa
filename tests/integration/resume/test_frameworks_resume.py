"""Real training code stops in the middle of an epoch, and goes on."""

import json
import signal
import sys
from pathlib import Path

import pytest
from support import OFFLINE, free_port, needs, reports, run, run_script, torchrun, write_script

pytestmark = pytest.mark.slow


def logged(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def succeeds(source, *flags):
    status, output = run_script(source, *flags, env=OFFLINE | {"MASTER_PORT": str(free_port())})
    assert status == 0, output


def test_every_loss_is_the_same_after_the_trainer_is_killed():
    script = write_script("""
        import os, sys, torch, steadyloader
        from support import Noisy, kill

        is_plain = sys.argv[1] == "plain"
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        kind = torch.utils.data.DataLoader if is_plain else steadyloader.StatefulDataLoader
        loader = kind(Noisy(40), 4, shuffle=True, num_workers=2, persistent_workers=True)
        parts, start, step = {"model": model, "loader": loader}, 0, 0
        if os.path.exists("last.pt"):
            saved = torch.load("last.pt", weights_only=True)
            for name, part in parts.items():
                part.load_state_dict(saved[name])
            start, step = saved["at"]
            torch.set_rng_state(saved["rng"])
        for epoch in range(start, 3):
            for batch in loader:
                optimizer.zero_grad()
                (loss := model(batch.float()).square().mean()).backward()
                optimizer.step()
                with open(sys.argv[1], "a") as log:
                    print([step := step + 1, loss.item()], file=log)
                if step % 4 == 0 and not is_plain:
                    states = {name: part.state_dict() for name, part in parts.items()}
                    torch.save(states | {"at": (epoch, step), "rng": torch.get_rng_state()}, "last.pt")
                if str(step) in sys.argv[2:]:
                    kill()
    """)
    assert run([sys.executable, script, "plain"])[0] == 0
    assert [run([sys.executable, script, "ours", step])[0] for step in ("14", "21", "none")] == [
        -signal.SIGKILL,
        -signal.SIGKILL,
        0,
    ]
    plain = logged("plain")
    assert logged("ours") == plain[:14] + plain[12:21] + plain[20:] and not reports()


@needs("accelerate", "torchdata", "transformers")
def test_accelerate_and_the_transformers_trainer_skip_once():
    source = """
        import accelerate, torch, transformers
        from torch.utils.data import DataLoader
        from support import Noisy, Times, ids, segfault

        def prepared(dataset, is_stateful):
            accelerate.utils.set_seed(0)
            settings = accelerate.DataLoaderConfiguration(use_stateful_dataloader=is_stateful)
            accelerator = accelerate.Accelerator(cpu=True, dataloader_config=settings)
            return accelerator, accelerator.prepare(DataLoader(dataset, 4, True, num_workers=2))

        accelerator, loader = prepared(Noisy(40, {9: Times(segfault)}), True)
        whole = []
        for batch in loader:
            whole.append(batch.tolist())
            if len(whole) == 3:
                accelerator.save_state("saved")
        accelerator, loader = prepared(Noisy(40), True)
        accelerator.load_state("saved")
        assert [batch.tolist() for batch in loader] == whole[3:] and len(whole) == 10

        accelerator, loader = prepared(Noisy(40), False)
        next(iter(loader))
        accelerator.save_state("plain")
        accelerator.load_state("plain")
        assert len(ids(accelerator.skip_first_batches(loader, 3))) == 28

        class Texts(Noisy):
            def __getitem__(self, index):
                return {"input_ids": torch.full((3,), index), "labels": torch.full((3,), index)}

        def trained(start):
            config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1)
            model, seen = transformers.GPT2LMHeadModel(config), []
            model.transformer.wte.register_forward_pre_hook(lambda _, inputs: seen.extend(ids(inputs)))
            arguments = transformers.TrainingArguments(
                "out", num_train_epochs=2, per_device_train_batch_size=4, dataloader_num_workers=2,
                use_cpu=True, save_steps=3, report_to=[],
            )
            transformers.Trainer(model, arguments, train_dataset=Texts(32)).train(start)
            return seen

        assert trained(None)[12:] == trained("out/checkpoint-3")
    """
    succeeds(source, "--resumable")
    assert [report["action"] for report in reports()] == ["retried"]


@needs("datasets")
def test_a_hugging_face_stream_resumes_from_its_own_state():
    source = """
        import itertools, random, datasets, torch
        from steadyloader import StatefulDataLoader
        from support import Times

        for shard in range(4):
            with open(f"{shard}.jsonl", "w") as file:
                file.writelines(f'{{"n": {100 * shard + n}}}\\n' for n in range(100))

        def build(workers, loads):
            torch.manual_seed(0)
            random.seed(0)
            rows = datasets.load_dataset("json", data_files="*.jsonl", split="train", streaming=True)
            rows = rows.map(lambda row: {"n": row["n"] + random.random(), "load": bool(loads())})
            return StatefulDataLoader(rows, 4, num_workers=workers)

        for workers in (2, 0):
            whole = [batch["n"].tolist() for batch in build(workers, int)]
            first = build(workers, int)
            list(itertools.islice(first, 90))
            torch.save([first.state_dict(), random.getstate()], "state.pt")
            state, trainers = torch.load("state.pt", weights_only=True)
            second = build(workers, loads := Times(None, 0))
            second.load_state_dict(state)
            random.setstate(trainers)
            assert [batch["n"].tolist() for batch in second] == whole[90:] and len(whole) == 100
            assert loads.path.stat().st_size < 100 and not second.incidents, loads.path.stat()
    """
    status, output = run([sys.executable, write_script(source)], env=OFFLINE | {"HF_HOME": "hf"})
    assert status == 0, output


def test_two_ranks_through_distributed_checkpoint():
    script = write_script("""
        import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        from steadyloader import StatefulDataLoader
        from support import Noisy, NoisyStream

        def loaders():
            torch.manual_seed(dist.get_rank())
            sampler = torch.utils.data.DistributedSampler(range(80))
            return {
                "map": StatefulDataLoader(Noisy(80), 4, sampler=sampler, num_workers=2),
                "stream": StatefulDataLoader(NoisyStream((20, 20)), 4, num_workers=2),
            }

        dist.init_process_group("gloo")
        first, whole = loaders(), []
        for batches in zip(*first.values()):
            whole.append([batch.tolist() for batch in batches])
            if len(whole) == 3:
                dcp.save(first, checkpoint_id="saved")
        dcp.load(second := loaders(), checkpoint_id="saved")
        assert [[batch.tolist() for batch in batches] for batches in zip(*second.values())] == whole[3:]
        dist.all_gather_object(ranks := [None, None], whole)
        assert len(whole) == 10 and ranks[0][5][1] != ranks[1][5][1]
        dist.destroy_process_group()
    """)
    status, output = run(torchrun(script), env=OFFLINE)
    assert status == 0 and not reports(), output
