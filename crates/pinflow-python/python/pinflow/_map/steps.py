"""The two forms of step. Each takes a chunk of every array, and gives a chunk of every output."""

import math
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from pinflow import _frameworks, _native
from pinflow._map import signatures

_HOW_TO_WRITE = (
    "Write into the output, as in y[...] = x * 2, or let the step take only the inputs and return "
    "the outputs"
)


def _listed(returned: object) -> list[Any]:
    values = returned if isinstance(returned, tuple | list) else [returned]
    return [value for value in values if value is not None]


class Returning:
    """``step(*ins)``, which returns its outputs."""

    def __init__(self, step: Callable[..., object], outputs: int) -> None:
        self._step = step
        self._outputs = outputs
        #: The results of the first chunk, which is stepped early to learn the outputs' layouts.
        self._first: list[Any] | None = None

    def step_first(self, chunks: list[Any]) -> list[Any]:
        self._first = self(*chunks)
        return self._first

    def __call__(self, *chunks: Any) -> list[Any]:
        first, self._first = self._first, None
        results = _listed(self._step(*chunks)) if first is None else first
        if len(results) != self._outputs:
            raise ValueError(f"the step returned {len(results)} arrays for {self._outputs} outputs")
        return results

    def finish(self) -> None:
        pass


class Writing:
    """``step(*ins, *outs)``, which writes into outputs that start as zeros."""

    def __init__(self, step: Callable[..., object], inputs: int, outputs: int) -> None:
        self._step = step
        self._inputs = inputs
        self.calls_returned = 0
        #: For each output with no known write so far, whether it may have been written with zeros.
        self._unwritten = dict.fromkeys(range(outputs), False)
        #: Weak references to the last chunk's results that are not outputs, with their types' names.
        self._extras: list[tuple[Callable[[], object], str]] = []
        #: The type's name of the first such result that nothing kept.
        self._lost: str | None = None

    def __call__(self, *chunks: Any) -> list[Any]:
        self._note_lost_results()
        outs = list(chunks[self._inputs :])
        versions = {index: _version(outs[index]) for index in self._unwritten}
        returned = self._step(*chunks)
        self.calls_returned += 1
        for result in _listed(returned):
            self._check_result(result, outs)
        for index, before in versions.items():
            self._look_for_write(index, outs[index], before)
        return outs

    def _check_result(self, result: Any, outs: list[Any]) -> None:
        """A step may return its outputs, as ``out=`` does. New arrays in their place are a mistake."""
        if any(result is out or _native.overlap(result, out) for out in outs):
            return
        if hasattr(result, "shape") and any(_extent(result) == _extent(out) for out in outs):
            if not math.prod(result.shape):
                return
            raise ValueError(
                f"the step returned an array that is not one of its outputs. {_HOW_TO_WRITE}"
            )
        try:
            self._extras.append((weakref.ref(result), type(result).__name__))
        except TypeError:
            self._lost = self._lost or type(result).__name__

    def _note_lost_results(self) -> None:
        """A result that the program still holds, such as a running total, is not lost."""
        lost = (name for alive, name in self._extras if alive() is None)
        self._lost = self._lost or next(lost, None)
        self._extras.clear()

    def _look_for_write(self, index: int, out: Any, version: int | None) -> None:
        if isinstance(out, _native.Array) and not out._was_exported:
            if not out.size:
                del self._unwritten[index]
        elif _version(out) != version or not math.prod(out.shape) or not _native.is_zero(out):
            del self._unwritten[index]
        else:
            self._unwritten[index] = True
        # Failing now leaves an output that is also an input unchanged.
        is_unwritten_at_first = self.calls_returned == 1 and index in self._unwritten
        if is_unwritten_at_first and signatures.ignores(self._step, self._inputs + index):
            raise _unwritten(index)

    def finish(self) -> None:
        """Checks the whole job's writes, before any file is replaced."""
        self._note_lost_results()
        for index, may_be_written in self._unwritten.items() if self.calls_returned else ():
            if not may_be_written:
                raise _unwritten(index)
            _warn(f"output {index} is all zeros, and the step may never have written it")
        if self._lost:
            _warn(f"the step returned a value of type {self._lost}, which went to no output")


def _version(array: Any) -> int | None:
    if isinstance(array, _native.Array):
        return array._version
    library = _frameworks.owner(array)
    return library.version(array) if library else None


def _extent(array: Any) -> tuple[tuple[int, ...], int]:
    """Its numbers of records and of elements. Extra axes of length one change neither."""
    return tuple(array.shape[:1]), math.prod(array.shape)


def _unwritten(index: int) -> ValueError:
    return ValueError(f"the step did not write output {index}. {_HOW_TO_WRITE}")


def _warn(problem: str) -> None:
    warnings.warn(problem, RuntimeWarning, stacklevel=5)
