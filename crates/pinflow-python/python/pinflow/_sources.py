"""The sources of a feed or a map, nested in tuples and dicts, each with its type on the device."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pinflow import _native
from pinflow._arguments import holds_sources, is_path
from pinflow._objects import for_zarr
from pinflow._open import FileArray, is_zarr
from pinflow._types import DType, Path


class _Snapshot:
    """The identities, sizes and times of some files at one moment."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths = [os.path.join(os.getcwd(), path) for path in paths]
        self._stamps = self._read_stamps()

    def is_current(self) -> bool:
        """False if a file has changed, or if there is no file to tell by."""
        return bool(self._stamps) and self._stamps == self._read_stamps()

    def _read_stamps(self) -> list[tuple[int, ...]]:
        try:
            found = [os.stat(path) for path in self._paths]
        except OSError:
            return []
        return [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in found]


class Sources:
    def __init__(self, nested: Any, dtype: DType) -> None:
        self._nested = nested
        self._dtype = dtype
        self.opened = list(_open(nested, dtype))
        self._nest = _nesting(nested)
        #: The Zarr sources by position. Paths are absolute, since the working directory may change.
        self._zarrs = {
            at: os.path.join(os.getcwd(), value) if is_path(value) else value
            for at, value in enumerate(leaves(nested))
            if is_zarr(value)
            or for_zarr.folder_of(value)
            or (isinstance(value, FileArray) and value._reopen)
        }
        self._metadata = {at: _Snapshot(self.opened[at].files) for at in self._zarrs}

    def __reduce__(self) -> tuple[Any, ...]:
        return Sources, (self._nested, self._dtype)

    @property
    def has_stores(self) -> bool:
        return any(source.store is not None for source in self.opened)

    def reopen(self) -> bool:
        """Reopens the Zarr arrays that could give old values, and tells whether there were any.

        The engine notices rewritten chunks by itself, but not new metadata. A `FileArray` may also
        hold tiles that were read ahead.
        """
        stale = {
            at: value
            for at, value in self._zarrs.items()
            if isinstance(value, FileArray) or not self._metadata[at].is_current()
        }
        for at, value in stale.items():
            old = self.opened[at]
            new = _native.Source(value, old.asked_type)
            if new.records != old.records:
                if is_path(value):
                    raise ValueError(f"{value} has changed its length since the feed was made")
                new = _native.Source(for_zarr.OwnSlicing(value, old.records), old.asked_type)
            self.opened[at] = new
            self._metadata[at] = _Snapshot(new.files)
        return bool(stale)

    def nest(self, arrays: list[Any]) -> Any:
        """Nests one array for each source. It empties the list, which would keep them alive."""
        arrays.reverse()
        return self._nest(arrays.pop)


def _open(source: Any, dtype: DType) -> Iterator[_native.Source]:
    if not isinstance(dtype, tuple | list | Mapping):
        opened = [_open_one(part, dtype) for part in leaves(source)]
        if dtype is not None:
            _check_one_type_suits(source, opened)
        yield from opened
    elif isinstance(source, Mapping) and isinstance(dtype, Mapping):
        if unknown := dtype.keys() - source.keys():
            raise ValueError(f"dtype names {unknown}, but the sources are {list(source)}")
        for key, part in source.items():
            yield from _open(part, dtype.get(key))
    elif isinstance(source, tuple) and not isinstance(dtype, Mapping):
        if len(dtype) != len(source):
            raise ValueError(f"dtype has {len(dtype)} entries for {len(source)} sources")
        for part, part_dtype in zip(source, dtype, strict=True):
            yield from _open(part, part_dtype)
    else:
        raise TypeError(f"dtype is a {type(dtype).__name__}, but the source is not")


def _open_one(source: Any, dtype: DType) -> _native.Source:
    if holds_sources(source) and not all(map(is_path, source)):
        raise TypeError("a list of arrays is ambiguous: pass a tuple of them, or stack them")
    return _native.Source(source, dtype)


def leaves(source: Any) -> Iterator[Any]:
    if isinstance(source, Mapping | tuple):
        for part in source.values() if isinstance(source, Mapping) else source:
            yield from leaves(part)
    else:
        yield source


def _check_one_type_suits(source: Any, opened: list[_native.Source]) -> None:
    """One type for images and labels would round or saturate the labels."""
    stored = [each.stored_type for each in opened]
    if len(set(stored)) <= 1 or all("float" in name for name in stored):
        return
    wanted = [opened[0].asked_type if name == stored[0] else None for name in stored]
    raise ValueError(
        f"one dtype would convert all of the sources, which hold {_shown(source, stored)}. Give a "
        f"type for each, or None to leave it as it is, as in dtype={_shown(source, wanted)}"
    )


def _shown(source: Any, names: list[Any]) -> str:
    return repr(_nesting(source, named=False)(iter(names).__next__))


def _nesting(source: Any, named: bool = True) -> Callable[[Callable[[], Any]], Any]:
    """A function that nests values, which it takes one at a time, as ``source`` is nested."""
    if isinstance(source, Mapping):
        by_key = {key: _nesting(part, named) for key, part in source.items()}
        return lambda take: {key: nest(take) for key, nest in by_key.items()}
    if isinstance(source, tuple):
        parts = [_nesting(part, named) for part in source]
        make = getattr(type(source), "_make", tuple) if named else tuple
        return lambda take: make([nest(take) for nest in parts])
    return lambda take: take()
