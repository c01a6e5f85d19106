"""Which epoch each loop over a feed takes, and where a saved run continues.

A loop uses up its epoch when it takes a second batch, or finds no more. A loop that stops after one
batch is a *peek*. In a single process, a peek uses up an epoch too. Among several ranks it does not,
because the other ranks may not have peeked. The next loop then starts with another batch of the same
epoch, so that repeated peeks give new batches.
"""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from pinflow._feed.callers import Caller
from pinflow._feed.epochs import Epoch, Sampled, WholeSet
from pinflow._feed.order import Order
from pinflow._feed.ranks import WHOLE
from pinflow._feed.state import State

_AMBIGUOUS = (
    "an iterator over this feed is still open beside another loop, so the feed cannot tell which of "
    "the two to resume. Delete the iterator if it is no longer used. Otherwise give one of the "
    "loops a Feed of its own"
)
_PASSED_OVER = (
    "the feed's state was saved after this iterator's first batch and another loop. That state "
    "resumes the other loop, not this iterator. To resume this one, give the other a Feed of its own"
)


class _Replay:
    """A sampler that repeats what another sampler drew earlier."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = entries

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)


@dataclasses.dataclass(eq=False)
class Loop:
    """One iteration over the feed."""

    epoch: Epoch
    number: int
    sampler_epoch: int | None
    caller: Caller
    #: `Progress._resets` when the loop began. After a later reset, it no longer uses up an epoch.
    resets: int
    taken: int = 0
    #: `Progress._batches` at its first batch, and at its latest.
    first_at: int = 0
    last_at: int = 0
    is_exhausted: bool = False
    #: Whether a state was saved that took this loop for a peek.
    is_passed_over: bool = False

    @property
    def encloses(self) -> bool:
        """Whether the program is inside a ``for`` statement that takes this loop's batches."""
        return self.caller.statement is not None and self.caller.statement.is_running()


class Progress:
    def __init__(self, order: Order, seed: int | None) -> None:
        self.order = order
        self._seed = seed
        self._next = State()
        #: The peeks at the next epoch, and how many of them were spelled ``next(iter(feed))``.
        self._peeks = 0
        self._spelled_peeks = 0
        #: The calls of `set_epoch` and `load`.
        self._resets = 0
        #: The batches that all loops together have taken.
        self._batches = 0
        #: The loops that have taken a batch and have not ended, in the order of their last batches.
        self._open: list[Loop] = []
        #: The loop that took the latest batch since the last reset, not counting inner peeks.
        self._latest: Loop | None = None
        #: The epoch of an order that can be read only once, with the entries that were read ahead.
        self._unfinished: Sampled | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": [], "_latest": None, "_unfinished": None}

    @property
    def _peeks_use_epochs(self) -> bool:
        return not (self._next.position or self.order.ranks.has_peers)

    @property
    def next_epoch(self) -> int:
        return self._next.epoch + (self._peeks if self._peeks_use_epochs else 0)

    def _go_to(self, state: State) -> None:
        self._next = state
        self._peeks = 0
        self._spelled_peeks = 0

    def _go_past(self, number: int) -> None:
        self._go_to(State(epoch=max(number + 1, self._next.later_epoch or 0)))

    def _reset(self, state: State) -> None:
        self._go_to(state)
        self._resets += 1
        self._open = [loop for loop in self._open if loop.encloses]
        self._latest = None

    def set_epoch(self, number: int) -> None:
        self._reset(self._next if self._next.epoch == number else State(epoch=number))
        self.order.set_sampler_epoch(number)

    def plan(self) -> Epoch:
        """The next loop's epoch, without regard to peeks."""
        order = self.order
        start = self._next
        batching = order.batching()
        if start.position and start.sampler_epoch != order.sampler_epoch:
            start = State(epoch=start.epoch)
        world_size = batching.share.world_size
        has_same_ranks = start.world_size in (None, world_size)
        is_cut_alike = has_same_ranks and start.batch_size == order.usual_batch_size
        is_own_state = start.rank in (None, order.ranks.own_rank)
        position = start.position if is_cut_alike else start.position - start.postponed
        if order.entries is None and (order.is_shuffled or batching.share == WHOLE):
            if position and order.blocks and not has_same_ranks:
                raise ValueError(
                    f"the state is from inside an epoch on {start.world_size} ranks. With "
                    f"shuffle_block, {world_size} ranks cannot finish that epoch. Resume on "
                    f"{start.world_size}, or call set_epoch({start.epoch + 1}) to start the next"
                )
            if start.swapped and not is_cut_alike:
                # The batch that changed places after a peek may not have been taken yet.
                first, second = (at * (start.world_size or world_size) for at in start.swapped)
                position = first if position <= second else position
            epoch = WholeSet(
                order.records, batching, self._seed, order.blocks, start.epoch, position
            )
            if start.swapped and is_own_state and is_cut_alike:
                epoch.swapped = start.swapped[0], start.swapped[1]
            return epoch
        entries = range(order.records) if order.entries is None else order.entries
        position //= order.ranks.replicas
        # Ranks that split an order all need the same one, whichever rank drew it.
        if start.drawn is not None and (is_own_state or world_size > 1):
            return Sampled(_Replay(start.drawn), batching, position)
        if start.in_batches and start.batch_size and order.usual_batch_size:
            position = position * start.batch_size // order.usual_batch_size
        if not isinstance(entries, Iterator):
            return Sampled(entries, batching, position)
        if self._unfinished is None or self._unfinished.is_over:
            self._unfinished = Sampled(entries, batching, position)
        return self._unfinished

    def begin(self, caller: Caller, is_beside_another: bool) -> Loop:
        """``is_beside_another`` says that the last peek is a loop that runs in step with this one."""
        if self._peeks and (is_beside_another or self._peeks_use_epochs):
            self._go_past(self._next.epoch + self._peeks - 1)
        # A loop inside a resumed loop gets a whole epoch, not the same rest.
        if self._next.position and self._peeks and any(loop.encloses for loop in self._open):
            self._go_past(self._next.epoch)
        epoch = self._plan_after_peeks(caller) if self._peeks else self.plan()
        if epoch is None:
            self._go_past(self._next.epoch)
            epoch = self.plan()
        return Loop(epoch, self._next.epoch, self.order.sampler_epoch, caller, self._resets)

    def _plan_after_peeks(self, caller: Caller) -> Epoch | None:
        """A shuffled epoch that starts with a batch that no peek has had. None if none is left."""
        epoch = self.plan()
        start = self._next
        if isinstance(epoch, WholeSet) and self.order.is_shuffled:
            first_batch = self._peeks
            if not caller.is_peek and self.order.ranks.share() == WHOLE:
                # Ranks that split nothing must all see the same batches in the same order.
                first_batch -= max(self._spelled_peeks, 1)
            epoch.start_with(first_batch)
            return epoch if first_batch < max(epoch.full_batches, 2) else None
        if start.drawn is None or start.position:
            return epoch
        batching = self.order.batching()
        drawn = start.drawn.copy()
        first = slice(batching.step)
        later = slice(self._peeks * batching.step, (self._peeks + 1) * batching.step)
        if later.stop > len(drawn):
            return epoch if self._peeks == 1 else None
        drawn[first], drawn[later] = drawn[later], drawn[first]
        return Sampled(_Replay(drawn), batching, 0)

    def note_batch(self, loop: Loop) -> None:
        """Records that ``loop`` has taken one more batch."""
        loop.taken += 1
        self._batches += 1
        loop.first_at = loop.first_at or self._batches
        loop.last_at = self._batches
        if loop.is_passed_over:
            loop.is_passed_over = False
            warnings.warn(_PASSED_OVER, RuntimeWarning, stacklevel=3)
        others = [other for other in self._open if other is not loop]
        self._open = [*others, loop]
        if loop.taken > 1:
            self._use_up_epoch(loop)
        elif self._next.epoch == loop.number:
            self._count_peek(loop)
        # What may be a peek does not displace a loop that is under way.
        may_be_peek = loop.taken == 1 and loop.caller.statement is None
        is_inner = self._latest in others and (self._latest.taken > 1 or loop.caller.is_peek)
        if not (may_be_peek and is_inner):
            self._latest = loop

    def _count_peek(self, loop: Loop) -> None:
        self._peeks += 1
        self._spelled_peeks += loop.caller.is_peek
        drawn = loop.epoch.drawn if isinstance(loop.epoch, Sampled) else None
        if drawn and self._next.drawn is None and self.order.is_drawn_in_step:
            self._next.drawn = drawn

    def _use_up_epoch(self, loop: Loop) -> None:
        if loop.resets == self._resets and self._next.epoch <= loop.number:
            self._go_past(loop.number)

    def note_end(self, loop: Loop, is_exhausted: bool) -> None:
        """Records that ``loop`` has given its last batch, or has been dropped."""
        if is_exhausted:
            self._use_up_epoch(loop)
        self._open = [other for other in self._open if other is not loop]
        loop.is_exhausted = is_exhausted

    def save(self) -> dict[str, Any]:
        order = self.order
        state = dataclasses.replace(self._next, epoch=self.next_epoch)
        if loop := self._loop_to_resume():
            state = self._position_of(loop)
        state.drawn = state.drawn and order.as_lists(state.drawn)
        state.seed = self._seed
        state.blocks = order.blocks and list(order.blocks)
        state.records = order.records
        state.in_batches = order.batch_size is None
        return state.saved()

    def _loop_to_resume(self) -> Loop | None:
        """The loop whose position is saved. None if the next loop starts an epoch."""
        latest = self._latest
        if latest is None:
            return None
        if enclosing := next((loop for loop in reversed(self._open) if loop.encloses), None):
            return enclosing
        others = [loop for loop in self._open if loop is not latest]
        if any(self._competes(other, latest) for other in others):
            raise RuntimeError(_AMBIGUOUS)
        for other in others:
            other.is_passed_over = other.taken == 1
        return None if latest.is_exhausted else latest

    def _competes(self, other: Loop, latest: Loop) -> bool:
        """Whether the open loop ``other`` could as well be the one that the program will resume."""
        if other.taken == 1:
            # Many programs keep the iterator from which they took one sample batch.
            return other.last_at > latest.last_at
        return latest not in self._open or other.last_at > latest.first_at

    def _position_of(self, loop: Loop) -> State:
        order = self.order
        epoch = loop.epoch
        share = order.ranks.share()
        state = State(loop.number, epoch.position * order.ranks.replicas)
        state.sampler_epoch = loop.sampler_epoch
        state.batch_size = order.usual_batch_size
        state.world_size = share.world_size
        later_epoch = max(self.next_epoch, self._next.later_epoch or 0)
        state.later_epoch = later_epoch if later_epoch > loop.number + 1 else None
        if isinstance(epoch, WholeSet):
            state.swapped = epoch.swapped and list(epoch.swapped)
            state.rank = order.ranks.own_rank
            return state
        state.postponed = epoch.postponed
        if epoch.drawn is not None and loop.sampler_epoch is None:
            state.drawn = epoch.drawn
            state.rank = order.ranks.own_rank if share == WHOLE else None
        return state

    def load(self, saved: object) -> None:
        order = self.order
        state = State.loaded(saved)
        theirs = _describe(state.records, state.seed, state.blocks, state.in_batches)
        ours = _describe(order.records, self._seed, order.blocks, order.batch_size is None)
        if state.position and theirs != ours:
            raise ValueError(
                f"the state is from inside an epoch over {theirs}, but this feed has {ours}. To "
                "start an epoch afresh, use set_epoch"
            )
        if self._seed is not None and state.seed is not None:
            self._seed = state.seed
        self._reset(state)
        self._unfinished = None
        if state.sampler_epoch is not None:
            order.set_sampler_epoch(state.sampler_epoch)


def _describe(
    records: int, seed: int | None, blocks: Sequence[int] | None, in_batches: bool
) -> str:
    how = "shuffled" if seed is not None else "by a batch sampler" if in_batches else "unshuffled"
    if blocks:
        how += f" in blocks of {blocks[0]} with a window of {blocks[1]}"
    return f"{records} records, {how}"
