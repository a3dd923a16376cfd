"""How a function with R's name takes its arguments, and the vectors that it works on."""

import functools
import inspect
import keyword
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from _modelkit import limits
from _modelkit.data.containers import unlabelled
from _modelkit.data.values import is_missing, is_text, listing
from _modelkit.numerics.compiled import Bools, Floats

Learned = dict[str, Any]
_LONGEST = 1_000_000


class Factor(NamedTuple):
    """Values that the formula declared categorical."""

    values: Any
    contrast: Any = None
    levels: Sequence[Any] | None = None
    collated: bool = False  # whether text without `levels` sorts as in R
    ordered: bool = False


class Function:
    """Matches arguments as R does: by name, then by the start of a name, then by position.

    A body whose first parameter is `state` fills that on the fitted rows, and gets it back on new
    ones. Names of state are saved, and so keep their meaning for good.
    """

    def __init__(self, body: Callable[..., Any], rowwise: bool = True) -> None:
        self.body, self.rowwise = body, rowwise

    @functools.cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.body).parameters

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self.run({}, args, keywords)

    def run(self, state: Learned, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """A value for each row comes back as a Series, whose methods a formula may call."""
        is_column = any(isinstance(a, pd.Series | Factor) for a in (*args, *keywords.values()))
        leading = [state] if "state" in self._parameters else []
        args, keywords = self._matched(args, keywords)
        value = self.body(*leading, *args, **keywords)
        if isinstance(value, np.ndarray) and value.ndim == 0:
            return value[()]
        is_vector = isinstance(value, np.ndarray | pd.Categorical) and value.ndim == 1
        return pd.Series(value, copy=False) if self.rowwise and is_column and is_vector else value

    def _matched(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        kinds = {name: parameter.kind for name, parameter in self._parameters.items()}
        kinds.pop("state", None)
        places = [n for n, kind in kinds.items() if kind == inspect.Parameter.POSITIONAL_OR_KEYWORD]
        takes_any = inspect.Parameter.VAR_KEYWORD in kinds.values()
        matched = {}
        for name, value in keywords.items():
            starts = [p for p in places if p.startswith(name) and p not in keywords]
            if name not in kinds and len(starts) != 1 and not takes_any:
                offered = listing((n.strip("_").replace("_", ".") for n in kinds), 9)
                raise TypeError(f"It has no argument {name!r}, only {offered}.")
            matched[starts[0] if name not in kinds and len(starts) == 1 else name] = value
        if inspect.Parameter.VAR_POSITIONAL in kinds.values():
            return args, matched
        free = [name for name in places if name not in matched]
        if len(args) > len(free):
            raise TypeError(f"It takes at most {len(places)} arguments.")
        return (), dict(zip(free, args, strict=False)) | matched


def whole(body: Callable[..., Any]) -> Function:
    """A function whose value is a summary or a setting, not one value for each row."""
    return Function(body, rowwise=False)


def python_name(name: str) -> str:
    """`na.rm` as `na_rm`, and `from` as `from_`."""
    return name.replace(".", "_") + "_" * keyword.iskeyword(name)


def vector(x: Any) -> pd.Series:
    """Any one column, or a constant, as a Series. A factor gives its labels."""
    x = x.values if isinstance(x, Factor) else x
    if isinstance(x, pd.Series):
        return x
    if isinstance(x, set | frozenset | range | dict):
        check_length(len(x))
        x = list(x)
    if np.ndim(x) > 1:
        if np.shape(x)[1:] != (1,):
            raise ValueError(f"It takes one column, not {np.shape(x)[1]}.")
        x = np.asarray(x)[:, 0]
    return pd.Series([x] if np.ndim(x) == 0 else x)


def labels_for(x: Any, given: Any) -> pd.Series:
    """`given` as labels of `x`. R calls the levels of a condition "TRUE" and "FALSE"."""
    labels = vector(given)
    if vector(x).dtype.kind != "b":
        return labels
    return pd.Series([{"TRUE": True, "FALSE": False}.get(label, label) for label in labels])


def name_of(x: Any) -> str:
    """What a message calls a vector."""
    return str(vector(x).name or "the variable")


def absent(x: pd.Series) -> Bools:
    """Which values are R's NA."""
    return is_missing(unlabelled(x))


def numbers(x: Any) -> Floats:
    """Floats of the same shape, with NaN for NA. Conditions are 0 and 1, and durations days."""
    if isinstance(x, Factor):
        raise TypeError("It takes numbers, not a factor.")
    if not isinstance(x, pd.Series):
        return np.asarray(vector(x) if isinstance(x, range) else x, dtype=float)
    if x.dtype.kind == "m":
        x = x / pd.Timedelta(days=1)
    elif x.dtype.kind == "M" or (is_text(x) and any(isinstance(v, str) for v in x.unique())):
        raise TypeError(f"It takes numbers, not {listing(x.unique(), 3)}. Use as.numeric().")
    return x.to_numpy(dtype=float, na_value=np.nan)


def column(x: Any) -> Floats:
    """`numbers`, as one column."""
    return numbers(x if isinstance(x, Factor) else vector(x))


def check_length(length: float) -> int:
    """Refuse a vast vector before it is written out."""
    limits.refuse_over(_LONGEST, int(length), "values in a vector", "Make it a column.")
    return int(length)


def count(value: Any, name: str, least: int) -> int:
    """A setting that is a whole number, which R writes as 3 or as 3.0."""
    number = np.asarray(value, dtype=float)
    if number.size != 1 or not (number.item().is_integer() and number.item() >= least):
        raise ValueError(f"{name} must be a whole number of at least {least}.")
    return int(number.item())
