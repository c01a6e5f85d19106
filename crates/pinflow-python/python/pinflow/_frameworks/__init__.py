"""The frameworks, none of which is imported before it is asked for. Each has one module here."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from pinflow._frameworks.base import Library

_NAMES = ("torch", "cupy", "jax", "numpy")


def named(name: object) -> Library:
    if not isinstance(name, str) or name not in _NAMES:
        raise ValueError(f'framework is {name!r}, but should be "torch", "cupy", "jax" or "numpy"')
    return _load(name)


@cache
def _load(name: str) -> Library:
    library: Library = importlib.import_module(f"{__name__}.for_{name}").LIBRARY
    return library


def loaded() -> list[Library]:
    """The GPU frameworks that the program has imported."""
    return [_load(name) for name in _NAMES[:-1] if sys.modules.get(name) is not None]


def owner(value: object) -> Library | None:
    """The GPU framework whose array ``value`` is."""
    for name in _NAMES[:-1]:
        if sys.modules.get(name) is not None and (library := _load(name)).owns(value):
            return library
    return None


def device_name(device: object) -> str:
    """pinflow's name for a framework's device object."""
    for library in loaded():
        if name := library.device_name(device):
            return name
    raise TypeError(f'device should be a name such as "cuda:0" or "host", not {device!r}')


def choose_device(name: str, library: Library | None, gpus: int, local_rank: int | None) -> str:
    """The device that ``"auto"`` or ``"cuda"`` means on a machine with so many CUDA GPUs."""
    if name == "auto" and library is not None and not (gpus and library.takes("cuda")):
        return "host"
    asked = [library] if library else [each for each in loaded() if gpus > 1 and each.uses_cuda()]
    if gpus > 1 and (current := next(filter(None, (each.current_gpu() for each in asked)), 0)):
        return f"cuda:{current}"
    if gpus and local_rank is not None:
        # A scheduler may show each process only its own GPU, whatever its rank.
        return f"cuda:{local_rank % gpus}"
    return "cuda" if library else name


def gpus_in_use() -> list[int]:
    return [gpu for library in loaded() if library.uses_cuda() for gpu in library.gpus_in_use()]


def current_streams(gpu: int) -> list[int]:
    return [library.current_stream(gpu) or 0 for library in loaded() if library.uses_cuda()]


def stream_owner(stream: int, gpu: int) -> object:
    """The object that keeps ``stream`` alive, if it is a current stream that has one."""
    owners = (library.stream_owner(stream, gpu) for library in loaded() if library.uses_cuda())
    return next((owner for owner in owners if owner is not None), None)


def streams_that_may_capture(gpu: int) -> list[int]:
    users = (library for library in loaded() if library.uses_cuda())
    return [stream for library in users for stream in library.known_streams(gpu)]


def borrow_memory(size: int, gpu: int) -> tuple[Any, int] | None:
    """An unused array of ``size`` bytes and its address, from a framework that holds the memory."""
    for library in loaded():
        with contextlib.suppress(MemoryError):
            if library.holds_memory(gpu):
                lent = library.allocate((size,), "uint8", gpu)
                library.finish(gpu)
                return lent
    return None


def process_group() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, if a framework has joined a group."""
    return next(filter(None, (library.process_group() for library in loaded())), None)


def thread_state() -> Callable[[], AbstractContextManager[None]]:
    """This thread's devices, streams and modes, for another thread to work under."""
    states = [library.thread_state() for library in loaded()]

    @contextlib.contextmanager
    def enter() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for state in states:
                state(stack)
            yield

    return enter
