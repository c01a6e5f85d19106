"""Rows as Markdown tables."""

import math
from collections.abc import Callable

from results import CPU, MEMORY, OF_LINK, Measurement, Row, Target

NOT_RUN = "not run"


def number(value: float) -> str:
    """Three significant digits, or all the digits before the point."""
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    if abs(value) < 1e-3:
        return f"{value:.1e}".replace("e-0", "e-")
    decimals = min(2 - math.floor(math.log10(abs(value))), 3)
    return f"{value:,.{max(decimals, 0)}f}"


def figure(row: Row, measurement: Measurement) -> float:
    """A measurement in the row's unit."""
    return {
        "GB/s": measurement.rate / 1e9,
        "records/s": measurement.rate / row.record_bytes,
        "ms": measurement.seconds * 1e3,
        "µs": measurement.seconds * 1e6,
    }[row.unit]


def bound(target: Target) -> str:
    for sign, limit in (("≥", target.least), ("≤", target.most)):
        if limit is not None:
            return f" ({sign} {number(limit) if limit < 1e-3 else f'{limit:.3g}'})"
    return ""


def marked(text: str, target: Target) -> str:
    return (f"**{text}**" if target.is_missed else text) + bound(target)


def column_cell(row: Row, name: str, value: float | None, show: Callable[[float], str]) -> str:
    if value is None:
        return ""
    target = next((target for target in row.targets if target.name == name), Target(name, value))
    return marked(show(value), target)


def cpu_cost(value: float) -> str:
    return f"{value:.3f}" if value < 1 else number(value)


def mebibytes(value: float) -> str:
    return f"{value:,.0f}"


def peers_cell(row: Row) -> str:
    parts = []
    for name, peer in row.peers.items():
        text = f"{name}: {number(figure(row, peer)) if peer else NOT_RUN}"
        if peer and peer.cpu_seconds_per_gigabyte and peer.peak_host_mebibytes is not None:
            cpu = cpu_cost(peer.cpu_seconds_per_gigabyte)
            text += f" ({cpu} s/GB, {mebibytes(peer.peak_host_mebibytes)} MiB)"
        parts.append(text)
    return "<br>".join(parts)


def target_text(target: Target) -> str:
    if target.value is None:
        return f"{target.name}: {NOT_RUN}{bound(target)}"
    return marked(f"{number(target.value)} {target.name}", target)


def cells(row: Row) -> dict[str, str]:
    """A row's cells, by the title of their column."""
    ours = row.measurement
    others = [target for target in row.targets if target.name not in (OF_LINK, CPU, MEMORY)]
    return {
        "Job": f"{row.job} ({row.note})" if row.note else row.job,
        row.unit: number(figure(row, ours)),
        "× L": column_cell(row, OF_LINK, row.of_link, number),
        "CPU s/GB": column_cell(row, CPU, ours.cpu_seconds_per_gigabyte, cpu_cost),
        "Host MiB": column_cell(row, MEMORY, ours.peak_host_mebibytes, mebibytes),
        "First run, ms": number(ours.first_seconds * 1e3) if ours.first_seconds else "",
        f"Peers, {row.unit}": peers_cell(row),
        "Compared": "<br>".join(map(target_text, others)),
    }


def markdown(rows: list[dict[str, str]], is_numeric: Callable[[str], bool]) -> str:
    """A table without its empty columns."""
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    lines = [titles, ["--:" if is_numeric(title) else "---" for title in titles]]
    lines += [[row[title] for title in titles] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def tables_by_unit(rows: list[Row]) -> str:
    def is_numeric(title: str) -> bool:
        return not title.startswith(("Job", "Peers", "Compared"))

    units = dict.fromkeys(row.unit for row in rows)
    tables = [[cells(row) for row in rows if row.unit == unit] for unit in units]
    return "\n\n".join(markdown(table, is_numeric) for table in tables)


def tables(rows: list[Row]) -> str:
    """CUDA's rows, and below them OpenCL's, folded."""
    parts = [tables_by_unit([row for row in rows if row.api == "CUDA"])]
    if on_opencl := [row for row in rows if row.api == "OpenCL"]:
        missed = sum(row.is_missed for row in on_opencl)
        title = f"On OpenCL (rows that miss a target: {missed})" if missed else "On OpenCL"
        parts += [f"<details><summary>{title}</summary>", tables_by_unit(on_opencl), "</details>"]
    return "\n\n".join(filter(None, parts)) or f"These jobs were {NOT_RUN}."
