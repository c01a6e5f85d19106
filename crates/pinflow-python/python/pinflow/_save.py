"""``save``: arrays from the device to a file, in bounded memory."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pinflow import _frameworks, _native, _numbers
from pinflow._arguments import write_options
from pinflow._objects import for_h5py
from pinflow._types import Codec, Path

# A view with gaps is packed in pieces of this size, on its own device.
_PIECE_BYTES = 256 << 20
# The reference reader refuses a longer header.
_LONGEST_HEADER = 100_000_000
# Each type's name in safetensors, and the bytes of one of the library's elements.
_TYPES = {
    "bool": ("BOOL", 1),
    **{f"uint{bits}": (f"U{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"int{bits}": (f"I{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (f"F{bits}", bits // 8) for bits in (16, 32, 64)},
    "bfloat16": ("BF16", 2),
    "complex64": ("C64", 8),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e4m3fnuz": ("F8_E4M3FNUZ", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e5m2fnuz": ("F8_E5M2FNUZ", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "float4_e2m1fn_x2": ("F4", 1),
}


class _Entry(NamedTuple):
    name: str
    array: Any
    stored_type: str
    item_size: int

    @property
    def size(self) -> int:
        return math.prod(self.array.shape) * self.item_size


def save(
    path: Path,
    arrays: Any,
    sync: bool = True,
    *,
    metadata: Mapping[str, str] | None = None,
    chunks: Sequence[int] | None = None,
    codec: Codec | None = None,
) -> None:
    """Write arrays from any device to a file, which appears whole or not at all.

    Args:
        path: Its extension picks the format: .safetensors for a dict of arrays, and .npy, .tif,
            .mha, .mhd, .raw, .h5 or .zarr for one array. ``FILE::NAME`` adds it to the other arrays
            of an HDF5 file or a Zarr group.
        arrays: Arrays of any library, with any strides. Each is saved by its values, also where
            several share memory.
        sync: Wait until the file is on the disk.
        metadata: Text for a safetensors header.
        chunks: The shape of the chunks of HDF5 or Zarr.
        codec: Their compression: ``"none"``, ``"zstd"``, ``"gzip"`` or ``"bitshuffle-lz4"``.
    """
    options = write_options(sync, chunks, codec)
    is_named = os.fspath(path).lower().endswith(".safetensors")
    if is_named != isinstance(arrays, Mapping) or (metadata is not None and not is_named):
        raise ValueError(
            f"cannot write {os.fspath(path)}: a .safetensors file takes a dict of arrays and "
            "metadata, and the other formats take one array. In HDF5 and Zarr, save each as FILE::NAME"
        )
    if is_named:
        entries = sorted(map(_entry, arrays.items()), key=lambda entry: -entry.item_size)
        header = _header(entries, metadata)
        size = len(header) + sum(entry.size for entry in entries)
        writer = _native.Writer(path, [size], None, options)
    else:
        array = _as_array(arrays)
        for_h5py.check_closed(path)
        # This file counts in elements, and writes its own header.
        entries, header = [_Entry("", array, "", 1)], b""
        writer = _native.Writer(path, tuple(array.shape), array.dtype, options)
    with contextlib.closing(writer):
        if header:
            writer.write(0, np.frombuffer(header, np.uint8))
        position, reports = len(header), []
        for entry in entries:
            for piece in _pieces(entry.array, as_bytes=is_named and entry.item_size == 1):
                reports.append(writer.write(position, piece))
                position += math.prod(piece.shape) * entry.item_size
        writer.commit()
    if reports:
        sum(reports[1:], reports[0])._keep()


def _as_array(value: Any) -> Any:
    _numbers.refuse_masked(value)
    for_h5py.check_sources(value)
    is_array = hasattr(value, "shape") and hasattr(value, "dtype")
    is_array = is_array and not isinstance(value, _native.Packed)
    return value if is_array else _numbers.as_numbers(value)


def _entry(item: tuple[Any, Any]) -> _Entry:
    name, value = item
    if not isinstance(name, str) or name == "__metadata__":
        raise ValueError(f"{name!r} cannot be a tensor's name in a safetensors file")
    try:
        array = _as_array(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"cannot save {name!r}: {error}") from None
    dtype = getattr(array.dtype, "name", str(array.dtype).removeprefix("torch."))
    if dtype not in _TYPES:
        raise TypeError(f"cannot save {name!r}: safetensors has no {dtype}")
    return _Entry(name, array, *_TYPES[dtype])


def _header(entries: list[_Entry], metadata: Mapping[str, str] | None) -> bytes:
    """The length and the JSON, padded so that every tensor is aligned."""
    notes = dict(metadata or {})
    if not all(isinstance(text, str) for pair in notes.items() for text in pair):
        raise TypeError("the keys and values of metadata should be strings")
    # Versions of transformers refuse a file that does not name its framework.
    if any(_numbers.is_instance(entry.array, "torch", "Tensor") for entry in entries):
        notes.setdefault("format", "pt")
    header: dict[str, object] = {"__metadata__": notes} if notes else {}
    offset = 0
    for entry in entries:
        shape = list(entry.array.shape)
        if entry.stored_type == "F4":
            shape = [*shape[:-1], 2 * math.prod(shape[-1:])]
        offsets = [offset, offset := offset + entry.size]
        header[entry.name] = {"dtype": entry.stored_type, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LONGEST_HEADER:
        raise ValueError("the names and metadata take over 100 MB, which safetensors cannot read")
    return len(text).to_bytes(8, "little") + text


def _pieces(array: Any, as_bytes: bool) -> Iterator[Any]:
    """Contiguous arrays that hold its elements in C order."""
    library = _frameworks.owner(array)
    count = math.prod(array.shape)
    if not count:
        return
    if not hasattr(array, "__getitem__") or (library and not library.is_mutable()):
        # Such arrays have no gaps, and a slice would be a copy.
        yield array
    elif (size := count * array.dtype.itemsize) > _PIECE_BYTES:
        step = _PIECE_BYTES * array.shape[0] // size
        for first in range(0, array.shape[0], max(step, 1)):
            yield from _pieces(array[first : first + step] if step else array[first], as_bytes)
    elif library:
        yield library.by_value(array, as_bytes)
    else:
        values = np.asarray(array[:] if array.shape else array)
        values = np.asarray(values, values.dtype.newbyteorder("="), order="C")
        yield values.view(np.uint8) if as_bytes else values
