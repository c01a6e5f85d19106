"""What an iterator reads from, as ``islice(it, 100)`` and ``(f(x) for x in it)`` read from ``it``.

Reading ahead of a wrapper also advances the iterators inside it. Python has no interface that lists
those, so this follows the references that the garbage collector sees.
"""

import collections
import dis
import gc
import io
import sys
from collections.abc import Iterator
from types import CellType, FrameType, GeneratorType
from typing import Any, NamedTuple

from pinflow._numbers import is_instance

# A longer tuple or list holds data, not the arguments of a wrapper.
_LONGEST_CONTAINER = 64
_DEEPEST = 12


class Part(NamedTuple):
    value: Any
    #: Whether the program can also reach it without the outermost iterator.
    is_shared: bool


def parts_of(owner: Any) -> Iterator[Part]:
    """The objects that ``owner`` refers to, and those inside them, depth first."""
    return _parts_of(owner, False, 0, set())


def _parts_of(
    owner: Any, is_shared: bool, depth: int, seen: set[tuple[int, bool]]
) -> Iterator[Part]:
    if (id(owner), is_shared) in seen:
        return
    seen.add((id(owner), is_shared))
    held = _references(owner)
    # Only `held` refers to this object, so its count shows what this function itself adds.
    held.append(object())
    counts = [sys.getrefcount(value) for value in held]
    inside = collections.Counter(map(id, held))
    for value, count in zip(held[:-1], counts, strict=False):
        # Each of the owner's references is counted twice, because `held` repeats it.
        outside = count - (counts[-1] - 1) - 2 * inside[id(value)]
        part = Part(value, is_shared or outside > 0)
        yield part
        if depth < _DEEPEST and _may_wrap(value):
            yield from _parts_of(value, part.is_shared, depth + 1, seen)
    if isinstance(owner, GeneratorType):
        yield from (Part(value, True) for value in _named_in(owner, held))


def _may_wrap(value: object) -> bool:
    if type(value) in (tuple, list):
        return len(value) <= _LONGEST_CONTAINER  # type: ignore[arg-type]
    is_fetcher = is_instance(value, "torch.utils.data._utils.fetch", "_IterableDatasetFetcher")
    is_wrapper = isinstance(value, Iterator | CellType) and not isinstance(value, io.IOBase)
    return is_fetcher or is_wrapper


def _references(owner: Any) -> list[Any]:
    # A DataLoader's own workers already run ahead of its data set and sampler.
    if is_instance(owner, "torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter"):
        return []
    if hasattr(owner, "__dict__"):
        return list(vars(owner).values())
    found = gc.get_referents(owner)
    # In Python 3.10, a generator's variables belong to its frame.
    return found + gc.get_referents(*(each for each in found if isinstance(each, FrameType)))


def _named_in(generator: Any, variables: list[Any]) -> Iterator[object]:
    """The globals, and the attributes of its variables, that a generator reads and does not set."""
    if generator.gi_frame is None:
        return
    names = collections.defaultdict(set)
    for instruction in dis.get_instructions(generator.gi_code):
        if instruction.opcode in dis.hasname:
            names[instruction.opname].add(instruction.argval)
    yield from map(generator.gi_frame.f_globals.get, names["LOAD_GLOBAL"] - names["STORE_GLOBAL"])
    for variable in variables:
        attributes = getattr(variable, "__dict__", {})
        values = map(attributes.get, names["LOAD_ATTR"] - names["STORE_ATTR"])
        # A data set that keeps a file open seeks in it.
        yield from (value for value in values if not isinstance(value, io.IOBase))
