"""The ridge fit: nothing is selected, and the data choose how much to shrink."""

import dataclasses
import math
from itertools import pairwise

import numpy as np
from scipy import linalg

from _modelkit.numerics.compiled import Bools, Floats, Ints, floats
from hetglmm.selection import criteria
from hetglmm.selection.evidence import Components, RidgeMode, degrees_of_freedom, maximise_evidence
from hetglmm.selection.objective import Submodel
from hetglmm.selection.points import PathPoint, SelectionPath, among_parameters, path_point
from hetglmm.selection.problem import (
    Problem,
    original_coefficients,
)

# The least τ², and that for no penalty at all.
_TIGHTEST, _LOOSEST = 1e-8, 1e9


@dataclasses.dataclass(frozen=True, kw_only=True)
class RidgePath(SelectionPath):
    """The one point of a ridge fit, with its posterior on the standardised scale."""

    root: Floats  # R, such that the coefficients' covariance is RRᵀ + τ² (I − BBᵀ)
    basis: Floats  # B, whose columns span the combinations of coefficients that the data inform
    prior: float  # τ²
    evidence: float  # −2 log of the likelihood with the effects integrated out, and BIC's charges
    eta: Floats

    def _icq(self, point: PathPoint) -> float:
        problem, state = self.problem, point.state
        value = criteria.icq(problem, state, criteria.posterior(problem, state, state.random))
        return value - (state.params.size - point.n_params) * math.log(problem.sample_size)

    def covariance(self, size: int) -> Floats:
        """The posterior covariance of `size` parameters that β leads and any thresholds end.

        The rest are held.
        """
        problem, state, basis = self.problem, self.points[0].state, self.basis

        def outer(columns: Floats) -> Floats:
            moved = original_coefficients(problem, state.fixed, columns.T)
            return moved.T @ moved

        block = outer(self.root)
        if basis.shape[1] < len(basis):
            block += self.prior * (outer(np.eye(len(basis))) - outer(basis))
        return among_parameters(block, state.fixed, state.thresholds.size, size)


def ridge_path(
    problem: Problem,
    lam: tuple[float, float] | None,
    shared: bool,
    fixed: Ints | None = None,
    like: Submodel | None = None,
) -> RidgePath:
    """The ridge fit at `lam`, or at the λ of highest marginal likelihood.

    With `fixed`, it is a rival that has only those fixed effects, and is fitted for its evidence.
    With `like`, the random effects keep its variances, and the fit is only good enough to predict.
    """
    data, is_rival = problem.data, fixed is not None
    fixed = np.flatnonzero(problem.usable[: len(data.Xt)]) if fixed is None else fixed
    random = np.flatnonzero(problem.usable[problem.random_columns])
    penalized, is_slope = problem.penalized[fixed], problem.penalized_random[random]
    Xt, (basis,) = _compress(data.Xt[fixed], penalized, np.array([0, len(data.y)]))
    Zt, group_bases = _compress(data.Zt[random], is_slope & shared, data.starts)
    # Compression leaves the other columns first, in their order.
    penalized = np.arange(len(Xt)) >= np.count_nonzero(~penalized)
    if count := data.family.n_coefficients:
        penalized, basis = np.pad(penalized, (0, count)), linalg.block_diag(basis, np.eye(count))
    order = np.argsort(is_slope & shared, kind="stable")[: len(Zt)]

    reduced = problem._replace(data=data._replace(Xt=Xt, Zt=Zt))
    lam_random = lam[1] if lam else 0.0 if shared else _default_lam_random(problem, is_slope.sum())
    model, start = _components(reduced, penalized, random[order], lam, lam_random, shared)
    if like is not None:
        known, held = np.zeros(problem.random_columns.size), model.variances(start)
        known[like.random] = like.sds
        held[1:-1] = known[random[order]] ** 2
        model, start = model._replace(held=held, ties=model.ties[:, :0]), start[:0]
    mode = maximise_evidence(model, start, roughly=is_rival or like is not None)

    sds = np.full(random.size, math.sqrt(mode.variances[-2]))
    sds[order] = np.sqrt(mode.variances[1:-1])
    modes = np.array([B @ alpha for B, alpha in zip(group_bases, mode.alpha, strict=True)])
    rest = [0.5 * math.log(mode.variances[-1])] * (data.family.is_linear)
    varies, (beta, thresholds) = sds > 0.0, np.split(basis @ mode.beta, [fixed.size])
    params = np.concatenate([beta, sds[varies], rest, thresholds])
    state = Submodel(fixed, random[varies], params, data.family.is_ordinal)
    values, vectors = np.linalg.eigh(mode.covariance)
    chosen = float(mode.variances[-1] / mode.variances[0] / data.nobs)
    pair = lam or (chosen * bool(penalized.any()), lam_random)
    is_free = (~problem.penalized[fixed] | (pair[0] == 0.0)) & (fixed != problem.intercept)
    huge = fixed[is_free & (np.abs(state.coefficients) > problem.bounds[fixed])]
    point = path_point(problem, pair, state, modes[:, varies], mode.loglik, mode.stationary, huge)
    return RidgePath(
        problem,
        (_recounted(problem, model, mode, point),),
        tuned=lam is None,
        root=basis @ (vectors * np.sqrt(np.maximum(values, 0.0))),
        basis=basis,
        prior=mode.variances[0],
        evidence=_evidence(problem, model, mode),
        eta=mode.eta,
    )


def _default_lam_random(problem: Problem, n_slopes: int) -> float:
    """Zero, until a group has under four rows for each slope that has a variance of its own.

    Near there the slopes can separate the outcomes, and Laplace's approximation rewards ever larger
    variances. The penalty is an exponential prior on each, whose rate grows with the excess.
    """
    data = problem.data
    excess = max(4.0 * n_slopes * problem.n_groups / problem.sample_size - 1.0, 0.0)
    return 0.0 if data.family.is_linear else float(2.0 * excess / data.nobs)


def _compress(columns: Floats, alike: Bools, starts: Ints) -> tuple[Floats, list[Floats]]:
    """Replace the `alike` columns by no more of them than the longest block has rows.

    Coefficients with one variance may be rotated freely, block by block. Also returns, for each
    block, the matrix that takes the new coefficients back to the old.
    """
    order, longest = np.argsort(alike, kind="stable"), int(np.diff(starts).max())
    kept = int(np.count_nonzero(~alike))
    size = min(len(columns), kept + longest)
    basis = np.zeros((len(columns), size))
    basis[order[:size], np.arange(size)] = 1.0
    if size == len(columns):
        return floats(columns[order]), [basis] * (len(starts) - 1)
    reduced, bases = np.zeros((size, columns.shape[1])), []
    reduced[:kept], basis[:, kept:] = columns[~alike], 0.0
    for first, last in pairwise(starts):
        bases.append(basis.copy())
        places = slice(kept, kept + last - first)
        bases[-1][alike, places], reduced[places, first:last] = np.linalg.qr(
            columns[alike, first:last]
        )
    return reduced, bases


def _components(
    problem: Problem,
    penalized: Bools,
    effects: Ints,
    lam: tuple[float, float] | None,
    lam_random: float,
    shared: bool,
) -> tuple[Components, Floats]:
    """Which variances are free and which are tied, with a start for the free ones."""
    data, is_slope = problem.data, problem.penalized_random[effects]
    is_gaussian, size = data.family.is_linear, effects.size + 2
    # Variances with the same label are equal. Those labelled -1 are not free.
    labels = np.arange(size)
    labels[1:-1][is_slope & shared] = size - 2
    labels[0] = 0 if lam is None and penalized.any() else -1
    labels[-1] = size - 1 if is_gaussian else -1
    free = np.unique(labels[labels >= 0])
    ties = floats(labels[:, None] == free)
    held, charges = np.zeros(size), np.zeros(size)
    held[-1] = not is_gaussian
    if labels[0] < 0:
        ratio = min(1.0 / (data.nobs * lam[0]), _LOOSEST) if lam and lam[0] else _LOOSEST
        held[0], ties[0] = ratio * held[-1], ratio * ties[-1]
    weight = np.count_nonzero(problem.penalized_random & problem.usable[problem.random_columns])
    charges[1:-1][is_slope] = 0.5 * data.nobs * lam_random * weight / max(is_slope.sum(), 1)

    # With as many columns as rows, in all or in a group, there may seem to be no Gaussian noise.
    is_wide = len(data.Xt) + 1 >= len(data.y) or len(data.Zt) >= np.diff(data.starts).max()
    least_noise = 1e-6 if is_wide else 1e-12
    lowest = np.array([_TIGHTEST, *np.zeros(effects.size), least_noise])
    highest = np.array([np.inf, *problem.bounds[problem.random_columns[effects]] ** 2, np.inf])
    each = 0.3 / max(int(weight), 1) / max(problem.curvature, 1.0)
    start = np.array([1.0 / max(problem.n_candidates, 1), *np.where(is_slope, each, 0.3), 0.5])
    bounds = lowest[free], highest[free]
    model = Components(data, penalized, held, ties, *bounds, charges, problem.risk_sets)
    return model, start[free]


def _count_sds(model: Components, mode: RidgeMode) -> int:
    return int(np.count_nonzero(mode.variances[1:-1] @ model.ties[1:-1]))


def _evidence(problem: Problem, model: Components, mode: RidgeMode) -> float:
    shrunk, prior = model.penalized, mode.variances[0]
    narrowing = np.linalg.slogdet(mode.covariance[np.ix_(shrunk, shrunk)] / prior)[1]
    deviance = 2.0 * (problem.data.nobs * math.log(problem.unit) - mode.loglik)
    variances = _count_sds(model, mode) * math.log(problem.n_groups)
    return float(deviance + mode.beta[shrunk] @ mode.beta[shrunk] / prior - narrowing + variances)


def _recounted(problem: Problem, model: Components, mode: RidgeMode, point: PathPoint) -> PathPoint:
    """With criteria that count effective degrees of freedom, and charge for no search."""
    log_n, n_sds = math.log(problem.sample_size), _count_sds(model, mode)
    n_others = float(degrees_of_freedom(model, mode).sum()) + problem.data.family.is_linear
    without_random = -2.0 * point.loglik + log_n * n_others
    bic, bich = without_random + log_n * n_sds, without_random + math.log(problem.n_groups) * n_sds
    return point._replace(n_params=n_others + n_sds, ebic=bich, bic=bic, bich=bich)
