"""Likelihoods more accurate than Laplace's, and how many nodes they need."""

import itertools
import math
from collections.abc import Callable, Sequence
from numbers import Integral as Whole
from typing import NamedTuple

import numpy as np

from _modelkit.families import Family
from _modelkit.mixed.covariance import block_layout, gamma_entries, triangulate, unpack_gamma
from _modelkit.mixed.data import GroupedData
from _modelkit.mixed.grouped.quadrature import Integrated
from _modelkit.mixed.terms import add_normalizer
from _modelkit.numerics.compiled import Floats

MAX_POINTS = 250
MAX_NODES = 2500  # in a rule that the caller chose
_LADDER = (3, 5, 9, 15, 25, 40, 64, 100, 160, MAX_POINTS)
MOST_CHOSEN_NODES = 20_000
# Accuracy is bought while it is cheap: a rule may be off by so much for each of its nodes, in
# standard errors and in the log-likelihood, up to `_LARGEST_ERROR`.
_ERROR_PER_NODE = 5e-5
_LARGEST_ERROR = 0.05
# Within so many standard errors of the maximum, the likelihood is all but quadratic.
NEAR = 1.0

LAPLACE_METHOD, QUADRATURE, PROPAGATION = "Laplace", "quadrature", "expectation propagation"


class Rule(NamedTuple):
    """How the random effects are integrated out. Without `points`, the fit chooses them."""

    method: str = LAPLACE_METHOD
    points: tuple[int, ...] = ()  # along each column of Z

    @property
    def n_quad(self) -> int:
        return max(self.points, default=1)

    @property
    def slack(self) -> float:
        """How far the value at a converged fit may lie below that of a nearby point or rule."""
        return {QUADRATURE: _LARGEST_ERROR, PROPAGATION: 0.2}.get(self.method, 0.0)


def requested_rule(n_quad: int | str | Rule, family: Family, rank: int) -> Rule | None:
    """The rule that `n_quad` asks for, or None for "auto"."""
    is_count = isinstance(n_quad, Whole) and not isinstance(n_quad, bool)
    if not (isinstance(n_quad, Rule) or n_quad == "auto" or (is_count and n_quad in _COUNTS)):
        raise ValueError(
            f"n_quad must be 'auto' or a whole number from 1 to {MAX_POINTS}, not {n_quad!r}."
        )
    if family.plain.is_linear or rank == 0 or n_quad == 1:  # Laplace's is exact for the first two.
        return Rule()
    if isinstance(n_quad, str | Rule):
        return None if isinstance(n_quad, str) else n_quad
    if int(n_quad) ** rank > MAX_NODES:
        raise ValueError(
            f"n_quad={n_quad} with {rank} random effects needs {n_quad}^{rank} nodes in a group, "
            f"and the limit is {MAX_NODES:,}. Use n_quad={int((MAX_NODES + 0.5) ** (1 / rank))}"
            " at most, or n_quad='auto'."
        )
    return Rule(QUADRATURE, (int(n_quad),) * rank)


def log_odds_sd(family: Family, gamma: Floats) -> float:
    """Of all effects on white axes, for a discrete response. Other links are steeper than logit."""
    scale = 0.0 if not family.is_discrete else 1.0 if family.link == "logit" else 1.7
    return scale * math.hypot(*gamma.flat)


_COUNTS = range(1, MAX_POINTS + 1)
Slope = tuple[float, Floats]  # a value with its gradient
# From η without the effects, Γ, the extras on the kernels' scale, and the points of a rule.
Integrator = Callable[[Floats, Floats, Floats, tuple[int, ...]], Integrated]


class Integral:
    """The log-likelihood and its gradient in β, the entries of Γ, and the kernels' extras.

    A grid of nodes is not round, so its sum depends slightly on the axes of Z. It is always taken
    on those of `data`, and `to_own_axes` maps the caller's effects there.

    Attributes
    ----------
    tolerance : float
        The squared distance to the maximum, in standard errors, that the gradient can resolve.
    has_own_gradient : bool
        False where the gradient is a separate and rougher approximation than the value.
    largest_sd : float
        Of the log odds. A climb beyond it is heading for infinity, and the rule does not follow.
    error : float
        How far a more accurate rule would move the maximum, in standard errors, as last measured.
    rule_error : float
        Without an own gradient, the part of `error` that the gradient's miss does not show.
    """

    has_own_gradient = True
    largest_sd = 40.0
    rule_error = 0.0

    def __init__(
        self,
        data: GroupedData,
        blocks: Sequence[slice],
        rule: Rule,
        integrator: Integrator,
        tolerance: float,
    ) -> None:
        self._data, self._blocks, self.integrator = data, blocks, integrator
        self._layout = block_layout(len(data.Xt), [block.stop - block.start for block in blocks])
        self.to_own_axes: Floats = np.eye(len(data.Zt))
        self.tolerance, self.error = tolerance, 0.0
        self.rule = rule if rule.points else rule._replace(points=_LADDER[:1] * len(data.Zt))

    def __call__(self, params: Floats, points: tuple[int, ...] = ()) -> tuple[float, Floats]:
        """The gradient is NaN where the likelihood is zero, or out of reach."""
        data, layout, (gamma, changes) = self._data, self._layout, self._own_gamma(params)
        if log_odds_sd(data.family, gamma) > self.largest_sd:
            return -np.inf, np.full(len(params), np.nan)
        with np.errstate(all="ignore"):
            offset = data.offset + params[: len(data.Xt)] @ data.Xt
            extras = params[gamma_entries(layout).stop :]
            values, e, T, extra = self.integrator(offset, gamma, extras, points or self.rule.points)
            if len(data.repeats):
                repeats = data.repeats.repeat(np.diff(data.starts))
                values, e, T = values * data.repeats, e * repeats, T * repeats
            in_gamma = changes[:, layout.rows, layout.cols] @ (data.Zt @ T.T)[layout[1:3]]
            gradient = np.concatenate([data.Xt @ e, in_gamma, data.extra_slopes(extra)])
            value = data.constant + values.sum() + add_normalizer(data, params, gradient)
            if data.family.is_scaled:
                value, gradient[-1] = value - data.nobs * params[-1], gradient[-1] - data.nobs
        if math.isfinite(value + gradient.sum()):
            return float(value), gradient
        return -np.inf, np.full(len(params), np.nan)

    def improve(self, params: Floats, known: Slope, covariance: Floats) -> Slope | None:
        """Add nodes along each effect until more would change nothing of what is `known` here.

        Gradients are measured by the parameters' `covariance`. Far from the maximum the rule need
        only point the way, and takes one rung at most, since the maximum may need far fewer.
        Returns the new value and gradient, if any nodes were added.
        """

        def length(slope: Floats) -> float:
            return math.sqrt(abs(slope @ covariance @ slope))

        before, (value, gradient) = self.rule, known
        changes, settled = np.zeros(len(before.points)), 0
        for axis in itertools.cycle(range(len(changes))):
            points, is_finer = self._beside(axis)
            other, slope = self(params, points)
            changes[axis], distance = length(slope - gradient), length(gradient)
            aim = min(_ERROR_PER_NODE * math.prod(self.rule.points), _LARGEST_ERROR)
            error, settled = max(changes[axis], abs(other - value)), settled + 1
            if is_finer and (error > aim if distance < NEAR else changes[axis] > distance / 4):
                self.rule, value, gradient = self.rule._replace(points=points), other, slope
                settled = 0
            is_far = axis == len(changes) - 1 and not length(gradient) < NEAR
            if settled == len(changes) or is_far:
                break
        self.error = float(np.linalg.norm(changes))
        return None if self.rule == before else (value, gradient)

    def _beside(self, axis: int) -> tuple[tuple[int, ...], bool]:
        """The rule to compare with, and whether it is the finer. At the limits it is not."""
        points, rung = list(self.rule.points), _LADDER.index(self.rule.points[axis])
        points[axis] = _LADDER[min(rung + 1, len(_LADDER) - 1)]
        is_finer = rung + 1 < len(_LADDER) and math.prod(points) <= MOST_CHOSEN_NODES
        if not is_finer:
            points[axis] = _LADDER[rung - 1] if rung else 2
        return tuple(points), is_finer

    def _own_gamma(self, params: Floats) -> tuple[Floats, Floats]:
        """Γ on the axes of the rule, and how it follows each of the caller's entries."""
        layout = self._layout
        entries = np.arange(len(params[gamma_entries(layout)]))
        gamma = self.to_own_axes @ unpack_gamma(layout, params)
        changes = np.zeros((len(entries), *gamma.shape))
        changes[entries, :, layout.cols] = self.to_own_axes.T[layout.rows]
        for block in self._blocks:
            gamma[block, block], changes[:, block, block] = triangulate(
                gamma[block, block], changes[:, block, block]
            )
        return gamma, changes
