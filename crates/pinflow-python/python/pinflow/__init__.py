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
    set_pinned_budget,
    trim,
    upload,
)
from pinflow._prefetch import prefetch
from pinflow._trace import trace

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
    "set_pinned_budget",
    "trace",
    "trim",
    "upload",
]

atexit.register(_native.shut_down)
