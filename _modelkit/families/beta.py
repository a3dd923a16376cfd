"""Proportions strictly between 0 and 1, with the variance μ(1 − μ) / (1 + φ).

With G(t) = log Γ(t) − t log t + t, the log density is, but for −log y(1 − y),

    ℓ = −φ K + G(φ) − G(μφ) − G((1 − μ)φ),    K = μ log(μ / y) + (1 − μ) log((1 − μ) / (1 − y)).

Unlike the gamma functions themselves, these terms do not cancel when φ is large.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from scipy import special

from _modelkit.families.extras import LOG, Extra
from _modelkit.families.family import Dispersion, Extras, Family, SideTerms, Terms
from _modelkit.families.gammas import reduced_gamma
from _modelkit.numerics.compiled import Bools, Floats, inlined, lean_kernel


@inlined
@lean_kernel
def _half(y: float, eta: float, phi: float) -> tuple[Terms, SideTerms]:
    """What μφ adds to both kinds of terms. The rest is the same at 1 − y and −η.

    As a function of v = log μφ it is F = −μφ log(μ / y) − G, plus μφ − yφ, which cancels between
    the halves. A step in log φ moves v by as much, and one in η by q = 1 − μ.
    """
    mean, q = 1.0 / (1.0 + math.exp(-eta)), 1.0 / (1.0 + math.exp(eta))
    a, gap, g = mean * phi, math.log(mean / y), reduced_gamma(mean * phi)
    fit = -phi * (mean * gap - (mean - y))
    f1, f2, f3, f4 = (
        -a * gap - g[1],
        -a * (gap + 1) - g[2],
        -a * (gap + 2) - g[3],
        -a * (gap + 3) - g[4],
    )
    # The first part is proportional to φ, so it is its own derivative in log φ.
    h1, h2, h3 = -a * gap - g[2], -a * (gap + 1) - g[3], -a * (gap + 2) - g[4]
    k1, k2 = -a * gap - g[3], -a * (gap + 1) - g[4]
    v2 = -mean * q
    v3, v4 = v2 * (q - mean), v2 * (1.0 + 6.0 * v2)
    fourth = f4 * q**4 + 6.0 * f3 * q * q * v2 + f2 * (3.0 * v2 * v2 + 4.0 * q * v3) + f1 * v4
    third = f3 * q**3 + 3.0 * f2 * q * v2 + f1 * v3
    return (fit - g[0], f1 * q, -f2 * q * q - f1 * v2, -third, -fourth), (
        fit - g[1],
        h1 * q,
        -h2 * q * q - h1 * v2,
        -h3 * q**3 - 3.0 * h2 * q * v2 - h1 * v3,
        fit - g[2],
        k1 * q,
        -k2 * q * q - k1 * v2,
    )


@lean_kernel
def _shares(y: float) -> tuple[float, float]:
    """y and 1 − y. A resample gives y − 1 for a draw that would round to 1."""
    return (y, 1.0 - y) if y > 0.0 else (1.0 + y, -y)


@lean_kernel
def _logit(y: float, eta: float, sides: Floats) -> Terms:
    phi, (y, rest) = math.exp(sides[0]), _shares(y)
    a, b = _half(y, eta, phi)[0], _half(rest, -eta, phi)[0]
    return a[0] + b[0] + reduced_gamma(phi)[0], a[1] - b[1], a[2] + b[2], a[3] - b[3], a[4] + b[4]


@lean_kernel
def _in_log_phi(y: float, eta: float, sides: Floats, one: int, other: int) -> SideTerms:
    phi, (y, rest) = math.exp(sides[0]), _shares(y)
    a, b, g = _half(y, eta, phi)[1], _half(rest, -eta, phi)[1], reduced_gamma(phi)
    slopes = a[0] + b[0] + g[1], a[1] - b[1], a[2] + b[2], a[3] - b[3]
    return slopes + (a[4] + b[4] + g[2], a[5] - b[5], a[6] + b[6])  # noqa: RUF005


@lean_kernel
def _first_order(y: float, eta: float, sides: Floats, count: int, out: Floats) -> float:
    phi, (y, rest) = math.exp(sides[0]), _shares(y)
    a, b, g = _half(y, eta, phi), _half(rest, -eta, phi), reduced_gamma(phi)
    out[0], out[1] = a[0][1] - b[0][1], a[1][0] + b[1][0] + g[1]
    return a[0][0] + b[0][0] + g[0]


class Beta(Family):
    name, aliases = "beta", ("betafamily",)
    terms: ClassVar = {"logit": _logit}
    side_terms: ClassVar = {"logit": _in_log_phi}
    extras = (Extra("phi", reported=LOG),)
    dispersion = Dispersion("phi", terms, side_terms)
    mean_range = 0.0, 1.0
    refusal = (
        "A beta response lies strictly between 0 and 1, but {name} has {values} in rows {rows}. "
        "Divide percentages by 100. If it is successes out of trials, write cbind(successes, "
        "failures). Otherwise model exact 0s and 1s apart."
    )

    @property
    def slopes(self) -> Callable[..., float]:
        return _first_order

    def variance(self, mean: Floats, extras: Extras) -> Floats:
        return mean * (1.0 - mean) / (1.0 + extras[0])

    def deviance(self, y: Floats, mean: Floats, extras: Extras) -> Floats:
        divergence = special.kl_div(y, mean) + special.kl_div(1.0 - y, 1.0 - mean)
        return 2.0 * (1.0 + extras[0]) * divergence

    def constants(self, y: Floats, trials: Floats) -> Floats:
        return -trials * (np.log(np.abs(y)) + np.log1p(-np.abs(y)))

    def starting_eta(self, y: Floats, weights: Floats) -> Floats:
        # Under a small φ the log odds of single responses are wild.
        return self.linear(0.5 * (y % 1.0 + np.average(y % 1.0, weights=weights)))

    def draw(
        self, mean: Floats, trials: Floats, extras: Extras, rng: np.random.Generator
    ) -> Floats:
        return (self.redraw(mean, trials, extras, rng) % 1.0).clip(max=1.0 - np.finfo(float).epsneg)

    def redraw(
        self, mean: Floats, trials: Floats, extras: Extras, rng: np.random.Generator
    ) -> Floats:
        # The likelihood reads log(1 − y), and under a small φ many draws lie within 1e-16 of 1.
        y, rest = rng.gamma(np.array([mean, 1.0 - mean]) * extras[0]).clip(min=1e-300)
        return np.where(rest < 1e-6 * y, -rest, y) / (y + rest)

    def distribution(self, mean: Floats, trials: Floats, extras: Extras) -> Any:
        from scipy import stats

        return stats.beta(mean * extras[0], (1.0 - mean) * extras[0])

    def impossible(self, y: Floats) -> Bools:
        return (y <= 0.0) | (y >= 1.0)

    def starting_sides(self, y: Floats, mean: Floats, weights: Floats) -> list[float]:
        spread = np.average((y % 1.0 - mean) ** 2 / (mean * (1.0 - mean)), weights=weights)
        return [-math.log(max(spread, 1e-12))]
