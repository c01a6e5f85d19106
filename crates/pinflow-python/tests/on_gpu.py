"""What the tests on a CUDA GPU share. Importing it skips them where there is none."""

import numpy as np
import pytest

from support import DEVICE

if not DEVICE.startswith("cuda"):
    pytest.skip(f"needs a CUDA device, and this is {DEVICE}", allow_module_level=True)

torch, cupy, jax = map(pytest.importorskip, ["torch", "cupy", "jax"])

CYCLES_PER_MS = 2_000_000
# Each record holds its own number.
RECORDS = np.repeat(np.arange(500, dtype=np.float32)[:, None], 1 << 16, axis=1)


def stall(milliseconds, stream=None):
    """Holds up a PyTorch or CuPy stream; by default PyTorch's current one."""
    if hasattr(stream, "ptr"):
        stream = torch.cuda.ExternalStream(stream.ptr)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(int(milliseconds * CYCLES_PER_MS))


@pytest.fixture(autouse=True)
def idle_device():
    # Loading a kernel waits for the device, so those that run beside a stall are loaded first.
    stall(0)
    torch.zeros(4, device="cuda").fill_(1).clone().mean()
    cupy.zeros(4, "f4").fill(1)
    yield
    torch.cuda.synchronize()
