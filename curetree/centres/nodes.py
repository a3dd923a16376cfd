"""Each centre's likelihood at the nodes of an adaptive Gauss–Hermite rule.

A centre's effects are Γα, with α standard normal. The grouped engine finds the mode of α and the
curvature there. The sums here keep what a baseline needs: each row's mean derivatives.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from _modelkit.mixed.grouped.modes import bare_rows, find_modes
from _modelkit.mixed.grouped.quadrature import product_rule
from _modelkit.numerics.compiled import Arrays, Floats, Ints, floats, inlined, ints, lean_kernel
from _modelkit.numerics.interrupts import interruptibly
from _modelkit.numerics.vectors import add_scaled, dot, set_scaled
from _modelkit.survival.followup import FollowUp
from curetree.likelihood.shifted import address_of_terms, shifted_row

_NEGLIGIBLE = 1e-14  # a node's share of its centre's posterior


class Terms(NamedTuple):
    """The factors of the likelihood, by centre: each row's exit, and each late entry."""

    place: Ints  # among the rows' exits, followed by their entries
    row: Ints
    event: Floats
    weight: Floats  # within one copy of the centre; negative for an entry
    starts: Ints  # of each centre, which may have no rows
    repeats: Floats  # how often a resample drew each centre
    Zt: Floats  # effects by terms
    split: int  # the incidence's effects lead
    tripled: Arrays  # `event`, `weight` and `Zt` as the search for the modes reads them

    @classmethod
    def of(
        cls, rows: FollowUp, centre: Ints, count: int, frequency: Floats, Z: Floats, split: int
    ) -> Self:
        """`rows` may weight whole centres, beyond each row's own `frequency`."""
        n = len(centre)
        late = ints([]) if rows.entry is None else np.flatnonzero(rows.entry > 0)
        place = np.append(np.arange(n), n + late)
        place = place[np.argsort(centre[place % n], kind="stable")]
        row, is_exit, repeats = place % n, place < n, np.zeros(count)
        repeats[centre] = rows.weight / frequency
        event, weight = rows.event[row] * is_exit, np.where(is_exit, 1, -1) * frequency[row]
        Zt, spread = floats(Z[row].T), np.zeros((Z.shape[1], len(row), 3))
        spread[:split, :, 0], spread[split:, :, 1], spread[:, :, 2] = Zt[:split], Zt[split:], Zt
        tripled = event.repeat(3), weight.repeat(3), spread.reshape(len(Zt), -1)
        starts = ints(centre[row].searchsorted(np.arange(count + 1)))
        return cls(place, row, event, weight, starts, repeats, Zt, split, tripled)

    @property
    def centre(self) -> Ints:
        return np.arange(len(self.repeats)).repeat(np.diff(self.starts))

    @property
    def counted(self) -> Floats:
        """Each term's weight in all copies of its centre."""
        return self.weight * self.repeats.repeat(np.diff(self.starts))


class Posterior(NamedTuple):
    """Of every centre's α, as weights on its nodes."""

    predictors: Floats  # each term's a and u, without the effects
    modes: Floats
    roots: Floats  # The nodes lie at mode + root · z.
    z: Floats
    heights: Floats  # centres by nodes
    values: Floats  # each centre's log-likelihood
    means: Floats  # of the six derivatives of `shifted_row`, by terms

    def nodes(self, some: slice) -> Floats:
        """Centres by nodes by effects."""
        return self.modes[some, None] + self.z @ self.roots[some]


def integrate(
    terms: Terms,
    laws: tuple[int, int],
    predictors: Floats,
    gamma: Floats,
    points: tuple[int, ...],
    start: Floats,
) -> Posterior | None:
    """None if some centre's likelihood is out of reach."""
    (y, weights, Zt), offset = terms.tripled, np.vstack((predictors, predictors.sum(axis=0)))
    sides, starts = floats([laws]), 3 * terms.starts
    data = bare_rows(address_of_terms(), y, weights, offset.T.ravel(), Zt, sides, starts)
    if (found := find_modes(data, gamma, start)) is None or not np.isfinite(found[1]).all():
        return None
    # A cure row is not log-concave. Where a mode is flatter than the prior, the tails are not.
    curvatures, axes = np.linalg.eigh(found[1])
    curvatures = curvatures.clip(min=1.0)
    roots = floats((axes / np.sqrt(curvatures)[:, None]) @ axes.mT)
    z, logs, _ = product_rule(points)
    count, longest = len(start), int(np.diff(terms.starts).max())
    sums = np.zeros((count, len(z))), np.zeros(count), np.zeros((6, len(terms.row)))
    posterior = Posterior(predictors, found[0], roots, z, *sums)
    given = *_arguments(terms, laws, gamma, posterior), np.zeros((9, max(longest, len(gamma))))
    interruptibly(60 * len(z) * len(terms.row), _sum_nodes, *given, logs, sums)
    values = posterior.values - 0.5 * np.log(curvatures).sum(axis=1)
    return posterior._replace(values=values) if np.isfinite(values).all() else None


def derivatives_at_nodes(
    terms: Terms,
    laws: tuple[int, int],
    gamma: Floats,
    posterior: Posterior,
    directions: Floats,
    some: slice,
) -> tuple[Floats, Floats]:
    """For `some` centres by nodes: the score in each direction, and its information with effects.

    `directions` are changes of a, and then of u, by terms. The effects count as the last of them.
    """
    heights, size = posterior.heights[some], directions.shape[1]
    longest = int(np.diff(terms.starts)[some].max())
    scores, cross = np.zeros((*heights.shape, size)), np.zeros((*heights.shape, len(gamma), size))
    given = *_arguments(terms, laws, gamma, posterior), np.zeros((9, max(longest, size)))
    out = heights, scores, cross
    interruptibly(100 * longest * heights.size, _differentiate, *given, some.start, directions, out)
    return scores, cross


def _arguments(
    terms: Terms, laws: tuple[int, int], gamma: Floats, posterior: Posterior
) -> tuple[Arrays, Arrays, Ints]:
    rows = terms.event, terms.weight, terms.starts, terms.Zt, posterior.predictors
    return rows, (floats(gamma), *posterior[1:4]), ints([*laws, terms.split])


@inlined
@lean_kernel
def _at_node(rows: Arrays, rule: Arrays, kinds: Ints, work: Floats, k: int, j: int) -> float:
    """The log of likelihood times prior. The six derivatives go to the first rows of `work`."""
    (event, weight, starts, Zt, predictors), (gamma, modes, roots, z) = rows, rule
    first, n, rank = starts[k], starts[k + 1] - starts[k], len(gamma)
    a, u, node = work[6], work[7], work[8]
    set_scaled(a, 1.0, predictors[0][first:], n)
    set_scaled(u, 1.0, predictors[1][first:], n)
    for c in range(rank):
        node[c] = modes[k, c] + dot(roots[k, c], z[j], rank)
    for c in range(rank):
        add_scaled(a if c < kinds[2] else u, dot(gamma[c], node, rank), Zt[c][first:], n)
    total = -0.5 * dot(node, node, rank)
    for i in range(n):
        value, found = shifted_row(kinds[0], kinds[1], event[first + i], a[i], u[i])
        total += weight[first + i] * value
        work[0, i], work[1, i], work[2, i], work[3, i], work[4, i], work[5, i] = found
    return total


@lean_kernel
def _sum_nodes(
    rows: Arrays, rule: Arrays, kinds: Ints, work: Floats, logs: Floats, sums: Arrays
) -> None:
    (heights, values, means), starts = sums, rows[2]
    for k in range(len(values)):
        first, n = starts[k], starts[k + 1] - starts[k]
        peak, mass = -math.inf, 0.0
        for j in range(len(logs)):
            heights[k, j] = value = _at_node(rows, rule, kinds, work, k, j) + logs[j]
            if not value > peak - 40.0:
                continue
            kept = math.exp(min(peak - value, 0.0))  # The sums are in units of the highest so far.
            peak = max(peak, value)
            height = math.exp(value - peak)
            mass = kept * mass + height
            for term in range(6):
                own, found = means[term][first:], work[term]
                for i in range(n):
                    own[i] = kept * own[i] + height * found[i]
        values[k] = peak + math.log(mass)
        for j in range(len(logs)):
            heights[k, j] = math.exp(heights[k, j] - values[k])
        for term in range(6):
            set_scaled(means[term][first:], 1.0 / mass, means[term][first:], n)


@lean_kernel
def _differentiate(
    rows: Arrays, rule: Arrays, kinds: Ints, work: Floats, offset: int, directions: Floats,
    out: Arrays,
) -> None:  # fmt: skip
    (heights, scores, cross), (_, weight, starts, Zt, _) = out, rows
    size, weighted = directions.shape[1], work[6]
    for k in range(len(heights)):
        first, n = starts[offset + k], starts[offset + k + 1] - starts[offset + k]
        own = weight[first:]
        for j in range(heights.shape[1]):
            if not heights[k, j] > _NEGLIGIBLE:
                continue
            _at_node(rows, rule, kinds, work, offset + k, j)
            for c in range(-1, len(Zt)):  # the score, then each effect
                target = scores[k, j] if c < 0 else cross[k, j, c]
                for part in range(2):
                    found = work[part if c < 0 else 2 + part + (c >= kinds[2])]
                    for i in range(n):
                        weighted[i] = own[i] * found[i]
                    if c >= 0:
                        column = Zt[c][first:]
                        for i in range(n):
                            weighted[i] *= column[i]
                    for d in range(size):
                        target[d] += dot(directions[part, d][first:], weighted, n)
