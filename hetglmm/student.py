"""Tests and intervals by Student's t and Fisher's F, where few groups limit what is known."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from statsmodels.stats.contrast import ContrastResults, WaldTestResults

from _modelkit.arguments import check_alpha
from _modelkit.compiled import Floats
from _modelkit.results import Results
from hetglmm.intervals import t_limits


class StudentResults(Results):
    """Results whose tests may have finite degrees of freedom."""

    bootstrap_df: pd.Series

    @property
    def df(self) -> pd.Series:
        """The degrees of freedom of each parameter's test and interval; infinite for a z test.

        For the fixed effects of a linear `GLMM` they are Satterthwaite's. In other families, an
        effect that is learned from the groups has their number less that of such effects. After
        `bootstrap` they are `bootstrap_df`.
        """
        if self.replicates is not None:
            return self.bootstrap_df
        if not self._uses_t:
            return pd.Series(np.inf, self.params.index)
        return pd.Series([self._df(row) for row in np.eye(len(self.params))], self.params.index)

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values of t on `df`."""
        return 2 * special.stdtr(self.df, -self.tvalues.abs()) if self._uses_t else super().pvalues

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Limits in columns 0 and 1: Student's on `df`, or the bootstrap's after `bootstrap`."""
        if self.replicates is not None or not self._uses_t:
            return super().conf_int(alpha)
        check_alpha(alpha)
        return t_limits(self.params, self.bse, self.df, alpha)

    def t_test(self, r_matrix: Any, cov_p: Any = None) -> ContrastResults:
        """t or z tests of linear hypotheses, given as text such as `"a = b"` or as a matrix."""
        test = super().t_test(r_matrix, cov_p)
        if not self._uses_t:
            return test
        df = np.squeeze([self._df(row) for row in self._hypotheses(r_matrix)[0]])[()]
        return ContrastResults(effect=test.effect, t=test.statistic, sd=test.sd, df_denom=df)

    def wald_test(
        self, r_matrix: Any, cov_p: Any = None, use_f: bool | None = None, scalar: bool = True
    ) -> ContrastResults:
        """A joint test of linear hypotheses: by default F where `t_test` is t, else chi-squared."""
        df = np.inf if use_f is False else self._df(self._hypotheses(r_matrix)[0])
        if np.isinf(df):
            return super().wald_test(r_matrix, cov_p, bool(use_f), scalar)
        test = super().wald_test(r_matrix, cov_p, True, scalar)
        return ContrastResults(F=test.statistic, df_denom=df, df_num=test.df_num)

    def wald_test_terms(self, skip_single: bool = False, scalar: bool = True) -> WaldTestResults:
        """A joint test of each term's columns, such as all levels of a categorical."""
        if not self._uses_t:
            return super().wald_test_terms(skip_single, scalar)
        rows = {}
        for term, names in self._term_columns().items():
            if len(names) > skip_single:
                contrasts = np.array([self.params.index == name for name in names], dtype=float)
                test, df = self.wald_test(contrasts, scalar=scalar), self._df(contrasts)
                # On infinite degrees of freedom, F is chi-squared over its own.
                statistic = test.statistic / (len(names) if np.isinf(df) else 1)
                rows[term] = statistic, test.pvalue[()], len(names), df
        columns = ["statistic", "pvalue", "df_constraint", "df_denom"]
        table = pd.DataFrame(list(rows.values()), index=list(rows), columns=columns)
        return WaldTestResults(None, "F", None, table=table)

    def summary_frame(self, exponentiate: bool = False, alpha: float = 0.05) -> pd.DataFrame:
        """The coefficient table, with `df` if its tests are t tests.

        Parameters
        ----------
        exponentiate : bool
            Give estimates and limits as odds or rate ratios. The standard error stays that of the
            coefficient.
        alpha : float
            One minus the coverage of the intervals.
        """
        frame = super().summary_frame(exponentiate, alpha)
        if self._uses_t:
            frame = frame.rename(columns={"z": "t", "P>|z|": "P>|t|"})
            frame.insert(3, "df", self.df)
        return frame

    @property
    def _uses_t(self) -> bool:
        return self.replicates is not None

    def _df(self, contrast: Floats) -> float:
        """Of a contrast of `params`, or the denominator's for a matrix of them."""
        if self.replicates is None:
            return np.inf
        return self.bootstrap_df[np.atleast_2d(contrast).any(axis=0)].min()
