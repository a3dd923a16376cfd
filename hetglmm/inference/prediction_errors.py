"""Errors and intervals of predictions. docs/mixed-inference.md says what each one covers."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from _modelkit.design.collinearity import EstimabilityWarning
from _modelkit.families import Family
from _modelkit.numerics.compiled import Floats
from _modelkit.results.intervals import Prediction
from hetglmm.inference.prediction import Effects, Rows, predict_rows, unknown_variance

if TYPE_CHECKING:
    from hetglmm.results.mixed import MixedResults

_STEP = 1e-5  # of differences in a variance parameter, in standard errors


class Uncertain(NamedTuple):
    """A variance for each row, with the degrees of freedom on which it is known."""

    variance: Floats
    df: Floats

    def reach(self, alpha: float) -> Floats:
        """How far the lower and the upper limit lie from the centre."""
        return np.outer([1, -1], special.stdtrit(self.df, alpha / 2) * np.sqrt(self.variance))


class Parts(NamedTuple):
    """What adds to the variance of a prediction, on the scale of the link."""

    fixed: Floats  # from the errors of the parameters
    groups: Floats  # from the groups' effects, known or new
    residual: Floats  # from one observation of a linear model

    def total(self, with_groups: bool, with_residual: bool) -> Floats:
        return self.fixed + with_groups * self.groups + (self.residual if with_residual else 0.0)


def prediction(
    results: "MixedResults",
    rows: Rows,
    which: str,
    weights: Floats,
    label: Callable[[Floats], pd.Series],
) -> Prediction:
    """`weights` divide the residual variance of each row."""
    family, effects = results.model.family, results._effects
    own_group = which in ("mean", "linear")
    if not own_group:
        rows = rows._replace(codes=np.full_like(rows.codes, -1))
    eta = predict_rows(family, effects, rows, "linear")
    errors = _Errors(results, rows, weights)
    to_mean: Callable[[Floats], Floats] = family.mean
    slope = family.mean_slope(eta)
    if which == "linear":
        to_mean, slope = np.asarray, np.ones(len(eta))
    elif which == "marginal" and not family.is_linear:
        to_mean = partial(family.marginal_mean, sd=np.sqrt(unknown_variance(effects, rows)))
        slope, shift = _marginal_slopes(family, to_mean, eta)
        errors.include_variances(shift)
    of_mean = errors.pooled(own_group, with_residual=False)
    is_skewed = which == "marginal" and family.link == "log" and results._allows_for_skew

    def limits(alpha: float) -> Floats:
        if results._withheld.any():
            warnings.warn(results._why_withheld, EstimabilityWarning, stacklevel=4)
            return np.full((2, len(eta)), np.nan)
        reaches = errors.skewed_reach(of_mean.df, alpha) if is_skewed else of_mean.reach(alpha)
        with np.errstate(over="ignore"):
            ends = np.array([to_mean(eta + reach) for reach in reaches])
        if family.link != "inverse" or which == "linear":
            return ends
        # The mean falls as η rises, and has no bound once η can reach zero.
        return np.array(
            [ends[1], np.where(np.isnan(ends[0]) & np.isfinite(slope), np.inf, ends[0])]
        )

    has_response = family.is_linear and which != "fixed"
    of_response = errors.pooled(with_groups=True, with_residual=True) if has_response else None
    return Prediction(
        predict_rows(family, effects, rows, which),
        np.where(np.isnan(eta), np.nan, np.abs(slope) * np.sqrt(of_mean.variance)),
        limits,
        label,
        results.cov_type,
        None if of_response is None else lambda alpha: eta + of_response.reach(alpha),
    )


def _marginal_slopes(
    family: Family, to_mean: Callable[[Floats], Floats], eta: Floats
) -> tuple[Floats, Floats]:
    """The slope of the marginal mean in η, and the shift of η that a unit of variance is worth.

    An average over a normal law has half its second derivative in η as its slope in the variance.
    """
    step = 1e-3 * (np.abs(eta) if family.link == "inverse" else 1.0)
    below, at, above = to_mean(eta - step), to_mean(eta), to_mean(eta + step)
    rise = above - below
    return rise / (2 * step), (above - 2 * at + below) / (step * np.where(rise != 0, rise, np.inf))


def neighbourhood(results: "MixedResults") -> tuple[list[int], Floats, list[Effects]]:
    """The variance parameters that have errors, a step in each, and the effects after it."""
    errors, params = results.bse.to_numpy(), results.params.to_numpy()
    places = [k for k in results._variance_places if errors[k] > 0]
    steps = _STEP * errors[places]
    nearby = [
        results._effects_at(params + step * (np.arange(len(params)) == k))
        for k, step in zip(places, steps, strict=True)
    ]
    return places, steps, nearby


class _Errors:
    """The variances of some rows' predictions, at the estimates and a step from them."""

    def __init__(self, results: "MixedResults", rows: Rows, weights: Floats) -> None:
        self._results, self._rows, self._weights = results, rows, weights
        self._kept = np.flatnonzero(results._in_model)
        # A linear model's errors are a known function of its variances, unless they are resampled.
        self._is_exact = is_exact = (
            results.use_t and results.replicates is None and results.model.family.is_linear
        )
        self._places, self._steps, self._nearby = neighbourhood(results)
        points = [results._effects, *self._nearby]
        covariances = [self._covariance(self._kept)] * len(points)
        if is_exact:
            self._kept, covariances = np.arange(len(results.fe_params)), results._fixed_covariances
        found: Iterable = ((unknown_variance(effects, rows), rows.X) for effects in points)
        if (rows.codes >= 0).any():
            found = results._posterior_of(rows)
        self._at, *self._moved = map(self._parts, points, covariances, found)

    def include_variances(self, shift: Floats) -> None:
        """For a prediction that depends on the variance between groups, by `shift` in η."""
        between = [unknown_variance(effects, self._rows) for effects in self._nearby]
        for moved, effects in zip(between, self._nearby, strict=True):
            # The step's own square is no slope, and is not small beside a slope's far origin.
            step = effects._replace(loadings=effects.loadings - self._results._effects.loadings)
            moved -= self._results._allows_for_skew * unknown_variance(step, self._rows)
        slopes = shift[:, None] * self._slopes(between, self._at.groups)
        self._apart = self._at.fixed, _quadratic(slopes, self._covariance(self._places))
        gradient = np.hstack([self._rows.X[:, self._kept], slopes])
        fixed = _quadratic(gradient, self._covariance([*self._kept, *self._places]))
        self._at = self._at._replace(fixed=fixed)
        self._moved = [parts._replace(fixed=fixed) for parts in self._moved]

    def skewed_reach(self, df: Floats, alpha: float) -> Floats:
        """For exp(η + v/2), where the estimate of v is far from normal unless groups are many.

        Each part gets limits of its own, v's from the chi-squared law, and they are combined with
        their correlation as Zou and Donner (2008) do.
        """
        (of_eta, of_v), effects, rows = self._apart, self._results._effects, self._rows
        total, squares = np.zeros((2, len(df)))
        for own in effects.by_factor():
            share = ((rows.Z[:, own.columns] @ own.loadings) ** 2).sum(axis=1)
            total, squares = total + share, squares + share**2 / (len(own.modes) - 1)
        left = np.divide(total**2, squares, out=np.ones(len(df)), where=squares > 0)
        ratios = (left + 1) / special.chdtri(left, [[alpha / 2], [1 - alpha / 2]])
        far = np.sqrt(of_v * (left + 1) / 2) * np.abs(ratios - 1)
        near, scale = Uncertain(of_eta, df).reach(alpha)[1], 2 * np.sqrt(of_eta * of_v)
        correlation = (self._at.fixed - of_eta - of_v) / np.where(scale > 0, scale, np.inf)
        reach = np.sqrt((near**2 + far**2 + 2 * correlation * near * far).clip(min=0.0))
        return np.array([-reach[0], reach[1]])

    def pooled(self, with_groups: bool, with_residual: bool) -> Uncertain:
        """The sum, with Satterthwaite's degrees of freedom."""
        results, total = self._results, self._at.total(with_groups, with_residual)
        moved = [parts.total(with_groups, with_residual) for parts in self._moved]
        doubt = np.sqrt(_quadratic(self._slopes(moved, total), self._covariance(self._places)))
        if with_groups and not self._places and results.model.groupings:
            # Where the variances have no errors, the number of groups still limits their precision.
            between = unknown_variance(results._effects, self._rows)
            doubt = between * np.sqrt(2 / (len(results._effects.modes) - 1))
        if not self._is_exact:
            each = results.df.to_numpy()[self._kept]
            used = np.where(self._rows.X[:, self._kept] != 0, each, np.inf)
            doubt += self._at.fixed * np.sqrt(2 / used.min(axis=1, initial=np.inf))
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            df = np.where(doubt > 0, 2 * (total / doubt) ** 2, np.inf)
        return Uncertain(total, df.clip(min=1.0))

    def _parts(self, effects: Effects, covariance: Floats, found: tuple[Floats, Floats]) -> Parts:
        groups, slopes = found
        fixed = _quadratic(slopes[:, self._kept], covariance)
        weights, scale = self._weights, self._results.model.family.scale(effects.extras)
        return Parts(fixed, groups, scale / np.where(weights > 0, weights, np.nan))

    def _slopes(self, moved: list[Floats], at: Floats) -> Floats:
        return (np.reshape(moved, (len(moved), len(at))) - at).T / self._steps

    def _covariance(self, places: list[int] | np.ndarray) -> Floats:
        return self._results._covariance[places][:, places]


def _quadratic(rows: Floats, matrix: Floats) -> Floats:
    return ((rows @ matrix) * rows).sum(axis=1).clip(min=0.0)
