"""start_upload, start_download, and downloads to PyTorch."""

import asyncio
import threading
import time
import weakref

import numpy as np
import pytest

import pinflow
from support import TORCH_DEVICE, Sliced, assert_holds, ramp, run_script


def held(values):
    """A source whose reads wait, and the event that lets them go on."""
    release = threading.Event()
    return Sliced(values, lambda _: release.wait(30)), release


def test_an_upload_returns_before_its_source_is_read_and_holds_up_no_other():
    sources = [held(ramp(100, 50)) for _ in range(4)]
    pending = [pinflow.start_upload(source, "float64") for source, _ in sources]
    assert_holds(pinflow.start_upload(ramp(9)).wait(), ramp(9))
    assert not any(each.done() for each in pending)
    for (_, release), each in zip(sources, pending, strict=True):
        release.set()
        assert each.wait() is each.wait() and each.done()
        assert pinflow.last_report().bytes_read == 100 * 50 * 4
        assert_holds(each.wait(), ramp(100, 50, dtype="f8"))


def test_many_uploads_give_their_own_results_in_a_framework_or_out():
    torch = pytest.importorskip("torch")
    values = [ramp(size) + size for size in (0, 1, 1000, 3_000_000) * 10]
    outs = [torch.empty(len(each), device=TORCH_DEVICE) for each in values]
    new = [pinflow.start_upload(each, framework="torch") for each in values]
    given = [pinflow.start_upload(v, out=out) for v, out in zip(values, outs, strict=True)]
    for expected, first, second, out in reversed(list(zip(values, new, given, outs, strict=True))):
        assert second.wait() is out
        assert isinstance(first.wait(), torch.Tensor)
        assert_holds(first.wait(), expected)
        assert_holds(out, expected)
    with pytest.raises(ValueError, match="contiguous"):
        pinflow.start_upload(ramp(500), out=outs[2][::2])
    with pytest.raises(ValueError, match="shapes differ"):
        pinflow.start_upload(ramp(500), out=outs[2])


def test_a_failure_is_raised_by_each_wait():
    def fail(_):
        raise OSError("the disk is gone")

    pending = pinflow.start_upload(Sliced(ramp(10, 10), fail))
    for _ in range(2):
        with pytest.raises(OSError, match="the disk is gone"):
            pending.wait()
    assert pending.done()


def test_awaiting_lets_the_loop_run():
    source, release = held(ramp(10, 10))

    async def main():
        asyncio.get_running_loop().call_later(0.01, release.set)
        return await pinflow.start_download(await pinflow.start_upload(source))

    np.testing.assert_array_equal(asyncio.run(asyncio.wait_for(main(), 20)), ramp(10, 10))


def test_a_downloads_source_may_change_at_once():
    torch = pytest.importorskip("torch")
    x = torch.zeros(4_000_000, device=TORCH_DEVICE)
    pending = [pinflow.start_download(x.add_(1), pinned=step % 2 == 0) for step in range(8)]
    assert [set(np.unique(each.wait())) for each in pending] == [{step + 1} for step in range(8)]


def test_an_abandoned_upload_fills_its_out_and_frees_its_arrays():
    torch = pytest.importorskip("torch")
    source, release = held(ramp(100, 50))
    out = torch.zeros(100, 50, device=TORCH_DEVICE)
    pinflow.start_upload(source, out=out)
    watched = weakref.ref(source)
    del source
    release.set()
    deadline = time.monotonic() + 30
    while watched() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert watched() is None
    assert_holds(out, ramp(100, 50))


def test_a_program_ends_with_transfers_under_way():
    script = """
        class Slow:
            shape, dtype = (10_000, 1 << 18), np.dtype("u1")
            def __getitem__(self, records):
                time.sleep(0.2)
                return np.zeros((records.stop - records.start, 1 << 18), "u1")
        kept = [pinflow.start_upload(np.ones(1 << 22)) for _ in range(10)]
        pinflow.start_upload(Slow())
        print("end")
    """
    assert run_script(script) == ["end"]


def test_a_wait_inside_a_visit_of_h5py_ends(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["d"] = ramp(50, 4)
        (loaded,) = [pinflow.start_upload(values).wait() for _, values in file.items()]
    assert_holds(loaded, ramp(50, 4))


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "bool", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (7, 3)])
def test_a_download_gives_a_cpu_tensor_of_any_type(shape, dtype, pinned):
    torch = pytest.importorskip("torch")
    expected = torch.randn(shape).to(getattr(torch, dtype))
    x = expected.to(TORCH_DEVICE)
    pending = pinflow.start_download(x, pinned=pinned, framework="torch")
    for got in (pinflow.download(x, pinned=pinned, framework="torch"), pending.wait()):
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
