"""A fitted cure model as plain data."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self, cast

import numpy as np
import pandas as pd
from scipy import special

from _modelkit.arguments import check_alpha
from _modelkit.design.collinearity import Aliases
from _modelkit.design.matrix import Design
from _modelkit.design.model import needed
from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.resampling import t_multiplier
from _modelkit.results.records import Covariance, Estimates, Fitted, Rivals
from _modelkit.survival.followup import FollowUp
from _modelkit.survival.kaplan_meier import kaplan_meier
from curetree.centres.fitting import LARGEST_ERROR, described
from curetree.design.specification import Specification
from curetree.fitting.problem import Problem
from curetree.incidence.learned import Learned
from curetree.incidence.tree.rules import Tree
from curetree.inference.clusters import Sandwich, joint_df
from curetree.inference.leaves import weigh_leaves
from curetree.inference.prediction import Query
from curetree.inference.quantiles import quantiles
from curetree.inference.request import Request, read
from curetree.inference.sensitivity import Sensitivity, Several, assess
from curetree.inference.variation import Variation
from curetree.latency.extrapolation import tail_name
from curetree.latency.parametric import Parametric
from curetree.likelihood import uncertainty
from curetree.likelihood.em import Estimate
from curetree.likelihood.parts import CureFit, Parts
from curetree.likelihood.sparsity import PenaltyPath
from curetree.plateau import followup_test

NO_ERRORS = "none: use bootstrap()"
FAINT_EXCESS = (
    "The deaths barely exceed those expected of other causes, so the fit may follow a chance "
    "cluster of them. Cure and the coefficients are not identified, and predictions have no "
    "limits. Report observed against expected deaths, or fit without background=."
)
_LATE_SHARE = 0.1  # of the fall of the Kaplan–Meier curve, in the second half of follow-up
# Beside background mortality, a spike of hazard on a few deaths gains up to about 25 in χ² by
# chance, and mimics a high cure rate. A fit must beat the life table by well over that.
CLEAR_EXCESS = 36.0


class Observed(NamedTuple):
    """What a summary needs of the times and events."""

    n_events: int
    plateau: float  # the end of the Kaplan–Meier curve
    still_falls: bool = False  # if not, it ends in a long and nearly flat stretch
    ends_in_event: bool = False
    is_delayed: bool = False
    followup_pvalue: float = math.nan  # only where the zero tail was asked for
    background_llf: float = -math.inf  # with no deaths but those of other causes

    @classmethod
    def of(cls, rows: FollowUp, tail: str) -> Self:
        if rows.background is not None:  # Deaths go on, whoever is cured.
            llf = float(special.xlogy(rows.weight * rows.event, rows.background).sum())
            deaths, is_delayed = int(rows.patients @ rows.event), rows.entry is not None
            return cls(deaths, math.nan, True, False, is_delayed, background_llf=llf)
        curve = kaplan_meier(rows)
        plateau = float(curve.survival[-1])
        halfway = curve.survival[curve.time <= rows.time[-1] / 2].min(initial=1.0)
        return cls(
            int(rows.patients @ rows.event),
            plateau,
            bool(halfway - plateau > _LATE_SHARE * (1 - plateau)),
            bool(curve.time[-1] == rows.time[-1]),
            rows.entry is not None,
            followup_test(rows).pvalue if tail == "zero" else math.nan,
        )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CureEstimates(Estimates):
    """`MixtureCureResults` describes the fields that it shows."""

    parts: CureFit | Parts  # a `CureFit` if the rows are kept
    spread: uncertainty.Spread
    sensitivity: Sensitivity | None
    has_errors: bool
    tail: str
    cure_fraction: float
    cure_fraction_se: float
    icq: float
    unsettled: list[str]
    tree: Tree | None
    path: PenaltyPath | None
    refits: list[Parts] = dataclasses.field(default_factory=list)
    observed: Observed | None = None  # worked out on request while there are rows
    widened: bool = False  # whether predictions have the limits of a format-1 tree or learner
    variation: Variation | None = None  # of random effects
    sandwich: Sandwich | None = None  # of errors by cluster
    n_centres: int = 0
    is_held_rising: bool = False  # whether a spline's constraint binds

    def with_parts(self, change: Callable[[Any], Any]) -> Self:
        """With `change` made to the fit's own parts, and to those of every other fit within."""

        def changed(others: Sensitivity) -> Sensitivity:
            ends = {"typical": change(others.typical), "summit": change(others.summit)}
            return others._replace(parts=list(map(change, others.parts)), **ends)

        variation = self.variation
        return dataclasses.replace(
            self,
            parts=change(self.parts),
            refits=list(map(change, self.refits)),
            sensitivity=self.sensitivity and changed(self.sensitivity),
            variation=variation and variation._replace(lines=list(map(changed, variation.lines))),
        )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FittedCure(Fitted):
    """The record behind `MixtureCureResults`."""

    spec: Specification
    estimates: CureEstimates
    rows: Problem | None

    @classmethod
    def of(cls, problem: Problem, estimate: Estimate) -> Self:
        """From what the solver found."""
        spec, rows, path = problem.spec, problem.rows, estimate.path
        fit = described(rows, estimate.fit)[0]
        estimate = estimate._replace(fit=fit)
        tree = problem.incidence.tree(fit.incidence, rows, problem.z[rows.source])
        own = tree.param_names if tree else spec.incidence.names
        names = [f"incidence:{name}" for name in own]
        names += [f"latency:{name}" for name in spec.latency.names]
        units = spec.units(len(fit.incidence.params))
        is_learned = isinstance(fit.incidence, Learned)
        spread = uncertainty.invert_information(estimate)
        has_errors = problem.latency.has_likelihood and path is None and not is_learned
        spread = spread if has_errors else spread.without_errors()
        unsettled = spread.unsettled(units)
        known = np.flatnonzero(~unsettled & spread.has_errors)
        root = units.of_params(spread.root)[known]
        cov_type, sandwich = "observed information", None
        sensitivity = assess(problem, estimate, spread, units)
        fraction, cure_fraction_se = uncertainty.cure_fraction_with_error(rows, fit, spread)
        if spec.is_robust and spread.has_errors:
            cluster = problem.centres and problem.centres.codes[rows.source]
            sandwich = Sandwich.of(rows, problem.x[rows.source], cluster, fit, spread)
            cov_type = f"sandwich, by {spec.centres.name}" if spec.centres else "sandwich"
            root = units.of_params(sandwich.root)[known]
            if sensitivity is not None:
                more, level = sandwich.excess(fraction, cure_fraction_se)
                sensitivity = sensitivity.with_excess(units.of_params(more), level)
            cure_fraction_se = sandwich.cure_fraction_se + 0 * cure_fraction_se
        nobs, n_dropped = int(rows.patients.sum()), 0 if path is None else int(path.dropped.sum())
        n_params = math.nan if is_learned else len(names) - n_dropped
        n_variances = len(estimate.params) - len(units.scale)
        constants = (tree is not None or spec.incidence.has_intercept) + len(spec.latency.baseline)
        llf = float(fit.posterior.loglik) if problem.latency.has_likelihood else math.nan
        uncured = fit.posterior.uncured
        entropy = float(rows.weight @ (special.entr(uncured) + special.entr(1 - uncured)))
        conditional = "" if tree is None else ", given the tree"
        other_maximum = estimate.rival and {
            "llf": estimate.rival.posterior.loglik,
            "cure_fraction": uncertainty.cure_fraction(rows, estimate.rival),
        }
        estimates = CureEstimates(
            names=names,
            values=units.of_params(estimate.params),
            covariance=Covariance(known, root @ root.T),
            cov_type=cov_type + conditional if has_errors else NO_ERRORS,
            untested=np.zeros(len(names), dtype=bool),
            llf=llf,
            nobs=nobs,
            n_params=n_params + n_variances,
            df_model=n_params - constants,
            converged=bool(estimate.converged),
            fit_history={
                "iterations": len(estimate.objectives) - 1,
                "objective": estimate.objectives,
                "score": pd.Series(units.of_score(estimate.score), names),
                "other_maximum": other_maximum,
            },
            parts=fit,
            spread=spread,
            sensitivity=sensitivity,
            has_errors=has_errors,
            tail=tail_name(fit),
            cure_fraction=fraction,
            cure_fraction_se=cure_fraction_se,
            icq=-2 * llf + math.log(nobs) * (n_params + n_variances) + 2 * entropy,
            unsettled=[names[j] for j in np.flatnonzero(unsettled)],
            tree=tree,
            path=path,
            variation=spec.random and Variation.of(problem, estimate, spread, sensitivity),
            sandwich=sandwich,
            is_held_rising=isinstance(fit.latency, Parametric) and fit.latency.is_held,
            n_centres=problem.centres.n_centres if problem.centres else 0,
        )
        return cls(spec, estimates, problem)

    @property
    def problem(self) -> Problem:
        return needed(self.rows)

    @property
    def on_rows(self) -> CureFit:
        """Both parts on the fitted rows, with their posterior."""
        needed(self.rows)
        return cast(CureFit, self.estimates.parts)

    @functools.cached_property
    def observed(self) -> Observed:
        return self.estimates.observed or Observed.of(self.problem.rows, self.spec.tail)

    @property
    def has_faint_excess(self) -> bool:
        """Whether the deaths beyond those of other causes are too few to be modelled."""
        if self.spec.background is None:
            return False
        return 2 * (self.estimates.llf - self.observed.background_llf) < CLEAR_EXCESS

    @functools.cached_property
    def tree(self) -> Tree | None:
        """With its leaves' limits."""
        own = self.estimates
        if own.tree is None or not own.tree.awaits_evidence:
            return own.tree
        doubts = own.spread, own.sandwich, self.lines
        evidence = weigh_leaves(self.problem, self.on_rows, own.converged, *doubts)
        return dataclasses.replace(own.tree, evidence=evidence, awaits_evidence=False)

    @property
    def coefficient_names(self) -> list[str]:
        names = self.estimates.names
        return names[self.n_incidence - len(self.spec.incidence.names) :]

    @property
    def n_incidence(self) -> int:
        """How many of the parameters are the incidence's, which lead."""
        return len(self.estimates.names) - len(self.spec.latency.names)

    @property
    def terms(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for role, part in self.spec.parts.items():
            if columns := part.regression:
                found |= columns.term_columns(role)
        if shape := self.spec.latency.columns.beside:
            start = f"latency:{self.spec.latency.baseline[1]}"
            for term, names in shape.term_columns("").items():
                found[f"{start}({term[1:]})"] = [
                    f"{start}({name[1:]})" for name in names if name[1:] in shape.names
                ]
        return found

    @property
    def designs(self) -> dict[str, Design]:
        parts = reversed(self.spec.parts.items())
        return {f"{role}:": d for role, p in parts if (c := p.regression) and (d := c.design)}

    @property
    def aliases(self) -> list[Aliases]:
        parts = [part.regression for part in self.spec.parts.values()]
        return [own.relations.aliases for own in parts if own and own.relations]

    @property
    def by_percentiles(self) -> bool:
        """The replicates of a selected effect pile up at zero, so their spread says too little."""
        return self.estimates.path is not None and self.estimates.replicates is not None

    @property
    def rivals(self) -> Rivals | None:
        lines = [line for line in self.lines if line.roots.any()]
        return Several(lines) if lines else None

    @property
    def lines(self) -> list[Sensitivity]:
        own = self.estimates
        return [*filter(None, [own.sensitivity]), *(own.variation.lines if own.variation else [])]

    @property
    def llf_error(self) -> float:
        return LARGEST_ERROR if self.spec.random else 0.0

    @property
    def shows_df(self) -> bool:  # type: ignore[override]
        return self.spec.centres is not None or self.spec.is_robust

    @property
    def use_t(self) -> bool:
        return super().use_t or self.estimates.sandwich is not None

    def df(self, contrast: Floats) -> float:
        own = self.estimates
        df = own.resample_df
        if own.sandwich is not None:
            slopes = np.atleast_2d(contrast) @ self.spec.units(self.n_incidence).of_params(
                own.sandwich.axes
            )
            df = min(df, float(own.sandwich.df_along(slopes).min()))
        if not self.shows_df or np.ndim(contrast) < 2 or math.isinf(df):
            return df
        return joint_df(df, len(contrast))

    @functools.cached_property
    def each_df(self) -> Floats:
        own = self.estimates
        if own.sandwich is None:
            return np.full(len(own.values), own.resample_df)
        slopes = self.spec.units(self.n_incidence).of_params(own.sandwich.axes)
        return own.sandwich.df_along(slopes).clip(max=own.resample_df)

    def predict(self, request: Request) -> pd.Series | pd.DataFrame:
        query = read(self.spec, self.rows, request)
        return query.label(self.answer(query))

    def answer(self, query: Query) -> Floats:
        if query.name == "quantile":
            return quantiles(query, self.estimates.parts, self.spec.event_times[-1] or 1.0)
        return query.put_to(self.estimates.parts)

    def cure_limits(self, alpha: float) -> tuple[float, float]:
        """Of the cure fraction."""
        check_alpha(alpha)
        own = self.estimates
        fraction, limits = own.cure_fraction, np.full(2, np.nan)
        if not self.spec.has_cure:
            return math.nan, math.nan
        if self.has_faint_excess and own.converged:
            return 0.0, 1.0
        if 1e-6 < fraction < 1 - 1e-6:
            df = own.resample_df if self.spec.centres else (len(own.refits) or math.inf) - 1
            df = min(df, own.sandwich.cure_fraction_df if own.sandwich else math.inf)
            multiplier = t_multiplier(df + 1, alpha)
            margin = multiplier * own.cure_fraction_se / (fraction * (1 - fraction))
            limits = special.expit(special.logit(fraction) + np.array([-margin, margin]))
        if own.sensitivity is not None and own.has_errors:
            counted = [fraction] if own.sensitivity.alone and not own.refits else limits
            limits = np.append(counted, own.sensitivity.cure_limits(alpha))
            limits = np.array([np.nanmin(limits), np.nanmax(limits)])
        for line in own.variation.lines if own.variation else []:
            lower, upper = line.cure_limits(alpha)
            limits = np.array([np.minimum(limits[0], lower), np.maximum(limits[1], upper)])
        return float(limits[0]), float(limits[1])
