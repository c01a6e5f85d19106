"""Tensors on the GPU that were assigned to a weight's ``.data``.

The weight gets a copy on the host. Its caller may go on editing the tensor on the GPU, in ways that
PyTorch does not count. So that tensor is held, and compared at each use of the weight, until nobody
else holds its memory.
"""

from typing import Any

import torch

from pinflow import _native
from pinflow._offload.units import Unit, storage_of


class _Link:
    def __init__(self, tensor: Any, host: Any) -> None:
        self.tensor = tensor
        self.host = host
        self.checksums = _checksums(host)


def _checksums(values: Any) -> object:
    dense = values.resolve_conj().resolve_neg().contiguous()
    return _native.checksums(dense.view(-1).view(torch.uint8).numpy())


class Assigned:
    def __init__(self) -> None:
        self._links: dict[Unit, _Link] = {}

    def add(self, unit: Unit, tensor: Any, host: Any) -> None:
        """``host`` is the unit's copy of ``tensor``."""
        self._links[unit] = _Link(tensor.detach(), host)

    def follow(self, unit: Unit) -> bool:
        """Passes an edit of either side to the other, and tells whether the host's has changed."""
        link = self._links.get(unit)
        if link is None:
            return False
        values = link.tensor.cpu()
        checksums = _checksums(values)
        if checksums == link.checksums:
            if unit.packed is None and (on_host := _checksums(link.host)) != checksums:
                with torch.inference_mode(link.tensor.is_inference()):
                    link.tensor.copy_(link.host)
                link.checksums = on_host
            return False
        unit.unpack()
        link.host.copy_(values)
        link.checksums = checksums
        return True

    def release(self, of_all: bool) -> list[Unit]:
        """Ends the links to memory that nobody else holds, and gives the units that changed."""
        by_storage: dict[tuple[int, int], list[Unit]] = {}
        for unit, link in self._links.items():
            by_storage.setdefault(storage_of(link.tensor), []).append(unit)
        changed = []
        for units in by_storage.values():
            storage = self._links[units[0]].tensor.untyped_storage()
            # Each link is one holder, and `storage` is another.
            if of_all or torch._C._storage_Use_Count(storage._cdata) <= len(units) + 1:
                changed += [unit for unit in units if self.follow(unit)]
                for unit in units:
                    del self._links[unit]
        return changed
