"""The runs of host memory that are fetched as one."""

import bisect
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from pinflow import _native

# Staging a smaller storage costs less than registering it does.
_WORTH_REGISTERING = 1 << 20


class Unit:
    """The bytes of one weight, or of several that overlap, at ``start`` of their storage."""

    def __init__(self, whole: Any, source: Any, start: int, end: int, tensors: list[Any]) -> None:
        self.start = start
        self.size = end - start
        self._whole = whole
        self._address = whole.data_ptr()
        self._source = source[start:end]
        self._watched = [tensor for tensor in tensors if not tensor.is_inference()]
        self._alias: Any = None

    def source(self) -> Any:
        """Its bytes, as a NumPy array."""
        if self._whole.untyped_storage().data_ptr() != self._address:
            raise RuntimeError(
                "the memory of an offloaded weight was resized or shared with another process. "
                "Call remove() before that"
            )
        return self._source

    def version(self) -> int:
        """Changes with each write through a host tensor."""
        return sum(tensor._version for tensor in self._watched)

    def unregister(self) -> None:
        self._source = _as_numpy(self._whole)[self.start : self.start + self.size]

    def alias(self, tensor: Any) -> Any:
        """A host tensor for the user. Its storage is its own, so ours cannot be freed through it."""
        with torch.inference_mode(False):
            if self._alias is None:
                self._alias = torch.from_dlpack(self._whole[self.start : self.start + self.size])
                self._watched.append(self._alias)
            return self.view(self._alias, tensor)

    def view(self, block: Any, tensor: Any) -> Any:
        """The host's ``tensor``, as a view of a ``block`` with this unit's bytes."""
        if not tensor.numel():
            return block.new_empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        start, end = span(tensor)
        if start < self.start or end > self.start + self.size:
            raise RuntimeError("a view of an offloaded weight reaches outside that weight")
        if end - start < self.size:
            block = block[start - self.start : end - self.start]
        view = block.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
        if tensor.is_conj():
            view = view.conj()
        return view._neg_view() if tensor.is_neg() else view


def span(tensor: Any) -> tuple[int, int]:
    """The bytes of its storage from its first element to the end of its last."""
    first = tensor.storage_offset()
    if tensor.is_contiguous() or not tensor.numel():
        count = tensor.numel()
    else:
        count = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    return first * tensor.element_size(), (first + count) * tensor.element_size()


def storage_of(tensor: Any) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.nbytes()


def make(tensors: list[Any], gpu: int | None) -> list[Unit]:
    """The unit of each host tensor. Their memory is page-locked for ``gpu`` where it can be."""
    by_storage: dict[tuple[int, int], list[Any]] = {}
    for tensor in tensors:
        by_storage.setdefault(storage_of(tensor), []).append(tensor)
    anonymous = _anonymous_memory() if gpu is not None else []
    units: dict[int, Unit] = {}
    for (address, size), members in by_storage.items():
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(members[0].untyped_storage())
        source = _as_numpy(whole)
        if gpu is not None and size >= _WORTH_REGISTERING and _within(anonymous, address, size):
            source = _native.registered(source, gpu)
        for start, end, group in _overlapping(members):
            units.update(dict.fromkeys(map(id, group), Unit(whole, source, start, end, group)))
    return [units[id(tensor)] for tensor in tensors]


def _as_numpy(whole: Any) -> Any:
    # Unlike .numpy(), this leaves the storage resizable.
    return np.from_dlpack(whole)


def _overlapping(tensors: list[Any]) -> Iterator[tuple[int, int, list[Any]]]:
    """Groups of one storage's tensors, each with its span."""
    groups: list[tuple[int, list[Any]]] = []
    for tensor in sorted(tensors, key=span):
        start, end = span(tensor)
        if groups and start < groups[-1][0]:
            groups[-1][1].append(tensor)
            groups[-1] = max(end, groups[-1][0]), groups[-1][1]
        else:
            groups.append((end, [tensor]))
    for end, group in groups:
        start = span(group[0])[0]
        yield start - start % max(tensor.element_size() for tensor in group), end, group


def _anonymous_memory() -> list[tuple[int, int]]:
    """The writable address ranges that belong to no file, in order.

    Registering a private mapping of a file would copy each of its pages.
    """
    if not os.path.exists("/proc/self/maps"):
        return []
    ranges: list[tuple[int, int]] = []
    with open("/proc/self/maps", "rb") as maps:
        for addresses, access, _, _, inode, *_ in map(bytes.split, maps):
            if access.startswith(b"rw") and inode == b"0":
                start, end = (int(number, 16) for number in addresses.split(b"-"))
                ranges.append(
                    (ranges.pop()[0] if ranges and ranges[-1][1] == start else start, end)
                )
    return ranges


def _within(ranges: list[tuple[int, int]], address: int, size: int) -> bool:
    before = bisect.bisect(ranges, address, key=lambda found: found[0])
    return before > 0 and address + size <= ranges[before - 1][1]
