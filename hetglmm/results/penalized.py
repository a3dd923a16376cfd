"""A fitted `PenalizedGLMM`: the chosen point, the path behind it, and what it selected."""

import functools
import itertools
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from _modelkit.mixed.estimate import evaluate
from _modelkit.numerics.compiled import Bools, Floats
from _modelkit.numerics.resampling import ResampleFailed
from _modelkit.results.summary import Report
from hetglmm.design.matrices import Matrices
from hetglmm.inference.prediction import Effects
from hetglmm.results import summary as report
from hetglmm.results.mixed import MixedResults
from hetglmm.results.presenting import PresentingPath
from hetglmm.selection.accuracy import laplace_error
from hetglmm.selection.cholesky import Entries, nonzero_entries
from hetglmm.selection.mcecm import MonteCarloPath
from hetglmm.selection.points import PathPoint, SelectionPath
from hetglmm.selection.problem import Problem
from hetglmm.selection.ridge import RidgePath
from hetglmm.selection.tally import VotePath

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from hetglmm.penalized import PenalizedGLMM

# In standard errors. The penalty itself moves an estimate by about one.
_LARGEST_ERROR = 1.0


class PenalizedGLMMResults(PresentingPath, MixedResults):
    """A fitted `PenalizedGLMM`.

    `params` holds the fixed effects, then each random effect's standard deviation (the
    intercept's at the mean of the other columns), then the residual one of a Gaussian model.
    With correlated effects, the nonzero entries of their Cholesky factor stand in place of the
    standard deviations. What was not selected is exactly zero. There are no tests or intervals
    until `bootstrap`.

    Attributes
    ----------
    penalty : str
        The one that was fitted. Under "auto" it is "mcp" for a sparse signal or none, and "ridge"
        or "vote" for a diffuse one. The figures behind that choice are in `fit_history`.
    criterion, method : str
    lam : (float, float)
        The strength of the penalty on the fixed and on the random effects.
    ebic : float
    n_factors : int or None
        The rank of the random effects' covariance, if they are correlated.
    """

    model: "PenalizedGLMM"

    def __init__(self, model: "PenalizedGLMM", path: SelectionPath, criterion: str) -> None:
        path = model._scored(path, criterion, model.unscreened, getattr(path, "seed", None))
        point = path.best(criterion)
        self._path, self._point, self.penalty = path, point, path.penalty
        self._seed = path.seed if isinstance(path, MonteCarloPath) else None
        self.method = "laplace" if self._seed is None else "mcecm"
        self.criterion, self.lam, self.ebic = criterion, point.lam, point.ebic
        model, spread, self.n_factors = model._at(point), point.sds, None
        if model._is_correlated:
            spread, self.n_factors = nonzero_entries(point.loadings)[1], point.loadings.shape[1]
        params = _parameters(model.matrices, point, spread)
        if isinstance(path, VotePath):
            covariance, cov_type = path.covariance(len(params)), "information, on held-out votes"
        elif isinstance(path, RidgePath):
            covariance, cov_type = path.covariance(len(params)), "posterior, given the variances"
        else:
            covariance = _wald_covariance(model, params, path.problem, point)
            source = "posterior" if _prior_precisions(path.problem, point).any() else "information"
            cov_type = f"{source}, ignoring selection"
        error = 0.0
        if self._seed is None and point.converged and model.grouping:
            error = laplace_error(model.matrices.grouped(), point.beta, point.loadings, point.modes)
        super().__init__(
            model,
            Effects(
                point.beta,
                point.loadings,
                point.modes @ point.loadings.T,
                point.extras(model.family),
            ),
            params,
            covariance,
            separating=tuple(point.separated),
            cov_type=cov_type,
            llf=point.loglik,
            n_params=point.n_params,
            converged=point.converged and error < _LARGEST_ERROR,
            fit_history={
                "points": len(path.points),
                "points_not_converged": sum(not p.converged for p in path.points),
                "integration_error": error,
                **({"dispersion": path.dispersion} | path.verdict.evidence if path.verdict else {}),
            },
        )

    @property
    def selected(self) -> list[str]:
        """The fixed effects that were kept, without the intercept."""
        kept = self._point.beta != 0
        kept &= np.arange(len(kept)) != self._path.problem.intercept
        return list(itertools.compress(self.model.matrices.fixed.names, kept))

    @property
    def selected_random(self) -> list[str]:
        """The columns whose effect varies between groups, without the intercept."""
        kept = (self._point.sds != 0) & self._path.problem.penalized_random
        return list(itertools.compress(self.model.matrices.random.names, kept))

    @property
    def is_singular(self) -> bool:
        """Whether the random intercept's variance is zero. Dropped slopes do not count."""
        intercept = self._path.problem.random_intercept
        return bool(intercept >= 0 and self._point.sds[intercept] == 0)

    @functools.cached_property
    def icq(self) -> float:
        """The criterion of Ibrahim, Zhu and Tang, from the expected complete-data likelihood."""
        return float(self._path.icq([self._point])[0])

    @functools.cached_property
    def path(self) -> pd.DataFrame:
        """One row for each pair of penalties tried, with its size and criteria.

        Where "auto" chose a diffuse fit, that follows the MCP path, and `penalty` tells them apart.
        """
        verdict = self._path.verdict
        if not (verdict and verdict.is_diffuse):
            return _path_table(self._path, self._point)
        paths = verdict.sparse, self._path
        tables = [_path_table(path, self._point).assign(penalty=path.penalty) for path in paths]
        return pd.concat(tables, ignore_index=True)

    def select(self, criterion: str) -> "PenalizedGLMMResults":
        """The results at the point of the same path that another criterion prefers."""
        return PenalizedGLMMResults(self.model, self._path, criterion)

    def summary(self, alpha: float = 0.05) -> Report:
        """The selected effects, how they vary between groups, and what is doubtful."""
        return report.penalized_summary(self, alpha)

    def plot_path(self, ax: Any = None) -> "Figure":
        """Each fixed effect as its penalty relaxes, at the chosen penalty on the random effects."""
        from hetglmm.plots.effects import coefficient_path

        verdict = self._path.verdict
        rival = verdict.sparse if verdict and verdict.is_diffuse else None
        points, at = (
            (rival.points, rival.best("ebic")) if rival else (self._path.points, self._point)
        )
        row = [point for point in points if point.lam[1] == at.lam[1]]
        alike = [point for point in row if point.factors == at.factors]
        # A point with factors may be the only one of its kind.
        row = alike if len(alike) > 1 else [p for p in row if p.factors == row[0].factors]
        path = pd.DataFrame(
            [point.beta for point in row], [point.lam[0] for point in row], self.fe_params.index
        )
        intercept = self._path.problem.intercept
        slopes = path.drop(columns=path.columns[intercept]) if intercept >= 0 else path
        named = slopes.iloc[-1][slopes.iloc[-1] != 0] if rival else self.fe_params[self.selected]
        title = f"The MCP path, which lost to a {self.penalty}" * bool(rival)
        return coefficient_path(slopes, named, at.lam[0], ax, len(alike) > 1, title)

    def _failure(self) -> str | None:
        is_off = self.fit_history.get("integration_error", 0.0) >= _LARGEST_ERROR
        return super()._failure() or (report.LAPLACE_FAILS if is_off else None)

    @property
    def _shown(self) -> list[str]:
        return list(self.fe_params.index[self.fe_params != 0])

    @property
    def _selects(self) -> bool:
        return True

    @property
    def _is_diffuse(self) -> bool:
        return self.penalty in ("vote", "ridge") or self.model._shape.l1_ratio == 0.0

    @property
    def _beyond_bootstrap(self) -> Bools:
        """A selected pair has paid for its screening. A shrunken effect has an unknown bias."""
        is_free = np.isin(self.model.matrices.fixed.names, self._free_columns)
        unpaid = super()._beyond_bootstrap & (is_free | (self._given_lam is not None))
        return unpaid | self._is_diffuse

    @property
    def _free_columns(self) -> list[str]:
        matrices = self.model.matrices
        return list(itertools.compress(matrices.fixed.names, self.model._is_unpenalized(matrices)))

    @property
    def _given_lam(self) -> tuple[float, float] | None:
        """The penalties that `fit` was given, or None if it tuned them."""
        return None if self._path.tuned else self.lam

    @property
    def _fit_settings(self) -> dict[str, Any]:
        lam = self._given_lam
        return {"criterion": self.criterion, "lam": lam, "method": self.method, "rng": self._seed}

    def _refit(self, matrices: Matrices) -> pd.Series:
        path = self.model._path(matrices, self._given_lam, self._seed)
        if self.criterion == "cv" and self.model.unscreened.screens:
            raise ValueError(
                "bootstrap cannot repeat screening inside the folds of criterion='cv'. "
                "Use select('ebic').bootstrap()."
            )
        path = self.model._scored(path, self.criterion, matrices, self._seed)
        point = path.best(self.criterion)
        if not point.converged:
            raise ResampleFailed("did not converge")
        model, loadings = self.model, point.loadings
        sds = np.linalg.norm(loadings, axis=1) if model._is_correlated else point.sds
        values = self._replicate(matrices, _parameters(matrices, point, sds), loadings)
        if not model._is_correlated:
            return values
        entries, factor = nonzero_entries(loadings)
        return pd.concat([values, pd.Series(factor, model._entry_names(matrices, entries))])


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


def _parameters(matrices: Matrices, point: PathPoint, spread: Floats) -> Floats:
    return np.concatenate([point.beta, spread, point.extras(matrices.response.family)])


def _prior_precisions(problem: Problem, point: PathPoint) -> Floats:
    """The curvature that a ridge adds to each fixed effect, on its own scale."""
    ridge = problem.data.nobs * problem.shape.at(point.lam[0]).ridge / point.scale
    ridge /= problem.unit if problem.shape.l1_ratio > 0.0 else 1.0
    return (problem.penalized * problem.scales**2)[: point.beta.size] * ridge


def _wald_covariance(
    model: "PenalizedGLMM", params: Floats, problem: Problem, point: PathPoint
) -> Floats:
    """The inverse curvature in the selected model, as though it had been chosen beforehand."""
    kept, p = params != 0, len(model.matrices.fixed.names)
    if model._entries is None:
        data = model._engine_input[0]
        entries = Entries(*[np.flatnonzero(kept[p:][: len(data.Zt)])] * 2)
    else:
        data, entries = model.matrices.grouped(), model._entries
    fixed = kept[:p]
    layout = entries.layout(np.flatnonzero(fixed))
    information = -evaluate(data, layout, params[kept], hessian=True)[2]
    information[np.diag_indices(fixed.sum())] += _prior_precisions(problem, point)[fixed]
    free = np.eye(len(information))
    if model.cov == "shared":
        tied = fixed.sum() + np.flatnonzero(problem.penalized_random[entries[0]])
        free[tied, tied[:1]] = params[kept][tied]
        free = np.delete(free, tied[1:], axis=1)
    covariance = np.full((len(params), len(params)), np.nan)
    # A shrunken SD is no maximum of the likelihood; if that shows, the SDs are taken as known.
    for directions in (free, free[:, : fixed.sum()]):
        block, moved = directions.T @ information @ directions, directions.any(axis=1)
        scale = np.sqrt(np.abs(np.outer(block.diagonal(), block.diagonal())))
        if block.size and scale.all() and np.linalg.eigvalsh(block / scale)[0] > 1e-13:
            places, inverse = np.flatnonzero(kept)[moved], np.linalg.inv(block / scale) / scale
            covariance[np.ix_(places, places)] = directions[moved] @ inverse @ directions[moved].T
            break
    return covariance
