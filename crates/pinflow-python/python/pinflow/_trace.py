"""``trace``: a timeline of a block's transfers."""

from collections.abc import Iterator
from contextlib import contextmanager

from pinflow import _native
from pinflow._types import Device, Path


@contextmanager
def trace(path: Path, device: Device = None) -> Iterator[None]:
    """Record what a ``with`` block moves, from any thread, as JSON that ui.perfetto.dev opens.

    The file appears when the block ends, even if it raises. A device has one trace at a time.
    """
    recording = _native.Recording(path, device)
    try:
        yield
    finally:
        recording.finish()
