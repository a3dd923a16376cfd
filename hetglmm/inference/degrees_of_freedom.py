"""The degrees of freedom of a mixed model's tests, where few groups limit what is known."""

import numpy as np
import pandas as pd

from _modelkit.numerics.compiled import Floats
from _modelkit.results.base import Results
from hetglmm.inference.containment import Containment


class StudentResults(Results):
    """Results in which each test has degrees of freedom of its own."""

    bootstrap_df: pd.Series
    _bootstrap_containment: Containment
    _by_percentiles = False  # With few groups, percentile intervals are too narrow.

    @property
    def use_t(self) -> bool:
        """Whether some tests are Student's, on finite degrees of freedom."""
        return self.replicates is not None

    @property
    def df(self) -> pd.Series:
        """The degrees of freedom of each parameter's test and interval; infinite for a z test.

        For the fixed effects of a linear `GLMM` they are Satterthwaite's. In other families, an
        effect that is learned from the groups has their number less that of such effects, and
        where σ is estimated the others have the rows that are left. After `bootstrap` they are
        `bootstrap_df`.
        """
        return pd.Series(self._each_df, self.params.index, copy=True)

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
        if self.use_t:
            frame = frame.rename(columns={"z": "t", "P>|z|": "P>|t|"})
            frame.insert(3, "df", self.df)
        return frame

    @property
    def _each_df(self) -> Floats:
        if self.replicates is not None:
            return self.bootstrap_df.to_numpy()
        return np.full(len(self.params), np.inf)

    def _df(self, contrast: Floats) -> float:
        if self.replicates is None:
            return np.inf
        p = len(self._bootstrap_containment.root)
        others = self.bootstrap_df[p:][np.atleast_2d(contrast)[:, p:].any(axis=0)]
        return min(self._resample_df, self._bootstrap_containment.df(contrast), *others)
