"""Ordered levels, numbered from 0, with P(Y ≤ k) = F(θₖ − η). The thresholds θ are side predictors.

They stand for the intercept. A level's probability is P = F(b) − F(a), between its two edges
a = θₖ₋₁ − η and b = θₖ − η, so every derivative of P is a sum of one part from each edge.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from _modelkit.families.binomial import Binomial, log_normal_terms
from _modelkit.families.extras import Extra
from _modelkit.families.family import Extras, Family, SideTerms, Terms
from _modelkit.families.links import LINKS
from _modelkit.families.series import (
    NOTHING,
    Series,
    added,
    as_side_terms,
    derived,
    product,
    quotient,
    scaled,
)
from _modelkit.numerics.addresses import built_on
from _modelkit.numerics.compiled import Floats, inlined, lean_kernel

# log P, then for the lower and the upper edge the slope of P in its threshold, over P.
Edges = tuple[float, Series, Series]


@inlined
@lean_kernel
def _logistic(a: float, b: float) -> Edges:
    """P = F(b) F(−a) (1 − exp(a − b)), in which nothing cancels."""
    rise, fall = math.exp(min(a, 300.0)), math.exp(min(-b, 300.0))
    above, below, width = 1.0 / (1.0 + rise), 1.0 / (1.0 + fall), 1.0 - rise * fall
    if width < 1e-3:
        width = -math.expm1(a - b)
    lower = _logistic_edge(rise * above, above, -rise * above / (below * width))
    upper = _logistic_edge(below, fall * below, fall * below / (above * width))
    return math.log(above * below * width) - max(a - 300.0, -b - 300.0, 0.0), lower, upper


@inlined
@lean_kernel
def _logistic_edge(p: float, q: float, height: float) -> Series:
    gap, spread = height * (p - q), p * q
    return height, gap, height * (1.0 - 6.0 * spread), gap * (1.0 - 12.0 * spread), 0.0


@inlined
@lean_kernel
def _normal(a: float, b: float) -> Edges:
    near, far = (b, a) if a + b < 0.0 else (-a, -b)  # in the lower tail, which keeps its digits
    value = log_normal_terms(near)[0]
    if far > -math.inf:
        value += math.log(-math.expm1(log_normal_terms(far)[0] - value))
    return value, _normal_edge(a, value, -1.0), _normal_edge(b, value, 1.0)


@inlined
@lean_kernel
def _normal_edge(t: float, log_mass: float, sign: float) -> Series:
    if math.isinf(t):
        return NOTHING
    height = sign * math.exp(-0.5 * t * t - log_mass) / math.sqrt(2.0 * math.pi)
    return height, height * t, height * (t * t - 1.0), height * t * (t * t - 3.0), 0.0


@inlined
@lean_kernel
def _whole(lower: Series, upper: Series) -> Series:
    """P over its value. A rise in η is a fall in both thresholds."""
    both = added(lower, upper)
    return 1.0, -both[0], -both[1], -both[2], -both[3]


def _terms(law: Any) -> Callable[..., Terms]:
    def between(y: float, eta: float, sides: Floats) -> Terms:
        k = int(y)
        a = sides[k - 1] - eta if k else -math.inf
        if not a < sides[k] - eta:
            return -math.inf, 0.0, 0.0, 0.0, 0.0
        value, lower, upper = law(a, sides[k] - eta)
        mass = _whole(lower, upper)
        score = quotient(derived(mass), mass)
        return value, score[0], -score[1], -score[2], -score[3]

    return built_on(between, law)


def _side_terms(law: Any) -> Callable[..., SideTerms]:
    def in_thresholds(y: float, eta: float, sides: Floats, one: int, other: int) -> SideTerms:
        k = int(y)
        if not k - 1 <= one <= k:
            return as_side_terms(NOTHING, NOTHING)
        _, lower, upper = law(sides[k - 1] - eta if k else -math.inf, sides[k] - eta)
        mass, own = _whole(lower, upper), upper if one == k else lower
        slope = quotient(own, mass)
        beside = upper if other == k else lower if other == k - 1 else NOTHING
        bend = product(slope, quotient(beside, mass))
        if one == other:
            bend = added(bend, quotient(derived(own), mass))
        return as_side_terms(slope, scaled(bend, -1.0, 0.0))

    return built_on(in_thresholds, law)


@functools.cache
def _slopes(law: Any) -> Callable[..., float]:
    def at_edges(y: float, eta: float, sides: Floats, count: int, out: Floats) -> float:
        k = int(y)
        value, lower, upper = law(sides[k - 1] - eta if k else -math.inf, sides[k] - eta)
        for j in range(count):
            out[j] = 0.0
        out[k], out[k + 1] = lower[0], upper[0]
        out[0] = -lower[0] - upper[0]
        return value

    return inlined(built_on(at_edges, law))


_LAWS = {"logit": _logistic, "probit": _normal}


class _Levels(NamedTuple):
    """The part of a SciPy distribution that residuals use."""

    chances: Floats

    def pmf(self, y: Floats) -> Floats:
        return self._sum(np.equal, y)

    def cdf(self, y: Floats) -> Floats:
        return self._sum(np.less_equal, y)

    def sf(self, y: Floats) -> Floats:
        return self._sum(np.greater, y)

    def _sum(self, relation: np.ufunc, y: Floats) -> Floats:
        return self.chances.sum(axis=1, where=relation(np.arange(self.chances.shape[1]), np.c_[y]))


@dataclass(frozen=True)
class Ordinal(Family):
    """There is no one mean, so `mean` is η itself. Moments are those of the level's number."""

    levels: tuple[Any, ...] = ()

    name = "ordinal"
    aliases = ("cumulative",)
    terms: ClassVar = {link: _terms(law) for link, law in _LAWS.items()}
    side_terms: ClassVar = {link: _side_terms(law) for link, law in _LAWS.items()}
    is_discrete = is_ordinal = has_known_side = True

    def __post_init__(self) -> None:
        pairs = enumerate(itertools.pairwise(self.levels))
        extras = (Extra(f"{a}|{b}", side=k, is_coefficient=True) for k, (a, b) in pairs)
        vars(self)["extras"] = tuple(extras)

    @property
    def slopes(self) -> Callable[..., float]:
        return _slopes(_LAWS[self.link])

    def known_side(self, trials: Floats) -> float:
        """The last level's upper threshold."""
        return math.inf

    def mean(self, eta: ArrayLike) -> Floats:
        return np.array(eta, dtype=float)

    def mean_slope(self, eta: ArrayLike) -> Floats:
        return np.ones(np.shape(eta))

    def linear(self, mean: ArrayLike) -> Floats:
        return self.mean(mean)

    def marginal_mean(self, eta: ArrayLike, sd: ArrayLike) -> Floats:
        return self.mean(eta)

    def probabilities(self, eta: Floats, thresholds: Extras, sd: Floats | None = None) -> Floats:
        """Rows by levels. With `sd`, η is normal about its value."""
        binary, edges = Binomial(self.link), np.asarray(thresholds, dtype=float) - np.c_[eta]
        tails = binary.mean(-np.abs(edges))
        if sd is not None and (varies := sd > 0).any():
            tails[varies] = binary.marginal_mean(-np.abs(edges[varies]), np.c_[sd[varies]])
        # Each edge is measured from the nearer end, so that a small probability keeps its digits.
        is_past = np.pad(edges > 0, [(0, 0), (1, 1)], constant_values=[(0, 0), (0, 1)])
        signed = np.pad(np.where(edges > 0, -tails, tails), [(0, 0), (1, 1)])
        return (np.diff(signed) + np.diff(is_past)).clip(min=0.0)

    def _slopes(self, eta: Floats, thresholds: Extras) -> Floats:
        """Of the `probabilities`, in η."""
        heights = LINKS[self.link].slope(np.asarray(thresholds) - np.c_[eta])
        return -np.diff(heights, prepend=0.0, append=0.0)

    def scores(self, y: Floats, eta: Floats, thresholds: Extras) -> Floats:
        """The slope in η of each row's log probability."""
        chances = self.probabilities(eta, thresholds).clip(min=1e-300)
        return _Levels(self._slopes(eta, thresholds) / chances).pmf(y)

    def working_weights(self, mean: Floats, extras: Extras) -> Floats:
        chances = self.probabilities(mean, extras).clip(min=1e-300)
        return (self._slopes(mean, extras) ** 2 / chances).sum(axis=1)

    def expected(self, mean: Floats, extras: Extras) -> Floats:
        return self.probabilities(mean, extras) @ np.arange(len(self.levels))

    def variance(self, mean: Floats, extras: Extras) -> Floats:
        gaps = np.arange(len(self.levels)) - np.c_[self.expected(mean, extras)]
        return (self.probabilities(mean, extras) * gaps**2).sum(axis=1)

    def deviance(self, y: Floats, mean: Floats, extras: Extras) -> Floats:
        return -2.0 * np.log(_Levels(self.probabilities(mean, extras)).pmf(y).clip(min=1e-300))

    def constants(self, y: Floats, trials: Floats) -> Floats:
        return np.zeros_like(y)

    def starting_eta(self, y: Floats, weights: Floats) -> Floats:
        shares = self._shares(y, weights)
        return LINKS[self.link].linear(shares.cumsum() - 0.5 * shares)[y.astype(np.int64)]

    def starting_sides(self, y: Floats, mean: Floats, weights: Floats) -> list[float]:
        cuts = LINKS[self.link].linear(self._shares(y, weights).cumsum()[:-1])
        stretch = math.sqrt(1.0 + mean.var() / (2.9 if self.link == "logit" else 1.0))
        return (stretch * cuts + np.average(mean, weights=weights)).tolist()

    def _shares(self, y: Floats, weights: Floats) -> Floats:
        counts = np.bincount(y.astype(np.int64), weights, len(self.levels))
        counts += 1e-9 * counts.sum()
        return counts / counts.sum()

    def draw(
        self, mean: Floats, trials: Floats, extras: Extras, rng: np.random.Generator
    ) -> Floats:
        noise = rng.logistic if self.link == "logit" else rng.normal
        return np.searchsorted(extras, mean + noise(size=np.shape(mean))).astype(float)

    def distribution(self, mean: Floats, trials: Floats, extras: Extras) -> Any:
        return _Levels(self.probabilities(mean, extras))
