"""A fitted `PenalizedGLMM` as plain data."""

import dataclasses
import functools
import itertools
from typing import Self

import numpy as np
import pandas as pd

from _modelkit.mixed.data import GroupedData
from _modelkit.numerics.compiled import Bools, Floats
from _modelkit.numerics.resampling import ResampleFailed
from _modelkit.results.records import Covariance
from hetglmm.design.matrices import Matrices
from hetglmm.design.specification import FittedRows, Specification
from hetglmm.inference.containment import Containment
from hetglmm.inference.fitted import MixedEstimates, MixedFit, first_estimates
from hetglmm.inference.prediction import Effects, fitted_rows, predict_rows
from hetglmm.selection.accuracy import laplace_error
from hetglmm.selection.cholesky import Entries, nonzero_entries
from hetglmm.selection.mcecm import MonteCarloPath
from hetglmm.selection.points import PathPoint, SelectionPath
from hetglmm.selection.problem import Problem
from hetglmm.selection.ridge import RidgePath
from hetglmm.selection.survival import evaluate_rows
from hetglmm.selection.tally import VotePath
from hetglmm.tuning.folds import grouped_times
from hetglmm.tuning.selector import Selector, centred, entry_names

# In standard errors. The penalty itself moves an estimate by about one.
LARGEST_LAPLACE_ERROR = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PenalizedEstimates(MixedEstimates):
    """`PenalizedGLMMResults` describes the fields that it shows."""

    penalty: str
    lam: tuple[float, float]
    ebic: float
    sds: Floats  # of each random effect; the intercept's is at the centre of the data
    n_factors: int | None
    rank_limit: int
    n_candidates: int
    selected: list[str]
    selected_random: list[str]
    by_strength: list[str]  # the penalized among `selected`, weakest first for their spread
    tuned_on_held_out: bool  # for a diffuse fit; if not, by the marginal likelihood
    has_random_intercept: bool
    judged_signal: bool  # whether the data chose between a sparse and a diffuse fit
    n_rival_pairs: int  # that MCP selects, where a vote won
    icq: float | None = None
    path: pd.DataFrame | None = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PenalizedFit(MixedFit):
    """The record behind `PenalizedGLMMResults`. The solver's path goes with the rows."""

    estimates: PenalizedEstimates
    search: tuple[SelectionPath, PathPoint] | None = None

    @classmethod
    def of(cls, spec: Specification, rows: FittedRows, path: SelectionPath, criterion: str) -> Self:
        """At the point of `path` that `criterion` prefers."""
        matrices, seed = rows.matrices, path.seed if isinstance(path, MonteCarloPath) else None
        path = spec.options.scored(path, criterion, matrices.unscreened, seed)
        point, problem = path.best(criterion), path.problem
        spread, n_factors = point.sds, None
        if spec.options.is_correlated:
            (entries, spread), n_factors = nonzero_entries(point.loadings), point.loadings.shape[1]
            options = dataclasses.replace(spec.options, entries=entries)
            spec = dataclasses.replace(spec, options=options)
        params = _parameters(matrices, point, spread)
        if isinstance(path, VotePath | RidgePath):
            covariance = Covariance.from_square(path.covariance(len(params)))
        else:
            covariance = _wald_covariance(spec.options, matrices, params, problem, point)
        error = 0.0
        if seed is None and point.converged and spec.groupings:
            error = laplace_error(_as_counts(matrices, point), point)
        modes = point.modes @ point.loadings.T
        effects = Effects(point.beta, point.loadings, modes, point.extras(spec.family))
        kept = np.flatnonzero((point.beta != 0) & (np.arange(len(point.beta)) != problem.intercept))
        weakest = kept[np.argsort(np.abs(point.beta[kept] * problem.scales[kept]))]
        varying = (point.sds != 0) & problem.penalized_random
        has_random_intercept, n_rival_pairs = bool(problem.random_intercept >= 0), 0
        if path.verdict and path.penalty == "vote":
            is_pair = [bool(column.pair) for column in spec.fixed]
            n_rival_pairs = int(np.count_nonzero(path.verdict.sparse.best("ebic").beta[is_pair]))
        estimates = PenalizedEstimates(
            **first_estimates(spec, matrices, effects, list(point.separated)),
            values=params,
            covariance=covariance,
            cov_type=_cov_type(path, point),
            untested=np.ones(len(params), dtype=bool),
            llf=float(point.loglik),
            n_params=point.n_params,
            converged=bool(point.converged and error < LARGEST_LAPLACE_ERROR),
            fit_history={
                "points": len(path.points),
                "points_not_converged": sum(not p.converged for p in path.points),
                "integration_error": error,
                **({"dispersion": path.dispersion} | path.verdict.evidence if path.verdict else {}),
            },
            is_singular=bool(has_random_intercept and point.sds[problem.random_intercept] == 0),
            settings={
                "criterion": criterion,
                "lam": None if path.tuned else point.lam,
                "method": "laplace" if seed is None else "mcecm",
                "rng": seed,
            },
            penalty=path.penalty,
            lam=point.lam,
            ebic=point.ebic,
            sds=point.sds,
            n_factors=n_factors,
            rank_limit=point.factors,
            n_candidates=len(point.beta) - bool(problem.intercept >= 0),
            selected=[spec.fixed_names[j] for j in kept],
            selected_random=list(itertools.compress(spec.random_names, varying)),
            by_strength=[spec.fixed_names[j] for j in weakest if problem.penalized[j]],
            tuned_on_held_out=spec.screens or spec.survival is not None,
            has_random_intercept=has_random_intercept,
            judged_signal=path.verdict is not None,
            n_rival_pairs=n_rival_pairs,
        )
        return cls(spec, estimates, rows, (path, point))

    def settled(self) -> MixedEstimates:
        own = self.estimates
        return dataclasses.replace(own, shares=self.shares, icq=self.icq, path=self.path_table)

    @property
    def selector(self) -> Selector:
        return self.spec.options

    @functools.cached_property
    def path(self) -> SelectionPath:
        """The solver's states are not saved, so a loaded fit traces its path again."""
        if self.search is not None:
            return self.search[0]
        settings = self.estimates.settings
        return self.selector.path(self.matrices, settings["lam"], settings["rng"])

    @functools.cached_property
    def icq(self) -> float | None:
        if self.search is None:
            return self.estimates.icq
        path, point = self.search
        return float(path.icq([point])[0])

    @functools.cached_property
    def path_table(self) -> pd.DataFrame:
        if self.search is None:
            return self.estimates.path
        path, point = self.search
        if not (path.verdict and path.verdict.is_diffuse):
            return _path_table(path, point)
        tables = [
            _path_table(p, point).assign(penalty=p.penalty) for p in (path.verdict.sparse, path)
        ]
        return pd.concat(tables, ignore_index=True)

    @property
    def shown(self) -> list[str]:
        return list(itertools.compress(self.spec.fixed_names, self.in_model))

    @property
    def selects(self) -> bool:
        return True

    @property
    def is_diffuse(self) -> bool:
        return self.estimates.penalty in ("vote", "ridge") or self.selector.shape.l1_ratio == 0.0

    @property
    def in_model(self) -> Bools:
        return self.effects.beta != 0

    @property
    def free_columns(self) -> list[str]:
        is_free = self.selector.is_unpenalized(self.spec.fixed)
        return list(itertools.compress(self.spec.fixed_names, is_free))

    @property
    def beyond_bootstrap(self) -> Bools:
        """A selected pair has paid for its screening. A shrunken effect has an unknown bias."""
        is_free = np.array(self.selector.is_unpenalized(self.spec.fixed), dtype=bool)
        unpaid = super().beyond_bootstrap & (is_free | (self.estimates.settings["lam"] is not None))
        return unpaid | self.is_diffuse

    def contained(self, effects: Effects) -> Containment:
        (matrices, mean), p = self.as_glmm, len(self.spec.fixed)
        if self.spec.survival is not None:  # Centred on the risk sets, no column is contained.
            own = self.matrices.as_counts(self.matrices.offset)
            matrices = dataclasses.replace(matrices, fixed=own.fixed, random=own.random)
        matrices = matrices.with_intercept()
        kept = np.pad(self.in_model, (len(matrices.fixed.about) - p, 0), constant_values=True)
        contained = Containment.of_columns(matrices, effects, mean, kept)
        if self.spec.family.is_ordinal:
            return contained.with_thresholds(self.spec.side_places)
        return contained.of_last(p)

    def refit(self, matrices: Matrices) -> pd.Series:
        selector, random = self.selector, matrices.random.about
        criterion, lam, seed = (self.estimates.settings[k] for k in ("criterion", "lam", "rng"))
        if criterion == "cv" and self.spec.screens:
            raise ValueError(
                "bootstrap cannot repeat screening inside the folds of criterion='cv'. "
                "Use select('ebic').bootstrap()."
            )
        if matrices.response.with_seen_levels().family != self.spec.family:
            raise ResampleFailed("lost a level of the response")
        path = selector.scored(selector.path(matrices, lam, seed), criterion, matrices, seed)
        point = path.best(criterion)
        if not point.converged:
            raise ResampleFailed("did not converge")
        sds = np.linalg.norm(point.loadings, axis=1) if selector.is_correlated else point.sds
        names = [self.spec.label("sd", column) for column in random]
        values = self.replicate(matrices, names, _parameters(matrices, point, sds), point.loadings)
        if not selector.is_correlated:
            return values
        entries, factor = nonzero_entries(point.loadings)
        return pd.concat([values, pd.Series(factor, entry_names(self.spec, random, entries))])


def _path_table(path: SelectionPath, chosen: PathPoint) -> pd.DataFrame:
    points = path.points
    fields = ["n_fixed", "n_random", "loglik", "ebic", "bic", "bich"]
    fields = ["factors"] * bool(chosen.factors) + fields
    return pd.DataFrame(
        {
            "lam_fixed": [point.lam[0] for point in points],
            "lam_random": [point.lam[1] for point in points],
            **{name: [getattr(point, name) for point in points] for name in fields},
            "icq": path.icq(points),
            **path.scores,
            **({} if path.doubts is None else {"doubt": path.doubts}),
            "converged": [point.converged for point in points],
            "chosen": [point is chosen for point in points],
        }
    )


def _as_counts(matrices: Matrices, point: PathPoint) -> GroupedData:
    """The grouped rows, with the baseline of a Cox model held in their offset."""
    if matrices.response.times is None:
        return matrices.grouped()
    effects = Effects(point.beta, point.loadings, point.modes @ point.loadings.T, ())
    linear = predict_rows(matrices.response.family, effects, fitted_rows(matrices), "linear")
    counts = matrices.as_counts(matrices.risk_sets.log_exposure(linear))
    return dataclasses.replace(counts, fixed=matrices.fixed).grouped()


def _parameters(matrices: Matrices, point: PathPoint, spread: Floats) -> Floats:
    return np.concatenate([point.beta, spread, point.extras(matrices.response.family)])


def _cov_type(path: SelectionPath, point: PathPoint) -> str:
    if isinstance(path, VotePath):
        return "information, on held-out votes"
    if isinstance(path, RidgePath):
        return "posterior, given the variances"
    source = "posterior" if _prior_precisions(path.problem, point).any() else "information"
    return f"{source}, ignoring selection"


def _prior_precisions(problem: Problem, point: PathPoint) -> Floats:
    """The curvature that a ridge adds to each fixed effect, on its own scale."""
    ridge = problem.data.nobs * problem.shape.at(point.lam[0]).ridge / point.scale
    ridge /= problem.unit if problem.shape.l1_ratio > 0.0 else 1.0
    return (problem.penalized * problem.scales**2)[: point.beta.size] * ridge


def _wald_covariance(
    selector: Selector, matrices: Matrices, params: Floats, problem: Problem, point: PathPoint
) -> Covariance:
    """The inverse curvature in the selected model, as though it had been chosen beforehand."""
    kept, fixed, varying = params != 0, point.beta != 0, np.flatnonzero(point.sds)
    count = len(point.thresholds)
    kept[len(kept) - count :] = True
    if selector.entries is None:
        data, entries = centred(matrices, problem, varying), Entries(*[np.arange(len(varying))] * 2)
    else:
        data, entries = matrices.grouped(), selector.entries
    layout = entries.layout(np.flatnonzero(fixed))
    information = -evaluate_rows(data, grouped_times(matrices), layout, params[kept], True)[2]
    information[np.diag_indices(fixed.sum())] += _prior_precisions(problem, point)[fixed]
    free = np.eye(len(information))
    if selector.cov == "shared":
        tied = fixed.sum() + np.flatnonzero(problem.penalized_random[varying])
        free[tied, tied[:1]] = params[kept][tied]
        free = np.delete(free, tied[1:], axis=1)
    # A shrunken SD is no maximum of the likelihood; if that shows, the SDs are taken as known.
    for directions in (free, free[:, np.r_[: fixed.sum(), -count:0]]):
        block, moved = directions.T @ information @ directions, directions.any(axis=1)
        scale = np.sqrt(np.abs(np.outer(block.diagonal(), block.diagonal())))
        if block.size and scale.all() and np.linalg.eigvalsh(block / scale)[0] > 1e-13:
            inverse, own = np.linalg.inv(block / scale) / scale, directions[moved]
            return Covariance(np.flatnonzero(kept)[moved], own @ inverse @ own.T)
    return Covariance()
