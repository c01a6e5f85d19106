"""``prefetch``: an existing loader's batches, uploaded ahead of their use on one thread."""

import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sized
from functools import partial
from typing import Any

from pinflow import _frameworks, _native, _stores
from pinflow._arguments import whole_number
from pinflow._numbers import is_instance
from pinflow._prefetch import leftovers, lightning, reader, wrapped
from pinflow._prefetch.moving import Mover
from pinflow._prefetch.reader import Backlog, Reader
from pinflow._types import Device, Framework

# What trainers look for on a loader.
_PASSED_ON = ("dataset", "sampler", "batch_sampler", "batch_size", "drop_last", "collate_fn")
_USUAL_DEPTH = 2
_SHARED = (
    "the program also holds its iterator, or one inside it, which would skip those batches after a "
    "break. If nothing else reads from the iterator"
)
_STATEFUL = "its state_dict() would then skip those batches. If you do not resume from that state"


class prefetch:
    """Wrap a loader so that its batches arrive on the device, uploaded while you work.

    Arrays are moved wherever they lie in tuples, lists, dicts and dataclasses, as are objects with a
    ``to(device)`` method. All else passes through. Tensors come out as ``.to(device)`` gives them,
    and NumPy arrays as `pinflow.Array`. It can be looped over as often as the loader can. After a
    ``break``, the next loop over a prefetch of the same iterator gets the batches that were read
    ahead.

    Args:
        data_loader: Any iterable. It may reuse its arrays from one batch to the next.
        device: As for `upload`.
        depth: How many batches are read ahead. The default is 2, or none if the program could
            notice the difference: it also holds the iterator or one inside it, or the loader has a
            ``state_dict``.
        framework: ``"torch"``, ``"cupy"``, ``"jax"`` or ``"numpy"``, to get all arrays as that
            library's.
    """

    def __init__(
        self,
        data_loader: Iterable[Any],
        device: Device = None,
        *,
        depth: int | None = None,
        framework: Framework | None = None,
    ) -> None:
        self._loader = data_loader
        self._depth = None if depth is None else whole_number("depth", depth, 1)
        if framework is not None:
            _frameworks.named(framework)
        named = None if device is None else _native.device_name(device, framework=framework)
        # Worker processes send finished tensors, which this process pins with the CPU.
        is_loader = is_instance(data_loader, "torch.utils.data", "DataLoader")
        self._mover = Mover(
            named, framework, is_loader and getattr(data_loader, "num_workers", 0) > 0
        )
        self._last: Reader | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last": None}

    def __del__(self, forget_abandoned: Any = leftovers.forget_abandoned) -> None:
        if vars(self).pop("_loader", None) is not None:
            forget_abandoned()

    def __getattr__(self, name: str) -> Any:
        if name in (*_PASSED_ON, "set_epoch"):
            return getattr(self._loader, name)
        raise AttributeError(f"'prefetch' object has no attribute {name!r}")

    def __len__(self) -> int:
        if not isinstance(self._loader, Sized):
            raise TypeError(f"a {type(self._loader).__name__} has no length")
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        lightning.check_is_shared_out(self._loader)
        if self._last is not None and self._last.stopped:
            self._last.finish()
        # A DataLoader forks its workers and draws its seed here, which belongs on this thread.
        batches = iter(self._loader)
        continues = leftovers.continues(self._loader, batches)
        # These three lines count references, so they cannot move into a function.
        unshared = object()
        holders = sys.getrefcount(batches) - sys.getrefcount(unshared)
        is_private = continues and holders == 1 if batches is self._loader else holders == 0
        depth = self._choose_depth(batches, is_private)
        backlog = leftovers.backlog_of(batches) if continues else Backlog()
        read_one = partial(reader.read, batches, self._mover)
        process = os.getpid()
        try:
            while True:
                if process != os.getpid():
                    raise RuntimeError(
                        "this loop began before the process forked, and cannot go on"
                    )
                if backlog.reader is None or backlog.reader.stopped or _stores.holds_h5py():
                    self._read(backlog, read_one, depth)
                item = backlog.take()
                if isinstance(item, StopIteration):
                    return
                if isinstance(item, BaseException):
                    raise item
                if item.mover != self._mover:
                    # Another prefetch read it ahead, perhaps for another device or framework.
                    item = self._mover.move(item.receive())
                yield item.receive()
        finally:
            if backlog.reader is not None:
                backlog.reader.stop()
            if not continues:
                backlog.items.clear()
            # So that `__del__` can see whether anybody else holds the iterator.
            del batches, read_one

    def _choose_depth(self, batches: Iterator[Any], is_private: bool) -> int:
        """``is_private`` says that a batch which is read ahead cannot be missed by other code."""
        if self._depth is not None:
            return self._depth
        is_shared = not is_private and (batches is self._loader or not _rewinds(batches))
        has_state = _has_state(self._loader)
        for part in wrapped.parts_of(batches):
            is_shared |= part.is_shared and _advances(part.value)
            has_state |= _is_stateful_loader(part.value)
        if is_shared or has_state:
            warnings.warn(
                f"prefetch reads no batches ahead of this {type(self._loader).__name__}, because "
                f"{_SHARED if is_shared else _STATEFUL}, give depth={_USUAL_DEPTH}",
                RuntimeWarning,
                stacklevel=3,
            )
            return 0
        if batches is self._loader:
            # From now on, `leftovers` may hold it too.
            self._depth = _USUAL_DEPTH
        return _USUAL_DEPTH

    def _read(self, backlog: Backlog, read_one: "partial[reader.Item]", depth: int) -> None:
        """Starts a thread that reads ahead if that is allowed, or else reads one batch here."""
        if backlog.reader is not None:
            backlog.reader.finish()
        # While this thread holds h5py's lock, a loader that uses h5py would block on any other.
        if depth and not _stores.holds_h5py():
            self._last = backlog.reader = Reader(backlog, read_one, depth)
        elif not backlog.items:
            backlog.items.append(read_one())


def _rewinds(iterator: object) -> bool:
    """A DataLoader keeps the iterator of its persistent workers, and rewinds it for each loop."""
    return bool(getattr(iterator, "_persistent_workers", False))


def _advances(value: object) -> bool:
    return isinstance(value, Iterator) and not _rewinds(value)


def _is_stateful_loader(value: object) -> bool:
    is_model = is_instance(value, "torch.nn", "Module")
    return isinstance(value, Iterable) and hasattr(type(value), "state_dict") and not is_model


def _has_state(loader: object) -> bool:
    """Whether a checkpoint can record how far the loader has been read."""
    # A DataLoader's own workers already run ahead of its data set and sampler.
    parts = () if getattr(loader, "num_workers", 0) else ("dataset", "sampler", "batch_sampler")
    owners = loader, *(getattr(loader, name, None) for name in parts)
    return any(hasattr(type(owner), "state_dict") for owner in owners)
