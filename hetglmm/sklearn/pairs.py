"""Pair screening as a transformer."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import TransformerMixin
from sklearn.utils import ClassifierTags, Tags
from sklearn.utils.validation import check_is_fitted
from statsmodels.tools.sm_exceptions import SpecificationWarning

from _modelkit.data.values import listing
from _modelkit.design.table import Table
from hetglmm.design.pairs import screen_pairs
from hetglmm.design.survival import is_survival
from hetglmm.genes.platforms import signature_genes
from hetglmm.sklearn.inputs import SEARCHED, Grouped, ordered_classes, two_classes

_GAPS_ALLOWED = {"ensure_all_finite": "allow-nan"}


class _MarkedArray(np.ndarray):
    """An array that can have `attrs`, as a DataFrame has."""


class TopScoringPairs(TransformerMixin, Grouped):
    """Replace genes by the 0/1 columns of the pairs that `screen_pairs` ranks highest.

    As there, a gene with gaps is left out of screening, with a warning.

    Parameters
    ----------
    top, disjoint, n_jobs
        As in `screen_pairs`.
    group : str, int or False, optional
        As in `GLMMClassifier`. A group column is passed on, as the last column of a DataFrame.
    ordinal : bool
        Whether the classes are ordered, so that there may be more than two.
    levels : list, optional
        Their order, as in `GLMMOrdinalClassifier`. It implies `ordinal`.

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
        ordinal: bool = False,
        levels: Sequence[Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.top, self.disjoint, self.group, self.n_jobs = top, disjoint, group, n_jobs
        self.ordinal, self.levels = ordinal, levels

    @property
    def _is_ordinal(self) -> bool:
        return self.ordinal or self.levels is not None

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Screen the pairs of `X`, on two or ordered classes, or on the `y` of `GLMMSurvival`."""
        # Two columns can only be meant as times and events, and that reader says how to give them.
        has_times = is_survival(y, None) or np.asarray(y).shape[1:] in ((2,), (3,))
        read = self._read_survival if has_times else self._read_fitted
        genes, labels, groups = read(X, y, groups, ensure_min_features=2, **_GAPS_ALLOWED)
        if self._is_ordinal and not has_times:
            y = pd.Categorical(ordered_classes(y, labels, self.levels)[1], ordered=True)
        else:
            y = labels if has_times else two_classes(labels)[1]
        study = np.zeros(len(y)) if groups is None else groups
        settings = self.top, self.disjoint
        self.pairs_ = screen_pairs(genes, y, study, *settings, n_jobs=self.n_jobs, progress=False)
        self._passed = [groups.name] if self._has_column else []
        return self

    def fit_transform(self, X: Any, y: Any = None, groups: Any = None) -> Any:
        """The pairs of the very rows that chose them, marked so that a penalty charges for that."""
        pairs, searched = self.fit(X, y, groups).transform(X), math.perm(len(self._names), 2)
        if isinstance(pairs, np.ndarray):
            pairs = pairs.view(_MarkedArray)
        pairs.attrs = {SEARCHED: searched}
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
        tags.classifier_tags = ClassifierTags(multi_class=self._is_ordinal)
        return tags
