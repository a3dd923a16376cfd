"""The results of a `PenalizedGLMM`: the chosen point, the path behind it, and what it selected."""

from typing import TYPE_CHECKING, Any, cast

import pandas as pd

from _modelkit.design.model import needed
from hetglmm.design.model import MixedModel, respecified
from hetglmm.results.mixed import MixedResults
from hetglmm.results.notes import warn_of_doubts
from hetglmm.tuning.fitted import PenalizedFit

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class PenalizedGLMMResults(MixedResults):
    """A fitted `PenalizedGLMM`.

    `params` holds the fixed effects, then each random effect's standard deviation (the
    intercept's at the mean of the other columns), then the residual one of a Gaussian model or the
    thresholds of an ordinal one. With correlated effects, the nonzero entries of their Cholesky
    factor stand in place of the standard deviations. What was not selected is exactly zero. There
    are no tests or intervals until `bootstrap`.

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

    record: PenalizedFit

    def __init__(self, model: MixedModel, record: PenalizedFit) -> None:
        super().__init__(model, record)
        own = record.estimates
        self.criterion, self.method = own.settings["criterion"], own.settings["method"]
        self.penalty, self.lam = own.penalty, own.lam
        self.ebic, self.n_factors = own.ebic, own.n_factors

    @property
    def selected(self) -> list[str]:
        """The fixed effects that were kept, without the intercept."""
        return list(self.record.estimates.selected)

    @property
    def selected_random(self) -> list[str]:
        """The columns whose effect varies between groups, without the intercept."""
        return list(self.record.estimates.selected_random)

    @property
    def icq(self) -> float:
        """The criterion of Ibrahim, Zhu and Tang, from the expected complete-data likelihood."""
        return cast(float, self.record.icq)

    @property
    def path(self) -> pd.DataFrame:
        """One row for each pair of penalties tried, with its size and criteria.

        Where "auto" chose a diffuse fit, that follows the MCP path, and `penalty` tells them apart.
        """
        return self.record.path_table.copy()

    def select(self, criterion: str) -> "PenalizedGLMMResults":
        """The results at the point of the same path that another criterion prefers."""
        old = self.record
        record = PenalizedFit.of(old.spec, needed(old.rows), old.path, criterion)
        warn_of_doubts(record)
        return PenalizedGLMMResults(respecified(self.model, record.spec), record)

    def plot_path(self, ax: Any = None) -> "Figure":
        """Each fixed effect as its penalty relaxes, at the chosen penalty on the random effects."""
        from hetglmm.plots.effects import coefficient_path

        return coefficient_path(self.record, ax)

    def plot_criterion(self, ax: "Axes | None" = None, *, criterion: str | None = None) -> "Figure":
        """The criterion over the penalties tried, less its lowest value, and the chosen point.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
        criterion : str, optional
            A column of `path`. The default is the criterion that chose the fit.
        """
        from hetglmm.plots import heatmaps

        return heatmaps.criterion_surface(self.record, criterion, ax)
