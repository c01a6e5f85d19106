"""Test data, PyTorch's own copies, and the checks of what arrived."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import pinflow
from measuring import CORES, HAS_GPU, Check, Job, drain, measure
from results import Measurement

DEVICE = "cuda" if HAS_GPU else "cpu"
#: The seconds for which a job may stay plain while pinflow prepares and tries a wire form.
WIRE_FORM_SECONDS = 1 if HAS_GPU else 0

torch.set_num_threads(CORES)


def pinned(tensor: Any) -> Any:
    return tensor.pin_memory() if HAS_GPU else tensor.clone()


def pageable(tensor: Any) -> Any:
    """A copy in host memory as NumPy allocates it."""
    memory = torch.from_numpy(np.empty(tensor.nbytes, np.uint8))
    return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def random_bytes(*shape: int) -> Any:
    return torch.randint(256, shape, dtype=torch.uint8, device=DEVICE)


def noise(*shape: int) -> Any:
    """Random float32 values in pageable memory."""
    return pageable(torch.rand(shape, device=DEVICE))


def noisy_frames(count: int, side: int) -> Any:
    """Poisson counts of 100 to 700 over a smooth scene, as uint16 on the device."""
    at = torch.arange(side, device=DEVICE)
    scene = 400 + 300 * torch.outer(torch.cos(at / 70), torch.sin(at / 90))
    return poisson(scene.expand(count, side, side))


def first_tenth(records: Any) -> Any:
    return records[: -(-len(records) // 10)]


def poisson(means: Any) -> Any:
    return torch.poisson(means).to(torch.int16).view(torch.uint16)


#: The copy that most programs make.
to_device_blocking: Callable[[Any], Any] = torch.Tensor.cuda if HAS_GPU else torch.Tensor.clone


def to_device(tensor: Any) -> Any:
    return tensor.to(DEVICE, non_blocking=True, copy=True)


def select_into_pinned(rows: Any, indices: Any) -> Any:
    """PyTorch's best way to send some rows of a matrix."""
    batch = torch.empty(len(indices), rows.shape[1], pin_memory=HAS_GPU)
    return to_device(torch.index_select(rows, 0, indices, out=batch))


def tuned_loader(batch_size: int, *tensors: Any) -> Any:
    options = {"num_workers": min(8, CORES), "pin_memory": HAS_GPU, "persistent_workers": True}
    return DataLoader(TensorDataset(*tensors), batch_size, shuffle=True, **options)


def upload_job(source: Any, dtype: str | None = None) -> Job:
    return lambda: pinflow.upload(source, dtype, framework="torch")


def load_job(path: Any) -> Job:
    return lambda: pinflow.load(path, framework="torch")


def equals(expected: Any) -> Check:
    """A check of the bits, which passes through no code of pinflow's."""
    bits = expected.to(DEVICE).reshape(-1).view(torch.uint8)
    return lambda got: torch.equal(
        torch.from_dlpack(got).to(DEVICE).view(-1).view(torch.uint8), bits
    )


def batches_equal(expected: Any) -> Check:
    check = equals(expected)
    return lambda batches: check(torch.cat(batches))


def link_rates(size: int) -> tuple[float, float]:
    """L up and L down: the bytes a second that one copy from or to pinned memory moves.

    It also opens pinflow's device, so that the first job is not charged with that.
    """
    pinflow.download(pinflow.upload(np.ones(1), framework="torch"))
    values = random_bytes(size)
    on_host = torch.empty(size, dtype=torch.uint8, pin_memory=HAS_GPU)
    on_device = torch.zeros_like(values)
    down = measure(lambda: on_host.copy_(values, non_blocking=True), size, 5, equals(values))
    up = measure(lambda: on_device.copy_(on_host, non_blocking=True), size, 5, equals(values))
    return up.rate, down.rate


def wire_form(feed: pinflow.Feed | None = None) -> str:
    """The wire form of a feed's last epoch, or of the last transfer."""
    report = pinflow.last_report() if feed is None else feed.report
    assert report
    return report.wire


def until_wire_form(job: Job, feed: pinflow.Feed | None = None) -> Job:
    """A first run that repeats the job until it has a wire form. It gives the last result."""

    def repeat() -> Any:
        deadline = time.perf_counter() + WIRE_FORM_SECONDS
        job()
        while wire_form(feed) == "plain" and time.perf_counter() < deadline:
            job()
        return job()

    return repeat


def measure_feed(
    feed: pinflow.Feed, records: Any, runs: int, warm_up: Job | None = None
) -> Measurement:
    """Epochs of a feed, after one that is checked against ``records``, which are on the device."""

    def first_epoch() -> tuple[list[int], list[Any]]:
        if warm_up:
            warm_up()
        return list(feed.sampler), list(feed)

    def check(epoch: tuple[list[int], list[Any]]) -> object:
        order, batches = epoch
        rows = records.view(len(records), -1).view(torch.uint8)
        return batches_equal(rows[torch.tensor(order, device=DEVICE)])(batches)

    return measure(lambda: drain(feed), records.nbytes, runs, check, first=first_epoch)
