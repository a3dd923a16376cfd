"""Print each target beside its measured figure and its peers, and record it in the manual."""

import argparse
import importlib
import os
import pkgutil

# Before NumPy loads: every figure is for one core.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import benchmarks
from benchmarks import tables
from benchmarks.harness import BENCHMARKS

for module in pkgutil.iter_modules(benchmarks.__path__):
    if module.name.startswith(("speed_", "accuracy_")):
        importlib.import_module(f"benchmarks.{module.name}")

known = sorted(BENCHMARKS, key=tables.place)
parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("rows", nargs="*", help=f"any of {' '.join(known)}; the default is all")
chosen = parser.parse_args().rows or known
if unknown := set(chosen) - set(known):
    parser.error(f"unknown rows: {' '.join(sorted(unknown))}")

print(*tables.HEADER, sep="\n")
missed = 0
for name in chosen:
    rows = []
    for row in BENCHMARKS[name]():
        rows.append(row)
        print(tables.line(name, row), flush=True)
    missed += sum(not row.met for row in rows if row.met is not None)
    kind = BENCHMARKS[name].__module__.removeprefix("benchmarks.").partition("_")[0]
    tables.record("growth" if name.startswith("growth") else kind, name, rows)
print(f"\nTargets missed: {missed}.")
