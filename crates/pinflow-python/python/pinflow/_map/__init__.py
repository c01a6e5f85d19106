"""``map``: any amount of data through a step on the device."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pinflow import _native, _stores
from pinflow._arguments import holds_sources, is_path, whole_number, write_options
from pinflow._map import overlap, signatures
from pinflow._map.steps import Returning, Writing
from pinflow._sources import Sources, leaves
from pinflow._types import Codec, Device, DType, Framework


def map(
    step: Callable[..., object],
    inputs: Any,
    outputs: Any,
    chunk: int | None = None,
    device: Device = None,
    *,
    dtype: DType = None,
    framework: Framework | None = None,
    axis: int = 0,
    halo: int = 0,
    sync: bool = True,
    file_chunks: Sequence[int] | None = None,
    codec: Codec | None = None,
) -> _native.Report:
    """Stream data through ``step``, with reading, both transfers and the kernels overlapped.

    Args:
        step: Called on this thread with each chunk on the device in turn. Either it is
            ``step(*ins)`` and returns the outputs, or it is ``step(*ins, *outs)`` and writes into
            outputs that start as zeros. JAX has only the first form.
        inputs: An array, a path, or an h5py or Zarr array; or a list or tuple of those.
        outputs: The same, to write to, or None. All have as many records as the inputs. A path gets
            the shape and type that the step returns, or else those of the first input on the
            device. It appears whole or not at all.
        chunk: The records in a chunk. By default a chunk is some megabytes.
        device: As for `upload`.
        dtype: Convert the inputs on the way in. A tuple gives a type, or None, for each. One type
            serves several inputs only if they are stored alike, or are all floats.
        framework: ``"torch"``, ``"cupy"``, ``"jax"`` or ``"numpy"``, to get that library's arrays.
        axis: The axis along which every input and output is cut. Chunks keep the order of the axes.
        halo: Give the step this many more records on each side, as far as the array goes. It makes
            results for them too, which are dropped. A filter that reaches no further then equals
            the filter over the whole.
        sync: Wait until output files are on the disk.
        file_chunks: The shape of the chunks of output files in HDF5 or Zarr.
        codec: Their compression, as for `save`.

    Returns:
        What the job did, once the outputs are complete.
    """
    if not callable(step):
        raise TypeError(f"step should be a function, not {type(step).__name__}")
    if chunk is not None:
        chunk = whole_number("chunk", chunk, 1)
    axis = operator.index(axis)
    targets = _several(outputs)
    nested = tuple(overlap.safe_to_read(value, targets) for value in _several(inputs))
    sources = Sources(nested, dtype).opened
    overlap.check(list(zip(leaves(nested), sources, strict=True)), targets, axis)
    job = _native.Map(
        sources,
        overlap.mapped_files(leaves(nested)),
        targets,
        axis=axis,
        halo=whole_number("halo", halo, 0),
        device=device,
        framework=framework,
        options=write_options(sync, file_chunks, codec),
    )

    if not targets:
        writes: bool | None = True
    else:
        writes = framework != "jax" and signatures.takes_outputs(step, len(sources), len(targets))
    if writes is not False:
        writing = Writing(step, len(sources), len(targets))
        try:
            return _run(job, writing, chunk, None)
        except TypeError:
            # A wrapper, or a function in C, has no signature to read. A TypeError from its first
            # call means that it does not take the outputs.
            if writes or writing.calls_returned:
                raise

    returning = Returning(step, len(targets))
    records, chunks = job.first_chunks(chunk)
    if not records and not any(is_path(target) for target in targets):
        return _run(job, returning, chunk, None)
    return _run(job, returning, records or None, returning.step_first(chunks))


def _run(
    job: _native.Map, step: Writing | Returning, chunk: int | None, results: list[Any] | None
) -> _native.Report:
    if not _stores.holds_h5py():
        return job.run(step, step.finish, chunk, results)

    def served(*chunks: Any) -> list[Any]:
        return _stores.on_server(partial(step, *chunks))

    report = _stores.serve(partial(job.run, served, step.finish, chunk, results))
    report._keep()
    return report


def _several(value: Any) -> tuple[Any, ...]:
    if value is None or (isinstance(value, list) and not value):
        return ()
    return tuple(value) if isinstance(value, tuple) or holds_sources(value) else (value,)
