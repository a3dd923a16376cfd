"""Tests of linear hypotheses. Each test has one interval, which excludes just what it rejects."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from statsmodels.stats.contrast import ContrastResults, MultiCompResult, WaldTestResults
from statsmodels.stats.multitest import multipletests

from _modelkit.arguments import check_alpha
from _modelkit.data.values import listing
from _modelkit.design.collinearity import EstimabilityWarning
from _modelkit.numerics.compiled import Bools, Floats
from _modelkit.numerics.resampling import percentile_limits, percentile_pvalues
from _modelkit.results.estimability import Estimability, Hypotheses


class Contrasts(ContrastResults):
    """Single tests, whose intervals are those that the results give."""

    def __init__(self, limits: Callable[[float], Floats], pvalue: Floats, **test: Any) -> None:
        super().__init__(**test)
        self._limits, self.pvalue = limits, np.squeeze(pvalue)

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """The lower and the upper limit of each contrast, in two columns."""
        check_alpha(alpha)
        return self._limits(alpha)


class Testing(Estimability):
    """The part of all results that tests hypotheses."""

    params: pd.Series
    replicates: pd.DataFrame | None
    df_resid: float
    _resample_df = np.inf  # few resamples give an inexact error

    @property
    def use_t(self) -> bool:
        """Whether some tests are Student's, on finite degrees of freedom."""
        return bool(np.isfinite(self._resample_df))

    @property
    def tvalues(self) -> pd.Series:
        """Wald statistics. A variance has none, and nor has an effect that a penalty dropped."""
        errors = self.bse
        return self.params / errors.where((errors > 0) & ~self._untested)

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values: the `alpha` at which a limit of `conf_int` reaches zero."""
        statistics = self.tvalues
        if self._by_percentiles:
            found = percentile_pvalues(self._draws)
            return pd.Series(found, statistics.index).where(statistics.notna())
        return 2 * special.stdtr(self._each_df, -statistics.abs())

    def conf_int(self, alpha: float = 0.05, cols: Any = None) -> pd.DataFrame:
        """Confidence limits in columns 0 and 1: Wald's, or the bootstrap's after `bootstrap`.

        Wald's do not suit a variance, which has NaN until `bootstrap`. `cols` picks parameters by
        position.
        """
        check_alpha(alpha)
        if self.replicates is None:
            limits = self._student_limits(alpha)
        else:
            limits = self._bootstrap_limits(self.replicates, alpha).reindex(self.params.index)
        return limits if cols is None else limits.iloc[np.atleast_1d(cols)]

    def t_test(self, r_matrix: Any, cov_p: Any = None, use_t: bool | None = None) -> Contrasts:
        """Test linear hypotheses one by one, given as text such as `"a = b"` or as a matrix.

        By default the tests and intervals are those of `pvalues` and `conf_int`. `use_t` forces
        t tests or z tests. A contrast that names a redundant column is NaN unless it is estimable.
        """
        return self._single_tests(self._hypotheses(r_matrix, whole=True), cov_p, use_t)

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
        levels, coding, names = self._coding(term_name)
        if factor_labels is not None and len(factor_labels) != len(levels):
            raise ValueError(f"factor_labels needs a label for each of {listing(levels)}.")
        labels = levels if factor_labels is None else factor_labels
        pairs = list(itertools.combinations(range(len(levels)), 2))
        differences = pd.DataFrame([coding[b] - coding[a] for a, b in pairs], columns=names)
        asked = self._estimable(differences, np.zeros(len(pairs)))
        rows, test = [f"{labels[b]}-{labels[a]}" for a, b in pairs], self._single_tests(asked)
        frame, pvalues = test.summary_frame(rows, alpha), np.atleast_1d(test.pvalue)
        tested = ~np.isnan(pvalues)
        for name in [method] if isinstance(method, str) else method:
            adjusted = np.full(len(pairs), np.nan)
            if tested.any():
                adjusted[tested] = multipletests(pvalues[tested], alpha, name)[1]
            frame[f"pvalue-{name}"], frame[f"reject-{name}"] = adjusted, adjusted <= alpha
        return MultiCompResult(frame, asked.contrasts, term_name, rows, coding)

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
        If the hypotheses name a redundant column, only their estimable part is tested.
        """
        asked = self._hypotheses(r_matrix, whole=invcov is not None or df_constraints is not None)
        given = None if invcov is None else np.linalg.pinv(np.atleast_2d(invcov))
        covariance = self.cov_params(asked.contrasts, cov_p=cov_p) if given is None else given
        statistic, rank = self._chi_squared(asked, covariance)
        rank = rank if df_constraints is None else df_constraints
        shaped = statistic if scalar else np.array([[statistic]])
        df = np.inf if use_f is False else self._df(asked.contrasts)
        if np.isinf(df) and not use_f:
            chi2 = {"statistic": shaped, "distribution": "chi2", "distargs": (rank,)}
            return ContrastResults(chi2=shaped, df_denom=rank, **chi2)
        df = np.nan if not rank else self.df_resid if np.isinf(df) else df
        test = ContrastResults(F=shaped / max(rank, 1), df_denom=df, df_num=rank)
        if self._by_percentiles and len(asked.values) == 1 and cov_p is None and given is None:
            test.pvalue = self._single_tests(asked).pvalue
        return test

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
        fitted = self._term_columns()
        terms = {term: list(names) for term, names in fitted.items()}
        for name, term in self._left_out_terms().items():
            terms.setdefault(term, []).append(name)
        wanted = [(term, terms[term]) for term in fitted if len(terms[term]) > skip_single]
        for part in combine_terms or ():
            names = [name for term in terms if part in term for name in terms[term]]
            if not names:
                raise ValueError(f"No term holds {part!r}: use a part of {listing(terms)}.")
            wanted.append((part, names))
        asked = []
        for term, names in wanted:
            each = pd.DataFrame(np.eye(len(names)), columns=names)
            asked.append((term, self._estimable_part(each, np.zeros(len(names)), term)))
        labels, rows, use_t = [], [], self.use_t
        for label, hypotheses in [*asked, *(extra_constraints or ())]:
            test = self.wald_test(hypotheses, scalar=scalar)
            is_f = test.distribution == "F"
            rank, df = (test.df_num, test.df_denom) if is_f else (test.df_denom, np.inf)
            # On infinite degrees of freedom, F is chi-squared over its own.
            statistic = test.statistic / (max(rank, 1) if use_t and not is_f else 1)
            labels.append(label)
            rows.append((statistic, test.pvalue[()], int(rank), df))
        table = pd.DataFrame(rows, labels, ["statistic", "pvalue", "df_constraint", "df_denom"])
        table = table if use_t else table.drop(columns="df_denom")
        return WaldTestResults(None, "F" if use_t else "chi2", None, table=table)

    def _term_columns(self) -> Mapping[str, Sequence[str]]:
        """The entries of `params` that each term of the formula owns."""
        raise NotImplementedError

    def _df(self, contrast: Floats) -> float:
        """Of a contrast of `params`, or the denominator's for a matrix of them."""
        return self._resample_df

    @property
    def _each_df(self) -> Floats:
        return np.full(len(self.params), self._resample_df)

    @property
    def _spreads_among_params(self) -> Bools:
        """The variances and their like, which end at zero and are far from normal."""
        return np.zeros(len(self.params), dtype=bool)

    @functools.cached_property
    def _untested(self) -> Bools:
        return self._spreads_among_params | (self._by_percentiles & (self.params == 0).to_numpy())

    @property
    def _withheld(self) -> Bools:
        """The estimated effects whose tests would not keep their level, since they were chosen."""
        return self._untested & ~self._spreads_among_params & (self.params != 0).to_numpy()

    @property
    def _why_withheld(self) -> str:
        if self.replicates is None:
            return (
                "These same data chose the terms, so the usual tests and intervals would overstate "
                "the evidence, and none are given. bootstrap() gives those that it can."
            )
        return (
            "Effects that are shrunk together, or that screening may have found by luck, have no "
            "valid test or interval. Judge them on studies that were left out."
        )

    @property
    def _by_percentiles(self) -> bool:
        """The replicates of a selected effect pile up at zero, so their spread says too little."""
        return getattr(self, "selection_frequency", None) is not None

    @property
    def _draws(self) -> Floats:
        assert self.replicates is not None
        return self.replicates.reindex(columns=self.params.index).to_numpy()

    def _student_limits(self, alpha: float) -> pd.DataFrame:
        margin = -special.stdtrit(self._each_df, alpha / 2) * self.bse.mask(self._untested)
        return pd.DataFrame({0: self.params - margin, 1: self.params + margin})

    def _bootstrap_limits(self, replicates: pd.DataFrame, alpha: float) -> pd.DataFrame:
        """Limits for each column of `replicates`."""
        if not self._by_percentiles:
            return self._student_limits(alpha).reindex(replicates.columns)
        return pd.DataFrame(percentile_limits(replicates, alpha).T, index=replicates.columns)

    def _single_tests(
        self, asked: Hypotheses, cov_p: Any = None, use_t: bool | None = None
    ) -> Contrasts:
        contrasts, values, estimable = asked
        effect = np.where(estimable, contrasts @ self.params.to_numpy(), np.nan)
        error = np.sqrt(np.diag(self.cov_params(contrasts, cov_p=cov_p)))
        error[~estimable] = np.nan
        usable = np.where(self._testable(asked) & (error > 0), error, np.nan)
        is_t = self.use_t if use_t is None else use_t
        df = np.array([self._df(row) if is_t else np.inf for row in contrasts])
        df[np.isinf(df) & bool(use_t)] = self.df_resid
        statistic = (effect - values) / usable
        pvalue, draws = 2 * special.stdtr(df, -np.abs(statistic)), None
        is_own = cov_p is None and use_t is None
        if is_own and self._by_percentiles:
            draws = np.nan_to_num(self._draws) @ contrasts.T + 0.0 * error
            pvalue = np.where(np.isnan(statistic), np.nan, percentile_pvalues(draws - values))
        # A multiple of one parameter has that parameter's own limits, whatever their kind.
        alone = np.flatnonzero(is_own & estimable & (np.count_nonzero(contrasts, axis=1) == 1))

        def limits(alpha: float) -> Floats:
            if draws is not None:
                return percentile_limits(draws, alpha).T
            ends = effect[:, None] + np.outer(special.stdtrit(df, alpha / 2) * usable, [1, -1])
            if self.replicates is not None:
                own = self.conf_int(alpha).to_numpy()[contrasts[alone].nonzero()[1]]
                ends[alone] = np.sort(contrasts[alone].sum(axis=1, keepdims=True) * own)
            return ends

        law = {"statistic": statistic, "distribution": "norm", "df_denom": self.df_resid}
        law = {"t": statistic, "df_denom": np.squeeze(df)[()]} if is_t else law
        return Contrasts(limits, pvalue, effect=effect, sd=error, **law)

    def _chi_squared(self, asked: Hypotheses, covariance: Floats) -> tuple[float, int]:
        """The statistic and its degrees of freedom."""
        if not asked.estimable.any():
            return np.nan, 0
        error = np.sqrt(np.diag(covariance))
        if not (self._testable(asked).all() and (error > 0).all()) or np.isnan(covariance).any():
            return np.nan, len(error)
        # On the correlation scale the rank does not depend on the predictors' units.
        z = (asked.contrasts @ self.params.to_numpy() - asked.values) / error
        solved, _, rank, _ = np.linalg.lstsq(covariance / np.outer(error, error), z, rcond=1e-13)
        return float(z @ solved), int(rank)

    def _testable(self, asked: Hypotheses) -> Bools:
        """A dropped effect is zero in a contrast with others, but no hypothesis by itself."""
        used, untested = asked.contrasts != 0, self._untested
        spreads = untested & self._spreads_among_params
        if used[:, spreads].any():
            warnings.warn(
                "A variance has no Wald test. Use compare() on the fits with and without it.",
                EstimabilityWarning,
                stacklevel=4,
            )
        if used[:, self._withheld].any():
            warnings.warn(self._why_withheld, EstimabilityWarning, stacklevel=4)
        spoilt = used[:, spreads | self._withheld].any(axis=1)
        return asked.estimable & ~spoilt & used[:, ~untested].any(axis=1)
