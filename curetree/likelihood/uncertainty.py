"""Errors from the observed information, for any incidence that supplies its derivatives."""

from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Bools, Floats
from _modelkit.survival.followup import FollowUp
from curetree.likelihood.em import Estimate
from curetree.likelihood.information import FLAT
from curetree.likelihood.parts import CureFit, Integrated
from curetree.likelihood.scaling import Units


class Spread(NamedTuple):
    """The inverse information, split into directions that the data settle and those they do not."""

    root: Floats  # covariance = root rootᵀ
    flat: Floats  # orthonormal columns along which the likelihood does not fall

    @property
    def has_errors(self) -> bool:
        """A model with no parameters lacks them if its root has a column, to hold NaN."""
        return self.root.shape != (0, 1) and bool(np.isfinite(self.root).all())

    def unsettled(self, units: Units) -> Bools:
        """Which of the reported parameters have no finite estimate, or no single one."""
        return np.linalg.norm(units.of_params(self.flat), axis=1) > 1e-5 * units.lengths

    def without_errors(self) -> "Spread":
        """For a fit whose information understates the doubt. What is unsettled stays so."""
        return self._replace(root=np.full((len(self.root), 1), np.nan))


def invert_information(estimate: Estimate) -> Spread:
    """Away from an optimum the information says nothing of errors, and they are NaN."""
    size = len(estimate.score)
    unknown = np.full((size, 1), np.nan)
    if estimate.path is not None:
        return Spread(unknown, estimate.path.flat)
    if not (estimate.converged and np.isfinite(estimate.information).all()):
        return Spread(unknown, np.zeros((size, 0)))
    values, vectors = np.linalg.eigh(estimate.information)
    curved = values > FLAT
    return Spread(vectors[:, curved] / np.sqrt(values[curved]), vectors[:, ~curved])


def cure_fraction(rows: FollowUp, fit: CureFit) -> float:
    """The mean probability of cure, over the patients and any random effects."""
    if isinstance(fit.latency, Integrated):
        return fit.latency.cure_fraction(rows, fit.log_odds)[0]
    return float(rows.weight @ (1 - fit.posterior.prior) / rows.weight.sum())


def cure_fraction_slopes(rows: FollowUp, fit: CureFit) -> tuple[float, float, Floats]:
    """The cure fraction, its variance from which patients were sampled, and its gradient."""
    prior, total = fit.posterior.prior, rows.weight.sum()
    if isinstance(fit.latency, Integrated):
        fraction, sampling, slopes = fit.latency.cure_fraction(rows, fit.log_odds)
    else:
        fraction = cure_fraction(rows, fit)
        sampling = rows.weight @ (1 - prior - fraction) ** 2 / total**2
        slopes = np.append(rows.weight * prior * (prior - 1) / total, 0 * fit.latency.params)
    jacobian = fit.incidence.derivatives(np.zeros(len(prior))).jacobian
    return fraction, sampling, np.append(slopes[: len(prior)] @ jacobian, slopes[len(prior) :])


def cure_fraction_with_error(rows: FollowUp, fit: CureFit, spread: Spread) -> tuple[float, float]:
    """By the delta method, plus the chance in which patients were sampled. NaN at 0 or 1."""
    if not spread.has_errors:
        return cure_fraction(rows, fit), np.nan
    fraction, from_sampling, gradient = cure_fraction_slopes(rows, fit)
    from_estimates = gradient[: len(spread.root)] @ spread.root
    error = float(np.sqrt(from_estimates @ from_estimates + from_sampling))
    return fraction, error if 1e-6 < fraction < 1 - 1e-6 else np.nan
