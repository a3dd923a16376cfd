"""The results of a mixture cure model."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from _modelkit.arguments import check_choice
from _modelkit.design.inherited import check_keywords
from _modelkit.design.model import Model
from _modelkit.design.table import caller_scope
from _modelkit.numerics.compiled import Floats
from _modelkit.results.base import check_removal, restore
from _modelkit.results.intervals import Prediction
from _modelkit.results.means import MarginalMeans
from _modelkit.results.summary import Report
from _modelkit.saving.archive import FilePath
from curetree import diagnostics, plateau, saving
from curetree.centres.fitting import centred
from curetree.design.updating import updated_formula
from curetree.incidence.tree.rules import Tree
from curetree.inference import intervals, prediction, simulation
from curetree.inference.bootstrap import bootstrap
from curetree.inference.effects import Variables
from curetree.inference.fitted import FittedCure
from curetree.inference.means import marginal_means
from curetree.inference.request import Request
from curetree.inference.standardising import Patients
from curetree.latency.extrapolation import tail_of
from curetree.results import centres
from curetree.results.drawing import CurePlots, source_table
from curetree.results.summary import summarise
from curetree.results.tabulating import tabulate

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def load(
    path: FilePath, *, functions: Mapping[str, Any] | None = None, trusted: Iterable[str] = ()
) -> "MixtureCureResults":
    """Open results that `save` wrote, in this release or any earlier one.

    Parameters
    ----------
    path : str or pathlib.Path
    functions : dict, optional
        Your own functions that the formula used, by name. The file holds no code.
    trusted : list of str
        Terms of the formula that may run although they use more than the known functions, and
        the full names of further types that a `learner` may be built from.

    Returns
    -------
    MixtureCureResults
    """
    return restore(saving.FILES.load(path, functions, trusted))


class MixtureCureResults(CurePlots):
    """A fitted mixture cure model. Each plot draws on `ax` if given, and returns the figure.

    Attributes
    ----------
    params : pandas.Series
        The incidence's parameters, prefixed `incidence:`, then the latency's, prefixed `latency:`.
        The incidence models the probability of being **uncured**.
    cure_fraction : float
        The mean probability of cure over the fitted rows, and over any random effects.
    cure_fraction_se : float
        Its standard error, from the same source as `bse`.
    tail : str
        The rule in use after the last event: `"zero"`, `"power"` or `"parametric"`; or
        `"flat"`, for a Cox model without cure.
    unsettled : list of str
        The parameters that have no finite estimate, as when a subgroup has no events. They have
        no standard errors.
    """

    load = staticmethod(load)
    _tabulate = staticmethod(tabulate)
    _without_rows = staticmethod(saving.without_rows)

    def __init__(self, model: Model, record: FittedCure) -> None:
        super().__init__(model, record)
        own = record.estimates
        self.tail, self.unsettled = own.tail, own.unsettled
        self.cure_fraction, self.cure_fraction_se = own.cure_fraction, own.cure_fraction_se

    @property
    def tree(self) -> Tree | None:
        """The rules of a tree incidence."""
        return self.record.tree

    @property
    def knots(self) -> Floats | None:
        """Those of a `flexible` latency, in log time, with the two at its ends."""
        latency = self.record.spec.latency
        return np.array(latency.knots) if latency.kind == "flexible" else None

    @property
    def tail_power(self) -> float:
        """Under the power tail, k in H₀(t) = H₀(τ) · (t / τ)ᵏ after the last event τ; else NaN."""
        return tail_of(self.record.estimates.parts).power or math.nan

    @property
    def incidence_params(self) -> pd.Series:
        """Effects on being uncured, on the link's scale. Read a tree through `tree` instead."""
        return self._part("incidence:")

    @property
    def latency_params(self) -> pd.Series:
        """Log hazard ratios among the uncured, or log time ratios: the summary says which."""
        return self._part("latency:")

    @property
    def selected(self) -> list[str] | None:
        """For a penalized fit, the penalized entries of `params` that are not 0."""
        path = self.record.estimates.path
        return None if path is None else list(self.params.index[path.penalized & ~path.dropped])

    @property
    def selection_frequency(self) -> pd.Series | None:
        """After `bootstrap` of a penalized fit, the share of resamples that kept each candidate."""
        path, replicates = self.record.estimates.path, self.record.estimates.replicates
        if path is None or replicates is None:
            return None
        candidates = replicates.columns.intersection(self.params.index[path.penalized])
        return (replicates[candidates] != 0).mean().rename("selection_frequency")

    @property
    def path(self) -> pd.DataFrame | None:
        """For a penalized fit, one row for each point of the path."""
        if (path := self.record.estimates.path) is None:
            return None
        table: dict[str, Any] = {}
        for role, lams, sizes in zip(
            self.record.spec.parts, path.lams.T, path.sizes.T, strict=True
        ):
            if not np.isnan(lams[0]):
                table |= {f"lam_{role}": lams, f"n_{role}": sizes}
        table |= {"llf": path.loglik, "ebic": path.bic, "converged": path.converged}
        table["chosen"] = np.arange(len(path.bic)) == path.best
        return pd.DataFrame(table).rename_axis("step")

    @property
    def path_params(self) -> pd.DataFrame | None:
        """For a penalized fit, `params` at each point of the path."""
        if (path := self.record.estimates.path) is None:
            return None
        units = self.record.spec.units(self.record.n_incidence)
        return pd.DataFrame(units.of_params(path.params.T).T, columns=self.params.index)

    @property
    def posterior_uncured(self) -> pd.Series:
        """Each fitted row's probability of being uncured, given its follow-up.

        It is 1 for an event, unless that may be a death from another cause.
        """
        problem = self.record.problem
        uncured = problem.rows.by_caller(self.record.on_rows.posterior.uncured)
        return pd.Series(uncured, problem.frame.index, name="posterior_uncured")

    @property
    def baseline_survival(self) -> pd.Series | pd.DataFrame:
        """The survival of the uncured at each event time, with every latency covariate at 0.

        With strata, it has a column for each.
        """
        return prediction.baseline_survival(self.record.spec, self.record.estimates.parts)

    @property
    def icq(self) -> float:
        """−2Q + log(n) · parameters, where Q is EM's expected complete-data log-likelihood.

        It is `bic` plus twice the entropy of who is cured, so it favours models that tell.
        """
        return self.record.estimates.icq

    @property
    def cov_re(self) -> dict[str, pd.DataFrame]:
        """The covariance of the random effects, under the name of their grouping factor."""
        return self._by_factor(centres.covariance)

    @property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """Each centre's deviations from the coefficients: their conditional modes."""
        return self._by_factor(centres.effects)

    @property
    def random_effects_se(self) -> dict[str, pd.DataFrame]:
        """Their standard deviations given the data and the parameters, in the same shape."""
        return self._by_factor(centres.effect_errors)

    @property
    def is_singular(self) -> bool:
        """Whether a random effect's variance is zero, or a correlation ±1."""
        return centres.is_singular(self.record)

    @property
    def n_quad(self) -> int:
        """The most nodes along any random effect, as the fit chose them; 0 if there is none."""
        return max(centred(self.record.estimates.parts).points) if self.record.spec.random else 0

    def variance_components(self, alpha: float = 0.05) -> pd.DataFrame:
        """The standard deviations and correlations of the random effects.

        Beside each `estimate`, a standard deviation has `ci_lower` and `ci_upper` from its profile
        likelihood, adjusted as REML is. The lower one is 0 if the centres need not differ.
        """
        return centres.variance_components(self.record, alpha)

    def cure_by_centre(self, alpha: float = 0.05) -> pd.DataFrame:
        """The cure rate that all the fitted patients would have in each centre.

        Centres so compare on equal terms, whoever they treated. Small ones are drawn to the median.

        Returns
        -------
        pandas.DataFrame
            By centre: its own `patients` and `events`, `cure_rate`, `ci_lower` and `ci_upper`.
        """
        return centres.cure_by_centre(self.record, alpha)

    def cure_prediction_interval(self, alpha: float = 0.05) -> tuple[float, float]:
        """Limits for the cure rate that the fitted patients would have in a new centre."""
        return centres.new_centre(self.record, alpha)[1:]

    def cure_fraction_conf_int(self, alpha: float = 0.05) -> tuple[float, float]:
        """Limits for `cure_fraction`: normal on the logit scale, from `cure_fraction_se`.

        Where follow-up is short, they reach as far as those of the profile likelihood with the
        hazard going on after the last event. The lower one is 0 if nobody need be cured.
        """
        return self.record.cure_limits(alpha)

    def predict(
        self,
        exog: Any = None,
        which: str = "cure",
        times: Any = None,
        given: Any = None,
        *,
        q: Any = None,
        exog_incidence: Any = None,
        **keywords: Any,
    ) -> pd.Series | pd.DataFrame:
        """Cure probabilities or survival curves.

        Parameters
        ----------
        exog : DataFrame or dict, optional
            The patients; by default, the fitted rows. With random effects, a row of a fitted centre
            gets that centre's. Any other, or one without a centre, is averaged over new centres.
        which : str
            `"cure"` or `"uncured"` is that probability. At `times`, `"survival"` is the probability
            of being event-free, `"latency"` the same if uncured, `"cumhaz"` −log of survival,
            `"hazard"` its slope (for `cox` and `aft`, over a window), and
            `"rmst"` the area under survival. `"quantile"` is the time by
            which the share `q` has had the event, and is infinite if it never has. With a
            `background` column these are of relative survival. With a life table they are of all
            causes, beside `"relative"`, `"excess_hazard"` and `"life_years"`.
        times : array_like, optional
            In any order; by default, up to 100 of the event times. After the last event, curves
            follow the rule in `tail`.
        given : float, array_like or str, optional
            Condition on being event-free at this time: one for all rows, one for each, or the
            name of a column. `times` still count from the start of follow-up.
        q : float or array_like, optional
            For `"quantile"`; by default 0.5, the median.
        exog_incidence : array_like, optional
            For a model built from arrays, the incidence's covariates, with the latency's in `exog`.

        Returns
        -------
        pandas.Series or pandas.DataFrame
            One row for each row of `exog`, which is NaN if that row is incomplete. Curves have one
            column for each time, and quantiles one for each share.
        """
        check_keywords("predict", keywords)
        request = Request(exog, exog_incidence, which, times, given, q)
        return self.record.predict(request)

    def get_prediction(
        self,
        exog: Any = None,
        which: str = "cure",
        times: Any = None,
        given: Any = None,
        *,
        q: Any = None,
        exog_incidence: Any = None,
    ) -> Prediction:
        """Predictions with errors and pointwise intervals, from the same source as `bse`.

        The delta method allows for the uncertainty in both parts and in the baseline hazard, but
        takes a tree's structure as given. After `bootstrap`, each resample's fit predicts. The
        limits also allow for short follow-up, and for trends that a tree dropped. What the zero
        tail alone decides has no standard error.

        Parameters
        ----------
        exog, which, times, given, q, exog_incidence
            As in `predict`.

        Returns
        -------
        Prediction
            With `predicted`, `se`, `limits(alpha)` and `summary_frame(alpha)`.
        """
        request = Request(exog, exog_incidence, which, times, given, q)
        return intervals.get_prediction(self.record, request)

    def marginal_means(
        self,
        variables: str | Sequence[str] | None = None,
        by: Any = None,
        which: str = "cure",
        times: Any = None,
        *,
        at: Mapping[str, Any] | None = None,
        data: Any = None,
    ) -> MarginalMeans:
        """The mean prediction over the fitted patients, had they all each level of a variable.

        Their `contrasts` are what a trial reports. Errors come from the same source as `bse`, and
        allow for which patients were sampled. An effect that a tree or a learner was free to drop
        is refitted beside it.

        Parameters
        ----------
        variables : str or list of str, optional
            Columns of the data, such as the arm. Without any, the patients stay as they are.
        by : str, list of str or array_like, optional
            Average within each subgroup: columns of the model, a tree's `"leaf"`, or a label for
            each row.
        which, times
            As in `predict`, but for quantiles. Hazards are those of the mean survival curve.
        at : dict, optional
            The values of `variables` to compare, or one value of another column for everyone.
        data : DataFrame or dict, optional
            Other patients to average over, who are taken as given. A fit without rows needs them.
            They are weighted by any columns that the fit was.

        Returns
        -------
        MarginalMeans
            With `summary_frame`, `contrasts` and `plot`.
        """
        names = [variables] if isinstance(variables, str) else list(variables or ())
        if data is None:
            patients = Patients.fitted(self.record, by, source_table(self))
        else:
            patients = Patients.given(self.record.spec, data, by)
        request = Request(None, None, which, times, None)
        return MarginalMeans(marginal_means(self.record, patients, names, request, at or {}))

    def bootstrap(
        self,
        n: int = 200,
        rng: Any = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> Self:
        """Resample patients, or whole centres, and repeat every choice in the fit but the tail.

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
            With errors and intervals for the coefficients and the cure fraction, whose values
            are in `replicates`, and for `get_prediction`. A tree's own parameters have none: each
            tree is different.
        """
        record = bootstrap(self.record, n, rng=rng, n_jobs=n_jobs, progress=progress)
        return type(self)(self.model, record)

    def simulate(self, n: int = 1, rng: Any = None, *, conditional: bool = False) -> pd.DataFrame:
        """Draw new follow-up for the fitted patients from the fit.

        A censored patient keeps their censoring time. For the others it is drawn from the
        Kaplan–Meier curve of censoring, beyond their event. Under the zero tail, events that
        are left to it come just after the last observed event.

        Parameters
        ----------
        n : int
            The number of data sets.
        rng : numpy.random.Generator or int, optional
        conditional : bool
            Keep the centres' fitted effects, in place of new ones for each data set.

        Returns
        -------
        pandas.DataFrame
            `time`, `event` and `cured`, indexed by simulation and then by the fitted rows, so that
            `.loc[0]` is the first data set. A row appears as often as `freq_weights` says.
        """
        fit, rng = self.record, np.random.default_rng(rng)
        return simulation.simulate(fit.problem, fit.on_rows, n, rng, conditional)

    def update(
        self, formula: str = ". ~ .", *, rng: Any = None, eval_env: Any = 0, **changes: Any
    ) -> "MixtureCureResults":
        """Refit with a changed formula, on the table as it was when the model was built.

        Parameters
        ----------
        formula : str
            A dot stands for what was there: `". ~ . + age | ."` adds to the incidence, and
            `". ~ . - age"`, with no bar, changes both parts. A part keeps its kind and settings
            unless it names another, as in `". ~ tree(.) | weibull(.)"`.
        rng : numpy.random.Generator or int, optional
            As in `MixtureCure.fit`.
        eval_env : int or dict
            Where to look for variables that the old formula did not name.
        **changes
            Other arguments of `from_formula`, such as `tail` or `data`.

        Returns
        -------
        MixtureCureResults
        """
        scope = caller_scope(eval_env)
        old, source = self.model.recall(changes)
        new = updated_formula(old, formula, source, scope)
        return source.rebuild(type(self.model).from_formula, new, scope, changes).fit(rng=rng)

    def summary(self, alpha: float = 0.05) -> Report:
        """The cure fraction, both parts of the model, and what is doubtful about the fit.

        Parameters
        ----------
        alpha : float
            One minus the coverage of the intervals.
        """
        return summarise(self.record, alpha)

    def save(
        self,
        path: FilePath,
        *,
        rows: bool = False,
        group_effects: bool = False,
        remove_data: bool | None = None,
    ) -> None:
        """Write a file of plain data, which `load` opens in this and every later release.

        A failure leaves any earlier file at `path` whole.

        Parameters
        ----------
        path : str or pathlib.Path
        rows : bool
            Keep the patients' rows too, for resampling, residuals and plots of the data.
        group_effects : bool
            Keep the centres' labels and random effects, as `rows` does. Without them the loaded fit
            treats every centre as new.
        remove_data : bool, optional
            statsmodels' name for the opposite of `rows`. Only `rows=True` keeps them.
        """
        check_removal(rows, remove_data)
        saving.FILES.save(path, saving.describe(self.record, rows, group_effects))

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
        diagnostics.require_plateau(self.record.spec, "roc()")
        if method == "paper":
            return diagnostics.circular_roc(self.record.problem.rows, self.record.on_rows)
        held = diagnostics.hold_out(self.record.problem, cv, rng, horizon, n_jobs, progress)
        return diagnostics.crossfitted_roc(*held)

    def followup_test(self) -> plateau.FollowUpTest:
        """Test whether follow-up is long enough to tell cure from a late event.

        It uses the times and events alone. A small `pvalue` is evidence that follow-up suffices.
        """
        if self.record.spec.background is not None:
            diagnostics.require_plateau(self.record.spec, "followup_test()")
        return plateau.followup_test(self.record.problem.rows)

    def check_ph(self) -> pd.DataFrame:
        """Test proportional hazards among the uncured, against a drift with the rank of time.

        Returns
        -------
        pandas.DataFrame
            `chi2`, `df` and `pvalue` for each term of a Cox latency, and for all in `GLOBAL`. A
            small `pvalue` means that the hazard ratio changes over time: try `strata()` or `aft()`.
        """
        return diagnostics.check_ph(self.record)

    def importance(self) -> pd.Series:
        """How far each variable moves the probability of cure, largest first.

        It is the standard deviation of a patient's cure probability as that variable alone ranges
        over its observed values, as a root mean square over patients. Interactions count, and a
        variable that the fit does not use has 0. It describes the fit, and is not a test.
        """
        return Variables(self.record).importance()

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
        return Variables(self.record).partial_dependence(names, grid or {})

    def plot_roc(self, ax: "Axes | None" = None, **options: Any) -> "Figure":
        """Draw `roc(**options)`."""
        from curetree.plots.validation import plot_roc

        return plot_roc(self.roc(**options), ax)

    def _by_factor(self, table: Callable[[FittedCure], pd.DataFrame]) -> dict[str, pd.DataFrame]:
        design = self.record.spec.random
        return {} if design is None else {design.name: table(self.record)}

    def _part(self, prefix: str) -> pd.Series:
        part = self.params[self.params.index.str.startswith(prefix)]
        return part.set_axis(part.index.str.removeprefix(prefix))
