#!/usr/bin/env python3
"""Times pinflow's backprojection beside ASTRA's, on one synthetic RabbitCT-shaped scan, in one run.

    cargo build --release -p pinflow-ct --example ct_bench
    pip install astra-toolbox numpy
    scripts/bench_ct.py

Both go from an existing pageable array of 496 views of 1248 x 960 to an existing pageable volume.
A time is the median of the runs after the first. Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
VIEWS, ROWS, COLUMNS = 496, 960, 1248
# How many times faster than ASTRA each volume must be.
SPEED_UPS = {256: 5.0, 512: 4.0, 1024: 2.0}
CASES = ["256:pull", "512:pull", "1024:pull", "512:exact", "512:push-f32"]
FIRST_DEVICE_CASES = ["256:exact", "1024:exact", "512:pull-f64", "512:push-f64", "512:push-u16"]


@dataclass
class Row:
    """One case of ct_bench."""

    device: str
    edge: int
    mode: str
    ms: list[float]
    kernel_ms: float
    error: float
    driver_mib: int | None

    @property
    def median(self) -> float:
        return statistics.median(self.ms[1:])


def time_pinflow(
    program: Path, device: str, cases: list[str], folder: str, runs: int
) -> dict[str, Row]:
    """Each case's row, by its name."""
    command = [str(program.absolute()), folder, str(runs), *cases]
    environment = os.environ | {"PINFLOW_DEVICE": device}
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    return {case: Row(**json.loads(line)) for case, line in zip(cases, lines, strict=True)}


def time_astra(folder: str, runs: int) -> dict[int, float]:
    """Milliseconds of BP3D_CUDA for each edge, on the scan that ct_bench left, in its geometry."""
    import astra  # type: ignore[import-not-found, import-untyped, unused-ignore]

    record = np.dtype([("matrix", "<f8", 12), ("pixels", "<f4", (ROWS, COLUMNS))])
    scan = np.memmap(Path(folder, "synthetic.raw"), record, "r", offset=24)
    views = np.ascontiguousarray(scan["pixels"].transpose(1, 0, 2))
    angles = np.radians(0.4 * (np.arange(VIEWS) + 0.5))
    orbit = astra.create_proj_geom("cone", 0.308, 0.308, ROWS, COLUMNS, angles, 745, 1196 - 745)
    views_id = astra.data3d.link("-sino", orbit, views)
    medians = {}
    for edge in SPEED_UPS:
        volume = np.full((edge, edge, edge), np.nan, np.float32)
        cube = astra.create_vol_geom(edge, edge, edge, *[-128, 128] * 3)
        volume_id = astra.data3d.link("-vol", cube, volume)
        ends = {"ProjectionDataId": views_id, "ReconstructionDataId": volume_id}
        job = astra.algorithm.create(astra.astra_dict("BP3D_CUDA") | ends)
        times = []
        for _ in range(runs + 1):
            started = time.perf_counter()
            astra.algorithm.run(job)
            times.append(1e3 * (time.perf_counter() - started))
        if not volume[edge // 2, edge // 2, edge // 2] > 0:
            sys.exit(f"ASTRA did not reconstruct the phantom at {edge}^3")
        astra.algorithm.delete(job)
        astra.data3d.delete(volume_id)
        medians[edge] = statistics.median(times[1:])
        print(f"ASTRA {astra.__version__} at {edge}^3: {medians[edge]:.0f} ms", flush=True)
    return medians


def print_rows(rows: dict[str, Row]) -> None:
    print(f"\n{rows[CASES[0]].device}")
    print("case            median ms  (range)            first  kernel   error    device MiB")
    for case, row in rows.items():
        spread = f"({min(row.ms[1:]):.1f} to {max(row.ms[1:]):.1f})"
        times = f"{row.median:9.1f}  {spread:17}{row.ms[0]:7.1f}{row.kernel_ms:8.1f}"
        print(f"{case:16}{times}   {row.error:.1e}  {row.driver_mib}", flush=True)


def judge(name: str, value: float, least: float = -np.inf, most: float = np.inf) -> bool:
    """Prints one target, and tells whether it is met."""
    met = least <= value <= most
    bound = f"at least {least}" if np.isfinite(least) else f"at most {most}"
    print(f"{'met   ' if met else 'MISSED'} {name}: {value:.3g} ({bound})")
    return met


def judge_all(results: dict[str, dict[str, Row]], astra: dict[int, float]) -> bool:
    """The first device is held to ASTRA and to its own kernel, and the others to the first."""
    (first, ours), *others = results.items()
    met = [
        judge(f"ASTRA / {first} at {edge}^3", ms / ours[f"{edge}:pull"].median, SPEED_UPS[edge])
        for edge, ms in astra.items()
    ]
    for case, most in [("512:pull", 1.2), ("512:pull-f64", 1.4), ("512:push-f64", 1.4)]:
        met.append(judge(f"{case} / kernel", ours[case].median / ours[case].kernel_ms, most=most))
    for device, rows in others:
        for case in (f"{edge}:pull" for edge in SPEED_UPS):
            ratio = rows[case].median / ours[case].median
            met.append(judge(f"{device} / {first}, {case}", ratio, most=1.25))
        theirs, base = rows["512:pull"].driver_mib, ours["512:pull"].driver_mib
        if theirs is not None and base is not None:
            met.append(judge(f"MiB on {device} less on {first}, 512:pull", theirs - base, most=64))
    for device, rows in results.items():
        for exact, most in [(False, 2e-3), (True, 1e-4)]:
            errors = [row.error for row in rows.values() if (row.mode == "exact") == exact]
            name = f"{'exact' if exact else 'texture'} error on {device}"
            met.append(judge(name, float(np.max(errors)), most=most))
    return all(met)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--program", type=Path, default=ROOT / "target/release/examples/ct_bench")
    parser.add_argument("--devices", nargs="+", default=["cuda", "opencl"])
    parser.add_argument("--runs", type=int, default=5, choices=range(1, 100), metavar="N")
    parser.add_argument("--no-astra", action="store_true", help="time only pinflow")
    parser.add_argument("--folder", help="keep the 2.2 GiB scan here, for the next run")
    args = parser.parse_args()

    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder or scratch
        for device in args.devices:
            cases = CASES + FIRST_DEVICE_CASES if device == args.devices[0] else CASES
            results[device] = time_pinflow(args.program, device, cases, folder, args.runs)
            print_rows(results[device])
        print()
        astra = {} if args.no_astra else time_astra(folder, args.runs)
    print()
    sys.exit(0 if judge_all(results, astra) else 1)


if __name__ == "__main__":
    main()
