"""Saving and loading a model's tensors and a large array, beside the peers and the disk."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

import disk
import pinflow
from context import BASELINE, Context
from measuring import (
    HAS_GPU,
    Check,
    Job,
    measure,
    measure_command,
    measure_peer,
    optional,
    summarise,
    verify,
)
from model import ModelShape
from results import Measurement, Row
from tensors import DEVICE, equals, first_tenth, link_rates, load_job

RUNS = 3
SMALL_TENSORS = 6000 if HAS_GPU else 100
Tensors = dict[str, Any]

instanttensor: Any = optional("instanttensor") if HAS_GPU else None
safetensors = optional("safetensors.torch")


def run(context: Context) -> None:
    bench = Bench(context)
    context.attempt_each(bench.array, bench.model, bench.small_tensors)


def size_of(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def all_equal(expected: Tensors) -> Check:
    return lambda loaded: all(torch.equal(loaded[name], expected[name]) for name in expected)


def file_equals(path: Path, expected: Tensors) -> Check:
    return lambda _: all_equal(expected)(load_job(path)())


def load_with_prefetch(path: Path) -> Tensors:
    with (
        safetensors.safe_open(path, "pt", device="cuda:0", backend="pread") as file,
        file.prefetch(threads=16) as tensors,
    ):
        return dict(iter(tensors))


def load_with_instanttensor(path: Path, backend: Any) -> Tensors:
    with instanttensor.safe_open(str(path), framework="pt", device=0, backend=backend) as file:
        return dict(file.tensors())


def peer_loads(path: Path) -> dict[str, Job | None]:
    can_prefetch = HAS_GPU and safetensors and hasattr(safetensors.safe_open, "prefetch")
    with_instanttensor = partial(load_with_instanttensor, path)
    return {
        "safetensors": safetensors and partial(safetensors.load_file, path, DEVICE),
        "safetensors with `prefetch`": partial(load_with_prefetch, path) if can_prefetch else None,
        "InstantTensor, mapped": instanttensor
        and partial(with_instanttensor, instanttensor.Backend.MMAP),
        "InstantTensor, buffered": instanttensor
        and partial(with_instanttensor, instanttensor.BackendPolicy.BUFFERED),
    }


class Bench:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.runs = context.settings.runs(RUNS)
        self.link_up, self.link_down = link_rates(context.settings.size)
        self.path = context.folder / "model.safetensors"

    def synced_save(
        self, table: str, name: str, path: Path, data: Any, size: int, check: Check
    ) -> None:
        the_disk = disk.measure_synced_write(path, size)
        ours = measure(lambda: pinflow.save(path, data), size, 0, check)
        row = Row(table, name, ours, self.link_down, {"the disk": the_disk})
        row.aim_at_peer("the disk", 0.8)
        self.context.add(row)

    def array(self) -> None:
        values = torch.rand(self.context.settings.size >> 21, 1024, 1024, device=DEVICE)
        source = self.context.folder / "source.npy"
        same = equals(values)
        name = "`save` of an array to .npy, synced"
        self.synced_save(
            "outputs", name, source, values, values.nbytes, lambda _: same(load_job(source)())
        )

        command = self.context.settings.command
        runs = self.context.settings.runs(2)
        ours = self.copy(command, source, values, runs, "--no-sync")
        row = Row("outputs", "`pinflow run --no-sync`, .npy to .npy", ours, self.link_down)
        row.peers[BASELINE] = None
        if baseline := self.context.settings.baseline_command:
            # A build without the option never syncs.
            options = ["--no-sync"] * ("--no-sync" in measure_command(0, baseline, "run", "-h")[1])
            row.peers[BASELINE] = self.copy(baseline, source, values, runs, *options)
        row.aim_at_peer(BASELINE, 1)
        self.context.add(row)

        whole = self.copy(command, source, values, 1)
        tenth = first_tenth(values)
        pinflow.save(source, tenth)
        row = Row("outputs", "`pinflow run`, .npy to .npy, synced", whole, self.link_down)
        row.limit_memory_to_tenth(self.copy(command, source, tenth, 1))
        self.context.add(row)
        source.unlink()

    def copy(
        self, command: Path, source: Path, values: Any, runs: int, *options: str
    ) -> Measurement:
        """`pinflow run` from a file that holds ``values``, through the device, to another."""
        output = source.with_stem("output")
        arguments = ["run", str(source), "-o", str(output), *options]
        arguments += ["--device", self.context.settings.device("CUDA")]
        measurements = []
        for _ in range(runs):
            measurements.append(measure_command(values.nbytes, command, *arguments)[0])
            verify(equals(values)(load_job(output)()))
            output.unlink()
        return summarise(measurements)

    def model(self) -> None:
        state = ModelShape.of(self.context.settings).random_tensors()
        # The slow ways save a quarter of the tensors, which gives the same rate sooner.
        part = dict(list(state.items())[: len(state) // 4])
        check = file_equals(self.path, part)
        self.synced_save("model-files", "Save, synced", self.path, part, size_of(part), check)
        self.path.unlink()
        job = safetensors and partial(safetensors.save_file, part, self.path)
        peer = measure_peer(self.context, "safetensors", job, size_of(part), 0, check)
        self.path.unlink(missing_ok=True)

        job = partial(pinflow.save, self.path, state, sync=False)
        ours = measure(job, size_of(state), 0, file_equals(self.path, state))
        row = Row("model-files", "Save, `sync=False`", ours, self.link_down, {"safetensors": peer})
        row.aim_at_peer("safetensors", 8)
        self.context.add(row)

        row = self.load("Load the model", state)
        row.aim_at_best_peer(list(row.peers), 1)
        self.context.add(row)

    def small_tensors(self) -> None:
        length = 128 << 10 if self.context.settings.is_full_size else 1 << 10
        rows = torch.randn(SMALL_TENSORS, length, device=DEVICE, dtype=torch.bfloat16)
        tensors = {f"{index:04}": row for index, row in enumerate(rows)}
        pinflow.save(self.path, tensors, sync=False)
        row = self.load(f"Load {SMALL_TENSORS:,} tensors of {rows[0].nbytes >> 10} KiB", tensors)
        row.aim_at_link(0.3)
        self.context.add(row)

    def load(self, name: str, tensors: Tensors) -> Row:
        """Times loading the file, and then deletes it."""
        size = size_of(tensors)
        check = all_equal(tensors)
        ours = measure(load_job(self.path), size, self.runs, check)
        row = Row("model-files", name, ours, self.link_up)
        for peer, job in peer_loads(self.path).items():
            row.peers[peer] = measure_peer(self.context, peer, job, size, 1, check, long_enough=1)
        self.path.unlink()
        return row
