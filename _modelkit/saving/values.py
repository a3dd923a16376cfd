"""Values to JSON and back. What JSON lacks is an object whose `$` names one of a few types."""

import dataclasses
import datetime
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from _modelkit.formula.expression import Expression
from _modelkit.saving import learners, terms
from _modelkit.saving.checks import Trust, require

Record = dict[str, Any]
_NUMERIC = "biufmM"


class Unsavable(TypeError):
    """A value of a type that the format lacks."""


class Encoder:
    """Collects the bytes of arrays while it turns records into JSON."""

    def __init__(self, types: Mapping[str, type]) -> None:
        """`types` are the records that may be written field by field, by their names in a file."""
        self.arrays = bytearray()
        self._records = {cls: (name, _field_names(cls)) for name, cls in types.items()}

    def document(self, record: Record) -> bytes:
        return json.dumps(self.value(record), allow_nan=False, separators=(",", ":")).encode()

    def value(self, value: Any) -> Any:
        if value is None or type(value) in (str, int, bool):
            return value
        if type(value) in self._records:
            kind, names = self._records[type(value)]
            return {"$": kind} | {name: self.value(getattr(value, name)) for name in names}
        if isinstance(value, np.datetime64 | np.timedelta64):
            value = pd.Index([value])[0]
        elif isinstance(value, np.generic):
            value = float(value) if isinstance(value, np.floating) else value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"$": "float", "text": repr(value)}
        if isinstance(value, str | int | float):
            return value
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if isinstance(value, dict) and all(isinstance(k, str) and k != "$" for k in value):
            return {key: self.value(item) for key, item in value.items()}
        kind, fields = self._typed(value)
        return {"$": kind, **self.value(fields)}

    def _typed(self, value: Any) -> tuple[str, Record]:
        match value:
            case np.ndarray() if value.dtype.kind in _NUMERIC:
                return "array", self._array(value)
            case np.ndarray():
                return "labels", {"items": value.ravel().tolist(), "shape": [*value.shape]}
            case Expression():
                return "term", terms.term_record(value, _is_savable)
            case learners.Learner():
                return "learner", {"skops": learners.dump(value.estimator)}
            case tuple() | range():
                return "tuple", {"items": list(value)}
            case set() | frozenset():
                return "set", {"items": sorted(value, key=repr)}
            case dict():
                return "mapping", {"keys": list(value), "items": list(value.values())}
        return _from_pandas(value)

    def _array(self, array: np.ndarray) -> Record:
        # Long doubles differ between machines.
        stored = "<f8" if array.dtype.kind == "f" else array.dtype.newbyteorder("<").str
        start = len(self.arrays)
        self.arrays += array.astype(stored, copy=False).tobytes()
        return {"dtype": stored, "shape": [*array.shape], "start": start}


def _field_names(cls: Any) -> list[str]:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(cls._fields)


def _is_savable(value: Any) -> bool:
    try:
        Encoder({}).value(value)
    except Unsavable:
        return False
    return True


def _from_pandas(value: Any) -> tuple[str, Record]:
    match value:
        case pd.DataFrame():
            columns = [_column(column) for _, column in value.items()]
            return "table", {"index": value.index, "columns": value.columns, "values": columns}
        case pd.Series():
            return "series", {"index": value.index, "name": value.name, "values": _column(value)}
        case pd.Index():
            levels = [_column(value.get_level_values(k)) for k in range(value.nlevels)]
            return "index", {
                "names": [*value.names],
                "levels": levels,
                "is_multi": isinstance(value, pd.MultiIndex),
            }
        case pd.Categorical():
            fields = {"levels": value.categories, "ordered": bool(value.ordered)}
            return "categorical", fields | {"codes": value.codes}
        case pd.api.extensions.ExtensionArray():
            return "labels", {"items": list(value), "shape": [len(value)]}
        case pd.Interval():
            return "interval", {"left": value.left, "right": value.right, "closed": value.closed}
        case pd.Period():
            return "period", {"text": str(value), "frequency": value.freqstr}
        case _ if value is pd.NA or value is pd.NaT:
            return "float", {"text": "nan"}
        case datetime.datetime():
            return "time", {"text": value.isoformat()}
        case datetime.date():
            return "date", {"text": value.isoformat()}
        case datetime.timedelta():
            return "duration", {"nanoseconds": pd.Timedelta(value).value}
    raise Unsavable(
        f"A saved file cannot hold {value!r:.60}, which is a {type(value).__name__}. Make such "
        "labels text or numbers, and fit again."
    )


def _column(values: pd.Series | pd.Index) -> Any:
    return values.to_numpy() if isinstance(values.dtype, np.dtype) else values.array


def decode(document: bytes, arrays: bytes, types: Mapping[str, type], trust: Trust) -> Record:
    """The record that `Encoder` wrote. Nothing is built but `types` and those named here."""
    unread = len(arrays)

    def array(dtype: str, shape: list[int], start: int) -> np.ndarray:
        nonlocal unread
        stored = np.dtype(dtype)
        require(stored.kind in _NUMERIC and min(shape, default=0) >= 0, "an array's type")
        found = np.frombuffer(arrays, stored, math.prod(shape), start)
        unread -= found.nbytes
        require(unread >= 0, "the arrays' size")
        return found.astype(stored.newbyteorder("=")).reshape(shape)

    readers: Mapping[str, Callable[..., Any]] = {
        **_PLAIN_READERS,
        **types,
        "array": array,
        "term": lambda **record: terms.read_term(record, trust),
        "learner": lambda skops: learners.Learner(learners.load(skops, trust)),
    }

    def typed(fields: Record) -> Any:
        return readers[fields.pop("$")](**fields) if "$" in fields else fields

    return json.loads(document, object_hook=typed)


def _index(names: list[Any], levels: list[Any], is_multi: bool = False) -> pd.Index:
    if is_multi or len(levels) > 1:
        return pd.MultiIndex.from_arrays(levels, names=names)
    (labels,) = levels
    is_untyped = labels.dtype == object and len(labels)
    return pd.Index(list(labels) if is_untyped else labels, name=names[0], tupleize_cols=False)


def _table(index: pd.Index, columns: pd.Index, values: list[Any]) -> pd.DataFrame:
    return pd.DataFrame(dict(enumerate(values)), index).set_axis(columns, axis=1)


_PLAIN_READERS: dict[str, Callable[..., Any]] = {
    "float": lambda text: float(text),
    "labels": lambda items, shape: np.fromiter(items, object, len(items)).reshape(shape),
    "tuple": lambda items: tuple(items),
    "set": lambda items: set(items),
    "mapping": lambda keys, items: dict(zip(keys, items, strict=True)),
    "table": _table,
    "series": lambda index, name, values: pd.Series(values, index, name=name),
    "index": _index,
    "categorical": lambda levels, ordered, codes: pd.Categorical.from_codes(codes, levels, ordered),
    "interval": lambda left, right, closed: pd.Interval(left, right, closed),
    "period": lambda text, frequency: pd.Period(text, frequency),
    "time": lambda text: pd.Timestamp(text),
    "date": lambda text: datetime.date.fromisoformat(text),
    "duration": lambda nanoseconds: pd.Timedelta(nanoseconds),
}
