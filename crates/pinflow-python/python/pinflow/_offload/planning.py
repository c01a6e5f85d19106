"""Which weights come next, and which stay on the device."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, TypeVar

_Item = TypeVar("_Item", bound=Hashable)

# For a weight of up to _TINY bytes, starting an upload costs more than the copy. Such weights stay on
# the device, up to 1/_TINY_SHARE of the model in all.
_TINY = 64 << 10
_TINY_SHARE = 128


class Forecast(Generic[_Item]):
    """Predicts the next use from the last two. Two are needed for a tied weight, which is used twice.

    A guess that was wrong, as after the router of a layer of experts, is not followed again until it
    has been right. Before anything is known, the order is that of ``items``.
    """

    def __init__(self, items: Sequence[_Item]) -> None:
        self._after_one = {
            a: (b, True) for a, b in zip(items, [*items[1:], *items[:1]], strict=True)
        }
        self._after_pair: dict[tuple[_Item | None, _Item], tuple[_Item, bool]] = {}
        self._seen: set[_Item] = set()
        self._before: _Item | None = None
        self._last: _Item | None = None

    def observe(self, item: _Item) -> None:
        last = self._last
        if item == last or item not in self._after_one:
            return
        if last is not None:
            earlier = self._after_pair.get((self._before, last))
            is_steady = last not in self._seen or self._after_one[last][0] == item
            self._after_one[last] = item, is_steady
            is_sure = is_steady if earlier is None else earlier[0] == item
            self._after_pair[self._before, last] = item, is_sure
            self._seen.add(last)
        self._before = last
        self._last = item

    def upcoming(self) -> Iterator[_Item]:
        """The predicted uses, up to the first uncertain one. The sequence may be endless."""
        before = self._before
        last = self._last
        while last is not None:
            following, is_sure = self._after_pair.get((before, last)) or self._after_one[last]
            if not is_sure:
                return
            yield following
            before = last
            last = following


def kept(sizes: Sequence[int], budget: int) -> set[int]:
    """The positions of the weights that stay: tiny ones, and ``budget`` bytes of the rest.

    They are spread evenly, so that the link has work while the GPU uses them.
    """
    chosen: set[int] = set()
    room = sum(sizes) // _TINY_SHARE
    for position, size in sorted(enumerate(sizes), key=lambda pair: pair[1]):
        if size > min(_TINY, room):
            break
        chosen.add(position)
        room -= size
    rest = [(position, size) for position, size in enumerate(sizes) if position not in chosen]
    total = sum(size for _, size in rest)
    passed = held = 0
    for position, size in rest:
        passed += size
        if (held + size) * total <= budget * passed:
            chosen.add(position)
            held += size
    for position, size in rest:
        if position not in chosen and held + size <= budget:
            chosen.add(position)
            held += size
    return chosen
