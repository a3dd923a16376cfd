"""The whole log-likelihood of any family, by Laplace's approximation."""

import numpy as np
from scipy import special

from _modelkit.families.densities import GAMMAS, NEGATIVE_BINOMIAL
from _modelkit.mixed.data import GroupedData, Layout, Workspace
from _modelkit.mixed.grouped.laplace import laplace
from _modelkit.numerics.compiled import Floats

# Stirling's series in 1/t, with its two derivatives. It is exact to rounding below `_SERIES_END`.
_SERIES = np.polynomial.Polynomial([0, 1 / 12, 0, -1 / 360, 0, 1 / 1260, 0, -1 / 1680, 0, 1 / 1188])
_SERIES_TERMS = np.array([np.pad(_SERIES.deriv(k).coef, (0, k)) for k in range(3)])
_SERIES_END = 0.04


def log_likelihood(data: GroupedData, layout: Layout, params: Floats, work: Workspace) -> float:
    """The log-likelihood, with its derivatives left in `work`."""
    value = laplace(data, layout, params, work)
    if data.tally.size and np.isfinite(value):
        extra, slope, curvature = normalizer(data, params[-1])
        value += extra
        work.gradient[-1] += slope
        work.hessian[-1:, -1:] += curvature
    return value


def objective(data: GroupedData, layout: Layout, work: Workspace, params: Floats) -> float:
    """What a fit climbs, on conditioned data, with its gradient and Hessian left in `work`.

    The negative binomial's last parameter is √alpha, so the Poisson limit is an ordinary point.
    """
    if data.family != NEGATIVE_BINOMIAL:
        return log_likelihood(data, layout, params, work)
    root = params[-1]
    value = log_likelihood(data, layout, np.append(params[:-1], root**2), work)
    if np.isfinite(value):
        change_last(work, 2.0 * root, 2.0)
    return value


def change_last(work: Workspace, slope: float, curvature: float) -> None:
    """The chain rule, for a last parameter that has these derivatives in a new one."""
    work.hessian[-1:] *= slope
    work.hessian[:, -1:] *= slope
    work.hessian[-1:, -1:] += curvature * work.gradient[-1]
    work.gradient[-1] *= slope


def normalizer(data: GroupedData, last: float) -> tuple[float, float, float]:
    """The gamma functions in the log-likelihood, with two derivatives in log σ or alpha."""
    values, counts = data.tally
    if data.family in GAMMAS:
        u = np.exp(2.0 * last) / values
        r, r1, r2 = _stirling_remainder(u)
        terms = [-r, -2.0 * u * r1, -4.0 * u * (r1 + u * r2)]
    elif data.family == NEGATIVE_BINOMIAL:
        rest = 1.0 / (1.0 + last * values)
        both = _stirling_remainder(np.append(last * rest, last))
        (r, r1, r2), own, damped = both[:, :-1], both[:, -1], values * rest
        terms = [
            r - own[0] + 0.5 * np.log(rest),
            r1 * rest**2 - own[1] - 0.5 * damped,
            (r2 * rest**2 - 2.0 * r1 * damped) * rest**2 - own[2] + 0.5 * damped**2,
        ]
    else:
        return 0.0, 0.0, 0.0
    value, slope, curvature = np.dot(terms, counts).tolist()
    return value, slope, curvature


def _stirling_remainder(u: Floats) -> Floats:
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
