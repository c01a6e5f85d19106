"""Values inside tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
from collections import UserList, deque
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any


def transform(
    change: Callable[[Any], Any],
    value: Any,
    whole: Callable[[Any], Any] = lambda _: None,
) -> Any:
    """A copy of ``value`` with the same nesting and classes, and each leaf changed.

    ``whole`` may give what stands for a container, which is then not entered.
    """

    def visit(part: Any) -> Any:
        return transform(change, part, whole)

    if type(value) in (tuple, list):
        return type(value)(map(visit, value))
    if (replacement := whole(value)) is not None:
        return replacement
    copyable = isinstance(value, dict) or hasattr(type(value), "__copy__")
    if isinstance(value, MutableMapping) and copyable:
        # A copy keeps what a subclass holds beside its items. Any other would share those items.
        clone = copy.copy(value)
        for key, part in value.items():
            clone[key] = visit(part)
        return clone
    if isinstance(value, Mapping):
        return {key: visit(part) for key, part in value.items()}
    if isinstance(value, list | UserList | deque):
        listed = copy.copy(value)
        for index, part in enumerate(value):
            listed[index] = visit(part)
        return listed
    if isinstance(value, tuple):
        parts = list(map(visit, value))
        if all(new is old for new, old in zip(parts, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(parts)
    if isinstance(value, SimpleNamespace) or _is_dataclass(value):
        instance = copy.copy(value)
        for name in _attributes(value):
            object.__setattr__(instance, name, visit(getattr(value, name)))
        return instance
    return change(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    transform(note, value)
    return found


def _is_dataclass(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _attributes(value: Any) -> set[str]:
    declared = dataclasses.fields(value) if _is_dataclass(value) else ()
    present = {field.name for field in declared if hasattr(value, field.name)}
    return present | set(getattr(value, "__dict__", ()))
