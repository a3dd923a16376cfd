"""The Laplace log-likelihood of many pairs at once, with its gradient and Hessian.

Each pair has a *lane*, the last axis of every field. Loops over lanes have no branches and no calls
to the maths library, so that they compile to vector instructions, and no lane affects another.
docs/selection-method.md derives the formulas, in the symbols used here.
"""

import math
from typing import Any

import numpy as np

from _modelkit.numerics.compiled import inlined, lean_kernel

LANES = 32


def lanes(**shapes: tuple[int, ...]) -> np.dtype:
    """A record of arrays. Its fixed offsets show the compiler that they do not overlap."""
    return np.dtype([(name, float, (*shape, LANES)) for name, shape in shapes.items()], align=True)


# Each side's successes, trials, logit, probability and log-likelihood, and side 0's offset.
STUDY = lanes(y=(2,), n=(2,), eta=(2,), p=(2,), f=(2,), offset=())
# The parameters are μ₀, μ₁, Σ₀₀, Σ₀₁ and Σ₁₁. `error` is about the most that `value` can be out.
POINT = lanes(theta=(5,), delta=(), value=(), error=(), det=(), gradient=(5,), information=(5, 5))

# A Newton step on a logistic likelihood is sure to climb if it moves no logit by more than 1.79.
_LONGEST_STEP = 1.5
_SATURATED = 12.0  # beyond this logit there is next to no curvature to grow
_EXP_SERIES = tuple(1.0 / math.factorial(j) for j in range(8, -1, -1))
_ATANH_SERIES = tuple(1.0 / j for j in range(29, 0, -2))
_DETERMINANTS_PER_LOG = 10

Two = tuple[float, float]


@lean_kernel
def evaluate(studies: Any, point: Any) -> None:
    """Take one Newton step towards each study's mode, and fill in `point` from there.

    `point.delta` must hold the determinant of Σ. Only the lower triangle of the information is set.
    """
    for i in range(LANES):
        point.value[i], point.error[i], point.det[i] = 0.0, 0.0, 1.0
    for j in range(5):
        for i in range(LANES):
            point.gradient[j, i] = 0.0
        for m in range(j + 1):
            for i in range(LANES):
                point.information[j, m, i] = 0.0
    for k in range(len(studies)):
        _move(studies[k], point)
        _refit(studies[k])
        _add_study(studies[k], point)
        if (len(studies) - 1 - k) % _DETERMINANTS_PER_LOG == 0:
            for i in range(LANES):
                point.value[i] -= 0.5 * math.log(point.det[i])
                point.det[i] = 1.0


@inlined
@lean_kernel
def _newton(study: Any, point: Any, i: int) -> tuple[Any, ...]:
    """s, w, det M, the rows of M⁻¹, the entries of C, and the step to the mode."""
    p0, p1, n0, n1 = study.p[0, i], study.p[1, i], study.n[0, i], study.n[1, i]
    s0, s1 = study.y[0, i] - n0 * p0, study.y[1, i] - n1 * p1
    w0, w1 = n0 * p0 * (1.0 - p0), n1 * p1 * (1.0 - p1)
    a0, cross, a1, delta = point.theta[2, i], point.theta[3, i], point.theta[4, i], point.delta[i]
    det = 1.0 + a0 * w0 + (a1 + delta * w0) * w1
    scale = 1.0 / det
    c00, c01, c11 = (a0 + delta * w1) * scale, cross * scale, (a1 + delta * w0) * scale
    row0, row1 = ((1.0 + a1 * w1) * scale, -c01 * w1), (-c01 * w0, (1.0 + a0 * w0) * scale)
    gap = _gap(study, point, i)
    step = _dot(row0, gap) + c00 * s0 + c01 * s1, _dot(row1, gap) + c01 * s0 + c11 * s1
    return (s0, s1), (w0, w1), det, row0, row1, (c00, c01, c11), step


@inlined
@lean_kernel
def _gap(study: Any, point: Any, i: int) -> Two:
    """How far each logit is below its mean."""
    mean = point.theta[0, i] + study.offset[i]
    return mean - study.eta[0, i], point.theta[1, i] - study.eta[1, i]


@inlined
@lean_kernel
def _overreach(study: Any, side: int, i: int, step: float) -> float:
    """The step over the longest that is safe. Only towards zero does the curvature grow."""
    eta = study.eta[side, i]
    is_free = (eta * step > 0.0) | (study.n[side, i] == 0.0)
    return 0.0 if is_free else abs(step) / (_LONGEST_STEP + max(abs(eta) - _SATURATED, 0.0))


@lean_kernel
def _move(study: Any, point: Any) -> None:
    for i in range(LANES):
        d0, d1 = _newton(study, point, i)[6]
        scale = 1.0 / max(_overreach(study, 0, i, d0), _overreach(study, 1, i, d1), 1.0)
        study.eta[0, i] += scale * d0
        study.eta[1, i] += scale * d1


@lean_kernel
def _refit(study: Any) -> None:
    """Set p and f from η, by series that are exact to rounding."""
    for side in range(2):
        for i in range(LANES):
            odds = _polynomial(_EXP_SERIES, min(abs(study.eta[side, i]), 40.0) / -64.0)
            for _ in range(6):
                odds *= odds
            study.p[side, i] = odds
        for i in range(LANES):
            eta, odds, n = study.eta[side, i], study.p[side, i], study.n[side, i]
            scale = 1.0 / ((1.0 + odds) * (2.0 + odds))
            u = odds * (1.0 + odds) * scale
            log1p = 2.0 * u * _polynomial(_ATANH_SERIES, u * u)
            study.p[side, i] = (1.0 if eta > 0.0 else odds) * (2.0 + odds) * scale
            study.f[side, i] = (study.y[side, i] - (n if eta > 0.0 else 0.0)) * eta - n * log1p


@lean_kernel
def _add_study(study: Any, point: Any) -> None:
    for i in range(LANES):
        (s0, s1), (w0, w1), det, (n00, n01), (n10, n11), C, (d0, d1) = _newton(study, point, i)
        c00, c01, c11 = C
        p00, p01, p11 = w0 * n00, w0 * n01, w1 * n11
        p0, p1 = study.p[0, i], study.p[1, i]
        u0, u1 = w0 * (1.0 - 2.0 * p0), w1 * (1.0 - 2.0 * p1)
        t0, t1 = c00 * u0, c11 * u1
        r0, r1 = n00 * t0 + n10 * t1, n01 * t0 + n11 * t1

        # The step that is left is taken by expansion.
        twice = (s0 - t0) * d0 + (s1 - t1) * d1
        s0, s1 = s0 - w0 * d0, s1 - w1 * d1
        twice += _dot((s0, s1), _gap(study, point, i))
        point.value[i] += study.f[0, i] + study.f[1, i] + 0.5 * twice
        point.det[i] *= det
        point.error[i] += (
            w0 * d0 * d0 * (c00 + abs(d0))
            + w1 * d1 * d1 * (c11 + abs(d1))
            + max(_overreach(study, 0, i, d0) + _overreach(study, 1, i, d1) - 0.7, 0.0)
        )

        point.gradient[0, i] += s0 - 0.5 * r0
        point.gradient[1, i] += s1 - 0.5 * r1
        point.gradient[2, i] += 0.5 * (s0 * (s0 - r0) - p00)
        point.gradient[3, i] += 0.5 * (s0 * (s1 - r1) + s1 * (s0 - r0)) - p01
        point.gradient[4, i] += 0.5 * (s1 * (s1 - r1) - p11)

        q00 = 0.5 * (c00 * w0 * (1.0 - 6.0 * p0 * (1.0 - p0)) - 2.0 * t0 * t0 - c01 * t1 * u0)
        q11 = 0.5 * (c11 * w1 * (1.0 - 6.0 * p1 * (1.0 - p1)) - 2.0 * t1 * t1 - c01 * t0 * u1)
        q01 = -0.5 * c01 * c01 * u0 * u1
        left = q00 * n00 + q01 * n10, q01 * n00 + q11 * n10
        right = q00 * n01 + q01 * n11, q01 * n01 + q11 * n11
        a00, a01 = p00 + _dot((n00, n10), left), p01 + _dot((n00, n10), right)
        a11 = p11 + _dot((n01, n11), right)

        # 2B and Az − B, for each entry of Σ. Its z is (s0, 0), (s1, s0) or (0, s1).
        v0, v1 = (u0 * n00, u1 * n10), (u0 * n01, u1 * n11)
        e2, e3, e4 = (n00**2, n10**2), (2.0 * n00 * n01, 2.0 * n10 * n11), (n01**2, n11**2)
        b2 = p00 * r0 - _dot(v0, e2), p01 * r0 - _dot(v1, e2)
        b3 = p00 * r1 + p01 * r0 - _dot(v0, e3), p01 * r1 + p11 * r0 - _dot(v1, e3)
        b4 = p01 * r1 - _dot(v0, e4), p11 * r1 - _dot(v1, e4)
        h2 = a00 * s0 - 0.5 * b2[0], a01 * s0 - 0.5 * b2[1]
        h3 = a00 * s1 + a01 * s0 - 0.5 * b3[0], a01 * s1 + a11 * s0 - 0.5 * b3[1]
        h4 = a01 * s1 - 0.5 * b4[0], a11 * s1 - 0.5 * b4[1]

        point.information[0, 0, i] += a00
        point.information[1, 0, i] += a01
        point.information[1, 1, i] += a11
        point.information[2, 0, i] += h2[0]
        point.information[2, 1, i] += h2[1]
        point.information[3, 0, i] += h3[0]
        point.information[3, 1, i] += h3[1]
        point.information[4, 0, i] += h4[0]
        point.information[4, 1, i] += h4[1]
        point.information[2, 2, i] += s0 * h2[0] - 0.5 * (s0 * b2[0] + p00 * p00)
        point.information[3, 2, i] += s0 * h3[0] - 0.5 * _dot((s1, s0), b2) - p00 * p01
        point.information[4, 2, i] += s0 * h4[0] - 0.5 * (s1 * b2[1] + p01 * p01)
        point.information[3, 3, i] += (
            _dot((s1, s0), h3) - 0.5 * _dot((s1, s0), b3) - p00 * p11 - p01 * p01
        )
        point.information[4, 3, i] += _dot((s1, s0), h4) - 0.5 * s1 * b3[1] - p01 * p11
        point.information[4, 4, i] += s1 * h4[1] - 0.5 * (s1 * b4[1] + p11 * p11)


@inlined
@lean_kernel
def _dot(left: Two, right: Two) -> float:
    return left[0] * right[0] + left[1] * right[1]


@inlined
@lean_kernel
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    total = 0.0
    for coefficient in coefficients:
        total = total * x + coefficient
    return total
