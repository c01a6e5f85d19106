"""The benchmark's runner and report, on `host`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT

COMMAND = Path(os.environ.get("PINFLOW", ROOT / "target/debug/pinflow"))


def run(script, *arguments):
    command = [sys.executable, ROOT / "bench" / script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def benchmark(path, *options):
    pytest.importorskip("torch")
    done = run("run.py", path, "--device=host", "--command", COMMAND, *options)
    assert path.exists(), done.stderr
    return done.returncode, json.loads(path.read_text("utf-8"))


def test_a_failed_part_loses_no_other_and_the_report_shows_both(tmp_path):
    if not COMMAND.exists():
        pytest.skip(f"{COMMAND} is not built")
    path = tmp_path / "results.json"
    status, results = benchmark(path, "--only", "cpp", "ct", "saving", "--library=missing.so")
    assert status == 1
    failed = [name for name, part in results["parts"].items() if part["failures"]]
    assert failed == ["cpp"], results["parts"]
    rows = {(row["job"], row["api"]): row for row in results["rows"]}
    assert rows["16³", "CUDA"]["peers"]["ASTRA"] is None
    assert rows["Load the model", "CUDA"]["measurement"]["cpu_seconds"] > 0
    assert rows["`pinflow run`, .npy to .npy, synced", "CUDA"]["measurement"]["peak_host_bytes"] > 0

    assert "only a full run on a GPU" in run("report.py", path).stderr
    rows["16³", "CUDA"]["targets"] = [
        {"name": "× one", "value": 0.5, "least": 1},
        {"name": "× another", "value": 0.5, "most": 1},
    ]
    path.write_text(json.dumps(results))
    done = run("report.py", path, "--into", tmp_path)
    assert done.returncode == 0, done.stderr
    page = (tmp_path / "docs/benchmarks.md").read_text("utf-8")
    assert "**0.500 × one** (≥ 1)<br>0.500 × another (≤ 1)" in page
    assert "ASTRA: not run" in page
    assert "Failed in `cpp`" in page
    for headlines in ("README.md", "docs/images/speed.svg"):
        assert "Load a model from a cached file" in (tmp_path / headlines).read_text("utf-8")


def test_two_builds_take_turns_until_one_ends(tmp_path):
    script = """
import os, sys
sys.path.insert(0, sys.argv[1])
from pathlib import Path
import run
from context import Context, Settings

def run_step(step, context):
    for _ in range({"old": 2, "new": 4}[step.function]):
        print(step.function, flush=True)
        context.turns.let_the_other_run()
    os._exit(3 * (step.function == "old"))

run.run_step = run_step
folder = Path(sys.argv[2])
context = Context(Settings(False, True, folder, folder, folder, None), [], folder, folder / "log")
run.run_in_turns(run.Step("new"), "old", context)
print(*context.read_log()[1])
"""
    command = [sys.executable, "-c", script, ROOT / "bench", tmp_path]
    lines = subprocess.check_output(command, text=True, timeout=60).splitlines()
    assert lines[:-1] == ["old", "new", "old", "new", "new", "new"]
    assert lines[-1] == "old: the process ended with status 3"


def test_a_part_that_takes_too_long_is_ended_and_recorded(tmp_path):
    status, results = benchmark(tmp_path / "results.json", "--only=wire", "--time-limit=0")
    assert status == 1
    assert results["parts"]["wire"]["failures"] == ["timed out after 0 s"]
