"""Move data between host and GPU at the speed of the link, for PyTorch, CuPy and JAX.

Importing it starts no driver and no thread, and imports no framework.
"""

import atexit

from pinflow import _native
from pinflow._feed import Feed
from pinflow._map import map
from pinflow._native import (
    Array,
    Report,
    device_name,
    devices,
    download,
    last_report,
    load,
    pinned_empty,
    trim,
    upload,
)
from pinflow._prefetch import prefetch

__version__: str = _native.VERSION

__all__ = [
    "Array",
    "Feed",
    "Report",
    "device_name",
    "devices",
    "download",
    "last_report",
    "load",
    "map",
    "pinned_empty",
    "prefetch",
    "trim",
    "upload",
]

atexit.register(_native.shut_down)
