"""From the linear predictor η to the mean response, and back."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from _modelkit.numerics.compiled import Floats, floats

# The trapezoid rule converges geometrically on these smooth integrands: to 1e-10 at this spacing.
_SPACING = 0.6
# Under an inverse link there is no average over groups once η lies within so many SDs of zero.
_NEAR_POLE = 2.0

Curve = Callable[[Floats], Floats]


class Link(NamedTuple):
    """Each function is NaN where the link has no mean."""

    linear: Curve  # of the mean
    mean: Curve  # of η
    slope: Curve  # of the mean in η
    marginal: Callable[[Floats, Floats], Floats]  # the mean if η is normal, from its mean and SD


def floored_log(y: Floats) -> Floats:
    """A start under the log link, for measurements that may be tiny or not positive."""
    return np.log(np.maximum(y, 0.1 * np.abs(y).mean() if y.min() <= 0.0 else 0.01 * np.median(y)))


def _latent_mean(mean: Curve, density: Curve, refine: int, eta: Floats, sd: Floats) -> Floats:
    """P(latent error < normal). Sum over the narrower of the two, so the integrand is smooth."""
    total, wide = np.empty(eta.shape), sd > 1.0
    centre, spread = eta[~wide], sd[~wide]
    nodes = floats(_SPACING / refine * np.arange(-14 * refine, 14 * refine + 1))
    weights = special.softmax(-0.5 * nodes**2)
    total[~wide] = sum(w * mean(centre + spread * z) for z, w in zip(nodes, weights, strict=True))
    centre, spread = eta[wide], sd[wide]
    nodes = floats(_SPACING / refine * np.arange(-50 * refine, 51))
    weights = density(nodes) / density(nodes).sum()
    total[wide] = sum(
        w * special.ndtr((centre - t) / spread) for t, w in zip(nodes, weights, strict=True)
    )
    return np.minimum(total, 1.0)


def _logistic_density(eta: Floats) -> Floats:
    return special.expit(eta) * special.expit(-eta)


def _gumbel(eta: Floats) -> Floats:
    return -np.expm1(-np.exp(np.minimum(eta, 7.0)))


def _gumbel_density(eta: Floats) -> Floats:
    eta = np.minimum(eta, 7.0)
    return np.exp(eta - np.exp(eta))


def _reciprocal(eta: Floats) -> Floats:
    return 1.0 / np.where(eta > 0.0, eta, np.nan)


def _mean_reciprocal(eta: Floats, sd: Floats) -> Floats:
    """The principal value, and NaN close to the pole."""
    eta = np.where(eta > _NEAR_POLE * sd, eta, np.nan)
    distance = eta / (np.sqrt(2.0) * np.maximum(sd, 1e-9 * eta))
    return 2.0 * distance * special.dawsn(distance) / eta


LINKS = {
    "identity": Link(np.asarray, np.asarray, np.ones_like, lambda eta, sd: eta.copy()),
    "log": Link(np.log, np.exp, np.exp, lambda eta, sd: np.exp(eta + 0.5 * sd**2)),
    "inverse": Link(
        np.reciprocal, _reciprocal, lambda eta: -(_reciprocal(eta) ** 2), _mean_reciprocal
    ),
    "logit": Link(
        special.logit,
        special.expit,
        _logistic_density,
        partial(_latent_mean, special.expit, _logistic_density, 1),
    ),
    "probit": Link(
        special.ndtri,
        special.ndtr,
        lambda eta: np.exp(-0.5 * eta**2) / np.sqrt(2.0 * np.pi),
        lambda eta, sd: special.ndtr(eta / np.hypot(1.0, sd)),
    ),
    "cloglog": Link(
        lambda mean: np.log(-np.log1p(-mean)),
        _gumbel,
        _gumbel_density,
        partial(_latent_mean, _gumbel, _gumbel_density, 2),  # Its upper tail falls faster.
    ),
}
