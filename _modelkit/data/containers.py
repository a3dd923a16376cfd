"""Tables and columns of polars and Arrow, and lists, as pandas objects with the same values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd


def as_dataframe(data: Any) -> pd.DataFrame:
    """A pandas, polars or Arrow table, a dict of columns, or one row as a dict or Series."""
    if isinstance(data, pd.DataFrame):
        return data
    if isinstance(data, pd.Series):
        return pd.DataFrame([data.to_dict()], index=[0 if data.name is None else data.name])
    if isinstance(data, Mapping):
        if all(not _is_foreign(value) and np.ndim(value) == 0 for value in data.values()):
            return pd.DataFrame([data])
        return pd.DataFrame({name: _exact(values) for name, values in data.items()})
    if _library(data) == "polars" and hasattr(data, "lazy"):
        # Column by column, because polars' own conversion needs pyarrow.
        columns = (data.collect() if hasattr(data, "collect") else data).get_columns()
        return pd.DataFrame({column.name: _from_polars(column) for column in columns})
    if _library(data) == "pyarrow" and hasattr(data, "column_names"):
        return data.to_pandas(types_mapper=pd.ArrowDtype)
    raise TypeError(
        f"The data must be a pandas, polars or Arrow table or a dict of columns, not "
        f"{type(data).__name__}."
    )


def as_pandas(value: Any, index: pd.Index | None = None) -> Any:
    """A table or column of polars or Arrow, on `index` if that fits. Others stay as they are."""
    if not _is_foreign(value):
        return value
    if hasattr(type(value), "schema"):
        converted = as_dataframe(value)
    else:
        converted = pd.Series(_exact(value), name=getattr(value, "name", None) or None)
    fits = index is not None and len(index) == len(converted)
    return converted.set_axis(index) if fits else converted


def all_as_pandas(*arguments: Any) -> list[Any]:
    """`as_pandas` for arguments about the same rows. A dict or a list may hold columns."""

    def members(value: Any) -> Any:
        if isinstance(value, Mapping):
            return value.values()
        return value if _holds_columns(value) else [value]

    labelled = (m for a in arguments for m in members(a) if isinstance(m, pd.Series | pd.DataFrame))
    index = getattr(next(labelled, None), "index", None)

    def converted(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: as_pandas(member, index) for name, member in value.items()}
        if _holds_columns(value):
            return [as_pandas(member, index) for member in value]
        return as_pandas(value, index)

    return list(map(converted, arguments))


def unlabelled(values: Any) -> Any:
    """The array behind a column, or a matrix as floats."""
    if not isinstance(values, pd.Series):
        if np.ndim(values) == 2:
            return pd.DataFrame(values).to_numpy(dtype=float, na_value=np.nan)
        values = pd.Series(_exact(values))
    if isinstance(values.dtype, np.dtype):
        return values.values
    if isinstance(values.dtype, pd.SparseDtype):
        return np.asarray(values)
    if isinstance(values.dtype, pd.ArrowDtype):
        is_coded = hasattr(values.dtype.pyarrow_dtype, "index_type")
        if is_coded or values.dtype.kind in "mM":  # as a Categorical, or as NumPy's times
            return unlabelled(values.array.__arrow_array__().to_pandas(date_as_object=False))
    return values.array


def _library(value: Any) -> str:
    """By name, since neither library need be installed."""
    return type(value).__module__.partition(".")[0]


def _is_foreign(value: Any) -> bool:
    has_rows = hasattr(value, "__len__") or type(value).__name__ == "LazyFrame"
    return has_rows and _library(value) in ("polars", "pyarrow")


def _holds_columns(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and len(value) > 0
    return is_list and (_is_foreign(value[0]) or isinstance(value[0], pd.Series | np.ndarray))


def _exact(values: Any) -> Any:
    """A column in a type that can hold a gap beside large integers, which floats would merge."""
    if _library(values) == "polars":
        return _from_polars(values)
    if _library(values) == "pyarrow":
        return pd.arrays.ArrowExtensionArray(values)
    if isinstance(values, list | tuple) and any(type(v) is int and abs(v) > 2**53 for v in values):
        return np.fromiter(values, object, len(values))
    return values


def _from_polars(column: Any) -> Any:
    kind = column.dtype.base_type().__name__
    if kind == "Enum":
        return pd.Categorical(column.to_list(), column.dtype.categories.to_list(), ordered=True)
    if kind == "Categorical":
        return pd.Categorical(column.to_list())
    if column.dtype.is_nested() or kind.endswith("Int128"):
        return np.fromiter(column.to_list(), object, len(column))
    if column.dtype.is_integer() and column.null_count():
        return pd.arrays.IntegerArray(column.fill_null(0).to_numpy(), column.is_null().to_numpy())
    if zone := getattr(column.dtype, "time_zone", None):
        return pd.DatetimeIndex(column.to_numpy(), tz="UTC").tz_convert(zone).array
    return column.to_numpy()
