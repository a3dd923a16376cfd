"""Confidence limits from the profile likelihood, for standard deviations and correlations too.

Each parameter is made one coordinate of an otherwise unconstrained vector. For that, its random
effects are moved to the front of their block: the first diagonal entry of a Cholesky factor is a
standard deviation, and the angle of its second row gives a correlation.

With few groups the likelihood ratio is far from χ², so the critical values are by default those
that would be exact in a balanced linear model with as many groups.
"""

import itertools
import warnings
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize, special
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from _modelkit.arguments import check_alpha
from _modelkit.data.values import listing
from _modelkit.design.model import needed
from _modelkit.mixed.covariance import block_layout, block_slices
from _modelkit.mixed.integrals import PROPAGATION, QUADRATURE, Rule
from _modelkit.mixed.likelihood import Likelihood
from _modelkit.mixed.sparse.data import MixedData
from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.parallel import parallel_map
from hetglmm.inference.prediction import Effects
from hetglmm.inference.unpenalized import UnpenalizedFit

_DOUBLINGS = 20  # of the Wald margin, after which a limit counts as infinite
_NOWHERE = 1e10  # the depth of a point that has no likelihood
_RETREATS = 3  # from a point beyond the integral's reach, before a limit counts as infinite
_SLACK = 1e-3  # in the log-likelihood


class Target(NamedTuple):
    """An entry of `params`, the SD of one column of Z, or the correlation of two."""

    place: int = -1
    columns: tuple[int, ...] = ()
    critical: tuple[float, ...] = ()  # the root of twice the fall, at the lower and upper limit


class Peak(NamedTuple):
    """The maximum from which every profile descends."""

    data: MixedData
    params: Floats
    effects: Effects
    loglik: float
    rule: Rule
    chooses: bool  # whether the rule was the fit's choice, and must then suit the limits too
    noise: Floats  # for each column of Z, roughly the error of one group's own effect


class _LostProfile(Exception):
    """A constrained maximum was not found, or lay above the fit."""


class _OutOfReach(_LostProfile):
    """The likelihood cannot be computed there, as at a vast standard deviation."""


def profile_limits(
    fit: UnpenalizedFit,
    names: Sequence[str] | None,
    alpha: float,
    is_plain: bool,
    n_jobs: int | None,
    progress: bool | None,
) -> pd.DataFrame:
    """The limits of a maximum-likelihood fit, in columns 0 and 1. Plain ones are set by χ²."""
    check_alpha(alpha)
    if not fit.estimates.converged:
        raise ValueError("The fit did not converge, so its likelihood has no maximum to profile.")
    targets = _targets(fit)
    names = list(targets) if names is None else [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in names if name not in targets]:
        raise ValueError(f"There is no {listing(unknown)} to profile, only {listing(targets, 30)}.")

    def profile(one: UnpenalizedFit, names: list[str]) -> pd.DataFrame:
        data, own, chooses = needed(one.rows).engine_data, one.estimates, one.chose_its_rule
        peak = Peak(data, own.values, own.effects, own.llf, one.rule, chooses, _noise(one))
        found = parallel_map(
            partial(_limits, peak),
            [_at_level(one, targets[name], alpha, is_plain) for name in names],
            label="Profiling",
            n_jobs=n_jobs,
            progress=progress,
            prefer="processes",
        )
        return pd.DataFrame(list(found), names, [0, 1], dtype=float)

    table = profile(fit, names)
    failed = table.isna().any(axis=1).to_numpy()
    # Laplace's approximation can suit the maximum and fail at a limit, where an SD is larger.
    if failed.any() and fit.chose_its_rule and fit.rule == Rule():
        exact = UnpenalizedFit.of(fit.spec, needed(fit.rows), Rule(QUADRATURE), None)
        if exact.estimates.converged:
            table.loc[failed] = profile(exact, list(table.index[failed])).to_numpy()
    if lost := list(table.index[table.isna().any(axis=1)]):
        warnings.warn(
            f"The profile of {listing(lost)} could not be followed, so a limit is NaN. The "
            "likelihood is flat or has several peaks: simplify the model, or use bootstrap().",
            ConvergenceWarning,
            stacklevel=3,
        )
    return table


def _targets(fit: UnpenalizedFit) -> dict[str, Target]:
    spec, names = fit.spec, fit.estimates.names
    targets = {name: Target(j) for j, name in enumerate(spec.fixed_names)}
    blocks = [range(block.start, block.stop) for block in block_slices(fit.matrices.blocks)]
    for kind, size in (("sd", 1), ("corr", 2)):
        for columns in (c for block in blocks for c in itertools.combinations(block, size)):
            targets[spec.label(kind, *(spec.random[j] for j in columns))] = Target(columns=columns)
    for place in range(len(names) - len(spec.family.extras), len(names)):
        targets[names[place]] = Target(place)
    return targets


def _at_level(fit: UnpenalizedFit, target: Target, alpha: float, is_plain: bool) -> Target:
    """With its critical values, from the `units` that inform it and the `df` that they leave."""
    lower = upper = -special.ndtri(alpha / 2)
    if is_plain:
        return target._replace(critical=(lower, upper))
    units = df = np.inf
    is_fixed, containment = target.place >= 0 and not fit.spreads[target.place], fit.containment
    if is_fixed:
        units, df = containment.units(np.eye(1, len(fit.spreads), target.place))
    elif len(target.columns) == 1:
        stratum = containment.strata[target.columns[0]]
        units, df = stratum.n_groups, max(stratum.n_groups - stratum.root.shape[1], 1)
    elif not target.columns:
        units, df = containment.units(np.zeros(len(fit.fe_params)))
    if is_fixed and np.isfinite(df):
        lower = upper = np.sqrt(units * np.log1p(special.stdtrit(df, alpha / 2) ** 2 / df))
    elif np.isfinite(df):
        # A variance's estimate is its value times χ² / units. It errs low, so one limit moves.
        ratio = special.chdtri(df, 1 - alpha / 2) / units
        upper = np.sqrt(units * (ratio - 1 - np.log(ratio)))
    return target._replace(critical=(lower, upper))


def _noise(fit: UnpenalizedFit) -> Floats:
    (matrices, mean), effects = fit.as_glmm, fit.effects
    Z = matrices.random.values
    weights = fit.spec.family.working_weights(mean, matrices.row_values(effects.extras))
    information = weights @ (matrices.frequencies * matrices.response.trials)
    levels = [len(own.modes) for own in effects.by_factor() for _ in own.loadings]
    squares = np.where(np.ptp(Z, axis=0) > 0, Z.var(axis=0), Z[0] ** 2)
    return np.sqrt(levels / (information * np.where(squares > 0, squares, 1.0)))


def _limits(peak: Peak, target: Target) -> list[float]:
    try:
        if len(target.columns) == 2:
            # Where either variance may be zero, every correlation fits as well as any other.
            sds = (_Profile(peak, Target(columns=(j,))) for j in target.columns)
            if any(sd.limit(-1, target.critical[0]) == 0.0 for sd in sds):
                return [-1.0, 1.0]
        profile = _Profile(peak, target)
    except _LostProfile:
        return [np.nan, np.nan]
    return [profile.limit(side, z) for side, z in zip((-1, 1), target.critical, strict=True)]


class _Profile:
    """The likelihood along one coordinate, at its maximum over the others.

    The coordinates are the parameters, but for log σ, the root of alpha and, when the target is a
    correlation, its arcsine and the roots of the two standard deviations.
    """

    def __init__(self, peak: Peak, target: Target) -> None:
        data, p = peak.data, len(peak.effects.beta)
        layout, order = block_layout(p, data.blocks), np.arange(len(peak.effects.loadings))
        gamma, self._place, self._corner = peak.effects.loadings.copy(), target.place, None
        self._bounds, self._top = (-np.inf, np.inf), peak.loglik
        if target.columns:
            block = next(b for b in block_slices(data.blocks) if target.columns[0] < b.stop)
            order[block] = [*target.columns, *(j for j in order[block] if j not in target.columns)]
            upper = np.linalg.qr(gamma[order[block], block].T)[1]
            gamma[block, block] = upper.T * np.where(upper.diagonal() < 0, -1, 1)
            self._place = p + int(np.argmax(layout.rows == block.start))
            self._bounds = (0.0, np.inf)
        self._rule, self._chooses = peak.rule, peak.chooses
        self._likelihood = Likelihood(data, n_quad=peak.rule, order=order)
        self._exact = Likelihood(data, n_quad=Rule(QUADRATURE), order=order)
        # An integral's gradient need not be quite that of its value.
        self._slack = max(_SLACK, peak.rule.slack)
        self._tolerance = 0.3 * self._slack if peak.rule.slack else 1e-5

        x, entries = peak.params.copy(), slice(p, p + len(layout.rows))
        x[entries] = gamma[layout.rows, layout.cols]
        # Zero is a stationary point of each diagonal entry, so no search starts too close to it.
        self._least, reach = np.zeros(len(x)), np.full(len(x), np.inf)
        noise = peak.noise[order][layout.rows]
        self._least[entries] = 0.2 * noise * (layout.rows == layout.cols)
        reach[entries] = np.hypot(np.linalg.norm(gamma, axis=1)[layout.rows], noise)
        self._extras = dict(enumerate(data.rows.family.extras, start=entries.stop))
        for place, extra in self._extras.items():
            x[place], reach[place] = extra.to_searched(x[place]), 1.0
            if extra.reaches_zero:
                self._least[place] = 0.05
                self._bounds = (0.0, np.inf) if self._place == place else self._bounds
        if len(target.columns) == 2:
            self._corner = corner = slice(self._place, self._place + 3)
            first, along, across = x[corner]
            x[corner] = np.sqrt(first), np.arctan2(along, across), np.hypot(along, across) ** 0.5
            self._least[corner], reach[corner] = np.sqrt(self._least[corner]), reach[corner] ** 0.5
            self._place, self._bounds = self._place + 1, (-np.pi / 2, np.pi / 2)
            reach[self._place] = 1.0
        self._centre, self._others = x, np.arange(len(x)) != self._place
        self._measure(reach)

    def limit(self, side: int, z: float) -> float:
        """Where the log-likelihood has fallen by z²/2, or else the end of the parameter's range."""
        near = centre = self._centre[self._place]
        bound, solved = self._bounds[side > 0], {centre: (0.0, self._centre)}

        def excess(value: float) -> float:
            if value not in solved:
                nearest = min(solved, key=lambda known: abs(known - value))
                solved[value] = self._fall(value, solved[nearest][1])
            gap = np.sqrt(2 * solved[value][0]) - z
            # Under propagation the fall is known no better, and each further point is slow.
            return (
                0.0 if self._rule.method == PROPAGATION and abs(gap) * z < self._tolerance else gap
            )

        try:
            found, far, edge, retreats = bound, centre + side * z * self._error, None, 0
            for _ in range(_DOUBLINGS):
                far = np.clip(far, *self._bounds)
                try:
                    gap = excess(far)
                except _OutOfReach:
                    edge = far
                else:
                    if gap >= 0:
                        precision = max(1e-5, self._tolerance**2 * 5) * self._error
                        near = found = optimize.brentq(excess, near, far, xtol=precision)
                        break
                    if (near := far) == bound:
                        break
                    # Twice what a straight line asks, since far points are slow to integrate.
                    far = near + np.clip(-2 * gap / max(gap + z, 1e-3), 0.3, 1.0) * (near - centre)
                if edge is not None:
                    far, retreats = (near + edge) / 2, retreats + 1
                if retreats > _RETREATS:
                    return self._shown(bound) if near != centre else np.nan
            excess(near)
        except _LostProfile:
            return np.nan
        miss = self._misses(*solved[near]) if self._chooses and self._rule == Rule() else 0.0
        return self._shown(found) if miss < 0.1 * z else np.nan  # a tenth of a standard error

    def _misses(self, fall: float, x: Floats) -> float:
        """How far Laplace's `fall` to this point is from that of an accurate integral."""
        heights = []
        for params, _ in map(self._parameters, (x, self._centre)):
            self._exact.improve(params)
            heights.append(self._exact(params)[0])
        return abs(heights[1] - heights[0] - fall)

    def _shown(self, value: float) -> float:
        if self._corner:
            return float(np.sin(value))
        if self._place in self._extras:
            return self._extras[self._place].to_reported(float(value))[0]
        return float(value)

    def _measure(self, reach: Floats) -> None:
        """Find units in which the other coordinates are of order one, and the way they follow."""
        params, jacobian = self._parameters(self._lifted(self._centre))
        information = -jacobian.T @ self._likelihood(params, hessian=True)[2] @ jacobian
        if not np.isfinite(information).all():
            raise _LostProfile
        scale = 1 / np.sqrt(np.abs(information.diagonal()) + reach**-2)
        values, vectors = np.linalg.eigh(information * np.outer(scale, scale))
        # `reach` bounds the steps in a flat direction, as a singular fit has.
        scaled = (vectors * np.abs(values).clip(min=1e-14)) @ vectors.T + np.diag(
            scale / reach
        ) ** 2
        column = scale * np.linalg.inv(scaled)[self._place] * scale[self._place]
        self._error, self._trend = np.sqrt(column[self._place]), column / column[self._place]
        values, vectors = np.linalg.eigh(scaled[np.ix_(self._others, self._others)])
        self._basis = np.zeros((len(scale), len(values)))
        self._basis[self._others] = scale[self._others, None] * vectors / np.sqrt(values)

    def _fall(self, value: float, solved: Floats) -> tuple[float, Floats]:
        """How far the profile at `value` lies below the peak, and where, from a nearby point."""
        self._failures = 0
        guesses = [solved, solved + self._trend * (value - solved[self._place])]
        guesses = [np.where(self._others, self._lifted(guess), value) for guess in guesses]
        origin = np.zeros(self._basis.shape[1])
        start = min(guesses, key=lambda guess: self._depth(origin, guess)[0])
        if not len(origin):
            return max(self._depth(origin, start)[0], 0.0), start
        found = self._descend(start)
        may_grow = self._chooses and self._rule.method == QUADRATURE
        if may_grow and self._likelihood.improve(
            self._parameters(start + self._basis @ found.x)[0]
        ):
            found = self._descend(start)
        if found.fun >= _NOWHERE:
            raise _OutOfReach
        if not (-self._slack < found.fun and found.jac @ found.jac < self._slack):
            raise _LostProfile
        return max(found.fun, 0.0), start + self._basis @ found.x

    def _descend(self, start: Floats) -> optimize.OptimizeResult:
        depth, origin = partial(self._depth, start=start), np.zeros(self._basis.shape[1])
        settings: dict = {"method": "BFGS", "tol": self._tolerance}
        with np.errstate(all="ignore"):
            if self._rule.method != PROPAGATION:
                return optimize.minimize(depth, origin, jac=True, **settings)
            # Its gradient is too rough, so the value is differenced.
            return optimize.minimize(
                lambda at: depth(at)[0],
                origin,
                options={"eps": 0.02, "xrtol": 0.05, "maxiter": 10},
                **settings,
            )

    def _depth(self, step: Floats, start: Floats) -> tuple[float, Floats]:
        params, jacobian = self._parameters(start + self._basis @ step)
        value, gradient, _ = self._likelihood(params)
        if not np.isfinite(value):
            self._failures += self._rule.method == PROPAGATION  # which is slowest where it fails
            if self._failures > _RETREATS:
                raise _OutOfReach
            return _NOWHERE, np.ones(len(step))
        return self._top - value, -gradient @ jacobian @ self._basis

    def _lifted(self, x: Floats) -> Floats:
        return np.where(np.abs(x) < self._least, self._least, x)

    def _parameters(self, x: Floats) -> tuple[Floats, Floats]:
        """The likelihood's parameters at these coordinates, and their Jacobian."""
        params, jacobian = x.copy(), np.eye(len(x))
        for place, extra in self._extras.items():
            params[place], jacobian[place, place] = extra.to_reported(float(x[place]))
        if corner := self._corner:
            first, angle, second = x[corner]
            sin, cos = np.sin(angle), np.cos(angle)
            params[corner] = first**2, second**2 * sin, second**2 * cos
            jacobian[corner, corner] = [
                [2 * first, 0, 0],
                [0, second**2 * cos, 2 * second * sin],
                [0, -(second**2) * sin, 2 * second * cos],
            ]
        return params, jacobian
