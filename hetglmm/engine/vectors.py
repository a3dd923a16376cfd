"""Loops over the first `n` entries of vectors, in the form that the compiler vectorises."""

from _modelkit.compiled import Floats, kernel


@kernel
def dot(left: Floats, right: Floats, n: int) -> float:
    total = 0.0
    for i in range(n):
        total += left[i] * right[i]
    return total


@kernel
def weighted_dot(left: Floats, weights: Floats, right: Floats, n: int) -> float:
    total = 0.0
    for i in range(n):
        total += left[i] * weights[i] * right[i]
    return total


@kernel
def add_scaled(target: Floats, scale: float, source: Floats, n: int) -> None:
    for i in range(n):
        target[i] += scale * source[i]


@kernel
def set_scaled(target: Floats, scale: float, source: Floats, n: int) -> None:
    for i in range(n):
        target[i] = scale * source[i]


@kernel
def clear(target: Floats, n: int) -> None:
    for i in range(n):
        target[i] = 0.0
