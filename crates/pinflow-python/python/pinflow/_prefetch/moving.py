"""Moving one of a loader's batches to the device, on another thread than its consumer's."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pinflow import _frameworks, _native, _nested
from pinflow._frameworks.base import Convert, Library
from pinflow._types import Framework


class Moved(NamedTuple):
    batch: Any
    #: For each framework, the consumer's half of `Library.hand_off`.
    receivers: list[tuple[Library, Callable[[], Convert | None]]]
    mover: "Mover"

    def receive(self) -> Any:
        """The batch, for use in this thread's current streams."""
        batch = self.batch
        for library, receiver in self.receivers:
            if convert := receiver():
                batch = _nested.transform(_only_arrays_of(library, convert), batch)
        return batch


def _only_arrays_of(library: Library, convert: Convert) -> Convert:
    return lambda value: convert(value) if library.owns(value) else value


class Mover(NamedTuple):
    device: str | None
    framework: Framework | None
    #: True if no queued GPU work can still be writing to the loader's host memory.
    is_filled: bool

    def move(self, batch: Any) -> Moved:
        leaves: list[Any] = []
        moved = _nested.transform(self._move_array, batch, partial(self._move_container, leaves))
        leaves += _nested.leaves(moved)
        receivers = [
            (library, library.hand_off(list(filter(library.owns, leaves))))
            for library in _frameworks.loaded()
        ]
        return Moved(moved, receivers, self)

    def _upload(self, value: Any, framework: Any) -> Any:
        upload = _native.upload_filled if self.is_filled else _native.upload
        return upload(value, device=self.device, framework=framework)

    def _device_for(self, library: Library) -> str:
        name: Any = library.name
        return _native.device_name(self.device, framework=name)

    def _move_array(self, value: Any) -> Any:
        """Even an array that is on the device already is copied: the loader may fill it again."""
        if library := _frameworks.owner(value):
            if self.framework in (None, library.name):
                return library.move(
                    value, self._device_for(library), lambda part: self._upload(part, library.name)
                )
        elif not (isinstance(value, _native.Array) or _holds_numbers(value)):
            return value
        return self._upload(value, self.framework)

    def _move_container(self, arrays: list[Any], value: Any) -> Any:
        for library in _frameworks.loaded():
            if self.framework in (None, library.name) and library.moves_itself(value):
                return library.move_container(value, self._device_for(library), arrays)
        return None


def _holds_numbers(value: object) -> bool:
    if not isinstance(value, np.ndarray):
        return False
    # The types of ml_dtypes have the kind of a record, but no fields.
    kind, name = value.dtype.kind, value.dtype.name
    return kind in "biufc" or (kind == "V" and not name.startswith(("void", "record")))
