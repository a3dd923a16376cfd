"""Information criteria and likelihood-ratio tests for fits to the same rows."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import pandas as pd
from scipy import special

from _modelkit.numerics.compiled import Floats
from _modelkit.results.base import Results

Compared = TypeVar("Compared", bound=Results)

_ROUNDING = 1e-6  # in a log-likelihood, and in a share of a column's length


def comparison_table(
    fits: Sequence[Compared],
    objection: Callable[[Compared, Compared], str | None],
    on_boundary: Callable[[Compared, Compared], int] = lambda *_: 0,
    units: Callable[[Compared, Compared], tuple[float, float]] = lambda *_: (np.inf, np.inf),
) -> pd.DataFrame:
    """One row for each fit, in order. Each is tested against the fit above it.

    `objection(smaller, larger)` says why two fits have no chi-squared test, if they have none.
    `on_boundary(smaller, larger)` counts the variances of the larger that are zero in the smaller.
    `units(smaller, larger)` counts the groups or rows that an added effect is learned from, and
    the degrees of freedom that they leave.
    """
    criteria = ("n_params", "llf", "aic", "bic")
    names = pd.Index([f.model.formula or f"model {i}" for i, f in enumerate(fits, 1)], name="model")
    table = pd.DataFrame({name: [getattr(fit, name) for fit in fits] for name in criteria}, names)
    tests = [(np.nan, np.nan, np.nan, "")]
    for pair in itertools.pairwise(fits):
        smaller, larger = sorted(pair, key=lambda fit: fit.n_params)
        reason = _common_objection(smaller, larger, objection)
        statistic, df = max(2 * (larger.llf - smaller.llf), 0.0), larger.n_params - smaller.n_params
        if reason:
            tests.append((np.nan, np.nan, np.nan, f"no test: {reason}"))
        elif boundary := on_boundary(smaller, larger):
            tests.append((statistic, df, *boundary_pvalue(statistic, df, boundary)))
        else:
            tests.append((statistic, df, *_pvalue(statistic, df, *units(smaller, larger))))
    tested = pd.DataFrame(tests, table.index, ["chi2", "df", "pvalue", "note"])
    return pd.concat((table, tested), axis=1)


def check_same_rows(first: pd.Series, second: pd.Series) -> None:
    """Refuse two fits whose rows have different labels, in whatever order."""
    if not np.array_equal(np.sort(first), np.sort(second)):
        raise ValueError(
            f"The fits use different rows ({len(first):,} and {len(second):,}), so their "
            "likelihoods cannot be compared. Usually a variable has missing values: drop those "
            "rows first, and fit both models to what is left."
        )


def spans(larger: Floats, smaller: Floats) -> bool:
    """Whether each column of `smaller` is a combination of the columns of `larger`."""
    basis, _ = np.linalg.qr(larger)
    left = smaller - basis @ (basis.T @ smaller)
    return bool((np.linalg.norm(left, axis=0) <= _ROUNDING * np.linalg.norm(smaller, axis=0)).all())


def _pvalue(statistic: float, df: float, n_units: float, left: float) -> tuple[float, str]:
    """With a note on the reference distribution, unless it is the plain chi-squared.

    In a balanced linear model the statistic is exactly n log(1 + F df / left).
    """
    if np.isinf(left):
        return special.chdtrc(df, statistic), ""
    ratio = special.expm1(statistic / n_units) * left / df
    return special.fdtrc(df, left, ratio), f"as F({df:g}, {left:g})"


def boundary_pvalue(statistic: float, df: float, on_boundary: int) -> tuple[float, str]:
    """For added variances, with a note on the reference distribution.

    The equal mixture is the limit for one variance (Stram and Lee 1994). For several, the weights
    depend on the design, and no other mixture has a heavier tail (Kodde and Palm 1986).
    """
    fewer = special.chdtrc(df - 1, statistic) if df > 1 else 0.0
    pvalue = 0.5 * (fewer + special.chdtrc(df, statistic)) if statistic > _ROUNDING else 1.0
    bound = ", an upper bound" * (on_boundary > 1)
    return pvalue, f"boundary: mixture of chi2({df - 1:g}) and chi2({df:g}){bound}"


def _common_objection(
    smaller: Compared, larger: Compared, objection: Callable[[Compared, Compared], str | None]
) -> str | None:
    if not (smaller.converged and larger.converged):
        return "a fit did not converge"
    if reason := objection(smaller, larger):
        return reason
    if smaller.n_params == larger.n_params:
        return "the same model"
    slack = max(_ROUNDING, smaller.record.llf_error + larger.record.llf_error)
    if larger.llf < smaller.llf - slack:
        return "the larger model is at a lower, local maximum"
    return None
