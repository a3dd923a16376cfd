"""What every benchmark uses: the registry, timing, peers and data."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

ROOT = Path(__file__).parents[1]
EXTRA_DATA = Path(os.environ.get("EXTRA_DATA", ROOT.parent / "shared" / "data"))
PEER_PYTHON = ROOT / ".venv-peers" / "bin" / "python"
PEER_R = ROOT / ".venv-r" / "bin" / "Rscript"
COXME_R = ROOT / ".venv-coxme" / "bin" / "Rscript"  # coxme is built for an older R
# Methods were tuned on seeds below 10,000 only.
FIRST_SEED = 1_000_000


class Row(NamedTuple):
    """One line of the report."""

    task: str
    measured: str
    target: str
    met: bool | None  # None where the row could not run
    peers: str = ""


Benchmark = Callable[[], Iterable[Row]]
BENCHMARKS: dict[str, Benchmark] = {}


def benchmark(name: str) -> Callable[[Benchmark], Benchmark]:
    """Register a function that yields the rows of one target."""
    return lambda function: BENCHMARKS.setdefault(name, function)


def timed(call: Callable[[], Any], repeats: int = 5) -> tuple[float, Any]:
    """The median seconds of `repeats` calls after one to warm up, and the last result."""
    result, seconds = call(), []
    for _ in range(repeats):
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), result


def duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds:.3g} s" if seconds >= 0.1 else f"{1000 * seconds:.3g} ms"


def speed_row(task: str, seconds: float, limit: float, peers: dict[str, float]) -> Row:
    """A time against its limit, with how many times faster it is than each peer."""
    ratios = [f"{name} {duration(t)}: {t / seconds:,.1f}x" for name, t in peers.items()]
    return Row(task, duration(seconds), duration(limit), seconds <= limit, "; ".join(ratios))


def mean_with_error(values: Iterable[float], digits: int = 4) -> tuple[float, str]:
    """The mean, and it written with its Monte Carlo error."""
    sample = np.array(list(values), dtype=float)
    error = sample.std(ddof=1) / np.sqrt(len(sample))
    return sample.mean(), f"{sample.mean():.{digits}f} ± {error:.{digits}f}"


def selection_rates(fits: Iterable[Any], true: range, p: int) -> tuple[float, float, str]:
    """The mean % of true and of false fixed effects, and those written with the random slopes'.

    `true` holds the numbers that follow a letter in the names of the true predictors, among `p`.
    """

    def percentages(selected: list[str]) -> tuple[float, float]:
        found = sum(int(name[1:]) in true for name in selected)
        return 100 * found / len(true), 100 * (len(selected) - found) / (p - len(true))

    shares = [(*percentages(fit.selected), *percentages(fit.selected_random)) for fit in fits]
    means, texts = zip(*(mean_with_error(s, 2) for s in np.transpose(shares)), strict=True)
    return means[0], means[1], "fixed {}, {}; random {}, {}".format(*texts)


def seeds(n: int = 100) -> Iterator[int]:
    return iter(range(FIRST_SEED, FIRST_SEED + n))


def run_peer(task: str, table: pd.DataFrame, **settings: Any) -> dict[str, Any]:
    """Call a function of `peers.py` on the table, in the peers' own environment."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.npz"
        columns = {name: np.asarray(column.tolist()) for name, column in table.items()}
        np.savez(path, **columns)
        command = [
            PEER_PYTHON,
            Path(__file__).with_name("peers.py"),
            task,
            path,
            json.dumps(settings),
        ]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def run_r(
    task: str,
    table: pd.DataFrame,
    timeout: float | None = None,
    rscript: Path = PEER_R,
    **settings: Any,
) -> dict[str, Any]:
    """Call a function of `peers.R` on the table. After `timeout` seconds, raise TimeoutExpired."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.csv"
        table.to_csv(path, index=False)
        script = Path(__file__).with_name("peers.R")
        command = [rscript, "--vanilla", script, task, path, json.dumps(settings)]
        done = subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=timeout)
        return json.loads(done.stdout)


def extra_data(filename: str, stand_in: Callable[[], pd.DataFrame]) -> tuple[pd.DataFrame, str]:
    """A data set that no package ships, or else a simulation of its shape; and its label."""
    path = EXTRA_DATA / filename
    name = path.name.partition(".")[0]
    return (pd.read_csv(path), name) if path.exists() else (stand_in(), f"simulated like {name}")


def peak_megabytes(statement: str) -> float:
    """The peak resident memory of a fresh Python process that runs `statement`."""
    # The kernel's own record, since `ru_maxrss` starts from the parent's size.
    report = "print(*[s.split()[1] for s in open('/proc/self/status') if s.startswith('VmHWM')])"
    command = [sys.executable, "-c", f"{statement}\n{report}"]
    return (
        float(subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=ROOT).stdout) / 1024
    )
