"""Names for the package's annotations."""

import os
from typing import Any, Literal, Protocol, TypeAlias


class TorchDevice(Protocol):
    """A ``torch.device``."""

    @property
    def type(self) -> str: ...


Device: TypeAlias = str | int | TorchDevice | None
Framework: TypeAlias = Literal["torch", "cupy", "jax", "numpy"]
Path: TypeAlias = str | os.PathLike[str]
# Each library has its own classes for these, and none of them is a dependency.
DType: TypeAlias = Any
Stream: TypeAlias = Any
