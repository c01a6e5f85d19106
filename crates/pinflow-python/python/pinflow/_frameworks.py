"""What is particular to PyTorch, CuPy, JAX and NumPy. The native module calls these."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class TorchHooks(NamedTuple):
    to_capsule: Callable[[Any], Any]
    from_capsule: Callable[[Any], Any]
    current_stream: Callable[[int], int]


def torch_hooks() -> TorchHooks:
    import torch
    from torch.utils import dlpack

    def current_stream(device: int) -> int:
        return int(torch.cuda.current_stream(device).cuda_stream)

    # Triton's way to the stream is private, and saves microseconds on each small upload.
    quicker = getattr(torch._C, "_cuda_getCurrentRawStream", current_stream)
    return TorchHooks(dlpack.to_dlpack, dlpack.from_dlpack, quicker)


def converter(framework: object, device: str) -> Callable[[Any], Any]:
    """The function that turns a ``pinflow.Array`` on ``device`` into the framework's array."""
    api, _, index = device.partition(":")
    if framework == "jax":
        import jax.dlpack

        from_dlpack: Callable[[Any], Any] = jax.dlpack.from_dlpack
        return from_dlpack
    if (framework, api) == ("numpy", "host"):
        return _to_numpy
    if (framework, api) == ("cupy", "cuda"):
        import cupy

        def to_cupy(array: Any) -> Any:
            with cupy.cuda.Device(int(index)):
                return cupy.from_dlpack(array)

        return to_cupy
    if framework in ("numpy", "cupy"):
        raise ValueError(f"{framework} arrays cannot lie on {device}")
    raise ValueError(f'framework is {framework!r}, but should be "torch", "cupy", "jax" or "numpy"')


def _to_numpy(array: Any) -> NDArray[Any]:
    # Through DLPack, all but the latest versions of NumPy give a read-only array.
    if not hasattr(array, "__array_interface__"):
        raise TypeError(f"NumPy cannot share an array of {array.dtype}")
    return np.asarray(array)


def is_instance(value: object, module: str, name: str) -> bool:
    """Like ``isinstance``, for a class whose module may not be imported, or even installed."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def lies_in(view: Any, whole: Any) -> bool:
    """Whether ``view`` is ``whole``, which has no gaps, or starts in its memory."""
    if view is whole or whole.nbytes == 0:
        return True
    if isinstance(whole, np.ndarray):
        return bool(np.may_share_memory(view, whole))
    if is_instance(whole, "torch", "Tensor"):
        return bool(0 <= view.data_ptr() - whole.data_ptr() < whole.nbytes)
    if is_instance(whole, "cupy", "ndarray"):
        return bool(0 <= view.data.ptr - whole.data.ptr < whole.nbytes)
    return False


def packed(array: Any) -> Any:
    """A copy of a GPU array in C order, or None if its library is not known."""
    if is_instance(array, "torch", "Tensor"):
        return array.detach().contiguous()
    if is_instance(array, "cupy", "ndarray"):
        with array.device:
            return array.copy(order="C")
    return None


def assign(out: Any, array: Any) -> None:
    """Copy one of our arrays into a GPU array with gaps, and wait for the copy."""
    if is_instance(out, "torch", "Tensor"):
        torch = sys.modules["torch"]
        out.detach().copy_(torch.from_dlpack(array))
        torch.cuda.current_stream(out.device).synchronize()
    elif is_instance(out, "cupy", "ndarray"):
        cupy = sys.modules["cupy"]
        with out.device:
            out[...] = cupy.from_dlpack(array)
            cupy.cuda.get_current_stream().synchronize()
    else:
        raise ValueError(f"a {type(out).__name__} as out= has to be contiguous and in C order")


def refuse_masked(array: object) -> None:
    if is_instance(array, "numpy.ma", "MaskedArray"):
        raise TypeError("a masked array would lose its mask: pass its .filled() or its .data")
    # One look at each type, since a list may hold millions of numbers.
    if isinstance(array, list | tuple) and any(
        issubclass(kind, list | tuple | np.ndarray) for kind in set(map(type, array))
    ):
        for part in array:
            refuse_masked(part)


def as_numbers(value: object) -> NDArray[Any]:
    """Whatever NumPy can make an array of numbers from: a list, a scalar, a buffer."""
    # NumPy would read a whole data set before it gave up.
    if any(is_instance(value, "torch.utils.data", name) for name in ("Dataset", "DataLoader")):
        raise TypeError(
            f"a {type(value).__name__} is no array: pass its arrays, or give a DataLoader to prefetch"
        )
    array = np.asarray(memoryview(value) if isinstance(value, bytes) else value)
    refuse_masked(value)
    if array.dtype.kind == "O":
        raise TypeError(f"expected an array of numbers, not {type(value).__name__}")
    return array
