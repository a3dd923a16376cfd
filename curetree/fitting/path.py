"""A path of penalized fits, and the choice among them by BIC.

Both parts' λ fall together, in the ratio that asks the same z statistic of a covariate in either.
A set of covariates is judged by its fit without the penalty. Otherwise shrinkage would count
against the right set, and BIC would buy it off with false covariates.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np

from _modelkit.numerics.compiled import Bools, Floats
from _modelkit.numerics.penalties import Penalty
from _modelkit.numerics.resampling import ResampleFailed
from _modelkit.survival.followup import FollowUp
from _modelkit.survival.tail import ZERO
from curetree.design.method import IncidenceMethod
from curetree.fitting.candidates import Candidates, PathFit, narrow_cox
from curetree.incidence.learned import with_verdict_of
from curetree.latency.cox import Cox
from curetree.likelihood.em import Estimate, maximize
from curetree.likelihood.information import FLAT
from curetree.likelihood.parts import Latency
from curetree.likelihood.sparsity import PenaltyPath, Sparsity

Sparsities = tuple[Sparsity | None, Sparsity | None]

_LEVELS = 0.92 ** np.arange(84)  # shares of the largest λ, down to a thousandth
_EVENTS_A_COVARIATE = 3  # with fewer the likelihood nears saturation, where BIC falls again
_HOPELESS = 8  # the path ends when BIC is this many covariates' charges above its least
_NO_PENALTY = Penalty(0.0, math.inf, math.inf, 0.0)


class _Step(NamedTuple):
    """What is kept of each fit on the path: nothing as long as the rows."""

    lams: Floats
    params: Floats
    loglik: float
    converged: bool
    bic: float


def follow_path(
    rows: FollowUp,
    z: Floats,
    latency: Latency,
    sparsities: Sparsities,
    method: IncidenceMethod,
    resampled: bool,
    seed: int,
) -> Estimate:
    """The chosen fit on all columns, with its path.

    `latency` is a start on all columns. An incidence that learns a structure at first also stands
    in for the latency's covariates; so it is learned again beside the selected ones, and the path
    is repeated.
    """
    first, second = sparsities
    free_z = z if first is None else z[:, ~first.penalized]
    free = _only(latency, None if second is None else ~second.penalized)
    # Under the power tail, an incidence without its covariates can lose all its cured, and with
    # them every reason to select one. So the path is walked under the zero tail, and each of its
    # fits is the start for one under the power tail.
    guided = first is not None and isinstance(free, Cox) and free.data.tail.power > 0
    free = cast(Cox, free).with_tail(ZERO) if guided else free
    start = method.fit(rows, free_z, free, resampled, seed)
    candidates = Candidates.of(rows, z, latency, sparsities, len(start.fit.incidence.params))
    search = _PathWalk(candidates, sparsities, resampled)
    if guided:
        search.guide = candidates._replace(tail=ZERO)
        search.candidates = candidates._replace(tail=cast(Cox, latency).data.tail)
    estimate = search.run(PathFit(start, ~candidates.penalized))
    assert estimate.path is not None
    if not method.is_regression and estimate.path.sizes[estimate.path.best].any():
        kept = ~estimate.path.dropped[candidates.split :]
        start = method.fit(rows, z, _only(latency, kept), resampled, seed)
        candidates = Candidates.of(rows, z, latency, sparsities, len(start.fit.incidence.params))
        grown = PathFit(start, np.concatenate((np.ones(candidates.split, dtype=bool), kept)))
        empty = maximize(rows, candidates.narrow(grown, ~candidates.penalized))
        estimate = _PathWalk(candidates, sparsities, resampled).run(
            PathFit(empty, ~candidates.penalized)
        )
    return with_verdict_of(start, estimate)


def _only(latency: Latency, columns: Bools | None) -> Latency:
    if columns is None:
        return latency
    data = latency.data  # type: ignore[attr-defined]
    return narrow_cox(latency, data, columns, np.zeros(columns.sum()))


class _PathWalk:
    """One walk down the path. Pairs are incidence, then latency."""

    def __init__(self, candidates: Candidates, sparsities: Sparsities, resampled: bool) -> None:
        self.candidates, self.guide, self.sparsities = candidates, candidates, sparsities
        rows, self.resampled = candidates.rows, resampled
        self.patients, self.events = float(rows.weight.sum()), float(rows.weight @ rows.event)
        share = self.events / self.patients
        # Roughly one patient's information on a standardized coefficient.
        self.curvatures = np.array([max(share * (1 - share), 1e-3), share])
        self.given = np.array([np.nan if s is None or s.lam is None else s.lam for s in sparsities])
        self.tuned = np.array([s is not None and s.lam is None for s in sparsities])
        # The best of p useless covariates lowers the deviance by about 2 log p. Once p exceeds n,
        # log n + log p no longer outweighs that, so the charge grows to match it.
        log_p = np.log(np.maximum(self._count(candidates.penalized), 1))
        self.charges = log_p + np.maximum(log_p, math.log(self.patients))
        if resampled:  # A resample adds as much noise again, which doubles that 2 log p.
            self.charges += 2 * log_p
        # What is left of a tuned λ once the covariates are chosen. It had to be large to keep out
        # noise, and would bias MCP and SCAD, which promise not to shrink. The lasso's is kept, less
        # the factor by which a resample's noise raised it.
        self.lasso = np.array([s is not None and s.shape.name == "lasso" for s in sparsities])
        self.retained = np.where(self.tuned, self.lasso / math.sqrt(1 + resampled), 1.0)
        self.bics: dict[bytes, float] = {}

    def run(self, empty: PathFit) -> Estimate:
        """Walk from the fit without any penalized column, and widen the best fit to all columns."""
        steps: list[_Step] = []
        cut_short, least, best, chosen = False, math.inf, 0, empty
        for lams, point in self._fits(empty):
            if point is None:
                cut_short = steps[-1].bic == least
                break
            converged, bic = point.estimate.converged, self._bic(point)
            loglik = point.estimate.fit.posterior.loglik
            steps.append(_Step(lams, point.params, loglik, converged, bic))
            # Of fits with the same covariates, the last is shrunk the least.
            if (merit := bic if converged else math.inf) <= least:
                least, best, chosen = merit, len(steps) - 1, point
            if bic > least + _HOPELESS * self.charges.max():
                break
        return self._finish(steps, best, chosen, cut_short)

    def _fits(self, empty: PathFit) -> Iterator[tuple[Floats, PathFit | None]]:
        """Each pair of λ with its fit, which is None where the model would be too large."""
        point = self._at_given(empty)
        tops = self._tops(point, self.tuned)
        most = self.events / _EVENTS_A_COVARIATE + int(self._count(point.params != 0).sum())
        # The first fit is known; solving for it could let the rounding of `tops` select.
        lams = np.where(self.tuned, tops, self.given)
        yield lams, self._followed(point, lams)
        for level in _LEVELS[1:] if self.tuned.any() else ():
            lams = np.where(self.tuned, level * tops, self.given)
            found = self.guide.solve(point, self._penalties(lams), most)
            yield lams, found and self._followed(found, lams)
            if found is not None and found.estimate.converged:
                point = found

    def _followed(self, point: PathFit, lams: Floats) -> PathFit:
        """The fit that a point of the guide's path leads to."""
        if self.guide is self.candidates:
            return point
        penalties = self._penalties(lams)
        start = self.candidates.solve_on(point, penalties, point.in_use)
        return self.candidates.solve(start, penalties, self.events) or start

    def _at_given(self, point: PathFit) -> PathFit:
        """Come down to each given λ gradually, since MCP and SCAD have many optima."""
        given = ~np.isnan(self.given)
        tops = self._tops(point, given)
        for level in (*_LEVELS[1:], 0.0) if given.any() else ():
            lams = np.where(given, np.maximum(level * tops, self.given), np.nan)
            found = self.guide.solve(point, self._penalties(lams), self.events)
            if found is None and self.resampled:
                raise ResampleFailed("selected more covariates than it had events")
            if found is None:
                raise ValueError(
                    "lam is too small: it selects more covariates than there are events. Raise it, "
                    "or omit it to tune by BIC."
                )
            point = found
            if (lams == self.given)[given].all():
                break
        return point

    def _tops(self, point: PathFit, parts: Bools) -> Floats:
        """The least λ, in the path's ratio, at which `parts` select nothing."""
        pulls = np.split(self.candidates.pulls(point.estimate.fit), [self.candidates.split])
        noise = np.sqrt(self.curvatures)
        return noise * max(parts * np.array([pull.max(initial=0.0) for pull in pulls]) / noise)

    def _penalties(self, lams: Floats) -> tuple[Penalty, Penalty]:
        """A penalized part whose λ is NaN selects nothing."""
        incidence, latency = (
            _NO_PENALTY if s is None else s.shape.at(np.nan_to_num(lam, nan=1e100), curvature)
            for s, lam, curvature in zip(self.sparsities, lams, self.curvatures, strict=True)
        )
        return incidence, latency

    def _count(self, chosen: Bools) -> Floats:
        """How many penalized columns of each part are `chosen`."""
        parts = np.split(chosen & self.candidates.penalized, [self.candidates.split])
        return np.array([part.sum() for part in parts])

    def _bic(self, point: PathFit) -> float:
        free = ~self.candidates.penalized
        kept = (point.params != 0) | free
        if (key := kept.tobytes()) not in self.bics:
            start = self.candidates.narrow(point, kept)
            refit = maximize(self.candidates.rows, start, max_iterations=25, tolerance=1e-6)
            charge = self.charges @ self._count(kept) + math.log(self.patients) * free.sum()
            self.bics[key] = charge - 2 * refit.fit.objective
        return self.bics[key]

    def _finish(self, steps: list[_Step], best: int, final: PathFit, cut_short: bool) -> Estimate:
        """`final` is the fit at step `best`."""
        params = np.array([step.params for step in steps])
        lams = self.retained * steps[best].lams
        if (self.retained < 1).any():
            kept = (final.params != 0) | ~self.candidates.penalized
            final = self.candidates.solve_on(final, self._penalties(lams), kept)
        path = PenaltyPath(
            lams=np.array([step.lams for step in steps]),
            sizes=np.array([self._count(row != 0) for row in params]),
            loglik=np.array([step.loglik for step in steps]),
            bic=np.array([step.bic for step in steps]),
            converged=np.array([step.converged for step in steps]),
            params=params,
            best=best,
            penalized=self.candidates.penalized,
            dropped=self.candidates.penalized & (final.params == 0),
            cut_short=cut_short,
            flat=self._flat(final, self.lasso & (lams > 0)),
        )
        estimate, size = final.estimate, params.shape[1]
        fit = self.candidates.narrow(final, np.ones(size, dtype=bool))
        score = self.candidates.score(estimate.fit)
        score[final.in_use] = estimate.score
        information = np.broadcast_to(np.nan, (size, size))
        return Estimate(fit, estimate.converged, score, information, estimate.objectives, path=path)

    def _flat(self, point: PathFit, lasso: Bools) -> Floats:
        """Directions in which the likelihood does not fall, and which no lasso holds back."""
        size = len(point.in_use)
        held = np.where(np.arange(size) < self.candidates.split, *lasso) | (point.params == 0)
        loose = ~(held & self.candidates.penalized) & point.estimate.converged
        among = loose[point.in_use]
        values, vectors = np.linalg.eigh(point.estimate.information[np.ix_(among, among)])
        flat = np.zeros((size, (values <= FLAT).sum()))
        flat[loose] = vectors[:, values <= FLAT]
        return flat
