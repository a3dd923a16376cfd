"""R's `. ~ . + x - (1 | g)` for a formula with bars."""

from collections.abc import Mapping
from typing import Any

from _modelkit.syntax import Bar, formula_error, read_terms, sides, split_bars, summands
from _modelkit.table import Table
from _modelkit.updating import Source, has_dot, new_sides, updated_terms, with_dots_as
from hetglmm.formula import read_formula


def updated_formula(old: str, new: str, source: Source, scope: Mapping[str, Any]) -> str:
    """`new`, with each dot written out."""
    (old_left, old_right), (left, right) = sides(old), new_sides(new)
    left = with_dots_as(left, old_left)
    if right == "." or not has_dot(right):
        return f"{left} ~ {with_dots_as(right, old_right)}"
    table = Table(source.data, old, source.over(scope))
    weights = (source.keywords.get(name) for name in ("freq_weights", "weights"))
    parsed = read_formula(table, [name for name in weights if isinstance(name, str)])
    before = parsed.fixed._replace(terms=(*parsed.fixed.terms, *((c,) for c in parsed.offsets)))
    fixed, bars = [], split_bars(old_right)[1]
    for sign, text in summands(right):
        rest, named = split_bars(_enclosed(text, right))
        if not named:
            fixed.append(f"{sign} {text}")
        elif rest != "1" or len(named) > 1:
            raise formula_error("Add or subtract each random-effect term by itself.", new, text)
        elif sign == "-":
            bars = _without(bars, named[0], new)
        elif not _keys(named[0]).keys() <= {key for bar in bars for key in _keys(bar)}:
            bars += named
    terms = updated_terms(" ".join(fixed).removeprefix("+ "), before, table)
    return f"{left} ~ {' + '.join([terms, *map(_written, bars)])}"


def _enclosed(text: str, right: str) -> str:
    """A summand's text comes without its parentheses, which a bar needs."""
    if text == right and "|" in text:
        split_bars(right)  # refuses a bar that was never in parentheses
    return f"({text})"


def _keys(bar: Bar) -> dict[tuple, Bar]:
    """The bar for each of its grouping factors, under a key that ignores spelling and order."""
    effects = read_terms(bar.effects)
    terms = frozenset(map(frozenset, effects.terms))
    return {
        (effects.intercept, terms, bar.independent, frozenset(group)): bar._replace(
            group=":".join(group)
        )
        for group in read_terms(bar.group).terms
    }


def _without(bars: list[Bar], unwanted: Bar, formula: str) -> list[Bar]:
    gone = _keys(unwanted).keys()
    if not gone <= {key for bar in bars for key in _keys(bar)}:
        raise formula_error(
            f"The model has no term {_written(unwanted)} to remove. Its random effects are "
            f"{' + '.join(map(_written, bars)) or 'none'}: subtract a whole term, and add what "
            "should stay of it.",
            formula,
            _written(unwanted),
        )
    kept = []
    for bar in bars:
        parts = _keys(bar)
        kept += [p for key, p in parts.items() if key not in gone] if gone & parts.keys() else [bar]
    return kept


def _written(bar: Bar) -> str:
    return f"({bar.effects} {'||' if bar.independent else '|'} {bar.group})"
