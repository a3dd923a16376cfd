"""A tree as arrays, the edits that growth makes to it, and the passage of rows through it."""

import functools
import math
from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Arrays, Bools, Floats, Ints, lean_kernel

LEAF, SOFT, STEP = 0, 1, 2
BLOCK = 256  # rows routed at a time, so that the work stays in the processor's cache


class Nodes(NamedTuple):
    """Nodes in preorder: each gate is followed by its "no" subtree, then by its "yes" subtree.

    Features are stored one to a row, and feature 0 is the constant. With η = coef[node] · features,
    a leaf is uncured with probability expit(η), a soft gate says "yes" with probability expit(η),
    and a step gate says "yes" if η > 0. `free` marks the coefficients that are fitted.
    """

    kind: Ints
    coef: Floats
    free: Bools

    @classmethod
    def leaf(cls, logit: float, n_features: int) -> "Nodes":
        coef = np.zeros((1, n_features))
        coef[0, 0] = logit
        return cls(np.array([LEAF]), coef, np.arange(n_features)[None] == 0)

    @property
    def n_leaves(self) -> int:
        return (len(self.kind) + 1) // 2

    @property
    def params(self) -> Floats:
        return self.coef[self.free]

    def with_params(self, params: Floats) -> "Nodes":
        coef = self.coef.copy()
        coef[self.free] = params
        return Nodes(self.kind, coef, self.free)

    def with_term(self, gate: int, feature: int, present: bool) -> "Nodes":
        """Add a feature to a soft gate, or take one out. Either way its coefficient is zero."""
        coef, free = self.coef.copy(), self.free.copy()
        coef[gate, feature], free[gate, feature] = 0.0, present
        return Nodes(self.kind, coef, free)

    def subtree(self, node: int) -> "Nodes":
        end = subtree_ends(self.kind)[node]
        return Nodes(self.kind[node:end], self.coef[node:end], self.free[node:end])

    def graft(self, node: int, branch: "Nodes") -> "Nodes":
        """Put `branch` in the place of `node` and all below it."""
        end = subtree_ends(self.kind)[node]
        pairs = zip(self, branch, strict=True)
        return Nodes(*[np.concatenate((old[:node], new, old[end:])) for old, new in pairs])


class Flow(NamedTuple):
    """How rows pass through a tree. Each array is nodes by rows."""

    opening: Floats  # expit(η), or the step
    reach: Floats  # the probability of arriving at the node
    value: Floats  # the probability of being uncured, having arrived
    slope: Floats  # the derivative of π in the node's η


def flow_through(nodes: Nodes, features: Floats) -> Flow:
    n_rows = features.shape[1]
    work = np.empty((4, len(nodes.kind), n_rows))
    trace((nodes.kind, subtree_ends(nodes.kind), nodes.coef), features, 0, n_rows, work)
    return Flow(work[0], work[1], work[2], work[3])


def uncured_probability(nodes: Nodes, features: Floats) -> Floats:
    """π for every row, without holding a nodes-by-rows array."""
    n_rows = features.shape[1]
    uncured, ends = np.empty(n_rows), subtree_ends(nodes.kind)
    work = np.empty((4, len(nodes.kind), min(n_rows, 4 * BLOCK)))
    for start in range(0, n_rows, 4 * BLOCK):
        size = min(4 * BLOCK, n_rows - start)
        trace((nodes.kind, ends, nodes.coef), features, start, size, work)
        uncured[start : start + size] = work[2, 0, :size]
    return uncured


def subtree_ends(kind: Ints) -> Ints:
    """One past the last node of each subtree. The "yes" child of a gate is `ends[gate + 1]`."""
    return _ends(tuple(kind.tolist()))


@functools.lru_cache(1024)
def _ends(kind: tuple[int, ...]) -> Ints:
    ends = np.empty(len(kind), np.int64)
    for node in range(len(kind) - 1, -1, -1):
        ends[node] = node + 1 if kind[node] == LEAF else ends[ends[node + 1]]
    return ends


@lean_kernel
def _expit(values: Floats, size: int) -> None:
    """In place, to 13 digits. Unlike calls to exp, a power series and squarings vectorise."""
    for i in range(size):
        x = min(max(values[i], -30.0), 30.0) * (-1 / 128)
        power = 1 / 720 + x * (1 / 5040 + x * (1 / 40320 + x * (1 / 362880 + x * (1 / 3628800))))
        power = 1.0 + x * (
            1.0 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * power))))
        )
        for _ in range(7):
            power *= power
        values[i] = 1.0 / (1.0 + power)


@lean_kernel
def trace(tree: Arrays, features: Floats, start: int, size: int, work: Floats) -> None:
    """`route`, for Python to call. A kernel with two ways in is read and typed twice."""
    route(tree, features, start, size, work)


@lean_kernel
def route(tree: Arrays, features: Floats, start: int, size: int, work: Floats) -> None:
    """Write the four arrays of a `Flow` to `work`, for `size` rows from `start`."""
    kind, ends, coef = tree
    opening, reach, value, slope = work[0], work[1], work[2], work[3]
    for i in range(size):
        reach[0, i] = 1.0
    for node in range(len(kind)):
        if kind[node] == LEAF:
            continue
        here, level = opening[node], coef[node, 0]
        for i in range(size):
            here[i] = level
        for j in range(1, len(features)):
            weight = coef[node, j]
            if weight != 0.0:
                for i in range(size):  # An unsigned index spares the check for a negative one.
                    here[i] += weight * features[j, np.uint64(start + i)]
        if kind[node] == SOFT:
            _expit(here, size)
        else:
            for i in range(size):
                here[i] = here[i] > 0.0
        arrived, no, yes = reach[node], reach[node + 1], reach[ends[node + 1]]
        for i in range(size):
            yes[i], no[i] = arrived[i] * here[i], arrived[i] * (1.0 - here[i])
    for node in range(len(kind) - 1, -1, -1):
        here, arrived, mean, change = opening[node], reach[node], value[node], slope[node]
        if kind[node] == LEAF:
            level = 1.0 / (1.0 + math.exp(-min(max(coef[node, 0], -30.0), 30.0)))
            for i in range(size):
                here[i] = mean[i] = level
                change[i] = arrived[i] * level * (1.0 - level)
        else:
            no, yes = value[node + 1], value[ends[node + 1]]
            for i in range(size):
                share, gap = here[i], yes[i] - no[i]
                mean[i] = no[i] + share * gap
                # Exactly 0 where `_expit` is clamped, since an outlying feature multiplies it.
                change[i] = arrived[i] * max(share * (1.0 - share) - 1e-13, 0.0) * gap
