"""Fit random designs with the defaults, and print the worst group for each measure."""

import argparse
import importlib

from benchmarks import tables
from benchmarks.calibration.study import run, worst
from benchmarks.harness import FIRST_SEED, ROOT

STUDIES = [
    "cure",
    "cure_bootstrap",
    "cure_centres",
    "cure_trial",
    "cure_lifetime",
    "mixed",
    "beta",
    "responses",
    "analysis",
    "repeated",
    "survival",
    "selection",
    "selection_bootstrap",
    "survival_selection",
    "survival_selection_bootstrap",
    "survival_pairs",
    "ordinal_selection",
    "replication",
    "survival_replication",
    "survival_validation",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    parser.add_argument(
        "studies", nargs="*", help=f"any of {' '.join(STUDIES)}; the default is all"
    )
    parser.add_argument("--designs", type=int, help="how many, in place of each study's own count")
    parser.add_argument("--seed", type=int, default=FIRST_SEED, help="the first design's seed")
    parser.add_argument("--jobs", type=int, default=-1)
    options = parser.parse_args()
    if unknown := set(options.studies) - set(STUDIES):
        parser.error(f"unknown studies: {' '.join(sorted(unknown))}")

    folder = ROOT / "build" / "calibration"
    folder.mkdir(parents=True, exist_ok=True)
    print(*tables.HEADER, sep="\n")
    missed = 0
    for name in options.studies or STUDIES:
        study = importlib.import_module(f"benchmarks.calibration.{name}").STUDY
        seeds = range(options.seed, options.seed + (options.designs or study.designs))
        scores = run(study, seeds, options.jobs)
        scores.to_pickle(folder / f"{name}.pickle")
        rows = list(worst(scores))
        print(*(tables.line(name, row) for row in rows), sep="\n", flush=True)
        missed += sum(not row.met for row in rows)
        if options.designs is None and options.seed == FIRST_SEED:
            tables.record("calibration", name, rows)
    print(f"\nTargets missed: {missed}. Every design's scores are in {folder}.")
