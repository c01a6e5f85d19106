"""What the runner gives a part: the settings, the earlier rows, and a log for its own rows."""

import gc
import pickle
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from results import MIB, Measurement, Row, find_row
from turns import Turns

# The table of a measurement that another process of the same part shows as a peer.
FOR_LATER = "for later"
BASELINE = "baseline build"


@dataclass
class Settings:
    has_gpu: bool
    quick: bool
    #: The `pinflow` command.
    command: Path
    #: libpinflow.so.
    library: Path
    #: A folder with another build's command, as bin/pinflow, and its Python package.
    baseline: Path | None
    #: A safetensors file with a real model's bfloat16 weights.
    weights: Path | None

    @property
    def size(self) -> int:
        """The bytes of one job."""
        return (16 if not self.has_gpu else 64 if self.quick else 1024) * MIB

    @property
    def is_full_size(self) -> bool:
        return self.has_gpu and not self.quick

    @property
    def baseline_command(self) -> Path | None:
        return self.baseline and self.baseline / "bin" / "pinflow"

    def runs(self, full: int) -> int:
        return full if self.is_full_size else 1

    def device(self, api: str) -> str:
        """Without a GPU, the host stands in for both APIs."""
        return api.lower() if self.has_gpu else "host"


@dataclass
class Context:
    settings: Settings
    #: The rows of the parts that have ended.
    earlier: list[Row]
    #: An empty folder, which is deleted when the part ends.
    folder: Path
    #: Rows and failures are appended as they come, so that they survive a crash or a timeout.
    log: Path
    #: Set while the baseline build runs the same jobs in another process.
    turns: Turns | None = None

    def add(self, row: Row) -> None:
        self._append(row)

    def fail(self, message: str) -> None:
        self._append(message)

    def keep_for_later(self, job: str, measurement: Measurement) -> None:
        self.add(Row(FOR_LATER, job, measurement))

    def kept(self, job: str) -> Measurement | None:
        row = self.find(FOR_LATER, job)
        return row.measurement if row else None

    def find(self, table: str, job: str) -> Row | None:
        """A CUDA row of this part or of an earlier one."""
        return find_row([*self.earlier, *self.read_log()[0]], table, job)

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Records an exception as a failure, and goes on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.fail(f"{what}: {type(error).__name__}: {error}")

    def attempt_each(self, *groups: Callable[[], None]) -> None:
        for group in groups:
            with self.attempt(group.__name__):
                group()
            # Feeds and DataLoaders keep their threads and processes until they are collected.
            gc.collect()

    def read_log(self) -> tuple[list[Row], list[str]]:
        entries = []
        with self.log.open("rb") as log:
            while log.peek(1):
                entries.append(pickle.load(log))
        rows = [entry for entry in entries if isinstance(entry, Row)]
        return rows, [entry for entry in entries if isinstance(entry, str)]

    def _append(self, entry: Row | str) -> None:
        with self.log.open("ab") as log:
            log.write(pickle.dumps(entry))
