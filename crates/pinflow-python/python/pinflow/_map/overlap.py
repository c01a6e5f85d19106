"""Refusing outputs that would overwrite an input, or each other, before it has been read."""

import itertools
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from pinflow import _native
from pinflow._arguments import is_path, split_name
from pinflow._objects import for_h5py, for_zarr
from pinflow._types import Path


class _Mapped(NamedTuple):
    path: str
    #: What to add to an address to get its offset in the file.
    shift: int


def _mapped(array: Any) -> _Mapped | None:
    """The file behind a view of a ``numpy.memmap``."""
    while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray):
        array = array.base
    if isinstance(array, np.memmap) and array.filename and os.path.exists(array.filename):
        return _Mapped(array.filename, array.offset - array.ctypes.data)
    return None


def mapped_files(inputs: Iterable[Any]) -> list[str]:
    return [mapped.path for mapped in map(_mapped, inputs) if mapped]


def safe_to_read(value: Any, outputs: tuple[Any, ...]) -> Any:
    """Makes a Zarr array that is also an output use its own slicing, not the engine's reader."""
    folder = for_zarr.folder_of(value)
    is_written = folder is not None and folder in map(for_zarr.folder_of, outputs)
    return for_zarr.OwnSlicing(value) if is_written else value


def _resolved(path: Path) -> str:
    """One spelling of ``FILE`` or ``FILE::NAME``. In a Zarr group, a name is also a folder."""
    file, name = split_name(path)
    return os.path.normpath(f"{os.path.realpath(file)}/{name}")


def check(inputs: list[tuple[Any, _native.Source]], outputs: tuple[Any, ...], axis: int) -> None:
    for output in outputs:
        for_h5py.check_closed(output)
    for first, second in itertools.combinations(outputs, 2):
        paths = is_path(first) and is_path(second)
        if first is second or (paths and _resolved(first) == _resolved(second)):
            raise ValueError("the same output is given twice")
    for output, (value, source) in itertools.product(outputs, inputs):
        store = for_h5py.file_of(output) or for_zarr.header_of(output)
        if store and source.reads(store):
            raise ValueError(
                f"an output belongs to {store}, which is read as an input. Give the input as an object "
                "of that same library too"
            )
        written, read = _mapped(output), _mapped(value)
        if written and source.reads(written.path):
            raise ValueError(
                f"an output is mapped from {written.path}, which is an input. To work in place, "
                "give that mapped array as the input too"
            )
        if written and read and os.path.samefile(written.path, read.path):
            source.check_output(output, written.shift - read.shift, axis)
        else:
            source.check_output(output, 0, axis)
