"""``Feed``: epochs, samplers, shards and nesting, around the native feed."""

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinflow import _native
from pinflow._arguments import holds_sources, is_path, whole_number, with_dtypes
from pinflow._types import Device, DType, Framework

# A sampler may be endless whatever length it claims, so it is read in parts: of this many batches,
# or as long as it claims, up to this many visits. A cache looks ahead to the end of a part.
_BATCHES_AHEAD = 1024
_LONGEST_PART = 1 << 22


class Feed:
    """Batches of arrays on a device, in place of a ``DataLoader``. Each loop is one epoch.

    The next batches are on their way while you work on one. A batch is yours to keep or change.

    Args:
        source: An array, a path, a list of paths to join, anything with ``shape``, ``dtype`` and
            slicing (h5py, Zarr), or a tuple or dict of those with equal lengths. Batches are nested
            alike. It must not change during an epoch, nor between epochs if there is a cache.
        batch_size: The records in a batch, which are slices along the first axis.
        order: The indices to visit, repeats allowed: a sequence, or a sampler, which is read anew
            for each epoch. As with a ``DataLoader``, a ``DistributedSampler`` shuffles anew only
            after ``set_epoch``, its own or the feed's.
        shuffle: Visit every record once, in another order each epoch.
        seed: With the epoch's number, it decides the shuffle.
        dtype: Convert on the way. A tuple or dict gives a type, or None, for each source.
        cache: Device memory in which to keep records between visits: bytes, or such as ``"8GiB"``.
        drop_last: Leave out an epoch's last batch if it is short.
        rank: This process's share; by default ``RANK``, as torchrun sets it.
        world_size: The number of shares; by default ``WORLD_SIZE``. Shares are disjoint and equally
            long, so up to ``world_size - 1`` records sit out each epoch.
        device: As for `upload`. Under torchrun the default is the GPU of ``LOCAL_RANK``.
        framework: ``"torch"``, ``"cupy"``, ``"jax"`` or ``"numpy"``, to get that library's arrays.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int,
        order: Iterable[int] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        dtype: DType = None,
        cache: int | float | str | None = None,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        device: Device = None,
        *,
        framework: Framework | None = None,
    ) -> None:
        if shuffle not in (None, False, True):
            raise TypeError(f"shuffle is True or False, not {shuffle!r}. For a seed, add seed=")
        if shuffle and order is not None:
            raise ValueError("give order or shuffle, not both")
        if not isinstance(order, Iterable | None) or isinstance(order, str | bytes):
            raise TypeError(f"order should be indices or a sampler, not {type(order).__name__}")
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self._seed = whole_number("seed", seed, 0) if shuffle else None
        self._order = order
        self._drop_last = drop_last
        self._epoch = 0
        if (replicas := getattr(order, "num_replicas", None)) is not None:
            # A DistributedSampler has already taken its share.
            if world_size not in (None, 1, replicas):
                raise ValueError(f"world_size is {world_size}, but the sampler's is {replicas}")
            rank, world_size = 0, 1
        self.rank, self.world_size = _share(rank, world_size)

        sources = list(with_dtypes(source, dtype))
        if any(holds_sources(part) and not all(map(is_path, part)) for part, _ in sources):
            raise TypeError("a list of arrays is ambiguous: pass a tuple of them, or stack them")
        self._nest = _nesting(source)
        self._new_runner = partial(
            _native.Runner,
            sources,
            batch_size=self.batch_size,
            drop_last=bool(drop_last),
            in_order=order is None and not shuffle,
            device=_native.device_name(device),
            framework=framework,
        )
        self._runner = self._new_runner(cache=0 if cache is None else cache)
        self._idle = [self._runner]
        if isinstance(order, Sequence | np.ndarray):
            self._runner.check(_indices(order))

    @property
    def epoch(self) -> int:
        """The number of the next epoch. It starts at 0, and each loop adds one."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Set the number of the next epoch, to resume a run. A sampler is told too."""
        self._epoch = whole_number("epoch", epoch, 0)
        if tell := getattr(self._order, "set_epoch", None):
            tell(self._epoch)

    @property
    def report(self) -> _native.Report:
        """What the feed has done so far, over all epochs."""
        return self._runner.report()

    def __len__(self) -> int:
        if not isinstance(self._order, Sized | None):
            raise TypeError("the feed has no length, because its order has none")
        visits = self._runner.records if self._order is None else len(self._order)
        whole, rest = divmod(visits // self.world_size, self.batch_size)
        return whole + (rest > 0 and not self._drop_last)

    def __iter__(self) -> Iterator[Any]:
        self._epoch += 1
        return self._batches(self._epoch - 1)

    def _batches(self, epoch: int) -> Iterator[Any]:
        try:
            runner = self._idle.pop()
        except IndexError:
            # Another loop is under way, and has the cache.
            runner = self._new_runner(cache=0)
        try:
            for _ in self._start_passes(runner, epoch):
                while arrays := runner.next():
                    # The arrays leave the list, so that dropping a batch frees it at once.
                    arrays.reverse()
                    yield self._nest(arrays.pop)
        finally:
            runner.stop()
            if runner is self._runner:
                self._idle.append(runner)

    def _start_passes(self, runner: _native.Runner, epoch: int) -> Iterator[None]:
        share = self.rank, self.world_size
        if self._order is None:
            runner.visit_all(self._seed, epoch, *share)
            yield
        elif isinstance(self._order, Sequence) or hasattr(self._order, "__dlpack__"):
            runner.visit(_indices(self._order), *share)
            yield
        else:
            unit = self.batch_size * self.world_size
            count = unit * max(_BATCHES_AHEAD, _claimed_length(self._order) // unit + 1)
            rest = iter(self._order)
            while part := list(itertools.islice(rest, min(count, sys.maxsize))):
                runner.visit(_indices(part), *share)
                yield
                if len(part) < count:
                    # Some samplers rewind as they end, and would begin again.
                    return


def _nesting(source: Any) -> Callable[[Callable[[], Any]], Any]:
    """A function that nests arrays, which it takes one at a time, as ``source`` is nested."""
    if isinstance(source, Mapping):
        named = {key: _nesting(part) for key, part in source.items()}
        return lambda take: {key: nest(take) for key, nest in named.items()}
    if isinstance(source, tuple):
        parts, make = [_nesting(part) for part in source], getattr(type(source), "_make", tuple)
        return lambda take: make([nest(take) for nest in parts])
    return lambda take: take()


def _claimed_length(order: object) -> int:
    with contextlib.suppress(TypeError, OverflowError, NotImplementedError):
        if isinstance(order, Sized):
            return min(len(order), _LONGEST_PART)
    return 0


def _indices(order: Iterable[Any]) -> NDArray[Any]:
    on_device = hasattr(order, "__dlpack__") and not isinstance(order, np.ndarray)
    listed = order if isinstance(order, np.ndarray) or on_device else list(order)
    if isinstance(listed, list) and listed and isinstance(listed[0], list | tuple):
        raise TypeError("order yields lists, not indices. Of a BatchSampler, pass its .sampler")
    indices = _native.download(listed) if on_device else np.asarray(listed)
    if indices.size and (indices.ndim != 1 or indices.dtype.kind not in "iu"):
        raise TypeError(
            f"order should be a flat list of integers, not {indices.shape} {indices.dtype}"
        )
    return indices


def _share(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if world_size is None:
        world_size = _variable("WORLD_SIZE")
    world_size = whole_number("world_size", 1 if world_size is None else world_size, 1)
    if rank is None:
        rank = _variable("RANK") if world_size > 1 else 0
    if rank is None:
        raise ValueError(f"world_size is {world_size}, but neither rank nor RANK is set")
    if whole_number("rank", rank, 0) >= world_size:
        raise ValueError(f"there is no rank {rank} in a world_size of {world_size}")
    return rank, world_size


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise ValueError(f"{name} is {text!r}, but should be a whole number") from None
