"""A response that is written as a log or a root, and the way back from it."""

import math
import re
from typing import NamedTuple

import numpy as np
from patsy import PatsyError

from _modelkit.formula.syntax import split_call, summands
from _modelkit.results.means import Scale

_BASES = {"log": math.e, "log1p": math.e, "log2": 2.0, "log10": 10.0}


class Transformation(NamedTuple):
    """Of `name` plus `shift`."""

    name: str
    shift: float
    log_base: float  # the natural log of the logarithm's base; NaN for a square root

    @property
    def scale(self) -> Scale:
        _, shift, base = self
        if math.isnan(base):
            return Scale(
                lambda y: np.sqrt(y + shift),
                lambda root: root.clip(min=0.0) ** 2 - shift,
                lambda root: 2 * root,
            )
        return Scale(
            lambda y: np.log(y + shift) / base,
            lambda log: np.exp(base * log) - shift,
            lambda log: base * np.exp(base * log),
        )


def read_transformation(code: str) -> Transformation | None:
    """From such text as `log(y)`, `I(np.log2(y / base))` or `sqrt(0.5 + y)`."""
    if (call := split_call(re.sub(r"^(np|numpy)\.", "", code.strip()))) is None or not call.args:
        return None
    inner, *others = (*call.args, *call.keywords.values())
    if call.name == "I" and not others:
        return read_transformation(inner)
    base = _BASES.get(call.name, math.nan)
    if call.name == "log" and len(others) == 1:
        base = _number(others[0])
    elif others:
        return None
    if not (base > 1 or call.name == "sqrt"):
        return None
    name, shift = inner, 0.0
    try:
        parts = summands(inner)
    except PatsyError:  # It is arithmetic, which need not read as a formula.
        parts = []
    if [sign for sign, _ in parts] == ["+", "+"]:
        for (_, one), (_, other) in parts, parts[::-1]:
            name, shift = (name, shift) if math.isnan(_number(other)) else (one, _number(other))
    return Transformation(name, shift + (call.name == "log1p"), math.log(base))


def _number(text: str) -> float:
    return float(text) if re.fullmatch(r"[\d.]*\d\.?(e[+-]?\d+)?", text.strip()) else math.nan
