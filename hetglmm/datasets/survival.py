"""Simulated times to an event, in several studies whose effects differ."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from _modelkit.numerics.compiled import Floats, Ints

# A median survival of two years. With five years of follow-up, about half of the events are seen.
_LOG_HAZARDS = {0.0: float(np.log(np.log(2.0) / 2.0))}
FOLLOW_UP = 5.0


def simulate_survival(
    n_samples: int = 500,
    n_predictors: int = 10,
    n_studies: int = 5,
    *,
    effects: Sequence[float] = (0.7, 0.7),
    sd: float = 0.5,
    loadings: ArrayLike | None = None,
    log_hazards: Mapping[float, float] | None = None,
    follow_up: float = FOLLOW_UP,
    rng: int | np.random.Generator | None = None,
) -> pd.DataFrame:
    """Simulate survival in several studies where a few predictors matter, by amounts that vary.

    Hazards are proportional given the study. Predictors are independent and standard normal.
    Each study's level, and its effects of the leading predictors, deviate from their means by
    ``sd * loadings @ a``, where `a` is standard normal. The others have no effect anywhere.

    Parameters
    ----------
    n_samples, n_predictors, n_studies : int
        The numbers of patients, candidate predictors and studies, which are of equal size.
    effects : sequence of float
        The mean log hazard ratios of ``x1``, ``x2``, and so on.
    sd : float
        The between-study standard deviation of the level and of each of those effects.
    loadings : array-like, optional
        A row for the level and one for each effect, and a column for each common factor, as in
        Heiling and others (arXiv:2504.00755). By default the deviations are independent.
    log_hazards : mapping of float to float, optional
        The log baseline hazard from each time on, starting with time 0. By default it is
        constant, with a median survival of 2.
    follow_up : float
        Censoring is uniform from 0 to this time. With ``numpy.inf`` there is none.
    rng : int or numpy.random.Generator, optional
        The seed or source of random numbers.

    Returns
    -------
    pandas.DataFrame
        Columns ``time``, ``event`` (1, or 0 if censored), ``study`` (1, 2, ...) and ``x1``,
        ``x2``, ... Its ``attrs`` hold the truth: ``"predictors"`` (all names), ``"effects"`` and
        ``"sd"`` (by name, for the terms that have them) and ``"study_effects"`` (by name, each
        study's deviation). The level is called ``"Intercept"``, and has no mean effect.

    Examples
    --------
    >>> patients = simulate_survival(200, 3, 4, rng=0)
    >>> list(patients.columns)
    ['time', 'event', 'study', 'x1', 'x2', 'x3']
    """
    if len(effects) > n_predictors:
        raise ValueError(f"{len(effects)} effects need as many predictors, not {n_predictors}.")
    if not 1 <= n_studies <= n_samples:
        raise ValueError(f"n_studies must be from 1 to n_samples ({n_samples}), not {n_studies}.")
    if sd < 0:
        raise ValueError("sd is a standard deviation, so it cannot be negative.")
    means = np.array([0.0, *effects])
    factor = sd * (np.eye(means.size) if loadings is None else np.asarray(loadings, dtype=float))
    if factor.ndim != 2 or len(factor) != means.size:
        raise ValueError(
            f"loadings needs {means.size} rows, one for the level and one for each effect, but "
            f"its shape is {factor.shape}."
        )
    generator = np.random.default_rng(rng)
    study = np.arange(n_samples) * n_studies // n_samples
    x = generator.standard_normal((n_samples, n_predictors))
    deviations = generator.standard_normal((n_studies, factor.shape[1])) @ factor.T
    design = np.column_stack([np.ones(n_samples), x[:, : len(effects)]])
    eta = np.sum(design * (means + deviations[study]), axis=1)
    time, event = draw_times(eta, generator, log_hazards, follow_up)

    names = [f"x{j + 1}" for j in range(n_predictors)]
    terms = ["Intercept", *names[: len(effects)]]
    outcome = {"time": time, "event": event, "study": study + 1}
    table = pd.DataFrame({**outcome, **dict(zip(names, x.T, strict=True))})
    table.attrs = {
        "predictors": names,
        "effects": dict(zip(terms[1:], means[1:].tolist(), strict=True)),
        "sd": dict(zip(terms, np.linalg.norm(factor, axis=1).tolist(), strict=True)),
        "study_effects": dict(zip(terms, deviations.T.tolist(), strict=True)),
    }
    return table


def draw_times(
    eta: Floats,
    rng: np.random.Generator,
    log_hazards: Mapping[float, float] | None = None,
    follow_up: float = FOLLOW_UP,
) -> tuple[Floats, Ints]:
    """The times and event flags of rows with the log relative hazards `eta`."""
    steps = sorted((_LOG_HAZARDS if log_hazards is None else log_hazards).items())
    if not steps or steps[0][0] != 0 or not np.isfinite(steps).all():
        raise ValueError("log_hazards must map times, from 0 on, to finite log hazards.")
    if not follow_up > 0:
        raise ValueError(f"follow_up must be positive, not {follow_up}.")
    starts, levels = np.array(steps, dtype=float).T
    rates = np.exp(levels)
    reached = np.r_[0.0, np.cumsum(rates[:-1] * np.diff(starts))]
    needed = rng.exponential(size=eta.size) * np.exp(-eta)
    piece = np.searchsorted(reached, needed, side="right") - 1
    failure = starts[piece] + (needed - reached[piece]) / rates[piece]
    censoring = follow_up * (1.0 - rng.random(eta.size))
    return np.minimum(failure, censoring), (failure <= censoring).astype(np.int64)
