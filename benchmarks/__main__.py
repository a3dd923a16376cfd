"""Print each target beside its measured figure and its peers, as a Markdown table."""

import argparse
import importlib
import os
import pkgutil
import sys

# Before NumPy loads: every figure is for one core.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import benchmarks
from benchmarks.harness import BENCHMARKS

for module in pkgutil.iter_modules(benchmarks.__path__):
    if module.name.startswith(("speed_", "accuracy_")):
        importlib.import_module(f"benchmarks.{module.name}")

known = sorted(BENCHMARKS, key=lambda name: ("SA".find(name[0]) % 3, len(name), name))
parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("rows", nargs="*", help=f"any of {' '.join(known)}; the default is all")
chosen = parser.parse_args().rows or known
if unknown := set(chosen) - set(known):
    parser.error(f"unknown rows: {' '.join(sorted(unknown))}")

print("| | Task | Measured | Target | Met | Peers |\n|---|---|---|---|---|---|")
missed = 0
for name in chosen:
    for row in BENCHMARKS[name]():
        missed += not row.met
        cells = name, row.task, row.measured, row.target, "yes" if row.met else "NO", row.peers
        print("| " + " | ".join(cells) + " |", flush=True)
sys.exit(bool(missed))
