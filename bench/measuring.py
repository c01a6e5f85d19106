"""The clocks and the memory sampling that all parts share."""

import importlib
import importlib.util
import math
import os
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import pinflow
from context import Context
from results import Measurement
from turns import Turns

HAS_GPU = torch.cuda.is_available()
CORES = len(os.sched_getaffinity(0))
SAMPLE_SECONDS = 0.002

Job = Callable[[], Any]
#: Tells whether a job's result is right.
Check = Callable[[Any], object]


def resident_bytes(process: int | str = "self") -> int:
    pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE")


class MemoryWatch:
    """Samples a process's resident memory on another thread, for the length of a `with` block."""

    def __init__(self, process: int | str = "self") -> None:
        self._process = process
        self._ended = threading.Event()
        self._sampler = threading.Thread(target=self._sample_until_ended)
        self.first = self.highest = resident_bytes(process)

    def __enter__(self) -> "MemoryWatch":
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._sampler.join()
        self._sample()

    def _sample(self) -> None:
        self.highest = max(self.highest, resident_bytes(self._process))

    def _sample_until_ended(self) -> None:
        while not self._ended.wait(SAMPLE_SECONDS):
            self._sample()


def synchronize() -> None:
    if HAS_GPU:
        torch.cuda.synchronize()


def release_cached_memory() -> None:
    """Empties pinflow's and PyTorch's pinned pools, so that the next job allocates what it uses."""
    synchronize()
    pinflow.trim()
    if HAS_GPU:
        torch._C._host_emptyCache()


def time_once(job: Job, size: int, beside: Job | None = None) -> tuple[Measurement, Any]:
    """One run, until its result has arrived. ``beside`` first queues work in another stream."""
    synchronize()
    if beside:
        beside()
    start = time.perf_counter()
    cpu_start = time.process_time()
    result = job()
    if hasattr(result, "block_until_ready"):
        result.block_until_ready()
    if beside and HAS_GPU:
        torch.cuda.current_stream().synchronize()
    else:
        synchronize()
    return Measurement(size, time.perf_counter() - start, time.process_time() - cpu_start), result


def time_calls(
    job: Job, size: int, calls: int, least_seconds: float, beside: Job | None
) -> Measurement:
    """The mean of some calls in a row."""
    made = calls

    def run() -> Any:
        nonlocal made
        deadline = time.perf_counter() + least_seconds
        for _ in range(calls - 1):
            job()
        while least_seconds and time.perf_counter() < deadline:
            job()
            made += 1
        return job()

    total = time_once(run, size, beside)[0]
    return Measurement(size, total.seconds / made, (total.cpu_seconds or 0) / made)


def watch_once(job: Job, size: int) -> tuple[Measurement, Any]:
    """One run from empty pools, with its memory."""
    release_cached_memory()
    with MemoryWatch() as memory:
        measurement, result = time_once(job, size)
    return replace(measurement, peak_host_bytes=memory.highest - memory.first), result


def measure(
    job: Job,
    size: int,
    runs: int,
    check: Check,
    *,
    first: Job | None = None,
    calls: int = 1,
    least_seconds: float = 0,
    long_enough: float = math.inf,
    beside: Job | None = None,
    turns: Turns | None = None,
) -> Measurement:
    """Times ``runs`` runs after a first, which gives the memory and whose result is checked.

    The first is the timed one if there are no runs, or if it takes over ``long_enough`` seconds.
    ``first`` replaces the job in the first run. A timed run makes ``calls`` calls in a row, and
    more until ``least_seconds`` have passed. The result describes one call. With ``turns``, the
    other process makes one of its timed runs before each of ours.
    """
    watched, result = watch_once(first or job, size)
    verify(check(result))
    del result
    if not runs or watched.seconds > long_enough:
        return watched
    # PyTorch's threads spin for a while after their work, and would take cores.
    time.sleep(0.03)

    def timed_run() -> Measurement:
        if turns:
            turns.let_the_other_run()
            # An untimed run takes back the caches and the GPU from the other process.
            time_once(first or job, size)
        return time_calls(job, size, calls, least_seconds, beside)

    timed = summarise([timed_run() for _ in range(runs)])
    if turns:
        # The baseline build records its result in this turn.
        turns.let_the_other_run()
    first_seconds = None if first else watched.seconds
    return replace(timed, peak_host_bytes=watched.peak_host_bytes, first_seconds=first_seconds)


def summarise(runs: Sequence[Measurement]) -> Measurement:
    """The median time, the mean CPU time and the highest memory."""
    seconds = statistics.median(run.seconds for run in runs)
    cpu_seconds = statistics.mean(run.cpu_seconds or 0 for run in runs)
    memory = [run.peak_host_bytes for run in runs if run.peak_host_bytes is not None]
    return Measurement(runs[0].bytes, seconds, cpu_seconds, max(memory, default=None))


def time_only(measurement: Measurement) -> Measurement:
    """For a job whose CPU time and memory are mostly those of other processes."""
    return Measurement(measurement.bytes, measurement.seconds)


def measure_peer(
    context: Context, name: str, job: Job | None, size: int, runs: int, check: Check, **options: Any
) -> Measurement | None:
    """Like `measure`. A peer that is missing or that fails gives None, and the row is kept."""
    with context.attempt(name):
        return measure(job, size, runs, check, **options) if job else None
    return None


def measure_command(size: int, *command: str | Path) -> tuple[Measurement, str]:
    """One run of a program and its output. The figures are of the whole process."""
    start = time.perf_counter()
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        assert process.stdout
        with MemoryWatch(process.pid) as memory:
            output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            errors.seek(0)
            raise RuntimeError(f"{Path(command[0]).name} failed: {errors.read().strip()}")
    return Measurement(size, seconds, usage.ru_utime + usage.ru_stime, memory.highest), output


def drain(results: Iterable[Any]) -> None:
    for _ in results:
        pass


def verify(is_right: object) -> None:
    if not is_right:
        raise ValueError("the wrong data arrived")


def optional(name: str) -> Any:
    """A peer's module, or None if it is not installed."""
    package = name.partition(".")[0]
    return importlib.import_module(name) if importlib.util.find_spec(package) else None
