"""What a step's signature and code say about how it treats its outputs."""

import dis
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from pinflow._numbers import is_instance

_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def takes_outputs(step: Callable[..., object], inputs: int, outputs: int) -> bool | None:
    """Whether it is ``step(*ins, *outs)``, as opposed to ``step(*ins)``. None if it does not say."""
    if isinstance(step, np.ufunc):
        return True
    is_model = is_instance(step, "torch.nn", "Module")
    try:
        signature = inspect.signature(_forward(step))
    except (TypeError, ValueError):
        return False if is_model else None
    if not _binds(signature, inputs):
        return True
    if not _binds(signature, inputs + outputs):
        return False
    parameters = list(signature.parameters.values())
    optional = parameters[inputs : inputs + outputs]
    # In step(x, scale=2) or a model's forward(x, mask=None), the second is no place for an output.
    if is_model:
        return bool(optional) and optional[0].name in ("out", "output")
    if parameters[0].kind is parameters[0].VAR_POSITIONAL:
        return None
    return all(each.default is None or each.default is each.empty for each in optional)


def _forward(step: Any) -> Any:
    return step.forward if is_instance(step, "torch.nn", "Module") else step


def _binds(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


def ignores(step: Any, position: int) -> bool:
    """Whether its code proves that it never uses the argument at ``position``.

    That is so if it never names the parameter, or first names it to give it another value.
    """
    step = _forward(step)
    if inspect.ismethod(step):
        return ignores(step.__func__, position + 1)
    if isinstance(step, functools.partial):
        return ignores(step.func, position + len(step.args))
    code = getattr(inspect.unwrap(step), "__code__", None)
    if code is None or position >= code.co_argcount:
        return False
    name = code.co_varnames[position]
    if name in code.co_cellvars or {"locals", "vars", "eval", "exec"} & {*code.co_names}:
        return False
    is_certain = True
    for instruction in dis.get_instructions(code):
        # From Python 3.13, one instruction may load or store two variables.
        names = (
            instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
        )
        if "_FAST" in instruction.opname and name in names:
            actions = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE")]
            if len(actions) != len(names) or actions[names.index(name)] == "LOAD":
                return False
            if is_certain and not getattr(code, "co_exceptiontable", None):
                return True
        is_certain = is_certain and instruction.opcode not in _JUMPS
    return True
