"""Tests and intervals for coefficients, which allow for the other accounts of the data."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from statsmodels.stats.contrast import ContrastResults

from _modelkit.numerics.compiled import Floats
from _modelkit.results.base import Results
from _modelkit.results.estimability import Hypotheses
from _modelkit.results.hypotheses import Contrasts
from curetree.inference.sensitivity import Sensitivity


class SensitiveResults(Results):
    """A value is rejected only if the fit and every point of `_sensitivity` reject it."""

    _sensitivity: Sensitivity | None

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values: the `alpha` at which a limit of `conf_int` reaches zero."""
        own, size = super().pvalues, len(self.params)
        if not self._is_varied:
            return own
        return pd.Series(self._pvalues(own.to_numpy(), np.eye(size), np.zeros(size)), own.index)

    def conf_int(self, alpha: float = 0.05, cols: Any = None) -> pd.DataFrame:
        """Confidence limits in columns 0 and 1: Wald's, or the bootstrap's after `bootstrap`.

        They reach further where follow-up is too short to settle the cure fraction. `cols` picks
        parameters by position.
        """
        limits = super().conf_int(alpha)
        if self._is_varied:
            limits[:] = self._limits(limits.to_numpy(), np.eye(len(limits)), alpha)
        return limits if cols is None else limits.iloc[np.atleast_1d(cols)]

    def wald_test(self, r_matrix: Any, cov_p: Any = None, *args: Any, **keywords: Any) -> Any:
        """A joint test of linear hypotheses: chi-squared, or F after `bootstrap` or with `use_f`.

        The statistic is the least among the fits that follow-up cannot tell apart. The other
        arguments are statsmodels'.
        """
        whole = any(keywords.get(name) is not None for name in ("invcov", "df_constraints"))
        asked = self._hypotheses(r_matrix, whole)
        test: ContrastResults = super().wald_test(asked, cov_p, *args, **keywords)
        is_own = cov_p is None and keywords.get("invcov") is None and not np.isnan(test.pvalue)
        if is_own and self._is_varied:
            is_f = test.distribution == "F"
            rank = test.df_num if is_f else test.df_denom
            statistic = self._least_statistic(asked.contrasts, asked.values)
            if (pvalue := special.chdtrc(rank, statistic)) > test.pvalue:
                test.pvalue = np.float64(pvalue)
                test.statistic = 0 * test.statistic + statistic / (rank if is_f else 1)
                vars(test)["fvalue" if is_f else "chi2"] = test.statistic
        return test

    @property
    def _is_varied(self) -> bool:
        return self._sensitivity is not None and bool(self._sensitivity.roots.any())

    def _single_tests(
        self, asked: Hypotheses, cov_p: Any = None, use_t: bool | None = None
    ) -> Contrasts:
        test = super()._single_tests(asked, cov_p, use_t)
        if cov_p is None and self._is_varied:
            own, (contrasts, values, _) = test._limits, asked
            test._limits = lambda alpha: self._limits(own(alpha), contrasts, alpha)
            test.pvalue = np.squeeze(self._pvalues(test.pvalue, contrasts, values))
        return test

    def _least_statistic(self, contrasts: Floats, values: Floats) -> float:
        """The χ² of the point that supports the hypotheses best."""
        assert self._sensitivity is not None
        if len(values) > 1:
            return self._sensitivity.joint_statistic(contrasts, values)
        return float(special.chdtri(1, self._pvalues(np.zeros(1), contrasts, values)[0]))

    def _pvalues(self, own: Floats, contrasts: Floats, values: Floats) -> Floats:
        assert self._sensitivity is not None
        down, up = special.chdtrc(1, self._sensitivity.single_statistics(contrasts, values))
        # The interval has no holes, so it matters only how far it reaches towards the value.
        others = np.where(contrasts @ self.params.to_numpy() > values, down, up)
        return np.maximum(own, np.nan_to_num(others))

    def _limits(self, own: Floats, contrasts: Floats, alpha: float) -> Floats:
        assert self._sensitivity is not None
        lower, upper = self._sensitivity.contrast_limits(contrasts, alpha)
        return np.column_stack((np.minimum(own[:, 0], lower), np.maximum(own[:, 1], upper)))
