"""The names of the rules for what follows the last event."""

import math

from _modelkit.arguments import check_choice
from _modelkit.survival.tail import ZERO, Tail
from curetree.latency.extrapolation import baseline_of
from curetree.likelihood.parts import CureFit, Parts

WITHDRAWN = ("soft", "light")


def check_tail(name: str) -> None:
    if isinstance(name, str) and name in WITHDRAWN:
        raise ValueError(
            f"There is no tail={name!r}. Leave tail out to let the data choose, or give "
            "tail='power' to let the hazard go on after the last event."
        )
    check_choice("tail", name, ("auto", "zero", "power"))


def tail_of(fit: CureFit | Parts) -> Tail:
    """The tail that `fit` was made under. A parametric latency ignores it."""
    baseline = baseline_of(fit.latency)
    return ZERO if baseline is None else baseline.data.tail


def tail_name(fit: CureFit | Parts) -> str:
    if baseline_of(fit.latency) is None:
        return "parametric"
    return "zero" if math.isinf(tail_of(fit).added) else "power"
