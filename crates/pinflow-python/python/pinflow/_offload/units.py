"""Units: the ranges of host memory that are each uploaded in one transfer."""

from collections.abc import Iterator
from typing import Any

import torch

from pinflow import _native
from pinflow._offload.storage import Storage

# A smaller weight crosses the link in less time than it takes to launch the unpacking.
_WORTH_PACKING = 128 << 10


class Unit:
    """The bytes of one weight, or of several that overlap, at ``start`` of their storage.

    While it is packed, those bytes keep their addresses, but their pages have been given back.
    """

    def __init__(self, storage: Storage, start: int, end: int, dtypes: set[Any]) -> None:
        self.storage = storage
        self.start = start
        self.size = end - start
        #: The type that it is packed as, or None if it is to stay as it is.
        self.pack_as = dtypes.pop() if len(dtypes) == 1 and self.size >= _WORTH_PACKING else None
        self.packed: _native.Packed | None = None
        self._watched: list[Any] = []
        self._alias: Any = None
        self._alias_holders = 0

    def watch(self, original: Any) -> None:
        """Keeps a weight's original tensor, whose version counter shows the user's writes."""
        self.storage.originals.append(original)
        if not original.is_inference():
            self._watched.append(original)

    def release(self) -> None:
        """Unpacks the memory and hands it back to the user."""
        self.unpack()
        self._watched.clear()
        self.storage.release()

    def bytes(self) -> Any:
        """As a NumPy array."""
        return self.storage.source()[self.start : self.start + self.size]

    def version(self) -> int:
        """Changes with each write through a host tensor that PyTorch counts."""
        return sum(tensor._version for tensor in self._watched)

    def is_private(self) -> bool:
        """Whether nothing but pinflow can write to it, until the next `alias`."""
        return self.storage.is_private() and self._count_aliases() == self._alias_holders

    def can_pack(self) -> bool:
        is_wanted = self.packed is None and self.pack_as is not None
        return is_wanted and self.storage.can_discard and self.is_private()

    def pack(self, device: str) -> None:
        """Packs it and frees its pages, unless that would exceed the pinned budget."""
        values = self.storage.bytes[self.start : self.start + self.size].view(self.pack_as)
        try:
            packed = _native.pack(values, device)
        except TypeError:
            packed = None
        if packed is None or not (packed.is_pinned or device == "host"):
            self.pack_as = None
            return
        self.packed = packed
        _native.discard(self.bytes())

    def unpack(self) -> None:
        """Makes sure that its memory holds its values."""
        memory = self.bytes()
        if self.packed is not None:
            self.packed._restore(memory)
            self.packed = None
            # Otherwise the packed form's memory would be kept for reuse, beside the values.
            _native.trim()

    def alias(self, tensor: Any) -> Any:
        """A host tensor for the user. It has its own storage, so the user cannot free pinflow's."""
        with torch.inference_mode(False):
            if self._alias is None:
                self._alias = torch.from_dlpack(
                    self.storage.bytes[self.start : self.start + self.size]
                )
                self._alias_holders = self._count_aliases()
                self._watched.append(self._alias)
            return self.view(self._alias, tensor)

    def _count_aliases(self) -> int:
        if self._alias is None:
            return 0
        storage = self._alias.untyped_storage()
        return int(torch._C._storage_Use_Count(storage._cdata))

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


def make(tensors: list[Any]) -> list[tuple[Any, Unit]]:
    """For each host tensor, our own view of its memory, and its unit."""
    by_storage: dict[tuple[int, int], list[Any]] = {}
    for tensor in tensors:
        by_storage.setdefault(storage_of(tensor), []).append(tensor)
    made: dict[int, tuple[Any, Unit]] = {}
    with torch.inference_mode(False):
        for members in by_storage.values():
            storage = Storage(members)
            for start, end, group in _overlapping(members):
                unit = Unit(storage, start, end, {tensor.dtype for tensor in group})
                made.update({id(tensor): (storage.ours(tensor), unit) for tensor in group})
    return [made[id(tensor)] for tensor in tensors]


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
