"""The host memory behind offloaded weights, and whether anything else can write to it.

PyTorch counts no writes through NumPy or ``.data``, but it does count the tensors over a storage,
and such views hold one. pinflow's own tensors use a second storage over the same memory, so they
do not change that count.
"""

from typing import Any

import numpy as np
import torch

from pinflow import _native
from pinflow._offload.mappings import Mappings

# Staging a smaller storage costs less than registering it does.
_WORTH_REGISTERING = 1 << 20


class Storage:
    def __init__(self, tensors: list[Any]) -> None:
        """All ``tensors`` have a storage with the same address and size."""
        storages = (tensor.untyped_storage() for tensor in tensors)
        self._theirs = {storage._cdata: storage for storage in storages}
        self._first = tensors[0].untyped_storage()
        self._address = self._first.data_ptr()
        before = self._count_holders()
        self.bytes = torch.from_dlpack(_bytes_of(self._first))
        self._own_holders = self._count_holders() - before + len(self._theirs)
        self._source = np.from_dlpack(self.bytes)
        #: The weights' original tensor objects, which only pinflow holds now.
        self.originals: list[Any] = []
        self.is_surveyed = False
        #: Whether its pages can be given back to the system.
        self.can_discard = False
        #: Whether the memory is reachable only through its storage, and not through a NumPy array.
        self._owns_memory = False
        self._is_private = False

    def survey(self, mappings: Mappings, register_for: int | None) -> None:
        """Finds out what the memory is, and page-locks it for a GPU if it can be."""
        extent = self._address, len(self.bytes)
        is_anonymous = mappings.is_anonymous(*extent)
        known = {*self._theirs, self.bytes.untyped_storage()._cdata}
        is_mapped = (
            mappings.is_mapped_by_torch(*extent) and mappings.storages_at(self._address) <= known
        )
        self._owns_memory = is_mapped or _is_allocated_by_torch(self._first)
        # Registering a private mapping of a file would copy each of its pages.
        if register_for is not None and is_anonymous and len(self.bytes) >= _WORTH_REGISTERING:
            self._source = _native.registered(self._source, register_for)
        self.can_discard = (is_anonymous or is_mapped) and not self.bytes.is_pinned()
        self.is_surveyed = True

    def release(self) -> None:
        """Unpins the memory and hands it back to the user."""
        self._source = np.from_dlpack(self.bytes)
        self.originals.clear()
        self._owns_memory = False
        self._is_private = False
        self.is_surveyed = True

    def source(self) -> Any:
        """Its bytes, as a NumPy array."""
        if self._first.data_ptr() != self._address:
            raise RuntimeError(
                "the memory of an offloaded weight was resized or shared with another process. "
                "Call remove() before that"
            )
        return self._source

    def is_private(self) -> bool:
        """Whether only pinflow can reach the memory. Once that is so, it stays so."""
        if self._owns_memory and not self._is_private:
            others = self._count_holders() - self._own_holders
            if others <= len(self.originals):
                here = [t for t in self.originals if t.untyped_storage()._cdata in self._theirs]
                self._is_private = others == len(here) and all(t._use_count() == 1 for t in here)
        return self._is_private

    def ours(self, tensor: Any) -> Any:
        """The same view of the memory, over our storage."""
        return view_over(self.bytes.untyped_storage(), tensor)

    def theirs(self, tensor: Any) -> Any:
        """The same view of the memory, over the storage that it came with."""
        return view_over(self._first, tensor)

    def _count_holders(self) -> int:
        return sum(map(torch._C._storage_Use_Count, self._theirs))


def _is_allocated_by_torch(storage: Any) -> bool:
    if storage.resizable():
        return not storage.is_shared()
    # A storage from torch.load is not resizable. A lazy clone works only on PyTorch's own memory.
    tensor = _bytes_of(storage)
    try:
        torch._lazy_clone(tensor)
    except (AttributeError, RuntimeError):
        return False
    # With the clone gone, this ends the copy-on-write state and copies nothing.
    tensor.data_ptr()
    return True


def _bytes_of(storage: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def view_over(storage: Any, like: Any, offset: int = 0) -> Any:
    """A host tensor with the layout of ``like``, ``offset`` elements further into ``storage``."""
    view = torch.empty(0, dtype=like.dtype, device="cpu")
    view.set_(storage, like.storage_offset() + offset, like.shape, like.stride())
    torch._C._set_conj(view, like.is_conj())
    torch._C._set_neg(view, like.is_neg())
    return view
