"""Data, sources and child processes that several test files use."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import pinflow

ROOT = Path(__file__).resolve().parents[3]
DEVICE = pinflow.device_name()
TORCH_DEVICE = "cpu" if DEVICE == "host" else DEVICE


def ramp(*shape, dtype=np.float32):
    """Values that depend on their position."""
    return (np.arange(np.prod(shape, dtype=int)) % 1_000_003).astype(dtype).reshape(shape)


def assert_holds(array, expected):
    np.testing.assert_array_equal(pinflow.download(array), expected, strict=True)


def joined(batches):
    return np.concatenate([pinflow.download(batch) for batch in batches])


class Sliced:
    """An array that can only be sliced, as h5py's are. It calls `on_read` with each slice."""

    def __init__(self, values, on_read=lambda _: None):
        self.values, self.on_read = values, on_read
        self.shape, self.dtype = values.shape, values.dtype

    def __getitem__(self, records):
        self.on_read(records)
        return self.values[records].copy()

    def __setitem__(self, records, values):
        self.values[records] = values


def run_python(*arguments, timeout=60, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def run_script(text):
    """Runs a program that must end cleanly, and gives its lines of output."""
    imports = "import os, signal, sys, threading, time\nimport numpy as np, pinflow\n"
    done = run_python("-W", "ignore::DeprecationWarning", "-c", imports + textwrap.dedent(text))
    assert done.stderr == ""
    return done.stdout.splitlines()


def values_of(batches):
    """Each batch as a list."""
    return [pinflow.download(batch).tolist() for batch in batches]
