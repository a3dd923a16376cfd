"""The studentized range, for many values at once. SciPy's takes milliseconds for each."""

import functools

import numpy as np
from scipy import interpolate, special

from _modelkit.numerics.compiled import Floats

_WIDEST = 60.0  # a range of standard normals whose chance underflows
_NODES = np.linspace(-4.5, 3.0, 151)


def range_tail(q: Floats, n_means: float, df: Floats) -> Floats:
    """The chance of a range over `q` estimated standard deviations, on finite `df`."""
    q, df = np.c_[q], np.c_[df]
    # The trapezoid rule in the log of the estimate, about the peak of the integrand.
    steps = 2.0 * np.sinh(_NODES) / np.sqrt(2.0 * df)
    log_sd = steps - 0.5 * np.log1p(0.5 * q * q / df)

    def log_height(at: Floats) -> Floats:
        return df * (at - 0.5 * np.expm1(2.0 * at)) + np.log(np.cosh(_NODES))

    known = _log_normal_tail(n_means)(np.minimum(q * np.exp(log_sd), _WIDEST))
    whole = special.logsumexp(log_height(steps), axis=1)
    return np.exp(special.logsumexp(log_height(log_sd) + known, axis=1) - whole).clip(max=1.0)


@functools.lru_cache(64)
def _log_normal_tail(n_means: float) -> interpolate.CubicSpline:
    """Where the standard deviation is known: the largest is at z, and some other below z − w."""
    w = _WIDEST * np.linspace(0.0, 1.0, 200)[:, None] ** 2
    z = 0.5 * w + np.linspace(-7.0, 7.0, 71)
    below = special.log_ndtr(z)
    lost = np.minimum(special.log_ndtr(z - w) - below, -1e-300)
    with np.errstate(divide="ignore"):
        some = np.log(-np.expm1((n_means - 1.0) * np.log1p(-np.exp(lost.clip(min=-40.0)))))
    heights = -0.5 * z * z + (n_means - 1.0) * below + some + np.minimum(lost + 40.0, 0.0)
    tails = special.logsumexp(heights, axis=1)
    return interpolate.CubicSpline(w[:, 0], tails - tails[0])
