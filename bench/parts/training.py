"""Whole epochs of two image classifiers, one light and one heavy."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import torch
from torch import nn

import pinflow
from context import BASELINE, Context
from measuring import HAS_GPU, measure, time_only
from results import Measurement, Row
from tensors import DEVICE, noise, to_device, tuned_loader
from turns import Turns

SIDE = 128 if HAS_GPU else 32
BATCH_SIZE = 64 if HAS_GPU else 2
CLASSES = 3
#: The batches of the first run, which starts the workers and chooses the convolutions' kernels.
FIRST_BATCHES = 10
LIGHT = "Light model"
HEAVY = "Heavy model"

Epoch = Callable[[], Iterable[Any]]


def light_model() -> Any:
    layers = [nn.Conv2d(3, 64, 8, 8), nn.ReLU(), nn.Conv2d(64, 128, 4, 4), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * (SIDE // 32) ** 2, CLASSES))


def heavy_model() -> Any:
    width = 2 * SIDE
    layers = [nn.Conv2d(3, width, 2, 2)]
    for _ in range(6):
        layers += [nn.Conv2d(width, width, 3, 1, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width * (SIDE // 2) ** 2, CLASSES))


class Bench:
    def __init__(self, context: Context) -> None:
        self.context = context
        batches = 200 if context.settings.is_full_size else FIRST_BATCHES
        self.images = noise(batches * BATCH_SIZE, 3, SIDE, SIDE)
        self.labels = self.images[:, :, 0, 0].argmax(1)

    def train_with_feed(self, name: str) -> Measurement:
        feed = pinflow.Feed((self.images, self.labels), BATCH_SIZE, shuffle=True, framework="torch")
        return self.train(name, lambda: feed, self.context.turns if name == LIGHT else None)

    def train(self, name: str, epoch: Epoch, turns: Turns | None = None) -> Measurement:
        model = (light_model() if name == LIGHT else heavy_model()).to(DEVICE)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

        def run(batches: Iterable[Any]) -> Any:
            for images, labels in batches:
                with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_GPU):
                    loss = nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            return loss

        return measure(
            lambda: run(epoch()),
            self.images.nbytes,
            self.context.settings.runs(3 if name == LIGHT else 1),
            torch.isfinite,
            first=lambda: run(islice(epoch(), FIRST_BATCHES)),
            turns=turns,
        )

    def row(self, job: str, measurement: Measurement) -> Row:
        record_bytes = self.images[0].nbytes
        return Row("training", job, measurement, unit="records/s", record_bytes=record_bytes)


def baseline(context: Context) -> None:
    context.keep_for_later(LIGHT, time_only(Bench(context).train_with_feed(LIGHT)))


def run(context: Context) -> None:
    bench = Bench(context)
    loader = tuned_loader(BATCH_SIZE, bench.images, bench.labels)
    parts = [to_device(tensor).split(BATCH_SIZE) for tensor in (bench.images, bench.labels)]
    resident = list(zip(*parts, strict=True))
    for name in (LIGHT, HEAVY):
        # This goes first, so that it is charged with the memory of PyTorch's kernels.
        on_device = time_only(bench.train(name, lambda: resident))
        row = bench.row(f"{name}, `Feed`", bench.train_with_feed(name))
        loaded = bench.train(name, lambda: (map(to_device, batch) for batch in loader))
        row.peers = {"DataLoader": time_only(loaded), "data already on the GPU": on_device}
        if name == LIGHT:
            row.peers[BASELINE] = context.kept(name)
            row.aim_at_peer(BASELINE, 0.95)
        context.add(row)
        prefetched = time_only(bench.train(name, lambda: pinflow.prefetch(loader)))
        row = bench.row(f"{name}, `prefetch(DataLoader)`", prefetched)
        row.aim("× DataLoader", loaded.seconds / prefetched.seconds)
        context.add(row)
