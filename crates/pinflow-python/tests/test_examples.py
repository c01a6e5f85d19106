"""The examples, each with two local workers on `host`."""

import os
import socket

import numpy as np
import pytest

from support import ROOT, ramp, run_python

EXAMPLES = ROOT / "crates/pinflow-python/examples"
ENVIRONMENT = {**os.environ, "PINFLOW_DEVICE": "host", "GLOO_SOCKET_IFNAME": "lo"}


def test_under_torchrun_shards_are_disjoint_and_the_model_converges():
    pytest.importorskip("torch")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    script = EXAMPLES / "torchrun_training.py"
    done = run_python("-m", "torch.distributed.run", *options, script, env=ENVIRONMENT, timeout=180)
    assert "2 shards of 2000 records, 4000 distinct" in done.stdout


def test_dask_workers_map_the_blocks_of_a_file(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("distributed")
    source, target, roots = tmp_path / "in.npy", tmp_path / "out.npy", ramp(101, 64, 64) % 251
    np.save(source, (roots**2).astype(np.uint16))
    done = run_python(EXAMPLES / "dask_map.py", source, target, env=ENVIRONMENT, timeout=180)
    np.testing.assert_allclose(np.load(target), roots, rtol=1e-6)
    assert "worker 0 on host" in done.stdout
    assert "worker 1 on host" in done.stdout
