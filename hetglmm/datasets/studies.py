"""Simulated studies whose effects differ, in the design of Rashid, Li, Yeh and Ibrahim (2020)."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from _modelkit.arguments import check_choice
from _modelkit.numerics.compiled import Ints
from hetglmm.datasets.ordinal import draw_levels, even_thresholds
from hetglmm.design.response import BINOMIAL, GAUSSIAN, POISSON

_FAMILIES = {family.name: family for family in (BINOMIAL, POISSON, GAUSSIAN)}


def simulate_studies(
    n_samples: int = 500,
    n_predictors: int = 10,
    n_studies: int = 5,
    *,
    effects: Sequence[float] = (1.0, 1.0),
    sd: float = 1.0,
    family: str = "binomial",
    n_levels: int = 4,
    rng: int | np.random.Generator | None = None,
) -> pd.DataFrame:
    """Simulate several studies in which a few predictors matter, by amounts that vary.

    Predictors are independent and standard normal. The intercept, whose mean is zero, and the
    leading predictors have independent normal deviations in each study. The other predictors have
    no effect anywhere. Study 1 holds a third of the rows and the others share the rest.

    Parameters
    ----------
    n_samples, n_predictors, n_studies : int
        The numbers of rows, candidate predictors and studies.
    effects : sequence of float
        The mean effects of ``x1``, ``x2``, and so on.
    sd : float
        The between-study standard deviation of the intercept and of each of those effects.
    family : {"binomial", "poisson", "gaussian", "ordinal"}
        The response, with its canonical link, or else the cumulative logit. Gaussian errors have
        variance 1.
    n_levels : int
        Of an ordinal response, which is an ordered categorical of 1, 2, ... Its levels are equally
        likely where the linear predictor is 0.
    rng : int or numpy.random.Generator, optional
        The seed or source of random numbers.

    Returns
    -------
    pandas.DataFrame
        Columns ``y``, ``study`` (1, 2, ...) and ``x1``, ``x2``, ... Its ``attrs`` hold the truth:
        ``"predictors"`` (all names), ``"effects"`` and ``"sd"`` (by name, for the terms that
        have them) and ``"study_effects"`` (by name, each study's deviation). An ordinal
        response adds ``"thresholds"``.
    """
    if len(effects) > n_predictors:
        raise ValueError(f"{len(effects)} effects need as many predictors, not {n_predictors}.")
    check_choice("family", family, [*_FAMILIES, "ordinal"])
    generator = np.random.default_rng(rng)
    study = np.repeat(np.arange(n_studies), _study_sizes(n_samples, n_studies))
    x = generator.standard_normal((n_samples, n_predictors))
    means = np.array([0.0, *effects])
    deviations = generator.normal(0.0, sd, (n_studies, means.size))
    design = np.column_stack([np.ones(n_samples), x[:, : len(effects)]])
    eta = np.sum(design * (means + deviations[study]), axis=1)
    if chosen := _FAMILIES.get(family):
        y = chosen.draw(chosen.mean(eta), np.ones(n_samples), chosen.neutral, generator)
        y = y.astype(int) if chosen.is_discrete else y
    else:
        y = draw_levels(eta, n_levels, generator)

    names = [f"x{j + 1}" for j in range(n_predictors)]
    terms = ["Intercept", *names[: len(effects)]]
    table = pd.DataFrame({"y": y, "study": study + 1, **dict(zip(names, x.T, strict=True))})
    table.attrs = {
        "predictors": names,
        "effects": dict(zip(terms, means.tolist(), strict=True)),
        "sd": dict.fromkeys(terms, float(sd)),
        "study_effects": dict(zip(terms, deviations.T.tolist(), strict=True)),
    }
    if family == "ordinal":
        table.attrs["thresholds"] = even_thresholds(n_levels).tolist()
    return table


def _study_sizes(n_samples: int, n_studies: int) -> Ints:
    if n_studies == 1:
        return np.array([n_samples])
    first = n_samples // 3
    if n_studies < 1 or first < 1 or n_samples - first < n_studies - 1:
        raise ValueError(f"{n_samples} rows cannot be shared among {n_studies} studies.")
    each, extra = divmod(n_samples - first, n_studies - 1)
    return np.array([first, *(each + (k < extra) for k in range(n_studies - 1))])
