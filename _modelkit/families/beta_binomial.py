"""Successes out of trials that share a beta probability, of mean μ and precision φ.

With R the `log_rising` factorial, k successes in n trials have the binomial's log density plus

    R(μφ, k) + R((1 − μ)φ, n − k) − R(φ, n).
"""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from _modelkit.families.binomial import Binomial
from _modelkit.families.extras import LOG, Extra
from _modelkit.families.family import Dispersion, Extras, Family, SideTerms, Terms
from _modelkit.families.gammas import log_rising
from _modelkit.families.series import added, as_side_terms, composed, derived, flipped, scaled
from _modelkit.numerics.addresses import built_on
from _modelkit.numerics.compiled import Floats, floats, inlined


def _terms(binomial: Any) -> Callable[..., Terms]:
    def mixed(y: float, eta: float, sides: Floats) -> Terms:
        n, total = sides[1], flipped(binomial(y, eta, sides))
        for outcome, share in ((1.0, y), (0.0, 1.0 - y)):
            log_mean = flipped(binomial(outcome, eta, sides))
            rise = log_rising(math.exp(sides[0] + log_mean[0]), np.rint(n * share))
            total = added(total, scaled(composed(rise, log_mean), 1.0 / n, 0.0))
        return flipped(scaled(total, 1.0, -log_rising(math.exp(sides[0]), n)[0] / n))

    return built_on(mixed, binomial)


def _side_terms(binomial: Any) -> Callable[..., SideTerms]:
    def in_log_phi(y: float, eta: float, sides: Floats, one: int, other: int) -> SideTerms:
        n, whole = sides[1], log_rising(math.exp(sides[0]), sides[1])
        first, second = (-whole[1], 0.0, 0.0, 0.0, 0.0), (-whole[2], 0.0, 0.0, 0.0, 0.0)
        for outcome, share in ((1.0, y), (0.0, 1.0 - y)):
            log_mean = flipped(binomial(outcome, eta, sides))
            slope = derived(log_rising(math.exp(sides[0] + log_mean[0]), np.rint(n * share)))
            first = added(first, composed(slope, log_mean))
            second = added(second, composed(derived(slope), log_mean))
        return as_side_terms(scaled(first, 1.0 / n, 0.0), scaled(second, 1.0 / n, 0.0))

    return built_on(in_log_phi, binomial)


@functools.cache
def _slopes(binomial: Any) -> Callable[..., float]:
    def with_rises(y: float, eta: float, sides: Floats, count: int, out: Floats) -> float:
        n, whole = sides[1], log_rising(math.exp(sides[0]), sides[1])
        value, in_eta, in_phi = -whole[0], 0.0, -whole[1]
        for outcome, share in ((1.0, y), (0.0, 1.0 - y)):
            k = np.rint(n * share)
            if k > 0.0:
                log_mean = binomial(outcome, eta, sides)
                rise = log_rising(math.exp(sides[0] + log_mean[0]), k)
                value, in_phi = value + k * log_mean[0] + rise[0], in_phi + rise[1]
                in_eta += (k + rise[1]) * log_mean[1]
        out[0], out[1] = in_eta / n, in_phi / n
        return value / n

    return inlined(built_on(with_rises, binomial))


class BetaBinomial(Binomial):
    name = "betabinomial"
    terms: ClassVar = {link: _terms(row) for link, row in Binomial.terms.items()}
    side_terms: ClassVar = {link: _side_terms(row) for link, row in Binomial.terms.items()}
    extras = (Extra("phi", reported=LOG),)
    dispersion = Dispersion("phi", terms, side_terms)
    has_known_side = True

    @property
    def slopes(self) -> Callable[..., float]:
        return _slopes(Binomial.terms[self.link])

    def row_values(self, extras: Extras, W: Floats, trials: Floats) -> Extras:
        return extras[0], trials

    def variance(self, mean: Floats, extras: Extras) -> Floats:
        return super().variance(mean, ()) * _inflation(*extras)

    def deviance(self, y: Floats, mean: Floats, extras: Extras) -> Floats:
        return super().deviance(y, mean, ()) / _inflation(*extras)

    def draw(
        self, mean: Floats, trials: Floats, extras: Extras, rng: np.random.Generator
    ) -> Floats:
        return super().draw(floats(rng.beta(*_shapes(mean, extras[0]))), trials, (), rng)

    def distribution(self, mean: Floats, trials: Floats, extras: Extras) -> Any:
        from scipy import stats

        # SciPy's loses its digits at the binomial limit, from which this cannot be told.
        phi = np.minimum(extras[0], 1e6 * np.maximum(trials, 1.0))
        return stats.betabinom(trials.astype(np.int64), *_shapes(mean, phi))

    def includes(self, other: Family) -> bool:
        return other in (self, Binomial(self.link))

    def starting_sides(self, y: Floats, mean: Floats, weights: Floats) -> list[float]:
        return [2.0]


def _inflation(phi: Floats, trials: Floats) -> Floats:
    """Of the binomial variance."""
    return 1.0 + np.maximum(trials - 1.0, 0.0) / (1.0 + phi)


def _shapes(mean: Floats, phi: Floats) -> Floats:
    return (np.array([mean, 1.0 - mean]) * np.minimum(phi, 1e100)).clip(min=1e-300)
