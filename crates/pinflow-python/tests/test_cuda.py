"""Streams, with real PyTorch, CuPy and JAX on a CUDA GPU.

Each test holds a stream up with a slow kernel, so that a missing wait gives wrong values.
"""

import contextlib
import ctypes
import os
import signal
import threading

import numpy as np
import pytest

import pinflow
from on_gpu import RECORDS, cupy, idle_device, jax, stall, torch  # noqa: F401
from support import assert_holds, ramp


class InterfaceOnly:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


@pytest.mark.parametrize("source", ["torch", "cupy", "interface", "named stream", "ours"])
@pytest.mark.parametrize("pinned", [False, True])
def test_a_download_waits_for_a_slow_kernel(source, pinned):
    ours = pinflow.upload(np.zeros(1 << 22, np.float32))
    if source in ("cupy", "interface"):
        x = cupy.zeros(1 << 22, "f4")
        torch.cuda.synchronize()
        with cupy.cuda.Stream(non_blocking=True) as side:
            stall(50, side)
            x.fill(7)
            values = pinflow.download(x if source == "cupy" else InterfaceOnly(x), pinned=pinned)
    else:
        with torch.cuda.stream(side := torch.cuda.Stream()):
            x = torch.from_dlpack(ours)
            stall(50)
            x.fill_(7)
            values = pinflow.download(x, pinned=pinned) if source == "torch" else None
        if source == "named stream":
            values = pinflow.download(x[::2], pinned=pinned, stream=side)
        elif source == "ours":
            values = pinflow.download(ours, pinned=pinned)
    assert (values == 7).all()


@pytest.mark.parametrize("named", [False, True])
def test_out_is_written_after_the_kernels_that_read_it_and_before_the_next(named):
    x, side = torch.ones(1 << 24, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        stall(50)
        before = x.clone()
    with contextlib.nullcontext() if named else torch.cuda.stream(side):
        pinflow.upload(np.full(1 << 24, 2, np.float32), out=x, stream=side if named else None)
    with torch.cuda.stream(side):
        assert ((before == 1) & (x == 2)).all()


@pytest.mark.parametrize("route", ["framework", "dlpack", "legacy", "interface", "no stream"])
def test_a_batch_may_be_dropped_right_after_a_slow_kernel_is_launched_on_it(route):
    take = {
        "framework": lambda batch: batch,
        "dlpack": torch.from_dlpack,
        "legacy": lambda batch: torch.from_dlpack(batch.__dlpack__(stream=side.cuda_stream)),
        "interface": lambda batch: torch.as_tensor(batch, device="cuda"),
        "no stream": lambda batch: torch.from_dlpack(batch.__dlpack__(stream=-1)),
    }[route]
    feed = pinflow.Feed(RECORDS, 1, framework="torch" if route == "framework" else None)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        means = []
        for tensor in map(take, feed):
            stall(0.5)
            means.append(tensor.mean())
        assert torch.stack(means).tolist() == list(range(500))


@pytest.mark.parametrize("framework", ["torch", "cupy", None])
def test_an_array_may_be_used_in_the_stream_that_it_was_uploaded_for(framework):
    side, means = torch.cuda.Stream(), []
    for record in RECORDS[:100]:
        tensor = torch.from_dlpack(pinflow.upload(record, stream=side, framework=framework))
        with torch.cuda.stream(side):
            stall(1)
            means.append(tensor.mean())
    side.synchronize()
    assert torch.stack(means).tolist() == list(range(100))


@pytest.mark.parametrize("written_in_named", [False, True])
def test_a_gpu_source_is_read_after_its_writer_in_either_stream(written_in_named):
    x, side = torch.zeros(1 << 20, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side if written_in_named else None):
        stall(50)
        x.fill_(7)
    assert (pinflow.download(pinflow.upload(x, stream=side)) == 7).all()


def test_a_conjugate_view_is_resolved_after_its_writer_in_the_named_stream():
    z, side = torch.zeros(1 << 20, dtype=torch.complex64, device="cuda"), torch.cuda.Stream()
    z.fill_(0).conj().resolve_conj()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        stall(50)
        z.fill_(7j)
    assert (pinflow.download(z.conj(), stream=side) == -7j).all()


def test_a_cupy_stream_may_be_dropped_before_its_arrays():
    means = []
    for batch in pinflow.Feed(RECORDS[:100], 1):
        with cupy.cuda.Stream(non_blocking=True) as side:
            x = cupy.from_dlpack(batch)
            stall(2, side)
            means.append((x[0, -1:].copy(), side.record()))
        del side, batch
        del x
    for number, (mean, done) in enumerate(means):
        done.synchronize()
        assert mean.item() == number


@pytest.mark.parametrize("framework", ["jax", None])
def test_jax_may_drop_a_batch_right_after_launching_a_slow_kernel_on_it(framework):
    @jax.jit
    def slow_mean(x, weights):
        for _ in range(4):
            weights = weights @ weights
        return (x + weights[0, 0]).max()

    zeros = jax.numpy.zeros((4096, 4096))
    batches = pinflow.Feed(RECORDS[:200], 1, framework=framework)
    means = [slow_mean(x if framework else jax.dlpack.from_dlpack(x), zeros) for x in batches]
    assert [float(mean) for mean in means] == list(range(200))


def test_memory_stays_level_over_many_epochs():
    feed, free = pinflow.Feed(RECORDS, 50, shuffle=True, framework="torch"), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(100):
            for batch in feed:
                stall(0.5)
                batch.mean()
            free.append(torch.cuda.mem_get_info()[0])
    assert free[20] - free[-1] <= 2 * batch.nbytes


def test_a_tensor_that_torch_pinned_is_not_staged_and_stays_pinned():
    tensor = torch.from_numpy(ramp(1 << 22)).pin_memory()
    x = pinflow.upload(tensor)
    report = pinflow.last_report()
    pinflow.trim()
    assert (report.route, report.bytes_staged, tensor.is_pinned()) == ("direct", 0, True)
    assert_holds(x, ramp(1 << 22))
    assert torch.from_numpy(pinflow.pinned_empty(1000)).is_pinned()


def test_cupy_passes_through_to_torch_without_a_device_wide_wait():
    def context():
        handle = ctypes.c_void_p()
        assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(handle)) == 0
        return handle.value

    x, bystander, before = cupy.zeros(1 << 22, "f4"), torch.cuda.Stream(), context()
    pinflow.upload(x)
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as side:
        stall(20, side)
        x.fill(7)
        stall(500, bystander)
        tensor = torch.from_dlpack(pinflow.upload(x))
    assert not bystander.query()
    assert (tensor == 7).all()
    assert context() == before


def test_a_second_consumer_sees_what_the_first_is_still_writing():
    x = pinflow.upload(np.zeros(1 << 22, np.float32))
    with cupy.cuda.Stream(non_blocking=True) as side:
        first = cupy.from_dlpack(x)
        stall(50, side)
        first.fill(7)
    assert (torch.from_dlpack(x) == 7).all()


def test_graph_captures_survive_a_feed_on_another_thread():
    done, batches, failures = threading.Event(), [], []

    def consume():
        try:
            with torch.cuda.stream(torch.cuda.Stream()):
                while not done.is_set():
                    feed = pinflow.Feed(RECORDS, 8 + len(batches) % 9, framework="torch")
                    batches.extend(len(batch) for batch in feed)
        except Exception as error:
            failures.append(error)

    x, thread = torch.zeros(8, device="cuda").add_(0), threading.Thread(target=consume)
    thread.start()
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(1000):
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(capture_error_mode="global")
                x.add_(1)
                graph.capture_end()
                graph.replay()
            assert (x == 1000).all()
    finally:
        done.set()
        thread.join()
    assert (failures, len(batches) > 0) == ([], True)


def test_a_capturing_stream_is_refused_and_a_tensor_may_be_dropped_during_a_capture():
    x, graph = torch.zeros(8, device="cuda").add_(0), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = pinflow.upload(ramp(8), framework="torch")
        graph.capture_begin()
        x.add_(1)
        del tensor
        with pytest.raises(ValueError, match="capture"):
            pinflow.upload(ramp(8), framework="torch")
        graph.capture_end()
        graph.replay()
        assert_holds(x, np.ones(8, np.float32))


def test_ctrl_c_ends_the_wait_for_a_kernel():
    x = torch.zeros(8, device="cuda")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    stall(700)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        pinflow.download(x)
    assert not torch.cuda.current_stream().query()
    signal.signal(signal.SIGINT, previous)


def test_cupy_s_own_arrays_are_read_and_written_with_any_strides():
    x, expected = cupy.zeros((300, 400), "f4"), ramp(300, 400)
    pinflow.upload(expected, out=x)
    pinflow.upload(-expected[:, ::2], out=x[::-1, ::2])
    expected[::-1, ::2] = -expected[:, ::2]
    assert_holds(x.T[::-3], expected.T[::-3])
    assert_holds(InterfaceOnly(x.T[::-3]), expected.T[::-3])
    assert isinstance(pinflow.upload(expected, framework="cupy"), cupy.ndarray)
    assert_holds(cupy.asarray(pinflow.upload(expected)), expected)


@pytest.mark.parametrize("framework", ["torch", None])
def test_map_follows_a_slow_step(framework):
    def step(x, y):
        if framework is None:
            x, y = (torch.as_tensor(array, device="cuda") for array in (x, y))
        stall(3)
        torch.neg(x, out=y)

    out = np.zeros_like(RECORDS)
    with torch.cuda.stream(torch.cuda.Stream()):
        pinflow.map(step, RECORDS, out, chunk=20, framework=framework)
    np.testing.assert_array_equal(out, -RECORDS)


def test_arrays_on_the_wrong_side_are_refused():
    on_device = torch.zeros(4, device="cuda")
    with pytest.raises(TypeError, match="is on cuda"):
        pinflow.Feed(on_device, 2)
    with pytest.raises(ValueError, match="not on the host"):
        pinflow.download(pinflow.upload(ramp(4)), out=on_device)
    with pytest.raises(ValueError, match="out is on host"):
        pinflow.upload(ramp(4), out=torch.zeros(4))
    with pytest.raises(ValueError, match="not a CUDA stream"):
        pinflow.upload(ramp(4), stream=5)
