"""One bootstrap resample of a cure model."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.resampling import ResampleFailed
from _modelkit.survival.tail import Tail
from curetree.fitting.problem import Problem
from curetree.likelihood.parts import Parts
from curetree.likelihood.uncertainty import cure_fraction, invert_information


class Replicate(NamedTuple):
    """What is kept of one resample."""

    values: Floats  # the coefficients that are wanted, then the cure fraction
    parts: Parts


@dataclass(frozen=True)
class Refit:
    """Draws patients with replacement and fits afresh.

    `contrasts` take the trailing parameters of the solver to the coefficients that are wanted. A
    tree's own parameters lead, and differ in number from one resample to the next.
    """

    problem: Problem
    contrasts: Floats
    tail: Tail  # the sample's: a resample's doubled noise would fail the test that chose it
    twice: bool  # whether the sample had two maxima

    def __call__(self, rng: np.random.Generator) -> Replicate:
        everyone = self.problem.rows
        total = everyone.weight.sum()
        counts = np.empty(len(everyone.time))
        counts[everyone.source] = rng.multinomial(int(total), everyone.weight / total)
        rows = everyone.reweighted(counts)
        if not rows.event.any():
            raise ResampleFailed("had no events")
        if rows.event.all():
            raise ResampleFailed("had no censored rows")
        seed = int(rng.integers(2**32))
        estimate = self.problem.solve_under(self.tail, rows, True, seed, self.twice)
        if not estimate.converged:
            raise ResampleFailed("did not converge")
        params = estimate.params
        contrasts = np.zeros((len(self.contrasts), len(params)))
        contrasts[:, len(params) - self.contrasts.shape[1] :] = self.contrasts
        if invert_information(estimate).unsettled(contrasts).any():
            raise ResampleFailed("lost a level or had an infinite coefficient")
        fit = estimate.fit
        parts = Parts(fit.incidence.without_rows(), fit.latency.without_rows())
        return Replicate(np.append(contrasts @ params, cure_fraction(rows, fit)), parts)
