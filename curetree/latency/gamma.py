"""The gamma distribution, and the generalized one in Prentice's (1974) form.

In both, log T = η + scale · u. In the generalized one exp(Q u) / Q² is a gamma variable of shape
1 / Q², so Q = 1 is the Weibull and Q = 0 the log-normal.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from _modelkit.numerics.compiled import Floats, floats, lean_kernel
from curetree.latency.distribution import (
    LARGEST_EXPONENT,
    Distribution,
    Hazards,
    Predictors,
    RowDerivatives,
)
from curetree.latency.location_scale import bounded_exp

_STEP = 1e-4  # of differences in the last parameter, where the gamma function has no derivative
_NEAR_NORMAL = 0.004  # in Q. Nearer, SciPy's series end too soon, and a saddlepoint has 9 digits.
_SPACING = 0.04  # of a table, as a share of the law's width; a quintic through it has 10 digits
_TINY = -600.0  # a log below which a tail is taken from its leading term


def _log_cumhaz(u: Floats, q: Any, log_density: Floats, slope: Floats) -> Floats:
    is_near = np.abs(q) < _NEAR_NORMAL
    shape = np.where(is_near, 1.0, q) ** -2.0
    log_x = np.minimum(np.log(shape) + q * u, LARGEST_EXPONENT)
    shape, is_lower = np.broadcast_to(shape, log_x.shape), q * u < 0
    # Whichever tail lies away from the mode is known to full precision.
    tail = np.empty(log_x.shape)
    for side, function in (is_lower, special.gammainc), (~is_lower, special.gammaincc):
        tail[side] = function(shape[side], np.exp(log_x[side]))
    with np.errstate(divide="ignore", invalid="ignore"):
        log_tail = np.log(tail)
        is_tiny = (log_tail < _TINY) | (log_x < _TINY)
        log_tail = np.where(is_tiny, log_density - np.log(np.abs(slope)), log_tail)
        is_late = is_lower != (q > 0)
        if is_near.any():
            root = np.sign(u) * np.sqrt(2 * _fall(u, q)) + q * (1 / 3 - q * u.clip(-50, 50) / 36)
            log_tail = np.where(is_near, special.log_ndtr(-np.abs(root)), log_tail)
            is_late = np.where(is_near, root > 0, is_late)
        early = np.where(log_tail < _TINY, log_tail, np.log(-np.log1p(-np.exp(log_tail))))
        return np.where(is_late, np.log(-log_tail), early)


def _fall(u: Floats, q: Any) -> Floats:
    """Of the log density from its mode: (exp(Q u) − 1 − Q u) / Q²."""
    x = np.minimum(q * u, LARGEST_EXPONENT)
    is_small = np.abs(x) < 0.02
    y = x * is_small
    series = 1 / 2 + y * (1 / 6 + y * (1 / 24 + y * (1 / 120 + y * (1 / 720 + y / 5040))))
    return u**2 * np.where(is_small, series, (np.expm1(x) - x) / np.where(is_small, 1.0, x) ** 2)


def _generalized(u: Floats, q: Any) -> Floats:
    """log H, the log density, and its two derivatives in u."""
    shape = np.maximum(q**2, 1e-3) ** -1.0
    stirling = special.gammaln(shape) - (shape - 0.5) * np.log(shape) + shape
    series = 0.5 * math.log(2 * math.pi) + q**2 / 12 - q**6 / 360 + q**10 / 1260
    x = np.minimum(q * u, LARGEST_EXPONENT)
    log_density = -np.where(q**2 < 0.02, series, stirling) - _fall(u, q)
    slope = -u * special.exprel(x)
    return np.array([_log_cumhaz(u, q, log_density, slope), log_density, slope, -np.exp(x)])


def _gamma(u: Floats, log_shape: Any) -> Floats:
    """The same where exp(u) has the gamma distribution."""
    q = bounded_exp(-log_shape / 2)
    log_cumhaz, log_density, slope, bend = _generalized((u - log_shape) / q, q)
    return np.array([log_cumhaz, log_density - np.log(q), slope / q, bend / q**2])


@lean_kernel
def _read_table(table: Floats, places: Floats, out: Floats) -> None:
    """Lagrange's quintic through the six nearest entries, at a quarter of the cost of a spline."""
    for i in range(len(places)):
        k = int(places[i])
        t = places[i] - k
        early, middle, late = (t + 2) * (t + 1), t * (t - 1), (t - 2) * (t - 3)
        a, b = middle * late * (t + 1) / -120, middle * late * (t + 2) / 24
        c, d = early * late * (t - 1) / -12, early * late * t / 12
        e, f = early * middle * (t - 3) / -24, early * middle * (t - 2) / 120
        for j in range(len(table)):
            own = table[j, np.uint64(k - 2) :]
            out[j, i] = a * own[0] + b * own[1] + c * own[2] + d * own[3] + e * own[4] + f * own[5]


class Gamma(NamedTuple):
    """A law of u with one parameter of its own, which comes last."""

    standard: Callable[[Floats, Any], Floats]
    has_scale: bool

    def start(self, mean: float, spread: float) -> tuple[float, ...]:
        if self.has_scale:
            return mean, math.log(spread), 0.3
        shape = 0.5 + spread**-2  # near where the variance of u is that of the log times
        return mean - special.digamma(shape), math.log(shape)

    def hazards(self, log_time: Floats, predictors: Predictors) -> Hazards:
        slope = bounded_exp(-predictors[1]) if self.has_scale else 1.0
        u, own = slope * (log_time - predictors[0]), predictors[-1]
        log_cumhaz, log_density = self._tabled(self._values, u, own)
        cumhaz = bounded_exp(log_cumhaz)
        derivatives = partial(self._derivatives, u, slope, own, cumhaz, log_density)
        return Hazards(cumhaz, log_density + cumhaz + np.log(slope), derivatives)

    def _values(self, u: Floats, own: Any) -> Floats:
        return self.standard(u, own)[:2]

    def _slopes(self, u: Floats, own: Any) -> Floats:
        """The log density's two in u; its three with the last parameter; and log H's two."""
        steps = np.reshape([-_STEP, 0.0, _STEP], (3, *[1] * u.ndim))
        below, at, above = self.standard(u + 0 * steps, own + steps).swapaxes(0, 1)
        first, second = (above - below) / (2 * _STEP), (above - 2 * at + below) / _STEP**2
        return np.array([at[2], at[3], first[1], first[2], second[1], first[0], second[0]])

    def _tabled(self, function: Callable[[Floats, Any], Floats], u: Floats, own: Any) -> Floats:
        """Incomplete gamma functions are slow, so many rows with one law read them off a table."""
        if np.ndim(own) == 0:
            width = 1 / max(abs(own) if self.has_scale else bounded_exp(own / 2), 1.0)
            spacing, (low, high) = _SPACING * width, (u.min(initial=0.0), u.max(initial=0.0))
            if (high - low) / spacing < u.size / 2 - 50:
                grid = spacing * np.arange(low // spacing - 3, high // spacing + 5)
                table = floats(function(grid, own))
                out = np.empty((len(table), u.size))
                _read_table(table, floats((u.ravel() - grid[0]) / spacing), out)
                return out.reshape(-1, *u.shape)
        return function(u, own)

    def _derivatives(
        self, u: Floats, slope: Any, own: Any, cumhaz: Floats, log_density: Floats,
        events: Floats, exposure: Floats,
    ) -> RowDerivatives:  # fmt: skip
        """A row adds d log f + (d − w) H. Suffixes name u and the last parameter, a."""
        f_u, f_uu, f_a, f_ua, f_aa, log_a, log_aa = self._tabled(self._slopes, u, own)
        h_u, h_a = bounded_exp(log_density + cumhaz), cumhaz * log_a
        rise, lift, net = f_u + h_u, f_a + h_a, events - exposure
        uu, ua = events * f_uu + net * h_u * rise, events * f_ua + net * h_u * lift
        aa = events * f_aa + net * (h_a * log_a + cumhaz * log_aa)
        if not self.has_scale:
            return RowDerivatives([-h_u, h_a], [-rise, lift], [[uu], [-ua, aa]])
        cross = uu * u + events * f_u + net * h_u
        return RowDerivatives(
            [h_u * -slope, -h_u * u, h_a],
            [rise * -slope, -1 - rise * u, lift],
            [[uu * slope**2], [cross * slope, cross * u], [ua * -slope, -ua * u, aa]],
        )


def _named(law: Gamma, name: str, title: str, *ancillary: str) -> Distribution:
    return Distribution(name, title, ancillary, False, law.start, law.hazards)


GAMMA = _named(Gamma(_gamma, False), "gamma", "gamma", "log_shape")
GENERALIZED = _named(Gamma(_generalized, True), "gengamma", "generalized gamma", "log_scale", "Q")
