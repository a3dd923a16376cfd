"""The cumulative link mixed model as a classifier of ordered classes."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags

from _modelkit.numerics.compiled import Floats
from hetglmm.design.response import read_family
from hetglmm.sklearn.inputs import SEARCHED, ordered_classes
from hetglmm.sklearn.models import MixedEstimator, most_probable


class GLMMOrdinalClassifier(ClassifierMixin, MixedEstimator):
    """A mixed model for ordered classes, by default with selection of its effects.

    The order is that of `levels`, or else of an ordered categorical `y`, or else the sorted one.

    Parameters
    ----------
    penalty, group, random_slopes, cov, l1_ratio, criterion, lam
        As in `GLMMClassifier`.
    link : {"logit", "probit"}
    levels : list, optional
        The classes, lowest first. Give it for text, as some tools hand on `y` as a plain array.

    Attributes
    ----------
    results_ : PenalizedGLMMResults or GLMMResults
        Its levels are the positions in `levels_`.
    coef_ : ndarray
        The fixed effects. A positive one favours the higher classes.
    thresholds_ : ndarray
        Between each of `levels_` and the next.
    levels_ : ndarray
        The classes that were seen, lowest first.
    classes_ : ndarray
        The same, sorted as scikit-learn's metrics expect. `predict_proba` has this order.
    """

    def __init__(
        self,
        penalty: str | None = "auto",
        *,
        link: str = "logit",
        levels: Sequence[Any] | None = None,
        group: str | int | bool | None = None,
        random_slopes: bool = True,
        cov: str = "diagonal",
        l1_ratio: float = 1.0,
        criterion: str | None = None,
        lam: tuple[float, float] | None = None,
    ) -> None:
        self.link, self.levels = link, levels
        super().__init__(
            penalty,
            group=group,
            random_slopes=random_slopes,
            cov=cov,
            l1_ratio=l1_ratio,
            criterion=criterion,
            lam=lam,
        )

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit to complete rows."""
        table, labels, groups = self._read_fitted(X, y, groups)
        self.levels_, codes = ordered_classes(y, labels, self.levels)
        self.classes_ = np.sort(self.levels_)
        searched = getattr(X, "attrs", {}).get(SEARCHED, 0)
        self._fit(table, codes.astype(float), groups, read_family("ordinal", self.link), searched)
        del self.intercept_
        self.thresholds_ = np.array(self.results_.record.effects.extras)
        return self

    def predict_proba(self, X: Any, groups: Any = None) -> Floats:
        """Each class's probability: with a known group's effects, or else averaged over groups."""
        return self._mean(X, groups)[:, np.argsort(self.levels_)]

    def predict(self, X: Any, groups: Any = None) -> np.ndarray:
        """The most probable class."""
        chosen = most_probable(self.predict_proba(X, groups))
        return self.classes_[chosen]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True  # on classes that have no order
        return tags
