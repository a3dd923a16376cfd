"""Whether the rows and groups can support an unpenalized mixed model."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from _modelkit.data.values import listing
from _modelkit.design.collinearity import Aliases, find_aliases, independent_columns
from _modelkit.design.grouping import Grouping
from _modelkit.families.family import Extras
from _modelkit.mixed.covariance import block_slices
from _modelkit.numerics.compiled import Bools
from _modelkit.results.comparison import spans
from hetglmm.design.counts import Counts, beside_baseline
from hetglmm.design.matrices import Column, Columns, Matrices
from hetglmm.design.variances import unknown_variances

MAX_COVARIANCE_PARAMETERS = 500
_NO_RESIDUAL = 1e-11  # of the range of the response
_USE_A_PENALTY = "PenalizedGLMM selects among many effects."


class Redundant(NamedTuple):
    """The columns that the fixed part, or one bar, left out."""

    aliases: Aliases
    columns: tuple[Column, ...]  # those that it names: the kept ones, then the others


def without_redundant_columns(matrices: Matrices) -> tuple[Matrices, list[str]]:
    """Drop columns that repeat earlier ones of the fixed part, or of their own bar."""
    fixed, random = matrices.fixed, matrices.random
    informative = matrices.response.trials > 0
    rows = slice(None) if informative.all() else informative
    keep_fixed = independent_columns(beside_baseline(matrices)[rows])
    keep_random = _independent_by_bar(random, rows)
    names = [*fixed.where(~keep_fixed).names, *random.where(~keep_random).names]
    if (sides := matrices.sides) and not (keep := _independent_by_bar(sides, rows)).all():
        names += sides.where(~keep).names
        matrices = matrices.with_sides(sides.where(keep))
    if not names:
        return matrices, []
    kept = dataclasses.replace(
        matrices, fixed=fixed.where(keep_fixed), random=random.where(keep_random)
    )
    return kept, list(dict.fromkeys(names))


def _independent_by_bar(columns: Columns, rows: Bools | slice) -> Bools:
    keep = np.ones(len(columns.about), dtype=bool)
    for own in block_slices(list(Counter(column.bar for column in columns.about).values())):
        keep[own] = independent_columns(columns.values[rows, own])
    return keep


def relations(whole: Matrices, usable: Matrices, screened: bool) -> tuple[Redundant, ...]:
    """How the columns that `usable` lacks follow from its own.

    A `screened` pair was only a candidate, so the model makes no claim about one that it lacks.
    """
    found, rows = [], whole.response.trials > 0
    parts = [(own.with_intercept().fixed, own.random, own.sides) for own in (whole, usable)]
    for part, kept in [
        (all_, some.about) for all_, some in zip(*parts, strict=True) if all_ and some
    ]:
        for bar in dict.fromkeys(column.bar for column in part.about):
            wanted = [c.bar == bar and (c in kept or not (screened and c.pair)) for c in part.about]
            own = part.where(np.array(wanted))
            keep = np.array([column in kept for column in own.about])
            if not keep.all():
                aliases = find_aliases(own.values[rows], keep, own.names)
                if bar == -1 and whole.response.times is not None:
                    aliases = _aliases_beside_baseline(dataclasses.replace(whole, fixed=own), keep)
                by_name = dict(zip(own.names, own.about, strict=True))
                columns = tuple(by_name[name] for name in aliases.kept + aliases.left_out)
                found.append(Redundant(aliases, columns))
    return tuple(found)


def _aliases_beside_baseline(matrices: Matrices, keep: Bools) -> Aliases:
    """New rows do not show what the baseline took, so a relation may miss by as much."""
    X, names = matrices.fixed.values, matrices.fixed.names
    aliases = find_aliases(beside_baseline(matrices), keep, names)
    gaps = X[:, np.isin(names, aliases.kept)] @ aliases.weights - X[:, ~keep]
    return aliases._replace(slack=aliases.slack + np.abs(gaps).max(axis=0))


def check_enough_rows(matrices: Matrices) -> None:
    """Refuse as many fixed effects as there are observations."""
    n_fixed, n_observations = len(matrices.fixed.about), _count_observations(matrices)
    unit = "rows"
    if matrices.response.times is not None:
        n_observations, unit = int(matrices.frequencies @ matrices.response.y), "events"
    if n_fixed >= n_observations:
        raise ValueError(
            f"{n_fixed} fixed effects cannot be estimated from {n_observations} {unit}. "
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
    if (family.is_binomial or family.is_ordinal) and n_observations <= n_groups:
        raise ValueError(
            f"Each level of {factor!r} has one row, and a single "
            f"{'binary' if family.is_binomial else 'ordinal'} outcome says nothing "
            "about variation between groups. Group by something that repeats."
        )
    if matrices.response.times is not None and _are_single_patients(matrices):
        size = "row" if n_observations <= n_groups else "row at a time, and one event at most"
        raise ValueError(
            f"Each level of {factor!r} has one {size}, so variation between groups cannot be told "
            "from the shape of the baseline hazard. Group by something that repeats, or leave the "
            "bar out: rows that only split a patient's follow-up need none."
        )
    # The shape of a gamma response tells its noise from normal effects.
    has_rival = not family.is_discrete and family.name != "gamma"
    if has_rival and n_observations <= n_groups * effects_per_group:
        size = "one row" if n_observations <= n_groups else "no more rows than random effects"
        raise ValueError(
            f"The levels of {factor!r} have {size} each ({matrices.nobs} rows in {n_groups} "
            "groups), so variation between groups cannot be told from residual variation. Use "
            "fewer random effects, or group by something that repeats."
        )


def check_variation_within(matrices: Matrices, factor: str) -> None:
    """Refuse a response that the groups' intercepts alone reproduce: there is then no maximum."""
    response, family = matrices.response, matrices.response.family
    if family.is_discrete and not (family.is_binomial or family.is_ordinal):
        return
    rows = slice(None) if response.trials.all() else response.trials > 0
    y, groups = response.y[rows], matrices.groups[rows]
    levels = np.empty(groups.max() + 1)
    levels[groups] = y
    if np.abs(levels[groups] - y).max() > 1e-14 * np.abs(y).max():
        return
    if family.is_binomial and ((y > 0) & (y < 1)).any():
        return
    # A gamma response with a level for each row is overdispersed, but not reproduced.
    repeats = _count_observations(matrices) > len(levels)
    if repeats and (np.ptp(matrices.random.values, axis=0) == 0).any():
        raise ValueError(
            f"The response {response.name!r} never varies within a level of {factor!r}, so the "
            "likelihood has no maximum. If the levels are patients, keep one row for each and "
            "leave the bar out. If they are studies, their differences cannot be told from the "
            "outcome's: add studies in which it varies."
        )


def check_residual(matrices: Matrices, extras: Extras) -> None:
    """Refuse a fit that ended with no residual but rounding error, and so at no maximum."""
    response, seen = matrices.response, matrices.response.trials > 0
    y = response.y[seen]
    largest = np.abs(y).max()
    variance = np.max(response.family.variance(largest, matrices.row_values(extras)))
    noise = np.sqrt(variance / response.trials[seen].mean())
    if noise < max(_NO_RESIDUAL * np.ptp(y), 1e-14 * largest):
        raise ValueError(
            f"The fixed and random effects reproduce {response.name!r} exactly, so the likelihood "
            "has no maximum. Use fewer effects, or check that it is measured afresh in each row."
        )


def check_variances(matrices: Matrices, groupings: Sequence[Grouping]) -> None:
    """Refuse variances and correlations that no response could determine."""
    if not groupings or (unknown := unknown_variances(matrices)) is None:
        return
    about = [matrices.random.about[j] for j in unknown.columns]
    effects = {
        groupings[k].name: [column.name for column in about if column.factor == k]
        for k in dict.fromkeys(column.factor for column in about)
    }
    terms = " and of ".join(f"{listing(names)} by {name!r}" for name, names in effects.items())
    if unknown.is_absorbed:
        _check_left_over(matrices, groupings, unknown.columns)
        raise ValueError(
            "The fixed effects leave too little to estimate the variances and correlations of "
            f"{terms}{' beside the residual' * unknown.residual}: they use up the levels or rows "
            "that would show them. Use fewer fixed effects, or fewer random ones."
        )
    if unknown.residual:
        raise ValueError(
            f"The variances of {terms} cannot be told from residual variation: together these "
            "effects give each row a value of its own. Use fewer, such as a random intercept "
            "alone, or repeat the measurements within a level."
        )
    if len(effects) > 1:
        raise ValueError(
            f"The variances of {terms} cannot be told apart: they put the rows in the same groups, "
            "so one term can stand in for another. Leave out one of the terms."
        )
    ((factor, names),) = effects.items()
    raise ValueError(
        f"The levels of {factor!r} cannot tell apart the variances and correlations of "
        f"{listing(names)}: some repeat others, or take too few values within a level. Leave out "
        "a repeated effect or the slope of a predictor that is constant there, or use "
        f"(0 + C(predictor) || {factor})."
    )


def _check_left_over(matrices: Matrices, groupings: Sequence[Grouping], columns: list[int]) -> None:
    """Name any of these columns of Z that the fixed effects reproduce in each level."""
    rows = matrices.response.trials > 0
    X = matrices.fixed.values[rows]
    for j in columns:
        z, column = matrices.random.values[rows, j], matrices.random.about[j]
        codes, factor = matrices.codes[column.factor, rows], groupings[column.factor].name
        used = np.unique(codes[z != 0])
        if len(used) <= X.shape[1] and spans(X, z[:, None] * (codes[:, None] == used)):
            few = f" (it is 0 in all levels but {len(used)})" * (len(used) < len(np.unique(codes)))
            raise ValueError(
                f"The fixed effects already give each level of {factor!r} its own {column.name}"
                f"{few}, so nothing is left for a random one. Leave it out of one part or the "
                "other."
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
        check_variation_within(own, name)
    if groupings and matrices.response.times is not None:
        check_compared(matrices, groupings)
        matrices = Counts.of(matrices, np.zeros(len(matrices.offset))).matrices
    check_variances(matrices.with_intercept(), groupings)


def check_compared(matrices: Matrices, groupings: Sequence[Grouping]) -> None:
    """Refuse a random effect of a Cox model that its baseline takes over, whatever the values."""
    own, about = matrices.risk_sets, matrices.random.about
    values = np.sin(1.0 + matrices.codes[[column.factor for column in about]].T)
    probes = matrices.random.values * values
    left = np.abs(own.centred(own.weight, probes)).max(axis=0)
    for column in itertools.compress(about, left <= 1e-8 * np.abs(probes).max(axis=0)):
        factor = groupings[column.factor].name
        raise ValueError(
            f"No two levels of {factor!r} are ever at risk together under one baseline hazard, so "
            f"nothing is left for a random {column.name}. Leave out the bar or any strata() that "
            f"holds the levels apart, or keep only slopes, as in (0 + x | {factor})."
        )


def _are_single_patients(matrices: Matrices) -> bool:
    times, groups, weights = matrices.risk_sets.times, matrices.groups, matrices.frequencies
    start = np.zeros(len(groups)) if times.start is None else times.start
    order = np.lexsort((start, groups))
    overlap = (np.diff(groups[order]) == 0) & (start[order][1:] < times.stop[order][:-1])
    events = np.bincount(groups, matrices.response.y)
    return not (overlap.any() or weights.max() > 1 or events.max() > 1)


def _count_observations(matrices: Matrices) -> int:
    """Each binomial trial or ordinal repeat is an observation, but a prior weight makes none."""
    if not (matrices.response.family.is_binomial or matrices.response.family.is_ordinal):
        return matrices.nobs
    return int(np.ceil(matrices.response.trials) @ matrices.frequencies)
