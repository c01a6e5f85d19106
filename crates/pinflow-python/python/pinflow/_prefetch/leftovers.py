"""The backlog of each iterator, so that a later ``prefetch`` of it goes on where a loop broke off."""

import sys
import weakref
from collections.abc import Iterator

from pinflow._prefetch.reader import Backlog

# By the iterator's id. The first part stands for the iterator, and keeps that id from being reused.
_backlogs: dict[int, tuple[object, Backlog]] = {}


def backlog_of(iterator: Iterator[object]) -> Backlog:
    forget_abandoned()
    key = id(iterator)
    if key not in _backlogs:
        try:
            handle: object = weakref.ref(iterator, lambda _: _backlogs.pop(key, None))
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
            _backlogs.pop(key, None)
