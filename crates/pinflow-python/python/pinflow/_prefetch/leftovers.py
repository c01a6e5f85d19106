"""The backlog of each iterator, so that a later ``prefetch`` of it goes on where a loop broke off."""

import dis
import inspect
import sys
import weakref
from collections.abc import Iterator
from types import CodeType

from pinflow._prefetch.reader import Backlog

# Keyed by the iterator's id. Each value begins with a weak reference to the iterator, or with the
# iterator itself if it takes none.
_backlogs: dict[int, tuple[object, Backlog]] = {}


def continues(loader: object, iterator: Iterator[object]) -> bool:
    """Whether a later loop over ``loader`` may continue ``iterator`` where this loop stops.

    Many loaders are their own iterators, and rewind in ``__iter__``.
    """
    if inspect.isgenerator(iterator):
        return True
    code = getattr(type(iterator).__iter__, "__code__", None)
    return iterator is loader and (code is None or _only_returns(code))


def _only_returns(code: CodeType) -> bool:
    steps = (instruction.opname for instruction in dis.get_instructions(code))
    return all(step.startswith(("RESUME", "NOP", "LOAD_FAST", "RETURN_VALUE")) for step in steps)


def backlog_of(iterator: Iterator[object]) -> Backlog:
    forget_abandoned()
    key = id(iterator)
    if key not in _backlogs:
        try:
            handle: object = weakref.ref(iterator, lambda _: _forget(key))
        except TypeError:
            handle = iterator
        _backlogs[key] = handle, Backlog()
    return _backlogs[key][1]


def forget_abandoned() -> None:
    """Built-in iterators take no weak references, so they are held until nobody else does."""
    alone = (object(),)
    for key, entry in list(_backlogs.items()):
        is_held = not isinstance(entry[0], weakref.ref)
        if is_held and sys.getrefcount(entry[0]) <= sys.getrefcount(alone[0]):
            _forget(key)


def _forget(key: int) -> None:
    if entry := _backlogs.pop(key, None):
        entry[1].items.clear()
