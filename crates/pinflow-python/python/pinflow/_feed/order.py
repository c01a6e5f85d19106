"""The arguments that decide which records a feed visits, and how many batches they make."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

from pinflow._feed import cutting, sampling
from pinflow._feed.epochs import Batching
from pinflow._feed.ranks import WHOLE, Ranks
from pinflow._types import Blocks


@dataclass(frozen=True)
class Order:
    records: int
    #: The user's indices, sampler or batch sampler. None visits every record once.
    entries: Any
    #: None if each entry is a whole batch.
    batch_size: int | None
    drop_last: bool
    ranks: Ranks
    is_shuffled: bool
    blocks: Blocks

    def batching(self) -> Batching:
        return Batching(self.batch_size, self.drop_last, self.ranks.share())

    @property
    def sampler_epoch(self) -> int | None:
        epochs = (getattr(sampler, "epoch", None) for sampler in sampling.samplers_in(self.entries))
        return next((epoch for epoch in epochs if isinstance(epoch, int)), None)

    def set_sampler_epoch(self, epoch: int) -> None:
        for sampler in sampling.samplers_in(self.entries):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    @property
    def usual_batch_size(self) -> int | None:
        """The feed's batch size, or else its batch sampler's, if that has one."""
        size = self.batch_size or getattr(self.entries, "batch_size", None)
        return size if isinstance(size, int) else None

    @property
    def is_drawn_in_step(self) -> bool:
        """Whether the ranks split a random sampler's output, so that all must draw equally often."""
        samplers = sampling.samplers_in(self.entries)
        is_random = any(hasattr(sampler, "generator") for sampler in samplers)
        has_epochs = any(hasattr(sampler, "set_epoch") for sampler in samplers)
        return is_random and not has_epochs and self.ranks.share() != WHOLE

    def as_lists(self, drawn: list[Any]) -> list[Any]:
        """A sampler's entries as plain Python numbers."""
        if self.batch_size is None:
            return [sampling.indices(batch).tolist() for batch in drawn]
        return list(sampling.indices(drawn).tolist())

    def count_batches(self) -> int:
        """This rank's batches in a whole epoch."""
        if not isinstance(self.entries, Sized | None):
            raise TypeError("the feed has no length, because its order has none")
        share = self.ranks.share()
        visits = self.records if self.entries is None else len(self.entries)
        if self.batch_size is None:
            records = None if share == WHOLE else sampling.count_records(self.entries)
            return cutting.count_dealt(visits, records, self.drop_last, share)
        if self.is_shuffled:
            visits -= visits % share.world_size
        return cutting.count_batches(visits, self.batch_size, self.drop_last, share)

    def count_records(self) -> int:
        """This rank's records in a whole epoch, before a short batch is dropped."""
        if self.batch_size is None or not isinstance(self.entries, Sized | None):
            raise TypeError("the number of records is not known before the order is read")
        rank, world_size = self.ranks.share()
        visits = self.records if self.entries is None else len(self.entries)
        is_even = self.is_shuffled or self.drop_last
        return visits // world_size if is_even else len(range(rank, visits, world_size))
