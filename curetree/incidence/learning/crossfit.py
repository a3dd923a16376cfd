"""Cross-fitting: no patient's π comes from a model that was fitted to that patient.

A flexible learner that is refitted to its own fitted values memorises them, and EM then stays
wherever it started.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import minimize
from scipy.special import expit, logit

from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.folds import in_turn
from _modelkit.survival.followup import FollowUp
from curetree.incidence.learned import Average, Learned, Predictor
from curetree.incidence.learning.target import Member, Target
from curetree.likelihood.parts import CureFit
from curetree.likelihood.row import EStep

FOLDS = 5
_MOST_COPIES = 10  # a resample draws one patient more often than this once in 10⁸
_SURE = 1e-4  # bounds the say of any one member
# Prior SDs in a blend. Similar members are hard to tell apart, so their shares are held closest.
_SHIFT_SD, _TOTAL_SD, _SHARE_SD = 5.0, 0.5, 0.1
_TAILS = 4.0  # the prior on shares has heavy tails, so that a plainly better member takes over


def deal(event: Floats, weight: Floats, resampled: bool, rng: np.random.Generator) -> Floats:
    """Folds by rows: the weight that each fold holds out, with the events spread evenly.

    The patients behind a frequency weight are different people, and are dealt one by one. A
    resample's copies of one patient stay together, or the copy would give away the original.
    """
    cards = np.where(resampled & (weight <= _MOST_COPIES), 1.0, np.ceil(weight))
    return in_turn(event, cards, FOLDS, rng) * (weight / cards)


class Blend(NamedTuple):
    """logit π = shift + Σ weight · logit(member's π), each member being the mean of its folds."""

    inputs: tuple[Callable[[Floats], Floats], ...]
    members: tuple[Predictor, ...]
    weights: Floats
    shift: float

    def uncured(self, z: Floats) -> Floats:
        pairs = zip(self.inputs, self.members, strict=True)
        votes = _votes([member.uncured(inputs(z)) for inputs, member in pairs])
        return expit(self.shift + self.weights @ votes)


def _votes(uncured: Sequence[Floats]) -> Floats:
    return logit(np.clip(uncured, _SURE, 1 - _SURE))


def weigh(votes: Floats, shares: Floats, target: Target) -> tuple[float, Floats]:
    """The shift and weights under which held-out votes are most likely.

    The weights need not sum to 1: more sharpens a timid mean, and less shrinks an overfitted one.
    """
    design = np.vstack((np.ones(votes.shape[1]), votes))
    centre = np.append(0.0, shares)
    precision = block_diag(_SHIFT_SD**-2, np.full((len(shares), len(shares)), _TOTAL_SD**-2))
    uneven = block_diag(0.0, np.eye(len(shares)) - shares[:, None]) / _SHARE_SD

    def loss(point: Floats) -> tuple[float, Floats]:
        loglik, score, _ = target.expand(point @ design)
        pull, departure = precision @ (point - centre), uneven @ point
        spread = 1 + departure @ departure / _TAILS
        value = pull @ (point - centre) / 2 + _TAILS / 2 * np.log(spread) - loglik
        return value, pull + departure @ uneven / spread - design @ score

    bounds = [(None, None)] + [(0.0, None)] * len(votes)
    best = minimize(loss, centre, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-12).x
    return best[0], best[1:]


class CrossFit:
    """The M-step of a learned incidence. Its folds and seeds are the same in every round."""

    def __init__(
        self, members: Sequence[Member], rows: FollowUp, z: Floats, start: CureFit,
        repeats: int, resampled: bool, seed: int,
    ) -> None:  # fmt: skip
        rng = np.random.default_rng(seed)
        # Tied times are put in an order of their own, so that the caller's order decides nothing.
        ties = start.latency.cumhaz.astype(np.float32)
        self.order = order = np.lexsort((rows.weight, *z.T, ties, rows.event, rows.time))
        self.members, self.rows = members, rows
        event, weight = rows.event[order], rows.weight[order]
        self.inputs = [member.inputs(z[order]) for member in members]
        self.held = np.vstack([deal(event, weight, resampled, rng) for _ in range(repeats)])
        self.seeds = rng.integers(2**31, size=(len(members), len(self.held))).tolist()
        self.models: list[list[Predictor]] = [[] for _ in members]

    def __call__(self, posterior: EStep) -> Learned:
        order = self.order
        target = Target.of(self.rows, posterior).take(order)
        votes = _votes([self._refit(m, target) for m in range(len(self.members))])
        shift, weights = weigh(votes, np.array([one.share for one in self.members]), target)
        uncured = np.empty(len(order))
        uncured[order] = expit(shift + weights @ votes)
        inputs = tuple(member.inputs for member in self.members)
        means = tuple(Average(tuple(models)) for models in self.models)
        return Learned.of(Blend(inputs, means, weights, shift), uncured)

    def _refit(self, m: int, target: Target) -> Floats:
        """Fit member `m` without each fold in turn, and return every row's held-out π."""
        learner, x, previous = self.members[m].learner, self.inputs[m], self.models[m]
        total, self.models[m] = np.zeros(len(x)), []
        for k, (held, seed) in enumerate(zip(self.held, self.seeds[m], strict=True)):
            rest = target._replace(weight=target.weight - held)
            train, test = np.flatnonzero(rest.weight), np.flatnonzero(held)
            model = learner.fit(x[train], rest.take(train), seed, previous[k] if previous else None)
            total[test] += held[test] * model.uncured(x[test])
            self.models[m].append(model)
        return total / self.held.sum(axis=0)
