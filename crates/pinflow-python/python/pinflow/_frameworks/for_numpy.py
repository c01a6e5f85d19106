"""NumPy, whose arrays lie on ``host``."""

from typing import Any

import numpy as np

from pinflow._frameworks.base import Library, Shape, numpy_type


class NumPy(Library):
    name = "numpy"
    allocates = "in the current stream"

    def takes(self, api: str) -> bool:
        return api == "host"

    def allocate(self, shape: Shape, dtype: str, gpu: int | None) -> tuple[Any, int]:
        array = np.empty(shape, numpy_type(dtype))
        return array, array.ctypes.data

    def zeros(self, shape: Shape, dtype: str, gpu: int | None) -> Any:
        return np.zeros(shape, numpy_type(dtype))


LIBRARY = NumPy()
