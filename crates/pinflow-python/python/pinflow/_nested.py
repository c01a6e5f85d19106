"""Values inside tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any


def transform(
    change: Callable[[Any], Any], value: Any, is_leaf: Callable[[Any], bool] = lambda _: False
) -> Any:
    """A copy of ``value`` with the same nesting and classes, and each leaf changed."""

    def visit(part: Any) -> Any:
        return transform(change, part, is_leaf)

    if is_leaf(value):
        return change(value)
    copyable = isinstance(value, dict) or hasattr(type(value), "__copy__")
    if isinstance(value, MutableMapping) and copyable:
        # A copy keeps what a subclass holds beside its items. Any other would share those items.
        clone = copy.copy(value)
        for key, part in value.items():
            clone[key] = visit(part)
        return clone
    if isinstance(value, Mapping):
        return {key: visit(part) for key, part in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(visit, value))
    if type(value) in (tuple, list):
        return type(value)(map(visit, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(instance, field.name, visit(getattr(value, field.name)))
        return instance
    return change(value)
