"""R's ways to make, reorder and convert factors."""

import functools
import itertools
import math
import operator
import unicodedata
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from _modelkit import limits
from _modelkit.data.containers import unlabelled
from _modelkit.data.values import (
    MISSING_MARKS,
    find_levels,
    is_text,
    known_codes,
    listing,
    match_levels,
    plain_level,
    plain_values,
    spelling,
)
from _modelkit.formula.functions.arithmetic import in_units
from _modelkit.formula.functions.calling import (
    Factor,
    Function,
    Learned,
    absent,
    column,
    count,
    labels_for,
    name_of,
    numbers,
    vector,
)
from _modelkit.numerics.compiled import Floats, Ints

# State that is the same however often each row is repeated.
OF_LABELS = {"levels", "reference", "is_exhaustive"}
_SIGNS = " _-,;:!?.'\"()[]{}@*/\\&#%`^+<=>|~$"
_NA = "NA"


def collation(level: Hashable) -> Any:
    """Sorts text as R does in English: signs, digits, then letters whatever their case."""
    if not isinstance(level, str):
        return level
    letters = [c for c in unicodedata.normalize("NFD", level) if not unicodedata.combining(c)]
    ranks = [
        (1, c.casefold()) if c.isalnum() else (0, _SIGNS.index(c) if c in _SIGNS else ord(c))
        for c in letters
    ]
    return ranks, level.casefold(), level.swapcase()


def levels_of(x: Any) -> list[Hashable]:
    """In R's order. A Categorical, and a factor that lists its levels, may have unused ones."""
    if isinstance(x, Factor) and x.levels is not None:
        return list(map(plain_level, x.levels))
    values = vector(x)
    values = values[~absent(values)]
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.cat.remove_unused_categories() if isinstance(x, Factor) else values
        return list(map(plain_level, values.cat.categories))
    levels = find_levels(plain_values(unlabelled(values)))[1]
    return (
        list(levels) if isinstance(x, Factor) and not x.collated else sorted(levels, key=collation)
    )


def categorical(x: Any) -> pd.Categorical:
    """The same levels and values, as pandas holds them."""
    levels, is_ordered = levels_of(x), isinstance(x, Factor) and x.ordered
    return pd.Categorical.from_codes(_codes(x, levels), pd.Index(levels), is_ordered)


def _codes(x: Any, levels: Sequence[Hashable]) -> Ints:
    return match_levels(unlabelled(vector(x)), levels, name_of(x))


def _coded(codes: Ints, labels: Sequence[Any], ordered: Any = False) -> Factor:
    """Levels that share a label merge."""
    merged, levels = pd.factorize(np.fromiter(map(plain_level, labels), object, len(labels)))
    values = pd.Categorical.from_codes(np.append(merged, -1)[codes], pd.Index(list(levels)))
    return Factor(pd.Series(values), None, list(levels), ordered=bool(ordered))


def check_listed(levels: Any) -> None:
    """Refuse a vast range of levels before it is written out."""
    length = operator.length_hint(levels)
    limits.refuse_over(limits.COLUMNS, length, "levels", "List only those that occur.")


def _listed(values: Any) -> list[Any]:
    check_listed(values)
    return [None if pd.isna(value) else plain_level(value) for value in vector(values)]


def _factor(
    state: Learned,
    x: Any,
    levels: Any = None,
    labels: Any = None,
    exclude: Any = np.nan,
    ordered: Any = None,
    *,
    contrast: Any = None,
) -> Factor:
    if isinstance(levels, type) or hasattr(levels, "code_with_intercept"):  # patsy's, as for C()
        levels, contrast = None, levels
    ordered = isinstance(x, Factor) and x.ordered if ordered is None else bool(ordered)
    if levels is None and labels is None and exclude is np.nan and not isinstance(x, Factor):
        # Nothing is learned, so that the labels of a grouping factor stay out of saved files.
        return Factor(x, contrast, None, collated=True, ordered=ordered)
    excluded = [] if exclude is None else _listed(exclude)
    gaps, is_fitting = absent(vector(x)), not state
    if levels is not None:
        check_listed(levels)
        listed = _listed(labels_for(x, levels))
    elif is_fitting:
        present = list(map(plain_level, categorical(x).remove_unused_categories().categories))
        listed = state["levels"] = present + [None] * int(gaps.any())
    else:
        listed = state["levels"]
    unwanted = set(map(spelling, excluded))
    kept = [level for level in listed if spelling(level) not in unwanted]
    if len(set(kept)) < len(kept):
        raise ValueError(f"The levels {listing(kept)} repeat.")
    codes = np.where(gaps, kept.index(None) if None in kept else -1, _codes(x, kept))
    strays = ~gaps & (_codes(x, [*listed, *excluded]) < 0)
    if state.setdefault("is_exhaustive", levels is None or not strays.any()):
        known_codes(
            unlabelled(vector(x))[strays], kept, name_of(x)
        )  # a level that the fit never met
    if strays.any() and is_fitting and (codes < 0).all():
        raise ValueError(f"No row has any of the levels {listing(kept)}.")
    names = [_NA if level is None else level for level in kept]
    return _coded(codes, _labels(labels, names), ordered)._replace(contrast=contrast)


def _labels(labels: Any, default: list[Any]) -> list[Any]:
    given = default if labels is None else _listed(labels)
    if len(given) == 1 < len(default):
        return [f"{given[0]}{k + 1}" for k in range(len(default))]
    if len(given) != len(default):
        raise ValueError(f"There are {len(given)} labels for {len(default)} levels.")
    return given


def _ordered(
    state: Learned, x: Any, levels: Any = None, labels: Any = None, exclude: Any = np.nan
) -> Factor:
    return _factor(state, x, levels, labels, exclude, ordered=True)


def _as_factor(x: Any) -> Factor:
    if isinstance(x, Factor):
        return x
    has_levels = isinstance(getattr(x, "dtype", None), pd.CategoricalDtype)
    return Factor(x, None, levels_of(x) if has_levels else None, collated=True)


def _relevel(state: Learned, x: Any, ref: Any) -> Factor:
    levels = levels_of(x)
    if not state:
        if isinstance(ref, str | bool):
            position = match_levels(unlabelled(labels_for(x, ref)), levels, "ref")[0]
        else:
            position = ref - 1 if ref in range(1, len(levels) + 1) else -1
        if position < 0:
            raise ValueError(
                f"ref={ref!r} is none of the levels {listing(levels, 12)}. As in R, a number is a "
                "position from 1, and a label goes in quotes."
            )
        state["reference"] = levels[int(position)]
    first = spelling(state["reference"])
    return Factor(vector(x), None, sorted(levels, key=lambda level: spelling(level) != first))


def _cut(
    state: Learned,
    x: Any,
    breaks: Any,
    labels: Any = None,
    include_lowest: bool = False,
    right: bool = True,
    dig_lab: int = 3,
    ordered_result: bool = False,
) -> Any:
    x = column(x)
    if not state:
        state["breaks"] = _breaks(x, column(breaks))
    edges = state["breaks"]
    codes = edges.searchsorted(x, "left" if right else "right") - 1
    if include_lowest:
        codes = codes + (x == edges[0]) if right else codes - (x == edges[-1])
    codes[codes == len(edges) - 1] = -1
    if labels is False:
        return np.where(codes < 0, np.nan, codes + 1)
    names = _interval_names(edges, count(dig_lab, "dig.lab", 1), bool(right), bool(include_lowest))
    if labels is not None and len(_listed(labels)) != len(names):
        raise ValueError(f"There are {len(_listed(labels))} labels for {len(names)} intervals.")
    return _coded(codes, _labels(labels, names), ordered_result)


def _breaks(x: Floats, given: Floats) -> Floats:
    n_intervals = given[0] if len(given) == 1 else len(given) - 1
    limits.refuse_over(limits.LEVELS, n_intervals, "intervals", "Give fewer breaks.")
    if len(given) == 1:
        low, high = np.nanmin(x), np.nanmax(x)
        edges = np.linspace(low, high, count(given, "The number of intervals", 2) + 1)
        edges[[0, -1]] += np.array([low - high, high - low]) / 1000
    else:
        edges = np.sort(given)
    if not (edges[1:] > edges[:-1]).all():
        raise ValueError(f"The breaks {listing(edges)} are not all different. Give fewer.")
    return edges


def _interval_names(edges: Floats, digits: int, right: bool, closed: bool) -> list[str]:
    """With as many digits as tell the breaks apart."""
    for shown in range(min(digits, 17), 18):
        ends = [f"{edge + 0.0:.{shown}g}".replace("inf", "Inf") for edge in edges]
        if len(set(ends)) == len(ends):
            break
    names = [f"({a},{b}]" if right else f"[{a},{b})" for a, b in itertools.pairwise(ends)]
    if closed:
        names[0 if right else -1] = f"[{names[0 if right else -1][1:-1]}]"
    return names


def _interaction(
    *items: Any, drop: bool = False, sep: str = ".", lex_order: bool = False
) -> Factor:
    slowest_first = items if lex_order else items[::-1]
    parts = [categorical(item) for item in slowest_first]
    shape = [len(part.categories) for part in parts]
    codes = np.array([part.codes for part in parts], dtype=np.int64)
    cells = np.ravel_multi_index(tuple(codes), shape, mode="clip")
    is_complete = (codes >= 0).all(axis=0)
    # Empty cells matter only to positions, and a grouping factor may have millions of them.
    is_whole = not drop and math.prod(shape) <= limits.LEVELS
    kept = np.arange(math.prod(shape)) if is_whole else np.unique(cells[is_complete])
    places = np.unravel_index(kept, shape)
    labels = [list(map(_text, part.categories[at])) for part, at in zip(parts, places, strict=True)]
    names = [sep.join(cell) for cell in zip(*(labels if lex_order else labels[::-1]), strict=True)]
    if len(set(names)) < len(names):
        raise ValueError(
            f"Joined by {sep!r}, different cells get the same name. Give another sep=."
        )
    values = pd.Categorical.from_codes(np.where(is_complete, kept.searchsorted(cells), -1), names)
    return Factor(pd.Series(values), None, names)


def _text(level: Any) -> str:
    level = plain_level(level)
    if isinstance(level, bool):
        return str(level).upper()
    return f"{level:.15g}" if isinstance(level, float) else spelling(level)


def _as_character(x: Any) -> pd.Series:
    codes, levels = pd.factorize(vector(x))
    return pd.Series(np.array([*map(_text, levels), np.nan], dtype=object)[codes], dtype=object)


def _paste(*items: Any, sep: str = " ") -> Any:
    texts = [_text(item) if np.isscalar(item) else _as_character(item) for item in items]
    return functools.reduce(lambda left, right: left + sep + right, texts)


def _as_numeric(state: Learned, x: Any, units: str = "days") -> Floats:
    """A factor gives the positions of its levels, and text the numbers that it spells."""
    values = vector(x)
    if "levels" in state or isinstance(x, Factor) or values.dtype == "category":
        if not state:
            state["levels"] = levels_of(x)
        gaps, positions = absent(values), np.full(len(values), np.nan)
        positions[~gaps] = 1 + known_codes(unlabelled(values)[~gaps], state["levels"], name_of(x))
        return positions
    if values.dtype.kind == "m":
        return in_units(numbers(values), units)
    if values.dtype.kind == "M":
        values = values - pd.Timestamp(0, tz=values.dt.tz)
    elif is_text(values):
        spelt = pd.to_numeric(values.astype(object), errors="coerce")
        words = values[spelt.isna() & ~absent(values)].unique()
        if strays := [word for word in words if str(word).strip().casefold() not in MISSING_MARKS]:
            raise ValueError(
                f"{listing(strays)} cannot be read as numbers. Correct those, or for the positions "
                "of levels write as.numeric(factor(x))."
            )
        values = spelt
    return numbers(x) if np.ndim(x) != 1 and not isinstance(x, str) else numbers(values)


def _dummy(state: Learned, f: Any, levelsToKeep: Any = None) -> Floats:
    """lme4's indicators, by default of every level but the first."""
    levels = state.setdefault("levels", levels_of(f))
    wanted = levels[1:] if levelsToKeep is None else _listed(levelsToKeep)
    limits.refuse_over(limits.LEVELS, len(wanted), "levels", "Name those to keep.")
    positions = known_codes(np.array(wanted, dtype=object), levels, "levelsToKeep")
    own = _as_numeric(state, f)[:, None] - 1
    columns = np.where(own == own, own == positions, np.nan)
    return columns[:, 0] if len(wanted) == 1 else columns


FUNCTIONS = {
    "factor": Function(_factor),
    "ordered": Function(_ordered),
    "as_factor": Function(_as_factor),
    "as_ordered": Function(lambda x: _as_factor(x)._replace(ordered=True)),
    "addNA": Function(lambda state, x, ifany=False: _factor(state, x, exclude=None)),
    "droplevels": Function(lambda state, x: _factor(state, x)),
    "relevel": Function(_relevel),
    "cut": Function(_cut),
    "interaction": Function(_interaction),
    "dummy": Function(_dummy),
    "as_character": Function(_as_character),
    "paste": Function(_paste),
    "paste0": Function(lambda *items: _paste(*items, sep="")),
    "as_numeric": Function(_as_numeric),
    "as_vector": Function(vector),
    "as_double": Function(_as_numeric),
    "as_integer": Function(lambda state, x: np.trunc(_as_numeric(state, x))),
}
