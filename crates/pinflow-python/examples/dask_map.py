"""Maps a step over the blocks of a .npy file on Dask workers, each with a device of its own.

    python dask_map.py IN.npy OUT.npy [--scheduler ADDRESS]

Without a scheduler it starts a worker for each GPU of this machine, or two on the CPU. On a
cluster, the files lie on a shared disk, and each worker is started for one GPU:

    PINFLOW_DEVICE=cuda:1 dask worker ADDRESS --nthreads 1
"""

import argparse
import os
from collections import Counter
from contextlib import ExitStack
from itertools import pairwise

import numpy as np
from dask.distributed import Client, Nanny, Scheduler, SpecCluster, get_worker

import pinflow

BLOCKS_A_WORKER = 4


def step(x, y):
    """The square root of each element: one chunk, as PyTorch tensors on the device."""
    y.copy_(x.sqrt())


def map_block(source, target, records):
    """Only file names and numbers travel between the machines."""
    inputs, outputs = np.load(source, mmap_mode="r"), np.load(target, mmap_mode="r+")
    report = pinflow.map(
        step, inputs[records], outputs[records], dtype="float32", framework="torch"
    )
    outputs.flush()
    return f"worker {get_worker().name} on {report.device}"


def local_cluster():
    devices = [name for name in pinflow.devices() if name.startswith("cuda")]
    if not devices or os.environ.get("PINFLOW_DEVICE") == "host":
        devices = ["host", "host"]
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    options = [{"nthreads": 1, "env": {"PINFLOW_DEVICE": device}, **local} for device in devices]
    workers = {number: {"cls": Nanny, "options": each} for number, each in enumerate(options)}
    return SpecCluster(workers, {"cls": Scheduler, "options": {"port": 0, **local}})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=os.path.abspath)
    parser.add_argument("target", type=os.path.abspath)
    parser.add_argument("--scheduler")
    options = parser.parse_args()

    shape = np.load(options.source, mmap_mode="r").shape
    if os.path.exists(options.target):
        parser.error(f"{options.target} exists already")
    np.lib.format.open_memmap(options.target, "w+", np.float32, shape).flush()
    with ExitStack() as stack:
        cluster = options.scheduler or stack.enter_context(local_cluster())
        client = stack.enter_context(Client(cluster))
        client.wait_for_workers(1 if options.scheduler else len(cluster.workers))
        edges = np.linspace(0, shape[0], BLOCKS_A_WORKER * len(client.nthreads()) + 1, dtype=int)
        tasks = [
            client.submit(map_block, options.source, options.target, slice(first, end))
            for first, end in pairwise(edges)
        ]
        for worker, blocks in sorted(Counter(client.gather(tasks)).items()):
            print(f"{worker}: {blocks} blocks")


if __name__ == "__main__":
    main()
