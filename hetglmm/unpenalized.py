"""`GLMM`: the generalized linear mixed model by maximum likelihood or REML."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from statsmodels.tools.sm_exceptions import CollinearityWarning

from _modelkit.design.collinearity import left_out_note
from _modelkit.design.inherited import check_keywords
from _modelkit.design.model import needed, parameter_vector
from _modelkit.design.table import Table, caller_scope
from _modelkit.design.updating import Source
from _modelkit.mixed.integrals import Rule
from _modelkit.mixed.likelihood import Likelihood
from _modelkit.mixed.linear.likelihood import reported_likelihood
from _modelkit.numerics.compiled import Floats
from _modelkit.results.base import RESTORERS
from hetglmm.design import identifiability
from hetglmm.design.intake import Intake, from_arrays, from_table
from hetglmm.design.model import MixedModel, respecified
from hetglmm.design.residual_checks import check_structure, with_pasted_checked
from hetglmm.design.residual_syntax import array_term, read_residual
from hetglmm.design.response import read_family
from hetglmm.design.specification import Integration, Setup
from hetglmm.inference.repeated import RepeatedFit
from hetglmm.inference.unpenalized import UnpenalizedFit
from hetglmm.results.notes import warn_of_doubts
from hetglmm.results.unpenalized import GLMMResults


class GLMM(MixedModel):
    """A generalized linear mixed model. Most users start from `GLMM.from_formula`.

    Parameters
    ----------
    endog : array_like
        The response, or two columns that count successes and failures. With ``family="cox"``, the
        columns time and event, or start, stop and event; scikit-survival's records need no family.
    exog : array_like
        The fixed-effect columns. No intercept is added.
    groups : array_like, DataFrame or dict, optional
        Each row's group, with a column or entry for each grouping factor. The labels of a nested
        factor must differ between the groups that hold them.
    exog_re : array_like or dict, optional
        The random-effect columns; with several factors, a dict by their names. The default for
        each is a random intercept.
    family, link, ties
        As for `from_formula`.
    independent : bool
        Leave the random effects uncorrelated, as ``||`` does in a formula.
    offset, weights, freq_weights : array_like, optional
    strata : array_like, optional
        In a Cox model, each row's stratum, which has a baseline hazard of its own.
    zero_inflation, dispersion : array_like, optional
        The columns of those parts, as `from_formula` describes them. No intercept is added.
    residual : {"us", "ar1", "cs", "toep", "ar1h", "csh", "toeph"}, optional
        The covariance of a subject's residuals in a linear model.
    subjects, visits : array_like, optional
        Each row's subject and visit, which `residual` needs.
    missing : {"drop", "raise"}
    """

    def __init__(
        self,
        endog: Any,
        exog: Any = None,
        groups: Any = None,
        exog_re: Any = None,
        family: Any = None,
        *,
        link: str | None = None,
        independent: bool = False,
        offset: Any = None,
        weights: Any = None,
        freq_weights: Any = None,
        strata: Any = None,
        ties: str | None = None,
        zero_inflation: Any = None,
        dispersion: Any = None,
        residual: str | None = None,
        subjects: Any = None,
        visits: Any = None,
        missing: str = "drop",
    ) -> None:
        if not isinstance(endog, Intake | Setup):
            vectors = {"offset": offset, "weights": weights, "freq_weights": freq_weights}
            known = read_family(family, link)
            endog = from_arrays(
                endog,
                exog,
                groups,
                exog_re,
                known,
                independent,
                missing,
                ties,
                {"zero_inflation": zero_inflation, "dispersion": dispersion},
                array_term(residual, visits, subjects),
                visits=visits,
                subjects=subjects,
                strata=strata,
                **vectors,
            )
        super().__init__(endog if isinstance(endog, Setup) else _set_up(endog))
        self.reml, self.rule = self.spec.options

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        subset: Any = None,
        missing: str = "drop",
        freq_weights: Any = None,
        family: Any = None,
        *,
        link: str | None = None,
        weights: Any = None,
        ties: str | None = None,
        zero_inflation: str | None = None,
        dispersion: str | None = None,
        residual: str | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
        eval_env: int | Mapping[str, Any] = 0,
    ) -> Self:
        """Build the model from an lme4-style formula, such as ``y ~ x + (x | study)``.

        Parameters
        ----------
        formula : str
        data : pandas or polars DataFrame, or dict
            Names that it lacks are taken from the caller's variables.
        subset : array_like, optional
            A boolean mask, or index labels, of the rows to use.
        missing : {"drop", "raise"}
            What to do with rows that lack a value which the formula needs.
        freq_weights : str or array_like, optional
            How many times each row occurs.
        family : str or statsmodels family, optional
            "binomial", "betabinomial", "ordinal", "poisson", "negativebinomial", "gaussian",
            "gamma" or "beta". The default is binomial for a two-valued or ``cbind`` response,
            ordinal for an ordered categorical of more levels, Cox's model for
            ``Surv(time, event)`` or ``Surv(start, stop, event)``, and otherwise Gaussian.
        link : str, optional
            In place of the family's own: "probit" or "cloglog" for the binomials, "probit" for
            the ordinal, and "log" for the Gaussian and the gamma.
        weights : str or array_like, optional
            Prior weights, as in lme4: the trials of a binomial proportion, or what the residual
            variance of each row is divided by. In the other families, they are repeats of a row.
        ties : {"efron", "breslow"}, optional
            The rule for tied events in a Cox model. Efron's is the default, as in ``coxph``.
        zero_inflation : str, optional
            Fixed effects such as "~ 1" or "~ x", for the log-odds that a count is an extra zero.
        dispersion : str, optional
            Fixed effects for the log of glmmTMB's dispersion: the Gaussian's σ, the negative
            binomial's theta, the gamma's shape, or the phi of the beta and the beta-binomial.
        residual : str, optional
            The covariance of a subject's residuals in a linear model, as in mmrm:
            ``"us(visit | id)"``, or ``ar1``, ``cs`` or ``toep`` in place of ``us``. ``ar1h``,
            ``csh`` and ``toeph`` give each visit a variance of its own, and
            ``"us(visit | arm / id)"`` each arm a covariance.
        n_jobs, progress : optional
            For the screening that a ``tsp`` term does.
        eval_env : int or mapping
            How many calls further up the caller's variables are, or those variables.
        """
        table = Table(data, formula, caller_scope(eval_env))
        rows = {"subset": subset, "missing": missing, "freq_weights": freq_weights}
        sides = {"zero_inflation": zero_inflation, "dispersion": dispersion}
        known, term = read_family(family, link), read_residual(residual)
        intake = from_table(table, known, n_jobs, progress, weights, ties, sides, term, **rows)
        model = cls(with_pasted_checked(intake))
        model.source = Source.of(
            table,
            **rows,
            **sides,
            family=family,
            link=link,
            weights=weights,
            ties=ties,
            residual=residual,
        )
        return model

    def fit(
        self,
        n_quad: int | str | Rule = "auto",
        reml: bool | None = None,
        *,
        df: str | None = None,
        **unknown: Any,
    ) -> GLMMResults:
        """Maximise the likelihood.

        Parameters
        ----------
        n_quad : "auto" or int
            By default Laplace's approximation stands where it is within a tenth of a standard
            error, and otherwise the integral is made as accurate as the estimates need. A number
            fixes the nodes of adaptive Gauss-Hermite quadrature for each random effect, as lme4's
            ``nAGQ``. One node is Laplace's approximation, and more need one grouping factor or
            nested ones.
        reml : bool, optional
            Maximise the restricted likelihood. That is the default for a linear model, as in
            ``lmer``, and no other family has one.
        df : {"satterthwaite", "kenward-roger"}, optional
            For the tests and intervals of a linear model. Satterthwaite's are the default. Kenward
            and Roger's method needs REML, and also widens the errors and scales F.
        """
        check_keywords("fit", unknown)
        if not isinstance(reml, bool | np.bool_ | None):
            raise TypeError(f"reml must be True or False, not {reml!r}.")
        kind = RepeatedFit if self.spec.residual else UnpenalizedFit
        record = kind.of(self.spec, needed(self.rows), n_quad, reml, df)
        warn_of_doubts(record)
        return GLMMResults(respecified(self, record.spec), record)

    def __getstate__(self) -> dict[str, Any]:
        return {name: own for name, own in super().__getstate__().items() if name != "_likelihood"}

    @functools.cached_property
    def _likelihood(self) -> Likelihood:
        return Likelihood(needed(self.rows).engine_data, reml=self.reml, n_quad=self.rule)

    def _evaluate(self, params: Any, hessian: bool = False) -> tuple[float, Floats, Floats]:
        params = parameter_vector(params, self.param_names)
        if self.spec.residual:
            return reported_likelihood(needed(self.rows).subjects, self.reml, params)
        return self._likelihood(params, hessian=hessian)


def _set_up(intake: Intake) -> Setup:
    """With the columns that can be fitted, or an error if the rows cannot support the model."""
    whole, pairs = intake.matrices.screened(intake.n_jobs, intake.progress)
    identifiability.check_enough_rows(whole)
    for grouping, own in zip(intake.groupings, whole.by_factor(), strict=True):
        identifiability.check_enough_groups(own, grouping.name)
    usable, left_out = identifiability.without_redundant_columns(whole)
    identifiability.check_factors(usable, intake.groupings)
    redundant: tuple[identifiability.Redundant, ...] = ()
    if left_out:
        warnings.warn(note := left_out_note(left_out), CollinearityWarning, stacklevel=4)
        redundant = identifiability.relations(whole, usable, intake.matrices.screens)
        intake = intake._replace(notes=(*intake.notes, note))
    setup = Setup.of(intake, usable, pairs, Integration(), redundant)
    if intake.residual:
        check_structure(setup.spec, needed(setup.rows))
    return setup


RESTORERS[UnpenalizedFit] = lambda fit: GLMMResults(GLMM(Setup(fit.spec, fit.rows)), fit)
RESTORERS[RepeatedFit] = RESTORERS[UnpenalizedFit]
