"""The weights that are on the device or are being uploaded.

A block is allocated in the stream of the model's work, and its upload follows what that stream held
at the time. So a dropped block is reused in order, and the host never waits for a kernel in order
to bound the memory.

A weight that the user can write to without PyTorch counting it, as through NumPy, may change at any
time. It is not fetched ahead, and a kept copy of it is used only while the weight's checksums stay the same.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from pinflow import _frameworks, _native
from pinflow._offload import planning
from pinflow._offload.assigned import Assigned
from pinflow._offload.units import Unit

# The fetches ahead stop at this share of the model, this size, or this many uses.
_SHARE = 8
_MOST_BYTES = 1 << 30
_MOST_USES = 64


class _Copy:
    def __init__(self, unit: Unit, device: Any, stream: int | None, is_kept: bool) -> None:
        self.version = unit.version()
        self.is_private = unit.is_private()
        self.checksums = (
            _native.checksums(unit.bytes()) if is_kept and not self.is_private else None
        )
        self.stream = stream
        with torch.inference_mode(False):
            self.block = torch.empty(unit.size, dtype=torch.uint8, device=device)
        name = None if device.type == "cuda" else "host"
        source, out = unit.bytes(), self.block
        if unit.packed is not None:
            source, out = unit.packed, self.block.view(unit.pack_as)
        self.job: _native.Job | None = _native.start_upload(source, None, name, out, None)

    def is_current(self, unit: Unit) -> bool:
        if self.version != unit.version():
            return False
        if self.is_private:
            return True
        self.is_private = unit.is_private()
        return self.checksums is not None and self.checksums == _native.checksums(unit.bytes())


class Window:
    def __init__(self, name: str) -> None:
        self._name = name
        self.device = torch.device(name.replace("host", "cpu"))
        self.gpu: int | None = self.device.index
        self.lock = threading.RLock()
        nothing = _native.start_upload(np.empty(0), None, name, None, "torch")
        self.report: Any = nothing.result()[1]
        self._copies: dict[Unit, _Copy] = {}
        self._kept: dict[Unit, _Copy] = {}
        self._units: list[Unit] | None = None
        self.assigned = Assigned()
        #: Whether a call of the model is under way.
        self.in_pass = False
        self.plan([], 0)

    def plan(self, units: list[Unit], keep: int) -> None:
        """Starts again if the units have changed. They are in the model's own order."""
        with self.lock:
            if units == self._units:
                return
            self.clear()
            self._units = units
            sizes = [unit.size for unit in units]
            self._keeps = {units[position] for position in planning.kept(sizes, keep)}
            self._size = min(sum(sizes) // _SHARE, _MOST_BYTES)
            self._forecast = planning.Forecast(units)

    def pack(self) -> None:
        """Packs the weights that are not kept, if they can be."""
        with self.lock:
            for unit in self._units or ():
                if unit not in self._keeps and unit.can_pack():
                    self.drop(unit, wait=True)
                    unit.pack(self._name)

    def release_assigned(self, of_all: bool = False) -> None:
        with self.lock:
            for unit in self.assigned.release(of_all):
                self.drop(unit)

    @contextlib.contextmanager
    def on_host(self, unit: Unit) -> Iterator[None]:
        """Inside the block, the unit's host memory holds its current values."""
        with self.lock:
            unit.unpack()
            if self.assigned.follow(unit):
                self.drop(unit)
            # Otherwise each pass would pack and unpack it.
            if self.in_pass:
                unit.pack_as = None
            yield
            self.assigned.follow(unit)

    def fetch(self, units: list[Unit]) -> list[Any]:
        """The blocks of ``units``, ready for the current stream. It also fetches what follows."""
        stream = self._stream()
        with self.lock:
            for unit in units:
                self._forecast.observe(unit)
                copy = self._home(unit).get(unit)
                if self.assigned.follow(unit) or (copy and not copy.is_current(unit)):
                    self.drop(unit)
            ahead = self._ahead(units)
            self._drop_all_but(units + ahead)
            try:
                copies = [self._start(unit, stream) for unit in units]
            except torch.cuda.OutOfMemoryError:
                self._drop_all_but(units, wait=True)
                copies = [self._start(unit, stream) for unit in units]
                ahead = []
            for unit in ahead:
                try:
                    self._start(unit, stream)
                except torch.cuda.OutOfMemoryError:
                    break
            return [self._arrive(*pair, stream) for pair in zip(units, copies, strict=True)]

    def note_written(self, unit: Unit) -> None:
        """Marks the device copy as current, after a write to it has been copied to the host."""
        if copy := self._home(unit).get(unit):
            copy.version = unit.version()
            copy.checksums = copy.checksums and _native.checksums(unit.bytes())

    def drop(self, unit: Unit, wait: bool = False) -> None:
        with self.lock:
            copy = self._home(unit).pop(unit, None)
            if copy is None or copy.job is None:
                return
            if report := copy.job.cancel():
                self.report += report
            if wait:
                copy.job.join()

    def clear(self) -> None:
        with self.lock:
            for unit in [*self._copies, *self._kept]:
                self.drop(unit, wait=True)

    def _home(self, unit: Unit) -> dict[Unit, _Copy]:
        return self._kept if unit in self._keeps else self._copies

    def _stream(self) -> int | None:
        if self.gpu is None:
            return None
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a CUDA graph cannot capture an offloaded model, whose weights move in each pass"
            )
        return _frameworks.named("torch").current_stream(self.gpu)

    def _ahead(self, current: list[Unit]) -> list[Unit]:
        ahead: dict[Unit, None] = {}
        size = 0
        for unit in itertools.islice(self._forecast.upcoming(), _MOST_USES):
            if size >= self._size:
                break
            if not unit.is_private():
                continue
            if unit not in self._kept and unit not in ahead:
                ahead[unit] = None
                size += unit.size
        return [unit for unit in ahead if unit not in current]

    def _drop_all_but(self, units: list[Unit], wait: bool = False) -> None:
        for unit in self._copies.keys() - units:
            self.drop(unit, wait)

    def _start(self, unit: Unit, stream: int | None) -> _Copy:
        home = self._home(unit)
        if unit not in home:
            home[unit] = _Copy(unit, self.device, stream, is_kept=home is self._kept)
        return home[unit]

    def _arrive(self, unit: Unit, copy: _Copy, stream: int | None) -> Any:
        if copy.job is not None:
            try:
                self.report += copy.job.result()[1]
            except BaseException:
                self.drop(unit)
                raise
            copy.job = None
        if stream != copy.stream:
            copy.block.record_stream(torch.cuda.current_stream(self.device))
        return copy.block
