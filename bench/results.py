"""The results of a run, and their JSON file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

MIB = 1 << 20
Api = Literal["CUDA", "OpenCL"]
Unit = Literal["GB/s", "records/s", "ms", "µs"]

# The names of the targets that bound a row's own columns.
OF_LINK = "L"
CPU = "CPU s/GB"
MEMORY = "host MiB"
#: Two jobs whose peaks differ by no more than this count as needing the same memory.
SAME_MEBIBYTES = 16


@dataclass
class Measurement:
    #: What one run delivers.
    bytes: int
    #: The median run.
    seconds: float
    #: The mean run, over all threads of the process.
    cpu_seconds: float | None = None
    #: The most that the job added to the process's resident memory.
    peak_host_bytes: int | None = None
    first_seconds: float | None = None

    @property
    def rate(self) -> float:
        """Bytes a second."""
        return self.bytes / self.seconds

    @property
    def cpu_seconds_per_gigabyte(self) -> float | None:
        if self.cpu_seconds is None or not self.bytes:
            return None
        return self.cpu_seconds / self.bytes * 1e9

    @property
    def peak_host_mebibytes(self) -> float | None:
        return None if self.peak_host_bytes is None else self.peak_host_bytes / MIB


@dataclass
class Target:
    #: What the value counts, such as "× PyTorch".
    name: str
    #: None if something that it needs was not run.
    value: float | None
    least: float | None = None
    most: float | None = None

    @property
    def is_bounded(self) -> bool:
        """A value without a bound is only shown."""
        return self.least is not None or self.most is not None

    @property
    def is_missed(self) -> bool:
        if self.value is None:
            return False
        is_enough = self.least is None or self.value >= self.least
        return not (is_enough and (self.most is None or self.value <= self.most))


@dataclass
class Row:
    #: The table of docs/benchmarks.md that shows it.
    table: str
    job: str
    measurement: Measurement
    #: L in bytes a second, in the job's direction.
    link: float | None = None
    #: Other ways to do the job. None stands for one that was not run.
    peers: dict[str, Measurement | None] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)
    unit: Unit = "GB/s"
    #: For the unit "records/s".
    record_bytes: int = 1
    note: str = ""
    api: Api = "CUDA"

    @property
    def of_link(self) -> float | None:
        return None if self.link is None else self.measurement.rate / self.link

    @property
    def is_missed(self) -> bool:
        return any(target.is_missed for target in self.targets)

    def speed_up(self, *peers: str) -> float | None:
        """The rate, as a multiple of the fastest of these peers that ran."""
        rates = [peer.rate for name in peers if (peer := self.peers[name])]
        return self.measurement.rate / max(rates) if rates else None

    def aim(
        self, name: str, value: float | None, least: float | None = None, most: float | None = None
    ) -> None:
        self.targets.append(Target(name, value, least, most))

    def aim_at_link(self, least: float) -> None:
        self.aim(OF_LINK, self.of_link, least)

    def aim_at_peer(self, peer: str, least: float) -> None:
        self.aim(f"× {peer}", self.speed_up(peer), least)

    def aim_at_best_peer(self, peers: list[str], least: float) -> None:
        self.aim("× the best peer", self.speed_up(*peers), least)

    def aim_at_row(self, name: str, other: "Row | None", least: float) -> None:
        ratio = self.measurement.rate / other.measurement.rate if other else None
        self.aim(f"× {name}", ratio, least)

    def limit_time(self, name: str, seconds: float | None, most: float) -> None:
        self.aim(f"× {name}", seconds and self.measurement.seconds / seconds, most=most)

    def limit_cpu(self, most: float) -> None:
        self.aim(CPU, self.measurement.cpu_seconds_per_gigabyte, most=most)

    def limit_memory_to_tenth(self, tenth: Measurement) -> None:
        """The job must need the same memory as the job a tenth of its size."""
        more = (self.measurement.peak_host_mebibytes or 0) - (tenth.peak_host_mebibytes or 0)
        self.aim("MiB more than a tenth of the job", more, most=SAME_MEBIBYTES)

    @staticmethod
    def from_json(row: dict[str, Any]) -> "Row":
        nested: dict[str, Any] = {
            "measurement": Measurement(**row["measurement"]),
            "peers": {name: peer and Measurement(**peer) for name, peer in row["peers"].items()},
            "targets": [Target(**target) for target in row["targets"]],
        }
        return Row(**row | nested)


def find_row(rows: list[Row], table: str, job: str, api: str = "CUDA") -> Row | None:
    return next((row for row in rows if (row.table, row.job, row.api) == (table, job, api)), None)


@dataclass
class PartOutcome:
    seconds: float
    #: What failed or timed out. The rows that were finished before are kept.
    failures: list[str]


@dataclass
class Results:
    #: "cuda" or "host".
    device: str
    quick: bool
    commit: str
    #: The card, the driver and the host.
    machine: dict[str, str]
    #: None stands for a library that is not installed.
    versions: dict[str, str | None]
    parts: dict[str, PartOutcome] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1, ensure_ascii=False) + "\n", "utf-8")

    @staticmethod
    def read(path: Path) -> "Results":
        results = json.loads(path.read_text("utf-8"))
        nested: dict[str, Any] = {
            "parts": {name: PartOutcome(**part) for name, part in results["parts"].items()},
            "rows": [Row.from_json(row) for row in results["rows"]],
        }
        return Results(**results | nested)
