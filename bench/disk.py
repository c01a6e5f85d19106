"""The disk's own rates, from all cores and past the page cache."""

import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measuring import CORES, time_once, time_only
from results import MIB, Measurement

BLOCK = 8 * MIB


def evict(path: Path) -> None:
    """Writes a file to the disk, and drops it from the page cache."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_read(path: Path) -> Measurement:
    size = path.stat().st_size
    with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
        read = _on_all_cores(size, lambda block, at: os.preadv(file.fileno(), [block], at))
        return time_only(time_once(read, size)[0])


def measure_synced_write(path: Path, size: int) -> Measurement:
    """Writes random bytes to a new file, waits for the disk, and deletes the file."""
    size = -(-size // BLOCK) * BLOCK
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT), "wb", buffering=0) as file:
        write = _on_all_cores(size, lambda block, at: os.pwrite(file.fileno(), block, at))

        def write_and_sync() -> None:
            os.posix_fallocate(file.fileno(), 0, size)
            write()
            os.fsync(file.fileno())

        measurement = time_once(write_and_sync, size)[0]
    path.unlink()
    return time_only(measurement)


def _on_all_cores(size: int, move: Callable[[mmap.mmap, int], int]) -> Callable[[], None]:
    """A job that calls ``move`` with an aligned block of random bytes and each block's offset."""
    contents = os.urandom(BLOCK)
    blocks = [mmap.mmap(-1, BLOCK) for _ in range(CORES)]
    for block in blocks:
        block.write(contents)

    def share(core: int) -> int:
        return sum(move(blocks[core], at) for at in range(core * BLOCK, size, CORES * BLOCK))

    def job() -> None:
        with ThreadPoolExecutor(CORES) as pool:
            moved = sum(pool.map(share, range(CORES)))
        if moved != size:
            raise OSError(f"the disk moved {moved} bytes of {size}")

    return job
