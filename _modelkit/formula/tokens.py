"""The words of a formula. Python's tokenizer refuses some of R's, and differs between versions."""

import re
import tokenize
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from patsy import Origin, PatsyError
from patsy.tokens import pretty_untokenize

QUOTED = r"\"(?:[^\"\\]|\\.)*\"|'(?:[^'\\]|\\.)*'"
OPENER = {")": "(", "]": "[", "}": "{"}
NAME, NUMBER, STRING, SIGN = tokenize.NAME, tokenize.NUMBER, tokenize.STRING, tokenize.OP
KEYWORDS = {"and", "else", "for", "if", "in", "is", "lambda", "not", "or"}

_LETTER = r"(?:\w|[^\x00-\x7f\s])"
_NAME = rf"{_LETTER}(?:{_LETTER}|\.)*"
_WHOLE = r"\d+(?:_\d+)*"
_DIGITS = rf"(?:{_WHOLE}(?:\.(?:{_WHOLE})?)?|\.{_WHOLE})(?:[eE][-+]?\d+)?"
_TOKEN = re.compile(
    rf"([rRbBuUfF]{{0,2}}(?:{QUOTED}))"
    rf"|((?:0[xX][\da-fA-F]+|{_DIGITS})[jJL]?(?!{_LETTER}|\.))"
    rf"|((?:(?<![\w)\]'\"])\.)?{_NAME})"
    r"|(%in%|%/?%|\*\*|//|<<|>>|&&|\|\||[<>=!]=|[-+*/%^&|~@<>=!:;,.()[\]{}])"
    r"|(\S)"
)
_KINDS = (STRING, NUMBER, NAME, SIGN)


class Token(NamedTuple):
    """A name runs on through its dots, whether it is R's `ki.67` or Python's `np.log`."""

    kind: int
    text: str
    origin: Origin


def tokens_of(text: str) -> Iterator[Token]:
    """The tokens of `text`, or an error at a character that no formula can hold."""
    for match in _TOKEN.finditer(text):
        origin, group = Origin(text, *match.span()), match.lastindex or 0
        if match[0] == "$":
            problem = "Name a column by itself, as x for table$x, or as Q('name') if it holds '$'."
            raise PatsyError(problem, origin)
        if group > len(_KINDS):
            problem = f"Write a column name that holds {match[0]!r} as Q('name')."
            raise PatsyError(problem, origin)
        yield Token(_KINDS[group - 1], match[0], origin)


def is_name(text: str) -> bool:
    """Whether a formula reads `text` as one name, with no need of quoting."""
    match = _TOKEN.fullmatch(text)
    return match is not None and match.lastindex == 1 + _KINDS.index(NAME)


def with_ranges(tokens: Sequence[Token]) -> Iterator[tuple[Token, bool]]:
    """Each token, and whether it is R's `:` rather than that of a slice, a dict or a lambda."""
    opened, lambdas = ["("], 0
    for k, token in enumerate(tokens):
        if token.text == "," and k and tokens[k - 1].text == "[":  # only R writes m[, 2:3]
            opened[-1] = "("
        elif token.text in OPENER.values():
            opened.append(token.text)
        elif token.text in OPENER and len(opened) > 1:
            opened.pop()
        is_colon = token.text == ":"
        yield token, is_colon and opened[-1] == "(" and not lambdas
        lambdas = max(0, lambdas + (token.text == "lambda") - is_colon)


def spelled(tokens: Sequence[Token]) -> str:
    """A factor's code, spaced as patsy would space it, since that names the coefficients."""
    typed = []
    for token, is_range in with_ranges(tokens):
        if is_range:
            typed.append((SIGN, "\n"))  # a colon, but one that gets no space after it
        elif token.text in ("%in%", "%%", "%/%", "&&", "||"):
            typed.append((SIGN, f" {token.text} "))
        else:
            typed.append((token.kind, token.text))
    return str(pretty_untokenize(typed)).replace("\n", ":")
