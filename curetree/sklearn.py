"""A cure model as a scikit-learn estimator, by scikit-survival's conventions."""

import functools
from collections.abc import Collection
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from _modelkit.data.containers import as_dataframe, as_pandas
from _modelkit.estimators import StepFunction, concordance, events_and_times
from _modelkit.numerics.compiled import Floats
from curetree.design.formula import parse
from curetree.design.incidences import INCIDENCES
from curetree.design.latencies import LATENCIES
from curetree.inference.prediction import Query
from curetree.inference.request import Request, read
from curetree.likelihood.parts import CureFit, Parts
from curetree.model import MixtureCure

_OUTCOME = "Surv(_time, _event)"
_GROUPS = "groups"
_RISK_TIMES = 100


class MixtureCureEstimator(BaseEstimator):
    """A mixture cure model for `Pipeline`, `GridSearchCV` and `cross_val_score`.

    Parameters
    ----------
    incidence, latency : str
        The two parts of a formula, in which `.` stands for all columns of `X`, as in
        `"tree(., max_leaves=8)"` and `"weibull(age)"`. A kind alone, such as `"tree"`, takes all
        columns. The columns of an array are named `x0`, `x1` and so on. Random effects are by a
        column of `X` or by the `groups` that `fit` is given, as in `"logit(., (1 | groups))"`.
    tail : {"auto", "zero", "power"}, optional
        As in `MixtureCure.from_formula`.
    mixture : bool
    background : str or LifeTable, optional
        As there too, with the columns that it names in `X`.
    random_state : int or numpy.random.Generator, optional
        For the incidences that use random numbers.

    Attributes
    ----------
    results_ : MixtureCureResults
    unique_times_ : ndarray
        The event times.
    n_features_in_, feature_names_in_
        As in scikit-learn.

    Examples
    --------
    >>> import curetree
    >>> bmt = curetree.datasets.load_bmt()
    >>> y = bmt.assign(d=bmt.d == 1)[["d", "t"]].to_records(index=False)
    >>> model = curetree.sklearn.MixtureCureEstimator("logit").fit(bmt[["age", "mtx"]], y)
    >>> model.predict_cure_probability(bmt[["age", "mtx"]]).shape
    (137,)
    """

    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self,
        incidence: str = "tree",
        latency: str = "cox",
        *,
        tail: str | None = None,
        mixture: bool = True,
        background: Any = None,
        random_state: Any = None,
    ) -> None:
        self.incidence, self.latency = incidence, latency
        self.tail, self.random_state = tail, random_state
        self.mixture, self.background = mixture, background

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Fit to complete covariates.

        Parameters
        ----------
        X : DataFrame or array_like
        y : structured array
            Its first field is True for an event, and its second is the time.
        groups : array_like, optional
            Each row's centre. Without random effects, the errors of `results_` are by these.
        sample_weight : array_like, optional
            As `weights` in `MixtureCure.from_formula`.
        """
        event, time = events_and_times(X, y)
        table = self._table(X, groups, reset=True).assign(_time=time, _event=event)
        parts = _written(self.incidence, INCIDENCES), _written(self.latency, LATENCIES)
        formula = f"{_OUTCOME} ~ {parts[0]} | {parts[1]}"
        if groups is None and _GROUPS not in table and _GROUPS in parse(formula, {}).centre:
            raise ValueError(
                "The random effects are by groups, but there are none: pass fit(X, y, groups=...), "
                "or name a column of X in the bars. GridSearchCV and its like pass groups on only "
                "after sklearn.set_config(enable_metadata_routing=True)."
            )
        cluster = None if groups is None else _GROUPS
        options: dict[str, Any] = {"tail": self.tail, "mixture": self.mixture, "cluster": cluster}
        options["weights"] = None if sample_weight is None else np.asarray(sample_weight)
        model = MixtureCure.from_formula(
            formula, table, missing="raise", background=self.background, eval_env={}, **options
        )
        self.results_ = model.fit(rng=self.random_state)
        self.unique_times_ = np.unique(time[event])
        self._risk_times = np.quantile(time[event], np.linspace(0, 1, _RISK_TIMES), method="lower")
        return self

    def predict(self, X: Any, groups: Any = None) -> Floats:
        """A risk score: the probability of an event by each event time, averaged over those times.

        It is higher for patients who are less often cured, or whose events come sooner. A row
        without a fitted centre, in `groups` or in `X`, is averaged over new ones.
        """
        check_is_fitted(self)
        return 1 - self._predict(X, groups, "survival", self._risk_times).mean(axis=1)

    def predict_cure_probability(self, X: Any, groups: Any = None) -> Floats:
        """The probability of being cured."""
        return self._predict(X, groups, "cure")[:, 0]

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

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Harrell's concordance of `predict` with the observed times."""
        return concordance(*events_and_times(X, y), self.predict(X), sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def _table(self, X: Any, groups: Any, reset: bool) -> pd.DataFrame:
        """A table keeps its types, so that its categorical columns stay so."""
        X = as_pandas(X)
        is_table = hasattr(X, "columns")
        X = validate_data(self, X, reset=reset, skip_check_array=is_table)
        table = as_dataframe(X) if is_table else pd.DataFrame(X)
        names = getattr(self, "feature_names_in_", [f"x{j}" for j in range(self.n_features_in_)])
        table = table.set_axis(list(names), axis=1)
        if groups is None:
            return table
        if _GROUPS in table:
            raise ValueError("X has a column named 'groups', and groups= is given too. Rename it.")
        check_consistent_length(table, groups := as_pandas(groups))
        return table.assign(groups=pd.Series(groups).array)

    def _query(self, X: Any, groups: Any, which: str, times: Floats | None = None) -> Query:
        check_is_fitted(self)
        request = Request(self._table(X, groups, reset=False), None, which, times, None)
        query = read(self.results_.record.spec, None, request)
        if query.n_rows < len(request.exog):
            raise ValueError("X has missing values (NaN). Impute them first, as in a Pipeline.")
        return query

    def _predict(self, X: Any, groups: Any, which: str, times: Floats | None = None) -> Floats:
        return self._query(X, groups, which, times).put_to(self.results_.record.estimates.parts)

    def _curves(self, X: Any, groups: Any, which: str, return_array: bool) -> np.ndarray:
        check_is_fitted(self)
        if return_array:
            return self._predict(X, groups, which, self.unique_times_)
        query, fit = (
            self._query(X, groups, which, self.unique_times_),
            self.results_.record.estimates.parts,
        )
        each = (functools.partial(_curve, query, fit, row) for row in range(query.n_rows))
        return np.array([StepFunction(self.unique_times_, at, which == "survival") for at in each])


def _curve(query: Query, fit: CureFit | Parts, row: int, times: Floats) -> Floats:
    return query.take(slice(row, row + 1))._replace(times=times).put_to(fit)


def _written(part: str, kinds: Collection[str]) -> str:
    return f"{part}(.)" if part in kinds else part
