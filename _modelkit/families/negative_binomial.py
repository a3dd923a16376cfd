"""Counts with the variance μ + alpha μ². At alpha = 0 they are Poisson."""

import math
from typing import Any, ClassVar

import numpy as np
from scipy import special

from _modelkit.families.extras import SQUARE, Extra
from _modelkit.families.family import Dispersion, Extras, Family, SideTerms, Terms
from _modelkit.families.gammas import gamma_step
from _modelkit.families.poisson import Poisson
from _modelkit.families.stirling import stirling_remainder
from _modelkit.numerics.compiled import Floats, inlined, lean_kernel


@inlined
@lean_kernel
def _log(y: float, eta: float, sides: Floats) -> Terms:
    return _terms(y, math.exp(eta), sides[0])


@inlined
@lean_kernel
def _terms(y: float, mean: float, alpha: float) -> Terms:
    """Measured from the saturated fit."""
    rest, spread = 1.0 / (1.0 + alpha * mean), 1.0 + alpha * y
    share, s, gap = alpha * mean * rest, (y - mean) * rest, (mean - y) / spread
    log_density = -gap
    if alpha != 0.0:
        log_density = -_log_ratio(alpha * gap, 1.0 / (rest * spread)) / alpha
    if y > 0.0:
        log_density += y * _log_ratio(-s / y, mean * rest * spread / y)
    w = spread * mean * rest * rest
    return log_density, s, w, w * (rest - share), w * (1.0 - 6.0 * rest * share)


@lean_kernel
def _log_ratio(excess: float, ratio: float) -> float:
    """The log of ratio = 1 + excess, from whichever of the two has kept its digits."""
    return math.log1p(excess) if excess > -0.5 else math.log(ratio)


@inlined
@lean_kernel
def _in_alpha(y: float, eta: float, sides: Floats, one: int, other: int) -> SideTerms:
    return _slopes(y, math.exp(eta), sides[0])


@inlined
@lean_kernel
def _slopes(y: float, mean: float, alpha: float) -> SideTerms:
    rest, spread = 1.0 / (1.0 + alpha * mean), 1.0 + alpha * y
    damped, s, gap = mean * rest, (y - mean) * rest, (mean - y) / spread
    # With x = alpha · gap, these are (log(1 + x) − x / (1 + x)) / x² and its derivative.
    x, ratio = alpha * gap, 1.0 / (rest * spread)
    if abs(x) > 0.05:
        bend = (_log_ratio(x, ratio) - x / ratio) / (x * x)
        bend_slope = (1.0 / (ratio * ratio) - 2.0 * bend) / x
    else:
        bend = bend_slope = 0.0
        for k in range(14, 0, -1):
            bend = k / (k + 1.0) - x * bend
            bend_slope = -k * (k + 1.0) / (k + 2.0) - x * bend_slope
    w = spread * damped * rest
    w_a = damped * (s - damped * spread) * rest
    return (
        gap * gap * bend,
        -s * damped,
        w_a,
        w_a * (2.0 * rest - 1.0) - 2.0 * w * damped * rest,
        gap * gap * (gap * bend_slope - 2.0 * y * bend) / spread,
        2.0 * s * damped * damped,
        2.0 * damped * damped * (w - 2.0 * s * rest),
    )


@lean_kernel
def _by_log_theta(y: float, eta: float, sides: Floats) -> Terms:
    """With the normalizer, which now differs between rows."""
    theta = math.exp(sides[0])
    t = _terms(y, math.exp(eta), 1.0 / theta)
    return t[0] + gamma_step(theta, y)[0], t[1], t[2], t[3], t[4]


@lean_kernel
def _in_log_theta(y: float, eta: float, sides: Floats, one: int, other: int) -> SideTerms:
    a = math.exp(-sides[0])
    t, g = _slopes(y, math.exp(eta), a), gamma_step(1.0 / a, y)
    second = a * (t[0] + a * t[4]) + g[2], a * (t[1] + a * t[5]), a * (t[2] + a * t[6])
    return g[1] - a * t[0], -a * t[1], -a * t[2], -a * t[3], second[0], second[1], second[2]


class NegativeBinomial(Poisson):
    name, aliases = "negativebinomial", ("nbinom2",)
    terms: ClassVar = {"log": _log}
    side_terms: ClassVar = {"log": _in_alpha}
    extras = (Extra("alpha", searched=SQUARE),)
    dispersion = Dispersion("theta", {"log": _by_log_theta}, {"log": _in_log_theta}, -1.0)

    def variance(self, mean: Floats, extras: Extras) -> Floats:
        return mean + extras[0] * mean**2

    def deviance(self, y: Floats, mean: Floats, extras: Extras) -> Floats:
        if not np.any(alpha := extras[0]):
            return super().deviance(y, mean, extras)
        gap = alpha * (y - mean) / (1.0 + alpha * mean)
        return 2.0 * (special.rel_entr(y, mean) - (y + 1.0 / alpha) * np.log1p(gap))

    def constants(self, y: Floats, trials: Floats) -> Floats:
        return trials * (special.xlogy(y, y) - y - special.gammaln(y + 1.0))

    def draw(
        self, mean: Floats, trials: Floats, extras: Extras, rng: np.random.Generator
    ) -> Floats:
        if np.any(extras[0]):
            alpha = np.maximum(extras[0], 1e-100)  # whose reciprocal is finite
            mean = rng.gamma(1.0 / alpha, alpha * mean)
        return super().draw(mean, trials, extras, rng)

    def distribution(self, mean: Floats, trials: Floats, extras: Extras) -> Any:
        from scipy import stats

        # Nearer the Poisson limit, SciPy's probability of success would round to 1.
        alpha = np.maximum(extras[0], 1e-8 / np.maximum(mean, 1e-100))
        if not np.any(extras[0]):
            return stats.poisson(mean)
        return stats.nbinom(1 / alpha, 1 / (1 + alpha * mean))

    def includes(self, other: Family) -> bool:
        return other in (self, Poisson(self.link))

    def starting_sides(self, y: Floats, mean: Floats, weights: Floats) -> list[float]:
        return [0.6]

    def tallied(self, y: Floats, trials: Floats, repeats: Floats) -> tuple[Floats, Floats]:
        return y, trials * repeats

    def normalizer(self, tally: Floats, last: float) -> tuple[float, float, float]:
        values, counts = tally
        rest = 1.0 / (1.0 + last * values)
        both = stirling_remainder(np.append(last * rest, last))
        (r, r1, r2), own, damped = both[:, :-1], both[:, -1], values * rest
        terms = [
            r - own[0] + 0.5 * np.log(rest),
            r1 * rest**2 - own[1] - 0.5 * damped,
            (r2 * rest**2 - 2.0 * r1 * damped) * rest**2 - own[2] + 0.5 * damped**2,
        ]
        return tuple(np.dot(terms, counts).tolist())

    def side_information(self, w: Floats, h: Floats, weights: Floats) -> list[float]:
        return [0.5 * float((w * (1.0 - w * h)) ** 2 @ (1.0 / weights))]

    def describe(self, extras: Extras) -> str:
        return f"{super().describe(extras)} (theta {1 / extras[0] if extras[0] else np.inf:.4g})"
