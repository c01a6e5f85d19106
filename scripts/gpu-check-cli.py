#!/usr/bin/env python3
"""Checks every operation of `pinflow run` against NumPy, on a machine that needs no cargo.

Usage: gpu-check-cli.py BINARY DEVICE

Starting a driver takes longer than any of these runs, so they go side by side.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

BODY = "if (i < count) out[i] = in[i] + (T)(i % record_len); }"
KERNELS = {
    "cuda": (
        "add.cu",
        'extern "C" __global__ void process(const T *in, T *out, u64 count, u64 record_len) {'
        f"u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; {BODY}",
    ),
    "opencl": (
        "add.cl",
        "kernel void process(global const T *in, global T *out, u64 count, u64 record_len) {"
        f"u64 i = get_global_id(0); {BODY}",
    ),
}


@dataclass
class Case:
    options: str
    data: Array
    # The result, or text that the error message must have.
    expected: Array | str
    # In units of the last place. Zero asks for equal values.
    ulps: int = 0
    files: dict[str, Array | str] = field(default_factory=dict)


def cases(api: str) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    frames = rng.integers(1000, 30_000, (40, 301, 257), dtype=np.uint16)
    floats = rng.normal(0, 100, (50, 1001)).astype(np.float32)
    floats[7, 3], floats[9, 5], floats[:, 8] = np.nan, np.inf, 1e-6
    large = rng.integers(-(2**63), 2**63, (999, 3))
    many = rng.random(5_000_003, dtype=np.float32) + 1000

    scale = "--op scale --mul -0.37 --add 1.1"
    mul, add = np.float32(-0.37), np.float32(1.1)
    halves = floats.astype(np.float16).astype(np.float32)
    yield Case(scale, floats, floats * mul + add)
    yield Case(f"{scale} --dtype f16", floats, (halves * mul + add).astype(np.float16))
    yield Case(f"{scale} --dtype f64", floats, floats.astype(np.float64) * -0.37 + 1.1)
    saturated = (frames * 3.5 - 20_000).clip(0, 65_535).astype(np.uint16)
    yield Case("--op scale --mul 3.5 --add -20000 --dtype u16", frames, saturated)

    darks = rng.integers(0, 900, (4, 301, 257), dtype=np.uint16)
    flat = rng.integers(40_000, 60_000, (301, 257), dtype=np.uint16)
    dark = darks.mean(0).astype(np.float32)
    ratio = (frames - dark) / (flat - dark)
    flatfield = "--op flatfield --dark dark.npy --flat flat.npy"
    yield Case(flatfield, frames, ratio, 0, {"dark.npy": darks, "flat.npy": flat})
    yield Case(
        f"{flatfield} --log", frames, -np.log(ratio), 8, {"dark.npy": darks, "flat.npy": flat}
    )

    yield Case("--op mean", many, np.array(many.mean(dtype=np.float64), np.float32), 1)
    yield Case("--op mean --dtype f64", frames, frames.mean(0))
    exact = [abs(total) // len(large) * (1 if total > 0 else -1) for total in large.sum(0, object)]
    yield Case("--op mean --dtype i64", large, np.array(exact, np.int64))
    yield Case("--op max", floats, floats.max(0))

    order = rng.integers(0, len(frames), 200)
    yield Case("--order order.npy --cache 3MiB", frames, frames[order], 0, {"order.npy": order})

    if api in KERNELS:
        name, source = KERNELS[api]
        ramp = np.arange(301 * 257, dtype=np.float32).reshape(301, 257)
        yield Case(f"--kernel {name}", frames, frames + ramp, 0, {name: source})
        yield Case(f"--kernel {name}", floats, "typo", 0, {name: source.replace("in[i]", "typo")})


def check(binary: Path, device: str, case: Case) -> str | None:
    """What is wrong, if anything."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, content in {"in.npy": case.data, **case.files}.items():
            if isinstance(content, str):
                (folder / file).write_text(content)
            else:
                np.save(folder / file, content)
        command = f"run in.npy -o out.npy --device {device} {case.options}".split()
        run = subprocess.run([binary, *command], cwd=folder, capture_output=True, text=True)
        if isinstance(case.expected, str):
            refused = run.returncode == 1 and case.expected in run.stderr
            return None if refused else f"exit status {run.returncode}: {run.stderr}"
        if run.returncode:
            return run.stderr
        got, expected = np.load(folder / "out.npy"), case.expected
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return f"the result is {got.shape} {got.dtype}, not {expected.shape} {expected.dtype}"
    right = (got == expected) | (np.isnan(got) & np.isnan(expected))
    if case.ulps:
        right |= abs(got - expected) <= case.ulps * np.spacing(abs(expected))
    if right.all():
        return None
    return f"{(~right).sum()} differ: {got[~right][:3]} should be {expected[~right][:3]}"


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    binary, device = Path(sys.argv[1]).resolve(), sys.argv[2]
    todo = list(cases(device.split(":")[0]))
    failed = 0
    with ThreadPoolExecutor() as pool:
        for case, fault in zip(
            todo, pool.map(lambda c: check(binary, device, c), todo), strict=True
        ):
            print(f"FAILED {case.options}: {fault}" if fault else f"ok {case.options}", flush=True)
            failed += bool(fault)
    print(f"{len(todo) - failed} of {len(todo)} passed on {device}")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
