"""The likelihood of one row in the two predictors that random effects shift.

With F the distribution function of a standard law, π = F(a), and an uncured patient's event has
happened with the chance F(u). Each part has its own law. An event has the likelihood π f(u), up to
a factor that no effect enters, and a censored row 1 − π F(u). A late entry divides by the latter,
so it is a censored row of negative weight.
"""

import functools
import math

from _modelkit.families.density import TERMS_ARGUMENTS
from _modelkit.numerics.addresses import address_of
from _modelkit.numerics.compiled import inlined, lean_kernel
from curetree.likelihood.row import chances

LOGISTIC, NORMAL, EXTREME_VALUE = range(3)
_LEAST = 1e-300
_LOG_ROOT_TWO_PI = 0.5 * math.log(2.0 * math.pi)

Six = tuple[float, float, float, float, float, float]


@inlined
@lean_kernel
def _law(law: int, x: float) -> tuple[float, float, float, float]:
    """F, 1 − F, f and the slope of log f."""
    if law == LOGISTIC:
        below, above = chances(x)
        return below, above, below * above, above - below
    if law == NORMAL:
        less = 0.5 * math.erfc(abs(x) * math.sqrt(0.5))
        below, above = (less, 1.0 - less) if x < 0.0 else (1.0 - less, less)
        return below, above, math.exp(-0.5 * x * x - _LOG_ROOT_TWO_PI), -x
    rate = math.exp(min(x, 150.0))
    above = math.exp(-rate) if rate < 700.0 else 0.0
    below = 1.0 - above if rate > 1e-5 else rate * (1.0 - 0.5 * rate)
    return below, above, rate * above, 1.0 - rate


@inlined
@lean_kernel
def _log_density(law: int, x: float) -> tuple[float, float, float]:
    """log f, its slope, and minus its second derivative."""
    if law == LOGISTIC:
        below, above = chances(x)
        return 2.0 * math.log(max(below, above)) - abs(x), above - below, 2.0 * below * above
    if law == NORMAL:
        return -0.5 * x * x - _LOG_ROOT_TWO_PI, -x, 1.0
    rate = math.exp(min(x, 150.0))
    return x - rate, 1.0 - rate, rate


@inlined
@lean_kernel
def shifted_row(link: int, law: int, event: float, a: float, u: float) -> tuple[float, Six]:
    """ℓ; then its slopes in a and u, its information in aa, au and uu, and the chance uncured."""
    uncured, cured, density, bend = _law(link, a)
    if event > 0.0:
        log_density, in_u, information = _log_density(law, u)
        uncured = max(uncured, _LEAST)
        in_a = density / uncured
        terms = in_a, in_u, in_a * (in_a - bend), 0.0, information, 1.0
        return math.log(uncured) + log_density, terms
    failed, lasted, failing, fall = _law(law, u)
    seen = max(cured + uncured * lasted, _LEAST)
    inverse = 1.0 / seen
    in_a, in_u = -density * failed * inverse, -uncured * failing * inverse
    cross = in_a * in_u + density * failing * inverse
    still = uncured * lasted * inverse
    return math.log(seen), (in_a, in_u, in_a * (in_a - bend), cross, in_u * (in_u - fall), still)


@functools.cache
def address_of_terms() -> int:
    """For the search of the modes, whose rows have one predictor each.

    A patient is three of them, with the predictors a, u and a + u. Any 2 × 2 information is a sum
    along those three directions. The side predictors name the two laws.
    """

    def terms(first, n, k, precision, y, weights, sides, eta, s, w, w1, w2):  # type: ignore[no-untyped-def]
        total, link, law = 0.0, int(sides[0]), int(sides[1])
        for i in range(0, n, 3):
            value, found = shifted_row(link, law, y[first + i], eta[i], eta[i + 1])
            weight = weights[first + i]
            total += weight * value
            s[i], s[i + 1], s[i + 2] = weight * found[0], weight * found[1], 0.0
            w[i + 2] = weight * found[3]
            w[i], w[i + 1] = weight * found[2] - w[i + 2], weight * found[4] - w[i + 2]
        return total

    return address_of(terms, shifted_row, TERMS_ARGUMENTS)
