#!/usr/bin/env python3
"""Fails if the README or a page of docs/ has a code block that nothing checks, or a broken link.

Usage: doc_blocks.py         checks all blocks and links
       doc_blocks.py KIND    prints those of one kind as JSON, for the test that runs them

A block's kind is the text after its opening fence:

  rust            A doctest. A crate's `Manual` must include the page.
  python          Run by crates/pinflow-python/tests/test_manual.py.
  sh              Run by crates/pinflow-formats/tests/interop/test_manual.py.
  c, cpp, cmake   An excerpt of a file that CI runs, apart from comments and white space.
                  A line `// ...` stands for lines that are left out.
  LANGUAGE gpu    Not run: it needs a GPU.
  sh build        Not run as written: it builds, installs or tests the project, as .ci/run and
                  scripts/check-packages.sh do.
  text            Output, a formula or a diagram.
"""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
RUN_BY_CI = [
    "crates/pinflow-c/examples/*",
    "crates/pinflow-c/tests/**/*",
    "crates/pinflow-cli/tests/cli/*",
]
FENCED = re.compile(r"^( *)```(.*)\n((?s:.*?))^\1```$", re.M)
INDENTED = re.compile(r"(?<=\n\n)(?: {4}|\t).*")
HEADING = re.compile(r"^#+ (.*)", re.M)
LOCAL_LINK = re.compile(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)")
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


class Block(NamedTuple):
    page: str
    line: int
    kind: str
    code: str


def without_blocks(text: str) -> str:
    """The text with empty lines in the place of each fenced block."""
    return FENCED.sub(lambda match: "\n" * match[0].count("\n"), text)


def blocks() -> Iterator[Block]:
    for path in PAGES:
        page = path.relative_to(ROOT).as_posix()
        text = path.read_text("utf-8")
        for match in FENCED.finditer(text):
            code = re.sub(f"(?m)^{match[1]}", "", match[3])
            yield Block(page, text.count("\n", 0, match.start()) + 1, match[2], code)
        prose = without_blocks(text)
        for match in INDENTED.finditer(prose):
            yield Block(page, prose.count("\n", 0, match.start()) + 1, "indented", match[0])


def sources(*patterns: str) -> list[str]:
    paths = (path for pattern in patterns for path in ROOT.glob(pattern))
    return [path.read_text("utf-8", "replace") for path in paths if path.is_file()]


def bare(code: str) -> str:
    """The code without comments and white space."""
    return re.sub(r"//.*|(?<!\S)# .*|\s", "", code)


def is_excerpt(code: str) -> bool:
    parts = re.split(r"(?m)^ *// \.\.\.$", code)
    pattern = re.compile(".*".join(re.escape(bare(part)) for part in parts))
    return any(pattern.search(bare(source)) for source in sources(*RUN_BY_CI))


def fault(block: Block) -> str | None:
    """Why nothing checks the block."""
    match block.kind.split():
        case ["rust"]:
            include = f'#[doc = include_str!("../../../{block.page}")]'
            if not any(include in source for source in sources("crates/*/src/lib.rs")):
                return f"no crate's `Manual` has {include}"
        case ["c" | "cpp" | "cmake"]:
            if not is_excerpt(block.code):
                return f"the block is not an excerpt of a file in {', '.join(RUN_BY_CI)}"
        case ["python" | "sh" | "text"] | ["sh", "build"] | ["c" | "cpp" | "python" | "sh", "gpu"]:
            pass
        case _:
            return f"nothing checks a block of kind '{block.kind}'; see scripts/doc_blocks.py"
    return None


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub makes of the page's headings."""
    headings = HEADING.findall(without_blocks(page.read_text("utf-8")))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links() -> Iterator[str]:
    for page in PAGES:
        for number, line in enumerate(without_blocks(page.read_text("utf-8")).splitlines(), 1):
            for file, anchor in LOCAL_LINK.findall(re.sub("`[^`]*`", "", line)):
                target = page.parent / file if file else page
                place = f"{page.relative_to(ROOT)}:{number}"
                if not target.exists():
                    yield f"{place}: there is no file {file}"
                elif anchor and anchor not in anchors(target):
                    yield f"{place}: {target.name} has no section #{anchor}"


def main() -> None:
    if len(sys.argv) > 1:
        chosen = [block._asdict() for block in blocks() if block.kind == sys.argv[1]]
        if not chosen:
            sys.exit(f"there is no block of kind '{sys.argv[1]}'")
        json.dump(chosen, sys.stdout)
        return
    faults = [f"{b.page}:{b.line}: {why}" for b in blocks() if (why := fault(b))]
    if faults := [*faults, *broken_links()]:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
