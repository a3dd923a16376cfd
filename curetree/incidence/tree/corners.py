"""A gate on two features, for a corner of a leaf that no split on one feature sets apart."""

import math

import numpy as np

from _modelkit.numerics.compiled import Bools, Floats, Ints, lean_kernel

MIN_CORNER = 2.0  # patients beyond a proposed gate, which the refit is free to move
_TIE = 1e-9  # so that rounding never decides between equal choices


def best_corner(
    features: Floats, numeric: Bools, mass: Floats, residual: Floats, least: float
) -> tuple[list[int], Floats] | None:
    """The features and coefficients of a gate that gains over `least` in squared error, if any.

    It weighs the constant and the two numeric features that lean most with the residuals. Their
    slopes have unit length.
    """
    coef = np.zeros(len(features))
    first, second = _lean(features, numeric, mass, residual, coef)
    if second == 0:
        return None
    position = coef @ features
    gain, threshold = _best_gap(position, position.argsort(), mass, residual)
    coef[0] = -threshold
    return ([0, first, second], coef) if gain > least else None


@lean_kernel
def _lean(
    features: Floats, numeric: Bools, mass: Floats, residual: Floats, coef: Floats
) -> tuple[int, int]:
    """Return the two features, or 0 for want of one, and write their slopes to `coef`."""
    first = second = 0
    first_gain = second_gain = -1.0
    first_slope = second_slope = 0.0
    for j in range(len(features)):
        if not numeric[j]:
            continue
        total = sums = squares = score = 0.0
        for i in range(len(mass)):
            total += mass[i]
            sums += mass[i] * features[j, i]
            squares += mass[i] * features[j, i] ** 2
            score += residual[i] * features[j, i]
        slope = score / (squares - sums**2 / total + 1.0)
        if slope * score > first_gain + _TIE:
            second, second_gain, second_slope = first, first_gain, first_slope
            first, first_gain, first_slope = j, slope * score, slope
        elif slope * score > second_gain + _TIE:
            second, second_gain, second_slope = j, slope * score, slope
    length = math.sqrt(first_slope**2 + second_slope**2) + 1e-150
    coef[first], coef[second] = first_slope / length, second_slope / length
    return first, second


@lean_kernel
def _best_gap(position: Floats, order: Ints, mass: Floats, residual: Floats) -> tuple[float, float]:
    """The best gain from a threshold on `position`, and that threshold. Residuals sum to zero."""
    total = below = running = best = threshold = 0.0
    for i in range(len(mass)):
        total += mass[i]
    for k in range(len(order) - 1):
        low, high = position[order[k]], position[order[k + 1]]
        below += mass[order[k]]
        running += residual[order[k]]
        if high - low > _TIE and min(below, total - below) > MIN_CORNER - _TIE:
            gain = running**2 * total / (below * (total - below))
            if gain > best + _TIE:
                best, threshold = gain, (low + high) / 2
    return best, threshold
