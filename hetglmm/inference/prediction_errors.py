"""Errors and intervals of predictions. docs/mixed-inference.md says what each one covers."""

import itertools
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from _modelkit.design.collinearity import EstimabilityWarning
from _modelkit.families import Family
from _modelkit.families.links import Link
from _modelkit.numerics.compiled import Floats, Ints, ints
from _modelkit.results.coefficients import why_withheld, withheld
from _modelkit.results.intervals import Prediction
from hetglmm.inference.fitted import MixedFit
from hetglmm.inference.prediction import DesignRows, Effects, predict_rows, unknown_variance
from hetglmm.inference.repeated import RepeatedFit
from hetglmm.inference.side_errors import Slopes, limit_link, reads_sides
from hetglmm.inference.unpenalized import UnpenalizedFit


class Uncertain(NamedTuple):
    """A variance for each row, with the degrees of freedom on which it is known."""

    variance: Floats
    df: Floats

    @classmethod
    def of(cls, variance: Floats, doubt: Floats) -> "Uncertain":
        """By Satterthwaite's rule, from the standard error of the variance."""
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            df = np.where(doubt > 0, 2 * (variance / doubt) ** 2, np.inf)
        return cls(variance, df.clip(min=1.0))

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
    fit: MixedFit, exog: Any, which: str, weights: Any, visits: Any = None, **given: Any
) -> Prediction:
    """The arguments are those of `get_prediction`."""
    family, effects = fit.spec.family, fit.effects
    has_response = family.plain.is_linear and which in ("mean", "marginal", "linear")
    frame, rows = fit.read(exog, which, ["dispersion"] * has_response, **given)
    if frame is not None:
        weights = _row_weights(1.0 if weights is None else weights, len(frame.kept))[frame.kept]
    else:
        trials = fit.matrices.response.trials
        weights = trials if weights is None else _row_weights(weights, len(trials))
    own_group = which in ("mean", "linear")
    if not own_group:
        rows = rows._replace(codes=np.full_like(rows.codes, -1))
    if visits is not None and (frame is None or fit.spec.formula or not fit.spec.residual):
        raise ValueError("visits= is for new rows of a model built from arrays with residual=.")
    cells = fit.cells(exog, frame, visits) if isinstance(fit, RepeatedFit) else None
    errors, label = (
        _Errors(fit, rows, weights, cells),
        partial(fit.labelled, frame=frame, name=which),
    )
    if reads_sides(family, which):
        return _with_sides(fit, errors, Slopes(fit, rows, which), which, label)
    eta = predict_rows(family, effects, rows, "linear")
    to_mean: Callable[[Floats], Floats] = family.mean
    slope = family.mean_slope(eta)
    if which == "linear":
        to_mean, slope = np.asarray, np.ones(len(eta))
    elif which == "marginal" and not family.plain.is_linear:
        to_mean = partial(family.marginal_mean, sd=np.sqrt(unknown_variance(effects, rows)))
        slope, shift = marginal_slopes(family, to_mean, eta)
        errors.include_variances(shift)
    of_mean = errors.pooled(own_group, with_residual=False)
    is_skewed = which == "marginal" and family.link == "log" and fit.estimates.allows_for_skew

    def limits(alpha: float) -> Floats:
        if _is_withheld(fit):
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

    of_response = errors.pooled(with_groups=True, with_residual=True) if has_response else None
    return Prediction(
        predict_rows(family, effects, rows, which),
        np.where(np.isnan(eta), np.nan, np.abs(slope) * np.sqrt(of_mean.variance)),
        limits,
        label,
        fit.estimates.cov_type,
        None if of_response is None else lambda alpha: eta + of_response.reach(alpha),
    )


def _with_sides(
    fit: MixedFit, errors: "_Errors", slopes: Slopes, which: str, label: Callable[[Floats], Any]
) -> Prediction:
    """By the delta method, on the scale of `limit_link`."""
    family, values, own_group = fit.spec.family, slopes.values, which == "mean"
    link, levels = limit_link(family, which), range(values.shape[1])
    each = [
        errors.of(
            slopes.in_eta[:, k], slopes.in_coefficients(k), slopes.in_variance[:, k], own_group
        )
        for k in levels
    ]
    shaped = np.s_[...] if family.is_ordinal else np.s_[..., 0]

    def limits(alpha: float) -> Floats:
        ends = np.full((2, *values.shape), np.nan)
        for k in () if _is_withheld(fit) else levels:
            with np.errstate(all="ignore"):
                centre = link.linear(slopes.centred[:, k])
                if own_group:
                    reach = _followed(errors, slopes, k, each[k], link, alpha)
                else:
                    reach = each[k].reach(alpha) / link.slope(centre)
                ends[..., k] = np.where(np.isinf(centre), values[:, k], link.mean(centre + reach))
        return ends[shaped]

    se = np.where(np.isnan(values), np.nan, np.sqrt([own.variance for own in each]).T)
    return Prediction(values[shaped], se[shaped], limits, label, fit.estimates.cov_type)


def _followed(
    errors: "_Errors", slopes: Slopes, level: int, total: Uncertain, link: Link, alpha: float
) -> Floats:
    """The reach for a group's own value, whose η may be too uncertain for a straight line.

    The prediction follows η to its limits, and the rest is added as Zou and Donner (2008) do.
    """
    in_eta, weights = slopes.in_eta[:, level], slopes.centre(level)
    ones, centre = np.ones(len(in_eta)), link.linear(slopes.centred[:, level])
    of_eta = errors.of(ones, -np.outer(ones, weights), 0 * ones, with_groups=True)
    others = slopes.in_coefficients(level) + np.outer(in_eta, weights)
    rest = errors.of(0 * ones, others, 0 * ones, with_groups=False)
    far = np.abs(link.linear(slopes.over(level, of_eta.reach(alpha))) - centre).clip(max=1e3)
    near, along = rest.reach(alpha)[1] / link.slope(centre), in_eta**2 * of_eta.variance
    scale = 2 * np.sqrt(along * rest.variance)
    correlation = (total.variance - along - rest.variance) / np.where(scale > 0, scale, np.inf)
    return _joined(near, far, correlation.clip(-1.0, 1.0))


def _joined(near: Floats, far: Floats, correlation: Floats) -> Floats:
    """The reach down and up of a sum, from the sizes of those of its two parts."""
    reach = np.sqrt((near**2 + far**2 + 2 * correlation * near * far).clip(min=0.0))
    return np.array([-reach[0], reach[1]])


def _is_withheld(fit: MixedFit) -> bool:
    if is_withheld := bool(withheld(fit).any()):
        warnings.warn(why_withheld(fit), EstimabilityWarning, stacklevel=5)
    return is_withheld


def _row_weights(weights: Any, n: int) -> Floats:
    values = np.asarray(weights)
    if values.dtype.kind not in "iuf" or values.shape not in ((), (n,)) or (values <= 0).any():
        raise ValueError(f"weights must be a positive number, or one for each of the {n:,} rows.")
    return np.broadcast_to(values.astype(float), n)


def marginal_slopes(
    family: Family, to_mean: Callable[[Floats], Floats], eta: Floats
) -> tuple[Floats, Floats]:
    """The slope of the marginal mean in η, and the shift of η that a unit of variance is worth.

    An average over a normal law has half its second derivative in η as its slope in the variance.
    """
    step = 1e-3 * (np.abs(eta) if family.link == "inverse" else 1.0)
    below, at, above = to_mean(eta - step), to_mean(eta), to_mean(eta + step)
    rise = above - below
    return rise / (2 * step), (above - 2 * at + below) / (step * np.where(rise != 0, rise, np.inf))


class _Errors:
    """The variances of some rows' predictions, at the estimates and a step from them."""

    def __init__(
        self, fit: MixedFit, rows: DesignRows, weights: Floats, cells: Ints | None = None
    ) -> None:
        self._fit, self._rows, self._weights, self._cells = fit, rows, weights, cells
        self._covariance = fit.estimates.covariance.among
        self._kept, self._is_exact = np.flatnonzero(fit.in_model), False
        self._places, self._steps, self._nearby = fit.neighbourhood()
        points = [fit.effects, *self._nearby]
        covariances = [self._covariance(self._kept)] * len(points)
        # A linear model's errors are a known function of its variances, unless they are resampled.
        is_linear = fit.spec.family.is_linear
        if isinstance(fit, UnpenalizedFit) and is_linear and not fit.estimates.resampling:
            (at, slopes), self._is_exact = fit.fixed_uncertainty[1], True
            at = fit.kenward_roger.covariance if fit.kenward_roger else at
            moves = zip(self._places, self._steps, strict=True)
            covariances = [at, *(at + step * slopes[k - len(at)] for k, step in moves)]
        narrow = rows._replace(X=rows.X[:, self._kept])
        found: Iterable = ((unknown_variance(effects, rows), narrow.X) for effects in points)
        if (rows.codes >= 0).any():
            found = fit.posterior_of(narrow)
        first = next(found := iter(found))
        self._eta_slopes = first[1]
        self._at, *self._moved = map(
            self._parts, points, covariances, itertools.chain([first], found)
        )

    def of(
        self, in_eta: Floats, in_coefficients: Floats, in_variance: Floats, with_groups: bool
    ) -> Uncertain:
        """Of a function of each row with these slopes, as `Slopes` names them."""
        fit, sides = self._fit, ints(self._fit.spec.side_places)
        gradient = np.zeros((len(in_eta), len(fit.estimates.values)))
        read = np.append(self._kept, sides)[: self._eta_slopes.shape[1]]
        gradient[:, read] = in_eta[:, None] * self._eta_slopes
        gradient[:, sides] += in_coefficients
        df = fit.row_df(np.nan_to_num(gradient))
        between = self._slopes([parts.groups for parts in self._moved], self._at.groups)
        gradient[:, self._places] += in_variance[:, None] * between
        used = np.union1d(np.append(self._kept, sides), ints(self._places))
        fixed = quadratic(gradient[:, used], self._covariance(used))
        share = with_groups * in_eta**2
        doubt = share * np.sqrt(quadratic(between, self._covariance(self._places)))
        return Uncertain.of(fixed + share * self._at.groups, doubt + fixed * np.sqrt(2 / df))

    def include_variances(self, shift: Floats) -> None:
        """For a prediction that depends on the variance between groups, by `shift` in η."""
        between = [unknown_variance(effects, self._rows) for effects in self._nearby]
        for moved, effects in zip(between, self._nearby, strict=True):
            # The step's own square is no slope, and is not small beside a slope's far origin.
            step = effects._replace(loadings=effects.loadings - self._fit.effects.loadings)
            moved -= self._fit.estimates.allows_for_skew * unknown_variance(step, self._rows)
        slopes = shift[:, None] * self._slopes(between, self._at.groups)
        self._apart = self._at.fixed, quadratic(slopes, self._covariance(self._places))
        gradient = np.hstack([self._rows.X[:, self._kept], slopes])
        fixed = quadratic(gradient, self._covariance([*self._kept, *self._places]))
        self._at = self._at._replace(fixed=fixed)
        self._moved = [parts._replace(fixed=fixed) for parts in self._moved]

    def skewed_reach(self, df: Floats, alpha: float) -> Floats:
        """For exp(η + v/2), where the estimate of v is far from normal unless groups are many.

        Each part gets limits of its own, v's from the chi-squared law, and they are combined with
        their correlation as Zou and Donner (2008) do.
        """
        (of_eta, of_v), effects, rows = self._apart, self._fit.effects, self._rows
        total, squares = np.zeros((2, len(df)))
        for own in effects.by_factor():
            share = ((rows.Z[:, own.columns] @ own.loadings) ** 2).sum(axis=1)
            total, squares = total + share, squares + share**2 / (len(own.modes) - 1)
        left = np.divide(total**2, squares, out=np.ones(len(df)), where=squares > 0)
        ratios = (left + 1) / special.chdtri(left, [[alpha / 2], [1 - alpha / 2]])
        far = np.sqrt(of_v * (left + 1) / 2) * np.abs(ratios - 1)
        near, scale = Uncertain(of_eta, df).reach(alpha)[1], 2 * np.sqrt(of_eta * of_v)
        correlation = (self._at.fixed - of_eta - of_v) / np.where(scale > 0, scale, np.inf)
        return _joined(near, far, correlation)

    def pooled(self, with_groups: bool, with_residual: bool) -> Uncertain:
        """The sum, with Satterthwaite's degrees of freedom."""
        fit, total = self._fit, self._at.total(with_groups, with_residual)
        moved = [parts.total(with_groups, with_residual) for parts in self._moved]
        doubt = np.sqrt(quadratic(self._slopes(moved, total), self._covariance(self._places)))
        if with_groups and not self._places and fit.spec.groupings:
            # Where the variances have no errors, the number of groups still limits their precision.
            between = unknown_variance(fit.effects, self._rows)
            doubt = between * np.sqrt(2 / (len(fit.effects.modes) - 1))
        if with_residual and fit.spec.sides:
            of_sd = quadratic(self._rows.W, self._covariance(fit.spec.side_places))
            doubt = np.hypot(doubt, 2 * self._at.residual * np.sqrt(of_sd))
        if not self._is_exact:
            each = fit.each_df[self._kept]
            used = np.where(self._rows.X[:, self._kept] != 0, each, np.inf)
            doubt += self._at.fixed * np.sqrt(2 / used.min(axis=1, initial=np.inf))
        pooled = Uncertain.of(total, doubt)
        if isinstance(fit, UnpenalizedFit) and fit.kenward_roger:
            # A contrast of the fixed effects alone has the interval that `t_test` gives it.
            alone = (total == self._at.fixed) & (total > 0)
            pooled.df[alone] = fit.kenward_roger.each_df(self._rows.X[alone])
        return pooled

    def _parts(self, effects: Effects, covariance: Floats, found: tuple[Floats, Floats]) -> Parts:
        groups, slopes = found
        family, weights = self._fit.spec.family, self._weights
        if slopes.shape[1] > len(covariance):  # The modes follow the family's coefficients.
            covariance = self._covariance([*self._kept, *self._fit.spec.side_places])
        fixed = quadratic(slopes, covariance)
        scale: Floats | float = family.scale(effects.extras)
        if family.plain.is_linear and not family.is_linear:
            scale = family.plain.scale(family.row_values(effects.extras, self._rows.W, weights))
        if isinstance(self._fit, RepeatedFit) and self._cells is not None:
            scale = self._fit.cell_variances(effects, self._cells)
        return Parts(fixed, groups, scale / np.where(weights > 0, weights, np.nan))

    def _slopes(self, moved: list[Floats], at: Floats) -> Floats:
        return (np.reshape(moved, (len(moved), len(at))) - at).T / self._steps


def quadratic(rows: Floats, matrix: Floats) -> Floats:
    """Each row's variance, where `matrix` is a covariance."""
    return ((rows @ matrix) * rows).sum(axis=1).clip(min=0.0)
