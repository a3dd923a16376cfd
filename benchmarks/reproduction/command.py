"""Rerun both papers' studies, then print the tables and write them where the manual reads them."""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import ROOT
from benchmarks.reproduction import rashid, writing
from benchmarks.reproduction.comparing import compare
from benchmarks.reproduction.plan import HELD_OUT, TABLES, Table
from benchmarks.reproduction.running import run


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    output = options.output or ROOT / ("build/quick-tables" if options.quick else "docs/tables")
    output.mkdir(parents=True, exist_ok=True)
    for paper, tables in itertools.groupby(TABLES, lambda table: table.paper):
        compared, skipped = [], []
        for table in tables:
            if reason := _why_not(table, options.quick):
                skipped.append(f"{table.title}. Skipped: {reason}")
                continue
            label = f"{table.name} ({TABLES.index(table) + 1} of {len(TABLES)})"
            scores = run(table.planned(options.quick), options.cache, options.jobs, label)
            compared.append((table, compare(table, scores), scores))
        details = itertools.starmap(writing.every_cell, compared)
        text = "\n\n".join([writing.overview(compared), *skipped, *details]) + "\n"
        (output / f"{paper}.md").write_text(text, encoding="utf-8")
        print(text, flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.reproduction", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="one cell of each table, barely replicated")
    add("--jobs", type=int, default=-1, help="processes; by default, one for each core")
    add("--output", type=Path, help="by default docs/tables, or build/quick-tables if quick")
    add("--cache", type=Path, default=ROOT / ".reproduction_cache", help="finished replicates")
    return parser


def _why_not(table: Table, quick: bool) -> str:
    """The reason that the table's data are not at hand, if they are not."""
    if table is not HELD_OUT or rashid.BASAL_FILE.exists():
        return ""
    remedy = "Put glmmPen's basal.RData in a folder, and name that folder in EXTRA_DATA."
    if quick:
        return f"a quick run does not download the basal data. {remedy}"
    try:
        rashid.basal()
    except OSError:
        return f"the basal data could not be downloaded. {remedy}"
    return ""
