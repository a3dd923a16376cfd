"""How the estimators read X, y and the groups."""

import warnings
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data
from statsmodels.tools.sm_exceptions import SpecificationWarning

from _modelkit.data.containers import as_dataframe, as_pandas, unlabelled
from _modelkit.data.values import is_missing, listing
from _modelkit.estimators import events_and_times

_NO_GROUPS = (
    "{} got no groups. Name their column in X, as in group='study'; or pass fit(X, y, groups=...), "
    "which pipelines and cross-validation do only after "
    "sklearn.set_config(enable_metadata_routing=True). To pool all rows, set group=False."
)
_RENUMBERED = (
    "cross_val_predict, voting and stacking renumber the classes in sorted order before any "
    "estimator sees them. Give those tools numbers that rise with the classes, as y.cat.codes do."
)
SEARCHED = "pairs screened"  # in the `attrs` of columns that screening chose


class Grouped(BaseEstimator):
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

    def _read_survival(self, X: Any, y: Any, groups: Any, **checks: Any) -> tuple[Any, Any, Any]:
        """The same for scikit-survival's `y`."""
        table, _, groups = self._read_fitted(X, events_and_times(X, y)[1], groups, **checks)
        return table, y, groups


class _Recorder(BaseEstimator):
    """Takes what `validate_data` records about the predictors alone."""


def two_classes(y: Any) -> tuple[np.ndarray, np.ndarray]:
    kind = type_of_target(y, input_name="y", raise_unknown=True)
    if kind != "binary":
        raise ValueError(f"Only binary classification is supported, but y is {kind}.")
    return _sorted_classes(y)


def ordered_classes(given: Any, y: Any, levels: Any) -> tuple[np.ndarray, np.ndarray]:
    """The classes in `y`, lowest first, and each row's place. `given` is `y` as it came."""
    check_classification_targets(y)
    classes, codes = _sorted_classes(y)
    dtype = getattr(as_pandas(given), "dtype", None)
    if levels is None and isinstance(dtype, pd.CategoricalDtype) and dtype.ordered:
        levels = dtype.categories
        if levels[levels.isin(classes)].tolist() != classes.tolist():
            warnings.warn(
                f"This fit keeps the order of y, but {_RENUMBERED} For other uses, levels=[...] "
                "ends this warning.",
                SpecificationWarning,
                stacklevel=3,
            )
    if levels is None:
        if len(classes) > 2 and isinstance(classes[0], str):
            warnings.warn(
                f"The classes have no order, so the alphabet's is used: {listing(classes)}. Give "
                "levels=[...], lowest first.",
                SpecificationWarning,
                stacklevel=3,
            )
        return classes, codes
    if not pd.api.types.is_list_like(levels) or not (known := pd.Index(levels)).is_unique:
        raise ValueError(f"levels must list each class once, lowest first, not {levels!r}.")
    if ((places := known.get_indexer(classes)) < 0).any():
        raise ValueError(
            f"y has {listing(classes[places < 0])}, which levels= must list too."
            + f" Note that {_RENUMBERED}" * (classes.dtype.kind in "iu")
        )
    order = np.argsort(places)
    return classes[order], np.argsort(order)[codes]


def _sorted_classes(y: Any) -> tuple[np.ndarray, np.ndarray]:
    classes, codes = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        raise ValueError("y has only one class, so there is nothing to tell apart.")
    return classes, codes
