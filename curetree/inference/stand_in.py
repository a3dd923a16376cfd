"""A regression that stands in for a fit whose own marginal means would mislead.

A tree drops an effect that does not pay for a split, and exaggerates one that barely does. So the
effect is fitted afresh within each group, beside the tree's own log-odds and the trends in the
other covariates. In a randomized trial that does not rest on the tree being right.

Each small stratum's curve is a little too high, and a mean over many keeps that bias while its
error shrinks. So they share a baseline, and each one's mean covariates keep effects within strata
(Mundlak, 1978).
"""

import warnings
from typing import NamedTuple, Self

import numpy as np
from statsmodels.tools.sm_exceptions import CollinearityWarning

from _modelkit.numerics.compiled import Bools, Floats, Ints, ints
from curetree.design.columns import Columns
from curetree.design.specification import PartDesign
from curetree.fitting.problem import Choice, Problem
from curetree.fitting.working import FEW_STRATA
from curetree.incidence.tree.covariates import Coding, prepare_covariates
from curetree.inference.bootstrap import bootstrap
from curetree.inference.fitted import FittedCure
from curetree.inference.prediction import Query
from curetree.likelihood.parts import Incidence

_TRUSTED = 8.0  # log-odds beyond this only say that π is 0 or 1
_MOST_TRENDS = 50
_OUTCOMES_A_TREND = 10  # of the rarer kind


class Effects(NamedTuple):
    """The stand-in's incidence, from the tree's."""

    base: Incidence
    coding: Coding
    compared: Bools  # by feature
    trends: Ints

    @classmethod
    def of(cls, fitted: FittedCure, compared: Bools) -> Self:
        """`compared` marks the incidence's columns that differ between the levels."""
        problem, fit, rows = fitted.problem, fitted.on_rows, fitted.problem.rows
        z, variables = problem.z[rows.source], problem.incidence.columns.variables
        coding, features, *_ = prepare_covariates(z, variables, rows.weight)
        is_compared = np.append(compared, False)[coding.column_of]
        # The terms that always act come first, and then those that the tree most seems to lack.
        pull = np.abs(features @ (rows.weight * fit.posterior.residual)).round(6)
        is_always = coding.column_of >= len(problem.incidence.columns.names)
        order = np.lexsort((-pull, ~is_always))
        order = order[~is_compared[order] & (order > 0)]
        outcomes = min(rows.weight @ rows.event, rows.weight @ (1 - fit.posterior.uncured))
        count = is_always[order].sum() + min(int(outcomes / _OUTCOMES_A_TREND), _MOST_TRENDS)
        return cls(fit.incidence, coding, is_compared, np.sort(order[:count]))

    def columns(self, z: Floats, within: Bools, log_odds: Floats) -> Floats:
        features = self.coding.features(z).T
        effects = (within[:, :, None] * features[:, None, self.compared]).reshape(len(z), -1)
        own = features[:, :1], within, effects, log_odds.clip(-_TRUSTED, _TRUSTED)[:, None]
        return np.hstack((*own, features[:, self.trends]))


class Pooling(NamedTuple):
    """The stand-in's latency, from the stratified one."""

    means: Floats  # strata by the columns that are compared

    @classmethod
    def of(cls, problem: Problem, compared: Bools) -> Self:
        codes, weight = ints(problem.x[:, -1]), problem.rows.by_caller(problem.rows.weight)
        sums = np.array([np.bincount(codes, weight * own) for own in problem.x.T])
        return cls((sums[compared] / np.bincount(codes, weight)).T)

    def columns(self, x: Floats, within: Bools) -> Floats:
        return np.hstack((x[:, :-1], self.means[ints(x[:, -1])], within))


def has_small_strata(fitted: FittedCure, n_groups: int) -> bool:
    """Whether the bias of their mean may show: it is about strata / √events standard errors."""
    spec = fitted.spec
    if (strata := spec.latency.columns.strata) is None or spec.random or spec.latency.sparsity:
        return False
    count = len(strata.labels)
    return count > FEW_STRATA * n_groups and 4 * count**2 > fitted.observed.n_events


class StandIn(NamedTuple):
    fitted: FittedCure
    effects: Effects | None
    pooling: Pooling | None
    groups: Ints

    @classmethod
    def of(
        cls, fitted: FittedCure, effects: Effects | None, pooling: Pooling | None, group: Ints
    ) -> Self:
        problem, spec, groups = fitted.problem, fitted.spec, np.unique(group)
        sample, (first, second), within = problem.sample, problem.choices, group[:, None] == groups
        if effects is not None:
            log_odds = problem.rows.by_caller(fitted.on_rows.log_odds)
            sample = sample._replace(incidence=_named(effects.columns(problem.z, within, log_odds)))
            first = Choice("logit", {})
        if pooling is not None:
            sample = sample._replace(latency=_named(pooling.columns(problem.x, within)))
        with warnings.catch_warnings(action="ignore", category=CollinearityWarning):
            problem = Problem.of(sample, (first, second), spec.tail, is_mixture=spec.is_mixture)
        found = FittedCure.of(problem, problem.solve(problem.rows))
        if refits := fitted.estimates.refits:
            found = bootstrap(found, len(refits), rng=0, n_jobs=None, progress=False)
        return cls(found, effects, pooling, groups)

    def read(self, query: Query, group: Ints) -> Query:
        """The same rows in its own columns. NaN for a level that a group lacks."""
        spec, within = self.fitted.spec, group[:, None] == self.groups
        if self.effects is not None and (z := query.z) is not None:
            columns = self.effects.columns(z, within, self.effects.base.predict(z))
            query = query._replace(z=_prepared(spec.incidence, columns))
        if self.pooling is not None and query.x is not None:
            query = query._replace(x=_prepared(spec.latency, self.pooling.columns(query.x, within)))
        return query


def _named(matrix: Floats) -> Columns:
    names = [f"term {j}" for j in range(matrix.shape[1])]
    return Columns(matrix, names, names)


def _prepared(part: PartDesign, columns: Floats) -> Floats:
    with warnings.catch_warnings(action="ignore"):
        return part.prepare(part.columns.pick(columns))
