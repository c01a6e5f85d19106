"""A tensor that acts as if it were on the device, while its values stay on the host.

Every operation on it arrives in `__torch_dispatch__`, whichever module makes it. A view is taken on
the host, and stays such a tensor. Anything else runs on a fetched copy, and what it writes is copied
back.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch

from pinflow import _native
from pinflow._offload import units
from pinflow._offload.storage import view_over
from pinflow._offload.units import Unit
from pinflow._offload.window import Window

_aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_CAN_ASSIGN = _aten._has_compatible_shallow_copy_type.default
# In inference mode a composite operation arrives whole. Its parts still need these stages of
# PyTorch's dispatcher, which are off inside __torch_dispatch__.
_KEYS_FOR_COMPOSITES = [
    getattr(torch._C.DispatchKey, name) for name in ("ADInplaceOrView", "Conjugate", "Negative")
]
_UNTRACED: dict[Callable[..., Any], Callable[..., Any]] = {}


class Backing(NamedTuple):
    """Where an offloaded tensor's values are."""

    #: Its memory may be read or written only inside `values`.
    host: Any
    unit: Unit
    window: Window

    @contextlib.contextmanager
    def values(self) -> Iterator[Any]:
        with self.window.on_host(self.unit):
            yield self.host


class Offloaded(torch.Tensor):  # type: ignore[misc]
    _backing: Backing

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, backing: Backing, requires_grad: bool = False) -> "Offloaded":
        host = backing.host
        tensor: Offloaded = torch.Tensor._make_wrapper_subclass(
            cls,
            host.shape,
            host.stride(),
            host.storage_offset(),
            dtype=host.dtype,
            device=backing.window.device,
            requires_grad=requires_grad,
        )
        torch._C._set_conj(tensor, host.is_conj())
        torch._C._set_neg(tensor, host.is_neg())
        # C++ code that takes its address would otherwise get a null pointer.
        torch._C._set_throw_on_mutable_data_ptr(tensor)
        tensor._backing = backing
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return untraced(_dispatch)(func, args, kwargs or {})

    def values_on_host(self) -> Any:
        """A plain tensor over its host memory. Edits to it take effect."""
        _, unit, window = self._backing
        with self._backing.values() as host:
            window.drop(unit)
            return unit.alias(host)

    @property
    def data(self) -> Any:
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, value: Any) -> None:
        window = self._backing.window
        if value.device != window.device:
            raise RuntimeError(
                f"an offloaded weight acts as if on {window.device}, and cannot move to "
                f"{value.device}. Call remove() on the handle of offload first"
            )
        if isinstance(value, Offloaded):
            backing = value._backing
        else:
            given = value.detach().cpu()
            backing = Backing(*units.make([given])[0], window)
            backing.unit.watch(given)
            # Otherwise the old values would stay in memory until the next pass.
            window.plan([], 0)
            window.release_assigned()
            if not value.is_cpu and value.numel():
                window.assigned.add(backing.unit, value, backing.host)
            if _is_packed(self):
                _native.trim()
        with torch.inference_mode(self.is_inference()):
            torch.Tensor.data.__set__(self, Offloaded(backing))
        self._backing = backing
        if original := vars(self).get("_original"):
            original[0].data = backing.host

    # The wrapper's own storage has a null address. A plain tensor or a kernel that read from it
    # would crash the process, so every way to that storage raises.

    def data_ptr(self) -> int:
        raise RuntimeError(
            "an offloaded weight has no fixed address. Give a custom kernel its .clone(), or "
            "register the kernel with torch.library"
        )

    const_data_ptr = data_ptr

    def untyped_storage(self) -> Any:
        raise _cannot_share()

    def __dlpack__(self, **_: Any) -> Any:
        raise _cannot_share()

    def is_shared(self) -> bool:
        return False

    def share_memory_(self) -> Any:
        raise RuntimeError(
            "an offloaded weight cannot be shared with another process. Call remove() first"
        )

    def numpy(self, *, force: bool = False) -> Any:
        if not (force or self.is_cpu):
            raise TypeError("an offloaded weight acts as if on the GPU: use .cpu().numpy()")
        values = self.values_on_host().numpy(force=True)
        values.flags.writeable = False
        return values

    def tolist(self) -> Any:
        with self._backing.values() as host:
            return host.tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._like(self.detach().clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._like(self.values_on_host()).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        with self._backing.values() as host:
            return f"{host!r}, offloaded from {self.device}"

    def _like(self, plain: Any) -> Any:
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(plain, self.requires_grad) if is_parameter else plain


def _cannot_share() -> RuntimeError:
    return RuntimeError(
        "an offloaded weight has no fixed address, so it cannot share its memory. Use its .clone()"
    )


def _check_data_assignment(tensor: Any, data: Any) -> Any:
    """PyTorch asks this before ``tensor.data = data``, which reaches no method of ``data``."""
    if isinstance(data, Offloaded) and not isinstance(tensor, Offloaded):
        raise _cannot_share()
    with torch._C.DisableTorchFunction():
        return _CAN_ASSIGN._op_dk(_COMPOSITE, tensor, data)


# Only calls that involve a `__torch_dispatch__` have this key, so plain tensors never come here.
_KERNELS = torch.library.Library("aten", "IMPL")
_KERNELS.impl(_CAN_ASSIGN, _check_data_assignment, "PythonTLSSnapshot")


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """``function``, hidden from ``torch.compile`` if that is in use. Importing it takes seconds."""
    if "torch._dynamo" not in sys.modules:
        return function
    if function not in _UNTRACED:
        _UNTRACED[function] = torch.compiler.disable(function)
    return _UNTRACED[function]


def _dispatch(func: Any, args: Any, kwargs: Any) -> Any:
    return _runner(func)(func, args, kwargs)


@cache
def _runner(func: Any) -> Callable[[Any, Any, Any], Any]:
    if func is _aten.record_stream.default:
        return lambda *_: None
    if func is _aten.copy_.default:
        return _copy_into
    if func is _aten._to_copy.default:
        return _copy_of
    if torch.Tag.inplace_view in func.tags:
        return _reshape_in_place
    # A composite operation, such as reshape, decides for itself whether to copy.
    is_view = func.is_view and not func.has_kernel_for_dispatch_key(_COMPOSITE)
    return _view if is_view else _compute


def _map(change: Callable[[Any], Any], value: Any) -> Any:
    """Changes the tensors in an operation's arguments or results."""
    if type(value) in (list, tuple):
        return type(value)([_map(change, part) for part in value])
    if type(value) is dict:
        return {name: _map(change, part) for name, part in value.items()}
    return change(value) if isinstance(value, torch.Tensor) else value


def _offloaded_in(value: Any) -> list[Offloaded]:
    tensors: list[Any] = []
    _map(tensors.append, value)
    return [tensor for tensor in tensors if isinstance(tensor, Offloaded)]


def _values(tensor: Any) -> contextlib.AbstractContextManager[Any]:
    is_offloaded = isinstance(tensor, Offloaded)
    return tensor._backing.values() if is_offloaded else contextlib.nullcontext(tensor)


def _is_packed(tensor: Offloaded) -> bool:
    return tensor._backing.unit.packed is not None


def _view_of(base: Offloaded, host: Any) -> Offloaded:
    with torch.inference_mode(base.is_inference()):
        return Offloaded(base._backing._replace(host=host))


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    base = args[0]
    if not isinstance(base, Offloaded):
        return _compute(func, args, kwargs)
    return _map(lambda host: _view_of(base, host), func(base._backing.host, *args[1:], **kwargs))


def _reshape_in_place(func: Any, args: Any, kwargs: Any) -> Any:
    raise RuntimeError(
        f"{func} would change the shape or memory of an offloaded weight in place. Assign to its "
        ".data instead, or call remove() first"
    )


def _copy_into(func: Any, args: Any, kwargs: Any) -> Any:
    to, source = args[:2]
    if not isinstance(to, Offloaded):
        if not to.is_cpu or _is_packed(source):
            return _compute(func, args, kwargs)
        with _values(source) as values:
            return to.copy_(values)
    with _values(to) as host, _values(source) as values:
        to._backing.window.drop(to._backing.unit)
        host.copy_(values)
    return to


def _copy_of(func: Any, args: Any, kwargs: Any) -> Any:
    if kwargs.get("device") == torch.device("cpu") and not _is_packed(args[0]):
        with _values(args[0]) as host:
            return func(host, **kwargs)
    # Autocast's cache would keep each weight's cast on the GPU. Autocast restores the setting when
    # its block ends.
    is_autocasting = torch.autocast_increment_nesting() > 1
    torch.autocast_decrement_nesting()
    if is_autocasting:
        torch.set_autocast_cache_enabled(False)
    return _compute(func, args, kwargs)


def _compute(func: Any, args: Any, kwargs: Any) -> Any:
    written = _written(func, args, kwargs)
    if not written:
        return _Call(args, kwargs).run(func)
    with written[0]._backing.window.lock:
        call = _Call(args, kwargs)
        try:
            result = call.run(func)
            for tensor in written:
                call.write_back(tensor)
        except BaseException:
            for tensor in written:
                tensor._backing.window.drop(tensor._backing.unit)
            raise
        return result


@cache
def _arguments(func: Any) -> tuple[list[str], list[str]]:
    """The names of all its arguments, and of those that it may write."""
    declared = func._schema.arguments
    # The batch norms do not declare that they write their statistics.
    return [argument.name for argument in declared], [
        argument.name
        for argument in declared
        if (argument.alias_info and argument.alias_info.is_write)
        or argument.name in ("running_mean", "running_var")
    ]


def _written(func: Any, args: Any, kwargs: Any) -> list[Offloaded]:
    names, writable = _arguments(func)
    if not writable:
        return []
    given = dict(zip(names, args, strict=False)) | kwargs
    is_training = all(given.get(flag, True) for flag in ("training", "use_input_stats"))
    is_training = is_training and "no_training" not in func.name()
    chosen = (name for name in writable if is_training or not name.startswith("running_"))
    return _offloaded_in([given.get(name) for name in chosen])


class _Call:
    """One operation, with fetched copies in the place of its offloaded arguments."""

    def __init__(self, args: Any, kwargs: Any) -> None:
        self._arguments = args, kwargs
        self._tensors = _offloaded_in(self._arguments)
        self._blocks: dict[Unit, Any] = {}
        for window in dict.fromkeys(tensor._backing.window for tensor in self._tensors):
            own = (tensor._backing for tensor in self._tensors if tensor._backing.window is window)
            needed = list(dict.fromkeys(backing.unit for backing in own))
            self._blocks.update(zip(needed, window.fetch(needed), strict=True))
        self._views = {id(tensor): self._view(tensor) for tensor in self._tensors}

    def _view(self, tensor: Offloaded) -> Any:
        host, unit, _ = tensor._backing
        if not tensor.requires_grad:
            return unit.view(self._blocks[unit], host)
        # matmul picks its kernel, and so its rounding, by this flag.
        with torch.inference_mode(tensor.is_inference()):
            return unit.view(self._blocks[unit], host).requires_grad_()

    def run(self, func: Any) -> Any:
        args, kwargs = _map(lambda tensor: self._views.get(id(tensor), tensor), self._arguments)
        with contextlib.ExitStack() as stack:
            for key in _KEYS_FOR_COMPOSITES if torch.is_inference_mode_enabled() else ():
                stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
            result = func(*args, **kwargs)
        return _map(self._detached_from_block, result)

    def _detached_from_block(self, result: Any) -> Any:
        """The result, or an offloaded tensor if it is a view of a block."""
        for tensor in self._tensors:
            if result is self._views[id(tensor)]:
                return tensor
        for tensor in self._tensors:
            host, unit, _ = tensor._backing
            if result.layout == torch.strided and torch._C._is_alias_of(result, self._blocks[unit]):
                offset = unit.start // result.element_size()
                return _view_of(tensor, view_over(host.untyped_storage(), result, offset))
        return result

    def write_back(self, tensor: Offloaded) -> None:
        host, unit, window = tensor._backing
        view = self._views[id(tensor)]
        if view.shape != host.shape:
            raise RuntimeError("an offloaded weight cannot be resized. Assign to its .data instead")
        with tensor._backing.values():
            host.copy_(view)
        window.note_written(unit)
