"""The manual's tables of benchmarks, in which each run replaces the rows that it measured."""

import re
from collections.abc import Sequence

from benchmarks.harness import ROOT, Row

HEADER = ["| | Task | Measured | Target | Met | Beside |", "|---|---|---|---|---|---|"]


def place(name: str) -> tuple[int, int, str]:
    """The order of benchmarks: speed targets, accuracy targets, and then the others."""
    numbered = re.match(r"([SA])(\d+)", name)
    return ("SA".index(numbered[1]), int(numbered[2]), name) if numbered else (2, 0, name.lower())


def line(name: str, row: Row) -> str:
    met = "not run" if row.met is None else "yes" if row.met else "**no**"
    cells = name, row.task, row.measured, row.target, met, row.peers
    return "| " + " | ".join(re.sub(r"([|<])", r"\\\1", cell) for cell in cells) + " |"


def record(table: str, name: str, rows: Sequence[Row]) -> None:
    path = ROOT / "docs" / "tables" / f"{table}.md"
    old = path.read_text().splitlines()[len(HEADER) :] if path.exists() else []
    lines = [text for text in old if _name_in(text) != name] + [line(name, row) for row in rows]
    lines.sort(key=lambda text: place(_name_in(text)))
    path.write_text("\n".join([*HEADER, *lines, ""]))


def _name_in(text: str) -> str:
    return text.split()[1]
