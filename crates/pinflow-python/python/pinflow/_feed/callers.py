"""How the calling code takes a loop's first batch, as far as its bytecode shows.

A feed sees the same calls from a training loop as from code that only wants one sample batch. Two
spellings can be recognised: a ``for`` statement, and ``next(iter(feed))``.
"""

import dis
import inspect
import sys
import threading
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple


class ForStatement(NamedTuple):
    """A ``for`` statement or a comprehension, in one call of its function."""

    thread: int
    #: The frame itself would keep the function's variables alive.
    frame_id: int
    code: CodeType
    offsets: frozenset[int]

    def is_running(self) -> bool:
        """False once the program has left the statement, even if it still holds the iterator."""
        frame = sys._current_frames().get(self.thread)
        while frame is not None and not (id(frame) == self.frame_id and frame.f_code is self.code):
            frame = frame.f_back
        return frame is not None and frame.f_lasti in self.offsets


class Caller(NamedTuple):
    statement: ForStatement | None = None
    #: Whether it is ``next(iter(feed))``, which takes one batch and drops the iterator.
    is_peek: bool = False


def caller_in(frame: FrameType | None) -> Caller:
    """``frame`` is the one that is now asking the loop for its first batch."""
    # A loop in a generator, such as tqdm's, goes on only for as long as the generator's caller does.
    while frame is not None and frame.f_code.co_flags & inspect.CO_GENERATOR:
        if _is_call(frame.f_code, frame.f_lasti):
            break
        frame = frame.f_back
    if frame is None:
        return Caller()
    if offsets := _for_offsets(frame.f_code, frame.f_lasti):
        return Caller(ForStatement(threading.get_ident(), id(frame), frame.f_code, offsets))
    return Caller(is_peek=_is_peek(frame.f_code, frame.f_lasti))


def _instructions_up_to(code: CodeType, offset: int) -> list[dis.Instruction]:
    ignored = ("PRECALL", "PUSH_NULL", "EXTENDED_ARG")
    instructions = [each for each in dis.get_instructions(code) if each.opname not in ignored]
    # Python may still point at the prefix of the instruction that it is running.
    is_prefix = dis.opname[code.co_code[offset]] in ("PRECALL", "EXTENDED_ARG")
    return instructions[: sum(each.offset <= offset for each in instructions) + is_prefix]


@lru_cache(maxsize=64)
def _for_offsets(code: CodeType, offset: int) -> frozenset[int]:
    """The bytecode of the ``for`` statement that asks for an item at ``offset``, if one does."""
    run = _instructions_up_to(code, offset)
    if not run or run[-1].opname != "FOR_ITER":
        return frozenset()
    inside = set(range(offset, run[-1].argval))
    # From Python 3.12 on, the body's `except` clauses lie at the end of the function.
    protected: dict[int, list[int]] = {}
    for entry in getattr(dis.Bytecode(code), "exception_entries", ()):
        protected.setdefault(entry.target, []).extend(range(entry.start, entry.end))
    for handler, offsets in protected.items():
        if offsets[0] in inside:
            inside.update([handler, *offsets])
    return frozenset(inside)


@lru_cache(maxsize=64)
def _is_call(code: CodeType, offset: int) -> bool:
    return any(each.opname.startswith("CALL") for each in _instructions_up_to(code, offset)[-1:])


@lru_cache(maxsize=64)
def _is_peek(code: CodeType, offset: int) -> bool:
    run = _instructions_up_to(code, offset)
    if [each.opname in ("CALL", "CALL_FUNCTION") for each in run[-2:]] != [True, True]:
        return False
    # The argument of `iter` is a name, followed by any number of attributes.
    del run[-2:]
    while run and run[-1].opname == "LOAD_ATTR":
        run.pop()
    callees = [each.argval for each in run[-3:-1]]
    return callees == ["next", "iter"]
