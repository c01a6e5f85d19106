"""What kind of memory lies at an address of this process."""

import bisect
import contextlib
import gc
import mmap
import os
from functools import cached_property

import numpy as np
import torch

_Ranges = list[tuple[int, int]]


class Mappings:
    """The writable memory that no other process shares. It is known only on Linux."""

    def __init__(self) -> None:
        self._anonymous: _Ranges = []
        self._of_files: _Ranges = []
        if not os.path.exists("/proc/self/maps"):
            return
        with open("/proc/self/maps", "rb") as maps:
            for addresses, access, _, _, inode, *_ in map(bytes.split, maps):
                if access.startswith(b"rw") and access.endswith(b"p"):
                    ranges = self._anonymous if inode == b"0" else self._of_files
                    start, end = (int(number, 16) for number in addresses.split(b"-"))
                    if ranges and ranges[-1][1] == start:
                        start = ranges.pop()[0]
                    ranges.append((start, end))

    def is_anonymous(self, address: int, size: int) -> bool:
        return _within(self._anonymous, address, size)

    def is_mapped_by_torch(self, address: int, size: int) -> bool:
        """Whether it is a private mapping of a file, which no Python object can write to."""
        return _within(self._of_files, address, size) and not any(
            start <= address < end for start, end in self._of_python
        )

    def storages_at(self, address: int) -> set[int]:
        """The ids of the tensor storages at that address of a mapped file, and of all that overlap.

        A reader that is asked twice for a tensor gives two storages over the same pages.
        """
        runs = self._of_tensors
        before = bisect.bisect(runs, address, key=lambda run: run[0])
        return runs[before - 1][2] if before and address < runs[before - 1][1] else set()

    @cached_property
    def _of_tensors(self) -> list[tuple[int, int, set[int]]]:
        extents = set()
        for tensor in gc.get_referrers(torch.Tensor, torch.nn.Parameter):
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu:
                # Sparse tensors, and those of a transform such as vmap, have no storage.
                with contextlib.suppress(RuntimeError):
                    storage = tensor.untyped_storage()
                    extents.add((storage.data_ptr(), storage.nbytes(), storage._cdata))
        runs: list[tuple[int, int, set[int]]] = []
        for start, size, identity in sorted(extents):
            if not size or not _within(self._of_files, start, size):
                continue
            if runs and start < runs[-1][1]:
                first, end, identities = runs.pop()
                runs.append((first, max(end, start + size), identities | {identity}))
            else:
                runs.append((start, start + size, {identity}))
        return runs

    @cached_property
    def _of_python(self) -> _Ranges:
        found = gc.get_referrers(mmap.mmap, np.memmap)
        maps = (each._mmap if isinstance(each, np.memmap) else each for each in found)  # type: ignore[attr-defined]
        views = (np.frombuffer(m, np.uint8) for m in maps if type(m) is mmap.mmap and not m.closed)
        return [(view.ctypes.data, view.ctypes.data + len(view)) for view in views]


def _within(ranges: _Ranges, address: int, size: int) -> bool:
    before = bisect.bisect(ranges, address, key=lambda found: found[0])
    return before > 0 and address + size <= ranges[before - 1][1]
