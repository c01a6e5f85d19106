"""map."""

import contextlib
import functools
import warnings

import numpy as np
import pytest

import pinflow
from support import Sliced, joined, ramp

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
HOST = {"device": "host", "framework": "numpy"}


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

    report = pinflow.map(step, [a, b], (sums, peaks), chunk, dtype=("f4", None), framework="torch")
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


def twice(x):
    return x + 1, x + 2


def test_outputs_may_interleave_but_not_share_an_element():
    values = ramp(1000)
    table = np.zeros((1000, 2), values.dtype)
    flat = table.reshape(-1)
    for second in flat[:1000], flat[999:1999], flat[::-1][1000:], table[:, 1]:
        with pytest.raises(ValueError, match="outputs 0 and 1 overlap"):
            pinflow.map(twice, values, (flat[:1000], second), **HOST)
    assert not table.any()
    pinflow.map(twice, values, (table[:, 0], table[:, 1]), 64, **HOST)
    np.testing.assert_array_equal(table.T, twice(values))


def test_tensors_that_numpy_cannot_view_are_checked_for_overlap_too():
    torch = pytest.importorskip("torch")
    values = ramp(100)
    table = torch.zeros(101, 2, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="outputs 0 and 1 overlap"):
        pinflow.map(twice, values, (table[1:, 0], table[:-1, 0]), **HOST)
    pinflow.map(twice, values, (table[1:, 0], table[1:, 1]), 64, **HOST)
    np.testing.assert_array_equal(table[1:].float().T, twice(values))


def test_two_outputs_may_not_be_the_same_part_of_a_file(tmp_path):
    h5py, zarr = map(pytest.importorskip, ["h5py", "zarr"])
    values = ramp(100)
    np.save(path := tmp_path / "a.npy", np.zeros((2, 100), values.dtype))
    zarr.create_array(store := tmp_path / "a.zarr", data=values)

    def mapped(row):
        return np.load(path, mmap_mode="r+")[row]

    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = values
        file["link"] = file["a"]
        for outputs, message in [
            ((mapped(1), mapped(1)), "overlap"),
            ((path, mapped(0)), "another output would replace"),
            ((file["a"], file["link"]), "given twice"),
            ((zarr.open(store), zarr.open(store)), "given twice"),
            ((zarr.open(store), store), "given twice"),
        ]:
            with pytest.raises(ValueError, match=message):
                pinflow.map(twice, values, outputs, **HOST)
        file["b"] = values
        pinflow.map(twice, values, (file["a"], file["b"]), **HOST)
        np.testing.assert_array_equal([file["a"], file["b"]], twice(values))
    pinflow.map(twice, values, (mapped(0), mapped(1)), **HOST)
    np.testing.assert_array_equal(np.load(path), twice(values))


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
    (lambda: pinflow.map(lambda x: None, ramp(4), ramp(4)), ValueError, "0 arrays for 1"),
    (lambda: pinflow.map(lambda x: np.ones(3), ramp(4), ramp(4)), ValueError, "gave 3 float64"),
    (lambda: pinflow.map(lambda x: x, ramp(4, 2), ramp(4, 3)), ValueError, "4 x 2 .* 4 x 3"),
    (lambda: pinflow.map(copy, ramp(4), [out := ramp(4), out]), ValueError, "given twice"),
    (lambda: pinflow.map(copy, (ramp(4), np.arange(4)), None, dtype="f2"), ValueError, "one dtype"),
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


@pytest.mark.parametrize("framework", [None, "numpy", "torch", "jax"])
@pytest.mark.parametrize("chunk", [None, 7])
def test_returned_outputs_set_a_file_s_shape_and_type(framework, chunk, tmp_path):
    pytest.importorskip(framework or "numpy")
    values, paths, calls = ramp(30, 4, dtype="u1"), [tmp_path / "a.npy", tmp_path / "b.npy"], []

    def step(x, scale=4):
        calls.append(len(x))
        x = x if framework else pinflow.download(x)
        return x / scale, np.asarray(x).sum(1, dtype="i8")

    pinflow.map(step, values, paths, chunk, "host", framework=framework)
    assert sum(calls) == 30
    np.testing.assert_array_equal(np.load(paths[0]), values / 4)
    np.testing.assert_array_equal(np.load(paths[1]), values.sum(1, dtype="i8"), strict=True)


def test_a_module_or_a_built_in_function_of_pytorch_is_a_step():
    torch = pytest.importorskip("torch")
    values, out = ramp(20, 3) - 9, np.zeros((20, 3))
    for step in torch.nn.ReLU(), torch.relu:
        out[:] = -1
        pinflow.map(step, values, out, 6, framework="torch")
        np.testing.assert_array_equal(out, values.clip(0))


def test_a_step_that_changes_its_result_s_type_is_an_error():
    def step(x):
        return x if x[0] == 0 else x.astype("f8")

    with pytest.raises(ValueError, match="same type in every chunk"):
        pinflow.map(step, ramp(4), ramp(4), 2, **HOST)


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_outputs_start_as_zeros_whatever_an_earlier_job_left(framework):
    pytest.importorskip(framework)

    def add(x, y):
        y += x

    out = np.zeros((1000, 4), np.float32)
    for _ in range(2):
        pinflow.map(add, ramp(1000, 4), out, 100, "host", framework=framework)
        np.testing.assert_array_equal(out, ramp(1000, 4))


def rebinds(x, y):
    y = x * 2  # noqa: F841


def rebinds_in_branches(scale, x, y):
    if scale:
        y = x * scale  # noqa: F841


class Model:
    def step(self, x, y):
        y = x + 1
        y += 1


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("step", [rebinds, functools.partial(rebinds_in_branches, 2), Model().step])
def test_an_output_that_is_never_written_is_an_error_and_replaces_nothing(
    step, framework, tmp_path
):
    pytest.importorskip(framework)
    np.save(path := tmp_path / "out.npy", values := ramp(10, 3))
    for out in path, values:
        with pytest.raises(ValueError, match="did not write output 0"):
            pinflow.map(step, values, out, 4, "host", framework=framework)
    np.testing.assert_array_equal([np.load(path), values], [ramp(10, 3)] * 2)


def test_an_array_of_ours_that_a_whole_job_never_took_is_an_error():
    with pytest.raises(ValueError, match="did not write output 0"):
        pinflow.map(lambda x, y: y.shape and None, ramp(10), ramp(10), 4)


def test_an_output_may_be_written_in_only_some_chunks():
    def step(x, y):
        if len(x) < 4:
            copy(x, y)

    out = np.ones(10, np.float32)
    pinflow.map(step, ramp(10), out, 4)
    assert out.tolist() == [0] * 8 + [8, 9]


def test_zeros_are_valid_and_only_a_write_that_cannot_be_seen_gets_a_warning():
    pytest.importorskip("torch")
    for framework, step, is_seen in [
        ("torch", lambda x, y: y.zero_(), True),
        (None, lambda x, y: pinflow.upload(np.zeros(y.shape), out=y), True),
        ("torch", lambda x, y: y.numpy().fill(0), False),
        ("numpy", lambda x, y: y.fill(0), False),
    ]:
        out = np.ones(10, np.float32)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            pinflow.map(step, ramp(10), out, 4, "host", framework=framework)
        assert not out.any()
        assert ["all zeros" in str(each.message) for each in caught] == [True] * (not is_seen)


def test_a_result_that_goes_nowhere_gets_a_warning_unless_the_program_holds_it():
    for step in (lambda x: x * 2), (lambda x: float(x.sum())):
        with pytest.warns(RuntimeWarning, match="went to no output"):
            pinflow.map(step, ramp(10), None, 4, **HOST)
    total = np.zeros(1)
    pinflow.map(lambda x: np.add(total, x.sum(), out=total), ramp(10), None, 4, **HOST)
    assert total == 45


def test_an_output_that_maps_an_input_s_file_is_right_or_refused(tmp_path):
    np.save(path := tmp_path / "a.npy", ramp(100, 8))

    def mapped():
        return np.load(path, mmap_mode="r+")

    with pytest.raises(ValueError, match="give that mapped array as the input too"):
        pinflow.map(np.negative, path, mapped(), **HOST)
    for out in mapped()[::-1], np.asarray(mapped())[::-1]:
        with pytest.raises(ValueError, match="overlaps"):
            pinflow.map(np.negative, mapped(), out, **HOST)
    pinflow.map(np.negative, mapped()[:50], mapped()[50:], 7, **HOST)
    pinflow.map(np.negative, mapped(), mapped(), 7, **HOST)
    pinflow.map(np.negative, path, path, 7, sync=False, **HOST)
    np.testing.assert_array_equal(np.load(path), [*ramp(50, 8), *-ramp(50, 8)])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("records", [0, 6])
def test_models_and_wrapped_functions_return_their_outputs(records, tmp_path):
    torch = pytest.importorskip("torch")

    class Model(torch.nn.Module):
        def forward(self, x, mask=None):
            return (x if mask is None else x * mask).sum(1)

    def wrapper(*arguments, **options):
        return (lambda x: x.sum(1))(*arguments, **options)

    values = ramp(6, 4)[:records]
    steps = [Model(), torch.jit.trace(Model(), torch.ones(2, 4))]
    for step in [*steps, wrapper] if records else steps:
        pinflow.map(step, values, tmp_path / "sums.npy", chunk=4, framework="torch")
        np.testing.assert_array_equal(np.load(tmp_path / "sums.npy"), values.sum(1), strict=True)


@pytest.mark.parametrize("mapped", [False, True])
def test_an_mhd_output_replaces_no_inputs_raw_file(tmp_path, mapped):
    values, header = ramp(4, 5), tmp_path / "b.mhd"
    pinflow.save(header, values)
    second = np.memmap(tmp_path / "b.raw", "f4", "r", shape=(4, 5)) if mapped else header
    with contextlib.suppress(ValueError):
        pinflow.map(lambda a, b: a, [values + 1, second], header)
    np.testing.assert_array_equal(np.fromfile(tmp_path / "b.raw", "f4"), values.ravel())
