"""The values of one column: what counts as missing, plain types, and levels."""

import difflib
import functools
import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from _modelkit.numerics.compiled import Bools, Floats, Ints, floats, ints

# A NumPy array of numbers, booleans, times or text, or a pandas Categorical.
Values = Any

_NUMBER_LIKE = re.compile(r"\s*[-+−]?[$€£]?(\d[\d.,'’\s]*|[.,]\d+)([eE][-+]?\d+)?[\s%€]*")
_PLAIN_NUMBER = re.compile(r"-?[0-9]*\.?[0-9]+")
MISSING_MARKS = {".", "-", "--", "–", "—", "?", "na", "n/a", "n.a.", "<na>", "nan", "nd", "n.d."}
MISSING_MARKS |= {"null", "none", "missing"}
_FAILED_CELLS = {"#div/0!", "#n/a", "#name?", "#null!", "#num!", "#ref!", "#spill!", "#value!"}
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))
_PLAIN_TYPES = {
    "boolean": bool,
    "integer": np.int64,
    "floating": np.float64,
    "mixed-integer-float": np.float64,
    "decimal": np.float64,
    "empty": np.float64,
}


class Text(np.ndarray):
    """An array of strings that is hashed only once. Nothing may write to it."""

    @functools.cached_property
    def coded(self) -> tuple[Ints, list[str]]:
        """Each row's position among the distinct strings, or -1; and those strings."""
        return _factorized(np.asarray(self))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from text is a plain array."""
        return array[()] if return_scalar else np.asarray(array)


def read_text(values: Any) -> Any:
    """A column of strings as `Text`, with NaN where one is absent. Others stay as they are."""
    if isinstance(values, Text):
        return values
    if not isinstance(values.dtype, pd.StringDtype):
        is_objects = isinstance(values, np.ndarray) and values.dtype.kind == "O"
        holds_text = is_objects and pd.api.types.infer_dtype(values) == "string"
        return values.copy().view(Text) if holds_text else values
    codes, distinct = values.factorize()
    levels = np.asarray(distinct, dtype=object).tolist()
    text = np.array([*levels, np.nan], dtype=object).take(codes).view(Text)
    text.coded = ints(codes), levels
    return text


def _factorized(values: Any) -> tuple[Ints, list[Any]]:
    if isinstance(values, Text):
        return values.coded
    codes, levels = pd.factorize(values)
    return ints(codes), list(levels)


def listing(items: Iterable[Any], most: int = 6) -> str:
    """`'a', 'b' and 3 more`, for messages."""
    shown = [repr(plain_level(item)) for item in items]
    if len(shown) > most:
        return f"{', '.join(shown[:most])} and {len(shown) - most} more"
    return ", ".join(shown)


def did_you_mean(name: str, names: Iterable[str]) -> str:
    """A question that offers the nearest of `names`, if any is near."""
    by_folded = {own.strip().casefold(): own for own in names}
    near = difflib.get_close_matches(name.strip().casefold(), by_folded, n=1)
    return f"Did you mean {by_folded[near[0]]!r}?" if near else ""


def is_missing(values: Any) -> Bools:
    """Which rows are NaN, None or blank text, as an empty spreadsheet cell is."""
    if isinstance(values, np.ndarray) and values.dtype.kind != "O":
        absent = values != values  # NaN and NaT
        return absent.any(axis=1) if absent.ndim == 2 else absent
    codes, levels = _factorized(values)
    if isinstance(values, Text) and all(map(str.strip, levels)):
        return codes < 0
    # Arrow floats can hold NaN beside their own null, so the levels are checked too.
    blank = [not level.strip() if isinstance(level, str) else level != level for level in levels]
    return np.array([*blank, True])[codes]


def plain_values(values: Any) -> Values:
    """Nullable, Arrow, narrow and object columns as the few types that other code meets."""
    if isinstance(values, pd.Categorical):
        return values.remove_unused_categories()
    if isinstance(values, Text) and values.coded[1]:
        return values
    kind = values.dtype.kind
    if kind in "mM" or (type(values) is np.ndarray and values.dtype in (np.float64, np.int64)):
        return values
    if kind in "bif" or (kind == "u" and values.dtype.itemsize < 8):
        wanted = np.float64 if pd.isna(values).any() else {"b": bool, "f": np.float64}.get(kind)
        return np.asarray(values, dtype=wanted or np.int64)
    objects = np.asarray(values, dtype=object)
    held = pd.api.types.infer_dtype(objects)
    if held in _PLAIN_TYPES:
        series = pd.Series(objects, dtype=object)
        if series.hasnans:
            return series.to_numpy(np.float64, na_value=np.nan)
        # Databases give identifiers as decimals, which floats would merge.
        if held == "decimal" and all(n.is_finite() and n == n.to_integral() for n in objects):
            held, series = "integer", pd.Series(objects := np.frompyfunc(int, 1, 1)(objects))
        try:
            return series.to_numpy(_PLAIN_TYPES[held])
        except OverflowError:
            return objects
    if held in ("timedelta", "timedelta64"):
        return pd.to_timedelta(objects).array
    if held in ("date", "datetime", "datetime64"):
        return pd.to_datetime(objects).array
    if held.startswith("mixed"):
        texts = np.array([str(plain_level(value)) for value in objects], dtype=object)
        return np.where(pd.isna(objects), np.nan, texts)
    return objects


def is_text(values: Values) -> bool:
    """Whether these are labels (text or a Categorical) rather than numbers, booleans or times."""
    return values.dtype.kind == "O"


def as_numbers(values: Values, name: str, index: pd.Index) -> Floats:
    """Finite floats, or an error that says why not. Durations count in days."""
    if values.dtype.kind == "M":
        raise ValueError(
            f"{name!r} holds dates, not numbers. Subtract a start date to get a duration."
        )
    if values.dtype.kind == "m":
        values = pd.Series(values).astype("timedelta64[us]") / pd.Timedelta(days=1)
    elif is_text(values):
        levels = list(pd.unique(values))
        refuse_numbers_as_text(levels, name)
        if any(not isinstance(plain_level(level), int | float) for level in levels):
            raise ValueError(f"{name!r} must hold numbers, but holds {listing(levels)}.")
    numbers = floats(values)
    if not np.isfinite(numbers).all():
        bad = ~np.isfinite(numbers).reshape(len(numbers), -1).all(axis=1)
        what = "infinite" if np.isinf(numbers).any() else "undefined (NaN)"
        raise ValueError(
            f"{name!r} is {what} in rows {listing(index[bad])}. Correct or remove those rows."
        )
    return numbers


def plain_level(level: Any) -> Hashable:
    """A Python scalar, with 1.0 as 1, so that a label does not depend on its column's type."""
    if isinstance(level, np.datetime64 | np.timedelta64):  # In nanoseconds, item() is an integer.
        return pd.Index([level])[0]
    if isinstance(level, np.generic):
        level = level.item()
    if not isinstance(level, float):
        return level
    if level.is_integer():
        return int(level)
    narrow = np.float32(level)  # 0.1 stored in 32 bits reads back as 0.10000000149
    return float(str(narrow)) if float(narrow) == level else level


def find_levels(values: Values) -> tuple[Ints, tuple[Hashable, ...]]:
    """Codes, and the levels present: in a Categorical's own order, and otherwise sorted."""
    if isinstance(values, Text):
        codes, texts = values.coded
        order = sorted(range(len(texts)), key=texts.__getitem__)
        ranks = np.empty(len(texts) + 1, dtype=np.int64)
        ranks[order], ranks[-1] = np.arange(len(texts)), -1
        return ranks.take(codes), tuple([str(texts[k]) for k in order])
    if isinstance(values, np.ndarray) and values.dtype.kind in "bi":
        levels, codes = np.unique(values, return_inverse=True)
        return ints(codes), tuple(levels.tolist())
    codes, levels = pd.factorize(values, sort=True)
    return ints(codes), tuple(map(plain_level, levels))


def match_levels(
    values: Values, levels: Sequence[Hashable], name: str, any_case: bool = False
) -> Ints:
    """Each value's position in `levels`, or -1. The labels 1, 1.0 and "1" are the same."""
    codes, present = _factorized(values)
    key = _folded if any_case else spelling
    known = {key(level): position for position, level in enumerate(levels)}
    positions = [known.get(key(level), -1) for level in present]
    folded = {_folded(level): level for level in levels}
    for level, position in zip(present, positions, strict=True):
        if position < 0 and _folded(level) in folded:
            raise ValueError(
                f"{name!r} holds {plain_level(level)!r}, but the model knows "
                f"{folded[_folded(level)]!r}. Spell it as in the fitted data."
            )
    return ints([*positions, -1])[codes]


def known_codes(values: Values, levels: Sequence[Hashable], name: str) -> Ints:
    """As `match_levels`, but any other value is an error."""
    codes = match_levels(values, levels, name)
    if (codes < 0).any():
        raise ValueError(
            f"{name!r} holds {listing(pd.unique(values[codes < 0]))}, but the model knows only "
            f"the levels {listing(levels, 12)}. Recode or remove those rows."
        )
    return codes


def refuse_lookalike_labels(values: Values, name: str) -> None:
    """Labels that differ only by letter case or spacing are nearly always typing slips."""
    texts = _factorized(values)[1]
    if not isinstance(values, Text):
        texts = [level for level in texts if isinstance(level, str)]
    # All at once, since a grouping factor may have thousands.
    looks = list(map(str.strip, _look("\0".join(texts)).split("\0")))
    if len(_FAILED_CELLS.union(looks)) == len(_FAILED_CELLS) + len(looks):
        return
    if failed := [text for text in texts if _look(text) in _FAILED_CELLS]:
        raise ValueError(
            f"{name!r} holds a spreadsheet's error, {listing(failed)}. Repair those cells, or read "
            "the file with them in na_values=[...]."
        )
    variants: dict[str, list[str]] = {}
    for level in texts:
        variants.setdefault(_look(level), []).append(level)
    clashes = [level for same in variants.values() if len(same) > 1 for level in sorted(same)]
    if clashes:
        raise ValueError(
            f"{name!r} has labels that differ only by letter case, spaces or hidden characters: "
            f"{listing(clashes)}. Merge them, as with .str.strip().str.lower() or .replace(), or, "
            f"if they truly differ, list them in C({name}, levels=[...])."
        )


def refuse_numbers_as_text(levels: Sequence[Hashable], name: str) -> None:
    """A numeric column that was read as text would otherwise become one dummy for each value."""
    texts = [level for level in levels if isinstance(level, str)]
    numbers = [text for text in texts if _NUMBER_LIKE.fullmatch(text)]
    others = sorted(set(texts).difference(numbers))
    only_marks = all(_folded(text) in MISSING_MARKS for text in others)
    if numbers and (only_marks or len(numbers) > max(10, len(others))):
        numbers.sort(key=lambda text: bool(_PLAIN_NUMBER.fullmatch(text)))  # the causes first
        strays = f", beside {listing(others)}" if others else ""
        raise ValueError(
            f"{name!r} holds numbers stored as text: {listing(numbers, 4)}{strays}. Convert it "
            "with pd.to_numeric, or read the file with decimal=',', thousands=',' or "
            f"na_values=[...]. If these are the labels of a predictor, write C({name})."
        )


def spelling(level: Hashable) -> str:
    """The text by which labels are matched."""
    level = plain_level(level)
    return str(int(level) if isinstance(level, bool) else level).removesuffix(" 00:00:00")


def _look(text: str) -> str:
    """`text` without what a reader would not notice."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text.translate(_INVISIBLE))
    return " ".join(text.casefold().split())


def _folded(level: Hashable) -> str:
    text = _look(str(plain_level(level))).removesuffix(".0")
    return text.lstrip("0") if text.isdigit() else text
