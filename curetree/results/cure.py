"""The results of a mixture cure model."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from scipy import special
from statsmodels.tools.sm_exceptions import PerfectSeparationWarning

from _modelkit.arguments import check_alpha
from _modelkit.design.collinearity import Aliases
from _modelkit.design.inherited import check_keywords
from _modelkit.design.matrix import Design
from _modelkit.design.table import caller_scope
from _modelkit.numerics.resampling import resample, t_multiplier
from _modelkit.results.intervals import Prediction
from _modelkit.results.summary import Report
from curetree.design.tails import tail_name, tail_of
from curetree.design.updating import updated_formula
from curetree.fitting import selection
from curetree.fitting.problem import Problem, Solution
from curetree.incidence.learned import Learned
from curetree.inference import intervals, prediction, simulation
from curetree.inference.bootstrap import Refit
from curetree.inference.sensitivity import assess
from curetree.latency.extrapolation import extrapolate
from curetree.likelihood import uncertainty
from curetree.likelihood.parts import CureFit, Parts
from curetree.results import notes
from curetree.results import summary as report
from curetree.results.hypotheses import SensitiveResults
from curetree.results.judging import Judging

if TYPE_CHECKING:
    from curetree.model import MixtureCure

_CURE_FRACTION = "cure_fraction"


class MixtureCureResults(Judging, SensitiveResults):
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
        The rule in use after the last event: `"zero"`, `"power"` or `"parametric"`.
    unsettled : list of str
        The parameters that have no finite estimate, as when a subgroup has no events. They have
        no standard errors.
    """

    _package = "curetree"

    def __init__(self, model: "MixtureCure", solution: Solution) -> None:
        problem, (estimate, names, units, tree) = model.problem, solution
        self._problem: Problem = problem
        self._fit, self._units = estimate.fit, units
        self._path = path = estimate.path
        self._is_learned = isinstance(estimate.fit.incidence, Learned)
        self._refits: list[Parts] = []
        self._spread = spread = uncertainty.invert_information(estimate)
        has_likelihood = problem.latency.has_likelihood
        has_errors = has_likelihood and path is None and not self._is_learned
        if not has_errors:
            self._spread = spread = spread.without_errors()
        self._sensitivity = assess(problem, estimate, spread, units)
        other_maximum = estimate.rival and {
            "llf": estimate.rival.posterior.loglik,
            "cure_fraction": uncertainty.cure_fraction(problem.rows, estimate.rival),
        }
        conditional = "" if tree is None else ", given the tree"
        n_params: float = len(names) - (0 if path is None else int(path.dropped.sum()))
        n_params = math.nan if self._is_learned else n_params
        constants = (tree is not None or problem.incidence.columns.has_intercept) + len(
            problem.latency.not_ratios
        )
        super().__init__(
            model,
            pd.Series(units @ estimate.params, pd.Index(names, dtype=str)),
            spread.covariance(units),
            cov_type="observed information" + conditional if has_errors else notes.NO_ERRORS,
            llf=estimate.fit.posterior.loglik if has_likelihood else math.nan,
            nobs=int(problem.rows.weight.sum()),
            n_params=n_params,
            df_model=n_params - constants,
            converged=estimate.converged,
            fit_history={
                "iterations": len(estimate.objectives) - 1,
                "objective": estimate.objectives,
                "score": pd.Series(np.linalg.solve(units.T, estimate.score), names),
                "other_maximum": other_maximum,
            },
        )
        self.tree, self.tail = tree, tail_name(estimate.fit)
        self.cure_fraction = uncertainty.cure_fraction(problem.rows, estimate.fit)
        self.cure_fraction_se = uncertainty.cure_fraction_error(problem.rows, estimate.fit, spread)
        self.unsettled = list(self.params.index[spread.unsettled(units)])
        if self.unsettled:
            note = notes.unsettled_note(self.unsettled)
            warnings.warn(note, PerfectSeparationWarning, stacklevel=3)
        if doubt := notes.unidentified_note(self) or notes.maximum_note(self):
            warnings.warn(doubt, notes.FollowUpWarning, stacklevel=3)

    @property
    def tail_power(self) -> float:
        """Under the power tail, k in H₀(t) = H₀(τ) · (t / τ)ᵏ after the last event τ; else NaN."""
        return tail_of(self._fit).power or math.nan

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
        path = self._path
        return None if path is None else list(self.params.index[path.penalized & ~path.dropped])

    @property
    def selection_frequency(self) -> pd.Series | None:
        """After `bootstrap` of a penalized fit, the share of resamples that kept each candidate."""
        if self._path is None or self.replicates is None:
            return None
        candidates = self.replicates.columns.intersection(self.params.index[self._path.penalized])
        return (self.replicates[candidates] != 0).mean().rename("selection_frequency")

    @property
    def path(self) -> pd.DataFrame | None:
        """For a penalized fit, one row for each point of the path."""
        return None if self._path is None else selection.path_table(self._path)

    @property
    def path_params(self) -> pd.DataFrame | None:
        """For a penalized fit, `params` at each point of the path."""
        if self._path is None:
            return None
        return pd.DataFrame(self._path.params @ self._units.T, columns=self.params.index)

    @property
    def posterior_uncured(self) -> pd.Series:
        """Each fitted row's probability of being uncured, given its follow-up: 1 for an event."""
        uncured = np.empty(len(self._problem.frame))
        uncured[self._problem.rows.source] = self._fit.posterior.uncured
        return pd.Series(uncured, self._problem.frame.index, name="posterior_uncured")

    @property
    def baseline_survival(self) -> pd.Series | pd.DataFrame:
        """The survival of the uncured at each event time, with every latency covariate at 0.

        With strata, it has a column for each.
        """
        return prediction.baseline_survival(self._problem, self._fit)

    @property
    def icq(self) -> float:
        """−2Q + log(n) · parameters, where Q is EM's expected complete-data log-likelihood.

        It is `bic` plus twice the entropy of who is cured, so it favours models that tell.
        """
        uncured = self._fit.posterior.uncured
        entropy = self._problem.rows.weight @ (special.entr(uncured) + special.entr(1 - uncured))
        return self.bic + 2 * float(entropy)

    def cure_fraction_conf_int(self, alpha: float = 0.05) -> tuple[float, float]:
        """Limits for `cure_fraction`: normal on the logit scale, from `cure_fraction_se`.

        Where follow-up is short, they reach as far as those of the profile likelihood with the
        hazard going on after the last event. The lower one is 0 if nobody need be cured.
        """
        check_alpha(alpha)
        fraction, sensitivity, limits = self.cure_fraction, self._sensitivity, np.full(2, np.nan)
        if 1e-6 < fraction < 1 - 1e-6:
            multiplier = t_multiplier(len(self._refits) or math.inf, alpha)
            margin = multiplier * self.cure_fraction_se / (fraction * (1 - fraction))
            limits = special.expit(special.logit(fraction) + np.array([-margin, margin]))
        if sensitivity is not None and self.cov_type != notes.NO_ERRORS:
            own = [fraction] if sensitivity.alone and not self._refits else limits
            limits = np.append(own, sensitivity.cure_limits(alpha))
            limits = np.array([np.nanmin(limits), np.nanmax(limits)])
        return float(limits[0]), float(limits[1])

    def predict(
        self,
        exog: Any = None,
        which: str = "cure",
        times: Any = None,
        given: Any = None,
        *,
        exog_incidence: Any = None,
        **keywords: Any,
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
        check_keywords("predict", keywords)
        request = prediction.Request(exog, exog_incidence, which, times, given)
        return prediction.predict(self._problem, self._fit, request)

    def get_prediction(
        self,
        exog: Any = None,
        which: str = "cure",
        times: Any = None,
        given: Any = None,
        *,
        exog_incidence: Any = None,
    ) -> Prediction:
        """Predictions with errors and pointwise intervals, from the same source as `bse`.

        The delta method allows for the uncertainty in both parts and in the baseline hazard, but
        takes a tree's structure as given. After `bootstrap`, each resample's fit predicts. The
        limits also allow for short follow-up, and for trends that a tree dropped. What the zero
        tail alone decides has no standard error.

        Parameters
        ----------
        exog, which, times, given, exog_incidence
            As in `predict`.

        Returns
        -------
        Prediction
            With `predicted`, `se`, `limits(alpha)` and `summary_frame(alpha)`.
        """
        request = prediction.Request(exog, exog_incidence, which, times, given)
        query, fit = prediction.read(self._problem, request), self._fit
        errors = self._errors(query)
        if self._sensitivity is not None and self.cov_type != notes.NO_ERRORS:
            rows, resampled = self._problem.rows, bool(self._refits)
            errors = intervals.with_others(query, rows, fit, errors, self._sensitivity, resampled)
        if not self._problem.incidence.is_regression and query.z is not None:
            errors = self._for_flexible(query, errors)
        errors = intervals.before_first_event(query, fit, errors)
        last = self._problem.event_times[-1]
        errors = intervals.past_zero_tail(query, fit, errors, self._under_power_tail, last)
        return intervals.assemble(query, fit, self._spread, errors, self.cov_type)

    def bootstrap(
        self,
        n: int = 200,
        rng: Any = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> Self:
        """Resample patients and refit, repeating every choice that the data made but the tail.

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
        skipped = 0 if self.tree is None else len(self.incidence_params)
        wanted = ~self.params.index.isin(self.unsettled)
        wanted[:skipped] = False
        twice = bool(self.fit_history.get("other_maximum"))
        refit = Refit(self._problem, self._units[wanted, skipped:], tail_of(self._fit), twice)
        values, failures = resample(refit, n, rng=rng, n_jobs=n_jobs, progress=progress)
        replicates = pd.DataFrame(
            np.array([replicate.values for replicate in values.values()]),
            pd.Index(values, name="resample"),
            [*self.params.index[wanted], _CURE_FRACTION],
        )
        regrown = "" if self.tree is None else ", tree regrown"
        resampled = self._with_replicates(replicates, failures, "bootstrap" + regrown)
        resampled.cure_fraction_se = float(replicates[_CURE_FRACTION].std())
        resampled._refits = [replicate.parts for replicate in values.values()]
        return resampled

    def simulate(self, n: int = 1, rng: Any = None) -> pd.DataFrame:
        """Draw new follow-up for the fitted patients from the fit.

        A censored patient keeps their censoring time. For the others it is drawn from the
        Kaplan–Meier curve of censoring, beyond their event. Under the zero tail, events that
        are left to it come just after the last observed event.

        Parameters
        ----------
        n : int
            The number of data sets.
        rng : numpy.random.Generator or int, optional

        Returns
        -------
        pandas.DataFrame
            `time`, `event` and `cured`, indexed by simulation and then by the fitted rows, so that
            `.loc[0]` is the first data set. A row appears as often as `freq_weights` says.
        """
        return simulation.simulate(self._problem, self._fit, n, np.random.default_rng(rng))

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
        return report.summarise(self, alpha)

    def _errors(self, query: prediction.Query) -> intervals.Errors:
        if self._refits:
            return intervals.from_resamples(query, self._refits)
        return intervals.by_delta_method(query, self._problem.rows, self._fit, self._spread)

    def _for_flexible(self, query: prediction.Query, errors: intervals.Errors) -> intervals.Errors:
        plain = query._replace(which="uncured", x=None, given=None, times=None)
        of_uncured = [intervals.by_delta_method(plain, self._problem.rows, self._fit, self._spread)]
        of_uncured += [self._errors(plain)] if self._refits else []
        return intervals.reaching_certainty(query, self._fit, errors, [e.se for e in of_uncured])

    def _under_power_tail(self, query: prediction.Query) -> intervals.Errors | None:
        """The errors of the same fit with its hazard going on, if it has any and may do that."""
        problem, fit = self._problem, self._fit
        if problem.latency.tail != "auto" or not self._spread.has_errors:
            return None
        estimate = extrapolate(problem.rows, fit)
        spread = uncertainty.invert_information(estimate)
        return intervals.by_delta_method(query, problem.rows, estimate.fit, spread)

    def _best_supported(self) -> list[CureFit]:
        """The profile's fit with the fewest cured that the data support as well as any."""
        others = self._sensitivity
        return [others.summit] if others is not None and others.is_profile else []

    def _designs(self) -> Mapping[str, Design]:
        parts = {"latency:": self._problem.latency.columns}
        if self._problem.incidence.is_regression:
            parts["incidence:"] = self._problem.incidence.columns
        return {prefix: part.design for prefix, part in parts.items() if part.design is not None}

    def _aliases(self) -> Sequence[Aliases]:
        parts = self._problem.incidence.columns, self._problem.latency.columns
        return [part.relations.aliases for part in parts if part.relations is not None]

    def _part(self, prefix: str) -> pd.Series:
        part = self.params[self.params.index.str.startswith(prefix)]
        return part.set_axis(part.index.str.removeprefix(prefix))

    def _coefficient_names(self) -> list[str]:
        latency = [f"latency:{name}" for name in self._problem.latency.names]
        return [*(self.params.index if self._problem.incidence.is_regression else latency)]

    def _term_columns(self) -> Mapping[str, Sequence[str]]:
        incidence, latency = self._problem.incidence, self._problem.latency
        terms = incidence.columns.term_columns("incidence") if incidence.is_regression else {}
        return terms | latency.columns.term_columns("latency")
