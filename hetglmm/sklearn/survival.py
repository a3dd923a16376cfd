"""A Cox model with random effects as an estimator, by scikit-survival's conventions."""

import functools
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils import Tags

from _modelkit.estimators import StepFunction, concordance, events_and_times
from _modelkit.numerics.compiled import Floats
from hetglmm.inference.curves import Query
from hetglmm.sklearn.inputs import SEARCHED
from hetglmm.sklearn.models import MixedEstimator, with_intercept


class GLMMSurvival(MixedEstimator):
    """A Cox model with random effects, by default with selection of its effects.

    A row of a known group is predicted with that group's effects. For any other row, the risk
    score has the fixed effects alone, and the curves are averaged over groups.

    Parameters
    ----------
    penalty, group, random_slopes, cov, l1_ratio, criterion, lam
        As in `GLMMClassifier`.

    Attributes
    ----------
    results_ : PenalizedGLMMResults or GLMMResults
    coef_ : ndarray
        The fixed effects, as log hazard ratios.
    unique_times_ : ndarray
        The event times.
    """

    __metadata_request__score: ClassVar = {"groups": True}

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit to complete rows.

        Parameters
        ----------
        X : DataFrame or array_like
        y : structured array
            Its first field is True for an event, and its second is the time.
        groups : array_like, optional
        """
        searched = getattr(X, "attrs", {}).get(SEARCHED, 0)
        self._fit(*self._read_survival(X, y, groups), "cox", searched)
        del self.intercept_  # The baseline hazard stands for it.
        self.unique_times_ = self.results_.record.baseline.time.copy()
        return self

    def predict(self, X: Any, groups: Any = None) -> Floats:
        """A risk score: the log relative hazard."""
        return self._mean(X, groups)

    def predict_survival_function(
        self, X: Any, return_array: bool = False, groups: Any = None
    ) -> np.ndarray:
        """A function of time for each row, or with `return_array` its values at `unique_times_`."""
        return self._curves(X, groups, "survival", return_array)

    def predict_cumulative_hazard_function(
        self, X: Any, return_array: bool = False, groups: Any = None
    ) -> np.ndarray:
        """Minus the log of `predict_survival_function`."""
        return self._curves(X, groups, "cumhaz", return_array)

    def score(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> float:
        """Harrell's concordance of `predict` with the observed times, over all pairs of rows."""
        return concordance(*events_and_times(X, y), self.predict(X, groups), sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def _curves(self, X: Any, groups: Any, which: str, return_array: bool) -> np.ndarray:
        table, groups = self._read_new(X, groups)
        times = self.unique_times_ if return_array else self.unique_times_[:1]
        query = Query.of(
            self.results_.record, with_intercept(table), which, times, None, groups=groups
        )
        if return_array:
            return query.answer(query.logs, query.sd)
        each = (functools.partial(_curve, query, row) for row in range(len(table)))
        return np.array([StepFunction(self.unique_times_, at, which == "survival") for at in each])


def _curve(query: Query, row: int, times: Floats) -> Floats:
    own = query.take(np.array([row])).at(times)
    return own.answer(own.logs, own.sd)
