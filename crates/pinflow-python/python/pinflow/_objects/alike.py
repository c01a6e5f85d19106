"""Whether the engine and another library agree on the shape and type of a file's array."""

from typing import Any

from pinflow import _native


def is_alike(dataset: _native.Dataset, value: Any) -> bool:
    return bool(dataset.shape == value.shape and dataset.dtype == value.dtype.newbyteorder("="))
