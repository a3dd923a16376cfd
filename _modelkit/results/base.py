"""What all results share: labelled estimates, Wald tests, intervals and bootstrap errors."""

import copy
import importlib.util
import math
import os
import warnings
from types import ModuleType
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from _modelkit.design.inherited import refuse_anova
from _modelkit.design.model import Model
from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.resampling import failure_account
from _modelkit.results.hypotheses import Testing
from _modelkit.results.journal import JournalTable
from _modelkit.results.summary import incomplete_notes

NOT_CONVERGED = "The fit did NOT converge. Do not report these estimates."


class Results(Testing):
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
    _llf_error = 0.0  # how far `llf` may be from the maximum, where it is approximated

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
        self._attach(model, params, scale)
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

    def _attach(self, model: Model, params: pd.Series | Floats, scale: float) -> None:
        """What statsmodels' constructor sets, but for the attributes that are properties here."""
        self.initialize(model, params)
        self.scale = scale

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
    def normalized_cov_params(self) -> pd.DataFrame:
        """`cov_params` over `scale`."""
        return self.cov_params() / self.scale

    ssr = property(refuse_anova)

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
            raise ValueError("The covariance already includes the scale, so leave it out.")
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

    def table(self, alpha: float = 0.05, *, labels: Any = None, digits: int = 2) -> JournalTable:
        """What a journal prints: each ratio with its interval, reference rows, and notes.

        Parameters
        ----------
        alpha : float
            One minus the coverage of the intervals.
        labels : dict, optional
            Your words for columns, terms and levels: `{"age": "Age, years", ("sex", 1): "Male"}`.
        digits : int
            Decimals. A row gets more if it would otherwise read 1.00 (1.00 to 1.00).
        """
        own = importlib.import_module(f"{self._package}.results.tabulating")
        return own.tabulate(self, alpha, labels, digits)

    def save(
        self, path: str | os.PathLike[str], *, rows: bool = False, remove_data: bool | None = None
    ) -> None:
        """Write a file of plain data, which `load` opens in this and every later release.

        A failure leaves any earlier file at `path` whole.

        Parameters
        ----------
        path : str or pathlib.Path
        rows : bool
            Keep the patients' rows too, for resampling, residuals and plots of the data.
        remove_data : bool, optional
            statsmodels' name for the opposite of `rows`. Only `rows=True` keeps them.
        """
        self._check_removal(rows, remove_data)
        self._saving().write(self, path, rows)

    @staticmethod
    def _check_removal(rows: bool, remove_data: bool | None) -> None:
        if remove_data is not None and bool(remove_data) == bool(rows):
            raise ValueError(
                f"remove_data={remove_data} contradicts rows={rows}: use rows=True alone to keep "
                "the patients' rows in the file, and neither to leave them out."
            )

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

    def _coefficient_names(self) -> list[str]:
        """The entries of `params` that `summary_frame` shows."""
        return [name for names in self._term_columns().values() for name in names]

    @property
    def _shown(self) -> list[str]:
        """The coefficients that summaries, plots and tables for papers show."""
        return self._coefficient_names()

    def _with_replicates(
        self, replicates: pd.DataFrame, failures: dict[str, int], cov_type: str
    ) -> Self:
        """A copy whose errors come from `replicates`. A parameter that they lack has none."""
        resampled = copy.copy(self)
        resampled.replicates, resampled.failed_resamples = replicates, failures
        resampled.cov_type, resampled._resample_df = cov_type, len(replicates) - 1.0
        resampled.__dict__.pop("_untested", None)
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


if importlib.util.find_spec("stargazer"):
    # It looks results up in a register, which must know ours before any table is made.
    importlib.import_module("_modelkit.results.stargazing").register(Results)
