"""Fit a tree's coefficients to the observed-data likelihood, with the latency held."""

import math
from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Arrays, Floats, Ints, lean_kernel
from _modelkit.numerics.linalg import cholesky, cholesky_solve
from curetree.incidence.tree.structure import BLOCK, LEAF, Nodes, flow_through, route, subtree_ends
from curetree.likelihood.row import held_row, held_rows

# Normal priors, on standardised features, keep the fit finite where a leaf or a gate separates.
LEAF_SD, SLOPE_SD, BIAS_SD = 5.0, 10.0, 20.0
# By the kind of node: for the constant, and for any other feature.
_PRECISION = 1.0 / np.array([[LEAF_SD, LEAF_SD], [BIAS_SD, SLOPE_SD], [BIAS_SD, SLOPE_SD]]) ** 2
_NEGLIGIBLE = 1e-4  # information in a block; leaving it out changes steps, but not the optimum
_WORK_PER_CALL = 2e9  # multiplications in one kernel call, which cannot be interrupted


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
        out = np.empty((3, len(uncured)))
        return held_rows(uncured, 1.0 - uncured, self.event, self.failed, self.missed, out)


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
    return _fit(nodes, rows, floor, tolerance, max_steps)[0]


def _fit(
    nodes: Nodes, rows: TreeRows, floor: float, tolerance: float, max_steps: int
) -> tuple[Fitted, Floats, Floats]:
    """The fit, and the score and the lower triangle of the information at the last point tried."""
    kind, coef, where = nodes.kind, nodes.coef.copy(), np.array(nodes.free.nonzero())
    count, tree = where.shape[1], (kind, subtree_ends(kind), coef, where)
    state = np.array([-math.inf, 0.05]), np.empty((4, count)), np.zeros((3, count, count))
    # The Jacobian has three rows to pad the tiles, and three for scratch.
    work = np.empty((4, len(kind), BLOCK)), np.zeros((count + 6, BLOCK)), np.empty(count, np.int64)
    per_call = 1 + int(_WORK_PER_CALL / (len(rows.event) * (3 * len(coef) + 10) ** 2))
    for first in range(0, max_steps + 1, per_call):
        limits = first, first + per_call, max_steps, tolerance, floor
        if _climb(tree, tuple(rows), work, state, limits):
            break
    return Fitted(Nodes(kind, coef, nodes.free), float(state[0][0])), state[1][0], state[2][0]


def group_by_leaf(nodes: Nodes, features: Floats) -> Ints:
    """An order of the rows in which a block touches few nodes, so that its products are few."""
    reach = flow_through(nodes, features).reach
    return reach[nodes.kind == LEAF].argmax(axis=0).astype(np.int16).argsort(kind="stable")


def score_and_information(nodes: Nodes, rows: TreeRows) -> tuple[Floats, Floats]:
    """The objective's gradient in the free coefficients, and their Fisher information."""
    _, score, lower = _fit(nodes, rows, -math.inf, 0.0, max_steps=0)
    return score, lower + lower.T - np.diag(lower.diagonal())


def prior_precision(nodes: Nodes) -> Floats:
    """For each free coefficient."""
    node, feature = nodes.free.nonzero()
    return _PRECISION[nodes.kind[node], np.minimum(feature, 1)]


@lean_kernel
def _add_products(
    jacobian: Floats, active: Ints, count: int, size: int, information: Floats
) -> None:
    """Add J Jᵀ to `count` active rows and columns, in tiles that reuse each value loaded."""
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
            totals = up, uq, ur, us, vp, vq, vr, vs
            for k in range(8):
                row, column = a + (k >> 2), b + (k & 3)
                if column <= row < count:
                    information[active[row], active[column]] += totals[k]


@lean_kernel
def _evaluate(
    tree: Arrays, rows: Arrays, work: Arrays, score: Floats, information: Floats
) -> float:
    """Return the log-likelihood, and add its derivatives in the free coefficients."""
    kind, ends, coef, where = tree
    features, event, failed, weight, rest, share, missed = rows
    flow, jacobian, active = work
    count, loglik, value, slope = len(score), 0.0, flow[2, 0], flow[3]
    likelihood, root, residual = jacobian[count + 3], jacobian[count + 4], jacobian[count + 5]
    for first in range(0, len(event), BLOCK):
        size = min(BLOCK, len(event) - first)
        route((kind, ends, coef), features, first, size, flow)
        for i in range(size):
            k = np.uint64(first + i)
            d, f, g, w, part = event[k], failed[k], missed[k], weight[k], share[k]
            uncured = min(max(rest[k] + part * value[i], 1e-14), 1.0 - 1e-14)
            likelihood[i], pull, fisher = held_row(uncured, 1.0 - uncured, d, f, g)
            root[i], residual[i] = part * math.sqrt(w * fisher), part * w * pull
        for i in range(size):
            loglik += weight[first + i] * math.log(likelihood[i])
        n_active = 0
        for a in range(count):
            node, j, total, squares = where[0, a], where[1, a], 0.0, 0.0
            for i in range(size):
                change = slope[node, i] * features[j, np.uint64(first + i)]
                total += change * residual[i]
                change *= root[i]
                squares += change * change
                jacobian[n_active, i] = change
            score[a] += total
            active[n_active] = a
            n_active += squares > _NEGLIGIBLE
        _add_products(jacobian, active, n_active, size, information)
    return loglik


@lean_kernel
def _climb(tree: Arrays, rows: Arrays, work: Arrays, state: Arrays, limits: tuple) -> bool:
    """Steps `first` to `stop` of Levenberg–Marquardt on `coef`, in place. True once it is done.

    `state` starts with the objective and the damping: the next call goes on where this one ends.
    """
    kind, _, coef, where = tree
    progress, scores, informations = state
    count, (first, stop, max_steps, tolerance, floor) = where.shape[1], limits
    # Slot 0 is for the point being tried, slot 1 for the best so far, and the rest are scratch.
    score, step, point = scores[0], scores[2], scores[3]
    information, factor = informations[0], informations[2]
    objective, damping, last = progress[0], progress[1], False
    for steps in range(first, stop):
        tried = 0.0
        for a in range(count):
            node, j = where[0, a], where[1, a]
            for b in range(a):
                information[a, b] = 0.0
            information[a, a] = precision = _PRECISION[kind[node], 1 if j else 0]
            score[a] = -precision * coef[node, j]
            tried += 0.5 * score[a] * coef[node, j]
        tried += _evaluate(tree, rows, work, score, information)
        gain = tried - objective
        if gain >= 0.0:
            objective, damping = tried, damping / 4
            for a in range(count):
                point[a], scores[1, a] = coef[where[0, a], where[1, a]], score[a]
                for b in range(a + 1):
                    informations[1, a, b] = information[a, b]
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
            coef[where[0, a], where[1, a]] = point[a] + (0.0 if last else step[a])
        if last:
            break
    progress[0], progress[1] = objective, damping
    return last
