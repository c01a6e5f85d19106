"""DLPack, and the frameworks on whichever device is the default."""

import ctypes
import functools
import gc

import numpy as np
import pytest

import pinflow
from support import DEVICE, TORCH_DEVICE, assert_holds, ramp

torch = pytest.importorskip("torch")

TORCH_TYPES = ["bool", "uint8", "int64", "float16", "bfloat16", "complex64", "float8_e4m3fn"]


def capsule_name(capsule):
    signature = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    return signature(("PyCapsule_GetName", ctypes.pythonapi))(capsule)


class OldProducer:
    """Knows only the first version of DLPack."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__(stream=stream)


def test_the_consumer_gets_the_version_that_it_asks_for():
    x = pinflow.upload(ramp(3, 4))
    for version, name in [
        (None, b"dltensor"),
        ((0, 8), b"dltensor"),
        ((1, 0), b"dltensor_versioned"),
    ]:
        capsule = x.__dlpack__(max_version=version)
        assert capsule_name(capsule) == name
        assert_holds(torch.from_dlpack(capsule), ramp(3, 4))
    assert_holds(OldProducer(torch.from_dlpack(x)), ramp(3, 4))


def test_a_tensor_shares_the_memory_and_outlives_the_array():
    x = pinflow.upload(ramp(100_000))
    tensor = torch.from_dlpack(x)
    tensor += 1
    assert_holds(x, ramp(100_000) + 1)
    del x
    gc.collect()
    others = [pinflow.upload(np.zeros(100_000, np.float32)) for _ in range(4)]
    assert_holds(tensor, ramp(100_000) + 1)
    assert not pinflow.download(others[0]).any()


def test_memory_is_reused_once_capsules_and_tensors_are_gone():
    values = ramp(1_000_000)
    peaks = []
    for _ in range(100):
        x = pinflow.upload(values)
        x.__dlpack__(), x.__dlpack__(max_version=(1, 0)), torch.from_dlpack(x)
        peaks.append(pinflow.last_report().peak_device_bytes)
    assert peaks[-1] - peaks[0] <= 10 * values.nbytes


def test_a_copy_is_made_when_the_consumer_asks_for_one():
    x = pinflow.upload(ramp(5))
    torch.from_dlpack(x.__dlpack__(copy=True)).zero_()
    assert_holds(x, ramp(5))
    on_cpu = torch.from_dlpack(x.__dlpack__(dl_device=(1, 0)))
    np.testing.assert_array_equal(on_cpu.numpy(), ramp(5))
    with pytest.raises(BufferError, match="cannot be exported"):
        x.__dlpack__(dl_device=(10, 0))
    with pytest.raises(ValueError, match="forbids"):
        x.__dlpack__(stream=0)


def test_on_host_numpy_shares_the_memory():
    x = pinflow.upload(ramp(5), device="host")
    assert x.__dlpack_device__() == (1, 0)
    assert not hasattr(x, "__cuda_array_interface__")
    assert np.shares_memory(np.from_dlpack(x), np.from_dlpack(x))


@pytest.mark.parametrize("name", TORCH_TYPES)
def test_tensors_of_every_kind_go_up_and_down(name):
    dtype = getattr(torch, name)
    values = torch.arange(60.0).reshape(6, 10).to(dtype).T
    on_device = pinflow.upload(values, dtype, framework="torch")
    assert (on_device.dtype, on_device.device) == (dtype, torch.device(TORCH_DEVICE))
    back = pinflow.download(on_device, out=torch.empty(10, 6, dtype=dtype))
    assert torch.equal(back.view(torch.uint8), values.contiguous().view(torch.uint8))


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_scalar_and_empty_tensors_go_up_and_down(shape):
    assert_holds(pinflow.upload(torch.ones(shape), framework="torch"), np.ones(shape, np.float32))


def test_a_tensor_gives_its_values_whatever_flags_it_carries():
    weights = torch.nn.Parameter(torch.from_numpy(ramp(9)).to(TORCH_DEVICE))
    assert_holds(weights, ramp(9))
    waves = torch.tensor([1 + 2j], device=TORCH_DEVICE).conj()
    assert_holds(pinflow.upload(waves), np.array([1 - 2j], np.complex64))
    assert_holds(waves.imag, np.array([-2], np.float32))
    with pytest.raises(ValueError, match="read-only"):
        pinflow.upload([1j], out=waves)


@pytest.mark.parametrize(
    "view",
    [lambda t: t[100:], lambda t: t.T, lambda t: t[:, 5:900:3], lambda t: t[:1].expand(9, -1)],
    ids=["offset", "transpose", "columns", "broadcast"],
)
def test_a_strided_device_array_comes_out_right(view):
    values = torch.from_numpy(ramp(400, 1000))
    on_device, expected = view(values.to(TORCH_DEVICE)), view(values).numpy()
    assert_holds(on_device, expected)
    assert_holds(OldProducer(on_device), expected)
    assert_holds(pinflow.upload(on_device), expected)


def test_out_writes_into_the_framework_s_own_array():
    tensor = torch.full((400, 1000), -1.0, device=TORCH_DEVICE)
    part = tensor[100:300]
    assert pinflow.upload(ramp(200, 1000, dtype="f8"), out=part) is part
    pinflow.upload(ramp(500, 100), out=tensor[300:, ::2].T)
    expected = np.full((400, 1000), -1, np.float32)
    expected[100:300], expected[300:, ::2] = ramp(200, 1000), ramp(500, 100).T
    np.testing.assert_array_equal(tensor.cpu().numpy(), expected)


def test_a_torch_device_names_a_device():
    assert pinflow.device_name(torch.device(TORCH_DEVICE)) == DEVICE
    assert {DEVICE, "host"} <= pinflow.devices().keys()


def test_jax_takes_and_gives_arrays_but_is_never_written_to():
    jax = pytest.importorskip("jax")
    x = pinflow.upload(ramp(30, 40), framework="jax")
    assert isinstance(x, jax.Array)
    assert_holds(x.T + 1, ramp(30, 40).T + 1)
    with pytest.raises(ValueError, match="read-only"):
        pinflow.upload(ramp(30, 40), out=x)


def test_what_only_looks_like_a_tensor_or_an_array_is_refused():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, operation, *_):
            raise NotImplementedError(operation)

    with pytest.raises((BufferError, RuntimeError), match=r"memory|storage|data pointer"):
        pinflow.upload(torch.Tensor._make_wrapper_subclass(Wrapper, (5,)))
    with pytest.raises(TypeError, match="prefetch"):
        pinflow.Feed(torch.utils.data.TensorDataset(torch.zeros(3)), 1)


@pytest.mark.parametrize("write", ["upload", "strided upload", "download", "map"])
def test_overwriting_a_tensor_that_autograd_saved_raises_as_copy_does(write):
    on_host = write in ("download", "map")
    device, values = "cpu" if on_host else TORCH_DEVICE, ramp(4)
    slot = torch.ones(8, device=device)[::2] if "strided" in write else torch.ones(4, device=device)
    loss = (torch.ones(4, device=device, requires_grad=True) * slot).sum()
    if write == "map":
        pinflow.map(lambda x: x, values, slot)
    elif write == "download":
        pinflow.download(pinflow.upload(values), out=slot)
    else:
        pinflow.upload(values, out=slot)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_gradients_pass_back_through_an_upload_and_stop_at_an_overwrite():
    weights = torch.ones(4, dtype=torch.float64, requires_grad=True)
    doubled = pinflow.upload(weights, "float32", framework="torch").mul_(2)
    pinflow.upload(ramp(2), out=doubled[:2])
    doubled.sum().backward()
    assert weights.grad.tolist() == [0, 0, 2, 2]
    with pytest.raises(ValueError, match="gradient history"):
        pinflow.download(pinflow.upload(ramp(4)), out=weights * 2)


def test_a_tensor_has_a_storage_of_pytorch_s_own():
    tensors = (
        pinflow.upload(ramp(4), framework="torch"),
        *pinflow.Feed(ramp(4), 4, framework="torch"),
    )
    for tensor in tensors:
        assert tensor.resize_(1000)[:4].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("way", ["upload", "feed", "map", "load", "prefetch"])
def test_jax_narrows_64_bits_with_a_warning_and_only_where_they_fit(way, tmp_path):
    jax = pytest.importorskip("jax")

    def to_jax(values):
        if way == "load":
            np.save(tmp_path / "a.npy", values)
            return pinflow.load(tmp_path / "a.npy", framework="jax")
        if way == "map":
            pinflow.map((chunks := []).append, values, None, framework="jax")
            return chunks[0]
        if way == "upload":
            return pinflow.upload(values, framework="jax")
        feed = functools.partial(pinflow.Feed, values, 2)
        loader = feed if way == "feed" else functools.partial(pinflow.prefetch, [values])
        return next(iter(loader(framework="jax")))

    for values, narrow in (np.int64([-5, 2**31 - 1]), "int32"), (np.float64([0.5, 2]), "float32"):
        with pytest.warns(RuntimeWarning, match=f"jax_enable_x64.*{narrow}"):
            assert_holds(to_jax(values), values.astype(narrow))
    for wide in np.int64([1, 2**31]), np.uint64([1, 2**32]):
        with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match=f"{wide[1]} does not"):
            to_jax(wide)
    with jax.enable_x64():
        assert_holds(to_jax(np.int64([1, 2**40])), np.int64([1, 2**40]))


def test_jax_refuses_a_64_bit_type_that_is_asked_for():
    pytest.importorskip("jax")
    with pytest.raises(TypeError, match="jax_enable_x64"):
        pinflow.upload(ramp(3), "float64", framework="jax")


def test_jax_gets_each_tensor_of_a_checkpoint_in_an_array_of_its_own(tmp_path):
    pytest.importorskip("jax")
    save_file = pytest.importorskip("safetensors.numpy").save_file
    tensors = {f"{n} {shape}": ramp(*shape) + n for n in range(2) for shape in [(1,), (300, 300)]}
    save_file(tensors, tmp_path / "a.safetensors")
    for name, array in pinflow.load(tmp_path / "a.safetensors", framework="jax").items():
        np.testing.assert_array_equal(array + 0, tensors[name])


@pytest.mark.parametrize("stride", [1, 2])
def test_gradients_pass_back_through_out_as_through_copy(stride):
    weights = torch.ones(3, dtype=torch.float64, requires_grad=True)
    slots = torch.zeros(3 * stride, device=TORCH_DEVICE)
    pinflow.upload(weights * 2, out=slots[::stride])
    slots.sum().backward()
    assert weights.grad.tolist() == [2, 2, 2]


def test_a_feed_refuses_a_source_that_would_lose_its_gradients():
    learnt = torch.ones(3, requires_grad=True)
    with pytest.raises(ValueError, match="requires grad"):
        pinflow.Feed((ramp(3), learnt), 3, framework="torch")
    with torch.no_grad():
        assert len(pinflow.Feed(learnt, 3, framework="torch")) == 1


@pytest.mark.parametrize("stored", ["float64", "float32", "bfloat16", "int32"])
def test_overflow_in_float8_e4m3fn_follows_the_library_that_gets_the_result(stored):
    torch = pytest.importorskip("torch")
    ml_dtypes = pytest.importorskip("ml_dtypes")
    e4m3 = torch.float8_e4m3fn
    values = torch.tensor([0.3, -7, 448, 464, 470, -1e6, torch.inf, torch.nan] * 600)
    values = values.to(getattr(torch, stored))
    on_device = values.to(TORCH_DEVICE)
    given = torch.empty(len(values), dtype=e4m3, device=TORCH_DEVICE)
    results = [
        pinflow.upload(values, e4m3, framework="torch"),
        pinflow.upload(on_device, e4m3, framework="torch"),
        pinflow.upload(values, out=given.clone()),
        pinflow.start_upload(values, out=given).wait(),
        next(iter(pinflow.Feed(values, len(values), dtype=e4m3, framework="torch"))),
        pinflow.download(on_device, dtype=e4m3, framework="torch"),
        pinflow.start_download(on_device, torch.empty(len(values), dtype=e4m3)).wait(),
    ]
    for result in results:
        np.testing.assert_array_equal(result.cpu().float(), on_device.to(e4m3).cpu().float())
    plain = pinflow.download(pinflow.upload(values, e4m3)).astype("f4")
    expected = values.float().numpy().astype(ml_dtypes.float8_e4m3fn).astype("f4")
    np.testing.assert_array_equal(plain, expected)
