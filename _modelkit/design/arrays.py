"""Intake for models built from arrays rather than a formula."""

from typing import Any

import numpy as np
import pandas as pd

from _modelkit.data.containers import as_pandas, unlabelled
from _modelkit.data.values import listing
from _modelkit.design.table import Table
from _modelkit.numerics.compiled import Floats


def named_matrix(values: Any, argument: str, prefix: str) -> tuple[Floats, list[str]]:
    """A copy as floats, with NaN kept, and column names: a table's own, or `const`, `x1`, `x2`."""
    values = as_pandas(values)
    if isinstance(values, pd.Series):
        values = values.to_frame(prefix + "1" if values.name is None else values.name)
    if isinstance(values, pd.DataFrame):
        times = [name for name, dtype in values.dtypes.items() if dtype.kind in "mM"]
        if times:
            raise ValueError(
                f"{argument} has dates or durations in {listing(times)}; give numbers."
            )
    try:
        if isinstance(values, pd.DataFrame):
            matrix = np.array(values.to_numpy(dtype=float, na_value=np.nan), order="C")
        else:
            matrix = np.array(values, dtype=float, order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{argument} must hold numbers only ({error}). Use from_formula for labels."
        ) from None
    if matrix.ndim not in (1, 2):
        raise ValueError(f"{argument} must have rows and columns, not the shape {matrix.shape}.")
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    if isinstance(values, pd.DataFrame):
        names = [str(name) for name in values.columns]
    else:
        constant = ["const"] if matrix.size and (matrix[:, 0] == 1).all() else []
        names = constant + [f"{prefix}{j + 1}" for j in range(matrix.shape[1] - len(constant))]
    if len(set(names)) < len(names):
        repeated = sorted({name for name in names if names.count(name) > 1})
        raise ValueError(f"{argument} has more than one column named {listing(repeated)}.")
    infinite = np.isinf(matrix)
    if infinite.any():
        rows, columns = np.nonzero(infinite)
        raise ValueError(
            f"{names[columns[0]]!r} in {argument} is infinite in row {rows[0]}. Correct or "
            "remove such rows."
        )
    return matrix, names


def vector_table(vectors: dict[str, Any], index: pd.Index) -> Table:
    """Arguments that hold one value for each row, as the columns of a table."""
    columns = {}
    for name, values in vectors.items():
        if np.ndim(values) == 2:
            if np.shape(values)[1] != 1:
                raise ValueError(f"{name} must be one column, but it is {np.shape(values)[1]}.")
            values = pd.DataFrame(values).iloc[:, 0]
        columns[name] = unlabelled(values)
    return Table(pd.DataFrame(columns, index=index))


def shared_index(**arguments: Any) -> pd.Index:
    """The rows' labels, after checking that all given arguments describe the same rows."""
    given = {name: value for name, value in arguments.items() if value is not None}
    for name, value in given.items():
        if isinstance(value, str) or not hasattr(value, "__len__"):
            raise TypeError(
                f"{name} needs one entry for each row, not {value!r}. For a formula or column "
                "names, use from_formula."
            )
    lengths = {name: len(value) for name, value in given.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"Each argument needs one entry for each row, but their lengths are {lengths}."
        )
    indexes = {n: v.index for n, v in given.items() if isinstance(v, pd.Series | pd.DataFrame)}
    if not indexes:
        return pd.RangeIndex(next(iter(lengths.values())))
    first, *others = indexes
    for name in others:
        if not indexes[name].equals(indexes[first]):
            raise ValueError(f"{first} and {name} have different indexes. Align their rows first.")
    return indexes[first]
