"""Replicates in parallel, each kept on disk until the code that made it changes."""

import functools
import importlib.metadata
import inspect
import shutil
import sys
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import joblib
import pandas as pd

from _modelkit.numerics.parallel import parallel_map
from benchmarks.harness import ROOT

_SOURCES = ["_modelkit/**/*.py", "curetree/**/*.py", "hetglmm/**/*.py", "benchmarks/*.py"]
_LIBRARIES = ["numba", "numpy", "pandas", "patsy", "scikit-learn", "scipy", "statsmodels"]

Study = Callable[[str, tuple, int], dict[str, float]]


class Replicate(NamedTuple):
    """One method on one data set."""

    study: Study
    method: str
    cell: tuple
    seed: int


def run(replicates: list[Replicate], cache: Path, n_jobs: int, label: str) -> pd.DataFrame:
    """A row for each score of each replicate: `method`, `cell`, `seed`, `measure` and `value`."""
    studies = {replicate.study for replicate in replicates}
    memories = {study: _memory(study, cache).cache(_attempt) for study in studies}
    for memory in memories.values():
        # The first use sets up the folder, which workers would race to do.
        memory.check_call_in_cache(*replicates[0])
    work = functools.partial(_recall, memories)
    outcomes = parallel_map(
        work, replicates, label=label, n_jobs=n_jobs, progress=True, prefer="processes"
    )
    rows = [
        (replicate.method, replicate.cell, replicate.seed, measure, float(value))
        for scores, replicate in zip(outcomes, replicates, strict=True)
        for measure, value in scores.items()
    ]
    return pd.DataFrame(rows, columns=["method", "cell", "seed", "measure", "value"])


def _memory(study: Study, cache: Path) -> joblib.Memory:
    """The results of today's code. Those of any other are deleted."""
    sources = [path for pattern in _SOURCES for path in ROOT.glob(pattern)]
    version = _fingerprint([*sources, Path(inspect.getfile(study)), Path(__file__)])
    folder = cache / study.__module__ / version
    for stale in set(folder.parent.glob("*")) - {folder}:
        shutil.rmtree(stale)
    return joblib.Memory(folder, verbose=0)


def _fingerprint(sources: Iterable[Path]) -> str:
    versions = [importlib.metadata.version(name) for name in _LIBRARIES]
    return joblib.hash([versions, [path.read_bytes() for path in sorted(sources)]])


def _recall(memories: dict[Study, Callable], replicate: Replicate) -> dict[str, float]:
    return memories[replicate.study](*replicate)


def _attempt(study: Study, method: str, cell: tuple, seed: int) -> dict[str, float]:
    # The tables count the fits that did not converge, in place of a warning for each.
    with warnings.catch_warnings(action="ignore"):
        try:
            return study(method, cell, seed) | {"failed": False}
        except ValueError as error:  # one data set that cannot be fitted must not end a long run
            print(f"{study.__name__}, {method}, {cell}, seed {seed}: {error}", file=sys.stderr)
            return {"failed": True}
