"""The methods by which a fitted cure model is judged, explained and drawn."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from _modelkit.arguments import check_choice
from curetree import diagnostics, plateau
from curetree.fitting.problem import Problem
from curetree.incidence.tree.rules import Tree
from curetree.inference.effects import Variables
from curetree.likelihood.parts import CureFit

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Judging:
    """A part of `MixtureCureResults`. Each plot draws on `ax` if given, and returns the figure."""

    _problem: Problem
    _fit: CureFit
    tree: Tree | None
    unsettled: list[str]
    _best_supported: Callable[[], list[CureFit]]
    predict: Callable[..., Any]
    get_prediction: Callable[..., Any]

    def roc(
        self,
        method: str = "crossfit",
        cv: int = 5,
        rng: Any = None,
        *,
        horizon: float | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> diagnostics.ROC:
        """The ROC curve of the probability of being uncured.

        Parameters
        ----------
        method : {"crossfit", "paper"}
            `"crossfit"` scores each patient by a fit to the other folds, against what was seen: an
            event by `horizon`, or none. `"paper"` follows Aselisewine and Pal, and scores the fit
            against cure statuses imputed from itself, which flatters even pure noise.
        cv, rng, horizon, n_jobs, progress
            As in `cross_validate`.

        Returns
        -------
        ROC
            With `auc`, `auc_se` and `curve`.
        """
        check_choice("method", method, ("crossfit", "paper"))
        if method == "paper":
            return diagnostics.circular_roc(self._problem.rows, self._fit)
        folding = diagnostics.Folding(cv, rng, horizon, n_jobs, progress)
        return diagnostics.crossfitted_roc(self._problem, folding)

    def followup_test(self) -> plateau.FollowUpTest:
        """Test whether follow-up is long enough to tell cure from a late event.

        It uses the times and events alone. A small `pvalue` is evidence that follow-up suffices.
        """
        return plateau.followup_test(self._problem.rows)

    def check_ph(self) -> pd.DataFrame:
        """Test proportional hazards among the uncured, against a drift with the rank of time.

        Returns
        -------
        pandas.DataFrame
            `chi2`, `df` and `pvalue` for each term of a Cox latency, and for all in `GLOBAL`. A
            small `pvalue` means that the hazard ratio changes over time: try `strata()` or `aft()`.
        """
        if infinite := [name for name in self.unsettled if name.startswith("latency:")]:
            raise ValueError(
                f"There is no finite estimate of {', '.join(infinite)}, so there is no hazard "
                "ratio to check. Merge levels, or drop terms."
            )
        return diagnostics.check_ph(self._problem, self._fit, self._best_supported())

    def importance(self) -> pd.Series:
        """How far each variable moves the probability of cure, largest first.

        It is the standard deviation of a patient's cure probability as that variable alone ranges
        over its observed values, as a root mean square over patients. Interactions count, and a
        variable that the fit does not use has 0. It describes the fit, and is not a test.
        """
        return self._variables().importance()

    def partial_dependence(self, *names: str, grid: Mapping[str, Any] | None = None) -> pd.Series:
        """The mean probability of cure, had every patient the same values of some variables.

        Parameters
        ----------
        *names : str
            Columns of the data that the incidence uses.
        grid : dict, optional
            Values for any of them. By default every level, or the 1st to the 99th percentile.

        Returns
        -------
        pandas.Series
            Indexed by the values. For two variables, `.unstack()` makes a table.
        """
        return self._variables().partial_dependence(names, grid or {})

    def plot_tree(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the tree's rules, with each leaf's size and cure rate.

        A new figure is as large as the tree needs. On an `ax` too small to read it, the details
        within leaves are left out, and then the deepest splits.
        """
        if self.tree is None:
            raise ValueError("This model has no tree. Fit one with '~ tree(...) | ...'.")
        from curetree.plots.tree import draw_tree

        return draw_tree(self.tree, ax)

    def plot_fit(self, ax: "Axes | None" = None, by: Any = None) -> "Figure":
        """Draw the mean fitted survival over the Kaplan–Meier curve.

        Parameters
        ----------
        by : str or array_like, optional
            One pair of curves for each group: a column of the formula, or a label for each row.
        """
        from curetree.plots.fit import plot_fit

        return plot_fit(self._problem, self._fit, ax, by)

    def plot_survival(
        self,
        exog: Any = None,
        which: str = "survival",
        given: Any = None,
        *,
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
        which : {"survival", "latency", "cumhaz"}
        given, exog_incidence
            As in `predict`.
        alpha : float
            One minus the coverage of the bands.
        """
        from curetree.plots.predictions import Patients, plot_survival

        patients = Patients(exog, exog_incidence, given)
        return plot_survival(self, self._problem, patients, which, alpha, ax)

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

        return plot_cure(self, Slice.of(self._variables(), names, at or {}), which, alpha, ax)

    def plot_roc(self, ax: "Axes | None" = None, **options: Any) -> "Figure":
        """Draw `roc(**options)`."""
        from curetree.plots.validation import plot_roc

        return plot_roc(self.roc(**options), ax)

    def plot_importance(self, ax: "Axes | None" = None, top: int = 20) -> "Figure":
        """Draw the `top` largest values of `importance()`."""
        from curetree.plots.validation import plot_importance

        return plot_importance(self.importance().head(top), ax)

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

        folding = diagnostics.Folding(cv, rng, horizon, n_jobs, progress)
        table, horizon = diagnostics.calibration(self._problem, folding, groups)
        return plot_calibration(table, horizon, ax)

    def _variables(self) -> Variables:
        return Variables(self._problem, self._fit, self.predict)
