"""A design's columns in a reader's words, with what each coefficient compares."""

import ast
import itertools
import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from patsy import PatsyError

from _modelkit.data.values import spelling
from _modelkit.design.matrix import INTERCEPT, Block, Design
from _modelkit.formula.expression import Expression
from _modelkit.formula.syntax import Call, split_call
from _modelkit.formula.tokens import QUOTED
from _modelkit.numerics.compiled import Floats

# Calls that only say how to code their first argument.
_CODINGS = {"C", "I", "addNA", "as_character", "as_factor", "as_ordered", "cut", "droplevels"}
_CODINGS |= {"factor", "ordered", "pd_Categorical", "pd_cut", "pd_qcut", "relevel"}
_CURVES = dict.fromkeys(["bs", "cc", "cr", "ns", "nsk", "te"], "spline") | {"poly": "polynomial"}
_UNITS = {"scale": "per SD", "standardize": "per SD", "log2": "per doubling"}
_UNITS |= {"log10": "per tenfold", "center": "centred"}
_POWERS = {"2": "²", "3": "³"}
_TRENDS = (".Linear", ".Quadratic", ".Cubic")
_ONE_NAME = rf"Q\((?:{QUOTED})\)|[\w.]+"


class Label(NamedTuple):
    """One coefficient as a row of a table.

    `kinds` has any of "intercept", "baseline" (a level of the outcome, and no comparison), "curve",
    "unit", "pair", "average", "contrast" and "interaction".
    """

    variable: str
    level: str = ""
    kinds: frozenset[str] = frozenset()
    reference: str | None = None  # the level that all rows of the variable are compared with
    factors: frozenset[str] = frozenset()
    n_compared: int = 0  # how many levels those are
    order: tuple[int, ...] = ()  # main effects first, each as the formula lists it

    def __str__(self) -> str:
        versus = "" if self.reference is None else f" vs {self.reference}"
        return f"{self.variable} ({self.level}{versus})" if self.level else self.variable


class Wording:
    """Names as the user wants them, or else without the syntax of formulas."""

    def __init__(self, labels: Mapping[Any, str] | None) -> None:
        if labels is not None and not hasattr(labels, "items"):
            raise TypeError("labels takes a dict, as in labels={'age': 'Age, years'}.")
        self.own: dict[Any, str] = {}
        for key, words in () if labels is None else labels.items():
            if not isinstance(words, str):
                raise TypeError(
                    f"labels[{key!r}] must be text, not {words!r}. Name a level by a pair, as in "
                    "labels={('sex', 1): 'Male'}."
                )
            self.own[tuple(map(spelling, key)) if isinstance(key, tuple) else key] = words

    def column(self, name: str) -> str:
        return self.own.get(name, name)

    def code(self, code: str) -> str:
        """`log(donor age)` for `np.log(Q("donor age"))`."""
        if code in self.own:
            return self.own[code]
        if (call := _call(code)) and call.name in _CODINGS:
            return self.code(call.args[0])
        if power := re.fullmatch(rf"({_ONE_NAME}) *(?:\*\*|\^) *([23])", code):
            return self.code(power[1]) + _POWERS[power[2]]

        def word(match: re.Match[str]) -> str:
            if match[0].startswith("Q("):
                return self.column(ast.literal_eval(match[0][2:-1]))
            is_called = code.startswith("(", match.end())
            return match[0].removeprefix("np.") if is_called else self.column(match[0])

        return re.sub(rf"{QUOTED}|{_ONE_NAME}", word, code)

    def expression(self, expression: Expression) -> str:
        """A column's name may look like code, as `Weight (kg)` does."""
        if expression.python is None and expression.code not in self.own:
            return self.column(expression.columns[0])
        return self.code(expression.code)

    def slope(self, expression: Expression) -> str:
        """A numeric factor, with the step that its coefficient is for if that is not 1."""
        is_plain = expression.python is None or expression.code in self.own
        call = None if is_plain else _call(expression.code)
        if call and len(call.args) == 1 and not call.keywords:
            if unit := _UNITS.get(call.name.removeprefix("np_")):
                return f"{self.code(call.args[0])} ({unit})"
            step = re.fullmatch(rf"({_ONE_NAME}) */ *([\d.]+)", call.args[0])
            if call.name == "I" and step:
                return f"{self.code(step[1])} (per {step[2]})"
        return self.expression(expression)

    def level(self, names: Iterable[str], level: Hashable) -> str:
        """A level of the variable that goes by any of `names`."""
        for key in [*((name, spelling(level)) for name in names), level]:
            if isinstance(key, tuple | str) and key in self.own:
                return self.own[key]
        return ("Yes" if level else "No") if isinstance(level, bool) else spelling(level)

    def levels(self, expression: Expression, levels: Iterable[Hashable]) -> list[str]:
        """They go by the column's name too if they are its values, unlike `I(stage > 1)`'s."""
        is_column = (
            expression.python is None or Wording(None).code(expression.code) in expression.columns
        )
        names = [expression.code, *expression.columns[:is_column]]
        return [self.level(names, level) for level in levels]

    def plain(self, name: str, is_intercept: bool = False) -> Label:
        """A column of which only the name is known."""
        if is_intercept:
            return Label(self.own.get(name, INTERCEPT), kinds=frozenset(["intercept"]))
        return Label(self.column(name), kinds=frozenset(["unit"]))


class _Column(NamedTuple):
    """What one column of a factor measures. `kind` is one of `Label.kinds`, "versus" or "own"."""

    kind: str
    level: str = ""
    against: str = ""

    @property
    def text(self) -> str:
        return f"{self.level} vs {self.against}" if self.against else self.level


class DesignLabels:
    """The label of each column of a design. Without a design, columns are known by name alone."""

    def __init__(self, design: Design | None, wording: Wording, intercept: str | None) -> None:
        self.design, self.wording, self.intercept = design, wording, intercept
        self._factors: dict[tuple[str, int], tuple[str, list[_Column]]] = {}
        self._ranks = {code: k for k, code in enumerate(design.variables if design else ())}
        self._pairs: dict[tuple[str, str] | None, int] = {}
        self._places = {
            name: (block, place)
            for block in (design.blocks if design else ())
            for place, name in enumerate(block.names)
        }

    def __call__(self, name: str, pair: tuple[str, str] | None = None) -> Label:
        """`pair` has the genes that stand for the factor which the design deferred."""
        if name == self.intercept or name not in self._places:
            return self.wording.plain(name, name == self.intercept)
        block, place = self._places[name]
        chosen = []
        for code, contrast in block.contrasts.items():  # The first factor varies fastest.
            title, columns = self._factor(code, contrast, pair)
            place, own = divmod(place, len(columns))
            chosen.append((title, columns[own]))
        ranks = [self._ranks.get(code, len(self._ranks)) for code in block.term]
        # A pair's rows stay together, though its columns alternate with those of other pairs.
        order = len(ranks), *sorted(ranks), self._pairs.setdefault(pair, len(self._pairs))
        label = _combined(chosen)._replace(factors=frozenset(block.contrasts), order=order)
        if pair is None:
            label = self._with_reference(label, block)
        if name in self.wording.own and not (self.design and name in self.design.variables):
            words = self.wording.own[name]
            return label._replace(level=words) if label.level else label._replace(variable=words)
        return label

    def _with_reference(self, label: Label, block: Block) -> Label:
        (code, contrast), *others = block.contrasts.items()
        columns = self._factor(code, contrast, None)[1]
        first = columns[0]
        if others or any((c.kind, c.against) != ("versus", first.against) for c in columns):
            return label
        level = label.level.removesuffix(f" vs {first.against}")
        return label._replace(level=level, reference=first.against, n_compared=len(columns))

    def _factor(
        self, code: str, contrast: Floats | None, pair: tuple[str, str] | None
    ) -> tuple[str, list[_Column]]:
        assert self.design is not None
        if code not in self.design.variables:
            title = " > ".join(map(self.wording.column, pair or ()))
            return self.wording.own.get(">".join(pair or ()), title), [_Column("pair")]
        key = code, 0 if contrast is None else contrast.shape[1]
        if key not in self._factors:
            self._factors[key] = self._read_factor(code, contrast)
        return self._factors[key]

    def _read_factor(self, code: str, contrast: Floats | None) -> tuple[str, list[_Column]]:
        assert self.design is not None
        (expression, levels, suffixes, _), wording = self.design.variables[code], self.wording
        if levels is not None and contrast is not None:
            words = wording.levels(expression, levels)
            all_names = "".join(self.design.names)
            return wording.expression(expression), _compared(contrast, words, code, all_names)
        curve = expression.python and re.search(rf"\b({'|'.join(_CURVES)})\(", code)
        if curve:
            call = _call(code)
            is_whole = call and call.name in _CURVES and len(expression.columns) == 1
            of = ", ".join(map(wording.column, expression.columns))
            of = wording.code(call.args[0]) if call and is_whole else of
            title = wording.own.get(code, f"{of} ({_CURVES[curve[1]]})")
            return title, [_Column("curve")] * len(suffixes)
        numbered = [f"column {j + 1}" * (len(suffixes) > 1) for j in range(len(suffixes))]
        return wording.slope(expression), [_Column("unit", number) for number in numbered]


def _call(code: str) -> Call | None:
    """The call that `code` is, with any dots in its name as underscores."""
    head, bracket, rest = code.partition("(")
    try:
        call = split_call(head.replace(".", "_") + bracket + rest)
    except PatsyError:  # a column's name, with signs that no formula holds
        return None
    return call if call and call.args else None


def _compared(contrast: Floats, levels: list[str], code: str, names: str) -> list[_Column]:
    """Read off the matrix, since a contrast's name does not say what it compares."""
    n_levels, n_columns = contrast.shape
    full = np.column_stack([np.ones(n_levels)] * (n_columns < n_levels) + [contrast])
    columns = []
    # Each coefficient is a weighted sum of the levels' own values.
    for j, weights in enumerate(np.linalg.pinv(full)[-n_columns:]):
        high, low = weights.argmax(), weights.argmin()
        rest = weights - (np.arange(n_levels) == high)
        if np.allclose(rest, 0):
            columns.append(_Column("own", levels[high]))
        elif np.allclose(weights, 1 / n_levels):
            columns.append(_Column("own", "average"))
        elif np.allclose(rest, -1.0 * (np.arange(n_levels) == low)):
            columns.append(_Column("versus", levels[high], levels[low]))
        elif np.allclose(rest, -1 / n_levels):
            columns.append(_Column("average", levels[high], "average"))
        elif code + _TRENDS[0] in names:
            degree = j + (n_columns < n_levels)
            trend = _TRENDS[degree - 1][1:].lower() if degree <= 3 else f"degree {degree}"
            columns.append(_Column("contrast", f"{trend} trend"))
        else:
            columns.append(_Column("contrast", f"contrast {j + 1}"))
    return columns


def _combined(chosen: list[tuple[str, _Column]]) -> Label:
    """A factor with a column for every level is no effect: it says where the others' holds."""
    is_effect = [column.kind != "own" for _, column in chosen]
    effects = list(itertools.compress(chosen, is_effect))
    within = [one for one, effect in zip(chosen, is_effect, strict=True) if not effect]
    by, where = " and ".join(title for title, _ in within), [c.level for _, c in within]
    if not effects:
        return Label(by, ", ".join(where), frozenset(["baseline"]))
    kinds = {column.kind for _, column in effects} | ({"interaction"} if effects[1:] else set())
    texts = [column.text for _, column in effects if column.text]
    level = " × ".join(f"({text})" for text in texts) if texts[1:] else "".join(texts)
    titles = [f"({t})" if effects[1:] and re.search(" [-+<>=!]+ ", t) else t for t, _ in effects]
    variable = " × ".join(titles) + f", by {by}" * bool(within)
    return Label(variable, ": ".join(filter(None, [", ".join(where), level])), frozenset(kinds))
