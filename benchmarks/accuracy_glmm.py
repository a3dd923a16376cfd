"""How often default fits of mixed models converge, and how often their intervals cover."""

import functools
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

import hetglmm
from benchmarks.harness import Row, benchmark, mean_with_error, seeds

TRUTH = pd.Series({"Intercept": 0.3, "x": 0.5, "arm": -0.4})
SLOPE, CROSSED, NESTED = "(x | g)", "(1 | g) + (1 | item)", "(1 | g/half)"
LINKS = {"logit": expit, "probit": ndtr, "cloglog": lambda eta: -np.expm1(-np.exp(eta))}


class Kind(NamedTuple):
    family: str
    link: str
    bars: str
    reml: bool = False

    def __str__(self) -> str:
        return f"{self.family} ({self.link}), {self.bars}" + ", REML" * self.reml


KINDS = [
    *(
        Kind(family, link, bars)
        for family, link in [
            *(("binomial", link) for link in LINKS),
            *((family, "log") for family in ("poisson", "negativebinomial", "gamma", "gaussian")),
            ("gaussian", "identity"),
        ]
        for bars in (SLOPE, CROSSED)
    ),
    Kind("binomial", "logit", NESTED),
    Kind("gaussian", "identity", SLOPE, reml=True),
]
PENALIZED = [
    ("binomial", "mcp", "diagonal"),
    ("poisson", "mcp", "diagonal"),
    ("gaussian", "mcp", "diagonal"),
    ("binomial", "ridge", "shared"),
]


def draw(kind: Kind, seed: int) -> pd.DataFrame:
    """20 to 50 groups of 10 to 30 rows. `x` varies within groups, and `arm` between them."""
    # Each kind has its own draws, so that one run of luck does not move every row of the table.
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    n_groups = rng.integers(20, 51)
    g = np.repeat(np.arange(n_groups), rng.integers(10, 31, n_groups))
    x, item, half = rng.normal(size=len(g)), rng.integers(20, size=len(g)), np.arange(len(g)) % 2
    eta = TRUTH["Intercept"] + TRUTH["x"] * x + TRUTH["arm"] * (g % 2)
    eta += rng.normal(0, 0.7, n_groups)[g]
    eta += {
        SLOPE: rng.normal(0, 0.4, n_groups)[g] * x,
        CROSSED: rng.normal(0, 0.5, 20)[item],
        NESTED: rng.normal(0, 0.5, (n_groups, 2))[g, half],
    }[kind.bars]
    mean = {**LINKS, "log": np.exp, "identity": np.asarray}[kind.link](eta)
    y = {
        "binomial": lambda: rng.binomial(1, mean),
        "poisson": lambda: rng.poisson(mean),
        "gaussian": lambda: rng.normal(mean),
        "gamma": lambda: rng.gamma(3, mean / 3),
        "negativebinomial": lambda: rng.negative_binomial(2, 2 / (2 + mean)),
    }[kind.family]()
    return pd.DataFrame({"y": y, "x": x, "arm": g % 2, "g": g, "item": item, "half": half})


@functools.cache
def outcomes(kind: Kind) -> pd.DataFrame:
    """For each data set, whether the fit converged and whether each interval holds the truth."""
    rows, formula = [], f"y ~ x + arm + {kind.bars}"
    for seed in seeds(1000):
        with warnings.catch_warnings(action="ignore"):
            model = hetglmm.glmm(formula, draw(kind, seed), family=kind.family, link=kind.link)
            fit = model.fit(reml=kind.reml)
        limits = fit.conf_int().loc[TRUTH.index]
        rows.append({"converged": fit.converged, **TRUTH.between(limits[0], limits[1])})
    return pd.DataFrame(rows)


def penalized_fit_converges(family: str, penalty: str, cov: str, seed: int) -> bool:
    table = hetglmm.datasets.simulate_studies(300, 6, 5, sd=0.5, family=family, rng=seed)
    slopes = " + ".join(table.attrs["predictors"])
    formula = f"y ~ {slopes} + ({slopes} | study)"
    with warnings.catch_warnings(action="ignore"):
        model = hetglmm.penalized_glmm(formula, table, family=family, penalty=penalty, cov=cov)
        return model.fit().converged


@benchmark("A11-glmm")
def coverage() -> Iterator[Row]:
    for kind in KINDS:
        covered = 100 * outcomes(kind)[TRUTH.index]
        text = "; ".join(f"{name} {mean_with_error(covered[name], 1)[1]}" for name in covered)
        met = covered.mean().between(92, 98).all()
        yield Row(f"Coverage in %, {kind}", text, "92 to 98", bool(met))


def convergence_row(model: str, count: int) -> Row:
    return Row(f"Fits that converge, {model}", f"{count:,} of 1,000", "995", count >= 995)


@benchmark("A12-glmm")
def convergence() -> Iterator[Row]:
    for kind in KINDS:
        yield convergence_row(str(kind), int(outcomes(kind).converged.sum()))


@benchmark("A12-penalized")
def penalized_convergence() -> Iterator[Row]:
    for model in PENALIZED:
        count = sum(penalized_fit_converges(*model, seed) for seed in seeds(1000))
        yield convergence_row(", ".join(model), count)
