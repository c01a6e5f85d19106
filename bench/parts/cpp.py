"""The C++ programs of crates/pinflow-c/bench, built against libpinflow.so."""

import json
import subprocess
from pathlib import Path
from typing import Any

from context import Context
from measuring import measure_command
from results import Measurement, Row
from tensors import link_rates

CRATE = Path(__file__).resolve().parents[2] / "crates" / "pinflow-c"
SONAME = "libpinflow.so.0"


def run(context: Context) -> None:
    settings = context.settings
    for name in ("libpinflow.so", SONAME):
        (context.folder / name).symlink_to(settings.library.resolve(strict=True))
    link = link_rates(settings.size)[0]
    with context.attempt("upload.cpp"):
        (printed,) = build_and_run(context, ["c++", "-O1"], "upload.cpp", str(settings.size))
        row = Row("cpp", printed["job"], Measurement(**printed["measurement"]), link)
        row.aim_at_row("Rust", context.find("transfers", "Pageable, up, pinflow"), 0.95)
        context.add(row)
    if not settings.has_gpu:
        return
    for printed in build_and_run(context, ["nvcc", "-O1", "-arch=native"], "push.cu"):
        kernels = Measurement(printed["measurement"]["bytes"], printed["kernel_seconds"])
        row = Row("cpp", printed["job"], Measurement(**printed["measurement"]), link, unit="ms")
        row.peers["its kernels alone"] = kernels
        row.limit_time("its kernels' time", kernels.seconds, 1.3)
        context.add(row)


def build_and_run(context: Context, compiler: list[str], source: str, *arguments: str) -> list[Any]:
    """The lines of JSON that the program prints."""
    program = context.folder / Path(source).stem
    flags = [
        "-std=c++17",
        f"-I{CRATE / 'include'}",
        f"-L{context.folder}",
        "-lpinflow",
        "-lpthread",
    ]
    flags += ["-Xlinker", f"-rpath={context.folder}", "-o", str(program)]
    subprocess.run([*compiler, str(CRATE / "bench" / source), *flags], check=True)
    return [json.loads(line) for line in measure_command(0, program, *arguments)[1].splitlines()]
