"""Real frameworks train through a worker's crash. Each incident shows that this engine served them."""

import json
import sys
from pathlib import Path

import pytest
from support import LAUNCHER, OFFLINE, free_port, needs, reports, run, run_script, write_script

pytestmark = pytest.mark.slow

PREAMBLE = """
        import torch
        from torch.utils.data import DataLoader
        from support import Noisy, NoisyStream, Times, ids, segfault

        def fit(batches, inputs=lambda batch: batch):
            layer, steps = torch.nn.LazyLinear(1), 0
            for batch in batches:
                layer(inputs(batch).float()).sum().backward()
                steps += 1
            return steps
"""


def train(source, *flags):
    status, output = run_script(PREAMBLE + source, *flags, env=OFFLINE | {"MASTER_PORT": str(free_port())})
    assert status == 0, output
    return sorted(
        (report["action"], report["sample"]["index"]) for report in reports() if report["signal"] == "SIGSEGV"
    )


LIGHTNING = """
        import lightning, steadyloader

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(5, 1)

            def training_step(self, batch, _):
                assert 13 not in batch[:, 0]
                return self.layer(batch.float()).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.001)

        quiet = dict(accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False)
"""


@needs("lightning")
def test_lightning():
    source = """
        trainer = lightning.Trainer(max_epochs=2, **quiet)
        trainer.fit(Model(), DataLoader(Noisy(16, {13: segfault}), 4, num_workers=2, persistent_workers=True))
        assert trainer.global_step == 8
    """
    assert train(LIGHTNING + source, "--on-bad-sample", "skip") == [("skipped", 13)] * 2


@needs("lightning")
def test_lightning_ddp_rebuilds_the_loader_with_its_options():
    source = """
        loader = steadyloader.DataLoader(Noisy(16, {13: segfault}), 1, num_workers=1, on_bad_sample="skip")
        trainer = lightning.Trainer(max_epochs=1, devices=2, strategy="ddp", **quiet)
        trainer.fit(Model(), loader)
        assert trainer.global_step == 8 and trainer.train_dataloader is not loader
    """
    assert train(LIGHTNING + source) == [("replaced", 13)]
    assert reports()[0]["loader"]["sampler"] == "DistributedSampler"


@needs("accelerate", "transformers")
def test_accelerate_and_the_transformers_trainer():
    source = """
        import accelerate, transformers

        loader = DataLoader(Noisy(16, {5: segfault}), 4, num_workers=2)
        loader = accelerate.Accelerator(cpu=True).prepare(loader)
        assert fit(loader) == 4 and len(ids(loader)) == 15

        class Texts(Noisy):
            def __getitem__(self, index):
                super().__getitem__(index)
                return {"input_ids": torch.randint(20, (6,)), "labels": torch.randint(20, (6,))}

        config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1)
        arguments = transformers.TrainingArguments(
            "out", num_train_epochs=1, per_device_train_batch_size=4, dataloader_num_workers=2, use_cpu=True,
            save_strategy="no", report_to=[],
        )
        model = transformers.GPT2LMHeadModel(config)
        trainer = transformers.Trainer(model, arguments, train_dataset=Texts(16, {13: segfault}))
        assert trainer.train().global_step == 4
    """
    assert train(source, "--on-bad-sample", "skip") == [("skipped", 5), ("skipped", 5), ("skipped", 13)]


@needs("datasets")
def test_hugging_face_datasets_map_and_streaming():
    source = """
        import datasets

        table = datasets.Dataset.from_dict({"x": [[float(n)] for n in range(32)]})

        def decode(rows):
            if [13.0] in rows["x"]:
                segfault()
            return {"x": torch.tensor(rows["x"])}

        assert fit(DataLoader(table.with_transform(decode), 4, num_workers=2), lambda batch: batch["x"]) == 8

        def stream(fault):
            touch = lambda row: (row["x"] == [21.0] and fault(), row)[1]
            rows = table.to_iterable_dataset(num_shards=4).shuffle(seed=1, buffer_size=4).map(touch)
            return list(DataLoader(rows.with_format("torch"), 2, num_workers=2))

        disturbed, calm = stream(Times(segfault)), stream(lambda: None)
        assert fit(disturbed, lambda batch: batch["x"]) == 16
        assert [batch["x"].tolist() for batch in disturbed] == [batch["x"].tolist() for batch in calm]
    """
    train(source, "--on-bad-sample", "skip")
    assert [(report["action"], report["sample"]["index"]) for report in reports()] == [
        ("skipped", 13),
        ("retried", None),
    ]


@needs("monai")
def test_monai_keeps_its_metadata_and_its_transforms_random_state():
    source = """
        import os, monai
        from monai import transforms

        def epoch(fault):
            def touch(image):
                if image.meta["number"] == 9:
                    fault()
                return image

            torch.manual_seed(0)
            images = [monai.data.MetaTensor(torch.ones(1, 160, 160), meta={"number": n}) for n in range(12)]
            steps = [transforms.RandGaussianNoise(0.7), transforms.RandFlip(0.5), touch]
            dataset = monai.data.Dataset(images, transforms.Compose(steps))
            return list(monai.data.DataLoader(dataset, batch_size=2, num_workers=2))

        ours = epoch(Times(segfault))
        os.environ["STEADYLOADER_DISABLE"] = "1"
        assert fit(ours) == 6
        for one, other in zip(ours, epoch(lambda: None), strict=True):
            assert type(one) is type(other) is monai.data.MetaTensor and torch.equal(one, other)
            assert one.meta["number"].tolist() == other.meta["number"].tolist() and one.is_batch
    """
    assert train(source) == [("retried", 9)] and len(reports()) == 1


@needs("torch_geometric")
def test_torch_geometric():
    source = """
        import torch_geometric as pyg

        class Graphs(Noisy):
            def __getitem__(self, index):
                super().__getitem__(index)
                edges = torch.tensor([[0, 1], [1, 2]])
                return pyg.data.Data(x=torch.full((3000, 4), float(index)), edge_index=edges)

        batches = list(pyg.loader.DataLoader(Graphs(12, {5: segfault}), 4, num_workers=2))
        assert [batch.num_graphs for batch in batches] == [4, 3, 4] and batches[1].x[-1, 0] == 7
        convolution = pyg.nn.GCNConv(4, 4)
        assert fit(batches, lambda batch: convolution(batch.x, batch.edge_index)) == 3

        # NodeLoader wraps the iterator, and loads in its collate function.
        class Sampler(pyg.sampler.BaseSampler):
            crash, sample_from_edges = Times(segfault), None

            def sample_from_nodes(self, seeds):
                if 6 in seeds.node:
                    self.crash()
                none = torch.zeros(0, dtype=torch.long)
                about = (seeds.input_id, None)
                return pyg.sampler.SamplerOutput(seeds.node, none, none, none, metadata=about)

        graph = pyg.data.Data(x=torch.arange(12.0)[:, None], edge_index=torch.tensor([[0], [1]]))
        nodes = pyg.loader.NodeLoader(graph, Sampler(), batch_size=4, num_workers=2, filter_per_worker=False)
        assert torch.cat([batch.x for batch in nodes]).flatten().tolist() == list(range(12))
    """
    status, output = run_script(PREAMBLE + source, "--on-bad-sample", "skip")
    assert status == 0 and [report["action"] for report in reports()] == ["skipped", "retried"], output


def test_endless_loaders_as_timm_and_ultralytics_build_them():
    source = """
        class Repeat:
            def __init__(self, sampler):
                self.sampler = sampler

            def __iter__(self):
                while True:
                    yield from self.sampler

        class Endless(DataLoader):
            def __init__(self, *arguments, **options):
                super().__init__(*arguments, **options)
                object.__setattr__(self, "batch_sampler", Repeat(self.batch_sampler))
                self.batches = self._get_iterator()

            def __len__(self):
                return len(self.batch_sampler.sampler)

            def __iter__(self):
                return (next(self.batches) for _ in range(len(self)))

        loader = Endless(Noisy(6, {4: segfault}), 1, num_workers=2)
        assert [ids(loader), ids(loader)] == [[0, 1, 2, 3, 3, 5]] * 2 and fit(loader) == 6
        for worker in loader.batches._workers:
            if worker.is_alive():
                worker.terminate()
    """
    assert train(source, "--on-bad-sample", "skip") == [("replaced", 4)] * 3
    assert {report["cause"] for report in reports()} == {"native-crash-on-sample"}


def test_ranks_under_torchrun_take_the_same_steps_and_report_apart():
    script = write_script(
        PREAMBLE
        + """
        import torch.distributed as dist

        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(5, 1))
        dataset = Noisy(16, {2: segfault, 4: segfault, 13: segfault})
        sampler = torch.utils.data.DistributedSampler(dataset, shuffle=False)
        for batch in DataLoader(dataset, 1, sampler=sampler, num_workers=1):
            model(batch.float()).sum().backward()
            dist.all_gather([torch.empty_like(batch), torch.empty_like(batch)], batch)
        dist.destroy_process_group()
    """
    )
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    status, output = run(
        [*LAUNCHER, "--on-bad-sample", "skip", *torchrun, script], env=OFFLINE | {"SLURM_JOB_ID": "7"}
    )
    assert status == 0 and "3 incidents: 3 replaced" in output, output
    assert sorted((r["environment"]["rank"], r["sample"]["index"]) for r in reports()) == [
        (0, 2),
        (0, 4),
        (1, 13),
    ]
    assert all(r["environment"]["job"] == "7" and r["environment"]["host"] for r in reports())
    assert len(list(Path("steadyloader-reports").iterdir())) == 2


@needs("scalene")
@pytest.mark.parametrize("mode", [["--cpu-only"], ["--memory"]])
def test_scalene_keeps_the_lines_of_getitem(mode):
    script = write_script("""
        import os
        from torch.utils.data import DataLoader
        from support import Times, segfault

        class Slow:
            crash = Times(segfault)

            def __len__(self):
                return 12

            def __getitem__(self, index):
                if index == 1:
                    self.crash()
                return sum(n * n for n in range(800_000)) + len(bytearray(30 << 20))

        trainer = os.getpid()
        try:
            assert len(list(DataLoader(Slow(), num_workers=2))) == 12
        finally:
            print("cleaning up in the", "trainer" if os.getpid() == trainer else "worker")
    """)
    # At its default rate, Scalene spends many seconds on the functions that it meets for the first time.
    scalene = ["-m", "scalene", "run", *mode, "--cpu-sampling-rate=0.05", "-o", "profile.json"]
    status, output = run([*LAUNCHER, *scalene, script])
    assert status == 0 and "in the trainer" in output and "in the worker" not in output, output
    assert [report["action"] for report in reports()] == ["retried"]
    (profile,) = (
        lines
        for name, lines in json.loads(Path("profile.json").read_text())["files"].items()
        if name.endswith(script)
    )
    (line,) = (line for line in profile["lines"] if "return sum" in line["line"])
    # On a busy machine Scalene counts a line's time as the system's.
    assert line["n_cpu_percent_python"] + line["n_cpu_percent_c"] + line["n_sys_percent"] > 0
    assert mode == ["--cpu-only"] or line["n_malloc_mb"] > 0


@needs("ipykernel", "jupyter_client")
def test_in_a_jupyter_kernel():
    script = write_script(
        '''
        import os, time
        from jupyter_client.manager import KernelManager

        manager = KernelManager(transport="ipc", ip=os.path.abspath("k"))
        manager.start_kernel()
        client = manager.client()
        client.start_channels()
        client.wait_for_ready(60)

        def cell(code, interrupt_on=None):
            shown = []

            def show(message):
                shown.append(message["content"].get("text", message["content"].get("ename", "")))
                if interrupt_on and interrupt_on in shown[-1]:
                    time.sleep(0.5)
                    manager.interrupt_kernel()

            client.execute_interactive(code, output_hook=show, timeout=60, stop_on_error=False)
            return "".join(shown)

        try:
            shown = cell("""
        import os, time, steadyloader
        from torch.utils.data import DataLoader
        from support import ids, Noisy, segfault
        steadyloader.install(on_bad_sample="skip")

        def wait():
            while os.path.exists("hold"):
                time.sleep(0.01)

        loader = DataLoader(Noisy(12, {5: segfault, 9: wait}), 4, num_workers=2, persistent_workers=True)
        print(len(ids(loader)))""")
            assert "Sample 5 crashes its worker" in shown and "proved" in shown and "11" in shown, shown
            open("hold", "w").close()
            loop = "for n, _ in enumerate(loader): print('batch', n, flush=True)"
            shown = cell(loop, interrupt_on="batch 1")
            assert "KeyboardInterrupt" in shown, shown
            os.remove("hold")
            shown = cell("print(ids(loader))")
            assert "[0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11]" in shown, shown
        finally:
            manager.shutdown_kernel(now=True)
        ''',
        "notebook.py",
    )
    status, output = run([sys.executable, script], env={"JUPYTER_RUNTIME_DIR": ".", "IPYTHONDIR": "ipython"})
    assert status == 0, output
