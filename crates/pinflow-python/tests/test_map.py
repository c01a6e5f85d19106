"""map."""

import numpy as np
import pytest

import pinflow
from support import Sliced, joined, ramp


def copy(x, y):
    pinflow.upload(x, out=y)


@pytest.mark.parametrize("chunk", [None, 1, 7, 1000])
def test_several_inputs_give_outputs_of_other_shapes_and_types(chunk):
    torch = pytest.importorskip("torch")
    a, b = ramp(50, 30, 20, dtype=np.uint16), ramp(50, 30, 20)[::-1]
    sums, peaks = np.zeros((50, 30, 20), np.float32), np.zeros(50, np.int64)

    def step(a, b, sums, peaks):
        torch.add(a, b, out=sums)
        peaks.copy_(b.amax((1, 2)))

    report = pinflow.map(step, [a, b], (sums, peaks), chunk, dtype="float32", framework="torch")
    np.testing.assert_array_equal(sums, a + b)
    np.testing.assert_array_equal(peaks, b.max((1, 2)))
    assert (report.records, report.bytes_downloaded) == (50, sums.nbytes + peaks.nbytes)


def test_on_host_a_step_may_use_numpy():
    out = np.zeros((100, 50), bool)
    pinflow.map(np.signbit, 9 - ramp(100, 50), out, 30, "host", framework="numpy")
    np.testing.assert_array_equal(out, ramp(100, 50) > 9)
    assert pinflow.upload(ramp(0, 3), device="host", framework="numpy").shape == (0, 3)


def test_a_jax_step_returns_its_outputs():
    pytest.importorskip("jax")
    out = np.zeros((100, 50), np.float32)
    pinflow.map(lambda x: x * 2, ramp(100, 50), out, chunk=30, framework="jax")
    np.testing.assert_array_equal(out, ramp(100, 50) * 2)


@pytest.mark.parametrize("device", [None, "sim"])
def test_chunks_that_the_step_keeps_never_change(device):
    values, out, kept = ramp(40, 5000), np.zeros((40, 5000), np.float32), []

    def step(x, y):
        copy(x, y)
        kept.append((x, y))

    pinflow.map(step, values, out, chunk=3, device=device)
    for result in out, *map(joined, zip(*kept, strict=True)):
        np.testing.assert_array_equal(result, values)


def test_an_array_may_be_its_own_output_but_not_shifted():
    def negate(x, y):
        pinflow.upload(-pinflow.download(x), out=y)

    table = ramp(1000, 2)
    pinflow.map(negate, table, table, chunk=64)
    pinflow.map(negate, table[:, 0], table[:, 1], chunk=64)
    np.testing.assert_array_equal(table, ramp(1000, 2)[:, :1] * [-1, 1])
    with pytest.raises(ValueError, match="overlaps"):
        pinflow.map(negate, table[:-1], table[1:])


@pytest.mark.parametrize("shape", [(5, 3_000_000), (3_000_000, 3)])
def test_sliced_objects_are_read_and_written(shape):
    out = Sliced(np.zeros(shape, np.float32))
    pinflow.map(copy, Sliced(ramp(*shape)), out)
    np.testing.assert_array_equal(out.values, ramp(*shape))


def test_hdf5_goes_to_zarr(tmp_path):
    values = ramp(100, 40, 30)
    out = pytest.importorskip("zarr").zeros(values.shape, chunks=(16, 40, 30), dtype="f8")
    with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
        pinflow.map(copy, file.create_dataset("a", data=values), out, chunk=9)
    np.testing.assert_array_equal(out[:], values)


def test_a_file_appears_whole_or_not_at_all_and_the_step_s_exception_is_its_own(tmp_path):
    source, target, failure = tmp_path / "in.npy", tmp_path / "out.npy", KeyError("mine")
    np.save(source, ramp(20, 100, dtype="u2"))
    pinflow.map(copy, source, target, chunk=6, dtype="f4")

    def fail_at_the_end(x, y):
        pinflow.upload(np.zeros(y.shape), out=y)
        if len(x) < 6:
            raise failure

    with pytest.raises(KeyError) as caught:
        pinflow.map(fail_at_the_end, source, target, chunk=6)
    assert caught.value is failure
    np.testing.assert_array_equal(np.load(target), ramp(20, 100), strict=True)
    assert sorted(tmp_path.iterdir()) == [source, target]


def test_a_step_may_only_reduce():
    sums = []
    pinflow.map(lambda x: sums.append(pinflow.download(x).sum()), np.arange(1000), None, chunk=300)
    assert (len(sums), sum(sums)) == (4, 499_500)


MISTAKES = [
    (lambda: pinflow.map(lambda x, y: None, ramp(4), ramp(4)), ValueError, "did not write"),
    (lambda: pinflow.map(copy, ramp(4), ramp(5)), ValueError, "4 records"),
    (lambda: pinflow.map(copy, ramp(4), [0.0] * 4), TypeError, "should be an array"),
    (lambda: pinflow.map(copy, ramp(4), np.broadcast_to(0.0, 4)), ValueError, "read-only"),
    (lambda: pinflow.map(copy, ramp(4), ramp(4), chunk=0), ValueError, "chunk is 0"),
    (lambda: pinflow.map(copy, None, "out.npy"), ValueError, "first input"),
    (lambda: pinflow.map("copy", ramp(4), ramp(4)), TypeError, "function"),
]


@pytest.mark.parametrize(("call", "error", "cause"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_raises_the_usual_exception_with_its_cause(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_a_step_may_return_its_output_but_not_a_result_in_its_place(framework, tmp_path):
    library = pytest.importorskip(framework)
    out, options = np.zeros((10, 3), np.float32), {"device": "host", "framework": framework}
    pinflow.map(lambda x, y: library.add(x, x, out=y[...]), ramp(10, 3), out, **options)
    np.testing.assert_array_equal(out, ramp(10, 3) * 2)
    with pytest.raises(ValueError, match="not one of its outputs"):
        pinflow.map(lambda x, y: x * 2, ramp(10, 3), tmp_path / "out.npy", **options)
    with pytest.raises(ValueError, match="not one of its outputs"):
        pinflow.map(lambda x, y: x[:, :1] * 2, ramp(10, 3), np.zeros(10), **options)
    assert not list(tmp_path.iterdir())
