"""Converting lists, scalars and buffers to NumPy arrays. The native module calls these."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_instance(value: object, module: str, name: str) -> bool:
    """Like ``isinstance``, for a class whose module may not be imported, or even installed."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def refuse_masked(array: object) -> None:
    if is_instance(array, "numpy.ma", "MaskedArray") and np.ma.is_masked(array):
        raise TypeError("a masked array would lose its mask: pass its .filled() or its .data")
    # Each type is checked once, since a list may hold millions of numbers.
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
            f"a {type(value).__name__} is not an array: pass its arrays, or give a DataLoader to prefetch"
        )
    array = np.asarray(memoryview(value) if isinstance(value, bytes) else value)
    refuse_masked(value)
    if array.dtype.kind == "O":
        raise TypeError(f"expected an array of numbers, not {type(value).__name__}")
    return array
