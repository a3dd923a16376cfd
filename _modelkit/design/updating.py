"""R's `update`: a new formula written in terms of the old one, on the rows' original table."""

import copy
import re
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from _modelkit.design.table import Table
from _modelkit.formula.syntax import Terms, sides
from _modelkit.formula.tokens import QUOTED, is_name

_COPIES_ON_WRITE = int(pd.__version__.partition(".")[0]) >= 3
# Outside quotes, and no part of a number or of an attribute.
_LONE_DOT = re.compile(rf"({QUOTED})|(?<![\w)\].])\.(?![\w.])")
_BY_ROW = ("freq_weights", "weights", "cluster", "background")
_MUTABLE = (list, set, dict, np.ndarray, pd.Series, pd.DataFrame, pd.Categorical)


class Source(NamedTuple):
    """What `from_formula` was given, cut off from later changes by the caller."""

    data: pd.DataFrame
    variables: dict[str, Any]  # the caller's, as far as the formula names them
    keywords: dict[str, Any]

    @classmethod
    def of(cls, table: Table, subset: Any, freq_weights: Any, **keywords: Any) -> Self:
        """`keywords` are the other arguments of `from_formula`."""
        named = {name for name in re.findall(r"\w+", table.formula) if name not in table}
        variables = {name: _detached(table.scope[name]) for name in named if name in table.scope}
        variables |= {name: _detached(values) for name, values in table.adopted.items()}
        rows = None if subset is None else table.chosen_rows(subset).copy()
        keywords |= {"subset": rows, "freq_weights": freq_weights}
        for name in _BY_ROW:
            if np.ndim(keywords.get(name, 0)):
                keywords[name] = np.array(table.vector(keywords[name], name))
        return cls(table.data.copy(deep=not _COPIES_ON_WRITE), variables, keywords)

    def with_data(self, data: Any) -> Self:
        """On another table, if one is given, whose rows the old subset and weights do not fit."""
        if data is None:
            return self
        for name in ("subset", *_BY_ROW):
            if isinstance(self.keywords.get(name), np.ndarray):
                raise ValueError(
                    f"The model's {name} belongs to the old rows, so update takes no new data. "
                    "Build the model again with from_formula."
                )
        return self._replace(data=Table(data).data)

    def over(self, scope: Any) -> Mapping[str, Any]:
        """The caller's variables, in which those that the old formula used keep their values."""
        return ChainMap(self.variables, scope)

    def rebuild(
        self,
        from_formula: Callable[..., Any],
        formula: str,
        scope: Mapping[str, Any],
        changes: Mapping[str, Any],
    ) -> Any:
        """The model of another formula."""
        arguments = {"data": self.data, **self.keywords, **changes}
        return from_formula(formula, **arguments, eval_env=self.over(scope))


def new_sides(formula: str) -> tuple[str, str]:
    """The sides of a new formula, in which nothing before the `~` stands for a dot."""
    return sides(re.sub(r"^\s*~", ". ~", formula) if isinstance(formula, str) else formula)


def has_dot(text: str) -> bool:
    """Whether a `.` stands as a term."""
    return any(not match[1] for match in _LONE_DOT.finditer(text))


def with_dots_as(text: str, meaning: str) -> str:
    """`text`, with `meaning` in place of each `.` that stands as a term."""
    return _LONE_DOT.sub(lambda match: match[1] or meaning, text)


def updated_terms(new: str, old: Terms, table: Table) -> str:
    """The sum `new`, simplified, with each `.` standing for the `old` terms."""
    # Without the intercept, which patsy refuses in a product. `_ - _` is an empty sum.
    written = " + ".join(_written(old, table)) or "_ - _"
    text = with_dots_as(new, f"({written})")
    terms = table.terms(text if old.intercept or text == new else f"0 + {text}")
    return " + ".join(["0"] * (not terms.intercept) + _written(terms, table)) or "1"


def _written(terms: Terms, table: Table) -> list[str]:
    """Columns that `.` or `cols()` brought in may need quoting."""
    return [
        ":".join(f"Q({c!r})" if c in table and not is_name(c) else c for c in term)
        for term in terms.terms
    ]


def _detached(value: Any) -> Any:
    is_mutable = isinstance(value, (*_MUTABLE, pd.api.extensions.ExtensionArray))
    return copy.copy(value) if is_mutable else value
