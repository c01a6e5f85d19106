"""Pure functions that cut an order into one rank's batches.

The ranks' shares lose and repeat no record. Ranks with different numbers of batches would wait for
each other for ever, so batches are split in two until the numbers are equal.

A *step* is one batch on every rank.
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
    #: A split batch postpones entries of the order to a later step. This maps a number of steps
    #: to how many entries to go back from there, so that no postponed entry is passed over.
    postponed: dict[int, int]

    def after(self, count: int) -> tuple[Indices, Indices]:
        """The ``indices`` and ``ends`` without the first ``count`` batches."""
        first = self.ends[count - 1] if count else 0
        return self.indices[first:], self.ends[count:] - first


def count_batches(visits: int, batch_size: int, drop_last: bool, share: Share) -> int:
    """The number of batches that `cut` gives for an order of ``visits`` records."""
    rank, world_size = share
    if drop_last:
        return visits // world_size // batch_size
    return min(-(-visits // (world_size * batch_size)), len(range(rank, visits, world_size)))


def cut(order: Indices | range, batch_size: int, drop_last: bool, share: Share) -> Batches:
    """Deals out records to the ranks in turn, and cuts this rank's into batches."""
    count = count_batches(len(order), batch_size, drop_last, share)
    mine = order[share.rank :: share.world_size][: count * batch_size]
    indices = np.arange(mine.start, mine.stop, mine.step) if isinstance(mine, range) else mine
    ends = np.minimum(np.arange(1, count + 1) * min(batch_size, len(indices)), len(indices))
    half = batch_size // 2
    if count > 1 and ends[-2] == ends[-1]:
        ends[-2] -= half
    full_steps, left_over = divmod(len(order), batch_size * share.world_size)
    is_split = not drop_last and full_steps > 0 and 0 < left_over < share.world_size
    return Batches(indices, ends, {full_steps: half * share.world_size} if is_split else {})


def count_dealt(batches: int, records: int | None, drop_last: bool, share: Share) -> int:
    """The number of batches that `deal` gives. With unknown ``records``, every split succeeds."""
    rank, world_size = share
    if drop_last:
        return batches // world_size
    pieces = batches + -batches % world_size
    return len(range(rank, pieces if records is None else min(pieces, records), world_size))


def deal(batches: list[Indices], drop_last: bool, share: Share) -> Batches:
    """Deals out whole batches to the ranks in turn."""
    rank, world_size = share
    if not all(map(len, batches)):
        raise ValueError("the batch sampler gave an empty batch. Leave it out of the sampler")
    pieces = batches[: len(batches) - len(batches) % world_size] if drop_last else batches.copy()
    # For each piece, the number of the batch that it is a part of.
    origins = list(range(len(pieces)))
    while len(pieces) % world_size:
        last_first = reversed(range(len(pieces)))
        at = next((at for at in last_first if len(pieces[at]) > 1), None)
        if at is None:
            break
        pieces[at : at + 1] = np.array_split(pieces[at], 2)
        origins.insert(at, origins[at])
    step_starts = range(0, len(pieces), world_size)
    postponed = {at // world_size: at - origins[at] for at in step_starts if at != origins[at]}
    mine = pieces[rank::world_size]
    indices = np.concatenate(mine) if mine else np.zeros(0, int)
    return Batches(indices, np.cumsum([len(batch) for batch in mine], dtype=int), postponed)
