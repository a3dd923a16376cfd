"""Gamma functions inside kernels, by way of G(t) = log Γ(t) − t log t + t, which stays small."""

import math

from _modelkit.families.series import NOTHING, Series, added, composed, scaled
from _modelkit.numerics.compiled import inlined, lean_kernel

# Stirling's series for G, in odd powers of 1/t. It is exact to rounding from `_SERIES_START` on.
_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_SERIES_START = 12.0
_FEW_FACTORS = 40  # are quicker to multiply out, and cannot overflow


@inlined
@lean_kernel
def reduced_gamma(t: float) -> Series:
    """G(t), and its first four derivatives in log t."""
    # log Γ(t) = log Γ(t + 1) − log t. The sums are of powers of t over the arguments passed.
    far, product, p1, p2, p3, p4 = t, 1.0, 0.0, 0.0, 0.0, 0.0
    while far < _SERIES_START:
        r = t / far
        product, p1, p2, p3, p4 = product * far, p1 + r, p2 + r * r, p3 + r**3, p4 + r**4
        far += 1.0
    # g holds G(far), and far^k times its k-th derivative.
    g0, g1, g2, g3, g4 = 0.5 * math.log(2.0 * math.pi / far), -0.5, 0.5, -1.0, 3.0
    power, m = 1.0 / far, 1.0
    for coefficient in _SERIES:
        term = coefficient * power
        g0, g1, g2 = g0 + term, g1 - m * term, g2 + m * (m + 1) * term
        g3, g4 = g3 - m * (m + 1) * (m + 2) * term, g4 + m * (m + 1) * (m + 2) * (m + 3) * term
        power, m = power / (far * far), m + 2.0
    if far > t:
        r, shift = t / far, t * math.log(far / t)
        g0 += (far - t) * (math.log(far) - 1.0) + shift - math.log(product)
        g1, g2 = r * g1 + shift - p1, r * r * g2 + t * (r - 1.0) + p2
        g3 = r**3 * g3 + t * (1.0 - r * r) - 2.0 * p3
        g4 = r**4 * g4 - 2.0 * t * (1.0 - r**3) + 6.0 * p4
    return g0, g1, g1 + g2, g1 + 3.0 * g2 + g3, g1 + 7.0 * g2 + 6.0 * g3 + g4


@lean_kernel
def gamma_step(a: float, k: float) -> Series:
    """G(a + k) − G(a), with its derivatives in log a."""
    if k == 0.0:
        return NOTHING
    r = a / (a + k)
    r1 = r * k / (a + k)
    log_sum = 0.0, r, r1, r1 * (1.0 - 2.0 * r), r1 * (1.0 - 6.0 * r1)
    return added(composed(reduced_gamma(a + k), log_sum), scaled(reduced_gamma(a), -1.0, 0.0))


@inlined
@lean_kernel
def log_rising(a: float, k: float) -> Series:
    """The log of a (a + 1) ⋯ (a + k − 1) / aᵏ, likewise. It vanishes as a grows."""
    if k < 1.5:
        return NOTHING
    if k < _FEW_FACTORS and a > 1e-6:
        product, p1, p2, p3, p4, over = 1.0, 0.0, 0.0, 0.0, 0.0, 1.0 / a
        for j in range(1, int(k)):
            factor = 1.0 + j * over
            p = j * over / factor
            spread = p * (1.0 - p)
            product, p1, p2 = product * factor, p1 - p, p2 + spread
            p3, p4 = p3 + spread * (2.0 * p - 1.0), p4 + spread * (1.0 - 6.0 * spread)
        return math.log(product), p1, p2, p3, p4
    r, rest, log_ratio = a / (a + k), k / (a + k), math.log1p(k / a)
    second = a * log_ratio - k * r
    third = second - k * r * rest
    fourth = third - k * r * rest * (rest - r)
    return added(
        ((a + k) * log_ratio - k, a * log_ratio - k, second, third, fourth), gamma_step(a, k)
    )
