"""The compiled steps of Monte Carlo ECM: drawing the random effects, and coordinate descent."""

import math
from typing import NamedTuple

import numpy as np

from _modelkit.mixed.data import GroupedData
from _modelkit.mixed.terms import fill_terms
from _modelkit.numerics.compiled import Floats, Ints, kernel
from _modelkit.numerics.penalties import Penalty, penalized_minimum


class MarkovChain(NamedTuple):
    """Where the sampler stands, and its sums over sweeps."""

    alpha: Floats  # groups by columns of Γ
    eta: Floats
    loaded: Floats  # (ZΓ)ᵀ
    reach: Floats  # of each candidate, from 0 (stay) to 1 (a fresh draw from N(0, 1))
    first: Floats  # Σ α, for each group
    second: Floats  # Σ ααᵀ, for each group
    scores: Floats  # Σ Zᵀs αᵀ, with s the rows' scores: the gradient in Γ
    rows: Floats  # Σ log density of each group, at its first row; each row's Σ s; and its Σ w


@kernel
def sweep(
    data: GroupedData, dispersion: float, chain: MarkovChain, normal: Floats, log_u: Floats
) -> None:
    """Coordinate-wise Metropolis, with noise laid out as groups by sweeps by effects.

    A candidate √(1 − h²) α + h ξ leaves N(0, 1) invariant, so it is accepted on the likelihood
    ratio alone. With reach h = 1 it is the paper's independent N(0, 1) candidate.
    """
    terms, eta = np.empty((2, 4, data.y.size)), np.empty(data.y.size)
    for k in range(data.starts.size - 1):
        first, last = np.uint64(data.starts[k]), np.uint64(data.starts[k + 1])
        now, current, n = 0, -math.inf, last - first
        for m in range(normal.shape[1]):
            for t in range(normal.shape[2]):
                h, alpha = chain.reach[k, t], chain.alpha[k, t]
                change = (math.sqrt(1.0 - h * h) - 1.0) * alpha + h * normal[k, m, t]
                # The first candidate is the present state, which fills in its terms.
                change *= m + t > 0
                for i in range(n):
                    eta[i] = chain.eta[first + i] + change * chain.loaded[t, first + i]
                new = terms[1 - now]
                proposed = fill_terms(
                    data, int(first), int(n), 1.0, eta, new[0], new[1], new[2], new[3]
                )
                if proposed - current > dispersion * log_u[k, m, t]:
                    now, current = 1 - now, proposed
                    chain.alpha[k, t] += change
                    for i in range(n):
                        chain.eta[first + i] = eta[i]
            for t in range(normal.shape[2]):
                chain.first[k, t] += chain.alpha[k, t]
                for u in range(normal.shape[2]):
                    chain.second[k, t, u] += chain.alpha[k, t] * chain.alpha[k, u]
            for j in range(data.Zt.shape[0]):
                total = 0.0
                for i in range(n):
                    total += data.Zt[j, first + i] * terms[now, 0, i]
                for t in range(normal.shape[2]):
                    chain.scores[j, t] += total * chain.alpha[k, t]
            if n:
                chain.rows[0, first] += current
            for row in range(2):
                for i in range(n):
                    chain.rows[row + 1, first + i] += terms[now, row, i]


@kernel
def coordinate_descent(
    columns: Floats,
    weights: Floats,
    scores: Floats,
    extra: Floats,
    values: Floats,
    penalties: Floats,
    order: Ints,
) -> Floats:
    """Minimise a penalized quadratic over `values`, one coordinate of `order` at a time.

    At the start it falls at the rate `scores`. Its Hessian is the weighted cross-product of
    `columns`, plus `extra` for the last values. Row j of `penalties` is the penalty on value j.
    """
    target, shift = values.copy(), np.zeros(weights.size)
    lead = values.size - extra.shape[0]
    for _ in range(100):
        largest = 0.0
        for j in order:
            crossed, own = 0.0, 1e-100
            for i in range(weights.size):
                crossed += columns[j, i] * weights[i] * shift[i]
                own += columns[j, i] * weights[i] * columns[j, i]
            if j >= lead:
                own += extra[j - lead, j - lead]
                for other in range(lead, values.size):
                    crossed += extra[j - lead, other - lead] * (target[other] - values[other])
            linear = scores[j] - crossed + own * target[j]
            penalty = Penalty(penalties[j, 0], penalties[j, 1], penalties[j, 2], penalties[j, 3])
            change = penalized_minimum(penalty, linear, own)[0] - target[j]
            if change != 0.0:
                target[j] += change
                largest = max(largest, change * change * own)
                for i in range(weights.size):
                    shift[i] += change * columns[j, i]
        if largest < 1e-10:
            break
    return target
