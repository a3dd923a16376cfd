"""Whether the rows and groups can support an unpenalized mixed model."""

import dataclasses

import numpy as np

from _modelkit.collinearity import independent_columns
from hetglmm.matrices import Matrices
from hetglmm.response import BINOMIAL, GAUSSIAN

MAX_COVARIANCE_PARAMETERS = 500
_USE_A_PENALTY = "PenalizedGLMM selects among many effects."


def without_redundant_columns(matrices: Matrices) -> tuple[Matrices, list[str]]:
    """Drop columns that repeat earlier ones of the fixed part, or of their own bar."""
    fixed, random = matrices.fixed, matrices.random
    informative = matrices.response.trials > 0
    rows = slice(None) if informative.all() else informative
    keep_fixed = independent_columns(fixed.values[rows])
    keep_random = np.ones(len(random.about), dtype=bool)
    bars = np.array([column.bar for column in random.about])
    for bar in np.unique(bars):
        keep_random[bars == bar] = independent_columns(random.values[rows][:, bars == bar])
    names = [*fixed.where(~keep_fixed).names, *random.where(~keep_random).names]
    kept = dataclasses.replace(
        matrices, fixed=fixed.where(keep_fixed), random=random.where(keep_random)
    )
    return kept, list(dict.fromkeys(names))


def check_enough_rows(matrices: Matrices) -> None:
    """Refuse as many fixed effects as there are observations."""
    n_fixed, response = len(matrices.fixed.about), matrices.response
    n_observations = int(response.trials @ matrices.frequencies)
    if n_fixed >= n_observations:
        raise ValueError(
            f"{n_fixed} fixed effects cannot be estimated from {n_observations} rows. "
            + _USE_A_PENALTY
        )


def check_enough_groups(matrices: Matrices, factor: str) -> None:
    """Refuse a covariance that has more dimensions than there are groups to show them."""
    n_groups, largest = int(matrices.groups.max()) + 1, max(matrices.blocks, default=0)
    n_parameters = sum(size * (size + 1) // 2 for size in matrices.blocks)
    if largest > n_groups:
        raise ValueError(
            f"{largest} correlated random effects cannot be estimated from {n_groups} levels of "
            f"{factor!r}. Use fewer, or make them independent with ||. {_USE_A_PENALTY}"
        )
    if n_parameters > MAX_COVARIANCE_PARAMETERS:
        raise ValueError(
            f"The random effects of {factor!r} have {n_parameters:,} covariance parameters, and "
            f"the limit is {MAX_COVARIANCE_PARAMETERS}. {_USE_A_PENALTY}"
        )


def check_replication(matrices: Matrices, factor: str, effects_per_group: int) -> None:
    """Refuse groups so small that their effects are the same thing as the rows' own noise."""
    n_groups, response = int(matrices.groups.max()) + 1, matrices.response
    n_observations = response.trials @ matrices.frequencies
    if response.family == BINOMIAL and n_observations <= n_groups:
        raise ValueError(
            f"Each level of {factor!r} has one row, and a single binary outcome says nothing "
            "about variation between groups. Group by something that repeats."
        )
    if response.family == GAUSSIAN and n_observations <= n_groups * effects_per_group:
        size = "one row" if n_observations <= n_groups else "no more rows than random effects"
        raise ValueError(
            f"The levels of {factor!r} have {size} each ({matrices.nobs} rows in {n_groups} "
            "groups), so variation between groups cannot be told from residual variation. Use "
            "fewer random effects, or group by something that repeats."
        )
