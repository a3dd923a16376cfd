"""Fit a tree's coefficients to the observed-data likelihood, with the latency held."""

import math
from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Bools, Floats, Ints, kernel
from _modelkit.numerics.linalg import cholesky, cholesky_solve
from curetree.incidence.tree.structure import BLOCK, LEAF, Nodes, flow_through, route
from curetree.likelihood.row import held_row, held_rows

# Normal priors, on standardised features, keep the fit finite where a leaf or a gate separates.
LEAF_SD, SLOPE_SD, BIAS_SD = 5.0, 10.0, 20.0
_NEGLIGIBLE = 1e-4  # information in a block; leaving it out changes steps, but not the optimum
_WORK_PER_CALL = 2e9  # multiplications in one kernel call, which cannot be interrupted

Arrays = tuple[Floats, ...]  # of `TreeRows`: numba takes a plain tuple sooner than a named one


class TreeRows(NamedTuple):
    """The data that a tree is fitted to.

    A branch is fitted alone by holding the rest of its tree: π = rest + share · branch.
    """

    features: Floats
    event: Floats
    failed: Floats  # F, and 1 for an event
    weight: Floats
    rest: Floats
    share: Floats
    missed: Floats  # G

    @classmethod
    def whole(
        cls, features: Floats, event: Floats, failed: Floats, weight: Floats, missed: Floats
    ) -> "TreeRows":
        zeros = np.zeros(len(event))
        return cls(features, event, failed, weight, zeros, zeros + 1.0, missed)

    def take(self, index: Ints) -> "TreeRows":
        return TreeRows(*[array.take(index, -1) for array in self])

    def terms(self, uncured: Floats) -> Floats:
        """Each row's likelihood, and its log's slope and Fisher information in π."""
        return held_rows(uncured, 1.0 - uncured, self.event, self.failed, self.missed)


class Fitted(NamedTuple):
    nodes: Nodes
    objective: float  # the log-likelihood plus the log-prior


def fit_nodes(
    nodes: Nodes,
    rows: TreeRows,
    floor: float = -math.inf,
    tolerance: float = 0.03,
    max_steps: int = 30,
) -> Fitted:
    """Climb until a step would gain under `tolerance`, or until `floor` is plainly out of reach."""
    coef = nodes.coef.copy()
    count = np.count_nonzero(nodes.free)
    state = np.array([-math.inf, 0.05]), np.empty((4, count)), np.empty((3, count, count))
    per_call = 1 + int(_WORK_PER_CALL / (len(rows.event) * (3 * len(coef) + 10) ** 2))
    for first in range(0, max_steps + 1, per_call):
        steps = first, first + per_call, max_steps
        if _climb(nodes.kind, coef, nodes.free, tuple(rows), *state, *steps, tolerance, floor):
            break
    return Fitted(Nodes(nodes.kind, coef, nodes.free), float(state[0][0]))


def group_by_leaf(nodes: Nodes, features: Floats) -> Ints:
    """An order of the rows in which a block touches few nodes, so that its products are few."""
    reach = flow_through(nodes, features).reach
    return reach[nodes.kind == LEAF].argmax(axis=0).astype(np.int16).argsort(kind="stable")


def score_and_information(nodes: Nodes, rows: TreeRows) -> tuple[Floats, Floats]:
    """The objective's gradient in the free coefficients, and their Fisher information."""
    where = nodes.free.ravel().nonzero()[0]
    score, information = np.empty(len(where)), np.empty((len(where), len(where)))
    _evaluate(nodes.kind, nodes.coef, where, tuple(rows), score, information)
    return score, information


def prior_precision(nodes: Nodes) -> Floats:
    """For each free coefficient."""
    node, feature = nodes.free.nonzero()
    return np.array(list(map(_precision, nodes.kind[node].tolist(), feature.tolist())))


@kernel
def _precision(kind: int, feature: int) -> float:
    return 1.0 / (LEAF_SD if kind == LEAF else SLOPE_SD if feature > 0 else BIAS_SD) ** 2


@kernel
def _add_products(jacobian: Floats, active: Ints, size: int, information: Floats) -> None:
    """Add J Jᵀ to the `active` rows and columns, in tiles that reuse each value that is loaded."""
    count = len(active)
    for a in range(0, count, 2):
        u, v = jacobian[a], jacobian[a + 1]
        for b in range(0, a + 2, 4):
            p, q, r, s = jacobian[b], jacobian[b + 1], jacobian[b + 2], jacobian[b + 3]
            up = uq = ur = us = vp = vq = vr = vs = 0.0
            for i in range(size):
                up += u[i] * p[i]
                uq += u[i] * q[i]
                ur += u[i] * r[i]
                us += u[i] * s[i]
                vp += v[i] * p[i]
                vq += v[i] * q[i]
                vr += v[i] * r[i]
                vs += v[i] * s[i]
            for k, total in enumerate((up, uq, ur, us, vp, vq, vr, vs)):
                row, column = a + k // 4, b + k % 4
                if column <= row < count:
                    information[active[row], active[column]] += total


@kernel
def _evaluate(
    kind: Ints, coef: Floats, where: Ints, rows: Arrays, score: Floats, information: Floats
) -> float:
    """Return the objective, and write its derivatives in the coefficients at `where`."""
    features, event, failed, weight, rest, share, missed = rows
    count, width = len(where), len(features)
    objective = 0.0
    for a in range(count):
        node, j = where[a] // width, where[a] % width
        for b in range(a):
            information[a, b] = 0.0
        information[a, a] = _precision(kind[node], j)
        score[a] = -information[a, a] * coef[node, j]
        objective += 0.5 * score[a] * coef[node, j]
    work = np.empty((4, len(kind), BLOCK))
    jacobian = np.zeros((count + 6, BLOCK))  # three rows to pad the tiles, three for scratch
    likelihood, root, residual = jacobian[count + 3], jacobian[count + 4], jacobian[count + 5]
    active = np.empty(count, np.int64)
    for first in range(0, len(event), BLOCK):
        size = min(BLOCK, len(event) - first)
        route(kind, coef, features, first, size, work)
        value = work[2, 0]
        d, f, g = event[first:], failed[first:], missed[first:]
        w, held, part = weight[first:], rest[first:], share[first:]
        for i in range(size):
            uncured = min(max(held[i] + part[i] * value[i], 1e-14), 1.0 - 1e-14)
            likelihood[i], pull, fisher = held_row(uncured, 1.0 - uncured, d[i], f[i], g[i])
            root[i], residual[i] = part[i] * math.sqrt(w[i] * fisher), part[i] * w[i] * pull
        for i in range(size):
            objective += w[i] * math.log(likelihood[i])
        n_active = 0
        for a in range(count):
            slope, column = work[3, where[a] // width], features[where[a] % width, first:]
            scaled, total, squares = jacobian[n_active], 0.0, 0.0
            for i in range(size):
                change = slope[i] * column[i]
                total += change * residual[i]
                change *= root[i]
                squares += change * change
                scaled[i] = change
            score[a] += total
            active[n_active] = a
            n_active += squares > _NEGLIGIBLE
        _add_products(jacobian, active[:n_active], size, information)
    for a in range(count):
        for b in range(a):
            information[b, a] = information[a, b]
    return objective


@kernel
def _climb(
    kind: Ints,
    coef: Floats,
    free: Bools,
    rows: Arrays,
    state: Floats,
    scores: Floats,
    informations: Floats,
    first: int,
    stop: int,
    max_steps: int,
    tolerance: float,
    floor: float,
) -> bool:
    """Steps `first` to `stop` of Levenberg–Marquardt on `coef`, in place. True once it is done.

    `state` holds the objective and the damping, so that the next call goes on where this one ends.
    """
    width = coef.shape[1]
    where, count = np.empty(coef.size, np.int64), 0
    for k in range(coef.size):
        if free[k // width, k % width]:
            where[count] = k
            count += 1
    where = where[:count]
    # Slot 0 is for the point being tried, slot 1 for the best so far, and the rest are scratch.
    step, point, factor = scores[2], scores[3], informations[2]
    objective, damping, last = state[0], state[1], False
    for steps in range(first, stop):
        tried = _evaluate(kind, coef, where, rows, scores[0], informations[0])
        gain = tried - objective
        if gain >= 0.0:
            objective, damping = tried, damping / 4
            for a in range(count):
                point[a], scores[1, a] = coef[where[a] // width, where[a] % width], scores[0, a]
                for b in range(a + 1):
                    informations[1, a, b] = informations[0, a, b]
        else:
            damping = max(8 * damping, 0.05)
        for a in range(count):
            step[a] = scores[1, a]
            for b in range(a + 1):
                factor[a, b] = informations[1, a, b]
            factor[a, a] += damping + 1e-10 * factor[a, a]
        cholesky(factor, count)
        cholesky_solve(factor, step, count)
        expected = 0.0
        for a in range(count):
            expected += 0.5 * step[a] * scores[1, a]
        hopeless = steps >= 2 and gain >= 0.0 and objective + 3.0 * (gain + expected) < floor
        last = hopeless or not expected > tolerance or steps == max_steps
        for a in range(count):
            coef[where[a] // width, where[a] % width] = point[a] + (0.0 if last else step[a])
        if last:
            break
    state[0], state[1] = objective, damping
    return last
