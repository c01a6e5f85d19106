"""``map``: any amount of data through a step on the device."""

import math
from collections.abc import Callable
from typing import Any

from pinflow import _frameworks, _native
from pinflow._arguments import holds_sources, whole_number, with_dtypes
from pinflow._types import Device, DType, Framework


def map(
    step: Callable[..., object],
    inputs: Any,
    outputs: Any,
    chunk: int | None = None,
    device: Device = None,
    *,
    dtype: DType = None,
    framework: Framework | None = None,
) -> _native.Report:
    """Stream data through ``step``, with reading, both transfers and the kernels overlapped.

    Args:
        step: Called as ``step(*ins, *outs)`` on this thread, with each chunk on the device in turn.
            It overwrites every element of ``outs``. JAX cannot write in place, so with
            ``framework="jax"`` it is ``step(*ins)`` and returns the outputs.
        inputs: An array, a path, or an h5py or Zarr array; or a list or tuple of those.
        outputs: The same, to write to, or None. All have as many records as the inputs. A path gets
            the shape and type of the first input on the device, and appears whole or not at all.
        chunk: The records in a chunk. By default a chunk is some megabytes.
        device: As for `upload`.
        dtype: Convert the inputs on the way in. A tuple gives a type, or None, for each.
        framework: ``"torch"``, ``"cupy"``, ``"jax"`` or ``"numpy"``, to get that library's arrays.

    Returns:
        What the job did, once the outputs are complete.
    """
    if not callable(step):
        raise TypeError(f"step should be a function, not {type(step).__name__}")
    sources, targets = list(with_dtypes(_several(inputs), dtype)), _several(outputs)
    if chunk is not None:
        chunk = whole_number("chunk", chunk, 1)
    if framework == "jax":
        convert = _frameworks.converter(framework, _native.device_name(device))
        step, framework = _writing_results(step, len(sources), convert), None
    elif targets:
        step = _refusing_results(step, len(sources))
    return _native.run_map(step, sources, targets, chunk, device, framework)


def _several(value: Any) -> tuple[Any, ...]:
    if value is None or (isinstance(value, list) and not value):
        return ()
    return tuple(value) if isinstance(value, tuple) or holds_sources(value) else (value,)


def _refusing_results(step: Callable[..., object], input_count: int) -> Callable[..., None]:
    """A step may return its outputs, as ``out=`` does. New arrays in their place are a mistake."""

    def run(*chunks: Any) -> None:
        returned = step(*chunks)
        results = returned if isinstance(returned, tuple | list) else (returned,)
        outs = chunks[input_count:]
        for result in results:
            alike = (type(result) is type(out) and _extent(result) == _extent(out) for out in outs)
            if any(alike) and not any(_frameworks.lies_in(result, out) for out in outs):
                raise ValueError(
                    "the step returned an array that is not one of its outputs. Write into the "
                    "output, as in y[...] = x * 2, and return nothing"
                )

    return run


def _extent(array: Any) -> tuple[tuple[int, ...], int]:
    """Its records and its elements, which axes of length one do not change."""
    return tuple(array.shape[:1]), math.prod(array.shape)


def _writing_results(
    step: Callable[..., object], input_count: int, convert: Callable[[Any], Any]
) -> Callable[..., None]:
    def write(*chunks: _native.Array) -> None:
        results = _several(step(*(convert(chunk) for chunk in chunks[:input_count])))
        outs = chunks[input_count:]
        if len(results) != len(outs):
            raise ValueError(f"the step returned {len(results)} arrays for {len(outs)} outputs")
        for result, out in zip(results, outs, strict=True):
            _native.upload(result, out=out)

    return write
