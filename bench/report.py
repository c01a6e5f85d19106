#!/usr/bin/env python3
"""Writes the tables of docs/benchmarks.md, the README's table and its chart from run.py's results.

A generated part of a page lies between `<!-- NAME -->` and `<!-- /NAME -->`.
"""

import argparse
import re
import sys
from pathlib import Path

import headlines
from results import Results
from tables import NOT_RUN, tables

ROOT = Path(__file__).resolve().parents[1]
PAGE = Path("docs/benchmarks.md")
README = Path("README.md")
CHART = Path("docs/images/speed.svg")
GENERATED = re.compile(r"<!-- ([\w-]+) -->.*?<!-- /\1 -->", re.DOTALL)


def machine(results: Results) -> str:
    host = results.machine
    installed = [f"{name} {version}" for name, version in results.versions.items() if version]
    missing = [name for name, version in results.versions.items() if not version]
    seconds = sum(part.seconds for part in results.parts.values())
    lines = [
        f"- **Card:** {host['card']}, driver {host['driver']}.",
        f"- **Host:** {host['processor']}, {host['cores']} cores, {host['memory']}, "
        f"{host['system']}.",
        f"- **Run:** commit {results.commit}, {seconds:.0f} s.",
        f"- **Libraries:** {', '.join(installed)}.",
    ]
    if missing:
        lines.append(f"- **Not installed, so {NOT_RUN}:** {', '.join(missing)}.")
    for name, part in results.parts.items():
        lines += [f"- **Failed in `{name}`:** {text.splitlines()[0]}" for text in part.failures]
    return "\n".join(lines)


def misses(results: Results, page: str) -> str:
    """The rows that miss a target, under the headings of their tables."""
    by_heading: dict[str, list[str]] = {}
    for marker in GENERATED.finditer(page):
        heading = re.findall(r"^## (.+)$", page[: marker.start()], re.MULTILINE)[-1]
        rows = [row for row in results.rows if row.table == marker[1] and row.is_missed]
        jobs = [row.job if row.api == "CUDA" else f"{row.job} ({row.api})" for row in rows]
        by_heading.setdefault(heading, []).extend(jobs)
    targets = [it for row in results.rows for it in row.targets if it.is_bounded]
    missed = sum(target.is_missed for target in targets)
    unmeasured = sum(target.value is None for target in targets)
    met = len(targets) - missed - unmeasured
    summary = f"Of {len(targets)} targets, {met} are met and {missed} are missed."
    if unmeasured:
        summary += f" The other {unmeasured} were not measured."
    lines = [f"- **{heading}:** {'; '.join(jobs)}." for heading, jobs in by_heading.items() if jobs]
    return "\n\n".join(filter(None, [summary, "\n".join(lines)]))


def fill(page: str, parts: dict[str, str]) -> str:
    if homeless := parts.keys() - set(GENERATED.findall(page)):
        sys.exit(f"the page has no markers for {', '.join(sorted(homeless))}")

    def generated(marker: re.Match[str]) -> str:
        name = marker[1]
        return f"<!-- {name} -->\n{parts.get(name) or tables([])}\n\n<!-- /{name} -->"

    return GENERATED.sub(generated, page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, help="the JSON file of run.py")
    parser.add_argument("--into", type=Path, help="write copies of the pages into this folder")
    options = parser.parse_args()
    try:
        results = Results.read(options.results)
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"cannot read {options.results} as the results of run.py: {error}")
    if options.into is None and (results.quick or results.device == "host"):
        sys.exit("the manual shows only a full run on a GPU. To see these results, add --into DIR")

    page = (ROOT / PAGE).read_text("utf-8")
    parts = {"machine": machine(results), "misses": misses(results, page)}
    for name in {row.table for row in results.rows}:
        parts[name] = tables([row for row in results.rows if row.table == name])
    files = {
        PAGE: fill(page, parts),
        README: fill((ROOT / README).read_text("utf-8"), {"speed": headlines.table(results)}),
        CHART: headlines.chart(results),
    }
    for path, text in files.items():
        if text is None:
            sys.exit(f"{path} was not written: none of its jobs was run")
        destination = (options.into or ROOT) / path
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
