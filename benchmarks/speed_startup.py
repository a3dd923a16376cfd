"""The time to import each package, and that of its first fit with and without compiled kernels."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from benchmarks.harness import ROOT, Row, benchmark, speed_row

RELEASE = "f00fe98"  # the commit whose wait is to be halved
STUDIES = "import hetglmm; table = hetglmm.datasets.simulate_studies(family={!r}, rng=0)"
TUMOURS = (
    "import hetglmm; table = hetglmm.datasets.simulate_expression(rng=0)\n"
    "genes = table.attrs['genes']"
)
PATIENTS = "import curetree; table = curetree.datasets.simulate(1, 600, 0)"
FIRST_FITS = {
    "pairs with random slopes": (
        TUMOURS,
        "hetglmm.penalized_glmm('basal ~ tsp(genes) + (tsp | study)', table)",
    ),
    "cure tree": (
        PATIENTS,
        "curetree.mixture_cure('Surv(time, event) ~ tree(z1, z2) | cox(z1)', table)",
    ),
    "linear mixed model": (
        STUDIES.format("gaussian"),
        "hetglmm.glmm('y ~ x1 + (x1 | study)', table)",
    ),
    "logistic mixed model": (
        STUDIES.format("binomial"),
        "hetglmm.glmm('y ~ x1 + (x1 | study)', table)",
    ),
}


def seconds_in_new_process(
    statement: str, setup: str = "", folder: Any = ROOT, **variables: str
) -> float:
    program = f"from time import perf_counter\n{setup}\nstart = perf_counter()\n{statement}\n"
    command = [sys.executable, "-c", program + "print(perf_counter() - start)"]
    environment = os.environ | variables
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=folder, env=environment)
    return float(done.stdout)


def import_seconds(*modules: str) -> list[float]:
    """The best of several turns each, with the bytecode that an installation has."""
    with tempfile.TemporaryDirectory() as cache:
        bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        turns = [
            [seconds_in_new_process(f"import {module}", **bytecode) for module in modules]
            for _ in range(4)
        ]
    return [min(seconds) for seconds in zip(*turns, strict=True)]


@benchmark("S15")
def startup() -> Iterator[Row]:
    packages = "hetglmm", "curetree"
    limit, *ours = import_seconds("statsmodels.api", *packages)
    for package, seconds in zip(packages, ours, strict=True):
        yield speed_row(f"import {package}", seconds, limit, {"statsmodels.api": limit})
    for name, (setup, model) in FIRST_FITS.items():
        with tempfile.TemporaryDirectory() as cache:
            first, *later = (
                seconds_in_new_process(
                    f"str({model}.fit().summary())", setup, NUMBA_CACHE_DIR=cache
                )
                for _ in range(3)
            )
        yield speed_row(f"Fit and summary after install: {name}", first, 30, {})
        yield speed_row(f"The same in a later process: {name}", min(later), 1, {})


@benchmark("S28")
def first_use() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as release:
        files = subprocess.run(
            ["git", "archive", RELEASE], check=True, stdout=subprocess.PIPE, cwd=ROOT
        ).stdout
        subprocess.run(["tar", "-x", "-C", release], check=True, input=files)
        for name, (setup, model) in FIRST_FITS.items():
            turns = [[first_fit(model, setup, own) for own in (ROOT, release)] for _ in range(2)]
            ours, theirs = map(min, zip(*turns, strict=True))
            yield speed_row(f"First fit and summary: {name}", ours, theirs / 2, {RELEASE: theirs})


def first_fit(model: str, setup: str, folder: Any) -> float:
    with tempfile.TemporaryDirectory() as cache:
        return seconds_in_new_process(
            f"str({model}.fit().summary())", setup, folder, NUMBA_CACHE_DIR=cache
        )
