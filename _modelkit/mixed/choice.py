"""Which accurate integral suits a model's grouping factors."""

import math
from collections.abc import Sequence

import numpy as np

from _modelkit.families import Family
from _modelkit.mixed.chained import Chained, long_chain
from _modelkit.mixed.cox.partial import groups_of_strata
from _modelkit.mixed.cox.profiled import ProfiledIntegrator
from _modelkit.mixed.data import GroupedData
from _modelkit.mixed.grouped.quadrature import Groups
from _modelkit.mixed.integrals import (
    PROPAGATION,
    QUADRATURE,
    Integral,
    Integrator,
    Rule,
    Slope,
    requested_rule,
)
from _modelkit.mixed.nested import chain, nested_integrator
from _modelkit.mixed.sparse.cells import is_whole, shared_cells
from _modelkit.mixed.sparse.condensing import distinct_rows
from _modelkit.mixed.sparse.data import Levels, MixedData
from _modelkit.mixed.sparse.propagation import Propagation
from _modelkit.numerics.compiled import Floats

# A grid over more effects than these is too slow: of one factor, and of nested ones together.
_MOST_EFFECTS, _MOST_NESTED_EFFECTS = 4, 3
# The noise in a gradient, squared: of one factor, and where nodes are placed by iteration.
_EXACT, _ITERATED = 1e-10, 1e-7


def checked_rule(data: MixedData, reml: bool, n_quad: int | str | Rule) -> Rule | None:
    """As `requested_rule`, or an error if the model cannot be fitted so."""
    if reml and not data.rows.family.plain.is_linear:
        raise ValueError(
            "REML is defined only for the Gaussian family with the identity link. Use reml=False."
        )
    rule = requested_rule(n_quad, data.rows.family, min(len(data.rows.Zt), 1))
    if rule and rule.method == QUADRATURE and rule.points and not chain(data.levels):
        raise ValueError(
            f"Quadrature needs one grouping factor or nested ones, so n_quad={n_quad!r} cannot be "
            "used. Use n_quad='auto', which corrects Laplace's approximation for crossed factors."
        )
    rule = requested_rule(n_quad, data.rows.family, len(data.rows.Zt))
    if rule in (None, Rule()) and _has_own_baselines(data.levels):
        return Rule(QUADRATURE) if best_method(data.levels, None) == QUADRATURE else rule
    return rule


def _has_own_baselines(levels: Levels) -> bool:
    """Whether this is a Cox model in which no two groups share a baseline."""
    order = None if levels.at_risk is None else chain(levels)
    return order is not None and groups_of_strata(levels, order[0]) is not None


def best_method(levels: Levels, rule: Rule | None, family: Family | None = None) -> str:
    """Quadrature where the rule fixes its points, or where a grid about one mode is affordable."""
    if rule and (rule.points or rule.method == PROPAGATION):
        return rule.method
    if family is not None and not family.has_one_mode:
        return PROPAGATION
    most = _MOST_EFFECTS if len(levels.counts) == 1 else _MOST_NESTED_EFFECTS
    return QUADRATURE if len(levels.owners) <= most and chain(levels) else PROPAGATION


def sparse_integral(
    data: GroupedData, levels: Levels, blocks: Sequence[slice], rule: Rule
) -> Integral:
    """The integral of `best_method`."""
    if best_method(levels, rule, data.family) == PROPAGATION:
        return _Propagated(data, levels, blocks)
    integrator: Integrator
    if _has_own_baselines(levels):
        integrator = nested_integrator(data, levels, chain(levels) or [])
        return Integral(data, blocks, rule, integrator, _ITERATED)
    if len(levels.counts) == 1:
        integrator, tolerance = Groups(data), _EXACT
    else:
        integrator, tolerance = nested_integrator(data, levels, chain(levels) or []), _ITERATED
    return Integral(data, blocks, rule, _profiled(integrator, data, levels, tolerance), tolerance)


def _profiled(
    integrator: Integrator, data: GroupedData, levels: Levels, tolerance: float
) -> Integrator:
    if levels.at_risk is None:
        return integrator
    return ProfiledIntegrator(integrator, data, levels, tolerance)


class _Propagated(Integral):
    has_own_gradient = False
    largest_sd = 12.0  # The nodes grow as its square.

    def __init__(self, data: GroupedData, levels: Levels, blocks: Sequence[slice]) -> None:
        # Rows that move as one must share a site, or weights would differ from repeated rows.
        times = [] if levels.at_risk is None else levels.at_risk.times[:3]
        keys = np.vstack([levels.codes, *(own for own in times if own is not None)])
        data, kept = distinct_rows(data, keys)
        levels = levels.take(kept)
        every = shared_cells(levels)
        links = long_chain(levels, every)
        cells = [own for own in every if not {own.inner, own.outer} <= set(links)]
        self._whole_cells = [own for own in cells if is_whole(own, levels, every)]
        self._propagation = Propagation(data, levels, cells)
        self._chained = Chained(data, levels, links, self._propagation) if links else None
        self._is_chained = np.isin(levels.owners, links)
        integrator = _profiled(self._chained or self._propagation, data, levels, _ITERATED)
        super().__init__(data, blocks, Rule(PROPAGATION), integrator, _ITERATED)

    def improve(self, params: Floats, known: Slope, covariance: Floats) -> None:
        """The levels place their own nodes, so this only records how many, and what they miss."""
        propagation, chained, nodes = self._propagation, self._chained, self._propagation.most_nodes
        cells, changes = propagation.cells, []
        if chained:
            nodes = np.where(self._is_chained, chained.n_points, nodes)
        self.rule = self.rule._replace(points=tuple(nodes.tolist()))
        if chained:
            slope = self(params)[1]
            chained.n_points += 2
            changes.append(self(params)[1] - slope)
            chained.n_points -= 2
        if len(self._whole_cells) < len(cells):
            # Where factors are joined only in part, about as much is left as that removes.
            slope, propagation.cells = self(params)[1], self._whole_cells
            changes.append(self(params)[1] - slope)
            propagation.cells = cells
        self.rule_error = math.hypot(*(math.sqrt(abs(c @ covariance @ c)) for c in changes))
