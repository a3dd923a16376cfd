"""The gamma function where its argument may be infinite, as at the Poisson limit."""

import math

import numpy as np
from scipy import special

from _modelkit.numerics.compiled import Floats

# Stirling's series in 1/t, with its two derivatives. It is exact to rounding below `_SERIES_END`.
_SERIES = np.polynomial.Polynomial([0, 1 / 12, 0, -1 / 360, 0, 1 / 1260, 0, -1 / 1680, 0, 1 / 1188])
_SERIES_TERMS = np.array([np.pad(_SERIES.deriv(k).coef, (0, k)) for k in range(3)])
_POWERS = np.arange(len(_SERIES))[:, None]
_SERIES_END = 0.04


def stirling_remainder(u: Floats) -> Floats:
    """What Stirling's formula leaves of log Γ(1/u), over its two derivatives in u."""
    terms = _SERIES_TERMS @ np.minimum(u, _SERIES_END) ** _POWERS
    if len(far := (u > _SERIES_END).nonzero()[0]):
        t = 1.0 / u[far]
        log_t, square = np.log(t), t * t
        slope = square * (special.digamma(t) - log_t) + 0.5 * t
        curvature = square * special.zeta(2.0, t) - t - 0.5
        value = special.gammaln(t) - (t - 0.5) * log_t + t - 0.5 * math.log(2.0 * math.pi)
        terms[:, far] = value, -slope, t * (2.0 * slope + t * curvature)
    return terms
