"""The plots of a cure model's results. Each imports matplotlib on first use."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from _modelkit.arguments import check_count
from _modelkit.results.base import Results
from curetree import diagnostics
from curetree.inference.effects import Variables
from curetree.inference.fitted import FittedCure
from curetree.inference.folds import require_baselines
from curetree.inference.request import Request
from curetree.results import centres

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def source_table(results: Results) -> pd.DataFrame | None:
    """The caller's whole table, in which `by` may name a column that the formula does not."""
    return None if results.model.source is None else results.model.source.data


class CurePlots(Results):
    record: FittedCure

    def plot_tree(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the tree's rules, with each leaf's size and cure rate.

        A new figure is as large as the tree needs. On an `ax` too small to read it, the details
        within leaves are left out, and then the deepest splits.
        """
        if (tree := self.record.tree) is None:
            raise ValueError("This model has no tree. Fit one with '~ tree(...) | ...'.")
        from curetree.plots.tree import draw_tree

        return draw_tree(tree, ax)

    def plot_fit(
        self, ax: "Axes | None" = None, by: Any = None, *, times: Any = None, at_risk: bool = True
    ) -> "Figure":
        """Draw the mean fitted survival over the Kaplan–Meier curve and its censoring marks.

        Parameters
        ----------
        by : str or array_like, optional
            One pair of curves for each group: a column, a label for each row, or a tree's `"leaf"`.
        times : float or array_like, optional
            Draw up to the latest of these, in place of the end of follow-up.
        at_risk : bool
            Write the numbers at risk under the ticks within follow-up, if there are two or more.
            They count patients, whatever their weights.
        """
        from curetree.plots.fit import groups_of, plot_fit

        groups = groups_of(self.record, by, source_table(self))
        return plot_fit(self.record, groups, times, at_risk, ax)

    def plot_survival(
        self,
        exog: Any = None,
        which: str = "survival",
        given: Any = None,
        *,
        times: Any = None,
        exog_incidence: Any = None,
        alpha: float = 0.05,
        ax: "Axes | None" = None,
    ) -> "Figure":
        """Draw the curves of a few patients, with pointwise bands.

        Parameters
        ----------
        exog : DataFrame or dict, optional
            Up to 12 patients, labelled by the index if it is text, and otherwise by their values.
            By default, the fitted patients at the 10th, 50th and 90th percentiles of risk.
        which : {"survival", "latency", "cumhaz", "hazard", "relative", "excess_hazard"}
        times : float or array_like, optional
            Draw up to the latest of these, in place of the end of follow-up.
        given, exog_incidence
            As in `predict`.
        alpha : float
            One minus the coverage of the bands. A Cox fit that was saved without rows has none.
        """
        from curetree.plots.predictions import plot_survival

        request = Request(exog, exog_incidence, which, times, given)
        return plot_survival(self.record, request, alpha, ax)

    def plot_cure(
        self,
        *names: str,
        at: Mapping[str, Any] | None = None,
        which: str = "cure",
        alpha: float = 0.05,
        ax: "Axes | None" = None,
    ) -> "Figure":
        """Draw the probability of cure against one or two variables, with pointwise bands.

        Parameters
        ----------
        *names : str
            One gives a curve, or points for levels. A second with few values gives a curve for
            each. Two continuous ones give a surface between its limits, or a contour map if `ax`
            is flat. By default, the two most important.
        at : dict, optional
            Values of the other variables; by default their medians and commonest levels.
        which : {"cure", "uncured"}
        alpha : float
            One minus the coverage of the bands. They are left out if the fit has no errors.
        """
        from curetree.plots.predictions import Slice, plot_cure

        shown = Slice.of(Variables(self.record), names, at or {})
        return plot_cure(self.record, shown, which, alpha, ax)

    def plot_centres(self, ax: "Axes | None" = None, alpha: float = 0.05) -> "Figure":
        """Draw `cure_by_centre` over the band of `cure_prediction_interval`."""
        from curetree.plots.centres import plot_centres

        new = centres.new_centre(self.record, alpha)
        return plot_centres(centres.cure_by_centre(self.record, alpha), new, alpha, ax)

    def plot_importance(self, ax: "Axes | None" = None, top: int = 20) -> "Figure":
        """Draw the `top` largest values of `importance()`."""
        from curetree.plots.validation import plot_importance

        return plot_importance(Variables(self.record).importance().head(top), ax)

    def plot_calibration(
        self,
        ax: "Axes | None" = None,
        groups: int = 5,
        cv: int = 5,
        rng: Any = None,
        *,
        horizon: float | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> "Figure":
        """Draw the observed against the held-out predicted risk of an event by `horizon`.

        Parameters
        ----------
        groups : int
            The number of equal groups by predicted risk, each with its Kaplan–Meier estimate.
        cv, rng, horizon, n_jobs, progress
            As in `cross_validate`.
        """
        from curetree.plots.validation import plot_calibration

        check_count("groups", groups, least=1)
        problem = self.record.problem
        folds, held, horizon = diagnostics.hold_out(problem, cv, rng, horizon, n_jobs, progress)
        require_baselines(problem, folds)
        return plot_calibration(diagnostics.calibration(folds, held, horizon, groups), horizon, ax)
