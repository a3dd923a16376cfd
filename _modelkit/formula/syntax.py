"""Formula syntax: text in, text and terms out, before any data is touched.

Every use of patsy's half-public parser is in this file, and of its spacing in tokens.py.
"""

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from patsy import Origin, PatsyError
from patsy.desc import Evaluator, IntermediateExpr, Term
from patsy.infix_parser import Operator, ParseNode, Token, infix_parse
from patsy.redundancy import pick_contrasts_for_term

from _modelkit import limits
from _modelkit.formula import tokens
from _modelkit.formula.tokens import OPENER, QUOTED

# `||` is a binary bar followed by a unary one. `^` is R's spelling of `**`.
_BINDING = {"~": -100, "|": 50, "+": 100, "-": 100, "*": 200, "/": 200, "%in%": 250, ":": 300}
_BINDING |= {"**": 500, "^": 500}
_OPERATORS = [Operator(sign, 2, binding) for sign, binding in _BINDING.items()]
_OPERATORS += [Operator(sign, 1, _BINDING[sign]) for sign in "~|+-"]
_ATOMS = ["PYTHON_EXPR", "ZERO", "ONE", "NUMBER"]
_R_PACKAGES = ("base", "lme4", "splines", "stats", "survival")
_R_SPELLING = re.compile(
    rf"{QUOTED}|`([^`]+)`|(?<![\w.])([A-Za-z][\w.]*):::?(?=[A-Za-z])|\s+|!(?!=)|\\."
)
_MOST_UNDERLINED = 200
_TOO_DEEP = f"This nests deeper than the limit of {limits.NESTING}. Write it in fewer steps."


class Terms(NamedTuple):
    """One sum of terms. Each term is the code of its factors: `a:log(b)` is `("a", "log(b)")`."""

    intercept: bool
    terms: tuple[tuple[str, ...], ...]

    @property
    def codes(self) -> list[str]:
        """Each factor once, in order of appearance."""
        return list(dict.fromkeys(code for term in self.terms for code in term))


class Bar(NamedTuple):
    """`(effects | group)`, or `(effects || group)` when `independent`."""

    effects: str
    group: str
    independent: bool


class Call(NamedTuple):
    """`name(args, keyword=value)`, with each argument as text."""

    name: str
    args: list[str]
    keywords: dict[str, str]


def formula_error(message: str, formula: str, culprit: str) -> PatsyError:
    """An error that underlines the first place where `culprit` stands in the formula."""
    letters = "".join(culprit.split())
    spaced = r"\s*".join(map(re.escape, letters[:_MOST_UNDERLINED]))
    end = r"(?!\w)" * (len(letters) <= _MOST_UNDERLINED)
    found = re.search(rf"(?<!\w){spaced}{end}", formula)
    return PatsyError(message, Origin(formula, *found.span()) if found else None)


def sides(formula: str) -> tuple[str, str]:
    """The text to the left and to the right of `~`."""
    if not isinstance(formula, str):
        raise TypeError(f"The formula must be text such as 'y ~ x', not {type(formula).__name__}.")
    remedy = "Put the columns' names in a list, and write cols(names)."
    limits.refuse_over(limits.FORMULA_LENGTH, len(formula), "characters of formula", remedy)
    text = _R_SPELLING.sub(_in_patsy_spelling, formula).strip()
    _check_brackets(text)
    tree = _tree(text)
    if len(tree.args) != 2:
        raise formula_error("The formula needs a response, as in 'y ~ x'.", text, text)
    for side in tree.args:
        if side.type == "~":
            raise PatsyError("A formula has one '~'.", side.token)
    return _text(tree.args[0]), _text(tree.args[1])


def split_parts(right: str) -> list[str]:
    """The parts of `a | b`, split at bars outside parentheses."""
    node, parts = _parse(right), []
    while node.type == "|" and not _in_parentheses(node):
        if len(node.args) == 1:
            raise PatsyError("This bar has nothing to its left.", node.token)
        node, last = node.args
        parts.append(_text(last))
    return [_text(node), *reversed(parts)]


def split_bars(right: str) -> tuple[str, list[Bar]]:
    """The fixed part of a mixed-model formula, and its random-effect bars."""
    fixed, bars = [], []
    for sign, node in _summands(_parse(right)):
        if node.type == "PYTHON_EXPR" and (bar := _structured_bar(node)):
            if sign == "-":
                raise PatsyError("A random effect cannot be subtracted; leave it out.", node)
            bars.append(bar)
        elif node.type != "|":
            fixed.append(f"{sign} {_text(node)}")
        elif not _in_parentheses(node):
            raise PatsyError("Put a random effect in parentheses: y ~ x + (1 | group).", node.token)
        elif sign == "-":
            raise PatsyError("A random effect cannot be subtracted; leave it out.", node)
        elif len(node.args) == 1:
            raise PatsyError("Name the effects before the bar, as in (1 | group).", node)
        else:
            effects, group = node.args
            independent = group.type == "|" and len(group.args) == 1
            bars.append(
                Bar(_text(effects), _text(group.args[0] if independent else group), independent)
            )
    return " ".join(["1", *fixed]), bars


def _structured_bar(node: ParseNode) -> Bar | None:
    """lme4's `diag(x | g)`, which is `(x || g)`, and `us(x | g)`."""
    code = node.token.extra
    call = split_call(code) if code.startswith(("diag(", "us(")) else None
    if call is None or not call.args:
        return None
    rest, bars = split_bars(f"({call.args[0]})")
    if rest != "1" or len(bars) != 1:
        return None
    settings = [*call.args[1:], *call.keywords.values()]
    if call.keywords.keys() - {"hom"} or set(settings) - {"FALSE", "F", "False"}:
        problem = f"One variance for all effects is not fitted. Write {call.name}({call.args[0]})."
        raise PatsyError(problem, node)
    return bars[0]._replace(independent=call.name == "diag" or bars[0].independent)


def summands(right: str) -> list[tuple[str, str]]:
    """The sign and the text of each part of a sum."""
    return [(sign, _text(node)) for sign, node in _summands(_parse(right))]


def split_call(code: str) -> Call | None:
    """The pieces of `name(...)`, or None for any other code. Arguments need not be Python."""
    if not re.fullmatch(r"\w+\s*\(.*\)", code, re.DOTALL):
        return None
    (_, name, _), (_, _, opener), *rest = tokens.tokens_of(code)
    pieces, depth, start = [], 0, opener.end
    for _, token, origin in rest:
        if depth == 0 and token in (",", ")"):
            if token == ")" and origin.end < len(code):
                return None
            pieces.append(code[start : origin.start].strip())
            start = origin.end
        depth += (token in OPENER.values()) - (token in OPENER)
    call = Call(name, [], {})
    for piece in filter(None, pieces):
        if keyword := re.fullmatch(r"([\w.]+)\s*=(?!=)\s*(.*)", piece, re.DOTALL):
            if keyword[1] in call.keywords:
                raise formula_error(f"{keyword[1]}= is given twice.", code, piece)
            call.keywords[keyword[1]] = keyword[2]
        else:
            call.args.append(piece)
    return call


def factors_in(text: str) -> list[str]:
    """The code of each factor as written, subtracted ones too."""
    codes, nodes = [], [_parse(text)]
    while nodes:
        node = nodes.pop()
        nodes.extend(reversed(node.args))
        if node.type == "PYTHON_EXPR":
            codes.append(node.token.extra)
    return codes


def read_terms(text: str, expand: Callable[[str], list[str]] = lambda code: [code]) -> Terms:
    """Work out `+ - * / : **`. `expand` turns one factor, such as `.`, into a sum of factors."""
    value = _TermAlgebra(expand).eval(_parse(text))
    return Terms(not value.intercept_removed, tuple(term.factors for term in value.terms))


@functools.lru_cache(maxsize=64)
def codings(terms: Terms, numeric: frozenset[str]) -> list[tuple[tuple[str, ...], dict[str, bool]]]:
    """Each block of design columns, in patsy's order and with its full-rank coding.

    Each is the term, and for each of its categorical factors whether it keeps every level.
    """
    buckets: dict[frozenset[str], list[tuple[str, ...]]] = {frozenset(): [()] * terms.intercept}
    for term in terms.terms:
        count = sum(code not in numeric for code in term)
        if count > limits.CATEGORICALS_IN_A_TERM:
            raise PatsyError(
                f"{':'.join(term)} crosses {count} categorical variables, but the limit is "
                f"{limits.CATEGORICALS_IN_A_TERM}. Join them in one column, or cross fewer."
            )
        buckets.setdefault(frozenset(numeric.intersection(term)), []).append(term)
    blocks = []
    for bucket in buckets.values():
        spanned: set[object] = set()
        for term in sorted(bucket, key=len):
            blocks += [(term, own) for own in pick_contrasts_for_term(Term(term), numeric, spanned)]
    return blocks


class _TermAlgebra(Evaluator):
    """patsy's algebra on plain strings, with sums that do not recurse once for each term."""

    def __init__(self, expand: Callable[[str], list[str]]) -> None:
        super().__init__()
        self.expand = expand
        self.n_products = 0
        self.patsy = dict(self._evaluators)
        self.add_op("PYTHON_EXPR", 0, _TermAlgebra.factor)
        for operator in "+-":
            self.add_op(operator, 2, _TermAlgebra.sum)
        for operator in ("*", "/", ":"):
            self.add_op(operator, 2, _TermAlgebra.product)
        self.add_op("%in%", 2, _TermAlgebra.nesting)
        for operator in ("**", "^"):
            self.add_op(operator, 2, _TermAlgebra.power)
        for arity in (1, 2):
            self.add_op("|", arity, _TermAlgebra.misplaced_bar)
        self.add_op("VALUE", 0, lambda _, node: node.token)

    def factor(self, node: ParseNode) -> IntermediateExpr:
        codes = self.expand(node.token.extra)
        return IntermediateExpr(False, None, False, [Term([code]) for code in codes])

    def sum(self, node: ParseNode) -> IntermediateExpr:
        terms: dict[Term, None] = {}
        intercept = None
        for sign, summand in _summands(node):
            value = self.eval(summand)
            if value.intercept or (value.intercept_removed and len(summand.args) < 2):
                intercept = value.intercept == (sign == "+")
            for term in value.terms:
                if sign == "+":
                    terms[term] = None
                else:
                    terms.pop(term, None)
        return IntermediateExpr(bool(intercept), node.origin, intercept is False, terms)

    def product(self, node: ParseNode) -> IntermediateExpr:
        left, right = map(self.eval, node.args)
        return self.cross(node.type, left, right, node)

    def nesting(self, node: ParseNode) -> IntermediateExpr:
        """`a %in% b` crosses each term of `a` with all of `b`."""
        if re.match(r"""c\s*\(|[\d'"[]""", _text(node.args[1])):
            raise PatsyError(f"Outside I(), %in% nests terms. Write I({_text(node)}).", node)
        left, right = map(self.eval, node.args)
        everything = Term([code for term in right.terms for code in term.factors])
        outer = IntermediateExpr(right.intercept, right.intercept_origin, False, [everything])
        return self.cross(":", left, outer, node)

    def cross(
        self, operator: str, left: IntermediateExpr, right: IntermediateExpr, node: ParseNode
    ) -> IntermediateExpr:
        self.n_products += len(left.terms) * len(right.terms)
        if self.n_products > limits.CROSSED_TERMS:
            raise PatsyError(
                f"This multiplies out to more terms than the limit of {limits.CROSSED_TERMS:,}. "
                "Cross fewer variables.",
                node,
            )
        operands = [ParseNode("VALUE", value, [], node.origin) for value in (left, right)]
        return self.patsy[operator, 2](self, ParseNode(operator, None, operands, node.origin))

    def power(self, node: ParseNode) -> IntermediateExpr:
        base, exponent = self.eval(node.args[0]), node.args[1]
        if len(base.terms) == 1:
            raise PatsyError(
                f"Outside I(), '{node.type}' crosses terms and does nothing to a single one. "
                f"For a power write I({_text(node)}).",
                node,
            )
        written = _text(exponent).strip("() ")
        if not re.fullmatch(r"[1-9][0-9]*", written):
            raise PatsyError(f"'{node.type}' takes a whole number from 1 up.", exponent)
        crossed, terms = base, base.terms
        for _ in range(1, int(min(len(base.terms), float(written)))):
            crossed = self.cross(":", base, crossed, node)
            terms += crossed.terms
        if base.intercept:
            raise PatsyError("The intercept cannot be crossed with other terms.", node)
        return IntermediateExpr(False, None, False, terms)

    def misplaced_bar(self, node: ParseNode) -> IntermediateExpr:
        raise PatsyError("A bar cannot be part of an interaction or stand inside a term.", node)


def _summands(node: ParseNode) -> list[tuple[str, ParseNode]]:
    found = []
    while node.type in ("+", "-") and len(node.args) == 2:
        found.append((node.type, node.args[1]))
        node = node.args[0]
    first = (node.type, node.args[0]) if node.type in ("+", "-") else ("+", node)
    return [first, *reversed(found)]


@functools.lru_cache(maxsize=32)
def _tree(text: str) -> ParseNode:
    """Cached, because parsing is a fifth of a small fit and loops refit one formula."""
    tree = infix_parse(_terms_and_operators(text.strip() or "~ 1"), _OPERATORS, _ATOMS)
    if tree.type != "~":
        tree = ParseNode("~", None, [tree], tree.origin)
    nodes = [(tree, -1)]
    while nodes:
        node, depth = nodes.pop()
        if depth > limits.NESTING + 1:  # the whole side is one more sum
            raise PatsyError(_TOO_DEEP, node)
        is_sum = node.type in ("+", "-") and len(node.args) == 2
        nodes += [(arg, depth + (k > 0 or not is_sum)) for k, arg in enumerate(node.args)]
    return tree


def _terms_and_operators(text: str) -> Iterator[Token]:
    """A factor runs on to the next operator outside its own brackets."""
    factor: list[tokens.Token] = []
    depth = 0
    for token in tokens.tokens_of(text):
        word = token.text
        if depth or not (word in _BINDING or word in (")", "||") or (word == "(" and not factor)):
            depth += (word in OPENER.values()) - (word in OPENER)
            factor.append(token)
            continue
        if factor:
            yield _atom(factor)
            factor = []
        brackets = {"(": [Token.LPAREN], ")": [Token.RPAREN], "||": ["|", "|"]}
        yield from (Token(kind, token.origin) for kind in brackets.get(word, [word]))
    if factor:
        yield _atom(factor)


def _atom(factor: list[tokens.Token]) -> Token:
    code, kind = factor[0].text if len(factor) == 1 else tokens.spelled(factor), "PYTHON_EXPR"
    if len(factor) == 1 and factor[0].kind == tokens.NUMBER:
        kind = {"0": "ZERO", "1": "ONE"}.get(code, "NUMBER")
    return Token(kind, Origin.combine(token.origin for token in factor), extra=code)


def _parse(text: str) -> ParseNode:
    tree = _tree(text)
    if tree.token is not None:
        raise PatsyError("A formula has one '~'.", tree.token)
    return tree.args[0]


def _text(node: ParseNode) -> str:
    return node.origin.relevant_code()


def _in_parentheses(node: ParseNode) -> bool:
    return node.origin.end > node.args[-1].origin.end


def _in_patsy_spelling(match: re.Match[str]) -> str:
    """Backticks become Q(), `!` becomes `not`, `stats::` goes, and line breaks become spaces."""
    if match[1]:
        return f"Q({match[1]!r})"
    if match[2] in _R_PACKAGES:
        return ""
    if match[2] and re.match(r"[\w.]+\s*\(", match.string[match.end() :]):
        problem = f"Formulas know no functions of {match[2]}, only of {', '.join(_R_PACKAGES)}."
        raise PatsyError(
            f"{problem} Compute the column first.", Origin(match.string, *match.span())
        )
    return " " if match[0].isspace() else {"!": "not "}.get(match[0], match[0])


def _check_brackets(text: str) -> None:
    opened: list[re.Match[str]] = []
    for mark in re.finditer(QUOTED + r"""|[][(){}"'`#]""", text):
        place = Origin(text, *mark.span())
        if mark[0] in OPENER.values():
            opened.append(mark)
            if len(opened) > limits.NESTING:
                raise PatsyError(_TOO_DEEP, place)
        elif mark[0] in OPENER:
            if not opened or opened.pop()[0] != OPENER[mark[0]]:
                raise PatsyError(f"This '{mark[0]}' has no '{OPENER[mark[0]]}' to match.", place)
        elif mark[0] == "#":
            raise PatsyError("Write a column name that holds '#' as Q('name').", place)
        elif len(mark[0]) == 1:
            raise PatsyError("This quotation mark is never closed.", place)
    if opened:
        place = Origin(text, *opened[-1].span())
        raise PatsyError(f"This '{opened[-1][0]}' is never closed.", place)
