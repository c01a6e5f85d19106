"""The wire forms, beside PyTorch's best form and beside pinflow's own plain form."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import pinflow
from context import Context
from measuring import CORES, HAS_GPU, Check, Job, drain, measure
from results import MIB, Measurement, Row
from tensors import (
    DEVICE,
    batches_equal,
    equals,
    link_rates,
    measure_feed,
    noise,
    noisy_frames,
    pageable,
    pinned,
    poisson,
    random_bytes,
    select_into_pinned,
    to_device,
    until_wire_form,
    upload_job,
    wire_form,
)

RUNS = 7
PEER_RUNS = 2
SMALL_CALLS = 200
IMAGES_A_BATCH = 256
ROWS_A_BATCH = 4096
TORCH = "PyTorch tuned"


def plain_form(context: Context) -> None:
    for name, measurement in Bench(context).without_gain(pack=lambda tensor: tensor):
        context.keep_for_later(name, measurement)


def run(context: Context) -> None:
    bench = Bench(context)
    context.attempt_each(bench.widen, bench.narrow, bench.transpose, bench.packed, bench.gather)
    context.attempt_each(bench.compare_with_plain_form, bench.pack)


def few_cores(context: Context) -> None:
    bench = Bench(context)
    tensor = noise(bench.size // 4)
    measurement = measure(upload_job(tensor), bench.size, bench.runs, equals(tensor))
    row = Row("threads", f"Pageable, up, {CORES} cores, from Python", measurement, bench.link_up)
    row.peers[TORCH] = bench.best_of(torch_uploads(tensor), equals(tensor))
    row.aim_at_link(0.6)
    context.add(row)
    bench.transpose(f", {CORES} cores", least=0.5)


def normal_weights(count: int) -> Any:
    return (0.02 * torch.randn(count, device=DEVICE)).bfloat16()


def torch_uploads(tensor: Any, finish: Callable[[Any], Any] = lambda x: x) -> list[Job]:
    """PyTorch's forms: send the tensor as stored, pinned first or not, and finish on the device."""
    jobs = [lambda: finish(to_device(tensor))]
    return jobs if tensor.is_pinned() else [*jobs, lambda: finish(to_device(pinned(tensor)))]


def run_all(jobs: tuple[Job, ...]) -> list[Any]:
    return [job() for job in jobs]


def permuted(axes: tuple[int, ...], tensor: Any) -> Any:
    return tensor.permute(axes).contiguous()


class Bench:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.size = context.settings.size
        self.runs = context.settings.runs(RUNS)
        self.link_up, self.link_down = link_rates(self.size)

    def best_of(self, jobs: list[Job], check: Check) -> Measurement:
        return max(
            (measure(job, self.size, PEER_RUNS, check) for job in jobs), key=lambda it: it.rate
        )

    def transfer(
        self,
        name: str,
        job: Job,
        peers: list[Job],
        expected: Any,
        least: float,
        link: float | None = None,
    ) -> Row:
        check = equals(expected)
        ours = measure(job, self.size, self.runs, check, first=until_wire_form(job))
        row = Row("wire", name, ours, link or self.link_up, note=wire_form())
        row.peers[TORCH] = self.best_of(peers, check)
        row.aim_at_link(least)
        return row

    def widen(self) -> None:
        pixels = random_bytes(self.size // 4 >> 16, 256, 256)
        expected = pixels.float()
        for kind, tensor, least in (
            ("pageable", pageable(pixels), 3.1),
            ("pinned", pinned(pixels.cpu()), 3.5),
        ):
            name = f"u8 to f32, {kind}"
            peers = torch_uploads(tensor, torch.Tensor.float)
            whole = self.transfer(name, upload_job(tensor, "float32"), peers, expected, least)

            feed = pinflow.Feed(tensor, IMAGES_A_BATCH, dtype="float32", framework="torch")
            ours = measure_feed(feed, expected, self.runs)
            name += f", fed {IMAGES_A_BATCH} images at a time"
            fed = Row("wire", name, ours, self.link_up, note=wire_form(feed))
            del feed
            batches = tensor.split(IMAGES_A_BATCH)
            forms = zip(*(torch_uploads(it, torch.Tensor.float) for it in batches), strict=True)
            peers = [partial(run_all, jobs) for jobs in forms]
            fed.peers[TORCH] = self.best_of(peers, batches_equal(expected))
            fed.aim_at_link(least)
            for row in (whole, fed):
                row.aim_at_peer(TORCH, 1)
                self.context.add(row)

        counts = random_bytes(self.size // 2).view(torch.int16)
        tensor = pageable(counts)
        job = upload_job(tensor, "float32")
        peers = torch_uploads(tensor, torch.Tensor.float)
        self.context.add(self.transfer("i16 to f32, pageable", job, peers, counts.float(), 1.7))

    def narrow(self) -> None:
        pixels = random_bytes(self.size // 4)
        floats = pixels.float()
        blank = torch.zeros_like(pixels)

        def with_torch(out: Any) -> Any:
            return out.copy_(floats.to(torch.uint8), non_blocking=True)

        for kind, out in (("pageable", pageable(blank)), ("pinned", pinned(blank.cpu()))):
            job = partial(pinflow.download, floats, out=out)
            peers: list[Job] = [partial(with_torch, out)]
            name = f"f32 down to u8, {kind}"
            self.context.add(self.transfer(name, job, peers, pixels, 3, self.link_down))

    def transpose(self, suffix: str = "", least: float = 0.85) -> None:
        values = torch.rand(self.size // 4, device=DEVICE)
        flat = pageable(values)
        for name, shape, axes in (
            ("Transposed f32", (-1, 4096), (1, 0)),
            ("NHWC to NCHW, f32", (-1, 256, 256, 4), (0, 3, 1, 2)),
        ):
            stored = flat.view(shape)
            job = upload_job(stored.permute(axes))
            peers = torch_uploads(stored, partial(permuted, axes))
            expected = values.view(shape).permute(axes)
            self.context.add(self.transfer(name + suffix, job, peers, expected, least))

    def weights(self) -> tuple[str, Any]:
        """What the bfloat16 weights are, and a job's worth of them on the device."""
        count = self.size // 2
        if self.context.settings.weights is None:
            return "normally distributed", normal_weights(count)
        tensors = pinflow.load(self.context.settings.weights, framework="torch").values()
        values = torch.cat([each.view(-1) for each in tensors if each.dtype == torch.bfloat16])
        return "a real model's", values.repeat(-(-count // len(values)))[:count]

    def packed(self) -> None:
        origin, weights = self.weights()
        row = self.upload_packed("Packed bfloat16 weights", weights, lambda _: 1.35)
        row.note = f"{origin}, {row.note}"
        row.limit_cpu(0.01)
        self.context.add(row)

        frames = noisy_frames(self.size >> 19, 512)
        self.context.add(self.upload_packed("Packed noisy u16 frames", frames, lambda it: 0.9 * it))

        tensor = pageable(weights)
        name = "Pageable bfloat16 weights, packed on the way"
        row = self.transfer(name, upload_job(tensor), torch_uploads(tensor), weights, 1.15)
        row.note = f"{origin}, {row.note}"
        self.context.add(row)

    def upload_packed(self, name: str, values: Any, least: Callable[[float], float]) -> Row:
        """``least`` gives the target for a packing ratio."""
        tensor = pinned(values.cpu())
        packed = pinflow.pack(tensor)
        ratio = self.size / packed.nbytes
        row = self.transfer(name, upload_job(packed), torch_uploads(tensor), values, least(ratio))
        row.note += f", {ratio:.2f} to 1"
        return row

    def gather(self) -> None:
        values = torch.rand(self.size >> 12, 1024, device=DEVICE)
        rows = pinned(values.cpu())
        feed = pinflow.Feed(rows, ROWS_A_BATCH, shuffle=True, framework="torch")
        warm_up = until_wire_form(lambda: drain(feed), feed)
        ours = measure_feed(feed, values, self.runs, warm_up)
        name = f"Shuffled pinned 4 KiB rows, {ROWS_A_BATCH:,} a batch"
        row = Row("wire", name, ours, self.link_up, note=wire_form(feed))
        order = torch.randperm(len(rows))

        def with_torch() -> list[Any]:
            return [select_into_pinned(rows, batch) for batch in order.split(ROWS_A_BATCH)]

        row.peers[TORCH] = self.best_of([with_torch], batches_equal(values[order.to(DEVICE)]))
        row.aim_at_link(0.9)
        row.limit_cpu(0.03)
        self.context.add(row)

    def compare_with_plain_form(self) -> None:
        for name, measurement in self.without_gain(pinflow.pack):
            row = Row("no-gain", name, measurement, self.link_up)
            row.peers["the plain form"] = self.context.kept(name)
            row.aim_at_peer("the plain form", 0.97)
            self.context.add(row)

    def without_gain(self, pack: Callable[[Any], Any]) -> Iterator[tuple[str, Measurement]]:
        """The jobs that no wire form is expected to help."""

        def upload(source: Any, expected: Any, dtype: str | None = None, **options: Any) -> Any:
            job = upload_job(source, dtype)
            return measure(job, expected.nbytes, self.runs, equals(expected), **options)

        bits = random_bytes(self.size).view(torch.bfloat16)
        yield "Random bits as bfloat16, pageable", upload(pageable(bits), bits)
        yield "Random bits as bfloat16, packed", upload(pack(pinned(bits.cpu())), bits)

        pixels = random_bytes(self.size // 16)
        for count in (4 << 10, 192 << 10):
            few = pixels[:count]
            measurement = upload(pageable(few), few.float(), "float32", calls=SMALL_CALLS)
            yield f"u8 to {count >> 8} KiB of f32", measurement

        side = 12288 if self.context.settings.is_full_size else 256
        matrix = torch.rand(side, side, device=DEVICE)
        stream = torch.cuda.Stream() if HAS_GPU else None

        def fill_the_gpu() -> None:
            with torch.cuda.stream(stream):
                matrix @ matrix

        measurement = upload(pageable(pixels), pixels.float(), "float32", beside=fill_the_gpu)
        yield "u8 to f32, beside a long kernel", measurement
        weights = self.weights()[1][: self.size // 8]
        measurement = upload(pageable(weights), weights, beside=fill_the_gpu)
        yield "Pageable bfloat16 weights, beside a long kernel", measurement

    def pack(self) -> None:
        count = min(self.size, 256 * MIB) // 2
        for name, values, least in (
            ("normally distributed bfloat16", normal_weights(count), 1.35),
            ("u16 Poisson counts of mean 3", poisson(torch.full((count,), 3.0, device=DEVICE)), 3),
            ("random bits as bfloat16", random_bytes(2 * count).view(torch.bfloat16), 0.97),
        ):
            self.context.add(self.time_packing(f"`pack`, {name}", values, least))

    def time_packing(self, name: str, values: Any, least_ratio: float) -> Row:
        job = partial(pinflow.pack, pageable(values))
        same = equals(values)
        runs = self.context.settings.runs(3)
        ours = measure(job, values.nbytes, runs, lambda packed: same(upload_job(packed)()))
        row = Row("packing", name, ours)
        row.aim("to 1", values.nbytes / job().nbytes, least_ratio)
        return row
