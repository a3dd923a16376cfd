"""Whether the rows and groups can support an unpenalized mixed model."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from _modelkit.collinearity import independent_columns
from hetglmm.engine.covariance import block_slices
from hetglmm.grouping import Grouping, is_nested
from hetglmm.matrices import Matrices

MAX_COVARIANCE_PARAMETERS = 500
_USE_A_PENALTY = "PenalizedGLMM selects among many effects."


def without_redundant_columns(matrices: Matrices) -> tuple[Matrices, list[str]]:
    """Drop columns that repeat earlier ones of the fixed part, or of their own bar."""
    fixed, random = matrices.fixed, matrices.random
    informative = matrices.response.trials > 0
    rows = slice(None) if informative.all() else informative
    keep_fixed = independent_columns(fixed.values[rows])
    keep_random = np.ones(len(random.about), dtype=bool)
    for own in block_slices(list(Counter(column.bar for column in random.about).values())):
        keep_random[own] = independent_columns(random.values[rows, own])
    if keep_fixed.all() and keep_random.all():
        return matrices, []
    names = [*fixed.where(~keep_fixed).names, *random.where(~keep_random).names]
    kept = dataclasses.replace(
        matrices, fixed=fixed.where(keep_fixed), random=random.where(keep_random)
    )
    return kept, list(dict.fromkeys(names))


def check_enough_rows(matrices: Matrices) -> None:
    """Refuse as many fixed effects as there are observations."""
    n_fixed, n_observations = len(matrices.fixed.about), _count_observations(matrices)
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
    n_groups, family = int(matrices.groups.max()) + 1, matrices.response.family
    n_observations = _count_observations(matrices)
    if family.is_binomial and n_observations <= n_groups:
        raise ValueError(
            f"Each level of {factor!r} has one row, and a single binary outcome says nothing "
            "about variation between groups. Group by something that repeats."
        )
    if family.name == "gaussian" and n_observations <= n_groups * effects_per_group:
        size = "one row" if n_observations <= n_groups else "no more rows than random effects"
        raise ValueError(
            f"The levels of {factor!r} have {size} each ({matrices.nobs} rows in {n_groups} "
            "groups), so variation between groups cannot be told from residual variation. Use "
            "fewer random effects, or group by something that repeats."
        )


def check_factors(matrices: Matrices, groupings: Sequence[Grouping]) -> None:
    """Refuse a factor whose effects are all zero, the rows' own noise, or another factor's."""
    present = {column.factor for column in matrices.random.about}
    for k, grouping in enumerate(groupings):
        if k not in present:
            raise ValueError(
                f"The random-effect columns of {grouping.name!r} are 0 in every row. Leave its "
                "bar out."
            )
    factors = {g.name: own for g, own in zip(groupings, matrices.by_factor(), strict=True)}
    for name, own in factors.items():
        check_replication(own, name, max(own.blocks))
    for (first, a), (second, b) in itertools.combinations(factors.items(), 2):
        alike = a.groups.max() == b.groups.max() and is_nested(a.groups, b.groups)
        if alike and set(a.random.names) & set(b.random.names):
            raise ValueError(
                f"{first!r} and {second!r} put the rows in the same groups, so their variances "
                "cannot be told apart. Keep one of them."
            )


def _count_observations(matrices: Matrices) -> int:
    """Each binomial trial is an observation, but a prior weight makes none."""
    if not matrices.response.family.is_binomial:
        return matrices.nobs
    return int(np.ceil(matrices.response.trials) @ matrices.frequencies)
