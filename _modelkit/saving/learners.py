"""The caller's scikit-learn estimator in a file, by skops."""

import copy
import importlib.metadata
import inspect
import io
import json
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Floats
from _modelkit.saving.checks import Refused, Trust, check_children, require

_TREE = "sklearn.tree._tree.Tree"
_BINNED_TREE = "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor"
# Beyond what skops trusts. It leaves out the trees for their indices, which are checked here.
_TRUSTED = {
    _TREE,
    _BINNED_TREE,
    "numpy.dtype",
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
    "sklearn.utils._bunch.Bunch",
}
_FEW_VALUES = 20
_FEED_OTHER_COLUMNS = ("Pipeline", "StackingClassifier")
# Attributes with an entry for each training row, which prediction does and does not need.
_ROWS = ("_fit_X", "support_vectors_", "X_train_", "X_fit_", "X_", "component_indices_")
_TRACES = ("_sample_weight", "oob_decision_function_", "labels_")


class Learner(NamedTuple):
    """Marks an estimator in a record."""

    estimator: Any


def without_rows(estimator: Any, inputs: Floats | None) -> Any:
    """A copy with no trace of single rows, or an error if it predicts from them.

    An unknown estimator is searched for its `inputs`, as rows or as columns, if those are at hand.
    """
    estimator = copy.deepcopy(estimator)
    for part, _ in _parts(estimator):
        fields = getattr(part, "__dict__", {})
        fields.update({name: None for name in _TRACES if name in fields})
        if "bin_thresholds_" in fields:  # A tree has its own thresholds, and needs only the levels.
            kinds = zip(fields["bin_thresholds_"], fields["is_categorical_"], strict=True)
            fields["bin_thresholds_"] = [edges if kept else edges[:0] for edges, kept in kinds]
        if any(name in fields for name in _ROWS) or _is_copy(part, inputs):
            raise ValueError(
                f"{type(estimator).__name__} keeps patients' rows and predicts from them, so the "
                "results cannot do without rows. Use save(path, rows=True), or another learner."
            )
        if inputs is not None and _holds_values(part, inputs):
            raise ValueError(
                f"{type(estimator).__name__} keeps many patients' own values of a covariate, so "
                "the results cannot do without rows. Use save(path, rows=True), or give it at "
                f"most {_most_values(inputs)} quantiles, bins or knots."
            )
    return estimator


def _most_values(inputs: Floats) -> int:
    """So many quantiles have ten patients between them."""
    return max(len(inputs) // 10, _FEW_VALUES)


def _holds_values(part: Any, inputs: Floats) -> bool:
    # Quantiles may be those of a column that an earlier step has transformed.
    if len(getattr(part, "__dict__", {}).get("quantiles_", ())) > _most_values(inputs):
        return True
    if not isinstance(part, np.ndarray) or part.dtype.kind != "f" or part.size <= _FEW_VALUES:
        return False
    values = part.astype(np.float32).ravel()
    copies = (values[np.isin(values, column)] for column in inputs.astype(np.float32).T)
    return any(
        len(copy) > _most_values(inputs) and len(np.unique(copy)) > _FEW_VALUES for copy in copies
    )


def _is_copy(part: Any, inputs: Floats | None) -> bool:
    if inputs is None or not isinstance(part, np.ndarray) or part.dtype.kind != "f":
        return False
    if part.shape[1:] != inputs.shape[1:] or 2 * len(part) < len(inputs):
        return False
    known = {row.tobytes() for row in inputs.astype(np.float32)}
    return all(row.tobytes() in known for row in part.astype(np.float32))


def dump(estimator: Any) -> np.ndarray:
    import skops.io

    return np.frombuffer(skops.io.dumps(estimator), np.uint8)


def load(content: np.ndarray, trust: Trust) -> Any:
    import skops.io

    data = content.tobytes()
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
    is_stored = all(member.compress_type == zipfile.ZIP_STORED for member in members)
    require(is_stored and sum(m.file_size for m in members) <= len(data), "a learner's size")
    needed = skops.io.get_untrusted_types(data=data)
    if unknown := sorted(set(needed) - _TRUSTED - trust.trusted):
        raise Refused(
            "The learner is built from types that a saved file may not use unasked. If you know "
            f"and trust them: load(path, trusted={unknown!r})."
        )
    try:
        estimator = skops.io.loads(data, trusted=needed)
        for part, n_features in _parts(estimator):
            _check_tree(part, n_features)
            _add_new_settings(part)
    except Exception as error:
        saved, installed = _release_of(data), importlib.metadata.version("scikit-learn")
        if saved in (None, installed):
            raise
        raise Refused(
            f"The learner was saved under scikit-learn {saved}, and scikit-learn {installed} "
            f"cannot read it ({type(error).__name__}: {error}). Load it where "
            f"scikit-learn=={saved} is installed, or fit the model again."
        ) from error
    return estimator


def _add_new_settings(part: Any) -> None:
    """A later release may give an estimator more settings, whose defaults keep it as it was."""
    if hasattr(part, "get_params"):
        for name, setting in inspect.signature(type(part)).parameters.items():
            if setting.default is not setting.empty and not hasattr(part, name):
                setattr(part, name, setting.default)


def _release_of(data: bytes) -> str | None:
    """The release of scikit-learn, which each of its estimators notes in its own state."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        schema = json.loads(archive.read("schema.json"))
    states = (part for part, _ in _parts(schema) if isinstance(part, dict))
    noted = (state["_sklearn_version"] for state in states if "_sklearn_version" in state)
    return next((json.loads(node["content"]) for node in noted), None)


def _check_tree(part: Any, n_features: int | None) -> None:
    kind = f"{type(part).__module__}.{type(part).__name__}"
    if kind == _TREE:
        check_children(part.children_left, part.children_right, part.feature, n_features or 0)
    elif kind == _BINNED_TREE:
        nodes = part.nodes
        left = np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.int64))
        check_children(left, nodes["right"], nodes["feature_idx"], n_features or 0)
        sets = nodes["bitset_idx"][nodes["is_categorical"] > 0]
        require((sets < len(part.raw_left_cat_bitsets)).all(), "a tree")


def _parts(value: Any) -> Iterator[tuple[Any, int | None]]:
    """Every object within, with the fewest columns that an estimator around it expects."""
    waiting: list[tuple[Any, int | None]] = [(value, None)]
    seen = set()
    while waiting:
        part, width = waiting.pop()
        if isinstance(part, type) or (id(part), width) in seen:
            continue
        seen.add((id(part), width))
        yield part, width
        fields = getattr(part, "__dict__", {})
        if type(part).__name__ in _FEED_OTHER_COLUMNS:
            width = None
        elif (own := fields.get("n_features_in_")) is not None:
            width = own if width is None else min(width, own)
        inner = list(fields.values())
        if isinstance(part, dict):
            inner += part.values()
        elif isinstance(part, list | tuple | set):
            inner += part
        elif isinstance(part, np.ndarray) and part.dtype == object:
            inner += part.ravel().tolist()
        waiting += [(item, width) for item in inner if not np.isscalar(item)]
