"""Turning a model's tensors into offloaded ones, and back.

Each tensor changes in place, so ties, and references from outside the model, still hold.
"""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from pinflow import _native
from pinflow._offload import units
from pinflow._offload.mappings import Mappings
from pinflow._offload.tensor import Backing, Offloaded, untraced
from pinflow._offload.window import Window


class Offload:
    """The handle of an offloaded model."""

    def __init__(self, model: Any, device: str, keep: int, pack: bool) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"offload takes a torch.nn.Module, not {type(model).__name__}")
        if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
            raise TypeError("cannot offload TorchScript, whose weights are held outside Python")
        for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
            if reason := _refusal(tensor):
                raise ValueError(f"cannot offload {name}: {reason}")
        self._model = weakref.ref(model)
        self._window = Window(device)
        self._keep = keep
        self._pack = pack
        self._adopted: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        tensors = _tensors(model)
        self._home = tensors[0].device if tensors else torch.device("cpu")
        self._hooks: list[Any] = []
        try:
            self._adopt(tensors + _views_among_attributes(model, tensors))
            self._plan(tensors)
            self._hooks.extend(self._register_hooks(model))
        except BaseException:
            # The caller gets no handle, so it could not call remove().
            self._give_back()
            raise

    @property
    def report(self) -> _native.Report:
        """The fetches so far. Its ``bytes_read`` counts the weights that have been fetched."""
        report: _native.Report = self._window.report
        return report

    def remove(self) -> None:
        """Give the model back where it was, with every change that has been made to it."""
        if self._hooks:
            self._give_back()

    def _register_hooks(self, model: Any) -> Iterator[Any]:
        yield model.register_forward_pre_hook(self._before_pass)
        yield model.register_forward_hook(self._after_pass, always_call=True)
        yield model._register_state_dict_hook(self._with_host_tensors)
        for module in model.modules():
            if module._parameters or module._buffers:
                yield module._register_state_dict_hook(_with_own_host_tensors)

    def _give_back(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._window.plan([], 0)
        self._window.release_assigned(of_all=True)
        model = self._model()
        tensors = [*self._adopted.values(), *(_tensors(model) if model is not None else ())]
        gradients = _take_gradients(tensors)
        for tensor in tensors:
            if self._owns(tensor):
                _restore(tensor)
            elif tensor.device == self._window.device != self._home and not _refusal(tensor):
                tensor.data = tensor.data.to(self._home)
        _give_gradients(gradients)

    def __reduce__(self) -> Any:
        raise RuntimeError(
            "an offloaded model cannot be copied or pickled. Use its state_dict(), or call remove()"
        )

    def _owns(self, tensor: Any) -> bool:
        return isinstance(tensor, Offloaded) and tensor._backing.window is self._window

    def _units(self, tensors: list[Any]) -> list[units.Unit]:
        return list(dict.fromkeys(tensor._backing.unit for tensor in tensors if self._owns(tensor)))

    def _adopt(self, tensors: list[Any]) -> None:
        gradients = _take_gradients(tensors)
        dense = {id(gradient): gradient for _, gradient in gradients if not _refusal(gradient)}
        tensors = [*tensors, *dense.values()]
        homes = [tensor.device for tensor in tensors]
        with torch.inference_mode(False):
            for tensor in tensors:
                if not tensor.is_cpu:
                    with torch.inference_mode(tensor.is_inference()):
                        tensor.data = tensor.data.cpu()
            for tensor, home, (host, unit) in zip(tensors, homes, units.make(tensors), strict=True):
                _replace(tensor, Backing(host, unit, self._window), home)
                self._adopted[id(tensor)] = tensor
            _give_gradients(gradients)

    def _plan(self, tensors: list[Any]) -> None:
        """Plans the fetches of the model's tensors, and pins or packs them."""
        in_order = self._units(tensors)
        if new := dict.fromkeys(unit.storage for unit in in_order if not unit.storage.is_surveyed):
            mappings = Mappings()
            for storage in new:
                storage.survey(mappings, None if self._pack else self._window.gpu)
        self._window.plan(in_order, self._keep)
        if self._pack:
            self._window.pack()

    def _before_pass(self, model: Any, _: Any) -> None:
        """Offloads the CPU tensors that have been added since the last pass."""
        untraced(Offload._refresh)(self, model)

    def _refresh(self, model: Any) -> None:
        with self._window.lock:
            tensors = _tensors(model)
            if new := [
                t for t in tensors if type(t) is not Offloaded and t.is_cpu and not _refusal(t)
            ]:
                self._adopt(new)
            self._window.release_assigned()
            self._plan(tensors)
            self._window.in_pass = True

    def _after_pass(self, *_: Any) -> None:
        untraced(Offload._end_pass)(self)

    def _end_pass(self) -> None:
        self._window.in_pass = False

    def _with_host_tensors(self, _: Any, state: dict[str, Any], prefix: str, __: Any) -> None:
        for name, tensor in state.items():
            # With keep_vars, the model's own tensors are wanted.
            if name.startswith(prefix) and self._owns(tensor) and id(tensor) not in self._adopted:
                state[name] = tensor.values_on_host()


def _with_own_host_tensors(module: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    """The state dict hook of a submodule. It holds no handle, so the submodule can be copied."""
    for name, own in (*module._parameters.items(), *module._buffers.items()):
        tensor = state.get(prefix + name)
        if isinstance(tensor, Offloaded) and tensor is not own:
            state[prefix + name] = tensor.values_on_host()


def _tensors(model: Any) -> list[Any]:
    """Its parameters and buffers, each once, in the order of their modules."""
    own = ((*module._parameters.values(), *module._buffers.values()) for module in model.modules())
    return list({id(t): t for tensors in own for t in tensors if t is not None}.values())


def _views_among_attributes(model: Any, tensors: list[Any]) -> list[Any]:
    """Tensors that the modules hold as plain attributes, and that share a weight's memory."""
    storages = {units.storage_of(tensor) for tensor in tensors if tensor.is_cpu and tensor.numel()}
    values = {id(value): value for module in model.modules() for value in vars(module).values()}
    for tensor in tensors:
        values.pop(id(tensor), None)
    plain = (v for v in values.values() if isinstance(v, torch.Tensor) and not _refusal(v))
    return [value for value in plain if value.is_cpu and units.storage_of(value) in storages]


def _refusal(tensor: Any) -> str | None:
    if isinstance(tensor, Offloaded):
        return "it is offloaded already"
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return f"it is a {type(tensor).__name__}, not a plain tensor"
    if tensor.is_meta:
        return "it is on the meta device, and has no values. Load the weights first"
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return "it is sparse, quantised or nested"
    return None


def _take_gradients(tensors: list[Any]) -> list[tuple[Any, Any]]:
    """Detaches the gradients, which `_exchange` would lose, and pairs each with its tensor."""
    taken = []
    for tensor in tensors:
        if tensor.is_leaf and tensor.grad is not None:
            taken.append((tensor, tensor.grad))
            tensor.grad = None
    return taken


def _give_gradients(taken: list[tuple[Any, Any]]) -> None:
    for tensor, gradient in taken:
        tensor.grad = gradient.to(tensor.device)


def _exchange(first: Any, second: Any) -> None:
    """Like ``torch.utils.swap_tensors``, which refuses a tensor that has views or weak references."""
    first.__class__, second.__class__ = second.__class__, first.__class__
    torch._C._swap_tensor_impl(first, second)


def _replace(tensor: Any, backing: Backing, home: Any) -> None:
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    other = Offloaded(backing, tensor.is_floating_point() or tensor.is_complex())
    del other._backing
    requires_grad = tensor.requires_grad
    _exchange(tensor, other)
    backing.unit.watch(other)
    vars(tensor).update(_backing=backing, _original=(other, home), _is_param=is_parameter)
    if tensor.requires_grad:
        tensor.register_hook(_refuse_gradient)
    tensor.requires_grad_(requires_grad)


def _restore(tensor: Any) -> None:
    host, unit, _ = tensor._backing
    unit.release()
    original, home = vars(tensor).pop("_original", None) or (
        tensor._like(host.detach()),
        host.device,
    )
    if torch._C._is_alias_of(original, host):
        with torch.inference_mode(original.is_inference()):
            original.data = unit.storage.theirs(host)
    if isinstance(original, torch.nn.Parameter):
        with torch.inference_mode(original.is_inference()):
            original.requires_grad_(tensor.requires_grad)
    _exchange(tensor, original)
    # An autograd graph from an earlier pass may still use the wrapper.
    original._backing = vars(tensor).pop("_backing")
    vars(tensor).pop("_is_param", None)
    if home != tensor.device:
        tensor.data = tensor.data.to(home)


def _refuse_gradient(_: Any) -> None:
    raise RuntimeError(
        "offloaded weights cannot be trained. Freeze them with requires_grad_(False), or call "
        "remove() on the handle of offload first"
    )
