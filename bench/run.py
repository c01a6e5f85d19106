#!/usr/bin/env python3
"""Runs every benchmark in turn, and writes the results to one JSON file.

It needs Linux, PyTorch, the pinflow package and `cargo build --release`. A peer that is not
installed is recorded as not run. A part that fails or times out is recorded, the others go on, and
the exit status is 1. docs/benchmarks.md has the method, and report.py writes its tables.
"""

import argparse
import gc
import importlib
import importlib.metadata
import math
import multiprocessing
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path

from context import FOR_LATER, Context, Settings
from results import PartOutcome, Results
from turns import Turns

ROOT = Path(__file__).resolve().parents[1]
FEW_CORES = 4
LIBRARIES = [
    *("torch", "numpy", "cupy", "jax", "h5py", "hdf5plugin", "numcodecs", "zarr", "zarrs"),
    *("tensorstore", "safetensors", "instanttensor", "transformers", "accelerate", "diffusers"),
    "astra-toolbox",
]
FORK = multiprocessing.get_context("fork")


@dataclass
class Step:
    """A function of parts/, which gets a process of its own with these settings."""

    function: str
    #: A function that runs the same jobs with the baseline build, in turns with this one.
    baseline: str | None = None
    on_few_cores: bool = False
    plain_wire: bool = False


@dataclass
class Part:
    timeout_seconds: int
    steps: list[Step]


# Later parts compare their rows with those of the first.
PARTS = {
    "cuda": Part(120, [Step("command.cuda")]),
    "frameworks": Part(150, [Step("frameworks.run", baseline="frameworks.baseline")]),
    "wire": Part(
        100,
        [
            Step("wire.plain_form", plain_wire=True),
            Step("wire.run"),
            Step("wire.few_cores", on_few_cores=True),
        ],
    ),
    "stores": Part(100, [Step("stores.run")]),
    "weights": Part(100, [Step("weights.run")]),
    "saving": Part(100, [Step("saving.run")]),
    "ct": Part(
        120, [Step("ct.write_scan"), Step("ct.with_astra"), Step("ct.run"), Step("ct.commands")]
    ),
    "training": Part(80, [Step("training.run", baseline="training.baseline")]),
    "cpp": Part(80, [Step("cpp.run")]),
    "opencl": Part(120, [Step("command.opencl")]),
}


def run_step(step: Step, context: Context) -> None:
    if step.on_few_cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:FEW_CORES])
    if step.plain_wire:
        os.environ["PINFLOW_WIRE"] = "plain"
    module, function = step.function.split(".")
    with context.attempt(step.function):
        run = getattr(importlib.import_module(f"parts.{module}"), function)
        # This keeps the libraries' objects out of the collections between jobs.
        gc.freeze()
        run(context)


def start(target: Callable[[], None]) -> BaseProcess:
    process = FORK.Process(target=target)
    process.start()
    return process


def join(process: BaseProcess, function: str, context: Context) -> None:
    process.join()
    if process.exitcode:
        context.fail(f"{function}: the process ended with status {process.exitcode}")


def run_in_turns(step: Step, baseline: str, context: Context) -> None:
    """The baseline build goes first. Each side runs on alone when the other's end is closed."""
    baseline_end, current_end = FORK.Pipe()

    def run_baseline() -> None:
        current_end.close()
        sys.path.insert(0, str(context.settings.baseline))
        folder = context.folder / "baseline"
        folder.mkdir()
        run_step(Step(baseline), replace(context, folder=folder, turns=Turns(baseline_end)))

    def run_current() -> None:
        baseline_end.close()
        turns = Turns(current_end)
        turns.wait()
        run_step(step, replace(context, turns=turns))

    baseline_process = start(run_baseline)
    current_process = start(run_current)
    current_end.close()
    join(baseline_process, baseline, context)
    # Not before, since a process that is ending still uses the CPU and the GPU.
    baseline_end.close()
    join(current_process, step.function, context)


def run_steps(part: Part, context: Context) -> None:
    """Runs in a new process group, so that a timeout can end all that the part started."""
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for step in part.steps:
        if step.baseline and context.settings.baseline:
            run_in_turns(step, step.baseline, context)
        else:
            join(start(partial(run_step, step, context)), step.function, context)


class RunningPart:
    def __init__(self, name: str, settings: Settings, results: Results, scratch: Path) -> None:
        self.name = name
        self.context = Context(settings, results.rows, scratch / name, scratch / f"{name}.log")
        self.context.folder.mkdir()
        self.context.log.touch()
        self.started = time.monotonic()
        self.process = start(partial(run_steps, PARTS[name], self.context))

    def finish(self, results: Results, deadline: float) -> None:
        timeout = max(min(PARTS[self.name].timeout_seconds, deadline - self.started), 0)
        self.process.join(max(self.started + timeout - time.monotonic(), 0))
        if self.process.is_alive():
            self.kill()
            self.context.fail(f"timed out after {timeout:.0f} s")
        shutil.rmtree(self.context.folder, ignore_errors=True)
        logged, failures = self.context.read_log()
        rows = [row for row in logged if row.table != FOR_LATER]
        seconds = time.monotonic() - self.started
        results.rows += rows
        results.parts[self.name] = PartOutcome(seconds, failures)
        print(f"{self.name}: {len(rows)} rows in {seconds:.0f} s")
        for failure in failures:
            print(f"  FAILED {failure}")
        sys.stdout.flush()

    def kill(self) -> None:
        if self.process.is_alive() and self.process.pid:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()
            self.process.join()


def output_of(*command: str | Path) -> str:
    """A command's output, or "unknown"."""
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def describe_machine(has_gpu: bool) -> dict[str, str]:
    def ask_driver(key: str) -> str:
        return output_of("nvidia-smi", "--id=0", f"--query-gpu={key}", "--format=csv,noheader")

    processor = {}
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        key, _, value = line.partition(":")
        processor[key.strip()] = value.strip()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {
        "card": ask_driver("name") if has_gpu else "no GPU",
        "driver": ask_driver("driver_version") if has_gpu else "none",
        "processor": processor.get("model name", platform.machine()),
        "cores": str(len(os.sched_getaffinity(0))),
        "memory": f"{memory / 2**30:.0f} GiB",
        "system": f"{platform.system()} {platform.release().split('-')[0]}",
    }


def library_versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"Python": platform.python_version()}
    installed = [package.metadata for package in importlib.metadata.distributions()]
    for library in LIBRARIES:
        # CuPy's package has a CUDA version in its name.
        found = (it for it in installed if it["Name"].lower().partition("-cuda")[0] == library)
        versions[library] = next((metadata["Version"] for metadata in found), None)
    return versions


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )

    def path(text: str) -> Path:
        return Path(text).absolute()

    def existing_path(text: str) -> Path:
        if not Path(text).exists():
            raise argparse.ArgumentTypeError(f"{text} does not exist")
        return path(text)

    add = parser.add_argument
    add("output", type=path, help="the JSON file, which is rewritten after each part")
    add("--only", nargs="+", action="extend", choices=PARTS, metavar="PART", help=", ".join(PARTS))
    add("--quick", action="store_true", help="test the benchmark: small jobs, all parts at once")
    add("--device", choices=["cuda", "host"], default="cuda", help="host tests without a GPU")
    add("--command", type=path, default=ROOT / "target/release/pinflow")
    add("--library", type=path, default=ROOT / "target/release/libpinflow_c.so")
    add(
        "--baseline",
        type=existing_path,
        help="a folder with an earlier build's bin/pinflow and pinflow/",
    )
    add("--weights", type=existing_path, help="a safetensors file with bfloat16 weights, to pack")
    add("--folder", type=existing_path, help="where the temporary files go (8 GB at most)")
    add("--commit", help="the commit that was built [default: from git]")
    add("--time-limit", type=float, default=math.inf, metavar="SECONDS", help="for the whole run")
    options = parser.parse_args()
    if options.baseline and not (options.baseline / "pinflow").is_dir():
        parser.error(f"{options.baseline} has no pinflow/. Install the earlier wheel with --target")
    return options


def main() -> None:
    options = parse_arguments()
    deadline = time.monotonic() + options.time_limit
    has_gpu = options.device == "cuda"
    if not has_gpu:
        os.environ |= {"PINFLOW_DEVICE": "host", "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    machine = describe_machine(has_gpu)
    if machine["card"] == "unknown":
        sys.exit("nvidia-smi shows no GPU. To test the benchmark without one, add --device host")
    commit = options.commit or output_of("git", "-C", ROOT, "describe", "--always", "--dirty")
    results = Results(options.device, options.quick, commit, machine, library_versions())
    results.write(options.output)
    settings = Settings(
        has_gpu, options.quick, options.command, options.library, options.baseline, options.weights
    )
    # The steps inherit this import. Nothing may start CUDA here, since it does not survive a fork.
    importlib.import_module("torch")

    names = [name for name in PARTS if name in (options.only or PARTS)]
    stages = [names[:1], names[1:]] if options.quick else [[name] for name in names]
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=options.folder)))
        for stage in stages:
            running = []
            for name in stage:
                running.append(RunningPart(name, settings, results, scratch))
                cleanup.callback(running[-1].kill)
            for part in running:
                part.finish(results, deadline)
                results.write(options.output)
    sys.exit(any(part.failures for part in results.parts.values()))


if __name__ == "__main__":
    main()
