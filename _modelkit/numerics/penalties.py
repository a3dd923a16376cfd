"""The lasso, MCP, SCAD and ridge penalties on one coefficient.

All share one form. The sparse part's derivative in |b| is `slope` up to `knee`, falls in a
straight line to zero at `end`, and stays there. The ridge part is ½ `ridge` b².
"""

import math
from typing import NamedTuple

from _modelkit.numerics.compiled import lean_kernel

# For each penalty that levels off: the default concavity, and the value it must exceed.
_CONCAVITY = {"mcp": (3.0, 1.0), "scad": (3.7, 2.0)}
_NAMES = ("mcp", "scad", "lasso", "ridge")


class Penalty(NamedTuple):
    """A penalty at one λ, as kernels take it. Every field is a float."""

    slope: float
    knee: float
    end: float
    ridge: float

    @property
    def ceiling(self) -> float:
        """The level at which the sparse part stops growing: infinite for the lasso."""
        return 0.5 * self.slope * (self.knee + self.end) if self.slope > 0.0 else 0.0


class PenaltyShape(NamedTuple):
    """A penalty without its λ. Build it with `penalty_shape`."""

    name: str
    l1_ratio: float
    concavity: float

    def at(self, lam: float, curvature: float = 1.0) -> Penalty:
        """The penalty at `lam`.

        MCP and SCAD are meant for a loss whose second derivative is 1. Given another
        `curvature` c, the sparse part becomes P(c b) / c, which leaves the lasso as it is.
        """
        slope = float(lam * self.l1_ratio)
        ridge = float(lam - slope)
        if self.name not in _CONCAVITY:
            return Penalty(slope, math.inf, math.inf, ridge)
        reach = float(slope / curvature)
        return Penalty(slope, reach if self.name == "scad" else 0.0, self.concavity * reach, ridge)


def penalty_shape(
    name: str = "mcp", l1_ratio: float = 1.0, concavity: float | None = None
) -> PenaltyShape:
    """Check a user's choice of penalty and fill in its defaults."""
    if name not in _NAMES:
        raise ValueError(f"penalty must be one of {', '.join(map(repr, _NAMES))}, not {name!r}.")
    if not 0.0 <= l1_ratio <= 1.0:
        raise ValueError(f"l1_ratio must lie between 0 and 1, not {l1_ratio}.")
    if name not in _CONCAVITY:
        if concavity is not None:
            raise ValueError(f"concavity applies to 'mcp' and 'scad'; leave it out for {name!r}.")
        return PenaltyShape(name, 0.0 if name == "ridge" else float(l1_ratio), math.inf)
    default, least = _CONCAVITY[name]
    concavity = default if concavity is None else float(concavity)
    if not least < concavity < math.inf:
        raise ValueError(f"concavity must be finite and over {least:g} for {name!r}: {concavity}.")
    return PenaltyShape(name, float(l1_ratio), concavity)


@lean_kernel
def penalty_terms(penalty: Penalty, size: float) -> tuple[float, float, float]:
    """The value, and its first and second derivatives from the right, at |b| = `size`."""
    slope, knee, end, ridge = penalty
    if size >= end:
        value, first, second = 0.5 * slope * (knee + end), 0.0, 0.0
    elif size < knee:
        value, first, second = slope * size, slope, 0.0
    else:
        second = -slope / (end - knee)
        past = size - knee
        value, first = slope * size + 0.5 * second * past * past, slope + second * past
    return value + 0.5 * ridge * size * size, first + ridge * size, second + ridge


@lean_kernel
def penalized_minimum(penalty: Penalty, linear: float, curvature: float) -> tuple[float, float]:
    """The b that minimises ½ `curvature` b² − `linear` b + P(|b|), and that minimum.

    The minimum is global, even where the penalty bends more than the loss. `curvature` is positive.
    """
    slope, knee, end, ridge = penalty
    pull, stiffness = abs(linear), curvature + ridge
    # Each piece of the penalty offers its stationary point; a concave piece has none to offer.
    straight = min(max((pull - slope) / stiffness, 0.0), knee)
    level = pull / stiffness
    bent = straight
    if knee < end:
        bend = slope / (end - knee)
        if stiffness > bend:
            bent = min(max((pull - slope - bend * knee) / (stiffness - bend), knee), end)
    best, lowest = 0.0, 0.0
    for size in (straight, bent, level):
        value = (0.5 * curvature * size - pull) * size + penalty_terms(penalty, size)[0]
        if value < lowest:
            best, lowest = size, value
    return (best if linear >= 0.0 else 0.0 - best), lowest
