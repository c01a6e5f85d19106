"""Objects whose values lie in a file that the engine can read by itself, on all cores.

An h5py or Zarr array is read that way only if that gives the same values as slicing it.
"""

from typing import Any

from pinflow import _native
from pinflow._numbers import is_instance
from pinflow._objects import for_h5py, for_zarr
from pinflow._open import FileArray


def dataset_of(value: Any) -> _native.Dataset | None:
    """The file behind ``value``, or None if it has to be sliced. The native module calls this."""
    if isinstance(value, FileArray):
        return value._for_job()
    if is_instance(value, "h5py", "Dataset"):
        return for_h5py.dataset_of(value)
    for_h5py.check_sources(value)
    return for_zarr.dataset_of(value)
