from collections.abc import Callable, Sequence
from typing import Any, TypeVar, final, overload

from numpy.typing import NDArray

from pinflow._types import Device, DType, Framework, Path, Stream

__all__ = [
    "VERSION",
    "Array",
    "Recording",
    "Report",
    "Runner",
    "device_name",
    "devices",
    "download",
    "last_report",
    "load",
    "pinned_empty",
    "run_map",
    "set_pinned_budget",
    "shut_down",
    "trim",
    "upload",
]

_Out = TypeVar("_Out")

VERSION: str

@final
class Array:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def device(self) -> str: ...
    def wait(self) -> None: ...
    def __len__(self) -> int: ...
    def __array__(self, dtype: DType = None, copy: bool | None = None) -> NDArray[Any]: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    @property
    def __array_interface__(self) -> dict[str, Any]: ...
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...

@final
class Report:
    @property
    def device(self) -> str: ...
    @property
    def records(self) -> int: ...
    @property
    def seconds(self) -> float: ...
    @property
    def bytes_read(self) -> int: ...
    @property
    def bytes_uploaded(self) -> int: ...
    @property
    def bytes_downloaded(self) -> int: ...
    @property
    def bytes_staged(self) -> int: ...
    @property
    def cache_hits(self) -> int: ...
    @property
    def peak_pinned_bytes(self) -> int: ...
    @property
    def peak_device_bytes(self) -> int: ...
    @property
    def route(self) -> str: ...
    @property
    def reason(self) -> str: ...
    @property
    def bottleneck(self) -> str: ...
    @property
    def advice(self) -> str: ...

@overload
def upload(
    array: Any,
    dtype: DType = None,
    device: Device = None,
    out: None = None,
    stream: Stream = None,
    *,
    framework: None = None,
) -> Array: ...
@overload
def upload(
    array: Any,
    dtype: DType = None,
    device: Device = None,
    out: Any = None,
    stream: Stream = None,
    *,
    framework: Framework | None = None,
) -> Any: ...
@overload
def download(
    x: Any, out: None = None, pinned: bool = False, *, dtype: DType = None, stream: Stream = None
) -> NDArray[Any]: ...
@overload
def download(
    x: Any, out: _Out, pinned: bool = False, *, dtype: DType = None, stream: Stream = None
) -> _Out: ...
def load(
    path: Path | list[Any],
    dtype: DType = None,
    device: Device = None,
    *,
    framework: Framework | None = None,
) -> Any: ...
def pinned_empty(
    shape: int | Sequence[int], dtype: DType = None, device: Device = None
) -> NDArray[Any]: ...
def set_pinned_budget(size: int | float | str) -> None: ...
def last_report() -> Report | None: ...
def device_name(device: Device = None) -> str: ...
def devices() -> dict[str, str]: ...
def trim() -> None: ...

# The rest serves the package itself.

@final
class Recording:
    def __new__(cls, device: Device) -> Recording: ...
    def finish(self) -> bytes: ...

@final
class Runner:
    def __new__(
        cls,
        sources: Sequence[tuple[Any, DType]],
        *,
        batch_size: int,
        drop_last: bool,
        in_order: bool,
        cache: int | float | str,
        device: Device,
        framework: Framework | None,
    ) -> Runner: ...
    @property
    def records(self) -> int: ...
    def visit_all(self, seed: int | None, epoch: int, rank: int, world_size: int) -> None: ...
    def visit(self, indices: NDArray[Any], rank: int, world_size: int) -> None: ...
    def check(self, indices: NDArray[Any]) -> None: ...
    def stop(self) -> None: ...
    def next(self) -> list[Any] | None: ...
    def report(self) -> Report: ...

def run_map(
    step: Callable[..., object],
    inputs: Sequence[tuple[Any, DType]],
    outputs: Sequence[Any],
    chunk: int | None,
    device: Device,
    framework: Framework | None,
) -> Report: ...
def shut_down() -> None: ...
