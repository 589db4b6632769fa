"""A scan has nothing to say against healthy jobs of real frameworks and libraries."""

import json
import re
from pathlib import Path

import pytest
from support import ROOT, free_port, needs, scanned_quietly

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _shards(monkeypatch):
    monkeypatch.setenv("HF_HOME", str(Path("hf").absolute()))
    Path("data").mkdir()
    for shard in range(4):
        rows = (json.dumps({"text": f"row {number} of shard {shard}"}) for number in range(100))
        Path("data", f"{shard}.jsonl").write_text("\n".join(rows))


@pytest.mark.parametrize(
    "recipe",
    [
        "own-loop",
        pytest.param("lightning-ddp", marks=needs("lightning")),
        pytest.param("trainer-stream", marks=needs("transformers", "accelerate", "datasets")),
    ],
)
def test_the_recipes(recipe):
    (script,) = re.findall(
        r"```python\n(.*?)```", (ROOT / f"docs/recipes/{recipe}.md").read_text(), re.DOTALL
    )
    assert scanned_quietly(script, env={"MASTER_PORT": str(free_port())})


LIBRARIES = """
    import accelerate, datasets, monai, torch, torch_geometric, webdataset
    from monai import transforms
    from torch.utils.data import DataLoader
    from torchdata.stateful_dataloader import StatefulDataLoader
    from support import Noisy, NoisyStream

    for shard in range(4):
        with webdataset.TarWriter(f"shard-{shard}.tar") as tar:
            for number in range(25 * shard, 25 * shard + 25):
                tar.write({"__key__": f"item{number}", "cls": number})
    tars = webdataset.WebDataset("shard-{0..3}.tar", shardshuffle=100).shuffle(10).decode().to_tuple("cls")

    table = datasets.Dataset.from_dict({"x": [[float(number)] for number in range(64)]})
    rows = table.to_iterable_dataset(num_shards=4).shuffle(seed=1, buffer_size=4).with_format("torch")

    images = [monai.data.MetaTensor(torch.rand(1, 16, 16), meta={"number": n}) for n in range(32)]
    augment = transforms.Compose([transforms.RandGaussianNoise(0.7), transforms.RandFlip(0.5)])
    edges = torch.tensor([[0, 1], [1, 2]])
    graphs = [torch_geometric.data.Data(x=torch.rand(3, 4), edge_index=edges) for _ in range(32)]

    prepare = accelerate.Accelerator(cpu=True).prepare
    loaders = [
        prepare(DataLoader(Noisy(32), 4, shuffle=True, num_workers=2)),
        DataLoader(tars, 4, num_workers=2),
        DataLoader(table.with_format("torch"), 4, shuffle=True, num_workers=2),
        DataLoader(rows, 4, num_workers=2),
        monai.data.DataLoader(monai.data.Dataset(images, augment), batch_size=4, num_workers=2),
        monai.data.DataLoader(monai.data.CacheDataset(images, augment), batch_size=4, num_workers=2),
        torch_geometric.loader.DataLoader(graphs, 4, shuffle=True, num_workers=2),
        StatefulDataLoader(NoisyStream(), 4, num_workers=2),
    ]
    next(iter(loaders[0]))
"""


@needs("accelerate", "datasets", "monai", "torch_geometric", "torchdata", "webdataset")
def test_the_loaders_of_six_libraries():
    assert len(scanned_quietly(LIBRARIES)) == 8
