#!/usr/bin/env python3
"""Writes the tables of docs/benchmarks.md and the README's chart from `pinflow bench --json`.

Usage: scripts/bench_report.py CUDA.json OPENCL.json
"""

import json
import re
import sys
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

DOCS = Path(__file__).resolve().parent.parent / "docs"
Row = dict[str, Any]


@dataclass
class Results:
    title: str
    rows: dict[tuple[str, str], Row]

    @staticmethod
    def read(path: str) -> "Results":
        report = json.loads(Path(path).read_text(encoding="utf-8"))
        title = (
            f"{report['name']}, {report['driver']}, {report['cpus']} CPU cores, "
            f"{report['bytes'] / 2**30:g} GiB a job, median of {report['runs']} runs"
        )
        return Results(title, {(row["group"], row["job"]): row for row in report["rows"]})


def rate(row: Row) -> str:
    value = row["gigabytes_per_second"]
    return f"{value:.2f}" if value < 10 else f"{value:.1f}"


def ratio(row: Row) -> str:
    if row["ratio"] is None:
        return ""
    text = f"{row['ratio']:.2f} {row['reference']}"
    return f"**{text}**" if row["ratio"] < (row["target"] or 0) else text


def cpu_cost(row: Row) -> str:
    cpu, target = row["cpu_seconds_per_gigabyte"], row["cpu_target"]
    if cpu is None:
        return ""
    if target is None:
        return f"{cpu:.3f}"
    return f"**{cpu:.3f}** (aim {target:.2f})" if cpu > target else f"{cpu:.3f} (aim {target:.2f})"


def table(group: str, cuda: Results, opencl: Results) -> str:
    rows = {key: row for key, row in cuda.rows.items() if key[0] == group}
    if not rows:
        sys.exit(f"the CUDA results have no group {group!r}: run the whole benchmark")
    used = {row["reference"] for row in rows.values()}
    links = {"Link, up": "L up", "Link, down": "L down", "Link, both ways at once": "L both"}
    lines = [
        "| Job | GB/s | Ratio | Target | CPU s/GB | First run, ms | OpenCL, GB/s | Ratio "
        "| CPU s/GB |",
        "|---|--:|---|--:|--:|--:|--:|---|--:|",
    ]
    for key, row in rows.items():
        job, other = row["job"], opencl.rows.get(key)
        if job in links and links[job] not in used:
            continue
        if row["extra_host_bytes"] is not None:
            job += f" (+{row['extra_host_bytes'] / 2**20:.0f} MiB of RAM)"
        target = row["target"]
        cells = [job, rate(row), ratio(row), f"{target:.2f}" if target else ""]
        cells += [cpu_cost(row), f"{row['first_seconds'] * 1e3:.2f}"]
        cells += [rate(other), ratio(other), cpu_cost(other)] if other else ["", "", ""]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


BARS = [
    ("The link: a pinned copy", "transfers", "Link, up"),
    ("The driver, from ordinary memory", "transfers", "Pageable, up, the driver's own copy"),
    ("One thread staging by hand", "transfers", "Pageable, up, staged by one thread"),
    ("pinflow, from ordinary memory", "transfers", "Pageable, up, pinflow"),
    ("pinflow, from a cached file", "files", "Cached .npy file"),
    ("pinflow, images in random order", "feed", "Feed, 4.8 MB frames"),
    ("pinflow, from a strided view", "transfers", "Strided view (rows of 2 KiB), up"),
    ("pinflow, converting f64 to f32", "transfers", "f64 to f32, up"),
]


def chart(cuda: Results) -> str:
    rows = [(label, cuda.rows[group, job]) for label, group, job in BARS]
    scale = 400 / max(row["gigabytes_per_second"] for _, row in rows)
    height = 74 + 28 * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}" '
        'font-family="sans-serif" font-size="14" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="24" font-weight="bold">Host to GPU, GB/s delivered</text>',
        f'<text x="12" y="44" font-size="12" fill="#666">{escape(cuda.title)}</text>',
    ]
    for index, (label, row) in enumerate(rows):
        top, width = 60 + 28 * index, row["gigabytes_per_second"] * scale
        colour = "#1f6feb" if label.startswith("pinflow") else "#9aa4af"
        parts += [
            f'<text x="256" y="{top + 15}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="266" y="{top}" width="{width:.0f}" height="20" fill="{colour}"/>',
            f'<text x="{272 + width:.0f}" y="{top + 15}">{rate(row)}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    cuda, opencl = map(Results.read, sys.argv[1:])

    def fill(section: re.Match[str]) -> str:
        name = section[1]
        body = f"{cuda.title}." if name == "machine" else table(name, cuda, opencl)
        return f"<!-- {name} -->\n{body}\n<!-- end -->"

    page = DOCS / "benchmarks.md"
    text = re.sub(r"<!-- (\w+) -->.*?<!-- end -->", fill, page.read_text("utf-8"), flags=re.S)
    svg = chart(cuda)
    page.write_text(text, "utf-8")
    (DOCS / "images" / "speed.svg").write_text(svg, "utf-8")


if __name__ == "__main__":
    main()
