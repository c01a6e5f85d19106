"""JAX, whose arrays never change and whose streams are hidden."""

import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import jax
import jax.numpy as jnp

from pinflow._frameworks.base import Library, Shape, numpy_type

_NARROWED = {"float64": "float32", "int64": "int32", "uint64": "uint32", "complex128": "complex64"}


class Jax(Library):
    name = "jax"
    allocates = "after waiting"

    def takes(self, api: str) -> bool:
        return bool(_local_devices("cpu" if api == "host" else "cuda"))

    def device_name(self, device: object) -> str | None:
        if not isinstance(device, jax.Device):
            return None
        return "host" if device.platform == "cpu" else f"cuda:{device.local_hardware_id}"

    def current_gpu(self) -> int:
        gpus = _local_devices("cuda")
        default = jax.config.jax_default_device
        return int((default if default in gpus else gpus[0]).local_hardware_id) if gpus else 0

    def process_group(self) -> tuple[int, int] | None:
        joined = getattr(jax.distributed, "is_initialized", bool)()
        return (jax.process_index(), jax.process_count()) if joined else None

    def element_type(self, dtype: str, asked: bool) -> str:
        narrow = _NARROWED.get(dtype)
        if narrow is None or jax.dtypes.canonicalize_dtype(dtype) == dtype:
            return dtype
        problem = f"JAX holds no {dtype} unless jax_enable_x64 is set"
        if asked or dtype == "complex128":
            raise TypeError(f"{problem}. Set it, or use {narrow}")
        warnings.warn(
            f'{problem}, so the data becomes {narrow}. Set it, or give dtype="{narrow}"',
            RuntimeWarning,
            stacklevel=2,
        )
        return narrow

    def allocate(self, shape: Shape, dtype: str, gpu: int | None) -> tuple[Any, int]:
        devices = _local_devices("cpu" if gpu is None else "cuda")
        device = next((d for d in devices if gpu in (None, d.local_hardware_id)), None)
        if device is None:
            raise ValueError(f"JAX does not use cuda:{gpu} in this process")
        try:
            with jax.ensure_compile_time_eval(), jax.default_device(device):
                array = jnp.zeros(shape, numpy_type(dtype), device=device).block_until_ready()
        except RuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise MemoryError(str(error)) from error
        return array, array.unsafe_buffer_pointer()

    def holds_memory(self, gpu: int) -> bool:
        # Any public query would start JAX, which then allocates its memory pool.
        bridge = sys.modules.get("jax._src.xla_bridge")
        has_started = getattr(bridge, "backends_are_initialized", bool)()
        return has_started and any(d.local_hardware_id == gpu for d in _local_devices("cuda"))

    def share(self, array: Any) -> Any:
        return jax.dlpack.from_dlpack(array)

    def owns(self, value: object) -> bool:
        return isinstance(value, jax.Array)

    def thread_state(self) -> Callable[[ExitStack], object]:
        device = jax.config.jax_default_device
        is_wide = jax.dtypes.canonicalize_dtype("int64") == "int64"

        def enter(stack: ExitStack) -> None:
            stack.enter_context(jax.default_device(device))
            if hasattr(jax, "enable_x64"):
                stack.enter_context(jax.enable_x64(is_wide))

        return enter

    def is_mutable(self) -> bool:
        return False


def _local_devices(backend: str) -> list[Any]:
    try:
        return list(jax.local_devices(backend=backend))
    except RuntimeError:
        return []


LIBRARY = Jax()
