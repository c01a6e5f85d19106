"""The Rust library on CUDA and on OpenCL, through `pinflow bench`."""

import json
import os
import subprocess
from typing import Any

from context import Context
from results import MEMORY, MIB, Api, Measurement, Row

#: What a row's reference is, where it is not the link.
REFERENCES = {
    "driver": "the driver",
    "Vec": "a Vec",
    ".npy": "the .npy file",
    "disk": "the disk",
    "step": "the step alone",
    "best": "the better route",
    "copy": "a plain copy",
    "alone": "the loop alone",
    "1000": "1000 pending",
    "kernels": "its kernels alone",
}
#: The references that have no row of their own.
PEERS = ["driver", "Vec", "step", "kernels"]
#: Two runs of the command, so that a timeout in the second keeps the rows of the first. OpenCL has
#: no routes to compare, and the slow groups `busy` and `pending` test only the host's side.
OPENCL_GROUPS = ["transfers,pipeline,feed,files", "sizes,shared,threads"]
#: The rows in which OpenCL is held to CUDA's rate.
LIKE_CUDA = [
    *("Pageable, up, pinflow", "Pageable, down, pinflow", "Pinned, up", "Pinned, down"),
    *("Down into a new Vec", "Strided view (rows of 2 KiB), up", "f64 to f32, up"),
    *("Cached .npy file", "Pipeline, pinned ends", "Pipeline, pageable ends"),
]


def cuda(context: Context) -> None:
    for printed in bench(context, "CUDA"):
        context.add(to_row(printed, "CUDA"))


def opencl(context: Context) -> None:
    for groups in OPENCL_GROUPS:
        for printed in bench(context, "OpenCL", "--only", groups):
            row = to_row(printed, "OpenCL")
            if row.job in LIKE_CUDA:
                row.aim_at_row("CUDA", context.find(row.table, row.job), 0.9)
            context.add(row)


def bench(context: Context, api: Api, *options: str) -> list[dict[str, Any]]:
    """The rows of `pinflow bench`. Every group measures the link, and one group's rows of it stay."""
    settings = context.settings
    command = [str(settings.command), "bench", "--json", "--quiet", *options]
    command += ["--device", settings.device(api), "--size", f"{settings.size // MIB}MiB"]
    command += ["--runs", str(settings.runs(5 if api == "CUDA" else 3))]
    environment = os.environ | {"TMPDIR": str(context.folder)}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise RuntimeError(f"pinflow bench failed ({done.returncode}): {done.stdout}")
    report = json.loads(done.stdout)
    if settings.has_gpu and "NVIDIA" not in report["name"]:
        raise RuntimeError(f"{api}'s device is {report['name']}, and not the NVIDIA card")
    rows = report["rows"]
    return [row for row in rows if row["group"] == "transfers" or not row["job"].startswith("Link")]


def to_row(printed: dict[str, Any], api: Api) -> Row:
    size = printed["bytes"]
    measurement = Measurement(
        size,
        printed["seconds"],
        printed["cpu_seconds_per_gigabyte"] * size / 1e9,
        printed["extra_host_bytes"],
        printed["first_seconds"],
    )
    row = Row(printed["group"], printed["job"], measurement, api=api)
    reference = printed["reference"]
    link_target = None
    if reference in REFERENCES:
        if reference in PEERS:
            peer = Measurement(size, measurement.seconds * printed["ratio"])
            row.peers[REFERENCES[reference]] = peer
        if reference not in PEERS or printed["target"]:
            row.aim(f"× {REFERENCES[reference]}", printed["ratio"], printed["target"])
    elif reference:
        row.link = measurement.rate / printed["ratio"]
        link_target = printed["target"]
    if link := printed.get("link"):
        row.link = link["gigabytes_per_second"] * 1e9
        link_target = link["target"]
    if link_target:
        row.aim_at_link(link_target)
    if printed["cpu_target"]:
        row.limit_cpu(printed["cpu_target"])
    if most_bytes := printed["extra_host_bytes_target"]:
        row.aim(MEMORY, measurement.peak_host_mebibytes, most=most_bytes / MIB)
    return row
