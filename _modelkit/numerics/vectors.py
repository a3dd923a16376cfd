"""Loops over the first `n` entries of vectors, in the form that the compiler vectorises."""

from _modelkit.numerics.compiled import Floats, inlined, lean_kernel


@inlined
@lean_kernel
def dot(left: Floats, right: Floats, n: int) -> float:
    total = 0.0
    for i in range(n):
        total += left[i] * right[i]
    return total


@inlined
@lean_kernel
def weighted_dot(left: Floats, weights: Floats, right: Floats, n: int) -> float:
    total = 0.0
    for i in range(n):
        total += left[i] * weights[i] * right[i]
    return total


@inlined
@lean_kernel
def add_scaled(target: Floats, scale: float, source: Floats, n: int) -> None:
    for i in range(n):
        target[i] += scale * source[i]


@inlined
@lean_kernel
def set_scaled(target: Floats, scale: float, source: Floats, n: int) -> None:
    for i in range(n):
        target[i] = scale * source[i]


@inlined
@lean_kernel
def clear(target: Floats, n: int) -> None:
    for i in range(n):
        target[i] = 0.0


@inlined
@lean_kernel
def row_dots(rows: Floats, count: int, vector: Floats, n: int, out: Floats) -> None:
    """Write the products of `vector` with the first `count` rows, four at a time to save loads."""
    last = count - 1
    for j in range(0, count, 4):
        j1, j2, j3 = min(j + 1, last), min(j + 2, last), min(j + 3, last)
        row0, row1, row2, row3 = rows[j], rows[j1], rows[j2], rows[j3]
        sum0 = sum1 = sum2 = sum3 = 0.0
        for i in range(n):
            sum0 += row0[i] * vector[i]
            sum1 += row1[i] * vector[i]
            sum2 += row2[i] * vector[i]
            sum3 += row3[i] * vector[i]
        out[j], out[j1], out[j2], out[j3] = sum0, sum1, sum2, sum3


@inlined
@lean_kernel
def multiply(target: Floats, left: Floats, right: Floats, n: int) -> None:
    for i in range(n):
        target[i] = left[i] * right[i]
