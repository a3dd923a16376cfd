"""Adding and subtracting random effects, as R's `update` does."""

from _modelkit.formula.syntax import Bar, formula_error, read_terms, split_bars, summands


def updated_bars(right: str, bars: list[Bar], formula: str) -> tuple[str, list[str]]:
    """The sum `right` without its bars, and the text of each of `bars` after those are applied."""
    fixed = []
    for sign, text in summands(right):
        rest, named = split_bars(_enclosed(text, right))
        if not named:
            fixed.append(f"{sign} {text}")
        elif rest != "1" or len(named) > 1:
            raise formula_error("Add or subtract each random-effect term by itself.", formula, text)
        elif sign == "-":
            bars = _without(bars, named[0], formula)
        elif not _keys(named[0]).keys() <= {key for bar in bars for key in _keys(bar)}:
            bars = bars + named
    return " ".join(fixed).removeprefix("+ "), list(map(_written, bars))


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
