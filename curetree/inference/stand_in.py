"""A regression that stands in for a tree or a learner, when a variable's effect is asked for.

A tree drops an effect that does not pay for a split, and exaggerates one that barely does. So the
effect is fitted afresh within each group, beside the tree's own log-odds and the trends in the
other covariates. In a randomized trial that does not rest on the tree being right.
"""

import warnings
from typing import NamedTuple, Self

import numpy as np
from statsmodels.tools.sm_exceptions import CollinearityWarning

from _modelkit.numerics.compiled import Bools, Floats, Ints
from curetree.design.columns import Columns
from curetree.fitting.problem import Choice, Problem
from curetree.incidence.tree.covariates import Coding, prepare_covariates
from curetree.inference.bootstrap import bootstrap
from curetree.inference.fitted import FittedCure
from curetree.likelihood.parts import Incidence

_TRUSTED = 8.0  # log-odds beyond this only say that π is 0 or 1
_MOST_TRENDS = 50
_OUTCOMES_A_TREND = 10  # of the rarer kind


class Terms(NamedTuple):
    """The stand-in's columns, from the tree's."""

    coding: Coding
    compared: Bools  # by feature
    trends: Ints
    n_groups: int

    def columns(self, z: Floats, group: Ints, log_odds: Floats) -> Floats:
        features, within = self.coding.features(z).T, group[:, None] == np.arange(-1, self.n_groups)
        effects = (within[:, :, None] * features[:, None, self.compared]).reshape(len(z), -1)
        own = features[:, :1], within, effects, log_odds.clip(-_TRUSTED, _TRUSTED)[:, None]
        return np.hstack((*own, features[:, self.trends]))


class StandIn(NamedTuple):
    fitted: FittedCure
    terms: Terms
    base: Incidence

    @classmethod
    def of(cls, fitted: FittedCure, compared: Bools, group: Ints, n_groups: int) -> Self:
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
        terms = Terms(coding, is_compared, np.sort(order[:count]), n_groups)
        matrix = terms.columns(problem.z, group, rows.by_caller(fit.log_odds))
        names = [f"term {j}" for j in range(matrix.shape[1])]
        sample = problem.sample._replace(incidence=Columns(matrix, names, names))
        choices, spec = (Choice("logit", {}), problem.choices[1]), fitted.spec
        with warnings.catch_warnings(action="ignore", category=CollinearityWarning):
            problem = Problem.of(sample, choices, spec.tail, is_mixture=spec.is_mixture)
        found = FittedCure.of(problem, problem.solve(problem.rows))
        if refits := fitted.estimates.refits:
            found = bootstrap(found, len(refits), rng=0, n_jobs=None, progress=False)
        return cls(found, terms, fit.incidence)

    def read(self, z: Floats, group: Ints) -> Floats:
        """The solver's rows, from the tree's. NaN for a level that a group lacks."""
        part = self.fitted.spec.incidence
        with warnings.catch_warnings(action="ignore"):
            return part.prepare(
                part.columns.pick(self.terms.columns(z, group, self.base.predict(z)))
            )
