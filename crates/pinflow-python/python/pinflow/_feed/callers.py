"""How the calling code takes a loop's first batch, as far as its bytecode shows.

A feed sees the same calls from a training loop as from code that only wants one sample batch. The
two common spellings can be recognised. Any other is `Use.UNKNOWN`.
"""

import dis
import enum
from functools import lru_cache
from types import CodeType, FrameType


class Use(enum.Enum):
    #: A ``for`` statement or a comprehension, which goes on until it drops the iterator.
    FOR = enum.auto()
    #: ``next(iter(feed))``, which takes one batch and drops the iterator.
    PEEK = enum.auto()
    UNKNOWN = enum.auto()


def use_by(frame: FrameType | None) -> Use:
    """``frame`` is the one that is now asking the loop for its first batch."""
    return Use.UNKNOWN if frame is None else _use_at(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=64)
def _use_at(code: CodeType, offset: int) -> Use:
    ignored = ("PRECALL", "PUSH_NULL", "EXTENDED_ARG")
    # Python 3.11 may make a call from the PRECALL that comes before its CALL.
    instructions = [each for each in dis.get_instructions(code) if each.opname not in ignored]
    is_precall = dis.opname[code.co_code[offset]] == "PRECALL"
    run = instructions[: sum(each.offset <= offset for each in instructions) + is_precall]
    if run and run[-1].opname == "FOR_ITER":
        return Use.FOR
    if [each.opname in ("CALL", "CALL_FUNCTION") for each in run[-2:]] != [True, True]:
        return Use.UNKNOWN
    # The argument of `iter` is a name, followed by any number of attributes.
    del run[-2:]
    while run and run[-1].opname == "LOAD_ATTR":
        run.pop()
    callees = [each.argval for each in run[-3:-1]]
    return Use.PEEK if callees == ["next", "iter"] else Use.UNKNOWN
