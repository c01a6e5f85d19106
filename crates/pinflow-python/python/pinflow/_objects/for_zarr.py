"""Zarr's arrays."""

import os
import sys
from typing import Any

from pinflow import _native
from pinflow._objects.alike import is_alike


def folder_of(value: Any) -> str | None:
    """Its folder, if it is a plain Zarr array in a local store."""
    zarr = sys.modules.get("zarr")
    if zarr is None or type(value) is not zarr.Array:
        return None
    if type(value.store) is not getattr(zarr.storage, "LocalStore", None):
        return None
    folder: str = os.path.realpath(os.path.join(value.store.root, value.path))
    return folder


def header_of(value: Any) -> str | None:
    """The file that describes it. One that only consolidated metadata describes has none."""
    folder = folder_of(value)
    headers = [os.path.join(folder, name) for name in ("zarr.json", ".zarray") if folder]
    return next(filter(os.path.exists, headers), None)


def dataset_of(value: Any) -> _native.Dataset | None:
    header = header_of(value)
    # A folder may hold both versions, of which the engine reads the later.
    if header is None or header.endswith("zarr.json") != (value.metadata.zarr_format == 3):
        return None
    # Its user may have asked for an error in the place of fill values.
    if not getattr(getattr(value, "config", None), "read_missing_chunks", True):
        return None
    dataset = _native.open_if_supported(os.path.dirname(header), None)
    return dataset if dataset is not None and is_alike(dataset, value) else None


class OwnSlicing:
    """An array, or its first ``records``, that is not to be read by the engine."""

    def __init__(self, value: Any, records: int | None = None) -> None:
        self._value = value
        self.shape = value.shape if records is None else (records, *value.shape[1:])
        self.dtype = value.dtype
        self.chunks = value.chunks

    def __getitem__(self, key: Any) -> Any:
        return self._value[key]
