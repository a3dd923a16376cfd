"""Pair screening and mixed models as scikit-learn estimators."""

import dataclasses
import math
import warnings
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, TransformerMixin
from sklearn.utils import ClassifierTags, Tags
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data
from statsmodels.tools.sm_exceptions import SpecificationWarning

from _modelkit.arguments import check_choice
from _modelkit.data.containers import as_dataframe, as_pandas, unlabelled
from _modelkit.data.values import is_missing, listing
from _modelkit.design.table import Table
from _modelkit.numerics.compiled import Floats
from hetglmm.design.model import respecified
from hetglmm.design.pairs import screen_pairs
from hetglmm.genes.platforms import signature_genes
from hetglmm.penalized import PenalizedGLMM
from hetglmm.unpenalized import GLMM

_NO_GROUPS = (
    "{} got no groups. Name their column in X, as in group='study'; or pass fit(X, y, groups=...), "
    "which pipelines and cross-validation do only after "
    "sklearn.set_config(enable_metadata_routing=True). To pool all rows, set group=False."
)
_GAPS_ALLOWED = {"ensure_all_finite": "allow-nan"}
_SEARCHED = "pairs screened"


class _Grouped(BaseEstimator):
    """Finds each row's group: in a column of X, or in `groups`."""

    __metadata_request__fit: ClassVar = {"groups": True}
    group: str | int | bool | None

    @property
    def _has_column(self) -> bool:
        return self.group is not None and self.group is not False

    def _read_fitted(self, X: Any, y: Any, groups: Any, **checks: Any) -> tuple[Any, Any, Any]:
        """The predictors as a table, y, and the groups or None."""
        predictors, groups = self._split(X, groups, reset=True)
        # With a group column, the names and count on record stay those of the whole of X.
        recorder = _Recorder() if self._has_column else self
        values, y = validate_data(
            recorder, predictors, as_pandas(y), ensure_min_samples=2, **checks
        )
        names = getattr(recorder, "feature_names_in_", None)
        if groups is None and self.group is not False:
            raise ValueError(_NO_GROUPS.format(type(self).__name__))
        if groups is not None:
            check_consistent_length(values, groups)
            if is_missing(unlabelled(groups)).any():
                raise ValueError("Some rows have no group. Fill it in, or drop those rows.")
        self._names = [f"x{j}" for j in range(values.shape[1])] if names is None else list(names)
        return pd.DataFrame(values, columns=self._names, dtype=float), y, groups

    def _read_new(self, X: Any, groups: Any = None, **checks: Any) -> tuple[pd.DataFrame, Any]:
        check_is_fitted(self)
        predictors, groups = self._split(X, groups, reset=False)
        recorder = _Recorder() if self._has_column else self
        values = validate_data(recorder, predictors, reset=self._has_column, **checks)
        return pd.DataFrame(values, columns=self._names, dtype=float), groups

    def _split(self, X: Any, groups: Any, reset: bool) -> tuple[Any, pd.Series | None]:
        X = as_pandas(X)
        if self._has_column:
            validate_data(self, X, reset=reset, skip_check_array=True)
            table = as_dataframe(X) if hasattr(X, "columns") else pd.DataFrame(X)
            if self.group is True or (isinstance(self.group, str) and self.group not in table):
                raise ValueError(
                    f"group={self.group!r} is no column of X. In a pipeline, every earlier step "
                    "must pass it on: use set_output(transform='pandas')."
                )
            name = self.group if isinstance(self.group, str) else table.columns[self.group]
            X, groups = table.drop(columns=name), table[name]
        if groups is None or self.group is False:
            return X, None
        name = self.group if isinstance(self.group, str) else "group"
        return X, pd.Series(unlabelled(as_pandas(groups)), name=name)


class _Recorder(BaseEstimator):
    """Takes what `validate_data` records about the predictors alone."""


class _MarkedArray(np.ndarray):
    """An array that can have `attrs`, as a DataFrame has."""


def _two_classes(y: Any) -> tuple[np.ndarray, np.ndarray]:
    kind = type_of_target(y, input_name="y", raise_unknown=True)
    if kind != "binary":
        raise ValueError(f"Only binary classification is supported, but y is {kind}.")
    classes, codes = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        raise ValueError("y has only one class, so there is nothing to tell apart.")
    return classes, codes


class TopScoringPairs(TransformerMixin, _Grouped):
    """Replace genes by the 0/1 columns of the pairs that `screen_pairs` ranks highest.

    As there, a gene with gaps is left out of screening, with a warning.

    Parameters
    ----------
    top, disjoint, n_jobs
        As in `screen_pairs`.
    group : str, int or False, optional
        As in `GLMMClassifier`. A group column is passed on, as the last column of a DataFrame.

    Attributes
    ----------
    pairs_ : pandas.DataFrame
        As `screen_pairs` returns it. The columns of an array are named `x0`, `x1` and so on.
    """

    def __init__(
        self,
        top: int = 50,
        disjoint: bool = True,
        *,
        group: str | int | bool | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.top, self.disjoint, self.group, self.n_jobs = top, disjoint, group, n_jobs

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Screen the pairs of the columns of `X`, on a two-valued `y`."""
        genes, y, groups = self._read_fitted(X, y, groups, ensure_min_features=2, **_GAPS_ALLOWED)
        study = np.zeros(len(y)) if groups is None else groups
        settings = self.top, self.disjoint
        self.pairs_ = screen_pairs(
            genes, _two_classes(y)[1], study, *settings, n_jobs=self.n_jobs, progress=False
        )
        self._passed = [groups.name] if self._has_column else []
        return self

    def fit_transform(self, X: Any, y: Any = None, groups: Any = None) -> Any:
        """The pairs of the very rows that chose them, marked so that a penalty charges for that."""
        pairs, searched = self.fit(X, y, groups).transform(X), math.perm(len(self._names), 2)
        if isinstance(pairs, np.ndarray):
            pairs = pairs.view(_MarkedArray)
        pairs.attrs = {_SEARCHED: searched}
        return pairs

    def transform(self, X: Any) -> Any:
        """1 where the first gene of a pair is above the second, 0 if not, and NaN at a gap."""
        genes, groups = self._read_new(X, **_GAPS_ALLOWED)
        remedy = "Leave those genes out of X, and fit again."
        genes = signature_genes(
            Table(genes), {*self.pairs_["first"], *self.pairs_["second"]}, remedy
        )
        if gappy := list(genes.columns[genes.isna().any()]):
            warnings.warn(
                f"Some rows lack {listing(gappy)}, so their pairs are NaN. If the next step takes "
                "no NaN, leave those genes out of X, and fit again.",
                SpecificationWarning,
                stacklevel=2,
            )
        first, second = (genes[self.pairs_[side]].to_numpy() for side in ("first", "second"))
        indicators = np.where(np.isnan(first) | np.isnan(second), np.nan, first > second)
        if groups is None:
            return indicators
        index = X.index if isinstance(X, pd.DataFrame) else None
        table = pd.DataFrame(indicators, index, list(self.pairs_.index))
        return table.assign(**{groups.name: groups.to_numpy()})

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The pairs' names, such as `KRT5>GATA6`, and then any group column."""
        check_is_fitted(self)
        names = list(self.pairs_.index)
        if input_features is not None:
            known = list(getattr(self, "feature_names_in_", input_features))
            if list(input_features) != known or len(known) != self.n_features_in_:
                raise ValueError("input_features is not equal to the features seen in fit.")
            if not hasattr(self, "feature_names_in_"):
                if isinstance(self.group, int) and self._has_column:
                    del known[self.group]
                given = pd.Series(known, self._names)
                names = list(
                    self.pairs_["first"].map(given) + ">" + self.pairs_["second"].map(given)
                )
        return np.array([*names, *self._passed], dtype=object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.allow_nan = True
        tags.classifier_tags = ClassifierTags(multi_class=False)
        return tags


class _MixedEstimator(_Grouped):
    """What the classifier and the regressor share."""

    def __init__(
        self,
        penalty: str | None = "auto",
        *,
        group: str | int | bool | None = None,
        random_slopes: bool = True,
        cov: str = "diagonal",
        l1_ratio: float = 1.0,
        criterion: str | None = None,
        lam: tuple[float, float] | None = None,
    ) -> None:
        self.penalty, self.group, self.random_slopes = penalty, group, random_slopes
        self.cov, self.l1_ratio, self.criterion, self.lam = cov, l1_ratio, criterion, lam

    def _fit(
        self, table: pd.DataFrame, y: Floats, groups: Any, family: str, searched: int = 0
    ) -> Self:
        exog = _with_intercept(table)
        exog_re = exog if self.random_slopes and groups is not None else None
        rows = y, exog, groups, exog_re, family
        self.results_: Any
        if self.penalty is None:
            check_choice("cov", self.cov, ("diagonal", "unstructured"))
            self.results_ = GLMM(*rows, independent=self.cov == "diagonal").fit()
        else:
            model = PenalizedGLMM(*rows, penalty=self.penalty, cov=self.cov, l1_ratio=self.l1_ratio)
            options = dataclasses.replace(model.spec.options, screened_elsewhere=searched)
            model = respecified(model, dataclasses.replace(model.spec, options=options))
            tuning: dict[str, Any] = {} if self.criterion is None else {"criterion": self.criterion}
            self.results_ = model.fit(lam=self.lam, **tuning)
        effects = self.results_.fe_params.reindex(exog.columns, fill_value=0.0).to_numpy()
        self.intercept_, self.coef_ = effects[0], effects[1:]
        return self

    def _mean(self, X: Any, groups: Any) -> Floats:
        table, groups = self._read_new(X, groups)
        return self.results_.predict(_with_intercept(table), groups=groups).to_numpy(copy=True)


def _with_intercept(table: pd.DataFrame) -> pd.DataFrame:
    return pd.concat([pd.Series(1.0, table.index, name="Intercept"), table], axis=1)


class GLMMClassifier(ClassifierMixin, _MixedEstimator):
    """A logistic mixed model for two classes, by default with selection of its effects.

    Parameters
    ----------
    penalty : {"auto", "mcp", "scad", "lasso", "ridge"} or None
        None fits a `GLMM`, and the others a `PenalizedGLMM`.
    group : str, int or False, optional
        The name or position of the column of `X` that holds the groups. By default they come from
        ``fit(X, y, groups)``, and it is an error if none arrive. False pools all rows on purpose.
    random_slopes : bool
        Whether every effect may vary between groups, or only the intercept.
    cov, l1_ratio, criterion, lam
        As in `PenalizedGLMM` and its `fit`.

    Attributes
    ----------
    results_ : PenalizedGLMMResults or GLMMResults
    coef_, intercept_ : ndarray
        The fixed effects, shaped as in scikit-learn's linear models.
    classes_ : ndarray
    """

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit to complete rows."""
        table, y, groups = self._read_fitted(X, y, groups)
        self.classes_, codes = _two_classes(y)
        searched = getattr(X, "attrs", {}).get(_SEARCHED, 0)
        self._fit(table, codes.astype(float), groups, "binomial", searched)
        self.intercept_, self.coef_ = np.atleast_1d(self.intercept_), np.atleast_2d(self.coef_)
        return self

    def predict_proba(self, X: Any, groups: Any = None) -> Floats:
        """Each class's probability: with a known group's effects, or else averaged over groups."""
        probability = self._mean(X, groups)
        return np.column_stack([1 - probability, probability])

    def predict(self, X: Any, groups: Any = None) -> np.ndarray:
        """The more probable class."""
        probabilities = self.predict_proba(X, groups)
        if np.isnan(probabilities).any():
            raise ValueError(
                "Some rows of X have no class, since they break a relation that held between its "
                "columns in the fit. Drop the constant or collinear columns, or use a penalty."
            )
        return self.classes_[probabilities.argmax(axis=1)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags


class GLMMRegressor(RegressorMixin, _MixedEstimator):
    """A Gaussian or Poisson mixed model, by default with selection of its effects.

    Parameters
    ----------
    penalty, group, random_slopes, cov, l1_ratio, criterion, lam
        As in `GLMMClassifier`.
    family : {"gaussian", "poisson"}

    Attributes
    ----------
    results_, coef_, intercept_
        As in `GLMMClassifier`.
    """

    def __init__(
        self,
        penalty: str | None = "auto",
        *,
        family: str = "gaussian",
        group: str | int | bool | None = None,
        random_slopes: bool = True,
        cov: str = "diagonal",
        l1_ratio: float = 1.0,
        criterion: str | None = None,
        lam: tuple[float, float] | None = None,
    ) -> None:
        self.family = family
        tuning: dict[str, Any] = {"l1_ratio": l1_ratio, "criterion": criterion, "lam": lam}
        super().__init__(penalty, group=group, random_slopes=random_slopes, cov=cov, **tuning)

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit to complete rows."""
        return self._fit(*self._read_fitted(X, y, groups, y_numeric=True), self.family)

    def predict(self, X: Any, groups: Any = None) -> Floats:
        """The mean response: with a known group's effects, or else averaged over groups."""
        return self._mean(X, groups)
