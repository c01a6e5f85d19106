"""Transfers that return at once."""

from collections.abc import Generator
from typing import Any

from pinflow import _native, _stores
from pinflow._types import Device, DType, Framework


class Pending:
    """A transfer that is under way. If it is dropped, the transfer still runs to its end."""

    def __init__(self, job: _native.Job) -> None:
        self._job = job

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        return self._job.done()

    def wait(self) -> Any:
        """The result, which is ready for the current stream. It raises what the transfer raised."""
        if _stores.holds_h5py():
            _stores.serve(self._job.join)
        result, report = self._job.result()
        if report is not None:
            report._keep()
        return result

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        if not self.done():
            yield from asyncio.get_running_loop().run_in_executor(None, self._job.join).__await__()
        return self.wait()


def start_upload(
    array: Any,
    dtype: DType = None,
    device: Device = None,
    out: Any = None,
    *,
    framework: Framework | None = None,
) -> Pending:
    """Like `upload`, in the background.

    ``array`` is read until the transfer is done, so leave it unchanged until then. ``out`` has to be
    contiguous. It is written behind the work that is in the current stream now, and may be used
    again once the transfer is done.
    """
    return Pending(_native.start_upload(array, dtype, device, out, framework))


def start_download(
    x: Any,
    out: Any = None,
    pinned: bool = False,
    *,
    dtype: DType = None,
    framework: Framework | None = None,
) -> Pending:
    """Like `download`, in the background.

    ``x`` may change as soon as the call returns, because it is first copied on the GPU, in the
    current stream. Where there is no room for that, the call waits for the download instead.
    ``out`` may be used once the transfer is done.
    """
    return Pending(_native.start_download(x, out, pinned, dtype, framework))
