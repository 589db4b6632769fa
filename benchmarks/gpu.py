"""Train on a GPU with `pin_memory=True`, with torch's loader and with steadyloader.

    python gpu.py [WORKLOAD ...]

Each run is two epochs, with their workers' starts. A sum of each batch, taken on the GPU, must be torch's.
"""

import multiprocessing
import statistics
import sys
import time

import torch
from torch import nn
from torch.utils import data
from workloads import WORKLOADS

import steadyloader

EPOCHS, PAIRS = 2, 5


def convolutions():
    """Nine layers, of about the cost of ResNet-18."""
    layers, width = [nn.Conv2d(3, 64, 7, stride=4, padding=3), nn.ReLU()], 64
    for wider in (64, 64, 128, 128, 256, 256, 512, 512):
        layers += [nn.Conv2d(width, wider, 3, wider // width, 1), nn.BatchNorm2d(wider), nn.ReLU()]
        width = wider
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))


def transformer():
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
    return nn.Sequential(nn.Embedding(50_000, 512), nn.TransformerEncoder(layer, 4))


def perceptron():
    return nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 1))


CASES = {
    "rows": (perceptron, 1, 4),
    "tokens": (transformer, 1, 4),
    "images": (convolutions, 3, 4),
    "jpeg": (convolutions, 12, 12),
}
"""A workload's model, scale and workers."""


def on_the_gpu(batch):
    return [part.cuda(non_blocking=True) for part in (batch.values() if isinstance(batch, dict) else batch)]


def train(model, epochs):
    """Return the seconds taken, and a sum for each batch."""
    optimiser, sums = torch.optim.SGD(model.parameters(), 1e-4), []
    torch.manual_seed(0)
    torch.cuda.synchronize()
    began = time.perf_counter()
    for batches in epochs:
        for batch in batches:
            inputs, *_ = on_the_gpu(batch)
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(inputs).float().square().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            sums.append(inputs.sum())
    torch.cuda.synchronize()
    return time.perf_counter() - began, torch.stack(sums).tolist()


def compare(name):
    new_model, scale, workers = CASES[name]
    workload, model = WORKLOADS[name](scale), new_model().cuda()
    theirs, ours = (
        kind(workload.dataset, **workload.settings, num_workers=workers, pin_memory=True)
        for kind in (data.DataLoader, steadyloader.DataLoader)
    )
    one_batch = [next(iter(theirs))] * len(theirs)
    train(model, [one_batch[:20]])
    steps_alone, _ = train(model, [one_batch] * EPOCHS)
    pairs = []
    for number in range(PAIRS):
        runs = {
            loader: train(model, [loader] * EPOCHS) for loader in (theirs, ours)[:: -1 if number % 2 else 1]
        }
        assert runs[ours][1] == runs[theirs][1], "the batches differ from torch's"
        pairs.append((runs[theirs][0], runs[ours][0]))
    seconds, gains = statistics.median(pair[0] for pair in pairs), [one / other for one, other in pairs]
    step = 1000 * seconds / EPOCHS / len(theirs)
    gain = f"{statistics.median(gains):.2f} ({min(gains):.2f} to {max(gains):.2f})"
    print(f"| `{name}` | {workers} | {step:.1f} ms | {gain} | {seconds / steps_alone:.2f} |", flush=True)


def main():
    multiprocessing.set_start_method("fork")
    print(f"{torch.cuda.get_device_name()}, {multiprocessing.cpu_count()} cores, torch {torch.__version__}")
    print("| Workload | Workers | A step on torch | steadyloader, times as fast | With no loader at all |")
    for name in sys.argv[1:] or CASES:
        compare(name)


if __name__ == "__main__":
    main()
