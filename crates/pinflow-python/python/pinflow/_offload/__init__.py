"""``offload``: inference with a model whose weights stay in host memory."""

from typing import TYPE_CHECKING, Any

from pinflow import _native
from pinflow._types import Device

if TYPE_CHECKING:
    from pinflow._offload.handle import Offload


def offload(
    model: Any, device: Device = None, keep: int | float | str = 0, pack: bool = False
) -> "Offload":
    """Run a ``torch.nn.Module`` on a GPU that cannot hold it.

    The model then acts as if it had been moved to ``device``. Its parameters and buffers stay where
    they are in host memory, and each is fetched just before it is used.

    Args:
        model: The module, on the CPU.
        device: As for `upload`.
        keep: How much of the weights stays on the GPU: bytes, or such as ``"8GiB"``.
        pack: Replace the other weights' host memory by their packed form, as `pack` makes it. They
            then take less memory, and are uploaded faster.

    Returns:
        A handle, with a ``report`` of the fetches and a ``remove`` method. It need not be kept.
    """
    from pinflow._offload.handle import Offload

    name = _native.device_name(device, framework="torch")
    return Offload(model, name, _native.count_bytes(keep), bool(pack))
