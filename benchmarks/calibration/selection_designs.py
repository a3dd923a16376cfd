"""Collections of studies with many predictors, drawn over the range that users bring."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from _modelkit.numerics.compiled import Floats, Ints
from benchmarks.calibration.cure_designs import band, pick

# Effects are drawn as log odds ratios. These make them about as easy to see in each family.
UNITS = {"binomial": 1.0, "gaussian": 0.5, "poisson": 0.3, "cox": 0.7, "ordinal": 1.0}
_NEW_STUDIES, _NEW_ROWS = 40, 50


class Design(NamedTuple):
    """Training studies, new ones from the same population, and the truth behind both."""

    features: dict[str, str]
    truth: str
    family: str
    formula: str
    names: list[str]
    table: pd.DataFrame
    new: pd.DataFrame  # with columns as predictors, `eta` is the fixed part of the truth; else all
    effects: pd.Series  # the mean effect of each variable that matters, perhaps zero
    level: float  # the effect of `site`, which is constant within a study
    sd: float  # of the studies' intercepts
    link: str | None = None

    @property
    def keywords(self) -> dict[str, Any]:
        free = ["site"] * ("site" in self.formula)
        family = {"family": self.family, "link": self.link}
        return family | {"unpenalized": free, "eval_env": {"names": self.names}}

    def false(self, selected: list[str]) -> int:
        """How many do not matter. A pair is the same in either orientation."""
        true = {frozenset(name.split(">")) for name in [*self.effects.index, "site"]}
        return sum(frozenset(name.split(">")) not in true for name in selected)


class _Studies(NamedTuple):
    """The training rows come first."""

    study: Ints
    n_rows: int
    features: dict[str, str]

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "_Studies":
        count = log_uniform(rng, 3, 50)
        shares = rng.dirichlet(np.full(count, pick(rng, {100.0: 1, 2.0: 1})))
        sizes = 10 + rng.multinomial(max(log_uniform(rng, 250, 1500) - 10 * count, 0), shares)
        features = {"studies": band(count, 3, 5, 10, 20, 50)}
        features["rows"] = band(sizes.sum(), 250, 500, 1000, 1500)
        everyone = np.append(sizes, np.full(_NEW_STUDIES, _NEW_ROWS))
        return cls(np.repeat(np.arange(len(everyone)), everyone), int(sizes.sum()), features)

    def vary(self, rng: np.random.Generator, sds: Any) -> Floats:
        """For each row, its study's deviations, with these standard deviations."""
        return (sds * rng.normal(size=(self.study[-1] + 1, *np.shape(sds))))[self.study]

    def tables(self, x: Floats, names: list[str], **columns: Any) -> list[pd.DataFrame]:
        labels = pd.DataFrame({"study": self.study, **columns})
        table = pd.concat([labels, pd.DataFrame(x, columns=names)], axis=1)
        return [table[: self.n_rows], table[self.n_rows :]]


def log_uniform(rng: np.random.Generator, low: float, high: float) -> int:
    return round(np.exp(rng.uniform(np.log(low), np.log(high))))


def _correlated(rng: np.random.Generator, n: int, p: int) -> tuple[Floats, dict[str, str]]:
    kind = pick(rng, {"independent": 1, "equal": 1, "autoregressive": 1, "blocks": 1})
    x, rho = rng.normal(size=(n, p)), rng.uniform(0.1, 0.8) * (kind != "independent")
    if kind == "autoregressive":
        for j in range(1, p):
            x[:, j] = rho * x[:, j - 1] + np.sqrt(1 - rho**2) * x[:, j]
    else:
        blocks = np.arange(p) // (p if kind == "equal" else log_uniform(rng, 3, max(p / 3, 4)))
        x = np.sqrt(1 - rho) * x + np.sqrt(rho) * rng.normal(size=(n, blocks[-1] + 1))[:, blocks]
    return x, {"structure": kind, "correlation": band(rho, 0, 0.1, 0.3, 0.55, 0.8)}


_SHAPES: dict[str, Callable[[Floats], Floats]] = {
    "normal": lambda x: x,
    "skewed": lambda x: np.exp(0.6 * x),
    "tied": lambda x: np.round(np.maximum(x, 0.0), 1),
    "binary": lambda x: 1.0 * (x > 0.3),
}


def responses(rng: np.random.Generator, family: str, eta: Floats) -> Floats:
    """For a Cox or an ordinal model, the linear predictor, from which its study draws them."""
    if family in ("cox", "ordinal"):
        return eta
    if family == "binomial":
        return rng.binomial(1, special.expit(eta))
    return rng.normal(eta) if family == "gaussian" else rng.poisson(np.exp(np.minimum(eta, 6.0)))


def column_design(
    rng: np.random.Generator, truth: str, most: int = 2000, family: str = ""
) -> Design:
    """Up to `most` predictors that are given as they are."""
    studies, p = _Studies.draw(rng), log_uniform(rng, 10, most)
    family = family or pick(rng, {"binomial": 3, "gaussian": 1, "poisson": 1})
    x, features = _correlated(rng, len(studies.study), p)
    values = pick(rng, {"normal": 2, "skewed": 1, "tied": 1, "binary": 1})
    x = _SHAPES[values](x)
    x = (x - x.mean(axis=0)) / x.std(axis=0)

    beta, sds, order = np.zeros(p), np.zeros(p), rng.permutation(p)
    signs = np.where(rng.random(p) < pick(rng, {0.5: 1, 1.0: 1}), 1.0, -1.0)
    if truth == "sparse":
        k = rng.integers(1, min(6, p // 3) + 1)
        beta[order[:k]] = signs[:k] * rng.uniform(0.4, 1.2, k)
    elif truth == "diffuse":
        k = round(p * rng.uniform(0.5, 1.0))
        beta[order[:k]] = signs[:k] * np.abs(rng.normal(size=k))
        beta *= rng.uniform(0.5, 2.0) / (x @ beta).std()
    slopes = pick(rng, {"not modelled": 1, "none": 1, "with the effects": 2, "of mean zero": 1})
    if slopes in ("with the effects", "of mean zero"):
        sds = np.abs(beta) * rng.uniform(0.2, 0.8)
    if slopes == "of mean zero":
        sds[order[-2:]] = rng.uniform(0.3, 0.8)

    site, level = studies.vary(rng, 1.0), pick(rng, {0.0: 1, 0.3: 1}) * UNITS[family]
    sd, has_site = rng.uniform(0.0, 1.0), rng.random() < 0.3
    mean = UNITS[family] * (x @ beta + rng.uniform(-1.0, 0.5)) + has_site * level * site
    eta = mean + UNITS[family] * ((studies.vary(rng, sds) * x).sum(axis=1) + studies.vary(rng, sd))
    names = [f"x{j}" for j in range(p)]
    table, new = studies.tables(x, names, y=responses(rng, family, eta), site=site, eta=mean)
    bar = "1" if slopes == "not modelled" else "cols(names)"
    features |= studies.features | {"family": family, "values": values, "slopes": slopes}
    features |= {"predictors": band(p, 10, 30, 100, 500, 2000), "terms": "columns"}
    effects = pd.Series(UNITS[family] * beta, names)[(beta != 0) | (sds != 0)]
    formula = f"y ~ {'site + ' * has_site}cols(names) + ({bar} | study)"
    return Design(
        features, truth, family, formula, names, table, new, effects, level, UNITS[family] * sd
    )


def pair_design(
    rng: np.random.Generator, truth: str, most: int = 2000, family: str = "binomial"
) -> Design:
    """Up to `most` genes, whose pairs are screened. Each study shifts every gene its own way."""
    studies, p = _Studies.draw(rng), log_uniform(rng, 20, most)
    x, features = _correlated(rng, len(studies.study), p)
    typical, order = rng.normal(0.0, rng.uniform(0.3, 1.5), p), rng.permutation(p)
    batches = studies.vary(rng, np.full(p, rng.uniform(0.0, 0.7)))
    sd = rng.uniform(0.0, 1.0)
    eta = studies.vary(rng, sd) + rng.uniform(-1.0, 0.5)
    slopes = pick(rng, {"not modelled": 1, "none": 1, "with the effects": 2})
    spread = rng.uniform(0.2, 0.6) * (slopes == "with the effects")
    if truth == "diffuse":
        # An unseen subtype moves many genes a little, and drives the outcome.
        k, subtype = round(p * rng.uniform(0.1, 0.6)), rng.normal(size=len(x))
        x[:, order[:k]] += np.outer(subtype, rng.normal(0.0, rng.uniform(0.1, 0.6), k))
        eta += rng.uniform(0.7, 2.5) * subtype * (1 + studies.vary(rng, spread))
    k = rng.integers(1, 6) * (truth == "sparse")
    first, second = order[:k], order[k : 2 * k]
    typical[second] = typical[first]
    x += typical + batches
    values = pick(rng, {"normal": 2, "skewed": 1, "tied": 1})
    x = np.round(np.maximum(x, -1.0), 1) if values == "tied" else _SHAPES[values](x)
    beta = rng.uniform(1.2, 2.5, k)
    eta += ((beta + studies.vary(rng, spread * beta)) * ((x[:, first] > x[:, second]) - 0.5)).sum(1)

    names = [f"g{j}" for j in range(p)]
    table, new = studies.tables(x, names, y=responses(rng, family, UNITS[family] * eta), eta=eta)
    features |= studies.features | {"family": family, "values": values, "slopes": slopes}
    features |= {"predictors": band(p, 10, 30, 100, 500, 2000), "terms": "pairs"}
    effects = pd.Series(
        UNITS[family] * beta, [f"g{a}>g{b}" for a, b in zip(first, second, strict=True)]
    )
    formula = f"y ~ tsp(names) + ({'1' if slopes == 'not modelled' else 'tsp'} | study)"
    return Design(
        features, truth, family, formula, names, table, new, effects, 0.0, UNITS[family] * sd
    )
