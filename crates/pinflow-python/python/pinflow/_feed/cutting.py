"""Cutting an order into one rank's batches. Pure functions.

Shares lose and repeat no record. Where the ranks would get different numbers of batches, and so
wait for each other for ever, a batch is split.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pinflow._feed.ranks import Share

Indices = NDArray[Any]


class Batches(NamedTuple):
    indices: Indices
    #: Where in ``indices`` each batch ends.
    ends: Indices

    def after(self, count: int) -> "Batches":
        first = self.ends[count - 1] if count else 0
        return Batches(self.indices[first:], self.ends[count:] - first)


def count_batches(visits: int, batch_size: int, drop_last: bool, share: Share) -> int:
    rank, world_size = share
    if drop_last:
        return visits // world_size // batch_size
    return min(-(-visits // (world_size * batch_size)), len(range(rank, visits, world_size)))


def cut(order: Indices | range, batch_size: int, drop_last: bool, share: Share) -> Batches:
    """Deals out records in turn, and cuts this rank's into batches."""
    count = count_batches(len(order), batch_size, drop_last, share)
    mine = order[share.rank :: share.world_size][: count * batch_size]
    indices = np.arange(mine.start, mine.stop, mine.step) if isinstance(mine, range) else mine
    ends = np.minimum(np.arange(1, count + 1) * min(batch_size, len(indices)), len(indices))
    if count > 1 and ends[-2] == ends[-1]:
        ends[-2] -= batch_size // 2
    return Batches(indices, ends)


def deal(batches: list[Indices], drop_last: bool, share: Share) -> Batches:
    """Deals out whole batches in turn."""
    rank, world_size = share
    batches = [batch for batch in batches if len(batch)]
    if drop_last:
        del batches[len(batches) - len(batches) % world_size :]
    while len(batches) % world_size:
        last_first = reversed(range(len(batches)))
        at = next((at for at in last_first if len(batches[at]) > 1), None)
        if at is None:
            break
        batches[at : at + 1] = np.array_split(batches[at], 2)
    mine = batches[rank::world_size]
    indices = np.concatenate(mine) if mine else np.zeros(0, int)
    return Batches(indices, np.cumsum([len(batch) for batch in mine], dtype=int))
