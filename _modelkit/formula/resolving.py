"""From a factor's code to an `Expression`: which names are columns, and which the caller's."""

import ast
import builtins
import copy
import functools
import re
from types import BuiltinFunctionType, ModuleType
from typing import Any

import numpy as np
from patsy import PatsyError

from _modelkit import limits
from _modelkit.formula.expression import Expression
from _modelkit.formula.functions import EDITION, EDITIONS, RESERVED, Function
from _modelkit.formula.functions.contrasts import SHORT_NAMES
from _modelkit.formula.syntax import formula_error
from _modelkit.formula.translation import Namespace, as_python, unknown_function

_HANDLES_MISSING = {"fillna", "isna", "isnull", "notna", "notnull"}
_TAKES_A_LOOKUP = {"isin", "map", "replace"}
# All but the first argument are settings, even if one happens to be as long as the table.
_OF_ONE_COLUMN = {"_in", "bs", "cut", "factor", "findInterval", "ns", "nsk", "ordered", "quantile"}
_COUNTS_LEVELS = {"as_double", "as_integer", "as_numeric", "relevel"}
# Where R has a value though a column is missing, and where it has none though all are there.
_FILLS_GAPS = {"_in", "_and", "_or", "addNA", "exclude=", "ifelse", "is_na", "na_rm="}
_MAKES_GAPS = {"NA", "NA_character_", "NA_integer_", "NA_real_", "NaN", "cut", "levels="}
_MAKES_GAPS |= {"as_double", "as_integer", "as_numeric"}
# A term without these, and without the caller's variables, gives each row a value of its own.
_MAY_MIX_ROWS = {"foreign", "container", "_range", "as_ordered", "c", "levels=", "ordered", "rank"}
_MAY_MIX_ROWS |= {"_in", "findInterval", "rep", "seq"}
_COMPARISONS = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}


def resolve(code: str, names: Namespace, rows: bool = True, edition: int = EDITION) -> Expression:
    """With `rows=False` the code is an option's value, in which no name is a column."""
    if rows and code in names:
        return Expression(code, (code,), edition=edition)
    tree = _parsed(code, names, rows)
    resolver = (_Resolver if edition == 1 else _RResolver)(names, rows, code, edition)
    body = resolver.visit(tree)
    if rows and not resolver.columns:
        raise names.unknown(next(reversed(resolver.outside), code))
    return Expression(
        code,
        tuple(resolver.columns),
        None if _column_in(body) else ast.unparse(body),
        resolver.constants,
        resolver.modules,
        may_be_missing=frozenset(resolver.optional_columns()),
        checks_labels=not re.search(r"\blevels\s*=|\.str\.", code),
        edition=edition,
        makes_gaps=not _MAKES_GAPS.isdisjoint(resolver.uses),
        counts_levels=not _COUNTS_LEVELS.isdisjoint(resolver.uses),
        is_rowwise=edition > 1
        and not resolver.constants
        and _MAY_MIX_ROWS.isdisjoint(resolver.uses),
    )


def _parsed(code: str, names: Namespace, rows: bool) -> ast.expr:
    try:
        tree = ast.parse(as_python(code, names, rows).strip(), mode="eval").body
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
    if len(code) > limits.EXPRESSION_DEPTH and _depth(tree) > limits.EXPRESSION_DEPTH:
        raise _too_deep(code, names.formula)
    return tree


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


def _call(function: str, *args: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(function), list(args), [])


def _column_in(node: ast.AST) -> str | None:
    """The column that a resolved node reads, if it does no more than that."""
    match node:
        case ast.Call(ast.Name("_column"), [ast.Constant(str(name))]):
            return name
    return None


class _Resolver(ast.NodeTransformer):
    """Rewrites columns as `_column(name)` and calls as `_call(number, function, ...)`.

    Operators get the meaning that they had in the first edition.
    """

    def __init__(self, names: Namespace, rows: bool, code: str, edition: int) -> None:
        self.names, self.rows, self.code, self.known = names, rows, code, EDITIONS[edition]
        self.columns: dict[str, int] = {}  # how often each is read
        self.guarded: list[str] = []  # each reading that allows for a missing value
        self.constants: dict[str, object] = {}
        self.modules: dict[str, str] = {}
        self.outside: list[str] = []
        self.uses: set[str] = set()
        self.n_calls = 0
        self.adopting = True

    def optional_columns(self) -> list[str]:
        """Those in which a row may lack a value."""
        unquoted = (name for name in self.columns if f"{name}." in self.code)
        return [name for name in unquoted if self.guarded.count(name) == self.columns[name]]

    def column(self, name: str) -> ast.expr:
        self.columns[name] = self.columns.get(name, 0) + 1
        return _call("_column", ast.Constant(name))

    def from_caller(self, name: str) -> None:
        value = self.names.scope[name]
        if isinstance(value, ModuleType):
            self.modules[name] = value.__name__
        else:
            self.constants[name] = value if callable(value) else copy.deepcopy(value)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        name = node.id
        if self.rows and (name in self.names or (self.adopting and self.names.adopt(name))):
            return self.column(name)
        self.outside.append(name)
        if name in self.names.scope:
            self.from_caller(name)
        elif name not in self.known and not hasattr(builtins, name):
            raise self.names.unknown(name)
        else:
            self.uses.add(name)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if node.attr in _HANDLES_MISSING and (name := _column_in(node.value)):
            self.guarded.append(name)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if getattr(node.func, "id", "") == "Q":
            return self.quoted(node)
        self.n_calls += 1
        number = ast.Constant(self.n_calls)
        function = self.function(node.func)
        outer, args = self.adopting, []
        self.adopting = outer and getattr(node.func, "attr", "") not in _TAKES_A_LOOKUP
        for arg in node.args:
            args.append(self.visit(arg))
            self.adopting &= getattr(function, "id", "") not in _OF_ONE_COLUMN
        # `knots=k` is a setting even when `k` happens to be as long as the table.
        self.adopting = False
        keywords = [self.visit(keyword) for keyword in node.keywords]
        self.adopting = outer
        return ast.Call(ast.Name("_call"), [number, function, *args], keywords)

    def function(self, node: ast.expr) -> ast.expr:
        """A called name is never a column, so columns named `C` or `log` do no harm."""
        if not isinstance(node, ast.Name):
            return self.visit(node)
        if self.is_callers(node.id):
            self.from_caller(node.id)
        elif node.id not in self.known and not hasattr(builtins, node.id):
            raise unknown_function(node.id, self.names.formula)
        return node

    def is_callers(self, name: str) -> bool:
        theirs = self.names.scope.get(name)
        scalar_twin = name in self.known and isinstance(theirs, BuiltinFunctionType)  # math.log
        return callable(theirs) and name not in RESERVED and not scalar_twin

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
        left, right = self.visit(node.left), self.visit(node.right)
        if isinstance(node.op, ast.Pow):
            return _call("_power", left, right)
        is_sum = self.rows and isinstance(node.op, ast.Add | ast.Sub)
        return ast.BinOp(_call("_counted", left) if is_sum else left, node.op, right)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        name = "_np.logical_and" if isinstance(node.op, ast.And) else "_np.logical_or"
        return functools.reduce(functools.partial(_call, name), map(self.visit, node.values))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if self.rows and isinstance(node.op, ast.Not | ast.Invert):
            return _call("_np.logical_not", self.visit(node.operand))
        return self.generic_visit(node)


class _RResolver(_Resolver):
    """Gives operators R's meaning, missing values included."""

    def optional_columns(self) -> list[str]:
        """Only R's functions pass a missing value on. Others might make a number of it."""
        if "foreign" not in self.uses and not _FILLS_GAPS.isdisjoint(self.uses):
            return list(self.columns)
        return self.guarded

    def is_callers(self, name: str) -> bool:
        """`from numpy import log` must not make the 2 of `log(x, 2)` a place for the output."""
        theirs = self.names.scope.get(name)
        is_twin = name in self.known and theirs is getattr(np, name, None)
        return super().is_callers(name) and not (is_twin and isinstance(theirs, np.ufunc))

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Attribute | ast.Subscript | ast.List | ast.Tuple):
            self.uses.add("container")
        return super().visit(node)

    def own_name(self, node: ast.AST) -> str | None:
        """The name of the function that `node` calls, if that is one of R's."""
        name = getattr(getattr(node, "func", None), "id", "")
        is_own = name in RESERVED or isinstance(self.known.get(name), Function)
        return name if is_own and not self.is_callers(name) else None

    def visit_Call(self, node: ast.Call) -> ast.expr:
        name = self.own_name(node)
        if getattr(node.func, "id", "") == "Q":
            return self.quoted(node)
        self.uses.add(name or "foreign")
        if name == "C":
            self.name_contrasts(node)
        elif name in ("factor", "ordered") and len(node.args) + len(node.keywords) > 1:
            self.uses |= {"levels=", "exclude="} if _excludes(node) else {"levels="}
        elif name in ("pmax", "pmin") and node.keywords:
            self.uses.add("na_rm=")
        call = super().visit_Call(node)
        if name in ("is_na", "addNA") and isinstance(call, ast.Call):
            self.guarded += filter(None, map(_column_in, ast.walk(call)))
        return call

    def name_contrasts(self, node: ast.Call) -> None:
        given = [*node.args[1:2], *(k.value for k in node.keywords if k.arg == "contr")]
        for word in given:
            if isinstance(word, ast.Name) and word.id in SHORT_NAMES:
                is_theirs = word.id in self.names.scope and word.id not in self.names
                word.id = word.id if is_theirs else f"contr_{word.id}"

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        match node.slice:
            case ast.Call(ast.Name("_whole_columns"), [positions]):
                return _call("_whole_columns", self.visit(node.value), self.visit(positions))
        name = self.own_name(node.value)
        if name and not getattr(self.known[name], "rowwise", True):
            if not isinstance(node.slice, ast.Slice):
                return _call("_element", self.visit(node.value), self.visit(node.slice))
            if node.slice.lower and node.slice.upper and not node.slice.step:
                ends = _call("_range", node.slice.lower, node.slice.upper)
                return _call("_element", self.visit(node.value), self.visit(ends))
        return self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if isinstance(node.op, ast.MatMult):
            self.uses.add("foreign")
        left, right = (self.counted(side) for side in (node.left, node.right))
        if isinstance(node.op, ast.Pow):
            return _call("_power", left, right)
        return ast.BinOp(left, node.op, right)

    def counted(self, node: ast.expr) -> ast.expr:
        is_number = isinstance(node, ast.BinOp | ast.Constant)
        return self.visit(node) if is_number else _call("_counted", self.visit(node))

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) > 1 or type(node.ops[0]) not in _COMPARISONS:
            return self.generic_visit(node)
        sides = map(self.visit, (node.left, *node.comparators))
        return _call("_compare", ast.Constant(_COMPARISONS[type(node.ops[0])]), *sides)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        name = "_and" if isinstance(node.op, ast.And) else "_or"
        self.uses.add(name)
        return functools.reduce(functools.partial(_call, name), map(self.visit, node.values))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not) or (self.rows and isinstance(node.op, ast.Invert)):
            return _call("_not", self.visit(node.operand))
        return ast.UnaryOp(node.op, self.counted(node.operand))


def _excludes(node: ast.Call) -> bool:
    return len(node.args) > 3 or any(str(k.arg).startswith("e") for k in node.keywords)
