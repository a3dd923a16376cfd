"""What all results share: labelled estimates, Wald tests, intervals and bootstrap errors."""

import copy
import importlib.util
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from patsy import DesignInfo
from scipy import special
from statsmodels.base.model import LikelihoodModelResults
from statsmodels.stats.contrast import ContrastResults, WaldTestResults
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from _modelkit.arguments import check_alpha
from _modelkit.compiled import Floats
from _modelkit.model import Model
from _modelkit.resampling import failure_account, percentile_limits
from _modelkit.summary import incomplete_notes

NOT_CONVERGED = "The fit did NOT converge. Do not report these estimates."


class Results(LikelihoodModelResults):
    """Estimates with their uncertainty.

    Attributes
    ----------
    params : pandas.Series
    cov_type : str
        Where the standard errors come from.
    converged : bool
        Whether the estimates passed a test for an optimum.
    fit_history : dict
        The optimizer's record.
    replicates : pandas.DataFrame or None
        After `bootstrap`, one row for each resample that succeeded.
    failed_resamples : dict
        After `bootstrap`, how many resamples failed for each reason.
    """

    _package: ClassVar[str]  # whose `saving` module knows these results

    def __init__(
        self,
        model: Model,
        params: pd.Series | Floats,
        covariance: Floats | None,
        *,
        cov_type: str,
        llf: float,
        nobs: int,
        n_params: float,
        df_model: float,
        converged: bool,
        fit_history: dict[str, Any],
        scale: float = 1.0,
    ) -> None:
        """`covariance` has NaN where a parameter has no error, and is None if none has.

        `n_params` is what AIC and BIC charge for. A fit that did not converge warns here.
        """
        super().__init__(model, params, scale=scale)
        self._covariance = np.full((len(params),) * 2, np.nan) if covariance is None else covariance
        self._llf = float(llf)
        self.cov_type = cov_type
        self.nobs, self.n_params, self.df_model = nobs, n_params, df_model
        self.df_resid = nobs - n_params
        self.converged = bool(converged)
        self.fit_history = fit_history
        self.replicates: pd.DataFrame | None = None
        self.failed_resamples: dict[str, int] = {}
        if not converged:
            warnings.warn(NOT_CONVERGED, ConvergenceWarning, stacklevel=4)

    def __repr__(self) -> str:
        state = "" if self.converged else ", NOT converged"
        return f"<{type(self).__name__}: {self.nobs:,} rows, log-likelihood {self.llf:.2f}{state}>"

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    @property
    def llf(self) -> float:
        """The log-likelihood at the estimates."""
        return self._llf

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return -2 * self.llf + 2 * self.n_params

    @property
    def bic(self) -> float:
        """The Bayesian information criterion."""
        return -2 * self.llf + math.log(self.nobs) * self.n_params

    @property
    def bse(self) -> pd.Series:
        """Standard errors."""
        return pd.Series(np.sqrt(np.diag(self._covariance)), index=self.params.index)

    @property
    def tvalues(self) -> pd.Series:
        """Wald z statistics."""
        errors = self.bse
        return self.params / errors.where(errors > 0)

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values of the z statistics."""
        return 2 * special.ndtr(-self.tvalues.abs())

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Confidence limits in columns 0 and 1: Wald's, or the bootstrap's after `bootstrap`."""
        check_alpha(alpha)
        if self.replicates is not None:
            return self._bootstrap_limits(self.replicates, alpha).reindex(self.params.index)
        margin = -special.ndtri(alpha / 2) * self.bse
        return pd.DataFrame({0: self.params - margin, 1: self.params + margin})

    def cov_params(
        self,
        r_matrix: Any = None,
        column: Any = None,
        scale: None = None,
        cov_p: Any = None,
        other: Any = None,
    ) -> Any:
        """The covariance of `params`, of some of them, or of the contrasts in `r_matrix`."""
        if scale is not None:
            raise ValueError("The covariance already includes the scale.")
        covariance = self._covariance if cov_p is None else np.asarray(cov_p)
        if r_matrix is not None:
            left = np.atleast_2d(r_matrix)
            right = left if other is None else np.atleast_2d(other)
            # A parameter with no error spoils only the contrasts that use it.
            spoilt = (left != 0) @ np.isnan(covariance) @ (right != 0).T
            return np.where(spoilt, np.nan, left @ np.nan_to_num(covariance) @ right.T)
        labelled = pd.DataFrame(covariance, self.params.index, self.params.index, copy=True)
        if column is None:
            return labelled
        by_name = np.asarray(column).dtype.kind in "OU"
        return (labelled.loc if by_name else labelled.iloc)[column, column]

    def t_test(self, r_matrix: Any, cov_p: Any = None) -> ContrastResults:
        """z tests of linear hypotheses, given as text such as `"a = b"` or as a matrix."""
        contrasts, values = self._hypotheses(r_matrix)
        effect = contrasts @ self.params.to_numpy()
        error = np.sqrt(np.diag(self.cov_params(contrasts, cov_p=cov_p)))
        z = (effect - values) / np.where(error > 0, error, np.nan)
        return ContrastResults(
            effect=effect, statistic=z, sd=error, df_denom=self.df_resid, distribution="norm"
        )

    def wald_test(
        self, r_matrix: Any, cov_p: Any = None, use_f: bool = False, scalar: bool = True
    ) -> ContrastResults:
        """A joint chi-squared test of linear hypotheses, or its F form with `use_f`."""
        contrasts, values = self._hypotheses(r_matrix)
        covariance = self.cov_params(contrasts, cov_p=cov_p)
        error = np.sqrt(np.diag(covariance))
        statistic: Any = np.nan
        df = len(contrasts)
        if (error > 0).all() and np.isfinite(covariance).all():
            # On the correlation scale the rank does not depend on the predictors' units.
            z = (contrasts @ self.params.to_numpy() - values) / error
            solved, _, df, _ = np.linalg.lstsq(covariance / np.outer(error, error), z, rcond=1e-13)
            statistic = float(z @ solved)
        statistic = statistic if scalar else np.array([[statistic]])
        if use_f:
            return ContrastResults(F=statistic / df, df_denom=self.df_resid, df_num=df)
        return ContrastResults(
            chi2=statistic, df_denom=df, statistic=statistic, distribution="chi2", distargs=(df,)
        )

    def f_test(self, r_matrix: Any, cov_p: Any = None) -> ContrastResults:
        """The F form of `wald_test`."""
        return self.wald_test(r_matrix, cov_p, use_f=True)

    def wald_test_terms(self, skip_single: bool = False, scalar: bool = True) -> WaldTestResults:
        """A joint test of each term's columns, such as all levels of a categorical."""
        rows = {}
        for term, names in self._term_columns().items():
            if len(names) > skip_single:
                contrasts = np.array([self.params.index == name for name in names], dtype=float)
                test = self.wald_test(contrasts, scalar=scalar)
                rows[term] = test.statistic, test.pvalue[()], int(test.df_denom)
        columns = ["statistic", "pvalue", "df_constraint"]
        table = pd.DataFrame(list(rows.values()), index=list(rows), columns=columns)
        return WaldTestResults(None, "chi2", None, table=table)

    def summary_frame(self, exponentiate: bool = False, alpha: float = 0.05) -> pd.DataFrame:
        """The coefficient table.

        Parameters
        ----------
        exponentiate : bool
            Give estimates and limits as odds, rate or hazard ratios. The standard error stays
            that of the coefficient.
        alpha : float
            One minus the coverage of the intervals.
        """
        limits = self.conf_int(alpha)
        frame = pd.DataFrame(
            {
                "coef": self.params,
                "std err": self.bse,
                "z": self.tvalues,
                "P>|z|": self.pvalues,
                f"[{alpha / 2:g}": limits[0],
                f"{1 - alpha / 2:g}]": limits[1],
            }
        ).loc[self._coefficient_names()]
        if exponentiate:
            ratios = frame.columns[[0, 4, 5]]
            with np.errstate(over="ignore"):
                frame[ratios] = np.exp(frame[ratios])
            frame = frame.rename(columns={"coef": "exp(coef)"})
        return frame

    def save(self, path: str | os.PathLike[str], *, rows: bool = False) -> None:
        """Write a file of plain data, which `load` opens in this and every later release.

        A failure leaves any earlier file at `path` whole.

        Parameters
        ----------
        path : str or pathlib.Path
        rows : bool
            Keep the patients' rows too, for resampling, residuals and plots of the data.
        """
        self._saving().write(self, path, rows)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **options: Any) -> "Results":
        """The same as the package's `load`."""
        return cls._saving().load(path, **options)

    def remove_data(self) -> None:
        """Drop the patients' rows, and keep what `save` would. Other results are not affected."""
        saving = self._saving()
        rowless = saving.restore(saving.describe(self, rows=False))
        self.__class__, self.__dict__ = type(rowless), vars(rowless)

    @classmethod
    def _saving(cls) -> ModuleType:
        # It builds on the classes of results, so it is looked up only when they are complete.
        return importlib.import_module(f"{cls._package}.saving")

    def _term_columns(self) -> Mapping[str, Sequence[str]]:
        """The entries of `params` that each term of the formula owns."""
        raise NotImplementedError

    def _coefficient_names(self) -> list[str]:
        """The entries of `params` that `summary_frame` shows."""
        return [name for names in self._term_columns().values() for name in names]

    @property
    def _shown(self) -> list[str]:
        """The coefficients that summaries, plots and tables for papers show."""
        return self._coefficient_names()

    def _bootstrap_limits(self, replicates: pd.DataFrame, alpha: float) -> pd.DataFrame:
        """Percentile limits for each column of `replicates`."""
        return pd.DataFrame(percentile_limits(replicates, alpha).T, index=replicates.columns)

    def _with_replicates(
        self, replicates: pd.DataFrame, failures: dict[str, int], cov_type: str
    ) -> Self:
        """A copy whose errors come from `replicates`. A parameter that they lack has none."""
        resampled = copy.copy(self)
        resampled.replicates, resampled.failed_resamples = replicates, failures
        resampled.cov_type = cov_type
        aligned = replicates.reindex(columns=self.params.index).to_numpy()
        resampled._covariance = np.atleast_2d(np.cov(aligned, rowvar=False))
        return resampled

    def _common_notes(self) -> list[str]:
        """What every summary says about convergence, dropped rows and failed resamples."""
        notes = [] if self.converged else [NOT_CONVERGED]
        notes += incomplete_notes(self.model.n_incomplete)
        if self.replicates is not None and self.failed_resamples:
            failed = sum(self.failed_resamples.values())
            notes.append(
                f"{failed} of {failed + len(self.replicates)} resamples failed and are left out "
                f"({failure_account(self.failed_resamples)}), so the errors may be too small."
            )
        return notes

    def _hypotheses(self, r_matrix: Any) -> tuple[Floats, Floats]:
        parsed = DesignInfo(list(self.params.index)).linear_constraint(r_matrix)
        return parsed.coefs, parsed.constants.ravel()


if importlib.util.find_spec("stargazer"):
    # It looks results up in a register, which must know ours before any table is made.
    importlib.import_module("_modelkit.stargazing").register(Results)
