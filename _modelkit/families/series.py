"""A value with its first four derivatives in η, and the rules that carry them through a formula.

Where a kernel knows fewer, it leaves zeros, and reads only as many of the result.
"""

from _modelkit.families.family import SideTerms, Terms
from _modelkit.numerics.compiled import inlined, lean_kernel

Series = tuple[float, float, float, float, float]
NOTHING = (0.0,) * 5


@inlined
@lean_kernel
def flipped(f: Series) -> Terms:
    """From a series to `Terms`, or back."""
    return f[0], f[1], -f[2], -f[3], -f[4]


@inlined
@lean_kernel
def as_side_terms(first: Series, second: Series) -> SideTerms:
    """From the series of a slope in a side predictor, and of a second derivative."""
    return first[0], first[1], -first[2], -first[3], second[0], second[1], -second[2]


@inlined
@lean_kernel
def derived(f: Series) -> Series:
    return f[1], f[2], f[3], f[4], 0.0


@inlined
@lean_kernel
def scaled(f: Series, factor: float, constant: float) -> Series:
    """factor · f + constant."""
    return factor * f[0] + constant, factor * f[1], factor * f[2], factor * f[3], factor * f[4]


@inlined
@lean_kernel
def added(f: Series, g: Series) -> Series:
    return f[0] + g[0], f[1] + g[1], f[2] + g[2], f[3] + g[3], f[4] + g[4]


@inlined
@lean_kernel
def product(f: Series, g: Series) -> Series:
    """To the third derivative."""
    second = f[2] * g[0] + 2.0 * f[1] * g[1] + f[0] * g[2]
    third = f[3] * g[0] + 3.0 * (f[2] * g[1] + f[1] * g[2]) + f[0] * g[3]
    return f[0] * g[0], f[1] * g[0] + f[0] * g[1], second, third, 0.0


@inlined
@lean_kernel
def quotient(f: Series, g: Series) -> Series:
    """To the third derivative, where the value of g is 1."""
    first = f[1] - f[0] * g[1]
    second = f[2] - 2.0 * first * g[1] - f[0] * g[2]
    return f[0], first, second, f[3] - 3.0 * (second * g[1] + first * g[2]) - f[0] * g[3], 0.0


@inlined
@lean_kernel
def composed(f: Series, u: Series) -> Series:
    """f(u), where f has its derivatives in u."""
    square = u[1] * u[1]
    third = (f[3] * square + 3.0 * f[2] * u[2]) * u[1] + f[1] * u[3]
    fourth = (f[4] * square + 6.0 * f[3] * u[2]) * square + f[1] * u[4]
    fourth += f[2] * (3.0 * u[2] * u[2] + 4.0 * u[1] * u[3])
    return f[0], f[1] * u[1], f[2] * square + f[1] * u[2], third, fourth
