"""Move data between host and GPU at the speed of the link, for PyTorch, CuPy and JAX.

Importing it starts no driver and no thread, and imports no framework.
"""

import atexit
import os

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
    set_device_budget,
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
    "set_device_budget",
    "set_pinned_budget",
    "trace",
    "trim",
    "upload",
]

atexit.register(_native.shut_down)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_native.forget_calls)
