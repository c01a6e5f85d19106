"""The parts of a ``DataLoader`` that trainers look for.

Lightning calls ``set_epoch`` on the samplers. Hugging Face's ``Trainer`` asks for the data set's
length, and resumes inside an epoch with a ``DataLoader`` of its own over these parts.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pinflow import _nested
from pinflow._feed.epochs import Batching, Sampled
from pinflow._feed.progress import Progress
from pinflow._feed.ranks import WHOLE
from pinflow._feed.runners import Runners
from pinflow._sources import Sources


class _Batch(list[int]):
    """Indices from a feed's own batch sampler, which are fetched as one finished batch."""


class BatchSampler:
    """The batches that this rank's next loop would take."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.sampler = Sampler(progress)
        self.batch_size = progress.order.batch_size
        self.drop_last = progress.order.drop_last

    def __len__(self) -> int:
        return self._progress.order.count_batches()

    def __iter__(self) -> Iterator[list[int]]:
        return map(_Batch, self._progress.plan().batches())

    def set_epoch(self, epoch: int) -> None:
        self._progress.set_epoch(epoch)


class Sampler:
    """The records that this rank's next loop would take."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def __len__(self) -> int:
        return self._progress.order.count_records()

    def __iter__(self) -> Iterator[int]:
        return (index for batch in self._progress.plan().batches() for index in batch)

    def set_epoch(self, epoch: int) -> None:
        self._progress.set_epoch(epoch)


class Dataset:
    """The records of a feed, by number, on its device."""

    def __init__(self, sources: Sources, runners: Runners) -> None:
        self._sources = sources
        self._runners = runners

    def __len__(self) -> int:
        return self._sources.opened[0].records

    def __getitem__(self, index: int) -> Any:
        batch = self._fetch([range(len(self))[index]])
        return _nested.transform(lambda array: array[0], batch)

    def __getitems__(self, indices: list[int]) -> Any:
        if isinstance(indices, _Batch):
            return self._fetch(indices)
        return [self[index] for index in indices]

    def _fetch(self, indices: list[int]) -> Any:
        epoch = Sampled([np.asarray(indices)], Batching(None, False, WHOLE), 0)
        (arrays,) = self._runners.batches(epoch)
        return self._sources.nest(arrays)


def collate(batch: Any) -> Any:
    """Leaves a batch of `Dataset` as it is."""
    return batch
