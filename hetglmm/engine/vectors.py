"""Loops over the first `n` entries of vectors, in the form that the compiler vectorises."""

from _modelkit.compiled import Floats, Function, kernel


def lean_kernel(function: Function) -> Function:
    """A kernel that neither makes nor returns an array, and so need not count references.

    With groups of a few rows, counting references to array views takes most of the time.
    """
    compiled = kernel(function)
    compiled.targetoptions["_nrt"] = False  # type: ignore[attr-defined]
    return compiled


@lean_kernel
def dot(left: Floats, right: Floats, n: int) -> float:
    total = 0.0
    for i in range(n):
        total += left[i] * right[i]
    return total


@lean_kernel
def weighted_dot(left: Floats, weights: Floats, right: Floats, n: int) -> float:
    total = 0.0
    for i in range(n):
        total += left[i] * weights[i] * right[i]
    return total


@lean_kernel
def add_scaled(target: Floats, scale: float, source: Floats, n: int) -> None:
    for i in range(n):
        target[i] += scale * source[i]


@lean_kernel
def set_scaled(target: Floats, scale: float, source: Floats, n: int) -> None:
    for i in range(n):
        target[i] = scale * source[i]


@lean_kernel
def clear(target: Floats, n: int) -> None:
    for i in range(n):
        target[i] = 0.0
