"""Names for the package's annotations."""

import os
from typing import Any, Literal, TypeAlias

Framework: TypeAlias = Literal["torch", "cupy", "jax", "numpy"]
Route: TypeAlias = Literal["staged", "direct", "registered", "in-place"]
Codec: TypeAlias = Literal["none", "zstd", "gzip", "bitshuffle-lz4"]
Path: TypeAlias = str | os.PathLike[str]
# shuffle_block and shuffle_window, or None for a shuffle of single records.
Blocks: TypeAlias = tuple[int, int] | None
# Each library has its own classes for these, and none of them is a dependency.
DType: TypeAlias = Any
Device: TypeAlias = Any
Stream: TypeAlias = Any
