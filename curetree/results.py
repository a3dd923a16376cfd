"""The results of a mixture cure model."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from scipy import special
from statsmodels.tools.sm_exceptions import PerfectSeparationWarning

from _modelkit.resampling import resample
from _modelkit.results import Results
from _modelkit.summary import Report
from curetree import prediction, report
from curetree.bootstrap import Refit
from curetree.problem import Problem, Solution
from curetree.solver import uncertainty

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from curetree.model import MixtureCure

_CURE_FRACTION = "cure_fraction"


class MixtureCureResults(Results):
    """A fitted mixture cure model.

    Attributes
    ----------
    params : pandas.Series
        The incidence's parameters, prefixed `incidence:`, then the latency's, prefixed `latency:`.
        The incidence models the probability of being **uncured**.
    cure_fraction : float
        The mean probability of cure over the fitted rows.
    cure_fraction_se : float
        Its standard error, from the same source as `bse`.
    tree : Tree or None
        The rules of a tree incidence.
    tail : str
        The rule for the uncured after the last event.
    unsettled : list of str
        The parameters that have no finite estimate, as when a subgroup has no events. They have
        no standard errors.
    """

    def __init__(self, model: "MixtureCure", solution: Solution) -> None:
        problem, (estimate, names, units, tree) = model.problem, solution
        self._problem: Problem = problem
        self._fit, self._units = estimate.fit, units
        spread = uncertainty.invert_information(estimate)
        conditional = "" if tree is None else ", given the tree"
        super().__init__(
            model,
            pd.Series(units @ estimate.params, names),
            spread.covariance(units),
            cov_type="observed information" + conditional,
            llf=estimate.fit.posterior.loglik,
            nobs=int(problem.rows.weight.sum()),
            n_params=len(names),
            df_model=len(names) - (tree is not None or problem.incidence.columns.has_intercept),
            converged=estimate.converged,
            fit_history={
                "iterations": len(estimate.objectives) - 1,
                "objective": estimate.objectives,
                "score": pd.Series(np.linalg.solve(units.T, estimate.score), names),
            },
        )
        self.tree, self.tail = tree, model.tail
        self.cure_fraction = uncertainty.cure_fraction(problem.rows, estimate.fit)
        self.cure_fraction_se = uncertainty.cure_fraction_error(problem.rows, estimate.fit, spread)
        self.unsettled = list(self.params.index[spread.unsettled(units)])
        if self.unsettled:
            note = report.unsettled_note(self.unsettled)
            warnings.warn(note, PerfectSeparationWarning, stacklevel=3)

    @property
    def incidence_params(self) -> pd.Series:
        """Effects on the log-odds of being uncured. Read a tree through `tree` instead."""
        return self._part("incidence:")

    @property
    def latency_params(self) -> pd.Series:
        """Log hazard ratios among the uncured."""
        return self._part("latency:")

    @property
    def posterior_uncured(self) -> pd.Series:
        """Each fitted row's probability of being uncured, given its follow-up: 1 for an event."""
        uncured = np.empty(len(self._problem.frame))
        uncured[self._problem.rows.source] = self._fit.posterior.uncured
        return pd.Series(uncured, self._problem.frame.index, name="posterior_uncured")

    @property
    def baseline_survival(self) -> pd.Series:
        """The survival of the uncured at each event time, with every latency covariate at 0."""
        rows, latency = self._problem.rows, self._problem.latency
        times = np.unique(rows.time[rows.event > 0])
        origin = latency.prepare(np.zeros((1, len(latency.columns.names))))
        survival = np.exp(-self._fit.latency.predict(origin, times)[0])
        return pd.Series(survival, pd.Index(times, name="time"), name="baseline_survival")

    @property
    def icq(self) -> float:
        """−2Q + log(n) · parameters, where Q is EM's expected complete-data log-likelihood.

        It is `bic` plus twice the entropy of who is cured, so it favours models that tell.
        """
        uncured = self._fit.posterior.uncured
        entropy = self._problem.rows.weight @ (special.entr(uncured) + special.entr(1 - uncured))
        return self.bic + 2 * float(entropy)

    def cure_fraction_conf_int(self, alpha: float = 0.05) -> tuple[float, float]:
        """Limits for `cure_fraction`: Wald's on the logit scale, or the bootstrap's."""
        if not 0 < alpha < 1:
            raise ValueError(f"alpha must lie between 0 and 1 (0.05 for 95%), not {alpha!r}.")
        if self.replicates is not None:
            lower, upper = self._bootstrap_limits(self.replicates, alpha).loc[_CURE_FRACTION]
            return lower, upper
        fraction = self.cure_fraction
        if math.isnan(self.cure_fraction_se):
            return math.nan, math.nan
        margin = -special.ndtri(alpha / 2) * self.cure_fraction_se / (fraction * (1 - fraction))
        lower, upper = special.expit(special.logit(fraction) + np.array([-margin, margin]))
        return float(lower), float(upper)

    def predict(
        self,
        exog: Any = None,
        which: str = "cure",
        times: Any = None,
        given: Any = None,
        *,
        exog_incidence: Any = None,
    ) -> pd.Series | pd.DataFrame:
        """Cure probabilities or survival curves.

        Parameters
        ----------
        exog : DataFrame or dict, optional
            The patients; by default, the fitted rows.
        which : {"cure", "uncured", "survival", "latency", "cumhaz"}
            The probability of being cured or uncured; or, at `times`, the probability of being
            event-free, the same for a patient who is uncured, or −log of `"survival"`.
        times : array_like, optional
            In any order; by default, up to 100 of the event times. After the last event, curves
            follow the rule in `tail`.
        given : float, array_like or str, optional
            Condition on being event-free at this time: one for all rows, one for each, or the
            name of a column. `times` still count from the start of follow-up.
        exog_incidence : array_like, optional
            For a model built from arrays, the incidence's covariates, with the latency's in `exog`.

        Returns
        -------
        pandas.Series or pandas.DataFrame
            One row for each row of `exog`, which is NaN if that row is incomplete. Curves have one
            column for each time.
        """
        request = prediction.Request(exog, exog_incidence, which, times, given)
        return prediction.predict(self._problem, self._fit, request)

    def bootstrap(
        self,
        n: int = 200,
        rng: Any = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> Self:
        """Resample patients and refit, growing any tree afresh each time.

        Parameters
        ----------
        n : int
            The number of resamples. Those that fail are counted, and not drawn again.
        rng : numpy.random.Generator or int, optional
            One seed gives one result, whatever `n_jobs`.
        n_jobs : int, optional
            The number of joblib workers.
        progress : bool, optional
            Whether to show a bar; by default, in terminals and notebooks.

        Returns
        -------
        MixtureCureResults
            With errors and percentile intervals for the coefficients and the cure fraction, whose
            values are in `replicates`. A tree's own parameters have none: each tree is different.
        """
        skipped = 0 if self.tree is None else len(self.incidence_params)
        wanted = ~self.params.index.isin(self.unsettled)
        wanted[:skipped] = False
        refit = Refit(self._problem, self._units[wanted, skipped:])
        values, failures = resample(refit, n, rng=rng, n_jobs=n_jobs, progress=progress)
        replicates = pd.DataFrame(
            np.array(list(values.values())),
            pd.Index(values, name="resample"),
            [*self.params.index[wanted], _CURE_FRACTION],
        )
        regrown = "" if self.tree is None else ", tree regrown"
        resampled = self._with_replicates(replicates, failures, "bootstrap" + regrown)
        resampled.cure_fraction_se = float(replicates[_CURE_FRACTION].std())
        return resampled

    def summary(self, alpha: float = 0.05) -> Report:
        """The cure fraction, both parts of the model, and what is doubtful about the fit.

        Parameters
        ----------
        alpha : float
            One minus the coverage of the intervals.
        """
        return report.summarise(self, self._problem, self._common_notes(), alpha)

    def plot_tree(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the tree's rules, with each leaf's size and cure rate, and return the figure."""
        if self.tree is None:
            raise ValueError("This model has no tree. Fit one with '~ tree(...) | ...'.")
        return self.tree.plot(ax)

    def plot_fit(self, ax: "Axes | None" = None, by: Any = None) -> "Figure":
        """Draw the mean fitted survival over the Kaplan–Meier curve, and return the figure.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
        by : str or array_like, optional
            One pair of curves for each group: a column of the formula, or a label for each row.
        """
        from curetree.plots import plot_fit

        return plot_fit(self._problem, self._fit, ax, by)

    def _part(self, prefix: str) -> pd.Series:
        part = self.params[self.params.index.str.startswith(prefix)]
        return part.set_axis(part.index.str.removeprefix(prefix))

    def _term_columns(self) -> Mapping[str, Sequence[str]]:
        incidence, latency = self._problem.incidence, self._problem.latency
        terms = incidence.columns.term_columns("incidence") if incidence.is_regression else {}
        return terms | latency.columns.term_columns("latency")
