"""A fitted `PenalizedGLMM`: the chosen point, the path behind it, and what it selected."""

import functools
import itertools
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from _modelkit.compiled import Floats, floats
from _modelkit.resampling import ResampleFailed
from _modelkit.summary import Report
from hetglmm import report
from hetglmm.engine.estimate import evaluate
from hetglmm.matrices import Matrices
from hetglmm.prediction import Effects
from hetglmm.response import GAUSSIAN
from hetglmm.results import MixedResults
from hetglmm.selection.points import PathPoint, SelectionPath
from hetglmm.selection.ridge import RidgePath

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from hetglmm.penalized import PenalizedGLMM


class PenalizedGLMMResults(MixedResults):
    """A fitted `PenalizedGLMM`.

    `params` holds the fixed effects, then each random effect's standard deviation (the
    intercept's at the mean of the other columns), then the residual one of a Gaussian model.
    What was not selected is exactly zero, and has no standard error.

    Attributes
    ----------
    criterion : str
    lam : (float, float)
        The strength of the penalty on the fixed and on the random effects.
    ebic : float
    """

    model: "PenalizedGLMM"

    def __init__(self, model: "PenalizedGLMM", path: SelectionPath, criterion: str) -> None:
        point = path.best(criterion)
        self._path, self._point = path, point
        self.criterion, self.lam, self.ebic = criterion, point.lam, point.ebic
        params = _parameters(model.matrices, point)
        if isinstance(path, RidgePath):
            covariance, cov_type = path.covariance(len(params)), "posterior, given the variances"
        else:
            covariance, cov_type = _wald_covariance(model, params), "information, ignoring selection"
        super().__init__(
            model,
            Effects(point.beta, point.loadings, point.modes @ point.loadings.T, point.scale),
            params,
            covariance,
            separating=tuple(point.separated),
            cov_type=cov_type,
            llf=point.loglik,
            n_params=point.n_params,
            converged=point.converged,
            fit_history={
                "points": len(path.points),
                "points_not_converged": sum(not p.converged for p in path.points),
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
        """One row for each pair of penalties tried, with its size and criteria."""
        points = self._path.points
        fields = ["n_fixed", "n_random", "loglik", "ebic", "bic", "bich"]
        return pd.DataFrame(
            {
                "lam_fixed": [point.lam[0] for point in points],
                "lam_random": [point.lam[1] for point in points],
                **{name: [getattr(point, name) for point in points] for name in fields},
                "icq": self._path.icq(points),
                **self._path.scores,
                "converged": [point.converged for point in points],
                "chosen": [point is self._point for point in points],
            }
        )

    def select(self, criterion: str) -> "PenalizedGLMMResults":
        """The results at the point of the same path that another criterion prefers."""
        return PenalizedGLMMResults(self.model, self._path, criterion)

    def summary(self, alpha: float = 0.05) -> Report:
        """The selected effects, how they vary between groups, and what is doubtful."""
        return report.penalized_summary(self, alpha)

    def plot_path(self, ax: Any = None) -> "Figure":
        """Each fixed effect as its penalty relaxes, at the chosen penalty on the random effects."""
        from hetglmm import plots

        row = [point for point in self._path.points if point.lam[1] == self.lam[1]]
        path = pd.DataFrame(
            [point.beta for point in row], [point.lam[0] for point in row], self.fe_params.index
        )
        intercept = self._path.problem.intercept
        slopes = path.drop(columns=path.columns[intercept]) if intercept >= 0 else path
        return plots.coefficient_path(slopes, self.selected, self.lam[0], ax)

    @property
    def _shown(self) -> list[str]:
        return list(self.fe_params.index[self.fe_params != 0])

    @property
    def _selects(self) -> bool:
        return True

    def _refit(self, matrices: Matrices) -> pd.Series:
        path = self.model._path(matrices, None if self._path.tuned else self.lam)
        point = path.best(self.criterion)
        if not point.converged:
            raise ResampleFailed("did not converge")
        return self._replicate(matrices, _parameters(matrices, point), point.loadings)


def _parameters(matrices: Matrices, point: PathPoint) -> Floats:
    residual = [np.sqrt(point.scale)] if matrices.response.family == GAUSSIAN else []
    return np.concatenate([point.beta, point.sds, residual])


def _wald_covariance(model: "PenalizedGLMM", params: Floats) -> Floats:
    """The inverse information of the selected model, as though it had been chosen beforehand."""
    data, _ = model._engine_input
    kept = params != 0
    fixed, random = kept[: len(data.Xt)], kept[len(data.Xt) :][: len(data.Zt)]
    selected = data._replace(Xt=floats(data.Xt[fixed]), Zt=floats(data.Zt[random]))
    information = -evaluate(selected, [1] * random.sum(), params[kept], hessian=True)[2]
    covariance = np.full((len(params), len(params)), np.nan)
    # A shrunken SD is no maximum of the likelihood; if that shows, the SDs are taken as known.
    for size in (len(information), fixed.sum()):
        block, places = information[:size, :size], np.flatnonzero(kept)[:size]
        scale = np.sqrt(np.abs(np.outer(block.diagonal(), block.diagonal())))
        if size and scale.all() and np.linalg.eigvalsh(block / scale)[0] > 1e-13:
            covariance[np.ix_(places, places)] = np.linalg.inv(block / scale) / scale
            break
    return covariance
