"""One factor of a formula, such as `log(dose)`: its names resolved once, its value on any rows."""

import ast
import builtins
import copy
import dataclasses
import functools
import importlib
import re
import unicodedata
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, ModuleType
from typing import Any, Protocol

import numpy as np
import pandas as pd
from patsy import PatsyError

from _modelkit import limits
from _modelkit.functions import KNOWN, RESERVED, Factor, check_basis, power
from _modelkit.syntax import QUOTED, formula_error
from _modelkit.values import (
    Values,
    is_text,
    listing,
    match_levels,
    plain_values,
    refuse_lookalike_labels,
)

# `and` and `or` bind as loosely as R's `&` and `|`; Python's own `&` and `|` do not.
_R_OPERATORS = {"^": "**", "&": " and ", "|": " or "}
_R_SPELLING = re.compile(rf"{QUOTED}|\^|&+|\|+|\bas\s*\.\s*(?=factor\b)")
_HANDLES_MISSING = {"fillna", "isna", "isnull", "notna", "notnull"}
_TAKES_A_LOOKUP = {"isin", "map", "replace"}


class Names(Protocol):
    """Where an expression finds what its names mean."""

    formula: str
    scope: Mapping[str, Any]

    def __contains__(self, name: str) -> bool: ...
    def adopt(self, name: str) -> bool: ...
    def unknown(self, name: str) -> PatsyError: ...


@dataclasses.dataclass(frozen=True)
class Expression:
    """All that is needed to evaluate a factor again, and no rows of data."""

    code: str
    columns: tuple[str, ...]
    python: str | None = None  # None for a bare column
    constants: dict[str, Any] = dataclasses.field(default_factory=dict)
    modules: dict[str, str] = dataclasses.field(default_factory=dict)
    # By call number: a transform's state, or a summary such as `x.mean()`, from the fitted rows.
    learned: dict[int, Any] = dataclasses.field(default_factory=dict)
    # Each Categorical's type in the fitted rows, so that `stage > "low"` keeps its order.
    categories: dict[str, pd.CategoricalDtype] = dataclasses.field(default_factory=dict)
    may_be_missing: frozenset[str] = frozenset()
    checks_labels: bool = True

    def learn(self, columns: Mapping[str, Values]) -> tuple["Expression", Any]:
        """Evaluate on the fitted rows, and keep what was learned from them."""
        for name in self.columns:
            if self.checks_labels and is_text(columns[name]):
                refuse_lookalike_labels(columns[name], name)
        if self.python is None:
            return self, self.evaluate(columns)
        types = {name: columns[name].dtype for name in self.columns}
        categories = {n: t for n, t in types.items() if isinstance(t, pd.CategoricalDtype)}
        learner = dataclasses.replace(self, learned={}, categories=categories)
        return learner, learner._run(columns, learner._learning_call)

    def evaluate(self, columns: Mapping[str, Values]) -> Any:
        """Plain values, or a `Factor` that holds them."""
        if self.python is None:
            return columns[self.columns[0]]
        return self._run(columns, self._learned_call)

    def _run(self, columns: Mapping[str, Values], call: Callable[..., Any]) -> Any:
        columns = {n: _as_fitted(columns[n], self.categories.get(n), n) for n in self.columns}
        namespace = {
            **KNOWN,
            **self.constants,
            **{name: importlib.import_module(module) for name, module in self.modules.items()},
            "_column": lambda name: _for_user_code(columns[name]),
            "_call": call,
            "_np": np,
            "_counted": _counted,
            "_power": power,
        }
        try:
            # Infinite and undefined values are reported afterwards, with their rows.
            with np.errstate(all="ignore"):
                value = eval(str(self.python), namespace)
            if not self.columns:
                return value
            if isinstance(value, Factor):
                return value._replace(values=_from_user_code(value.values))
            return _from_user_code(value)
        except Exception as error:
            raise PatsyError(
                f"{self.code} could not be evaluated. {type(error).__name__}: {error}"
                + _text_hint(self.columns, columns)
            ) from error

    def _learning_call(self, number: int, function: Any, /, *args: Any, **keywords: Any) -> Any:
        if hasattr(function, "__patsy_stateful_transform__"):
            check_basis(function, args, keywords)
            transform = function.__patsy_stateful_transform__()
            transform.memorize_chunk(*args, **keywords)
            transform.memorize_finish()
            self.learned[number] = vars(transform)
            return transform.transform(*args, **keywords)
        value = function(*args, **keywords)
        if np.isscalar(value) or isinstance(value, pd.Timestamp | pd.Timedelta):
            self.learned[number] = value
        return value

    def _learned_call(self, number: int, function: Any, /, *args: Any, **keywords: Any) -> Any:
        if number not in self.learned:
            return function(*args, **keywords)
        if hasattr(function, "__patsy_stateful_transform__"):
            transform = function.__patsy_stateful_transform__()
            vars(transform).update(self.learned[number])
            if function is KNOWN["bs"]:
                _check_within_knots(args[0], transform._all_knots)
            return transform.transform(*args, **keywords)
        return self.learned[number]


def resolve(code: str, names: Names, rows: bool = True) -> Expression:
    """Decide which names are columns and which come from the caller.

    With `rows=False` the code is an option's value, and names mean the caller's variables only.
    """
    if rows and code in names:
        return Expression(code, (code,))
    try:
        tree = ast.parse(_R_SPELLING.sub(_in_python_spelling, code).strip(), mode="eval")
    except (MemoryError, RecursionError):  # how Python's parser says that it is too deep
        raise _too_deep(code, names.formula) from None
    except (SyntaxError, ValueError):
        if rows and code.isidentifier():
            raise names.unknown(code) from None
        raise formula_error(
            f"{code} is not a column or a valid expression. Join terms with +, and write a name "
            "that holds spaces or signs as Q('name').",
            names.formula,
            code,
        ) from None
    if len(code) > limits.EXPRESSION_DEPTH and _depth(tree.body) > limits.EXPRESSION_DEPTH:
        raise _too_deep(code, names.formula)
    resolver = _Resolver(names, rows, code)
    body = resolver.visit(tree.body)
    if rows and not resolver.columns:
        raise names.unknown(next(reversed(resolver.outside), code))
    is_column = isinstance(body, ast.Call) and getattr(body.func, "id", "") == "_column"
    return Expression(
        code,
        tuple(resolver.columns),
        None if is_column else ast.unparse(body),
        resolver.constants,
        resolver.modules,
        may_be_missing=frozenset(name for name, needed in resolver.columns.items() if not needed),
        checks_labels=not re.search(r"\blevels\s*=|\.str\.", code),
    )


def _depth(root: ast.AST) -> int:
    """The longest chain of operations. `a and b and c` is a chain, as `a + b + c` is."""
    deepest, nodes = 0, [(root, 0)]
    while nodes:
        node, depth = nodes.pop()
        deepest = max(deepest, depth)
        step = len(node.values) - 1 if isinstance(node, ast.BoolOp) else 1
        nodes += [(child, depth + step) for child in ast.iter_child_nodes(node)]
    return deepest


def _too_deep(code: str, formula: str) -> PatsyError:
    return formula_error(
        f"This term chains more operations than the limit of {limits.EXPRESSION_DEPTH}. Compute "
        "it as a column beforehand.",
        formula,
        code,
    )


class _Resolver(ast.NodeTransformer):
    """Rewrites columns as `_column(name)` and calls as `_call(number, function, ...)`."""

    def __init__(self, names: Names, rows: bool, code: str) -> None:
        self.names, self.rows = names, rows
        # Python's parser respells some letters, such as the micro sign of a column `µg`.
        words = [] if code.isascii() else re.findall(r"[\w.]+", code)
        words += [word.partition(".")[0] for word in words]
        self.written = {unicodedata.normalize("NFKC", w): w for w in words if rows and w in names}
        self.columns: dict[str, bool] = {}  # whether a row needs a value there
        self.constants: dict[str, Any] = {}
        self.modules: dict[str, str] = {}
        self.outside: list[str] = []
        self.n_calls = 0
        self.adopting = True

    def column(self, name: str, needed: bool = True) -> ast.expr:
        self.columns[name] = needed or self.columns.get(name, False)
        return ast.Call(ast.Name("_column"), [ast.Constant(name)], [])

    def from_caller(self, name: str) -> None:
        value = self.names.scope[name]
        if isinstance(value, ModuleType):
            self.modules[name] = value.__name__
        else:
            self.constants[name] = value if callable(value) else copy.deepcopy(value)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        name = self.written.get(node.id, node.id)
        if self.rows and (name in self.names or (self.adopting and self.names.adopt(name))):
            return self.column(name)
        self.outside.append(name)
        if name in self.names.scope:
            self.from_caller(name)
        elif name not in KNOWN and not hasattr(builtins, name):
            raise self.names.unknown(name)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        dotted = ast.unparse(node)  # R's column names hold dots
        dotted = self.written.get(dotted, dotted)
        owner = dotted.rpartition(".")[0]
        owner = self.written.get(owner, owner)
        if self.rows and dotted in self.names:
            return self.column(dotted)
        if node.attr in _HANDLES_MISSING and self.rows and owner in self.names:
            return ast.Attribute(self.column(owner, needed=False), node.attr)
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if getattr(node.func, "id", "") == "Q":
            return self.quoted(node)
        self.n_calls += 1
        number = ast.Constant(self.n_calls)
        function = self.function(node.func)
        outer = self.adopting
        self.adopting = outer and getattr(node.func, "attr", "") not in _TAKES_A_LOOKUP
        args = [self.visit(arg) for arg in node.args]
        # `knots=k` is a setting even when `k` happens to be as long as the table.
        self.adopting = False
        keywords = [self.visit(keyword) for keyword in node.keywords]
        self.adopting = outer
        return ast.Call(ast.Name("_call"), [number, function, *args], keywords)

    def function(self, node: ast.expr) -> ast.expr:
        """A called name is never a column, so columns named `C` or `log` do no harm."""
        if not isinstance(node, ast.Name):
            return self.visit(node)
        theirs = self.names.scope.get(node.id)
        scalar_twin = node.id in KNOWN and isinstance(theirs, BuiltinFunctionType)  # math.log
        if callable(theirs) and node.id not in RESERVED and not scalar_twin:
            self.from_caller(node.id)
        elif node.id not in KNOWN and not hasattr(builtins, node.id):
            raise formula_error(
                f"{node.id}() is not a function that formulas know here, nor one of yours.",
                self.names.formula,
                node.id,
            )
        return node

    def quoted(self, node: ast.Call) -> ast.expr:
        if len(node.args) != 1 or not isinstance(node.args[0], ast.Constant):
            raise formula_error("Q() takes one column name in quotes.", self.names.formula, "Q")
        name = str(node.args[0].value)
        if not self.rows:
            problem = f"A setting cannot read a column. To give its name, write {name!r}."
            raise formula_error(problem, self.names.formula, name)
        if name not in self.names:
            raise self.names.unknown(name)
        return self.column(name)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if isinstance(node.op, ast.Pow):
            return ast.Call(ast.Name("_power"), [self.visit(node.left), self.visit(node.right)], [])
        if self.rows and isinstance(node.op, ast.Add | ast.Sub):  # NumPy's True + True is True
            left = ast.Call(ast.Name("_counted"), [self.visit(node.left)], [])
            return ast.BinOp(left, node.op, self.visit(node.right))
        return self.generic_visit(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        name = "logical_and" if isinstance(node.op, ast.And) else "logical_or"
        return functools.reduce(functools.partial(_numpy, name), map(self.visit, node.values))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if self.rows and isinstance(node.op, ast.Not | ast.Invert):
            return _numpy("logical_not", self.visit(node.operand))
        return self.generic_visit(node)


def _numpy(function: str, *args: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(ast.Name("_np"), function), list(args), [])


def _in_python_spelling(match: re.Match[str]) -> str:
    if match[0][0] in "\"'":
        return match[0]
    return _R_OPERATORS.get(match[0][0], "")


def _check_within_knots(values: Any, knots: Any) -> None:
    outside = values[(values < knots.min()) | (values > knots.max())]
    if len(outside):
        raise ValueError(
            f"The spline covers {knots.min():g} to {knots.max():g}, but new rows have "
            f"{listing(outside)}. Widen it with lower_bound= and upper_bound=, or use cr(), "
            "which extends linearly."
        )


def _counted(value: Any) -> Any:
    return value.astype(np.int64) if pd.api.types.is_bool_dtype(value) else value


def _as_fitted(values: Values, dtype: pd.CategoricalDtype | None, name: str) -> Values:
    if dtype is None:
        return values
    codes = match_levels(values, list(dtype.categories), name)
    unseen = (codes < 0) & ~pd.isna(values)
    if unseen.any() and dtype.ordered:
        raise ValueError(
            f"{name!r} holds {listing(pd.unique(values[unseen]))}, but the model knows only the "
            f"levels {listing(dtype.categories, 12)}. Recode or remove those rows."
        )
    return values if unseen.any() else pd.Categorical.from_codes(codes, dtype=dtype)


def _for_user_code(values: Values) -> Any:
    """A copy, since other terms read the same column and a user's function may write to it."""
    return pd.Series(values, copy=True) if values.ndim == 1 else values.copy()


def _from_user_code(value: Any) -> Values:
    if np.ndim(value) not in (1, 2):
        raise ValueError("A term must give one value for each row of the data.")
    if isinstance(value, pd.Series):
        value = value.array
    if isinstance(value, pd.arrays.NumpyExtensionArray) or not hasattr(value, "take"):
        value = np.asarray(value)
    elif isinstance(value, pd.DataFrame):
        value = value.to_numpy()
    return plain_values(value)


def _text_hint(used: tuple[str, ...], columns: Mapping[str, Values]) -> str:
    texts = [name for name in used if is_text(columns[name])]
    return f" Note that {texts[0]!r} holds text, such as {columns[texts[0]][0]!r}." if texts else ""
