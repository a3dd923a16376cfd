"""The time to fit cure models with background mortality, for the whole public call."""

import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd

import curetree
from benchmarks.harness import FIRST_SEED, Row, benchmark, extra_data, run_r, speed_row, timed

# flexsurvcure 1.3.3 on the registry: its seconds, and its log-likelihood at a tight tolerance.
_RECORDED = {
    ("weibull", True): (2.883, -22634.2707),
    ("weibull", False): (3.706, -22591.1953),
    ("lognormal", True): (1.885, -22388.1481),
    ("lognormal", False): (2.145, -22395.3480),
    ("gengamma", True): (5.612, -22340.0140),
    ("gengamma", False): (13.309, -22340.7920),
}
_TIMES_FASTER = 30


def _stand_in() -> pd.DataFrame:
    rng, n = np.random.default_rng(FIRST_SEED), 15_564
    other = rng.lognormal(-3.1, 0.9, n)
    disease = np.where(rng.random(n) < 0.6, rng.lognormal(-0.1, 1.6, n), np.inf)
    onset, end = np.minimum(disease, rng.exponential(1 / other)), rng.uniform(1, 21, n)
    columns = {"years": np.minimum(onset, end), "death": 1 * (onset < end), "background": other}
    return pd.DataFrame({**columns, "sex": rng.choice(["female", "male"], n)})


def _row(task: str, table: pd.DataFrame, right: str, mixture: bool, peer: tuple) -> Row:
    """`peer` has a name, its seconds, its log-likelihood, and how many times faster to be."""
    formula, (name, theirs, loglik, factor) = f"Surv(years, death) ~ {right}", peer
    with warnings.catch_warnings(action="ignore"):  # The generalized gamma runs towards no cure.
        seconds, fit = timed(
            lambda: curetree.mixture_cure(
                formula, table, background="background", mixture=mixture
            ).fit()
        )
    row = speed_row(task, seconds, theirs / factor, {name: theirs})
    if np.isnan(gain := fit.llf - loglik):
        return row
    peers = f"{row.peers}, and our log-likelihood is {round(gain, 3) + 0.0:.3f} higher"
    return row._replace(met=row.met and gain > -1e-4, peers=peers)


@benchmark("S22")
def registry() -> Iterator[Row]:
    table, name = extra_data("colon_registry.csv.gz", _stand_in)
    for (latency, mixture), (seconds, loglik) in _RECORDED.items():
        task = f"{'Mixture' if mixture else 'Non-mixture'} {latency} with background, {name}"
        loglik = loglik if name == "colon_registry" else np.nan
        peer = "flexsurvcure (recorded)", seconds, loglik, _TIMES_FASTER
        yield _row(task, table, f"sex | {latency}(sex)", mixture, peer)
    for latency in "gompertz", "gamma", "flexible":
        found = run_r("flexsurv_fit", table, latency=latency)
        peer = "flexsurv", found["seconds"], found["loglik"], 2
        yield _row(f"The same without cure, {latency}", table, f"0 | {latency}(sex)", True, peer)
