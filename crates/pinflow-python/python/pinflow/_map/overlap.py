"""Refusing outputs that would overwrite an input, or each other, before it has been read."""

import itertools
import os
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from pinflow import _native
from pinflow._arguments import is_path, split_name
from pinflow._numbers import is_instance
from pinflow._objects import for_h5py, for_zarr
from pinflow._types import Path

# Bounds NumPy's search for a shared element. Views that need more count as overlapping.
_MOST_WORK = 1 << 20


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


def _shift(array: Any, *, to: Any) -> int | None:
    """What translates an array's addresses to those of ``to``, if both map the same file."""
    ours, theirs = _mapped(array), _mapped(to)
    if ours and theirs and os.path.samefile(ours.path, theirs.path):
        return ours.shift - theirs.shift
    return None


def mapped_files(values: Iterable[Any]) -> list[str]:
    return [mapped.path for mapped in map(_mapped, values) if mapped]


def safe_to_read(value: Any, outputs: tuple[Any, ...]) -> Any:
    """Makes a Zarr array that is also an output use its own slicing, not the engine's reader."""
    folder = for_zarr.folder_of(value)
    is_written = folder is not None and folder in map(for_zarr.folder_of, outputs)
    return for_zarr.OwnSlicing(value) if is_written else value


def _resolved(path: Path) -> str:
    """One spelling of ``FILE`` or ``FILE::NAME``. In a Zarr group, a name is also a folder."""
    file, name = split_name(path)
    return os.path.normpath(f"{os.path.realpath(file)}/{name}")


def _destination(output: Any) -> object:
    """Equal for two outputs that name the same file, or the same array of a file."""
    if is_path(output):
        return _resolved(output)
    if is_instance(output, "h5py", "Dataset"):
        return output.id
    return for_zarr.folder_of(output) or id(output)


def _addresses(array: Any, shift: int) -> Any:
    """A NumPy view of an array's addresses, moved by ``shift``. It must never be read."""
    address, size, shape, strides = _native.elements_of(array)
    interface = {
        "version": 3,
        "data": (address + shift, True),
        "typestr": f"|V{size}",
        "shape": tuple(shape),
        "strides": tuple(strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share_elements(first: Any, second: Any) -> bool:
    """Two channels of one image do not, although their ranges of addresses overlap."""
    shift = _shift(second, to=first)
    if shift is None and not _native.overlap(first, second):
        return False
    views = _addresses(first, 0), _addresses(second, shift or 0)
    return bool(np.may_share_memory(*views, _MOST_WORK))


def _check_outputs(outputs: tuple[Any, ...]) -> None:
    for output in outputs:
        for_h5py.check_closed(output)
    for (index, first), (later, second) in itertools.combinations(enumerate(outputs), 2):
        if _destination(first) == _destination(second):
            raise ValueError("the same output is given twice")
        if _share_elements(first, second):
            raise ValueError(f"outputs {index} and {later} overlap. Give each its own memory")
    for output, path in itertools.product(mapped_files(outputs), filter(is_path, outputs)):
        file, _ = split_name(path)
        if os.path.exists(file) and os.path.samefile(output, file):
            raise ValueError(f"an output is mapped from {file}, which another output would replace")


def check(inputs: list[tuple[Any, _native.Source]], outputs: tuple[Any, ...], axis: int) -> None:
    _check_outputs(outputs)
    for output, (value, source) in itertools.product(outputs, inputs):
        store = for_h5py.file_of(output) or for_zarr.header_of(output)
        if store and source.reads(store):
            raise ValueError(
                f"an output belongs to {store}, which is read as an input. Give the input as an object "
                "of that same library too"
            )
        written = _mapped(output)
        if written and source.reads(written.path):
            raise ValueError(
                f"an output is mapped from {written.path}, which is an input. To work in place, "
                "give that mapped array as the input too"
            )
        source.check_output(output, _shift(output, to=value) or 0, axis)
