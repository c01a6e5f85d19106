"""Where a feed's next loop starts, and the form in which that is saved."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from pinflow._arguments import whole_number

VERSION = 1
# A stored state may lack these fields, which then have their defaults.
_OPTIONAL = ("blocks", "world_size", "postponed", "later_epoch")


@dataclass
class State:
    epoch: int = 0
    #: The entries of the epoch's order that all ranks together have taken.
    position: int = 0
    #: None unless the feed shuffles.
    seed: int | None = None
    records: int = 0
    #: A sampler's own epoch, if it has one.
    sampler_epoch: int | None = None
    #: Whether ``position`` counts whole batches of a batch sampler.
    in_batches: bool = False
    #: The rank that ``drawn`` and ``swapped`` belong to. None if they hold for every rank.
    rank: int | None = None
    #: The batch size and the number of shares with which ``position`` was reached.
    batch_size: int | None = None
    world_size: int | None = None
    #: How far to go back from ``position`` if those two change, because a batch was split.
    postponed: int = 0
    #: The entries that a random sampler drew for this epoch. It cannot draw them again.
    drawn: list[Any] | None = None
    #: The offsets of two batches that changed places because a peek had taken the first.
    swapped: list[int] | None = None
    #: ``shuffle_block`` and ``shuffle_window``.
    blocks: list[int] | None = None
    #: The epoch that follows this one, if inner loops have used up the epochs in between.
    later_epoch: int | None = None

    def saved(self) -> dict[str, Any]:
        return {"version": VERSION, **vars(self)}

    @classmethod
    def loaded(cls, saved: object) -> "State":
        if not isinstance(saved, Mapping) or "version" not in saved:
            raise ValueError("this is not what a feed's state_dict gave: it has no version")
        if saved["version"] != VERSION:
            raise ValueError(
                f"the feed's state has version {saved['version']!r}, but this pinflow reads "
                f"version {VERSION}. Upgrade pinflow"
            )
        names = [field.name for field in fields(cls)]
        if missing := [name for name in names if name not in (*saved, *_OPTIONAL)]:
            raise ValueError(f"the feed's state lacks {missing}")
        state = cls(**{name: saved[name] for name in names if name in saved})
        state.epoch = whole_number("the state's epoch", state.epoch, 0)
        state.position = whole_number("the state's position", state.position, 0)
        return state
