"""pinflow beside PyTorch, CuPy and JAX, as people write them and as they tune them."""

import itertools
import subprocess
import time
from functools import partial
from typing import Any

import numpy as np
import torch

import pinflow
from context import BASELINE, Context
from measuring import (
    HAS_GPU,
    Check,
    Job,
    measure,
    measure_peer,
    optional,
    summarise,
    time_once,
    time_only,
    watch_once,
)
from results import MIB, Measurement, Row
from tensors import (
    DEVICE,
    equals,
    link_rates,
    load_job,
    noise,
    pinned,
    select_into_pinned,
    to_device,
    to_device_blocking,
    tuned_loader,
    upload_job,
)

TABLE = "frameworks"
FRAME = (960, 1248)
FRAMES_A_BATCH = 16
ROW = 1024
TUNED = "PyTorch tuned"
RUNS = 9
TUNED_PEER_RUNS = 5
#: The peers' plain forms are slow and steady, so they need fewer runs.
PLAIN_PEER_RUNS = 1
SMALL_ROUNDS = 5
#: A busy run is this long at least, so that it includes the times when a thread has no core.
BUSY_SECONDS = 0.3


def baseline(context: Context) -> None:
    Bench(context, is_baseline=True).compare_large_jobs()


def run(context: Context) -> None:
    bench = Bench(context, is_baseline=False)
    bench.compare_large_jobs()
    context.attempt_each(bench.small, bench.idle, bench.busy)


def maxima(batches: Any) -> list[Any]:
    """A step that costs the GPU little, and shows which records came."""
    return [batch.max() for batch in batches]


def are(expected: list[float]) -> Check:
    return lambda seen: list(map(float, seen)) == expected


class Bench:
    def __init__(self, context: Context, is_baseline: bool) -> None:
        self.context = context
        self.size = context.settings.size
        self.runs = context.settings.runs
        self.is_baseline = is_baseline
        self.cupy: Any = optional("cupy") if HAS_GPU and not is_baseline else None
        self.jax: Any = None if is_baseline else optional("jax")
        self.link_up, self.link_down = link_rates(self.size)

    def compare(
        self,
        name: str,
        job: Job,
        peers: dict[str, Job | None],
        check: Check,
        *,
        size: int | None = None,
        link: float | None = None,
        rust: tuple[str, str] | None = None,
        tuned_is_the_link: bool = False,
    ) -> None:
        """Adds a row. ``rust`` names the table and the row of the same job in `pinflow bench`."""
        size = size or self.size
        measurement = measure(job, size, self.runs(RUNS), check, turns=self.context.turns)
        row = Row(TABLE, name, measurement, link or self.link_up)
        if self.is_baseline:
            return self.context.keep_for_later(name, row.measurement)
        for peer, peer_job in peers.items():
            runs = self.runs(TUNED_PEER_RUNS if peer == TUNED else PLAIN_PEER_RUNS)
            row.peers[peer] = measure_peer(self.context, peer, peer_job, size, runs, check)
        row.peers[BASELINE] = self.context.kept(name)
        for plain in {"PyTorch", "safetensors"} & peers.keys():
            row.aim_at_peer(plain, 3.5)
        if TUNED in peers:
            row.aim_at_peer(TUNED, 0.97 if tuned_is_the_link else 1)
        if "DataLoader" in peers:
            loader = row.peers["DataLoader"]
            row.peers["DataLoader"] = loader and time_only(loader)
            row.aim_at_peer("DataLoader", 10)
        if rust:
            row.aim_at_row("Rust", self.context.find(*rust), 0.95)
        row.aim_at_peer(BASELINE, 0.95)
        self.context.add(row)

    def compare_large_jobs(self) -> None:
        # The DataLoader goes first, because it forks, which is unsafe once JAX has started threads.
        self.context.attempt_each(self.loader, self.start_peers)
        self.context.attempt_each(self.transfers, self.round_trip, self.feeds, self.files)

    def start_peers(self) -> None:
        """No job is to be charged with the start of CuPy or JAX."""
        if self.cupy:
            self.cupy.asarray(np.ones(1)).max()
        if self.jax:
            self.jax.device_put(np.ones(1)).max().block_until_ready()

    def transfers(self) -> None:
        tensor = noise(self.size // 4)
        values = tensor.numpy()
        on_device = to_device_blocking(tensor)
        same = equals(tensor)
        peers = {
            TUNED: lambda: to_device(pinned(tensor)),
            "PyTorch": lambda: to_device_blocking(tensor),
            "CuPy": self.cupy and (lambda: self.cupy.asarray(values)),
            "JAX": self.jax and (lambda: self.jax.device_put(values)),
        }
        rust = ("transfers", "Pageable, up, pinflow")
        self.compare("Up", upload_job(values), peers, same, rust=rust)

        self.downloads(values, on_device)

        doubles = np.empty(len(values))
        wide = torch.from_numpy(doubles).copy_(tensor)

        def through_pinned(source: Any) -> Any:
            return to_device(torch.empty(source.shape, pin_memory=HAS_GPU).copy_(source))

        peers = {
            TUNED: lambda: through_pinned(wide),
            "PyTorch": lambda: wide.to(DEVICE, torch.float32),
        }
        name = "f64 to f32, up"
        self.compare(name, upload_job(doubles, "float32"), peers, same, rust=("transfers", name))

        view = torch.from_numpy(doubles.view(np.float32).reshape(-1, 1024)[:, :512])
        view.copy_(tensor.view(view.shape))
        peers = {TUNED: lambda: through_pinned(view), "PyTorch": lambda: to_device_blocking(view)}
        name = "Strided view (rows of 2 KiB), up"
        self.compare(name, upload_job(view), peers, same, rust=("transfers", name))

    def downloads(self, values: Any, on_device: Any) -> None:
        def same(back: Any) -> bool:
            return np.array_equal(back, values)

        self.compare(
            "Down, `pinned=True`",
            lambda: pinflow.download(on_device, pinned=True),
            {TUNED: lambda: on_device.to("cpu", non_blocking=True, copy=True)},
            same,
            link=self.link_down,
            tuned_is_the_link=True,
        )

        in_cupy: Any = self.cupy and self.cupy.asarray(on_device)
        in_jax: Any = self.jax and self.jax.device_put(values)
        peers = {
            "PyTorch": lambda: on_device.to("cpu", copy=True),
            "CuPy": self.cupy and in_cupy.get,
            # JAX remembers an array's host copy, so each run needs a new array.
            "JAX": self.jax and (lambda: np.asarray(in_jax + 0)),
        }
        self.compare(
            "Down, new array",
            lambda: pinflow.download(on_device),
            peers,
            same,
            link=self.link_down,
            rust=("transfers", "Down into a new Vec"),
        )

        existing = np.full_like(values, -1)
        self.compare(
            "Down, existing array",
            lambda: pinflow.download(on_device, out=existing),
            {"PyTorch": lambda: torch.from_numpy(existing).copy_(on_device)},
            same,
            link=self.link_down,
            rust=("transfers", "Pageable, down, pinflow"),
        )

    def round_trip(self) -> None:
        tensor = noise(self.size // 4)
        result = noise(self.size // 4)

        def step(x: Any, y: Any) -> Any:
            return torch.neg(x, out=y)

        def mapped() -> Any:
            pinflow.map(step, tensor.numpy(), result.numpy(), framework="torch")
            return result

        peers: dict[str, Job | None] = {
            "PyTorch": lambda: result.copy_(to_device_blocking(tensor).neg())
        }
        self.compare("`map`: up, negate and down, each way", mapped, peers, equals(-tensor))

    def numbered_frames(self) -> Any:
        """Twice a job's size of frames, in whole batches. A frame's maximum is its index plus 1."""
        batches = max(2 * self.size // (4 * FRAME[0] * FRAME[1] * FRAMES_A_BATCH), 1)
        tensor = noise(batches * FRAMES_A_BATCH, *FRAME)
        tensor[:, 0, 0] = 1 + torch.arange(len(tensor))
        return tensor

    def feeds(self) -> None:
        tensor = self.numbered_frames()
        frames = tensor.numpy()
        order = np.random.default_rng(0).permutation(len(frames))
        feed = pinflow.Feed(frames, 1, order=order, framework="torch")

        def with_jax() -> Any:
            return self.jax.block_until_ready(maxima(self.jax.device_put(frames[i]) for i in order))

        peers = {
            TUNED: lambda: maxima(to_device(pinned(tensor[i])) for i in order),
            "PyTorch": lambda: maxima(to_device_blocking(tensor[i]) for i in order),
            "CuPy": self.cupy and (lambda: maxima(self.cupy.asarray(frames[i]) for i in order)),
            "JAX": self.jax and with_jax,
        }
        self.compare(
            "4.8 MB frames in random order",
            lambda: maxima(feed),
            peers,
            are(list(1.0 + order)),
            size=frames.nbytes,
            rust=("feed", "Feed, 4.8 MB frames"),
        )

        self.shuffled_rows(tensor.view(-1, ROW))

    def loader(self) -> None:
        tensor = self.numbered_frames()
        frames = tensor.numpy()
        feed = pinflow.Feed(frames, FRAMES_A_BATCH, shuffle=True, framework="torch")
        loader = tuned_loader(FRAMES_A_BATCH, tensor)
        self.compare(
            f"Shuffled batches of {FRAMES_A_BATCH} frames of 4.8 MB",
            lambda: maxima(feed),
            {"DataLoader": lambda: maxima(to_device(batch) for (batch,) in loader)},
            lambda seen: len(seen) * FRAMES_A_BATCH == len(frames) and max(seen) == len(frames),
            size=frames.nbytes,
        )

    def shuffled_rows(self, rows: Any) -> None:
        batch_size = 16_384
        order = torch.randperm(len(rows))[: len(rows) // batch_size * batch_size]
        batches = order.split(batch_size)
        feed = pinflow.Feed(rows, batch_size, order=order.numpy(), framework="torch")
        peers: dict[str, Job | None] = {
            TUNED: lambda: maxima(select_into_pinned(rows, batch) for batch in batches),
            "PyTorch": lambda: maxima(to_device_blocking(rows[batch]) for batch in batches),
        }
        self.compare(
            f"Random 4 KiB rows, {batch_size:,} a batch",
            lambda: maxima(feed),
            peers,
            are(rows.amax(1)[order].view(-1, batch_size).amax(1).tolist()),
            size=len(order) * ROW * 4,
            rust=("feed", "Feed, 4 KiB rows"),
        )

    def files(self) -> None:
        values = noise(64, self.size // 4 // 64)
        same = equals(values)
        path = self.context.folder / "values.npy"
        np.save(path, values.numpy())
        peers: dict[str, Job | None] = {
            "PyTorch": lambda: to_device_blocking(torch.from_numpy(np.load(path)))
        }
        name = "Cached .npy file"
        self.compare(name, load_job(path), peers, same, rust=("files", name))
        path.unlink()

        if not (safetensors := optional("safetensors.torch")):
            return
        path = path.with_suffix(".safetensors")
        safetensors.save_file({f"{index:02}": row for index, row in enumerate(values)}, path)
        self.compare(
            "Cached safetensors file, 64 tensors",
            load_job(path),
            {"safetensors": lambda: safetensors.load_file(path, device=DEVICE)},
            lambda loaded: same(torch.stack([loaded[name] for name in sorted(loaded)])),
            rust=("files", "Cached safetensors file, 128 tensors"),
        )
        path.unlink()

    def small(self) -> None:
        tensor = noise(1024)
        values = tensor.numpy()
        on_device = to_device_blocking(tensor)
        to_tensor = '4 KiB up, with `framework="torch"`'
        down = "4 KiB down"
        jobs: dict[str, Job] = {
            "4 KiB up, to pinflow's own array": lambda: pinflow.upload(values),
            to_tensor: lambda: pinflow.upload(values, framework="torch"),
            "4 KiB up, then `torch.from_dlpack`": lambda: torch.from_dlpack(pinflow.upload(values)),
            down: lambda: pinflow.download(on_device),
            "PyTorch up": tensor.cuda if HAS_GPU else tensor.clone,
            "PyTorch down": on_device.cpu,
        }
        # The jobs take turns, so that a slow moment of the machine affects all alike.
        rounds = [
            [measure(job, tensor.nbytes, 1, equals(tensor), calls=1000) for job in jobs.values()]
            for _ in range(self.runs(SMALL_ROUNDS))
        ]
        measured = dict(zip(jobs, map(summarise, zip(*rounds, strict=True)), strict=True))
        torch_up = measured.pop("PyTorch up")
        torch_down = measured.pop("PyTorch down")
        for name, measurement in measured.items():
            row = Row(TABLE, name, measurement, unit="µs")
            if name == down:
                row.peers["PyTorch"] = torch_down
            if name == to_tensor:
                row.peers["PyTorch"] = torch_up
                row.limit_time("PyTorch's time", torch_up.seconds, 1.3)
            self.context.add(row)

    def idle(self) -> None:
        """A feed whose consumer has taken one batch, and then does nothing."""
        seconds = 1 if self.context.settings.is_full_size else 0.1
        rows = noise(self.size // 4 // ROW, ROW)
        time.sleep(seconds / 2)
        without_feed = time_once(lambda: time.sleep(seconds), 0)[0]
        batches = iter(pinflow.Feed(rows, 256, shuffle=True, framework="torch"))

        def take_one_batch() -> None:
            next(batches)
            time.sleep(seconds / 2)

        start = watch_once(take_one_batch, 0)[0]
        waiting = time_once(lambda: time.sleep(seconds), 0)[0]
        waiting.peak_host_bytes = start.peak_host_bytes
        row = Row("idle", "A feed that waits for its consumer", waiting, unit="ms")
        extra_cpu_seconds = (waiting.cpu_seconds or 0) - (without_feed.cpu_seconds or 0)
        row.aim("CPU ms a second", max(extra_cpu_seconds, 0) * 1e3 / seconds, most=1)
        self.context.add(row)

    def busy(self) -> None:
        tensor = noise(self.size // 4)
        sizes = [size * MIB for size in (1, 16) if size * MIB < self.size]
        # The command keeps every core busy until its standard input closes.
        spin = [str(self.context.settings.command), "bench", "--spin"]
        with subprocess.Popen(spin, stdin=subprocess.PIPE):
            time.sleep(0.2)
            for size in [*sizes, self.size]:
                self.busy_uploads(tensor, size)

    def busy_uploads(self, tensor: Any, size: int) -> None:
        parts = tensor.split(size // 4)
        seconds = BUSY_SECONDS if self.context.settings.is_full_size else 0.01

        def uploads(upload: Any) -> Measurement:
            each = itertools.cycle(parts)
            check = equals(parts[0])
            return measure(
                lambda: upload(next(each)), size, self.runs(3), check, least_seconds=seconds
            )

        name = f"Every core busy, {size // MIB:,} MiB, up, from Python"
        row = Row("busy", name, uploads(partial(pinflow.upload, framework="torch")), self.link_up)
        row.peers["PyTorch"] = uploads(to_device_blocking)
        row.aim_at_peer("PyTorch", 3 if size >= 1024 * MIB else 1)
        self.context.add(row)
