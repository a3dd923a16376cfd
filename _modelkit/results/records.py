"""A fit as plain data. Summaries, tests, predictions, plots and files are functions of these."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd

from _modelkit.design.collinearity import Aliases
from _modelkit.design.matrix import Design
from _modelkit.numerics.compiled import Bools, Floats, Ints


class Covariance(NamedTuple):
    """Of the parameters that have errors. A penalized fit may have thousands that have none."""

    of: Ints = np.empty(0, dtype=np.int64)  # their positions, in order
    values: Floats = np.empty((0, 0))

    @classmethod
    def from_square(cls, matrix: Floats | None) -> Self:
        """`matrix` has NaN for a parameter with no error, and is None if none has one."""
        if matrix is None:
            return cls()
        known = np.flatnonzero(~np.isnan(matrix).all(axis=0))
        return cls(known, matrix if len(known) == len(matrix) else matrix[np.ix_(known, known)])

    def among(self, places: Any) -> Floats:
        """The square for these parameters, with NaN for those that have no error."""
        at = self.of.searchsorted(places := np.asarray(places, dtype=np.int64))
        square, known = np.full((len(at), len(at)), np.nan), np.append(self.of, -1)[at] == places
        square[np.ix_(known, known)] = self.values[np.ix_(at[known], at[known])]
        return square

    def between(self, left: Floats, right: Floats) -> Floats:
        """Of two sets of contrasts. A parameter with no error spoils only those that use it."""
        (a, a_lacks), (b, b_lacks) = (
            (rows[:, self.of], np.delete(rows, self.of, axis=1).any(axis=1))
            for rows in (left, right)
        )
        spoilt = np.outer(a_lacks, right.any(axis=1)) | np.outer(left.any(axis=1), b_lacks)
        if (gaps := np.isnan(self.values)).any():
            spoilt |= (a != 0) @ gaps @ (b != 0).T
        return np.where(spoilt, np.nan, a @ np.nan_to_num(self.values) @ b.T)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Estimates:
    """What any fit found. Each kind of model adds fields of its own."""

    names: list[str]
    values: Floats
    covariance: Covariance
    cov_type: str
    untested: Bools  # the parameters that have no test or Wald interval
    llf: float
    nobs: int
    n_params: float  # what AIC and BIC charge for
    df_model: float
    converged: bool
    fit_history: dict[str, Any]
    scale: float = 1.0
    replicates: pd.DataFrame | None = None
    failed_resamples: dict[str, int] = dataclasses.field(default_factory=dict)
    resample_df: float = np.inf  # few resamples give an inexact error
    # Only from a file of format 1 or 2, which kept its notes and not the facts behind them.
    recovered_notes: list[str] | None = None

    @functools.cached_property
    def params(self) -> pd.Series:
        """Labels cost a tenth of a small fit, so they wait until needed."""
        return pd.Series(self.values, pd.Index(self.names, dtype=str), copy=True)

    @property
    def bse(self) -> pd.Series:
        errors = np.full(len(self.values), np.nan)
        errors[self.covariance.of] = np.sqrt(self.covariance.values.diagonal())
        return pd.Series(errors, self.params.index)

    @property
    def aic(self) -> float:
        return -2 * self.llf + 2 * self.n_params

    @property
    def bic(self) -> float:
        return -2 * self.llf + float(np.log(self.nobs)) * self.n_params

    def resampled(
        self, replicates: pd.DataFrame, failures: dict[str, int], cov_type: str, **changes: Any
    ) -> Self:
        """With errors from `replicates`. A parameter that they lack has none."""
        if "covariance" not in changes:
            known = np.flatnonzero(self.params.index.isin(replicates.columns))
            draws = replicates[self.params.index[known]].to_numpy()
            square = np.cov(draws, rowvar=False) if len(known) else np.empty((0, 0))
            changes["covariance"] = Covariance(known, np.atleast_2d(square))
        return dataclasses.replace(
            self,
            replicates=replicates,
            failed_resamples=failures,
            cov_type=cov_type,
            resample_df=len(replicates) - 1.0,
            recovered_notes=None,
            **changes,
        )


class Rivals(Protocol):
    """Other accounts of the data. A value is rejected only if the fit and these all reject it."""

    def contrast_limits(self, contrasts: Floats, alpha: float) -> Floats: ...

    def single_statistics(self, contrasts: Floats, values: Floats) -> Floats: ...

    def joint_statistic(self, contrasts: Floats, values: Floats) -> float: ...


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fitted:
    """A specification, its estimates, and the fitted rows if they are kept.

    The members below are all that tests and tables ask of a kind of model.
    """

    spec: Any  # with at least the `formula` and `n_incomplete`
    estimates: Estimates
    rows: Any

    shows_df: ClassVar[bool] = False  # whether a table of t tests gives their degrees of freedom

    def __getstate__(self) -> dict[str, Any]:
        """Without what was computed on request."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def coefficient_names(self) -> list[str]:
        """The entries of `params` that `summary_frame` lists."""
        raise NotImplementedError

    @property
    def shown(self) -> list[str]:
        """The coefficients that summaries, plots and tables for papers show."""
        return self.coefficient_names

    @property
    def terms(self) -> Mapping[str, Sequence[str]]:
        """The columns of each term: those that are `shown`, and any that `aliases` left out."""
        raise NotImplementedError

    @property
    def designs(self) -> Mapping[str, Design]:
        """The design of each part's fixed terms, under the prefix that its `params` have."""
        raise NotImplementedError

    @property
    def aliases(self) -> Sequence[Aliases]:
        """The columns that were left out as redundant, named as they would be in `params`."""
        raise NotImplementedError

    @property
    def spreads(self) -> Bools:
        """The variances and their like, which end at zero and are far from normal."""
        return np.zeros(len(self.estimates.values), dtype=bool)

    @property
    def use_t(self) -> bool:
        """Whether some tests are Student's, on finite degrees of freedom."""
        return bool(np.isfinite(self.estimates.resample_df))

    def df(self, contrast: Floats) -> float:
        """Of a contrast of `params`, or the denominator's for a matrix of them."""
        return self.estimates.resample_df

    def row_df(self, contrasts: Floats) -> Floats:
        """That of each of many contrasts by itself."""
        return np.array([self.df(row) for row in contrasts])

    def f_scale(self, contrasts: Floats) -> float:
        """What their Wald statistic is multiplied by, to follow the F law on `df`."""
        return 1.0

    @functools.cached_property
    def each_df(self) -> Floats:
        """That of each parameter by itself."""
        return np.full(len(self.estimates.values), self.estimates.resample_df)

    @property
    def by_percentiles(self) -> bool:
        """Whether tests and limits come from the percentiles of the replicates."""
        return False

    def spread_limits(self, names: pd.Index, alpha: float) -> dict[str, tuple[float, float]]:
        """After a bootstrap, the limits of the variances and their like among `names`."""
        return {}

    @property
    def rivals(self) -> Rivals | None:
        return None

    @property
    def llf_error(self) -> float:
        """How far `llf` may be from the maximum, where it is approximated."""
        return 0.0
