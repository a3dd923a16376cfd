"""R's mathematical functions, summaries and sequences."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from _modelkit.formula.functions.calling import (
    Factor,
    Function,
    Learned,
    check_length,
    column,
    count,
    numbers,
    vector,
    whole,
)
from _modelkit.numerics.compiled import Floats

_DAYS = {"secs": 1 / 86400, "mins": 1 / 1440, "hours": 1 / 24, "days": 1, "weeks": 7}


def power(base: Any, exponent: Any) -> Any:
    """In floats, since integer columns overflow silently; but a setting like 2**3 stays whole."""
    value = np.float_power(base, exponent)
    is_whole = type(base) is int and type(exponent) is int and exponent >= 0
    return base**exponent if is_whole and abs(value) < 2**53 else value


def counted(value: Any) -> Any:
    """Conditions as 0 and 1. To NumPy, True + True is True, and to pandas -True is False."""
    if isinstance(value, Factor):
        raise TypeError("Arithmetic takes numbers, not a factor. Use as.numeric().")
    if not pd.api.types.is_bool_dtype(value):
        return value
    return value.astype(np.int64 if isinstance(value.dtype, np.dtype) else np.float64)


def _elementwise(function: Callable[[Floats], Floats]) -> Function:
    return Function(lambda x: function(numbers(x)))


def _rounding(function: Callable[[Floats], Floats]) -> Function:
    return Function(lambda x: _whole_if_single(function(numbers(x))))


def _whole_if_single(value: Any) -> Any:
    """So that `floor(7 / 2)` can be a count."""
    return int(value) if np.ndim(value) == 0 and abs(value) < 2**53 else value


def _log(x: Any, base: Any = None) -> Floats:
    if base is None:
        return np.log(numbers(x))
    if np.ndim(base) == 0 and base in (2, 10):  # exact at the powers
        return (np.log2 if base == 2 else np.log10)(numbers(x))
    return np.log(numbers(x)) / np.log(numbers(base))


def _round(x: Any, digits: Any = 0, *, decimals: Any = None) -> Floats:
    """To the nearer neighbour as stored. NumPy scales first, and so takes 0.35 up to 0.4."""
    x, places = numbers(x), np.floor(numbers(digits if decimals is None else decimals) + 0.5)
    if not places.any():
        return _whole_if_single(np.rint(x))
    unit = 10.0**places
    steps = np.floor(x * unit)
    below, above = steps / unit, np.ceil(x * unit) / unit
    goes_down = (x - below < above - x) | ((x - below == above - x) & (steps % 2 == 0))
    return np.where(np.abs(x * unit) < 1e15, np.where(goes_down, below, above), x)


def _signif(x: Any, digits: Any = 6) -> Floats:
    x = numbers(x)
    places = max(1, round(digits)) - 1 - np.floor(np.log10(np.abs(x)))
    unit = 10.0 ** np.abs(places)
    rounded = np.where(places > 0, np.rint(x * unit) / unit, np.rint(x / unit) * unit)
    return np.where(np.isfinite(unit), rounded, x)


def _parallel(method: str) -> Function:
    def extreme(*items: Any, na_rm: bool = False) -> Any:
        if any(vector(item).dtype.kind == "M" for item in items if np.ndim(item) < 2):
            return getattr(pd.DataFrame(dict(enumerate(items))), method)(axis=1, skipna=bool(na_rm))
        pairwise = getattr(np, f"f{method}" if na_rm else f"{method}imum")
        return functools.reduce(pairwise, map(numbers, items))

    return Function(extreme)


def _scale(
    state: Learned,
    x: Any,
    center: Any = True,
    scale: Any = True,
    *,
    rescale: Any = None,
    ddof: int = 1,
) -> Floats:
    x, scale = numbers(x), scale if rescale is None else bool(rescale)
    if not state:
        shift = np.nanmean(x, axis=0) * center if _is_flag(center) else numbers(center)
        # Without centring this is a root mean square, not a standard deviation.
        spread = np.sqrt(np.nansum((x - shift) ** 2, axis=0) / ((x == x).sum(axis=0) - ddof))
        divisor = (spread if scale else 1.0) if _is_flag(scale) else numbers(scale)
        if max(np.size(shift), np.size(divisor)) > np.size(spread):
            raise ValueError("center and scale take TRUE, FALSE or one number for each column.")
        state.update(shift=shift, divisor=divisor)
    return (x - state["shift"]) / state["divisor"]


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


def _rank(x: Any, na_last: Any = True, ties_method: str = "average") -> Any:
    return vector(x).rank(method=ties_method)


def in_units(days: Floats, units: str) -> Floats:
    """A duration in days, in another of R's units."""
    if units not in _DAYS:
        raise ValueError(f"units must be one of {', '.join(_DAYS)}.")
    return days / _DAYS[units]


def _difftime(time1: Any, time2: Any, tz: Any = None, units: str = "days") -> Floats:
    return in_units(numbers((time1 - time2) / pd.Timedelta(days=1)), units)


# Summaries skip missing values whatever `na.rm` says, since incomplete rows go first.


def _present(x: Any) -> Floats:
    values = numbers(x).ravel()
    return values[values == values]


def _is_time(x: Any) -> bool:
    return isinstance(x, pd.Series) and x.dtype.kind in "mM"


def _mean(x: Any, trim: float = 0.0, na_rm: bool = False) -> Any:
    if _is_time(x) and not trim:
        return x.mean()
    if trim >= 0.5:
        return _median(x)
    values = _present(x)
    dropped = int(len(values) * trim)
    return np.sort(values)[dropped:-dropped].mean() if dropped > 0 else values.mean()


def _median(x: Any, na_rm: bool = False) -> Any:
    return x.median() if _is_time(x) else np.median(_present(x))


def _variance(x: Any, *, na_rm: bool = False) -> float:
    return float(np.var(_present(x), ddof=1))


def _mad(x: Any, center: Any = None, constant: float = 1.4826, na_rm: bool = False) -> float:
    values = _present(x)
    middle = np.median(values) if center is None else center
    return float(constant * np.median(np.abs(values - middle)))


def _quantile(
    state: Learned,
    x: Any,
    probs: Any = (0, 0.25, 0.5, 0.75, 1),
    na_rm: bool = False,
    names: bool = True,
    type: int = 7,
) -> Any:
    if not state:
        methods = (
            "inverted_cdf averaged_inverted_cdf closest_observation interpolated_inverted_cdf "
            "hazen weibull linear median_unbiased normal_unbiased"
        )
        method: Any = methods.split()[count(type, "type", 1) - 1]
        state["quantiles"] = np.quantile(_present(x), numbers(probs), method=method)
    return state["quantiles"]


def _iqr(x: Any, na_rm: bool = False, type: int = 7) -> float:
    low, high = _quantile({}, x, (0.25, 0.75), type=type)
    return float(high - low)


def _overall(method: str) -> Function:
    """`max`, `min` or `sum` of every value in every argument."""

    def summary(*items: Any, na_rm: bool = False) -> Any:
        return getattr(pd.concat(map(vector, items)), method)()

    return whole(summary)


def _range(state: Learned, *items: Any, na_rm: bool = False) -> Any:
    """Of whole numbers alone this is Python's, as in `levels=range(3)`."""
    if all(isinstance(item, int) for item in items):
        return range(*items)
    if not state:
        values = np.concatenate([_present(item) for item in items])
        state["ends"] = np.array([values.min(), values.max()])
    return state["ends"]


def _combined(*items: Any, **named: Any) -> np.ndarray:
    values: list[Any] = []
    for item in (*items, *named.values()):
        if isinstance(item, np.ndarray | pd.Series | list | range):
            check_length(len(values) + len(item))
            values += list(item)
        elif item is not None:
            values.append(item)
    are_numbers = all(isinstance(value, int | float | np.number | np.bool_) for value in values)
    return np.array(values) if are_numbers else np.fromiter(values, object, len(values))


def _seq(from_: Any = 1, to: Any = None, by: Any = None, length_out: Any = None) -> np.ndarray:
    if length_out is not None:
        size = check_length(count(length_out, "length.out", 0))
        if to is None:
            return from_ + (1 if by is None else by) * np.arange(size)
        return np.linspace(from_, to, size) if by is None else to - by * np.arange(size)[::-1]
    if to is None:
        from_, to = 1, from_
    by = (1 if to >= from_ else -1) if by is None else by
    if not by or (to - from_) / by < 0:
        raise ValueError(f"Steps of {by} do not lead from {from_} to {to}.")
    values = from_ + by * np.arange(check_length((to - from_) / by + 1 + 1e-10))
    return np.clip(values, min(from_, to), max(from_, to))


def _rep(x: Any, times: Any = 1, *, each: Any = 1) -> np.ndarray:
    values, each = _combined(x), count(each, "each", 1)
    check_length(each * numbers(times).sum() * (1 if np.size(times) > 1 else len(values)))
    values = values.repeat(each)
    return values.repeat(times) if np.size(times) > 1 else np.tile(values, count(times, "times", 0))


def _cbind(*items: Any, **named: Any) -> Floats:
    blocks = [numbers(item) for item in (*items, *named.values())]
    rows = max(len(block) for block in blocks if block.ndim)
    return np.column_stack([block if block.ndim else np.full(rows, block) for block in blocks])


def _find_interval(
    x: Any, vec: Any, rightmost_closed: bool = False, all_inside: bool = False, left_open: Any = 0
) -> Floats:
    x, edges = column(x), column(vec)
    if (np.diff(edges) < 0).any():
        raise ValueError("The edges must be sorted.")
    found = edges.searchsorted(x, "left" if left_open else "right")
    if rightmost_closed:
        found = found + (x == edges[0]) if left_open else found - (x == edges[-1])
    return np.where(x == x, found.clip(1, len(edges) - 1) if all_inside else found, np.nan)


def element(values: Any, positions: Any) -> Any:
    """`values[positions]` for the value of one of R's functions, counted from 1."""
    values, positions = np.asarray(values), np.asarray(positions)
    if positions.dtype.kind == "b":
        return values[positions]
    if (positions < 0).all():
        return np.delete(values, -positions.astype(int) - 1)
    return values[_from_one(positions)]


def whole_columns(matrix: Any, positions: Any) -> Any:
    """R's `matrix[, positions]`. What `scale` gives is a matrix there, even of one column."""
    matrix = np.asarray(matrix)
    return matrix.reshape(len(matrix), -1)[:, _from_one(positions)]


def _from_one(positions: Any) -> Any:
    if not (np.asarray(positions) >= 1).all():
        raise ValueError("As in R, these positions count from 1.")
    return np.asarray(positions).astype(int)[()] - 1


_SAME_IN_NUMPY = "exp expm1 log2 log10 log1p sqrt sign sin cos tan sinh cosh tanh"

FUNCTIONS = {
    **{name: _elementwise(getattr(np, name)) for name in _SAME_IN_NUMPY.split()},
    **{
        f"a{name}": _elementwise(getattr(np, f"arc{name}"))
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    "abs": Function(lambda x: abs(counted(x))),
    "log": Function(_log),
    "floor": _rounding(np.floor),
    "ceiling": _rounding(np.ceil),
    "trunc": _rounding(np.trunc),
    "round": Function(_round),
    "signif": Function(_signif),
    "plogis": Function(
        lambda q, location=0, scale=1: special.expit((numbers(q) - location) / scale)
    ),
    "qlogis": Function(lambda p, location=0, scale=1: location + scale * special.logit(numbers(p))),
    "pnorm": Function(lambda q, mean=0, sd=1: special.ndtr((numbers(q) - mean) / sd)),
    "qnorm": Function(lambda p, mean=0, sd=1: mean + sd * special.ndtri(numbers(p))),
    "pmax": _parallel("max"),
    "pmin": _parallel("min"),
    "scale": Function(_scale),
    "rank": Function(_rank),
    "cbind": Function(_cbind),
    "findInterval": Function(_find_interval),
    "difftime": Function(_difftime),
    "as_Date": Function(lambda x, format=None: pd.to_datetime(x, format=format or "ISO8601")),
    "mean": whole(_mean),
    "median": whole(_median),
    "var": whole(_variance),
    "sd": whole(lambda x, na_rm=False: _variance(x) ** 0.5),
    "mad": whole(_mad),
    "IQR": whole(_iqr),
    "quantile": whole(_quantile),
    **{name: _overall(name) for name in ("max", "min", "sum")},
    "length": whole(lambda x: len(vector(x))),
    "range": whole(_range),
    "c": whole(_combined),
    "seq": whole(_seq),
    "rep": whole(_rep),
    "_range": whole(lambda first, last: _seq(first, last)),
}
