"""Which share of an epoch this process takes."""

import os
from typing import NamedTuple

from pinflow import _frameworks
from pinflow._arguments import whole_number


class Share(NamedTuple):
    rank: int
    world_size: int


WHOLE = Share(0, 1)


class Ranks:
    """The ``rank``, ``world_size`` and ``shard`` arguments. Each loop asks anew, because a program
    may join its process group after it has made a feed, or peeked at a batch."""

    def __init__(
        self,
        rank: int | None,
        world_size: int | None,
        shard: bool | None,
        shuffled: bool,
        replicas: int | None,
    ) -> None:
        """``replicas`` is the world size of a sampler that has taken its own share."""
        if shard not in (None, False, True):
            raise TypeError(f"shard is True or False, not {shard!r}. For a number, use rank=")
        self._rank = None if rank is None else whole_number("rank", rank, 0)
        self._size = None if world_size is None else whole_number("world_size", world_size, 1)
        self.replicas = replicas or 1
        self._launcher = _from_environment()
        self._process = os.getpid()
        if shard is False and (self._size or 1) > 1:
            raise ValueError(f"shard=False takes the whole set, but world_size is {world_size}")
        if replicas is not None:
            if self._size not in (None, 1, replicas):
                raise ValueError(f"world_size is {world_size}, but the sampler's is {replicas}")
            shard = False
        elif shard is None and (shuffled or rank is not None or world_size is not None):
            shard = True
        self._shard = shard
        if self._size is not None:
            self.share()

    def _found(self) -> tuple[int | None, int]:
        # A child that was handed the feed has a rank of its own.
        launcher = self._launcher if self._process == os.getpid() else None
        return _frameworks.process_group() or launcher or _from_environment() or WHOLE

    @property
    def own_rank(self) -> int:
        """The rank of this process, whether or not the ranks split the records."""
        return (self._found()[0] or 0) if self._rank is None else self._rank

    @property
    def has_peers(self) -> bool:
        return max(self._found()[1], self._size or 1) > 1

    def _as_peer(self) -> Share:
        rank, size = self._found()
        if self._size is not None:
            rank = 0 if self._size == 1 else rank if size > 1 else _variable("RANK")
            size = self._size
        if self._rank is not None:
            rank = self._rank
        if rank is None:
            raise ValueError(f"world_size is {size}, but neither rank nor RANK is set")
        if not 0 <= rank < size:
            raise ValueError(f"there is no rank {rank} in a world_size of {size}")
        return Share(rank, size)

    def share(self) -> Share:
        if self._shard is False:
            return WHOLE
        process = self._as_peer()
        if self._shard is None and process.world_size > 1:
            raise ValueError(
                f"this is one of {process.world_size} processes, and the feed cannot tell whether "
                "they should split its records. Give shard=True for a share each, or shard=False "
                "if this process takes all of them, or its order is a share already"
            )
        return process


def _from_environment() -> tuple[int | None, int] | None:
    size = _variable("WORLD_SIZE")
    if size is None:
        return None
    return (_variable("RANK") if size > 1 else 0), whole_number("WORLD_SIZE", size, 1)


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise ValueError(f"{name} is {text!r}, but should be a whole number") from None
