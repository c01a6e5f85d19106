"""``open``: lazy access to the arrays in a file."""

import math
import operator
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinflow import _native, _pytorch_files
from pinflow._arguments import is_path, split_name
from pinflow._types import DType, Path

#: A function and its arguments, which make an object again in another process.
_Recipe = tuple[Callable[..., Any], tuple[Any, ...]]
_Reopen = Callable[[], _native.Dataset]
_ZARR_HEADERS = ("zarr.json", ".zarray", ".zgroup")


def open(path: Path | list[Path]) -> Any:
    """Read a file's headers, and give its array, or a mapping from names to its arrays.

    Each is a `FileArray`, which `upload`, `Feed`, `map` and `pack` take as a source. ``path`` is as
    for `load`: a file, ``FILE::NAME``, a folder or a list of files. A PyTorch file gives its own
    nesting, of tensors that are mapped from it.
    """
    paths = path if isinstance(path, list) else [path]
    if not paths or not all(map(is_path, paths)):
        raise TypeError(f"open takes a path or a list of paths, not {type(path).__name__}")
    if is_path(path) and _pytorch_files.is_one(path):
        return _pytorch_files.read(path)
    return _open(paths, None)


def _open(paths: list[Any], name: str | None) -> Any:
    opened = _native.open(paths, name)
    absolute = [os.path.join(os.getcwd(), path) for path in paths]
    recipe = _open, (absolute, name)
    if isinstance(opened, _native.Dataset):
        reopen = _reopening(opened, absolute, name) if any(map(is_zarr, absolute)) else None
        return FileArray(opened, recipe, reopen)
    arrays = FileArrays(opened, recipe)
    return _OnlyArray(arrays, recipe) if len(arrays) == 1 else arrays


def _files(paths: list[Any]) -> list[Any]:
    """The paths without their ``::NAME``, which would override a name that is given separately."""
    return [split_name(path)[0] for path in paths]


def is_zarr(path: object) -> bool:
    """Whether it is the path of a Zarr array or group, or of an array in one."""
    if not is_path(path):
        return False
    folder, _ = split_name(path)
    headers = (os.path.join(folder, header) for header in _ZARR_HEADERS)
    return os.path.basename(folder) in _ZARR_HEADERS or any(map(os.path.exists, headers))


def _reopening(first: _native.Dataset, paths: list[Any], name: str | None) -> _Reopen:
    """A Zarr's chunks change while its header stays, so each job forgets those that were decoded."""
    return partial(_reopen, paths, name, first.shape, first.dtype)


def _reopen(paths: list[Any], name: str | None, *layout: object) -> _native.Dataset:
    opened = _native.open(paths, name)
    if not isinstance(opened, _native.Dataset) or (opened.shape, opened.dtype) != layout:
        raise ValueError(f"{paths[0]} has changed its shape or type since it was opened")
    return opened


class FileArray:
    """An array in a file. Indexing or transposing it reads nothing, and gives another such array."""

    def __init__(self, dataset: _native.Dataset, recipe: _Recipe, reopen: _Reopen | None) -> None:
        self._dataset = dataset
        self._recipe = recipe
        self._reopen = reopen

    def _for_job(self) -> _native.Dataset:
        return self._reopen() if self._reopen else self._dataset

    def _view(
        self, change: Callable[[_native.Dataset], _native.Dataset], recipe: _Recipe
    ) -> "FileArray":
        reopen = (lambda: change(self._for_job())) if self._reopen else None
        return FileArray(change(self._dataset), recipe, reopen)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._dataset.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements, as for an `Array`."""
        return self._dataset.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size in bytes, once it is read."""
        return self._dataset.nbytes

    @property
    def chunks(self) -> tuple[int, ...] | None:
        """The shape of the chunks that are decoded whole, if it has such."""
        chunks = self._dataset.chunks
        return None if chunks is None else tuple(chunks)

    @property
    def spacing(self) -> tuple[float, ...] | None:
        """The distance between elements along each axis, if the file tells it."""
        spacing = self._dataset.spacing
        return None if spacing is None else tuple(spacing)

    @property
    def T(self) -> "FileArray":
        """The array with its axes reversed."""
        return self.transpose()

    def transpose(self, *axes: Any) -> "FileArray":
        """As NumPy's."""
        listed = axes[0] if len(axes) == 1 and np.ndim(axes[0]) else axes
        if len(axes) == 1 and axes[0] is None:
            listed = ()
        order = list(listed)
        return self._view(
            lambda whole: whole.transpose(order), (FileArray.transpose, (self, *axes))
        )

    def __getitem__(self, key: Any) -> "FileArray":
        """NumPy's basic indexing. A file's only array may also be asked for by its name."""
        make, arguments = self._recipe
        if isinstance(key, str) and make is _open:
            named: FileArray = _open(_files(arguments[0]), key)
            return named
        indices = list(key) if isinstance(key, tuple) else [key]
        return self._view(lambda whole: whole.select(indices), (operator.getitem, (self, key)))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __array__(self, dtype: DType = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a file's array has to be copied to be read")
        return np.asarray(_native.upload(self, device="host", framework="numpy"), dtype)

    # Python's defaults would answer these without looking at the values.

    def __eq__(self, other: object) -> Any:
        return np.asarray(self) == other

    def __ne__(self, other: object) -> Any:
        return np.asarray(self) != other

    __hash__ = object.__hash__

    def __contains__(self, value: object) -> bool:
        return value in np.asarray(self)

    def __bool__(self) -> bool:
        return bool(self._only_element())

    def __int__(self) -> int:
        return int(self._only_element())

    def __float__(self) -> float:
        return float(self._only_element())

    def _only_element(self) -> Any:
        if self.size != 1:
            raise ValueError(f"an array of shape {self.shape} is not a single value")
        return np.asarray(self).item()

    def __reduce__(self) -> _Recipe:
        return self._recipe

    def __repr__(self) -> str:
        return f"<pinflow.FileArray: shape {self.shape}, {self.dtype}>"


class FileArrays(Mapping[str, FileArray]):
    """A file's arrays by name."""

    def __init__(self, datasets: _native.Datasets, recipe: _Recipe) -> None:
        self._datasets = datasets
        self._names = datasets.names()
        self._paths = _files(recipe[1][0])
        self._is_zarr = any(map(is_zarr, self._paths))
        self._recipe = recipe

    def __getitem__(self, name: str) -> FileArray:
        if not isinstance(name, str):
            raise KeyError(f"the file has several arrays, so pick one by its name: {self}")
        dataset = self._datasets.get(name)
        reopen = _reopening(dataset, self._paths, name) if self._is_zarr else None
        return FileArray(dataset, (operator.getitem, (self, name)), reopen)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __reduce__(self) -> _Recipe:
        return self._recipe

    def __repr__(self) -> str:
        more = ", ..." if len(self) > 8 else ""
        return f"<pinflow.FileArrays: {', '.join(map(repr, self._names[:8]))}{more}>"


class _OnlyArray(FileArray):
    """The only tensor of a file. It also has a mapping's methods, like a model's other shards."""

    def __init__(self, arrays: FileArrays, recipe: _Recipe) -> None:
        only = next(iter(arrays.values()))
        super().__init__(only._dataset, recipe, only._reopen)
        self.keys = arrays.keys
        self.values = arrays.values
        self.items = arrays.items

    def __contains__(self, name: object) -> bool:
        return name in self.keys() if isinstance(name, str) else super().__contains__(name)
