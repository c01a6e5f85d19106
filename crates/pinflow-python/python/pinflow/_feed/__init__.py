"""``Feed``. It adds epochs, samplers, ranks and nested sources to the native runner."""

import inspect
import sys
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pinflow import _frameworks, _native
from pinflow._arguments import whole_number
from pinflow._feed import callers, sampling, trainers
from pinflow._feed.order import Order
from pinflow._feed.progress import Progress
from pinflow._feed.ranks import Ranks
from pinflow._feed.runners import Runners, Settings
from pinflow._sources import Sources, leaves
from pinflow._types import Blocks, Device, DType, Framework, Route

# The batch size that a cache is sized for, if a batch sampler does not state its own.
_USUAL_BATCH_SIZE = 64


class Feed:
    """Batches of arrays on a device, in place of a ``DataLoader``. Each loop is one epoch.

    The next batches are uploaded while you work on one. You may keep or change a batch.

    Args:
        source: An array, a path, a list of paths to join, anything with ``shape``, ``dtype`` and
            slicing (h5py, Zarr), or a tuple or dict of those with equal lengths. Batches are nested
            alike. It must not change during an epoch, nor between epochs if there is a cache.
        batch_size: The records in a batch, which are slices along the first axis.
        order: The indices to visit, repeats allowed: a sequence, or a sampler, which is read anew
            for each epoch. As with a ``DataLoader``, a ``DistributedSampler`` shuffles anew only
            after ``set_epoch``, its own or the feed's. Without a ``batch_size``, a batch sampler.
        shuffle: Visit every record once, in another order each epoch.
        seed: With the epoch's number, it decides the shuffle.
        dtype: Convert on the way. A tuple or dict gives a type, or None, for each source. One type
            serves several sources only if they are stored alike, or are all floats.
        cache: Device memory in which to keep records between visits: bytes, or such as ``"8GiB"``.
        drop_last: Leave out an epoch's last batch if it is short. All ranks then get equal shares.
        rank: This process's share; by default its rank in the process group, or else ``RANK``.
        world_size: The number of shares; by default the group's size, or else ``WORLD_SIZE``.
        device: As for `upload`.
        framework: ``"torch"``, ``"cupy"``, ``"jax"`` or ``"numpy"``, to get that library's arrays.
        shard: Whether several ranks split the records between them. They do with ``shuffle`` or
            ``rank``, and a ``DistributedSampler`` does it itself. Any other feed has to be told.
        batch_sampler: Lists of indices, each of which is one batch. None may be empty.
        shuffle_block: Shuffle blocks of this many consecutive records, and then the records within
            a window of blocks. With the records in a chunk of a compressed store, each chunk is
            decoded once an epoch. It implies ``shuffle``, unless that is False.
        shuffle_window: The blocks in that window. More mix better, and take more host memory.
        route: ``"registered"`` pins the sources where they lie, so that the CPU copies nothing.
            ``"staged"``, ``"direct"`` and ``"in-place"`` force the other routes.
    """

    #: What a ``DataLoader`` over `dataset` and `batch_sampler` needs as its ``collate_fn``.
    collate_fn = staticmethod(trainers.collate)
    #: As for a ``DataLoader`` without worker processes.
    prefetch_factor = None

    def __init__(
        self,
        source: Any,
        batch_size: int | None = None,
        order: Iterable[Any] | None = None,
        shuffle: bool | None = None,
        seed: int = 0,
        dtype: DType = None,
        cache: int | float | str | None = None,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        device: Device = None,
        *,
        framework: Framework | None = None,
        shard: bool | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        shuffle_block: int | None = None,
        shuffle_window: int = 8,
        route: Route | None = None,
    ) -> None:
        if shuffle is None:
            shuffle = shuffle_block is not None
        blocks = _blocks(shuffle_block, shuffle_window) if shuffle else None
        order, self.batch_size = _order_and_size(order, batch_sampler, shuffle, batch_size)
        self.drop_last = bool(drop_last)
        samplers = sampling.samplers_in(order)
        replicas = next((s.num_replicas for s in samplers if hasattr(s, "num_replicas")), None)
        ranks = Ranks(rank, world_size, shard, bool(shuffle), replicas)
        if framework is not None and any(
            map(_frameworks.named(framework).needs_gradient, leaves(source))
        ):
            raise ValueError(
                "a source requires grad, but a feed passes no gradients back. Detach it, or give "
                "a DataLoader to prefetch"
            )

        self._sources = Sources(source, dtype)
        records = _native.count_records(self._sources.opened)
        if self.batch_size and isinstance(order, Sequence | np.ndarray):
            _native.check_indices(sampling.indices(order), records)
        self._progress = Progress(
            Order(records, order, self.batch_size, self.drop_last, ranks, bool(shuffle), blocks),
            whole_number("seed", seed, 0) if shuffle else None,
        )
        settings = Settings(
            batch_size=self._progress.order.usual_batch_size or _USUAL_BATCH_SIZE,
            drop_last=self.drop_last,
            in_order=order is None and not shuffle,
            blocks=blocks,
            cache=_native.count_bytes(cache or 0),
            route=route and _native.check_route(route),
            device=None if device is None else _native.device_name(device, framework=framework),
            framework=framework,
        )
        self._runners = Runners(self._sources, settings)
        self._newest: weakref.ref[Generator[Any, None, None]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_newest": None}

    @property
    def rank(self) -> int:
        """The number of the share that this process takes."""
        return self._progress.order.ranks.share().rank

    @property
    def world_size(self) -> int:
        """The number of shares."""
        return self._progress.order.ranks.share().world_size

    @property
    def epoch(self) -> int:
        """The number of the next epoch. It starts at 0, and each loop adds one."""
        return self._progress.next_epoch

    def set_epoch(self, epoch: int) -> None:
        """Set the number of the next epoch. A sampler is told too.

        A loaded position is kept if it lies in that same epoch.
        """
        self._progress.set_epoch(whole_number("epoch", epoch, 0))

    def state_dict(self) -> dict[str, Any]:
        """The position of the loop that is running, or else of the last one, as numbers and lists.

        One rank's state can be loaded on every rank.
        """
        return self._progress.save()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Let the next loop give the rest of the epoch in which ``state`` was saved."""
        self._progress.load(state)

    @property
    def report(self) -> _native.Report:
        """What the feed has done so far, over all epochs."""
        return self._runners.report()

    @property
    def dataset(self) -> trainers.Dataset:
        """All records, with a length and by number."""
        return trainers.Dataset(self._sources, self._runners)

    @property
    def sampler(self) -> Any:
        """The sampler that was given, or else the records that the next loop takes."""
        order = self._progress.order.entries
        is_sampler = order is not None and self.batch_size and not sampling.is_fixed(order)
        return order if is_sampler else trainers.Sampler(self._progress)

    @property
    def batch_sampler(self) -> trainers.BatchSampler:
        """The batches that the next loop takes, as lists of indices."""
        return trainers.BatchSampler(self._progress)

    def __len__(self) -> int:
        return self._progress.order.count_batches()

    def __iter__(self) -> Iterator[Any]:
        # As in zip(feed, feed), two loops that are made before either starts get an epoch each.
        earlier = None if self._newest is None else self._newest()
        beside = earlier is not None and inspect.getgeneratorstate(earlier) == inspect.GEN_CREATED
        loop = self._loop(self._newest if beside else None)
        self._newest = weakref.ref(loop)
        return loop

    def _loop(self, beside: "weakref.ref[Any] | None") -> Generator[Any, None, None]:
        progress = self._progress
        caller = callers.caller_in(sys._getframe().f_back)
        loop = progress.begin(caller, is_beside_another=beside is not None and beside() is not None)
        batches = self._runners.batches(loop.epoch)
        is_exhausted = False
        try:
            for arrays in batches:
                progress.note_batch(loop)
                yield self._sources.nest(arrays)
            is_exhausted = True
        finally:
            batches.close()
            progress.note_end(loop, is_exhausted)


def _blocks(block: int | None, window: int) -> Blocks:
    if block is None:
        return None
    if isinstance(block, bool):
        raise TypeError("shuffle_block is a number of records, such as those in a store's chunk")
    return whole_number("shuffle_block", block, 1), whole_number("shuffle_window", window, 1)


def _order_and_size(
    order: Any, batch_sampler: Any, shuffle: bool, batch_size: int | None
) -> tuple[Any, int | None]:
    """The order and the batch size. The size is None if the order yields whole batches."""
    if shuffle not in (None, False, True):
        raise TypeError(f"shuffle is True or False, not {shuffle!r}. For a seed, add seed=")
    if order is not None and batch_sampler is not None:
        raise ValueError("give order or batch_sampler, not both")
    given = order if batch_sampler is None else batch_sampler
    if shuffle and given is not None:
        raise ValueError("give order or shuffle, not both")
    if not isinstance(given, Iterable | None) or isinstance(given, str | bytes):
        raise TypeError(f"order should be indices or a sampler, not {type(given).__name__}")
    if given is None or not (batch_size is None or order is None or sampling.yields_batches(given)):
        return given, whole_number("batch_size", batch_size, 1)
    own_size = getattr(given, "batch_size", None)
    if own_size is not None and batch_size not in (None, 1, own_size):
        raise ValueError(f"batch_size is {batch_size}, but the batch sampler's is {own_size}")
    return given, None
