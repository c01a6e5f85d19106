"""``prefetch``: an existing loader's batches, uploaded ahead of their use on one thread."""

import atexit
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pinflow import _frameworks, _native, _nested
from pinflow._arguments import whole_number
from pinflow._types import Device, Framework

# A loader that takes longer over one batch is left to finish it in the background.
_PATIENCE = 2.0


class prefetch:
    """Wrap a loader so that its batches arrive on the device, uploaded while you work.

    NumPy arrays and CPU tensors are uploaded wherever they lie in tuples, lists, dicts and
    dataclasses, and all else passes through. Tensors come out as tensors, and NumPy arrays as
    `pinflow.Array`. It can be looped over as often as the loader can.

    Args:
        data_loader: Any iterable. It may reuse its buffers from one batch to the next.
        device: As for `upload`.
        depth: How many batches are read ahead.
        framework: ``"torch"``, ``"cupy"``, ``"jax"`` or ``"numpy"``, to get all arrays as that
            library's.
    """

    def __init__(
        self,
        data_loader: Iterable[Any],
        device: Device = None,
        *,
        depth: int = 2,
        framework: Framework | None = None,
    ) -> None:
        self._loader = data_loader
        self._depth = whole_number("depth", depth, 1)
        self._device = _native.device_name(device)
        self._convert = None if framework is None else _converter(framework, self._device)
        self._last: _Reader | None = None

    def __len__(self) -> int:
        if not isinstance(self._loader, Sized):
            raise TypeError(f"a {type(self._loader).__name__} has no length")
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        if self._last is not None and self._last.stopped:
            self._last.join()
        # A DataLoader forks its workers and draws its seed here, which belongs on this thread.
        reader = self._last = _Reader(iter(self._loader), self._upload, self._depth)
        try:
            while True:
                batch, end = reader.take()
                if isinstance(end, StopIteration):
                    return
                if end is not None:
                    raise end
                # Converting here ties each array to the stream that is current for the caller.
                yield _nested.transform(_deliver, batch, _is_uploaded)
        finally:
            reader.stop()

    def _upload(self, value: Any) -> Any:
        convert = self._convert
        if _frameworks.is_instance(value, "torch", "Tensor"):
            if not value.is_cpu or str(value.layout) != "torch.strided" or value.is_quantized:
                return value
            convert = convert or _converter("torch", self._device)
        elif not isinstance(value, np.ndarray) or not _holds_numbers(value):
            return value
        return _Uploaded(_native.upload(value, device=self._device), convert)


class _Uploaded(NamedTuple):
    array: _native.Array
    convert: Callable[[Any], Any] | None


def _holds_numbers(array: Any) -> bool:
    # The types of ml_dtypes have the kind of a record, but no fields.
    kind, name = array.dtype.kind, array.dtype.name
    return kind in "biufc" or (kind == "V" and not name.startswith(("void", "record")))


def _is_uploaded(value: object) -> bool:
    return isinstance(value, _Uploaded)


def _deliver(value: Any) -> Any:
    if not isinstance(value, _Uploaded):
        return value
    return value.array if value.convert is None else value.convert(value.array)


def _converter(framework: Framework, device: str) -> Callable[[Any], Any]:
    if framework != "torch":
        return _frameworks.converter(framework, device)
    return _frameworks.torch_hooks().from_capsule


class _Reader(threading.Thread):
    """Reads and uploads batches, at most ``depth`` ahead of those that were taken."""

    def __init__(self, batches: Iterator[Any], upload: Callable[[Any], Any], depth: int) -> None:
        super().__init__(name="pinflow-prefetch", daemon=True)
        self.stopped = False
        self._next: Callable[[], Any] | None = partial(next, batches)
        self._upload = upload
        self._room = threading.Semaphore(depth)
        self._ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._process = os.getpid()
        _READERS.add(self)
        self.start()

    def run(self) -> None:
        read, self._next = self._next, None
        try:
            while read and self._room.acquire() and not self.stopped:
                self._ready.put((_nested.transform(self._upload, read()), None))
        except BaseException as end:
            self._ready.put((None, end))

    def take(self) -> tuple[Any, BaseException | None]:
        """The next batch, or the exception that came in its place."""
        if self._process != os.getpid():
            raise RuntimeError("this loop began before the process forked, and cannot go on here")
        taken = self._ready.get()
        self._room.release()
        return taken

    def stop(self) -> None:
        if self.stopped or self._process != os.getpid():
            return
        self.stopped = True
        self._room.release()
        # The collector may end a loop on any thread, even this one.
        if threading.current_thread() is not self:
            self.join(_PATIENCE)
        self._ready = queue.SimpleQueue()


_READERS: weakref.WeakSet[_Reader] = weakref.WeakSet()


@atexit.register
def _stop_readers() -> None:
    for reader in list(_READERS):
        reader.stop()
