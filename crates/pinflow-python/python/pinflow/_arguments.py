"""Checks and forms of argument that ``Feed``, ``map`` and ``prefetch`` share."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

from pinflow._types import DType


def whole_number(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} should be a whole number, not {value!r}") from None
    if not least <= number < 1 << 63:
        raise ValueError(f"{name} is {number}, but should be from {least} to 2**63 - 1")
    return number


def with_dtypes(source: Any, dtype: DType) -> Iterator[tuple[Any, DType]]:
    """Each source in some tuples and dicts, with its part of ``dtype``, which is nested alike."""
    if isinstance(source, Mapping) and not isinstance(dtype, tuple | list):
        if isinstance(dtype, Mapping) and (unknown := dtype.keys() - source.keys()):
            raise ValueError(f"dtype names {unknown}, but the sources are {list(source)}")
        for key, part in source.items():
            yield from with_dtypes(part, dtype.get(key) if isinstance(dtype, Mapping) else dtype)
    elif isinstance(source, tuple) and not isinstance(dtype, Mapping):
        dtypes = dtype if isinstance(dtype, tuple | list) else [dtype] * len(source)
        if len(dtypes) != len(source):
            raise ValueError(f"dtype has {len(dtypes)} entries for {len(source)} sources")
        for part, part_dtype in zip(source, dtypes, strict=True):
            yield from with_dtypes(part, part_dtype)
    elif isinstance(dtype, tuple | list | Mapping):
        raise TypeError(f"dtype is a {type(dtype).__name__}, but the source is not")
    else:
        yield source, dtype


def is_path(value: object) -> bool:
    return isinstance(value, str) or hasattr(value, "__fspath__")


def holds_sources(value: object) -> bool:
    """Whether ``value`` is a list of arrays or paths, as opposed to one of numbers."""
    return isinstance(value, list) and any(
        is_path(part) or len(getattr(part, "shape", ())) > 0 for part in value[:1]
    )
