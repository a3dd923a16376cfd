"""What all results offer, in statsmodels' words: estimates, Wald tests, intervals and files."""

import copy
import importlib.util
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from statsmodels.base.model import LikelihoodModelResults
from statsmodels.stats.contrast import ContrastResults, MultiCompResult, WaldTestResults

from _modelkit.design.inherited import NotOffered, refuse_anova
from _modelkit.design.model import Model
from _modelkit.results import coefficients, hypotheses
from _modelkit.results.estimability import read_hypotheses
from _modelkit.results.hypotheses import Contrasts
from _modelkit.results.journal import JournalTable
from _modelkit.results.records import Fitted

# By the class of a record, what gives it its model and its results. Each model enters its own.
RESTORERS: dict[type[Fitted], Callable[[Any], Any]] = {}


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

    # Each package's functions of the record.
    _tabulate: Callable[..., JournalTable]
    _without_rows: Callable[..., Fitted]

    def __init__(self, model: Model, record: Fitted) -> None:
        """`record` is the fit as plain data. `model` has the same specification and rows."""
        self.model, self.record, self.k_constant = model, record, model.k_constant
        own = record.estimates
        self.cov_type, self.scale = own.cov_type, own.scale
        self.nobs, self.n_params, self.df_model = own.nobs, own.n_params, own.df_model
        self.df_resid = own.nobs - own.n_params
        # Copies, which the caller may edit.
        self.converged, self.fit_history = own.converged, copy.deepcopy(own.fit_history)
        self.replicates = copy.copy(own.replicates)
        self.failed_resamples = dict(own.failed_resamples)

    def __repr__(self) -> str:
        state = "" if self.converged else ", NOT converged"
        return f"<{type(self).__name__}: {self.nobs:,} rows, log-likelihood {self.llf:.2f}{state}>"

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    @property
    def params(self) -> pd.Series:
        """The estimates."""
        return self.record.estimates.params.copy()

    @property
    def llf(self) -> float:
        """The log-likelihood at the estimates."""
        return self.record.estimates.llf

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return self.record.estimates.aic

    @property
    def bic(self) -> float:
        """The Bayesian information criterion."""
        return self.record.estimates.bic

    @property
    def bse(self) -> pd.Series:
        """Standard errors."""
        return self.record.estimates.bse

    @property
    def use_t(self) -> bool:
        """Whether some tests are Student's, on finite degrees of freedom."""
        return self.record.use_t

    @property
    def tvalues(self) -> pd.Series:
        """Wald statistics. A variance has none, and nor has an effect that a penalty dropped."""
        return coefficients.tvalues(self.record)

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values: the `alpha` at which a limit of `conf_int` reaches zero."""
        return coefficients.pvalues(self.record)

    @property
    def normalized_cov_params(self) -> pd.DataFrame:
        """`cov_params` over `scale`."""
        return self.cov_params() / self.scale

    ssr = property(refuse_anova)

    def initialize(self, *args: Any, **keywords: Any) -> NoReturn:
        """Not offered: use `update`."""
        raise NotOffered("The estimates of a fit cannot be replaced: use update() to fit again.")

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
        names, own = self.params.index, hypotheses.covariance_in_use(self.record, cov_p)
        if r_matrix is not None:
            left = np.atleast_2d(r_matrix)
            return own.between(left, left if other is None else np.atleast_2d(other))
        places = pd.Series(np.arange(len(names)), names)
        if column is not None:
            by_name = np.asarray(column).dtype.kind in "OU"
            places = (places.loc if by_name else places.iloc)[column]
        if not isinstance(places, pd.Series):
            return own.among([places])[0, 0]
        return pd.DataFrame(own.among(places), places.index, places.index, copy=False)

    def conf_int(self, alpha: float = 0.05, cols: Any = None) -> pd.DataFrame:
        """Confidence limits in columns 0 and 1: Wald's, or the bootstrap's after `bootstrap`.

        Wald's do not suit a variance, which has NaN until `bootstrap`. A cure model's reach further
        where follow-up is too short to settle the cure fraction. `cols` picks parameters by
        position.
        """
        limits = coefficients.conf_int(self.record, alpha)
        return limits if cols is None else limits.iloc[np.atleast_1d(cols)]

    def summary_frame(self, exponentiate: bool = False, alpha: float = 0.05) -> pd.DataFrame:
        """The coefficient table. A mixed model's has `df` if its tests are t tests.

        Parameters
        ----------
        exponentiate : bool
            Give estimates and limits as odds, rate or hazard ratios. The standard error stays
            that of the coefficient.
        alpha : float
            One minus the coverage of the intervals.
        """
        return coefficients.summary_frame(self.record, exponentiate, alpha)

    def t_test(self, r_matrix: Any, cov_p: Any = None, use_t: bool | None = None) -> Contrasts:
        """Test linear hypotheses one by one, given as text such as `"a = b"` or as a matrix.

        By default the tests and intervals are those of `pvalues` and `conf_int`. `use_t` forces
        t tests or z tests. A contrast that names a redundant column is NaN unless it is estimable.
        """
        asked = read_hypotheses(self.record, r_matrix, whole=True)
        return hypotheses.single_tests(self.record, asked, cov_p, use_t)

    def t_test_pairwise(
        self,
        term_name: str,
        method: str | list[str] = "hs",
        alpha: float = 0.05,
        factor_labels: Sequence[str] | None = None,
    ) -> MultiCompResult:
        """Each later level of a categorical less each earlier one, in `result_frame`.

        Where the term is part of an interaction, the columns of the other variables are at zero.

        Parameters
        ----------
        term_name : str
        method : str or list of str
            How statsmodels' `multipletests` adjusts the p-values.
        alpha : float
        factor_labels : list of str, optional
            In place of the levels' own names.
        """
        return hypotheses.pairwise_tests(self.record, term_name, method, alpha, factor_labels)

    def wald_test(
        self,
        r_matrix: Any,
        cov_p: Any = None,
        use_f: bool | None = None,
        scalar: bool = True,
        *,
        invcov: Any = None,
        df_constraints: int | None = None,
    ) -> ContrastResults:
        """A joint test of linear hypotheses: by default F where `t_test` is t, else chi-squared.

        `invcov` replaces the inverse of the contrasts' covariance, and `df_constraints` its rank.
        If the hypotheses name a redundant column, only their estimable part is tested. A cure
        model's statistic is the least among the fits that follow-up cannot tell apart.
        """
        given = cov_p, use_f, scalar, invcov, df_constraints
        return hypotheses.joint_test(self.record, r_matrix, *given)

    def f_test(self, r_matrix: Any, cov_p: Any = None, invcov: Any = None) -> ContrastResults:
        """The F form of `wald_test`."""
        return self.wald_test(r_matrix, cov_p, use_f=True, invcov=invcov)

    def wald_test_terms(
        self,
        skip_single: bool = False,
        scalar: bool = True,
        *,
        extra_constraints: Iterable[tuple[str, Any]] | None = None,
        combine_terms: Iterable[str] | None = None,
    ) -> WaldTestResults:
        """A joint test of each term's columns, such as all levels of a categorical.

        Where redundant columns were left out, only the estimable part of each term is tested.

        Parameters
        ----------
        skip_single : bool
            Leave out the terms of one column.
        scalar : bool
        extra_constraints : list of (name, hypotheses), optional
            More rows, each as `wald_test` takes it.
        combine_terms : list of str, optional
            For each, a joint test of all the terms whose name holds it.
        """
        more = extra_constraints or (), combine_terms or ()
        return hypotheses.term_tests(self.record, skip_single, scalar, *more)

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
        return self._tabulate(self.record, alpha, labels, digits)

    def remove_data(self) -> None:
        """Drop the patients' rows, and keep what `save` would. Other results are not affected."""
        self.__dict__ = vars(restore(self._without_rows(self.record)))


def restore(record: Fitted) -> Any:
    """The results of a record that came from a file, or has lost its rows."""
    return RESTORERS[type(record)](record)


def check_removal(rows: bool, remove_data: bool | None) -> None:
    if remove_data is not None and bool(remove_data) == bool(rows):
        raise ValueError(
            f"remove_data={remove_data} contradicts rows={rows}: use rows=True alone to keep "
            "the patients' rows in the file, and neither to leave them out."
        )


if importlib.util.find_spec("stargazer"):
    # It looks results up in a register, which must know ours before any table is made.
    from _modelkit.results.stargazing import register

    register(Results)
