"""The bootstrap of a cure model."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from _modelkit.numerics.compiled import Bools, Floats, floats
from _modelkit.numerics.resampling import ResampleFailed, resample
from _modelkit.survival.tail import Tail
from curetree.centres.latency import Centred
from curetree.fitting.problem import Problem
from curetree.inference.fitted import FittedCure
from curetree.latency.extrapolation import tail_of
from curetree.likelihood.parts import Parts
from curetree.likelihood.uncertainty import cure_fraction, invert_information


@dataclasses.dataclass(frozen=True)
class Refit:
    """Draws patients, or whole centres, with replacement and fits afresh.

    `wanted` picks among the trailing parameters. A tree's own lead, and differ in number from one
    resample to the next.
    """

    problem: Problem
    wanted: Bools
    tail: Tail  # the sample's: a resample's doubled noise would fail the test that chose it
    twice: bool  # whether the sample had two maxima

    def __call__(self, rng: np.random.Generator) -> tuple[Floats, Parts]:
        """The coefficients that are wanted, then the cure fraction; and both parts."""
        rows = self.problem.rows.recounted(self._counts(rng))
        if not rows.event.any():
            raise ResampleFailed("had no events")
        if rows.event.all() and self.problem.spec.has_cure and rows.background is None:
            raise ResampleFailed("had no censored rows")
        seed = int(rng.integers(2**32))
        estimate = self.problem.solve_under(self.tail, rows, True, seed, self.twice)
        if not estimate.converged:
            raise ResampleFailed("did not converge")
        fit = estimate.fit
        units = self.problem.spec.units(len(fit.incidence.params))
        wanted = len(units.scale) - len(self.wanted) + np.flatnonzero(self.wanted)
        if invert_information(estimate).unsettled(units)[wanted].any():
            raise ResampleFailed("lost a level or had an infinite coefficient")
        values = np.append(units.of_params(estimate.params)[wanted], cure_fraction(rows, fit))
        incidence, latency = fit.without_rows()
        return values, Parts(
            incidence, latency.anonymous() if isinstance(latency, Centred) else latency
        )

    def _counts(self, rng: np.random.Generator) -> Floats:
        everyone, centres = self.problem.rows, self.problem.centres
        if centres is not None:
            # One fewer than there are makes the variance of a mean unbiased (Rao and Wu, 1988).
            drawn = rng.multinomial(
                centres.n_centres - 1, np.full(centres.n_centres, 1 / centres.n_centres)
            )
            return self.problem.frame.frequencies * drawn[centres.codes]
        total = everyone.patients.sum()
        return everyone.by_caller(floats(rng.multinomial(int(total), everyone.patients / total)))


def bootstrap(fit: FittedCure, n: int, **options: Any) -> FittedCure:
    """The same fit with errors from `n` resamples. `options` are those of `resample`."""
    own, names = fit.estimates, pd.Index(fit.coefficient_names)
    wanted, twice = ~names.isin(own.unsettled), bool(own.fit_history.get("other_maximum"))
    kept, failures = resample(Refit(fit.problem, wanted, tail_of(own.parts), twice), n, **options)
    replicates = pd.DataFrame(
        np.array([values for values, _ in kept.values()]),
        pd.Index(kept, name="resample"),
        [*names[wanted], "cure_fraction"],
    )
    centres = fit.spec.centres
    estimates = own.resampled(
        replicates,
        failures,
        "bootstrap"
        + (f" by {centres.name}" if centres else "")
        + ("" if own.tree is None else ", tree regrown"),
        has_errors=True,
        untested=(own.values == 0) & (own.path is not None),
        cure_fraction_se=float(replicates["cure_fraction"].std()),
        refits=[parts for _, parts in kept.values()],
    )
    if centres is not None:
        df = min(estimates.resample_df, own.n_centres - 1.0)
        estimates = dataclasses.replace(estimates, resample_df=df)
    return dataclasses.replace(fit, estimates=estimates)
