"""`GLMM`: the generalized linear mixed model by maximum likelihood."""

import warnings
from collections.abc import Mapping
from typing import Any, Self

import pandas as pd
from statsmodels.tools.sm_exceptions import CollinearityWarning, ConvergenceWarning

from _modelkit.collinearity import left_out_note
from _modelkit.resampling import ResampleFailed
from _modelkit.table import Table, caller_scope
from hetglmm import identifiability
from hetglmm.engine.covariance import block_layout
from hetglmm.engine.estimate import GLMMEstimate, fit_glmm
from hetglmm.intake import Intake, from_arrays, from_table
from hetglmm.matrices import Matrices
from hetglmm.model import MixedModel
from hetglmm.prediction import Effects
from hetglmm.report import EXTREME_VARIANCE
from hetglmm.response import GAUSSIAN, read_family
from hetglmm.results import MixedResults


class GLMM(MixedModel):
    """A generalized linear mixed model. Most users start from `GLMM.from_formula`.

    Parameters
    ----------
    endog : array_like
        The response, or two columns that count successes and failures.
    exog : array_like
        The fixed-effect columns. No intercept is added.
    groups : array_like, optional
        Each row's group.
    exog_re : array_like, optional
        The random-effect columns. The default is a random intercept.
    family : str or statsmodels family, optional
        "binomial", "poisson" or "gaussian". The default is binomial for a two-valued response
        or two columns, and otherwise Gaussian.
    independent : bool
        Leave the random effects uncorrelated, as ``||`` does in a formula.
    offset, freq_weights : array_like, optional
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
        independent: bool = False,
        offset: Any = None,
        freq_weights: Any = None,
        missing: str = "drop",
    ) -> None:
        if not isinstance(endog, Intake):
            rows = {"offset": offset, "freq_weights": freq_weights, "missing": missing}
            endog = from_arrays(
                endog, exog, groups, exog_re, read_family(family), independent, **rows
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
            "binomial", "poisson" or "gaussian". The default is binomial for a two-valued or
            ``cbind`` response, and otherwise Gaussian.
        n_jobs, progress : optional
            For the screening that a ``tsp`` term does.
        eval_env : int or mapping
            How many calls further up the caller's variables are, or those variables.
        """
        table = Table(data, formula, caller_scope(eval_env))
        rows = {"subset": subset, "missing": missing, "freq_weights": freq_weights}
        return cls(from_table(table, read_family(family), n_jobs, progress, **rows))

    def fit(self) -> "GLMMResults":
        """Maximise the likelihood, integrating over random effects by Laplace's approximation."""
        return GLMMResults(self, fit_glmm(*self._engine_input))

    def _usable(self, matrices: Matrices) -> Matrices:
        identifiability.check_enough_rows(matrices)
        if self.grouping:
            identifiability.check_enough_groups(matrices, self.grouping.name)
        matrices, redundant = identifiability.without_redundant_columns(matrices)
        if self.grouping:
            largest = max(matrices.blocks, default=0)
            identifiability.check_replication(matrices, self.grouping.name, largest)
        if redundant:
            self.notes.append(left_out_note(redundant))
            warnings.warn(self.notes[-1], CollinearityWarning, stacklevel=5)
        return matrices

    def _covariance_names(self, matrices: Matrices) -> list[str]:
        layout, names = block_layout(0, matrices.blocks), matrices.random.names
        correlated = {
            *layout.rows[layout.rows != layout.cols],
            *layout.cols[layout.rows != layout.cols],
        }
        return [
            self._label("chol", names[row], names[col])
            if row in correlated
            else self._label("sd", names[row])
            for row, col in zip(layout.rows, layout.cols, strict=True)
        ]


class GLMMResults(MixedResults):
    """A fitted `GLMM`.

    `params` holds the fixed effects, then the standard deviation of each independent random
    effect or the Cholesky factor of each correlated block, then the residual standard deviation
    of a Gaussian model. `cov_re` is easier to read.
    """

    model: GLMM

    def __init__(self, model: GLMM, estimate: GLMMEstimate) -> None:
        self._estimate = estimate
        if estimate.extreme_variance:
            warnings.warn(EXTREME_VARIANCE, ConvergenceWarning, stacklevel=3)
        is_gaussian = model.family == GAUSSIAN
        super().__init__(
            model,
            Effects(estimate.beta, estimate.gamma, estimate.effects, estimate.dispersion),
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

    def _common_notes(self) -> list[str]:
        return super()._common_notes() + [EXTREME_VARIANCE] * self._estimate.extreme_variance

    def _refit(self, matrices: Matrices) -> pd.Series:
        usable, redundant = identifiability.without_redundant_columns(matrices)
        same_columns = usable.fixed.names == self.model.matrices.fixed.names
        if redundant and self.model.pairs is None:
            raise ResampleFailed("lost a level or made a column redundant")
        start = (
            self._estimate if same_columns and usable.blocks == self.model.matrices.blocks else None
        )
        estimate = fit_glmm(usable.grouped(), usable.blocks, start, errors=False)
        if not estimate.converged:
            raise ResampleFailed("had separation" if estimate.separating else "did not converge")
        return self._replicate(usable, estimate.params, estimate.gamma)
