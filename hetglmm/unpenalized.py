"""`GLMM`: the generalized linear mixed model by maximum likelihood or REML."""

import copy
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import CollinearityWarning

from _modelkit.design.collinearity import left_out_note
from _modelkit.design.inherited import check_keywords
from _modelkit.design.model import parameter_vector
from _modelkit.design.table import Table, caller_scope
from _modelkit.design.updating import Source
from _modelkit.mixed.conditional import Conditional
from _modelkit.mixed.covariance import block_entries, block_layout, gamma_entries, unpack_gamma
from _modelkit.mixed.estimate import GLMMEstimate
from _modelkit.mixed.fit import Likelihood, fit_mixed
from _modelkit.mixed.integrals import Rule
from _modelkit.mixed.refining import LARGEST_ERROR
from _modelkit.mixed.satterthwaite import Satterthwaite
from _modelkit.mixed.sparse.data import MixedData
from _modelkit.numerics.compiled import Bools, Floats
from _modelkit.numerics.resampling import ResampleFailed
from hetglmm.design import identifiability
from hetglmm.design.intake import Intake, from_arrays, from_table
from hetglmm.design.matrices import Matrices
from hetglmm.design.model import MixedModel
from hetglmm.design.response import read_family
from hetglmm.inference.containment import Containment
from hetglmm.inference.prediction import Effects, Rows
from hetglmm.inference.prediction_errors import neighbourhood
from hetglmm.inference.profile import profile_limits
from hetglmm.results import summary as report
from hetglmm.results.mixed import MixedResults


class GLMM(MixedModel):
    """A generalized linear mixed model. Most users start from `GLMM.from_formula`.

    Parameters
    ----------
    endog : array_like
        The response, or two columns that count successes and failures.
    exog : array_like
        The fixed-effect columns. No intercept is added.
    groups : array_like, DataFrame or dict, optional
        Each row's group, with a column or entry for each grouping factor. The labels of a nested
        factor must differ between the groups that hold them.
    exog_re : array_like or dict, optional
        The random-effect columns; with several factors, a dict by their names. The default for
        each is a random intercept.
    family, link
        As for `from_formula`.
    independent : bool
        Leave the random effects uncorrelated, as ``||`` does in a formula.
    offset, weights, freq_weights : array_like, optional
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
        missing: str = "drop",
    ) -> None:
        if not isinstance(endog, Intake):
            vectors = {"offset": offset, "weights": weights, "freq_weights": freq_weights}
            known = read_family(family, link)
            endog = from_arrays(
                endog, exog, groups, exog_re, known, independent, missing, **vectors
            )
        super().__init__(endog)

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
            "binomial", "poisson", "negativebinomial", "gaussian", "gamma" or "beta". The default
            is binomial for a two-valued or ``cbind`` response, and otherwise Gaussian.
        link : str, optional
            In place of the family's own: "probit" or "cloglog" for the binomial, and "log" for
            the Gaussian and the gamma.
        weights : str or array_like, optional
            Prior weights, as in lme4: the trials of a binomial proportion, or what the residual
            variance of each row is divided by. For counts and the beta, they are repeats of a row.
        n_jobs, progress : optional
            For the screening that a ``tsp`` term does.
        eval_env : int or mapping
            How many calls further up the caller's variables are, or those variables.
        """
        table = Table(data, formula, caller_scope(eval_env))
        rows = {"subset": subset, "missing": missing, "freq_weights": freq_weights}
        model = cls(from_table(table, read_family(family, link), n_jobs, progress, weights, **rows))
        model.source = Source.of(table, **rows, family=family, link=link, weights=weights)
        return model

    def fit(
        self, n_quad: int | str | Rule = "auto", reml: bool | None = None, **unknown: Any
    ) -> "GLMMResults":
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
        """
        check_keywords("fit", unknown)
        if not isinstance(reml, bool | np.bool_ | None):
            raise TypeError(f"reml must be True or False, not {reml!r}.")
        is_reml = self.family.is_linear if reml is None else bool(reml)
        estimate = fit_mixed(self._engine_data, reml=is_reml, n_quad=n_quad)
        if not self.family.is_discrete:
            identifiability.check_residual(self.matrices.response, estimate.extras.tolist())
        model = self
        if (estimate.rule, is_reml) != (self.rule, self.reml):
            # Earlier results keep the likelihood that they were fitted by.
            model = copy.copy(self)
            model.rule, model.reml, model.source = estimate.rule, is_reml, self.source
            model._engine_data = self._engine_data
        return GLMMResults(model, estimate, {"n_quad": n_quad, "reml": reml})

    def __getstate__(self) -> dict[str, Any]:
        cached = ("_engine_data", "_likelihood")
        return {name: value for name, value in super().__getstate__().items() if name not in cached}

    @functools.cached_property
    def _engine_data(self) -> MixedData:
        return self.matrices.mixed()

    @functools.cached_property
    def _likelihood(self) -> Likelihood:
        return Likelihood(self._engine_data, reml=self.reml, n_quad=self.rule)

    def _evaluate(self, params: Any, hessian: bool = False) -> tuple[float, Floats, Floats]:
        return self._likelihood(parameter_vector(params, self.param_names), hessian=hessian)

    def _usable(self, matrices: Matrices) -> Matrices:
        identifiability.check_enough_rows(matrices)
        for grouping, own in zip(self.groupings, matrices.by_factor(), strict=True):
            identifiability.check_enough_groups(own, grouping.name)
        usable, left_out = identifiability.without_redundant_columns(matrices)
        identifiability.check_factors(usable, self.groupings)
        if left_out:
            self.redundant = identifiability.relations(matrices, usable, self.unscreened.screens)
            self.notes.append(left_out_note(left_out))
            warnings.warn(self.notes[-1], CollinearityWarning, stacklevel=5)
        return usable

    def _covariance_names(self, matrices: Matrices) -> list[str]:
        entries, about = block_entries(matrices.blocks), matrices.random.about
        correlated = {k for row, col in entries if row != col for k in (row, col)}
        return [
            self._label("chol", about[row].name, about[col].name, factor=about[row].factor)
            if row in correlated
            else self._label("sd", about[row].name, factor=about[row].factor)
            for row, col in entries
        ]


class GLMMResults(MixedResults):
    """A fitted `GLMM`.

    `params` holds the fixed effects, then the standard deviation of each independent random
    effect or the Cholesky factor of each correlated block, then any dispersion:
    ``sd(Residual)``, which for the gamma is the coefficient of variation; the negative
    binomial's ``alpha``, which is R's 1/theta; or the beta's precision ``phi``.
    `cov_re` is easier to read.

    Attributes
    ----------
    reml : bool
        Whether `llf` is the restricted log-likelihood.
    integration : str
        How the random effects were integrated out: "Laplace", which is exact for a linear model,
        "quadrature" or "expectation propagation".
    n_quad : int
        The most nodes along any one random effect: 1 for Laplace's approximation.
    """

    model: GLMM

    def __init__(self, model: GLMM, estimate: GLMMEstimate, asked: dict[str, Any]) -> None:
        """`asked` holds the arguments of `fit`."""
        self._asked = asked
        self._estimate, self.reml, self.n_quad = estimate, model.reml, model.n_quad
        self.integration = model.rule.method
        is_gaussian = model.family.is_linear
        shapes = tuple(
            (len(grouping.combinations), own.stop - own.start)
            for grouping, own in zip(model.groupings, model.matrices.factor_columns, strict=True)
        )
        super().__init__(
            model,
            Effects(
                estimate.beta, estimate.gamma, estimate.effects, estimate.extras.tolist(), shapes
            ),
            estimate.params,
            estimate.cov_params,
            separating=estimate.separating,
            cov_type="information, given the variances" if is_gaussian else "observed information",
            llf=estimate.loglik,
            n_params=len(estimate.params),
            converged=estimate.converged,
            fit_history=estimate.record._asdict(),
        )

    @property
    def is_singular(self) -> bool:
        """Whether a variance is zero, or a correlation ±1."""
        return self._estimate.singular

    def profile_conf_int(
        self,
        alpha: float = 0.05,
        names: Sequence[str] | None = None,
        *,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> pd.DataFrame:
        """Limits from the profile likelihood, in columns 0 and 1, which allow for few groups.

        They stop at a standard deviation of 0 and a correlation of ±1. A REML fit is refitted by
        maximum likelihood first. After ``fit(reml=False)``, or with a number for `n_quad`, they
        are the plain ones of lme4's ``confint``.

        Parameters
        ----------
        alpha : float
            One minus the coverage.
        names : list of str, optional
            Some of the labels of `fe_params` and `variance_components`. The default is all.
        n_jobs, progress : optional
        """
        if self._selects:
            raise ValueError(
                "The response chose the pairs, so their likelihood overstates the evidence. Name "
                "them with tsp(pairs=...), and fit them to other patients."
            )
        fit = self.model.fit(reml=False) if self.reml else self
        is_plain = not (self.reml or self._chose_its_rule)
        return profile_limits(fit, names, alpha, is_plain, n_jobs, progress)

    def __getstate__(self) -> dict[str, Any]:
        cached = "_conditional", "_satterthwaite"
        return {name: value for name, value in vars(self).items() if name not in cached}

    @property
    def use_t(self) -> bool:
        """Whether some tests are Student's, on finite degrees of freedom."""
        if super().use_t or self.model.family.is_linear:
            return True
        return bool(self._containment.limits) or self._containment.rows_left < np.inf

    @functools.cached_property
    def _containment(self) -> Containment:
        fit = self.model.matrices, self._effects
        return self._contained(self._effects, self.fittedvalues.to_numpy()).with_residual(*fit)

    def _contained(self, effects: Effects, mean: Floats) -> Containment:
        return Containment.of(self.model.matrices, effects, mean)

    @functools.cached_property
    def _conditional(self) -> Conditional:
        return Conditional(self.model._engine_data, self._estimate.params, self._estimate.effects)

    @functools.cached_property
    def _satterthwaite(self) -> Satterthwaite:
        return Satterthwaite(self._conditional, self._estimate)

    @property
    def _moves(self) -> Floats:
        places, steps, _ = neighbourhood(self)
        return steps[:, None] * (np.arange(len(self.params)) == np.c_[places])

    @property
    def _fixed_covariances(self) -> list[Floats]:
        return self._satterthwaite.covariances(self._moves)

    def _posterior_of(self, rows: Rows) -> Iterator[tuple[Floats, Floats]]:
        for variances, slopes in self._conditional.of_rows(rows.codes, rows.Z, self._moves):
            yield variances, rows.X + slopes

    @property
    def _each_df(self) -> Floats:
        if self.replicates is not None:
            return super()._each_df
        return np.append(self._fixed_df, np.full(len(self._variance_places), np.inf))

    @functools.cached_property
    def _fixed_df(self) -> Floats:
        rule = self._satterthwaite if self.model.family.is_linear else self._containment
        return rule.each_df(np.eye(len(self.fe_params)))

    def _df(self, contrast: Floats) -> float:
        p = len(self.fe_params)
        is_fixed = contrast[..., :p].any() and not contrast[..., p:].any()
        if self.replicates is not None or not is_fixed:
            return super()._df(contrast)
        if self.model.family.is_linear:
            return self._satterthwaite.df(contrast[..., :p])
        return self._containment.df(contrast)

    @property
    def _llf_error(self) -> float:  # type: ignore[override]
        return self.model.rule.slack

    @property
    def _chose_its_rule(self) -> bool:
        """Whether there is an integral to approximate, and the caller left its nodes to the fit."""
        has_integral = bool(self.model.groupings) and not self.model.family.is_linear
        return has_integral and isinstance(self._asked["n_quad"], str | Rule)

    @property
    def _fit_settings(self) -> dict[str, Any]:
        return dict(self._asked)

    @property
    def _in_model(self) -> Bools:
        return np.ones(len(self._effects.beta), dtype=bool)  # even one estimated at exactly 0

    @property
    def _variance_places(self) -> range:
        return range(len(self.fe_params), len(self.params))

    def _effects_at(self, params: Floats) -> Effects:
        layout = block_layout(len(self.fe_params), self.model.matrices.blocks)
        extras = params[gamma_entries(layout).stop :].tolist()
        return self._effects._replace(loadings=unpack_gamma(layout, params), extras=extras)

    def _failure(self) -> str | None:
        if cause := super()._failure():
            return cause
        if self._estimate.extreme_variance:
            return report.extreme_variance_note(self.converged)
        error = self.fit_history.get("integration_error", np.nan)
        return (
            None if self.converged or not error > LARGEST_ERROR else report.integration_note(error)
        )

    def _refit(self, matrices: Matrices) -> pd.Series:
        usable, redundant = identifiability.without_redundant_columns(matrices)
        same_columns = usable.fixed.names == self.model.matrices.fixed.names
        lost_factor = len(usable.factor_columns) < len(matrices.factor_columns)
        if lost_factor or (redundant and self.model.pairs is None):
            raise ResampleFailed("lost a level or made a column redundant")
        start = (
            self._estimate if same_columns and usable.blocks == self.model.matrices.blocks else None
        )
        method = {"reml": self.reml, "n_quad": self._asked["n_quad"]}
        estimate = fit_mixed(usable.mixed(), start, errors=False, **method)
        if not estimate.converged:
            raise ResampleFailed("had separation" if estimate.separating else "did not converge")
        return self._replicate(usable, estimate.params, estimate.gamma)
