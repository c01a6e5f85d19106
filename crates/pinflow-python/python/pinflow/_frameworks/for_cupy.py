"""CuPy. Its pool gives a block back to the stream that allocated it, and knows of no other."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import cupy

from pinflow._frameworks.base import Convert, Library, Shape, numpy_type


class CuPy(Library):
    name = "cupy"
    allocates = "in the current stream"

    @cached_property
    def _has_gpu(self) -> bool:
        try:
            return bool(cupy.cuda.is_available())
        except RuntimeError:
            return False

    def takes(self, api: str) -> bool:
        return api == "cuda"

    def uses_cuda(self) -> bool:
        return self._has_gpu

    def device_name(self, device: object) -> str | None:
        return f"cuda:{device.id}" if isinstance(device, cupy.cuda.Device) else None

    def current_gpu(self) -> int:
        return int(cupy.cuda.runtime.getDevice())

    def current_stream(self, gpu: int) -> int:
        return int(cupy.cuda.get_current_stream(gpu).ptr)

    def stream_owner(self, stream: int, gpu: int) -> object:
        current = cupy.cuda.get_current_stream(gpu)
        return current if current.ptr == stream else None

    def allocate(self, shape: Shape, dtype: str, gpu: int | None) -> tuple[Any, int]:
        with cupy.cuda.Device(gpu):
            array = cupy.empty(shape, numpy_type(dtype))
        return array, array.data.ptr

    def zeros(self, shape: Shape, dtype: str, gpu: int | None) -> Any:
        with cupy.cuda.Device(gpu):
            return cupy.zeros(shape, numpy_type(dtype))

    def share(self, array: Any) -> Any:
        with cupy.cuda.Device(array.__dlpack_device__()[1]):
            return cupy.from_dlpack(array)

    def holds_memory(self, gpu: int) -> bool:
        with cupy.cuda.Device(gpu):
            is_capturing = cupy.cuda.get_current_stream().is_capturing()
            return bool(cupy.get_default_memory_pool().total_bytes()) and not is_capturing

    def finish(self, gpu: int) -> None:
        with cupy.cuda.Device(gpu):
            cupy.cuda.get_current_stream().synchronize()

    def owns(self, value: object) -> bool:
        return isinstance(value, cupy.ndarray)

    def export(self, array: Any) -> tuple[Any, bool]:
        # Given a stream, CuPy would order it behind the current GPU's, whichever holds the array.
        with array.device:
            return array.__dlpack__(stream=-1), False

    def packed(self, array: Any) -> Any:
        with array.device:
            return array.copy(order="C")

    def by_value(self, array: Any, as_bytes: bool) -> Any:
        dense = array if array.flags.c_contiguous else self.packed(array)
        return dense.view("uint8") if as_bytes else dense

    def assign(self, out: Any, array: Any, stream: int | None, source: object = None) -> None:
        with out.device:
            chosen = cupy.cuda.get_current_stream() if stream is None else _foreign(stream)
            with chosen:
                out[...] = cupy.from_dlpack(array)
            if stream is None:
                chosen.synchronize()

    def thread_state(self) -> Callable[[ExitStack], object]:
        if not self._has_gpu:
            return lambda _: None
        contexts = cupy.cuda.Device(), cupy.cuda.get_current_stream()
        return lambda stack: [stack.enter_context(context) for context in contexts]

    def move(self, array: Any, device: str, upload: Convert) -> Any:
        if device != f"cuda:{array.device.id}":
            return upload(array)
        with array.device:
            return array.copy(order="K")

    def hand_off(self, arrays: list[Any]) -> Callable[[], Convert | None]:
        marks = {}
        for gpu in {array.device.id for array in arrays}:
            with cupy.cuda.Device(gpu):
                stream = cupy.cuda.get_current_stream()
                marks[gpu] = stream, stream.record()

        def adopt(array: Any) -> Any:
            producer, done = marks[array.device.id]
            with array.device:
                consumer = cupy.cuda.get_current_stream()
                consumer.wait_event(done)
                copy = array.copy(order="K")
                producer.wait_event(consumer.record())
            return copy

        def receive() -> Convert | None:
            same = all(self.current_stream(gpu) == mark[0].ptr for gpu, mark in marks.items())
            return None if same else adopt

        return receive


class _Handle:
    """A borrowed stream handle with the ``__cuda_stream__`` protocol."""

    def __init__(self, stream: int) -> None:
        self._stream = stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._stream


def _foreign(stream: int) -> Any:
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(_Handle(stream))
    return cupy.cuda.ExternalStream(stream)


LIBRARY = CuPy()
