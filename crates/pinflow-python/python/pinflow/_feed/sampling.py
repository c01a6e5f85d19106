"""Reading an ``order=``: indices, a sampler or a batch sampler."""

import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np

from pinflow import _native
from pinflow._feed.cutting import Indices

# A sampler may be endless even if it has a length, so it is read in parts. A part holds the sampler's
# length, but at least _BATCHES_AHEAD batches and at most _LONGEST_PART entries. A cache plans to the
# end of a part.
_BATCHES_AHEAD = 1024
_LONGEST_PART = 1 << 22


def is_fixed(order: object) -> bool:
    """Whether it lists its entries, as opposed to drawing them."""
    return isinstance(order, Sequence) or hasattr(order, "__dlpack__")


def yields_batches(order: object) -> bool:
    """Whether it is a batch sampler, as far as can be told without drawing from it."""
    if isinstance(order, Sequence) and not isinstance(order, range):
        return len(order) > 0 and np.ndim(order[0]) > 0
    return hasattr(order, "batch_size") and hasattr(order, "sampler")


def count_records(batches: Any) -> int | None:
    """The records in all batches of a batch sampler, if that can be told without drawing them."""
    if is_fixed(batches):
        return sum(map(len, batches))
    sampler = getattr(batches, "sampler", None)
    if not (isinstance(sampler, Sized) and isinstance(getattr(batches, "batch_size", None), int)):
        return None
    return int(min(len(sampler), len(batches) * batches.batch_size))


def samplers_in(order: object) -> list[Any]:
    """A sampler, and those that it wraps."""
    found: list[Any] = []
    while order is not None and all(order is not known for known in found):
        found.append(order)
        order = getattr(order, "sampler", getattr(order, "batch_sampler", None))
    return found


def parts(entries: Iterable[Any], step: int, order: object) -> Iterator[tuple[list[Any], bool]]:
    """The ``entries`` of ``order`` in parts, each with whether it is the last.

    Each part but the last holds a multiple of ``step`` entries. The last holds at least ``step``,
    unless the whole order is shorter.
    """
    count = min(step * max(_BATCHES_AHEAD, _claimed_length(order) // step + 1), sys.maxsize - step)
    rest = iter(entries)
    part: list[Any] = []
    while True:
        part.extend(itertools.islice(rest, count + step - len(part)))
        if len(part) < count + step:
            # Some samplers rewind as they end, so they are not asked again.
            yield part, True
            return
        yield part[:count], False
        del part[:count]


def _claimed_length(order: object) -> int:
    with contextlib.suppress(TypeError, OverflowError, NotImplementedError):
        if isinstance(order, Sized):
            return min(len(order), _LONGEST_PART)
    return 0


def indices(entries: Iterable[Any]) -> Indices:
    if isinstance(entries, np.ndarray):
        found = entries
    elif hasattr(entries, "__dlpack__"):
        found = _native.download(entries)
    elif not isinstance(entries, Iterable):
        raise TypeError(f"without a batch_size, order should yield lists, not {entries!r}")
    else:
        listed = list(entries)
        if listed and isinstance(listed[0], list | tuple):
            raise TypeError("order yields lists, not indices. Give it as batch_sampler=")
        found = np.asarray(listed)
    if not found.size:
        return np.zeros(0, int)
    if found.ndim != 1 or found.dtype.kind not in "iu":
        raise TypeError(f"order should be a flat list of integers, not {found.shape} {found.dtype}")
    return found
