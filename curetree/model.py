"""The mixture cure model."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from _modelkit.arguments import check_choice
from _modelkit.design.inherited import check_keywords
from _modelkit.design.model import Model, needed, parameter_vector
from _modelkit.design.table import Table, caller_scope
from _modelkit.design.updating import Source
from _modelkit.numerics.compiled import Floats
from _modelkit.results.base import RESTORERS
from curetree.centres.latency import Centred
from curetree.design.formula import parse
from curetree.design.incidences import INCIDENCES
from curetree.design.latencies import LATENCIES
from curetree.design.sample import BESIDE, RowChoice, from_arrays, from_table
from curetree.design.specification import Specification
from curetree.fitting.problem import Choice, Problem
from curetree.incidence.learned import Learned
from curetree.inference.fitted import FittedCure
from curetree.likelihood.profile import Profile, profile_likelihood
from curetree.results.cure import MixtureCureResults
from curetree.results.notes import warn_of_doubts


def _choose(role: str, kinds: Mapping[str, Any], kind: str, settings: Mapping[str, Any]) -> Choice:
    check_choice(role, kind, kinds)
    for option in settings:
        if option not in kinds[kind].settings:
            raise ValueError(f"{kind} has no setting {option!r}: only {kinds[kind].settings}.")
    return Choice(kind, settings)


def _beside(choices: tuple[Choice, Choice]) -> dict[str, Any]:
    return {role: own.settings.get(BESIDE[role]) for role, own in zip(BESIDE, choices, strict=True)}


class MixtureCure(Model):
    """A mixture cure model: S(t | x, z) = 1 − π(z) + π(z) Sᵤ(t | x).

    The *incidence* π(z) is the probability of being **uncured**, and the *latency* Sᵤ is the
    survival of the uncured. Most analyses start with `from_formula`; the constructor
    takes arrays.

    Parameters
    ----------
    endog : array_like
        Follow-up times, or two columns of times and events.
    exog : array_like, optional
        The covariates of the latency.
    status : array_like, optional
        The events, coded 0/1, False/True or 1/2, unless `endog` holds them.
    exog_incidence : array_like, optional
        The covariates of the incidence; by default none, for a single cure rate. An intercept is
        added unless the first column is one.
    entry : array_like, optional
        When each patient came under observation, for delayed entry.
    incidence, latency : str
        Any kind that `from_formula` lists. The incidence `"0"` cures nobody.
    incidence_options, latency_options : dict, optional
        What a formula would give as keywords, such as `{"max_leaves": 8}`. `always` and `shape`
        name columns of their part.
    ties : {"efron", "breslow"}, optional
        Short for the same setting in `latency_options`.
    tail, missing, freq_weights, cluster, weights, background, mixture
        As in `from_formula`.

    Examples
    --------
    >>> import curetree
    >>> bmt = curetree.datasets.load_bmt()
    >>> res = curetree.MixtureCure.from_formula("Surv(t, d) ~ logit(age) | cox(mtx)", bmt).fit()
    >>> res.predict({"age": 30, "mtx": 1}, given=365).name
    'cure'
    """

    def __init__(
        self,
        endog: Any,
        exog: Any = None,
        status: Any = None,
        exog_incidence: Any = None,
        *,
        entry: Any = None,
        incidence: str = "logit",
        incidence_options: Mapping[str, Any] | None = None,
        latency: str = "cox",
        latency_options: Mapping[str, Any] | None = None,
        ties: str | None = None,
        tail: str | None = None,
        missing: str = "drop",
        freq_weights: Any = None,
        cluster: Any = None,
        weights: Any = None,
        background: Any = None,
        mixture: bool = True,
    ) -> None:
        if not isinstance(endog, Problem | Specification):
            if ties is not None:
                latency_options = {**(latency_options or {}), "ties": ties}
            has_cure = str(incidence) != "0"
            if not has_cure and exog_incidence is not None:
                raise ValueError("The incidence '0' cures nobody, so it takes no exog_incidence.")
            incidence = incidence if has_cure else "logit"
            choices = (
                _choose("incidence", INCIDENCES, incidence, incidence_options or {}),
                _choose("latency", LATENCIES, latency, latency_options or {}),
            )
            arrays = {"endog": endog, "status": status, "entry": entry}
            arrays |= {"exog": exog, "exog_incidence": exog_incidence}
            choice = RowChoice(None, missing, freq_weights, weights, cluster, background)
            has_intercept = has_cure and INCIDENCES[incidence].is_regression
            sample = from_arrays(arrays, has_intercept, choice, _beside(choices))
            endog = Problem.of(sample, choices, tail, is_mixture=mixture)
        # A fit without rows has only the specification.
        problem, spec = (endog, endog.spec) if isinstance(endog, Problem) else (None, endog)
        self.formula, self.tail, self.n_incomplete = spec.formula, spec.tail, spec.n_incomplete
        self.freq_weights, rows, has_constant = None, None, False
        self._problem = problem
        self._latest: FittedCure | None = None  # whose structure `loglike` keeps
        if problem is not None:
            outcome, columns = problem.outcome, problem.latency.columns
            response = np.column_stack((outcome.time, outcome.event))
            rows = response, columns.matrix, problem.frame.index
            self.freq_weights, has_constant = problem.frame.freq_weights, columns.has_intercept
        super().__init__(rows, spec.response, list(spec.latency.columns.names), has_constant)

    @property
    def problem(self) -> Problem:
        return needed(self._problem)

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        subset: Any = None,
        missing: str = "drop",
        freq_weights: Any = None,
        *,
        tail: str | None = None,
        cluster: Any = None,
        weights: Any = None,
        background: Any = None,
        mixture: bool = True,
        eval_env: Any = 0,
    ) -> Self:
        """Build a model from `Surv(time, event) ~ incidence | latency`.

        Parameters
        ----------
        formula : str
            The incidence is `logit`, `probit`, `cloglog`, `tree`, `spline`, `forest`, `boost`,
            `nn`, `stack` or `learner`; or `0`, for no cure. The latency is `cox` (which also takes
            `strata(x)`), `aft`, `exponential`, `weibull`, `gompertz`, `lognormal`, `loglogistic`,
            `gamma`, `gengamma` or `flexible`. Bare terms mean `logit` and `cox`, and `1` means no
            covariates. Inside a part, commas and `+` both separate terms, and keywords set
            options: `tree(age, C(stage), always="arm")`. For delayed entry, write
            `Surv(entry, time, event)`. Either part takes random effects by one factor, as in
            `logit(arm, (1 | centre)) | cox(arm, (arm | centre))`.
        data : DataFrame or dict
            A pandas or polars table. Names that it lacks come from the caller's scope.
        subset : array_like, optional
            The rows to use, as a mask or as index labels.
        missing : {"drop", "raise"}
            What to do with rows that lack a value which the formula needs.
        freq_weights : str or array_like, optional
            How many patients each row stands for.
        tail : {"auto", "zero", "power"}, optional
            What happens to the uncured after the last event. Under `"zero"`, as in smcure, none
            stay event-free, so every longer follow-up counts as a cure. Under `"power"` their
            hazard goes on as it was going. `"auto"`, the default, estimates under the zero tail
            unless the data reject it, and its intervals allow for both. A parametric latency takes
            no tail.
        cluster : str or array_like, optional
            Each row's centre, in a model without random effects. The estimates stay as they are,
            and the errors, resamples and folds take whole centres.
        weights : str or array_like, optional
            How much each patient counts, such as an inverse propensity. Only their ratios matter,
            and the errors are the sandwich's.
        background : str, array_like or LifeTable, optional
            For relative survival, in which the cured die as the general population does: each
            patient's expected hazard at exit, per unit of time; or a life table, which also gives
            all-cause survival and life-years. It needs a parametric latency.
        mixture : bool
            If False, the non-mixture model S(t) = cure ** F(t), where F is a parametric latency's.
        eval_env : int or dict
            How many calls up to look for the caller's variables, or the variables themselves.

        Returns
        -------
        MixtureCure
        """
        scope = caller_scope(eval_env)
        parsed = parse(formula, scope)
        table = Table(data, formula, scope)
        incidence, latency = (
            Choice(part.kind, {name: table.option(code) for name, code in part.options.items()})
            for part in (parsed.incidence, parsed.latency)
        )
        choice = RowChoice(subset, missing, freq_weights, weights, cluster, background)
        is_regression, choices = INCIDENCES[incidence.kind].is_regression, (incidence, latency)
        sample = from_table(table, parsed, is_regression, choice, _beside(choices))
        model = cls(Problem.of(sample, choices, tail, formula, is_mixture=mixture))
        model.source = Source.of(table, **choice._asdict(), tail=tail, mixture=mixture)
        return model

    def fit(self, rng: Any = None, **keywords: Any) -> MixtureCureResults:
        """Maximise the likelihood by accelerated EM, growing the tree if there is one.

        Parameters
        ----------
        rng : numpy.random.Generator or int, optional
            For the folds and learners of a learned incidence, and for `splits="cart"`; by default,
            a fixed seed. Other models use no random numbers.

        Returns
        -------
        MixtureCureResults
        """
        check_keywords("fit", keywords)
        seed = 0 if rng is None else int(np.random.default_rng(rng).integers(2**32))
        record = self._solve(seed)
        warn_of_doubts(record)
        return MixtureCureResults(self, record)

    def loglike(self, params: Any) -> float:
        """The log-likelihood at `params`, with the baseline hazard at its best for them.

        A tree keeps the structure that `fit` finds, and its priors are not counted. Random effects
        keep the covariance that `fit` finds.
        """
        return self._profile(params).loglik

    def score(self, params: Any) -> Floats:
        """The gradient of `loglike`."""
        return self._profile(params).score

    def hessian(self, params: Any) -> Floats:
        """The second derivatives of `loglike`."""
        return self._profile(params).hessian

    def _solve(self, seed: int = 0) -> FittedCure:
        problem = self.problem
        estimate = problem.solve(problem.rows, seed=seed)
        problem.latency.check(estimate.fit.latency)
        return self._keep(FittedCure.of(problem, estimate))

    def _keep(self, record: FittedCure) -> FittedCure:
        self._latest, self.param_names = record, list(record.estimates.names)
        self.__dict__.pop("data", None)  # statsmodels' record is built on first use, with the names
        return record

    def _profile(self, params: Any) -> Profile:
        problem, record = self.problem, self._latest or self._solve()
        if isinstance(record.on_rows.incidence, Learned):
            raise ValueError("A learned incidence has no parameters to take a likelihood in.")
        if not problem.latency.has_likelihood:
            raise ValueError("aft() is fitted by ranks and has no likelihood. Try lognormal().")
        names, units = record.estimates.names, problem.spec.units(record.n_incidence)
        inverse = np.linalg.inv(units.of_params(np.eye(len(names))))
        point = inverse @ parameter_vector(params, names)
        near = record.on_rows
        if isinstance(near.latency, Centred):
            near = near._replace(latency=near.latency.held())
        loglik, score, hessian = profile_likelihood(problem.rows, near, point)
        return Profile(loglik, score @ inverse, inverse.T @ hessian @ inverse)


def _restore(record: FittedCure) -> MixtureCureResults:
    model = MixtureCure(record.rows or record.spec)
    return MixtureCureResults(model, model._keep(record))


RESTORERS[FittedCure] = _restore
