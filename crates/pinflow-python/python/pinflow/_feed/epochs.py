"""One rank's position in one epoch. A runner can be started from that position at any time.

A position counts the entries of the order that all ranks together have taken. So it is the same on
every rank, and still has a meaning with another batch size or number of ranks.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pinflow import _native
from pinflow._feed import cutting, sampling
from pinflow._feed.cutting import Batches
from pinflow._feed.ranks import Share
from pinflow._types import Blocks


@dataclass(frozen=True)
class Batching:
    #: None where the order yields whole batches.
    size: int | None
    drop_last: bool
    share: Share

    @property
    def step(self) -> int:
        """The entries of the order that make one batch on every rank."""
        return (self.size or 1) * self.share.world_size


class WholeSet:
    """Every record once: shuffled, or on one rank in order. The engine computes the indices."""

    def __init__(
        self,
        records: int,
        batching: Batching,
        seed: int | None,
        blocks: Blocks,
        number: int,
        position: int,
    ) -> None:
        assert batching.size is not None
        self._records = records
        self._size = batching.size
        self._share = batching.share
        self._order = seed, blocks, number, *batching.share
        self._end = records // self._share.world_size
        self._offset = min(position // self._share.world_size, self._end)
        if batching.drop_last:
            self._end -= (self._end - self._offset) % self._size
        #: The offsets of two batches that have changed places.
        self.swapped: tuple[int, int] | None = None

    @property
    def position(self) -> int:
        return self._offset * self._share.world_size

    @property
    def full_batches(self) -> int:
        return (self._end - self._offset) // self._size

    def start_with(self, batch: int) -> None:
        """Swaps the next batch with a later full one."""
        if 0 < batch < self.full_batches and self.swapped is None:
            self.swapped = self._offset, self._offset + batch * self._size

    def start(self, runner: _native.Runner) -> int:
        """Starts the next batches, and tells how many to take before starting again."""
        first, second = self.swapped or (-1, -1)
        offset = self._offset
        end = second if offset < second else self._end
        if offset in (first, second):
            offset = first + second - offset
            end = offset + self._size
        runner.visit_all(*self._order, offset)
        return -(-(end - offset) // self._size)

    def advance(self) -> None:
        self._offset = min(self._offset + self._size, self._end)

    def batches(self) -> Iterator[list[int]]:
        indices = _native.epoch_order(self._records, *self._order)[: self._end]
        for first in range(self._offset, self._end, self._size):
            yield indices[first : first + self._size].tolist()


class Sampled:
    """The entries of an order, which is read a part at a time."""

    def __init__(self, order: Iterable[Any], batching: Batching, position: int) -> None:
        self._batching = batching
        self._parts = _parts(order, batching)
        self._part = Batches(np.zeros(0, int), np.zeros(0, int), {})
        self._taken = position // batching.step
        #: The next batch, counted from the start of the present part.
        self._at = self._taken
        #: Every entry that a sampler drew, if they fitted in one part.
        self.drawn: list[Any] | None = None
        self.is_over = False

    @property
    def position(self) -> int:
        return self._taken * self._batching.step

    @property
    def postponed(self) -> int:
        """How far before `position` the first entry lies that some rank has not taken."""
        return self._part.postponed.get(self._at, 0)

    def _reach_batch(self) -> bool:
        while self._at >= len(self._part.ends) and not self.is_over:
            self._at -= len(self._part.ends)
            part = next(self._parts, None)
            self.is_over = part is None
            self._part, self.drawn = part or (self._part, self.drawn)
        return not self.is_over

    def start(self, runner: _native.Runner) -> int:
        """Starts the next batches, and tells how many to take before starting again."""
        if not self._reach_batch():
            return 0
        indices, ends = self._part.after(self._at)
        runner.visit(indices, ends)
        return len(ends)

    def advance(self) -> None:
        self._at += 1
        self._taken += 1

    def batches(self) -> Iterator[list[int]]:
        while self._reach_batch():
            indices, ends, _ = self._part
            yield indices[ends[self._at - 1] if self._at else 0 : ends[self._at]].tolist()
            self.advance()


def _parts(order: Any, batching: Batching) -> Iterator[tuple[Batches, list[Any] | None]]:
    """This rank's batches, with the entries that they come from if those are the whole order."""

    def cut(entries: Any) -> Batches:
        if batching.size is None:
            listed = [sampling.indices(batch) for batch in entries]
            return cutting.deal(listed, batching.drop_last, batching.share)
        flat = entries if isinstance(entries, range) else sampling.indices(entries)
        return cutting.cut(flat, batching.size, batching.drop_last, batching.share)

    if sampling.is_fixed(order):
        yield cut(order), None
        return
    # A batch sampler may fill the same list again and again.
    drawn = order if batching.size else (np.array(sampling.indices(batch)) for batch in order)
    for number, (entries, is_last) in enumerate(sampling.parts(drawn, batching.step, order)):
        yield cut(entries), entries if is_last and number == 0 else None


Epoch = WholeSet | Sampled
