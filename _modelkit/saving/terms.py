"""A formula's factor in a file: its text and what it learned, and the code that it may run.

These lists may grow, but never shrink: saved files rely on them.
"""

import ast
import dataclasses
import importlib
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import patsy
from scipy import special

from _modelkit.design.variable import Variable
from _modelkit.formula.expression import Expression
from _modelkit.formula.functions import EDITIONS, OPERATORS
from _modelkit.formula.lookups import FEW
from _modelkit.formula.resolving import resolve
from _modelkit.saving.checks import Refused, Trust, numbers, require

_MATH = "ceil cos e exp floor inf log log10 log1p log2 nan pi sin sqrt tan tanh"
_LIBRARIES = {
    "math": (math, _MATH),
    "numpy": (
        np,
        f"{_MATH} abs absolute arccos arcsin arcsinh arctan array asarray cbrt clip column_stack "
        "cosh digitize expm1 float64 float_power int64 interp isfinite isin isnan logical_and "
        "logical_not logical_or max maximum mean median min minimum percentile power quantile "
        "reciprocal round select sign sinh square std sum var where",
    ),
    "pandas": (pd, "Categorical Timedelta Timestamp cut isna notna to_datetime to_numeric"),
    "patsy": (patsy, "Diff Helmert Poly Sum Treatment bs cc center cr scale standardize te"),
    "scipy.special": (special, "expit logit ndtr ndtri"),
}
_METHODS = (
    "astype between cat codes contains day dayofweek days dt endswith eq fillna ge gt isnull le "
    "lower lt map month ne notnull quarter replace startswith str strip to_numpy total_seconds "
    "upper values year"
)
_OBJECTS = {library: module for library, (module, _) in _LIBRARIES.items()} | {
    f"{library}.{name}": getattr(module, name)
    for library, (module, names) in _LIBRARIES.items()
    for name in names.split()
}
_KNOWN_AS = {id(value): name for name, value in _OBJECTS.items()}
_ATTRIBUTES = {*_METHODS.split(), *" ".join(names for _, names in _LIBRARIES.values()).split()}
_BUILTINS = {"bool", "float", "int", "len", "list", "max", "min", "pow", "range", "str", "sum"}
_NAMES = {*_BUILTINS, *OPERATORS, "_call", "_column"}
_SYNTAX = (
    *(ast.BinOp, ast.BoolOp, ast.Call, ast.Compare, ast.Constant, ast.Dict, ast.IfExp, ast.List),
    *(ast.Load, ast.Set, ast.Slice, ast.Subscript, ast.Tuple, ast.UnaryOp, ast.keyword),
    *(ast.boolop, ast.cmpop, ast.operator, ast.unaryop),
)
_COLLECTIONS = (list, tuple, set, frozenset, dict, np.ndarray, pd.Index, pd.Series, pd.DataFrame)
# What the transforms call their state, and what the file calls it.
_STATE = {
    "_sum": "sum",
    "_count": "count",
    "current_n": "n",
    "current_mean": "mean",
    "current_M2": "squares",
    "_degree": "degree",
    "_all_knots": "knots",
    "_name": "basis",
    "_cyclic": "cyclic",
    "_constraints": "constraints",
    "steps": "recurrence",
    "constant": "constant",
}


def refuse_rows_in_terms(
    variables: Iterable[Variable], others: Iterable[Expression], nobs: int
) -> None:
    """A term keeps the caller's variables that it names, and those may be patients' data too."""
    most = max(FEW, nobs / 2)
    for variable in variables:
        _refuse_rows(variable.expression, most)
        _refuse_many_levels(variable.expression, variable.levels, most)
    for term in others:
        _refuse_rows(term, most)


def _refuse_rows(term: Expression, most: float) -> None:
    for name, value in term.constants.items():
        if count_entries(value) > (FEW if isinstance(value, pd.DataFrame) else most):
            raise ValueError(
                f"The term {term.code} keeps your variable {name}, whose {len(value):,} "
                "entries look like patients' rows. Compute what it needs beforehand, or use "
                "save(path, rows=True)."
            )
        for column, n_values in term.lookups.get(name, {}).items():
            if n_values > most:
                raise ValueError(
                    f"The term {term.code} keeps your variable {name}, which holds values "
                    f"of {column!r}, and those look like patients' identifiers. Make the term "
                    "a column of the table, or use save(path, rows=True)."
                )
    for name, dtype in needed_categories(term).items():
        if len(dtype.categories) > most:
            raise ValueError(
                f"The term {term.code} keeps the {len(dtype.categories):,} categories of "
                f"{name!r}, which look like patients' identifiers. Fit with that column as "
                "text, or use save(path, rows=True)."
            )
    for state in term.learned.values():
        levels = state.get("levels", ()) if isinstance(state, dict) else ()
        _refuse_many_levels(term, levels, most)


def _refuse_many_levels(term: Expression, levels: Any, most: float) -> None:
    if count_entries(levels) > most:
        raise ValueError(
            f"The term {term.code} keeps {len(levels):,} levels, which look like "
            "patients' identifiers. Compute it as a column, or use save(path, rows=True)."
        )


def needed_categories(expression: Expression) -> dict[str, pd.CategoricalDtype]:
    """A plain `C(x)` is matched by its labels, so the unused ones need not be given away."""
    is_plain = re.fullmatch(r"(C|factor|as\.factor)\([\w.]+\)", expression.code)
    return {name: t for name, t in expression.categories.items() if t.ordered or not is_plain}


def count_entries(value: Any) -> int:
    """The length of a collection, and 0 for anything else."""
    is_scalar = isinstance(value, np.ndarray) and value.ndim == 0
    return len(value) if isinstance(value, _COLLECTIONS) and not is_scalar else 0


def term_record(expression: Expression, is_savable: Callable[[Any], bool]) -> dict[str, Any]:
    """The caller's variables are saved as data, named as a known object, or left for `load`."""
    modules = {name: importlib.import_module(own) for name, own in expression.modules.items()}
    constants, known, supplied = {}, {}, []
    for name, value in (expression.constants | modules).items():
        if id(value) in _KNOWN_AS and not isinstance(value, float):
            known[name] = _KNOWN_AS[id(value)]
        elif is_savable(value):
            constants[name] = value
        else:
            supplied.append(name)
    return {
        "code": expression.code,
        "edition": expression.edition,
        "columns": list(expression.columns),
        "constants": constants,
        "known": known,
        "supplied": supplied,
        "learned": [_learned_record(call, value) for call, value in expression.learned.items()],
        "categories": {
            name: pd.Categorical([], dtype=dtype)
            for name, dtype in needed_categories(expression).items()
        },
    }


def _learned_record(call: int, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {"call": call, "value": value}
    state = {_STATE.get(name, f"own:{name}"): item for name, item in value.items()}
    return {"call": call, "state": state}


def read_term(record: Mapping[str, Any], trust: Trust) -> Expression:
    """Resolve the text afresh, and refuse it if it could run anything unknown."""
    code = record["code"]
    if absent := [name for name in record["supplied"] if name not in trust.functions]:
        given = ", ".join(f"{name!r}: {name}" for name in absent)
        raise Refused(
            f"The term {code} uses your own {', '.join(absent)}, and a saved file holds no code. "
            f"Hand it over: load(path, functions={{{given}}})."
        )
    scope = record["constants"] | {name: _OBJECTS[known] for name, known in record["known"].items()}
    scope |= {name: trust.functions[name] for name in record["supplied"]}
    edition = record.get("edition", 1)
    require(edition in EDITIONS, "a term's edition")
    expression = resolve(code, _Names(code, set(record["columns"]), scope), edition=edition)
    if code not in trust.trusted and (unknown := sorted(set(_unknown_code(expression)))):
        raise Refused(
            f"The term {code} uses {', '.join(unknown)}, which a saved file may not run unasked. "
            f"If you have read the term and trust it: load(path, trusted=[{code!r}])."
        )
    return dataclasses.replace(
        expression,
        learned={item["call"]: _read_learned(item) for item in record["learned"]},
        categories={name: empty.dtype for name, empty in record["categories"].items()},
    )


def _read_learned(record: Mapping[str, Any]) -> Any:
    if "state" not in record:
        return record["value"]
    state = record["state"]
    if "degree" in state:
        n_knots = len(numbers(state["knots"], None))
        require(0 <= state["degree"] < n_knots // 2, "a spline's degree")
    names = {saved: name for name, saved in _STATE.items()}
    return {names.get(key, key.removeprefix("own:")): item for key, item in state.items()}


@dataclasses.dataclass
class _Names:
    formula: str
    columns: set[str]
    scope: Mapping[str, Any]

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def adopt(self, name: str) -> bool:
        return False

    def unknown(self, name: str) -> patsy.PatsyError:
        return patsy.PatsyError(f"{name!r} has no meaning in {self.formula}")


def _unknown_code(expression: Expression) -> Iterator[str]:
    if expression.python is None:
        return
    own = {*expression.constants, *expression.modules, *EDITIONS[expression.edition]}
    for node in ast.walk(ast.parse(expression.python, mode="eval").body):
        if isinstance(node, ast.Name):
            if node.id not in own and node.id not in _NAMES:
                yield node.id
        elif isinstance(node, ast.Attribute):
            if node.attr not in _ATTRIBUTES:
                yield f".{node.attr}"
        elif not isinstance(node, _SYNTAX):
            yield f"Python's {type(node).__name__} syntax"
