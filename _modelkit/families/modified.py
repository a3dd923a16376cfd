"""Families made from another: with a formula for its dispersion, or with extra zeros."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from _modelkit.families.binomial import logit_terms
from _modelkit.families.extras import Extra
from _modelkit.families.family import Dispersion, Extras, Family, Kernels, SideTerms, Terms
from _modelkit.families.series import (
    NOTHING,
    Series,
    added,
    as_side_terms,
    composed,
    derived,
    flipped,
    product,
    scaled,
)
from _modelkit.numerics.addresses import built_on, moved
from _modelkit.numerics.compiled import Bools, Floats, inlined, lean_kernel

_INHERITED = ("name", "mean_range", "is_discrete", "is_binomial", "refusal")


@dataclass(frozen=True)
class Modified(Family):
    """`base`, with a coefficient for each of `columns` in the first side predictor."""

    base: Family
    columns: tuple[str, ...]

    def __post_init__(self) -> None:
        vars(self).update({name: getattr(self.base, name) for name in _INHERITED})

    def _set(self, others: tuple[Extra, ...], has_known_side: bool) -> None:
        own = tuple(Extra(name, is_coefficient=True) for name in self.columns)
        vars(self).update(extras=own + others, has_known_side=has_known_side)

    @property
    def plain(self) -> Family:
        return self.base.plain

    def side(self, extras: Extras, W: Floats) -> Floats:
        """Its own side predictor."""
        count = len(self.columns)
        return W[:, :count] @ np.asarray(extras[:count], dtype=float)

    def constants(self, y: Floats, trials: Floats) -> Floats:
        return self.base.constants(y, trials)

    def starting_eta(self, y: Floats, weights: Floats) -> Floats:
        return self.base.starting_eta(y, weights)

    def impossible(self, y: Floats) -> Bools:
        return self.base.impossible(y)

    def runaway(self, y: Floats, weights: Floats, eta: Floats) -> tuple[Floats, Floats] | None:
        return self.base.runaway(y, weights, eta)


class Dispersed(Modified):
    """The side predictor is the log of the dispersion. Its rows' values are those of `base`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set((), self.base.is_scaled or self.base.has_known_side)

    @staticmethod
    def takes(base: Family) -> bool:
        return base.dispersion is not None

    @property
    def form(self) -> Dispersion:
        assert self.base.dispersion is not None
        return self.base.dispersion

    @property
    def kernels(self) -> Kernels:
        return self.form.terms[self.link], self.form.side_terms[self.link]

    @property
    def slopes(self) -> Callable[..., float]:
        return self.base.slopes if self.kernels == self.base.kernels else super().slopes

    def row_values(self, extras: Extras, W: Floats, trials: Floats) -> Extras:
        own = np.exp((self.form.power * self.side(extras, W)).clip(-300.0, 300.0))
        return self.base.row_values([own], W, trials)

    def variance(self, mean: Floats, extras: Extras) -> Floats:
        return self.base.variance(mean, extras)

    def deviance(self, y: Floats, mean: Floats, extras: Extras) -> Floats:
        return self.base.deviance(y, mean, extras) / self.base.scale(extras)

    def draw(
        self, mean: Floats, trials: Floats, extras: Extras, rng: np.random.Generator
    ) -> Floats:
        return self.base.draw(mean, trials, extras, rng)

    def redraw(
        self, mean: Floats, trials: Floats, extras: Extras, rng: np.random.Generator
    ) -> Floats:
        return self.base.redraw(mean, trials, extras, rng)

    def distribution(self, mean: Floats, trials: Floats, extras: Extras) -> Any:
        return self.base.distribution(mean, trials, extras)

    def starting_sides(self, y: Floats, mean: Floats, weights: Floats) -> list[float]:
        base = self.base
        if base.is_scaled:
            own = math.sqrt(np.mean(weights * (y - mean) ** 2 / base.variance(mean, base.neutral)))
        else:
            own = base.extras[0].to_reported(base.starting_sides(y, mean, weights)[0])[0]
        return [math.log(own) / self.form.power] * len(self.columns)


@inlined
@lean_kernel
def _softplus(x: float, sides: Floats) -> Series:
    """log(1 + eˣ)."""
    return scaled(flipped(logit_terms(0.0, x, sides)), -1.0, 0.0)


@functools.cache
def _inflated_terms(row: Any, trials_at: int) -> Callable[..., Terms]:
    """A zero has ℓ = log π + softplus(ℓ₀ − ζ), where ζ is the logit of π."""

    def inflated(y: float, eta: float, sides: Floats) -> Terms:
        n, zeta = sides[trials_at] if trials_at else 1.0, sides[0]
        own = row(y, eta, moved(sides, 1))
        if y > 0.0:
            return scaled(own, 1.0, -_softplus(zeta, sides)[0] / n)
        gap = scaled(flipped(own), n, -zeta)
        whole = composed(_softplus(gap[0], sides), gap)
        return flipped(scaled(whole, 1.0 / n, -_softplus(-zeta, sides)[0] / n))

    return built_on(inflated, row)


@lean_kernel
def _no_sides(y: float, eta: float, sides: Floats, one: int, other: int) -> SideTerms:
    return as_side_terms(NOTHING, NOTHING)


@functools.cache
def _inflated_slopes(row: Any, side_row: Any, trials_at: int) -> Callable[..., SideTerms]:
    def in_zeros(y: float, eta: float, sides: Floats, one: int, other: int) -> SideTerms:
        n, zeta, rest = sides[trials_at] if trials_at else 1.0, sides[0], moved(sides, 1)
        first = second = NOTHING
        if y > 0.0:
            if one:
                t = side_row(y, eta, rest, 0, 0)
                return t if other else (t[0], t[1], t[2], t[3], 0.0, 0.0, 0.0)
        else:
            gap = scaled(flipped(row(y, eta, rest)), n, -zeta)
            share = derived(_softplus(gap[0], sides))
            # The slopes of the gap in ζ, and in the other family's own side predictor.
            in_zeta, in_own, bend = (-1.0, 0.0, 0.0, 0.0, 0.0), NOTHING, NOTHING
            if one or other:
                t = side_row(y, eta, rest, 0, 0)
                in_own = scaled(flipped((t[0], t[1], t[2], t[3], 0.0)), n, 0.0)
                bend = scaled(flipped((t[4], t[5], t[6], 0.0, 0.0)), n, 0.0)
            slope, drawn = in_own if one else in_zeta, composed(share, gap)
            first = product(drawn, slope)
            second = product(composed(derived(share), gap), slope)
            second = product(second, in_own if other else in_zeta)
            if one and other:
                second = added(second, product(drawn, bend))
        if not one:
            odds = _softplus(zeta if y > 0.0 else -zeta, sides)
            first = scaled(first, 1.0, -odds[1] if y > 0.0 else odds[1])
            second = scaled(second, 1.0, 0.0 if other else -odds[2])
        return as_side_terms(scaled(first, 1.0 / n, 0.0), scaled(second, 1.0 / n, 0.0))

    return built_on(in_zeros, row, side_row)


@functools.cache
def _inflated_first_order(base: Any, trials_at: int) -> Callable[..., float]:
    def with_zeros(y: float, eta: float, sides: Floats, k: int, out: Floats) -> float:
        n, zeta = sides[trials_at] if trials_at else 1.0, sides[0]
        own, odds = base(y, eta, moved(sides, 1), k - 1, moved(out, 1)), _softplus(zeta, sides)
        value, share = own - odds[0] / n, 1.0
        if y == 0.0:
            gap = _softplus(n * own - zeta, sides)
            value, share = (gap[0] + zeta - odds[0]) / n, gap[1]
        out[0], out[1] = share * out[1], (1.0 - share - odds[1]) / n
        for side in range(2, k + 1):
            out[side] *= share
        return value

    return inlined(built_on(with_zeros, base))


class _WithZeros(NamedTuple):
    """The part of a SciPy distribution that residuals use."""

    law: Any
    zero: Floats

    def pmf(self, y: Floats) -> Floats:
        return self.zero * (y == 0) + (1.0 - self.zero) * self.law.pmf(y)

    def cdf(self, y: Floats) -> Floats:
        return self.zero * (y >= 0) + (1.0 - self.zero) * self.law.cdf(y)

    def sf(self, y: Floats) -> Floats:
        return (1.0 - self.zero) * self.law.sf(y)


class ZeroInflated(Modified):
    """The side predictor is the logit of π, the chance of a zero that `base` did not give.

    Its rows' values are π and the trials, then those of `base`.
    """

    has_one_mode = False  # A group of zeros may have a low mean, or only extra ones.

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(tuple(e._replace(side=1) for e in self.base.extras), self.base.is_binomial)

    @staticmethod
    def takes(base: Family) -> bool:
        return base.is_discrete and not base.is_ordinal and base.name != "cox"

    @property
    def kernels(self) -> Kernels:
        row, side_row = self.base.kernels
        slopes = _inflated_slopes(row, side_row or _no_sides, self._trials_at)
        return _inflated_terms(row, self._trials_at), slopes

    @property
    def slopes(self) -> Callable[..., float]:
        return _inflated_first_order(self.base.slopes, self._trials_at)

    @property
    def _trials_at(self) -> int:
        return (self.n_sides - 1) * self.is_binomial

    def row_values(self, extras: Extras, W: Floats, trials: Floats) -> Extras:
        count, zero = len(self.columns), special.expit(self.side(extras, W))
        rest = self.base.row_values(extras[count:], W[:, count:], trials)
        return zero, np.maximum(trials, 1.0) if self.is_binomial else np.ones(len(W)), *rest

    def expected(self, mean: Floats, extras: Extras) -> Floats:
        return (1.0 - extras[0]) * mean

    def variance(self, mean: Floats, extras: Extras) -> Floats:
        zero, n, *rest = extras
        return (1.0 - zero) * (self.base.variance(mean, rest) + zero * n * mean**2)

    def working_weights(self, mean: Floats, extras: Extras) -> Floats:
        return (1.0 - extras[0]) * self.base.working_weights(mean, extras[2:])

    def deviance(self, y: Floats, mean: Floats, extras: Extras) -> Floats:
        zero, n, *rest = extras
        chance = np.where(y > 0, 1.0 - zero, self.distribution(mean, n, extras).pmf(0 * y))
        return (y > 0) * self.base.deviance(y, mean, rest) - 2.0 * np.log(chance + 1e-300) / n

    def draw(
        self, mean: Floats, trials: Floats, extras: Extras, rng: np.random.Generator
    ) -> Floats:
        return self.base.draw(mean, trials, extras[2:], rng) * (rng.random(len(mean)) >= extras[0])

    def distribution(self, mean: Floats, trials: Floats, extras: Extras) -> Any:
        return _WithZeros(self.base.distribution(mean, trials, extras[2:]), extras[0])

    def starting_eta(self, y: Floats, weights: Floats) -> Floats:
        # A zero says little of the mean, and would draw the start far below the counts.
        if not (seen := y > 0).any():
            return super().starting_eta(y, weights)
        eta = super().starting_eta(y, weights)
        return np.where(seen, eta, 0.5 * (eta + np.average(eta[seen], weights=weights[seen])))

    def starting_sides(self, y: Floats, mean: Floats, weights: Floats) -> list[float]:
        half = 0.5 * max(float(np.mean(y == 0)), 0.1)
        own = [math.log(half / (1.0 - half))] * len(self.columns)
        return own + self.base.starting_sides(y, mean, weights)

    def tallied(self, y: Floats, trials: Floats, repeats: Floats) -> tuple[Floats, Floats] | None:
        return self.base.tallied(y, trials, repeats)

    def normalizer(self, tally: Floats, last: float) -> tuple[float, float, float]:
        return self.base.normalizer(tally, last)

    def describe(self, extras: Extras) -> str:
        return self.base.describe(extras[len(self.columns) :])
