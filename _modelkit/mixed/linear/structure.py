"""The covariance of one subject's residuals over the visits, as a function of its parameters."""

import functools
from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints

KINDS = ("us", "ar1", "cs", "toep", "ar1h", "csh", "toeph")


class Structure(NamedTuple):
    """Its parameters are the standard deviations of every arm, then the correlations of every arm.

    A *cell* is one visit in one arm. Cells of different arms are independent.
    """

    kind: str
    n_visits: int
    n_arms: int = 1

    @property
    def form(self) -> str:
        """Of the correlations."""
        return self.kind.removesuffix("h")

    @property
    def is_heterogeneous(self) -> bool:
        return self.kind == "us" or self.kind != self.form

    @property
    def is_ordered(self) -> bool:
        return self.form in ("ar1", "toep")

    @property
    def n_cells(self) -> int:
        return self.n_visits * self.n_arms

    @property
    def n_sds(self) -> int:
        return self.n_cells if self.is_heterogeneous else self.n_arms

    @property
    def n_correlations(self) -> int:
        """In one arm."""
        size = self.n_visits
        return {"us": size * (size - 1) // 2, "toep": size - 1}.get(self.form, 1)

    @property
    def size(self) -> int:
        return self.n_sds + self.n_correlations * self.n_arms

    @property
    def sd_of(self) -> Ints:
        """Each cell's standard deviation, as a position among the parameters."""
        return np.arange(self.n_cells) // (self.n_cells // self.n_sds)

    def entries(self) -> tuple[Ints, Ints]:
        """For each pair of cells: its correlation among the parameters or -1, and the power."""
        return _entries(self)

    def covariance(self, params: Floats) -> Floats:
        """Cells by cells."""
        (place, power), sds = self.entries(), params[self.sd_of]
        return np.outer(sds, sds) * np.where(place < 0, np.eye(len(sds)), params[place] ** power)

    def slopes(self, params: Floats) -> Floats:
        """Of `covariance`, in the logarithm of each standard deviation and in each correlation."""
        (place, power), sds = self.entries(), params[self.sd_of]
        each = np.arange(self.size)[:, None, None]
        counts = 1.0 * (self.sd_of == each) + (self.sd_of[:, None] == each)
        rates = np.outer(sds, sds) * power * params[place] ** (power - 1)
        return counts * self.covariance(params) + (place == each) * rates

    def curvature(self, params: Floats, slopes: Floats, weights: Floats) -> Floats:
        """The second derivatives of `covariance`, summed with a symmetric matrix of `weights`."""
        (place, power), sds, first = self.entries(), params[self.sd_of], self.n_sds
        by_cell = np.einsum("kab,ab->ka", slopes, weights)
        total = np.zeros((self.size, self.size))
        total[:, :first] = 2.0 * by_cell.reshape(self.size, first, -1).sum(axis=2)
        total[:first] = total[:, :first].T
        bends = power * (power - 1) * params[place] ** (power - 2).clip(min=0)
        terms = (weights * np.outer(sds, sds) * bends)[place >= 0]
        return total + np.diag(np.bincount(place[place >= 0], terms, self.size))

    def allows(self, params: Floats) -> bool:
        """Whether the covariance is positive definite."""
        sds, correlations = np.split(params, [self.n_sds])
        if not (np.isfinite(sds).all() and (sds > 0).all() and (np.abs(correlations) < 1).all()):
            return False
        return self.smallest_share(params) > 0.0

    def smallest_share(self, params: Floats) -> float:
        """The least eigenvalue of the correlations."""
        unit = np.append(np.ones(self.n_sds), params[self.n_sds :])
        return float(np.linalg.eigvalsh(self.covariance(unit))[0])


@functools.lru_cache(maxsize=16)
def _entries(structure: Structure) -> tuple[Ints, Ints]:
    arm, visit = np.divmod(np.arange(structure.n_cells), structure.n_visits)
    early, late = np.minimum.outer(visit, visit), np.maximum.outer(visit, visit)
    lag = late - early
    own = {"us": late * (late - 1) // 2 + early, "toep": lag - 1}.get(structure.form, 0)
    is_pair = (arm[:, None] == arm) & (lag > 0)
    place = np.where(is_pair, structure.n_sds + arm * structure.n_correlations + own, -1)
    return place, lag.clip(min=1) if structure.form == "ar1" else np.ones_like(lag)
