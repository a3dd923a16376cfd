"""The gamma function where its argument may be infinite, as at the Poisson limit."""

import numpy as np
from scipy import special

from _modelkit.numerics.compiled import Floats

# Stirling's series in 1/t, with its two derivatives. It is exact to rounding below `_SERIES_END`.
_SERIES = np.polynomial.Polynomial([0, 1 / 12, 0, -1 / 360, 0, 1 / 1260, 0, -1 / 1680, 0, 1 / 1188])
_SERIES_TERMS = np.array([np.pad(_SERIES.deriv(k).coef, (0, k)) for k in range(3)])
_SERIES_END = 0.04


def stirling_remainder(u: Floats) -> Floats:
    """What Stirling's formula leaves of log Γ(1/u), over its two derivatives in u."""
    terms = _SERIES_TERMS @ np.vander(np.minimum(u, _SERIES_END), len(_SERIES), increasing=True).T
    far = u > _SERIES_END
    t = 1.0 / u[far]
    log_t = np.log(t)
    slope = special.digamma(t) - log_t + 0.5 / t
    curvature = special.zeta(2.0, t) - 1.0 / t - 0.5 / t**2
    terms[0, far] = special.gammaln(t) - (t - 0.5) * log_t + t - 0.5 * np.log(2.0 * np.pi)
    terms[1, far] = -(t**2) * slope
    terms[2, far] = t**3 * (2.0 * slope + t * curvature)
    return terms
