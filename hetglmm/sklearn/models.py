"""Mixed models as a classifier and a regressor."""

import dataclasses
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags

from _modelkit.arguments import check_choice
from _modelkit.numerics.compiled import Floats
from hetglmm.design.model import respecified
from hetglmm.penalized import PenalizedGLMM
from hetglmm.sklearn.inputs import SEARCHED, Grouped, two_classes
from hetglmm.unpenalized import GLMM


class MixedEstimator(Grouped):
    """What the classifiers, the regressor and the Cox model share."""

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
        self, table: pd.DataFrame, y: Floats, groups: Any, family: Any, searched: int = 0
    ) -> Self:
        exog = with_intercept(table)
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
        return self.results_.predict(with_intercept(table), groups=groups).to_numpy(copy=True)


def with_intercept(table: pd.DataFrame) -> pd.DataFrame:
    return pd.concat([pd.Series(1.0, table.index, name="Intercept"), table], axis=1)


def most_probable(probabilities: Floats) -> np.ndarray:
    """Each row's column."""
    if np.isnan(probabilities).any():
        raise ValueError(
            "Some rows of X have no class, since they break a relation that held between its "
            "columns in the fit. Drop the constant or collinear columns, or use a penalty."
        )
    return probabilities.argmax(axis=1)


class GLMMClassifier(ClassifierMixin, MixedEstimator):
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
        self.classes_, codes = two_classes(y)
        searched = getattr(X, "attrs", {}).get(SEARCHED, 0)
        self._fit(table, codes.astype(float), groups, "binomial", searched)
        self.intercept_, self.coef_ = np.atleast_1d(self.intercept_), np.atleast_2d(self.coef_)
        return self

    def predict_proba(self, X: Any, groups: Any = None) -> Floats:
        """Each class's probability: with a known group's effects, or else averaged over groups."""
        probability = self._mean(X, groups)
        return np.column_stack([1 - probability, probability])

    def predict(self, X: Any, groups: Any = None) -> np.ndarray:
        """The more probable class."""
        chosen = most_probable(self.predict_proba(X, groups))
        return self.classes_[chosen]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags


class GLMMRegressor(RegressorMixin, MixedEstimator):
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
