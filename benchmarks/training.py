"""Train a small convolutional network on JPEG files, on the CPU, with each loader.

The files are crops of the two photographs that scikit-learn ships, and the task is to tell them apart.
"""

import multiprocessing
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import nn
from torch.utils import data
from workloads import Computed

import steadyloader

FILES, BATCH_SIZE, EPOCHS, ROUNDS = 1024, 32, 2, 15
LOADERS = {
    "torch": (data.DataLoader, {"num_workers": 2}),
    "steadyloader": (steadyloader.DataLoader, {"num_workers": 2}),
    "three workers": (steadyloader.DataLoader, {"num_workers": 3}),
    "autoscale": (steadyloader.DataLoader, {"num_workers": 2, "autoscale": True}),
}


def write_files(folder):
    photographs, draw = [Image.fromarray(pixels) for pixels in load_sample_images().images], random.Random(0)
    paths = [Path(folder, f"{number}.jpg") for number in range(FILES)]
    for number, path in enumerate(paths):
        left, top = draw.randrange(140), draw.randrange(50)
        photographs[number % 2].crop((left, top, left + 500, top + 375)).save(path, quality=90)
    return paths


def augmented(paths, index):
    side = random.randint(200, 375)
    left, top = random.randint(0, 500 - side), random.randint(0, 375 - side)
    with Image.open(paths[index]) as picture:
        crop = picture.resize((224, 224), Image.BILINEAR, (left, top, left + side, top + side))
    return torch.from_numpy(np.array(crop)).permute(2, 0, 1).contiguous().float().div_(255), index % 2


def network(width):
    layers = [nn.Conv2d(3, width, 8, stride=8), nn.ReLU()]
    for _ in range(3):
        layers += [nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 2))


def train(dataset, width, kind, settings):
    """Pictures a second, and every loss."""
    torch.manual_seed(0)
    model, losses = network(width), []
    optimiser = torch.optim.SGD(model.parameters(), 0.05)
    loader, began = kind(dataset, BATCH_SIZE, shuffle=True, **settings), time.perf_counter()
    for _ in range(EPOCHS):
        for pictures, labels in loader:
            loss = nn.functional.cross_entropy(model(pictures), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
    return EPOCHS * FILES / (time.perf_counter() - began), losses


def one_round(dataset, width, number):
    """Each loader's pictures a second. Every other round goes backwards, so that no loader is always last."""
    names = list(LOADERS)[:: -1 if number % 2 else 1]
    runs = {name: train(dataset, width, *LOADERS[name]) for name in names}
    assert runs["steadyloader"][1] == runs["torch"][1], "the losses differ from torch's"
    return {name: rate for name, (rate, _) in runs.items()}


def ratio(rounds, one, other):
    return statistics.median(rates[one] / rates[other] for rates in rounds)


def main():
    multiprocessing.set_start_method("fork")
    torch.set_num_threads(1)
    print("| Model | torch, pictures a second | steadyloader | 3 workers | autoscale | of the better |")
    with tempfile.TemporaryDirectory() as folder:
        dataset = Computed(FILES, augmented, write_files(folder))
        for width in (16, 64):
            rounds = [one_round(dataset, width, number) for number in range(ROUNDS)]
            gains = {name: ratio(rounds, name, "torch") for name in list(LOADERS)[1:]}
            better = max(("steadyloader", "three workers"), key=gains.get)
            rate = statistics.median(rates["torch"] for rates in rounds)
            figures = [f"{figure:.2f}" for figure in (*gains.values(), ratio(rounds, "autoscale", better))]
            print(f"| {width} channels | {rate:.0f} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
