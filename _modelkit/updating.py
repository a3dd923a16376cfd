"""R's `update`: a new formula written in terms of the old one, on the rows' original table."""

import copy
import re
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from _modelkit.syntax import Terms, read_terms
from _modelkit.table import Table

_COPIES_ON_WRITE = int(pd.__version__.partition(".")[0]) >= 3
_MUTABLE = (list, set, dict, np.ndarray, pd.Series, pd.DataFrame, pd.Categorical)


class Source(NamedTuple):
    """What `from_formula` was given, cut off from later changes by the caller."""

    data: pd.DataFrame
    variables: dict[str, Any]  # the caller's, as far as the formula names them
    keywords: dict[str, Any]

    @classmethod
    def of(cls, table: Table, subset: Any, freq_weights: Any, **keywords: Any) -> Self:
        """`keywords` are the other arguments of `from_formula`."""
        named = {name for name in re.findall(r"\w+", table.formula) if name in table.scope}
        variables = {name: _detached(table.scope[name]) for name in named if name not in table}
        variables |= {name: _detached(values) for name, values in table.adopted.items()}
        if not (freq_weights is None or isinstance(freq_weights, str)):
            freq_weights = np.array(table.aligned(freq_weights, "freq_weights"))
        rows = None if subset is None else table.chosen_rows(subset).copy()
        keywords |= {"subset": rows, "freq_weights": freq_weights}
        return cls(table.data.copy(deep=not _COPIES_ON_WRITE), variables, keywords)

    def rebuild(
        self,
        from_formula: Callable[..., Any],
        formula: str,
        scope: Mapping[str, Any],
        changes: Mapping[str, Any],
    ) -> Any:
        """The model of another formula. Names that the old one used keep their old values."""
        variables = ChainMap(self.variables, scope)  # type: ignore[arg-type]
        arguments = {"data": self.data, **self.keywords, **changes}
        return from_formula(formula, **arguments, eval_env=variables)


def updated_terms(new: str, old: Callable[[], Terms]) -> str:
    """The sum `new`, simplified, with each `.` standing for the `old` terms."""
    # A dot that stands alone: outside quotes, and no part of a number or of an attribute.
    dot = r"""("[^"]*"|'[^']*')|(?<![\w)\].])\.(?![\w.])"""
    text = re.sub(dot, lambda match: match[1] or f"({_written(old(), bare=True)})", new)
    terms = read_terms(text)
    states_intercept = read_terms(f"0 + {text}").intercept
    if text != new and not old().intercept and not states_intercept:
        terms = terms._replace(intercept=False)
    return _written(terms)


def _written(terms: Terms, bare: bool = False) -> str:
    """`bare` leaves out the intercept, which patsy refuses in a product."""
    names = [":".join(term) for term in terms.terms]
    if bare:
        return " + ".join(names) or "_ - _"  # an empty sum
    return " + ".join(["0"] * (not terms.intercept) + names) or "1"


def _detached(value: Any) -> Any:
    is_mutable = isinstance(value, (*_MUTABLE, pd.api.extensions.ExtensionArray))
    return copy.copy(value) if is_mutable else value
