"""The compiled pieces of the penalized solver.

Designs are stored one column to a row, with observations sorted by group. The working Gaussian
model of group k has covariance V = W⁻¹ + U Uᵀ, where U holds the random effects' columns, each
times its standard deviation.
"""

import math

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints, kernel
from _modelkit.numerics.linalg import cholesky, cholesky_solve
from _modelkit.numerics.penalties import Penalty, penalized_minimum, penalty_terms


@kernel
def working_model(
    columns: Floats, effects: Floats, weights: Floats, residual: Floats, starts: Ints
) -> tuple[Floats, Floats, Floats]:
    """For each column x: V⁻¹x, and in each group the score xᵀ residual and the information xᵀV⁻¹x.

    `effects` is Uᵀ, and V⁻¹ comes from Woodbury's identity.
    """
    size = effects.shape[0]
    result = np.empty(columns.shape)
    scores = np.empty((columns.shape[0], starts.size - 1))
    informations = np.empty(scores.shape)
    factor, solved = np.empty((size, size)), np.empty(size)
    for k in range(starts.size - 1):
        # Unsigned row numbers spare the check for negative indices, so the loops vectorise.
        first, last = np.uint64(starts[k]), np.uint64(starts[k + 1])
        for t in range(size):
            for u in range(t + 1):
                total = 0.0
                for i in range(first, last):
                    total += effects[t, i] * weights[i] * effects[u, i]
                factor[t, u] = total
            factor[t, t] += 1.0 + 1e-14 * factor[t, t]
        cholesky(factor, size)
        for j in range(columns.shape[0]):
            for i in range(first, last):
                result[j, i] = weights[i] * columns[j, i]
            for t in range(size):
                total = 0.0
                for i in range(first, last):
                    total += effects[t, i] * result[j, i]
                solved[t] = total
            cholesky_solve(factor, solved, size)
            for t in range(size):
                share = solved[t]
                for i in range(first, last):
                    result[j, i] -= share * weights[i] * effects[t, i]
            score, information = 0.0, 0.0
            for i in range(first, last):
                score += columns[j, i] * residual[i]
                information += columns[j, i] * result[j, i]
            scores[j, k], informations[j, k] = score, max(information, 1e-100)
    return result, scores, informations


@kernel
def heterogeneity_profile(
    scores: Floats, informations: Floats, has_mean: Floats, sds: Floats
) -> tuple[Floats, Floats]:
    """The log-likelihood gained by giving effect t the standard deviation `sds[t, g]`.

    `scores[t, k]` is zᵀV⁻¹r and `informations[t, k]` is zᵀV⁻¹z in group k, without that effect.
    Where `has_mean` is 1 the fixed effect is at its best both before and after, so the gain is
    that of heterogeneity alone. Also returns the fixed effect's shift.
    """
    gains, shifts = np.empty(sds.shape), np.empty(sds.shape)
    for t in range(sds.shape[0]):
        pooled_score, pooled_information = 0.0, 1e-300
        for k in range(scores.shape[1]):
            pooled_score += scores[t, k]
            pooled_information += informations[t, k]
        for g in range(sds.shape[1]):
            variance = sds[t, g] * sds[t, g]
            explained, score, information, log_det, det = 0.0, 0.0, 1e-300, 0.0, 1.0
            for k in range(scores.shape[1]):
                inflation = 1.0 + variance * informations[t, k]
                explained += variance * scores[t, k] * scores[t, k] / inflation
                score += scores[t, k] / inflation
                information += informations[t, k] / inflation
                det *= inflation
                if det > 1e100:
                    log_det, det = log_det + math.log(det), 1.0
            mean_gain = score * score / information - pooled_score**2 / pooled_information
            gains[t, g] = 0.5 * (explained - log_det - math.log(det) + has_mean[t] * mean_gain)
            shifts[t, g] = has_mean[t] * score / information
    return gains, shifts


@kernel
def best_coefficients(penalty: Penalty, linear: Floats, curvature: Floats) -> tuple[Floats, Floats]:
    """`penalized_minimum` for each coefficient."""
    best, lowest = np.empty(linear.size), np.empty(linear.size)
    for j in range(linear.size):
        best[j], lowest[j] = penalized_minimum(penalty, linear[j], curvature[j])
    return best, lowest


@kernel
def penalty_table(penalties: Floats, kinds: Ints, values: Floats) -> Floats:
    """Three rows: `penalty_terms` of each value, under row `kinds[j]` of `penalties`."""
    table = np.empty((3, values.size))
    for j in range(values.size):
        k = kinds[j]
        penalty = Penalty(penalties[k, 0], penalties[k, 1], penalties[k, 2], penalties[k, 3])
        table[0, j], table[1, j], table[2, j] = penalty_terms(penalty, abs(values[j]))
    return table


@kernel
def newton_target(
    information: Floats, bend: Floats, gradient: Floats, values: Floats, signs: Floats
) -> Floats:
    """Descend the quadratic with Hessian `information` + diag(`bend`), starting at `values`.

    A coordinate with a nonzero sign stops for good where it reaches zero. An indefinite Hessian
    first loses its negative `bend`, and then has its diagonal inflated.
    """
    n = values.size
    target, slope, step = np.empty(n), np.empty(n), np.empty(n)
    moving, factor = np.empty(n, np.int64), np.empty((n, n))
    for j in range(n):
        target[j], slope[j], moving[j] = values[j], gradient[j], j
    size, least_bend, damping = n, -math.inf, 1e-12
    while size > 0 and damping < 1e9:
        for a in range(size):
            j = moving[a]
            for b in range(a):
                factor[a, b] = information[j, moving[b]]
            factor[a, a] = (1.0 + damping) * abs(information[j, j]) + max(bend[j], least_bend)
            step[a] = -slope[j]
        if not cholesky(factor, size):
            damping = damping if least_bend < 0.0 else max(4.0 * damping, 1e-3 * damping**0.25)
            least_bend = 0.0
            continue
        cholesky_solve(factor, step, size)
        length = 1.0
        for a in range(size):
            if signs[moving[a]] * step[a] < 0.0:
                length = min(length, abs(target[moving[a]] / step[a]))
        kept = 0
        for a in range(size):
            j = moving[a]
            if signs[j] * step[a] < 0.0 and abs(target[j]) <= length * abs(step[a]) * (1 + 1e-12):
                target[j] = 0.0
            else:
                target[j] += length * step[a]
                slope[j] *= 1.0 - length
                moving[kept] = j
                kept += 1
        size = kept if kept < size else 0
    return target


@kernel
def secant_update(information: Floats, step: Floats, fall: Floats) -> Floats:
    """The BFGS update for a `step` over which the score fell by `fall`, where it is stable."""
    n = step.size
    updated, expected = np.empty((n, n)), np.empty(n)
    predicted, observed = 0.0, 0.0
    for a in range(n):
        expected[a] = 0.0
        for b in range(n):
            expected[a] += information[a, b] * step[b]
        predicted += expected[a] * step[a]
        observed += fall[a] * step[a]
    stable = 0.0 < 0.2 * predicted < observed < 5.0 * predicted
    for a in range(n):
        for b in range(n):
            updated[a, b] = information[a, b]
            if stable:
                updated[a, b] += fall[a] * fall[b] / observed
                updated[a, b] -= expected[a] * expected[b] / predicted
    return updated
