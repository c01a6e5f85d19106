"""Backprojection of a synthetic RabbitCT scan, beside ASTRA and beside its own kernels."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from context import BASELINE, Context
from measuring import HAS_GPU, measure, measure_command, optional, summarise
from parts import command
from results import Api, Measurement, Row

KERNELS = command.REFERENCES["kernels"]
#: The phantom's geometry in millimetres, and its sweep in degrees.
DETECTOR_WIDTH = 1248 * 0.308
SOURCE_TO_AXIS = 745
SOURCE_TO_DETECTOR = 1196
CUBE_EDGE = 256
SWEEP = 198.4
FILE_HEADER_BYTES = 24


@dataclass
class Scan:
    path: Path
    views: int
    rows: int
    columns: int
    #: The middle one of the three volumes.
    edge: int

    @staticmethod
    def of(context: Context) -> "Scan":
        path = context.folder / "scan.rctd"
        if context.settings.is_full_size:
            return Scan(path, 496, 960, 1248, 512)
        return Scan(path, 62, 240, 312, 128) if HAS_GPU else Scan(path, 8, 60, 78, 16)

    @property
    def size(self) -> int:
        return 4 * self.views * self.rows * self.columns


def write_scan(context: Context) -> None:
    scan = Scan.of(context)
    shape = [f"--views={scan.views}", f"--height={scan.rows}", f"--width={scan.columns}"]
    measure_command(0, context.settings.command, "phantom", *shape, "--no-sync", "-o", scan.path)


def run(context: Context) -> None:
    """From host array to host array. The GPU's memory in use includes no other process's."""
    scan = Scan.of(context)
    middle = f"{scan.edge}³"
    speed_ups = {f"{scan.edge // 2}³": 5, middle: 4, f"{scan.edge * 2}³": 2}
    kernel_limits = {middle: 1.2, f"{middle}, from f64": 1.4, f"{middle}, from f64, pushed": 1.4}

    def rows(api: Api) -> Iterator[tuple[Row, int | None]]:
        """Each row, with the MiB in use on the GPU where that was measured."""
        options = ["--only=ct", f"--scan={scan.path}", f"--volume={scan.edge}"]
        for printed in command.bench(context, api, *options):
            row = replace(command.to_row(printed, api), unit="ms")
            row.aim("error", printed["relative_error"], most=1e-4 if "exact" in row.job else 2e-3)
            if mebibytes := printed["device_mebibytes"]:
                row.note = f"{mebibytes:,} MiB on the GPU"
            yield row, mebibytes

    cuda_mebibytes = None
    for row, mebibytes in rows("CUDA"):
        if row.job == middle:
            cuda_mebibytes = mebibytes
        if row.job in speed_ups:
            row.peers["ASTRA"] = context.kept(row.job)
            row.aim_at_peer("ASTRA", speed_ups[row.job])
        if row.job in kernel_limits and (kernels := row.peers[KERNELS]):
            row.limit_time("its kernels' time", kernels.seconds, kernel_limits[row.job])
        context.add(row)
    for row, mebibytes in rows("OpenCL"):
        if row.job in speed_ups:
            limit_to_cuda(context, row, 1.25)
        if row.job == middle:
            more = mebibytes and cuda_mebibytes and mebibytes - cuda_mebibytes
            row.aim("MiB more on the GPU than CUDA", more, most=64)
        context.add(row)


def limit_to_cuda(context: Context, row: Row, most: float) -> None:
    cuda = context.find(row.table, row.job)
    row.limit_time("CUDA's time", cuda.measurement.seconds if cuda else None, most)


def commands(context: Context) -> None:
    """`pinflow backproject` from a cached file."""
    settings = context.settings
    scan = Scan.of(context)

    def backproject(program: Path, api: Api) -> Measurement:
        options = [f"--size={scan.edge}", f"--device={settings.device(api)}", "--json"]
        runs = []
        for _ in range(settings.runs(3)):
            arguments = ["backproject", str(scan.path), "-o", "/dev/null", *options]
            whole, output = measure_command(scan.size, program, *arguments)
            runs.append(replace(whole, seconds=json.loads(output)["seconds"]))
        return summarise(runs)

    name = f"{scan.edge}³, `pinflow backproject` from a cached file"
    row = Row("ct", name, backproject(settings.command, "CUDA"), unit="ms")
    baseline = settings.baseline_command
    row.peers[BASELINE] = backproject(baseline, "CUDA") if baseline else None
    row.aim_at_peer(BASELINE, 1)
    context.add(row)
    row = Row("ct", name, backproject(settings.command, "OpenCL"), unit="ms", api="OpenCL")
    limit_to_cuda(context, row, 1.15)
    context.add(row)


def with_astra(context: Context) -> None:
    """BP3D_CUDA on the same views and geometry."""
    if not (astra := HAS_GPU and optional("astra")):
        return
    scan = Scan.of(context)
    record = np.dtype([("matrix", "<f8", 12), ("pixels", "<f4", (scan.rows, scan.columns))])
    records = np.memmap(scan.path, record, "r", FILE_HEADER_BYTES, (scan.views,))
    views = np.ascontiguousarray(records["pixels"].transpose(1, 0, 2))
    angles = np.radians(SWEEP / scan.views * (np.arange(scan.views) + 0.5))
    pixel = DETECTOR_WIDTH / scan.columns
    distances = (SOURCE_TO_AXIS, SOURCE_TO_DETECTOR - SOURCE_TO_AXIS)
    orbit = astra.create_proj_geom(
        "cone", pixel, pixel, scan.rows, scan.columns, angles, *distances
    )
    views_id = astra.data3d.link("-sino", orbit, views)

    def backproject(edge: int) -> Measurement:
        volume = np.full((edge, edge, edge), np.nan, np.float32)
        cube = astra.create_vol_geom(edge, edge, edge, *[-CUBE_EDGE / 2, CUBE_EDGE / 2] * 3)
        volume_id = astra.data3d.link("-vol", cube, volume)
        ends = {"ProjectionDataId": views_id, "ReconstructionDataId": volume_id}
        job = astra.algorithm.create(astra.astra_dict("BP3D_CUDA") | ends)

        def shows_the_phantom(_: Any) -> object:
            return volume[edge // 2, edge // 2, edge // 2] > 0

        measurement = measure(lambda: astra.algorithm.run(job), scan.size, 1, shows_the_phantom)
        astra.algorithm.delete(job)
        astra.data3d.delete(volume_id)
        return measurement

    for edge in (scan.edge // 2, scan.edge, scan.edge * 2):
        context.keep_for_later(f"{edge}³", backproject(edge))
