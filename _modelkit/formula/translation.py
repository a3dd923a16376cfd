"""The code of one factor, in any mixture of R and Python, as Python."""

import builtins
import functools
import itertools
import keyword
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from patsy import PatsyError

from _modelkit.formula.functions import KNOWN, NOT_FITTED, python_name
from _modelkit.formula.syntax import formula_error
from _modelkit.formula.tokens import (
    KEYWORDS,
    NAME,
    NUMBER,
    OPENER,
    SIGN,
    Token,
    tokens_of,
    with_ranges,
)

# `and` and `or` bind as loosely as R's `&` and `|`; Python's own `&` and `|` do not.
_SPELLINGS = {"^": "**", "&": "and", "&&": "and", "|": "or", "||": "or", "!": "not"}
_RANGE = "%:%"
# Python has nothing that binds as these do: looser than a sign, and tighter than a product.
_SPECIAL = {"%in%": "_in({}, {})", "%%": "(({}) % ({}))", "%/%": "(({}) // ({}))"}
_NEVER_COLUMNS = {"and", "or", "not", "True", "False", "None"}
_LOOSER_THAN_NOT = {",", "and", "or", "if", "else", "=", ":"}


class Namespace(Protocol):
    """Where an expression finds what its names mean."""

    formula: str
    scope: Mapping[str, Any]

    def __contains__(self, name: str) -> bool: ...
    def adopt(self, name: str) -> bool: ...
    def unknown(self, name: str) -> PatsyError: ...


class _Piece(NamedTuple):
    text: str
    is_operand: bool


def as_python(code: str, names: Namespace, rows: bool) -> str:
    """Columns that Python cannot spell become `Q(name)`, unless `rows` is False."""
    marked = list(with_ranges(list(tokens_of(code))))
    texts = [token.text for token, _ in marked]
    levels: list[list[_Piece]] = [[]]
    for (token, is_range), before, after in zip(
        marked, ["", *texts], [*texts[1:], ""], strict=False
    ):
        if token.text in OPENER.values():
            levels.append([_Piece(token.text, False)])
        elif token.text in OPENER and len(levels) > 1:
            opener, *inside = levels.pop()
            levels[-1].append(_Piece(_bracketed(opener.text, inside, token.text), True))
        elif token.kind == NAME:
            # After a dot or a bracket, the name is an attribute.
            text = token.text if before == "." else _name(token.text, after, names, rows)
            levels[-1].append(_Piece(text, text not in KEYWORDS))
        else:
            levels[-1].append(_other(token, is_range))
    if len(levels) > 1:
        raise SyntaxError("a bracket is never closed")
    return _joined(levels[0])


def _other(token: Token, is_range: bool) -> _Piece:
    if token.kind == NUMBER:
        text = token.text.removesuffix("L")
        return _Piece((text.lstrip("0") or "0") if text.isdigit() else text, True)
    if token.kind == SIGN and token.text != ".":
        return _Piece(_RANGE if is_range else _SPELLINGS.get(token.text, token.text), False)
    return _Piece(token.text, True)


def _name(name: str, after: str, names: Namespace, rows: bool) -> str:
    if after == "=":
        return python_name(name)
    is_called = after == "(" and name not in KEYWORDS
    if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
        return name
    # The longest column that the name starts with: the rest is a method, as in `ki.67.fillna`.
    parts = name.split(".")
    for count in range(len(parts) - is_called, 0, -1) if rows else ():
        column = ".".join(parts[:count])
        is_function = count < len(parts) and python_name(name) in KNOWN  # whatever a column `as` is
        if column in names and column not in _NEVER_COLUMNS and not is_function:
            if not all(map(str.isidentifier, parts[count:])):
                raise names.unknown(name)
            return ".".join([f"Q({column!r})", *parts[count:]])
    if name in KEYWORDS | _NEVER_COLUMNS or python_name(name) in KNOWN:
        return python_name(name) if "." in name else name
    owner = parts[0]
    is_defined = owner in names.scope or owner in KNOWN or hasattr(builtins, owner)
    if is_defined and all(map(str.isidentifier, parts)):
        return name
    raise unknown_function(name, names.formula) if is_called else names.unknown(name)


def unknown_function(name: str, formula: str) -> PatsyError:
    """The error for a call that neither the formula language nor the caller defines."""
    problem = NOT_FITTED.get(name.partition(".")[0])
    problem = problem or "is not a function that formulas know here, nor one of yours."
    return formula_error(f"{name}() {problem}", formula, name)


def _bracketed(opener: str, inside: list[_Piece], closer: str) -> str:
    items = [
        list(item)
        for is_comma, item in itertools.groupby(inside, lambda piece: piece.text == ",")
        if not is_comma
    ]
    if opener == "[" and len(items) == 1 and inside[0].text == ",":  # R's m[, j], counted from 1
        return f"[_whole_columns({_joined(items[0])})]"
    named = [item[1:2] == [_Piece("=", False)] for item in items]
    if opener == "(" and named != sorted(named):  # R takes named arguments in any place
        items.sort(key=lambda item: item[1:2] == [_Piece("=", False)])
        return f"({', '.join(map(_joined, items))})"
    return f"{opener}{_joined(inside)}{closer}"


def _joined(pieces: list[_Piece]) -> str:
    """The contents of one pair of brackets."""
    for k in reversed(range(1, len(pieces))):
        before = pieces[k - 1]
        is_loose = before.is_operand or before.text in _LOOSER_THAN_NOT | {"is"}
        if pieces[k].text == "not" and not is_loose:  # R reads `a * !b`, and Python does not
            ends = (j for j in range(k, len(pieces)) if pieces[j].text in _LOOSER_THAN_NOT)
            end = next(ends, len(pieces))
            pieces[k:end] = [_Piece(f"({_joined(pieces[k:end])})", True)]
    return " ".join(map(_with_special_operators, _tight_runs(pieces)))


def _tight_runs(pieces: list[_Piece]) -> Iterator[list[str]]:
    """Split at every operator that binds more loosely than R's `%in%`."""
    run: list[str] = []
    follows_operand = False
    for text, is_operand in pieces:
        is_sign = text in ("+", "-") and not follows_operand
        if is_operand or is_sign or text in ("**", _RANGE, *_SPECIAL):
            run.append(text)
        else:
            yield from (run, [text])
            run = []
        follows_operand = is_operand
    yield run


def _with_special_operators(run: list[str]) -> str:
    operands: list[list[list[str]]] = [[[]]]  # each is the ends of a range, or a single value
    for text in run:
        if text in _SPECIAL:
            operands.append([[]])
        elif text == _RANGE:
            operands[-1].append([])
        else:
            operands[-1][-1].append(text)
    if run and not all(end for operand in operands for end in operand):
        raise SyntaxError("an operator lacks an operand")
    joined, *others = (
        functools.reduce("_range({}, {})".format, map(" ".join, operand)) for operand in operands
    )
    for operator, other in zip(filter(_SPECIAL.__contains__, run), others, strict=True):
        joined = _SPECIAL[operator].format(joined, other)
    return joined
