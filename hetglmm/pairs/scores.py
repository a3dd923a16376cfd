"""A pair's score: the Laplace log-likelihood of `y ~ pair + (pair | study)`, from its counts.

Each side of the pair has an intercept of its own, fixed and random, which is the same model.
Newton's method climbs in the two means and the symmetric square root of their covariance.

With survival times, each study's level of hazard is free. What is left is binomial: of the study's
events, how many have the pair, at odds of the two exposures' ratio times the hazard ratio. That is
the same model with one side and an offset.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints, floats, inlined, lean_kernel, tuned
from hetglmm.pairs.laplace import LANES, POINT, STUDY, Two, evaluate, lanes

# Scores that agree this far are ties: what is left is the optimizer's error.
DECIMALS = 6
# An effect or its spread beyond this many logits comes of separation within studies.
RUNAWAY = 10.0
_TOLERANCE = 1e-8
_EXACT = 1e-12  # an error of the modes that is too small to mislead
_MAX_EVALUATIONS = 400
# Curvature of either sign below this counts as none, so that a flat ridge can be a maximum.
_FLAT = 1e-8

_SWAPPED = (1, 0, 4, 3, 2)  # the parameters, when the sides change places

_CLIMB = lanes(
    swapped=(),
    origin=(),  # from which the score is measured
    best=(5,),
    value=(),  # at `best`, with its `error`
    error=(),
    step=(5,),  # from `best` to `trial`, which should gain `promise`
    promise=(),
    trial=(5,),
    radius=(),
    evaluations=(),
    newton=(5,),  # the step from `trial`, with the `slope` along it
    slope=(),
    decrement=(),  # twice what is left to gain
    curvature=(),  # the least pivot of the information
)


class PairFits(NamedTuple):
    """A side with one class or none has the limit of its likelihood, and estimates of no use."""

    loglik: Floats  # on the Bernoulli scale: there are no binomial coefficients
    means: Floats  # pairs by sides
    roots: Floats  # pairs by sides by sides: the square root of the covariance between studies

    @property
    def effect(self) -> Floats:
        """The mean log odds ratio, or log hazard ratio."""
        return self.means[:, 1] - self.means[:, 0]

    @property
    def sd(self) -> Floats:
        """Of the effect, between studies."""
        return np.linalg.norm(self.roots[:, 1] - self.roots[:, 0], axis=1)


def fit_pairs(counts: np.ndarray, totals: np.ndarray, is_survival: bool = False) -> PairFits:
    """Fit each row of counts, of the same `totals` or its own. No row has any effect on another.

    If `is_survival`, `loglik` is the gain over no effect.
    """
    found, totals = np.empty((len(counts), 7)), floats(np.atleast_2d(totals))
    studies = np.zeros(totals.shape[1] // 2, STUDY)
    states = np.zeros(1, POINT), np.zeros(1, _CLIMB)
    _fit(floats(counts), totals, is_survival, studies, *states, np.full(LANES, -1), found)
    if is_survival:  # The side that was left empty has no variance, wherever its root drifted.
        sd = np.hypot(found[:, 3], np.where(found[:, 6], found[:, 4], found[:, 2]))
        found[:, 2:4], found[:, 4] = 0.0, sd
    return PairFits(found[:, 5], found[:, :2], found[:, [[2, 3], [3, 4]]])


@tuned(loop_unrolling=True)  # The lanes vectorise only once the loops within them are gone.
@lean_kernel
def _fit(
    counts: Floats,
    totals: Floats,
    is_survival: bool,
    studies: Any,
    points: Any,
    climbs: Any,
    pairs: Ints,
    found: Floats,
) -> None:
    """Keep the lanes busy: `pairs` says which pair each holds, or −1."""
    point, climb = points[0], climbs[0]
    started = finished = 0
    while finished < len(counts):
        for i in range(LANES):
            if pairs[i] < 0 and started < len(counts):
                own = totals[min(started, len(totals) - 1)]
                if is_survival:
                    means = _load_events(counts[started], own, studies, climb, i)
                else:
                    means = _load_classes(counts[started], own, studies, climb, i)
                _start(means, studies, climb, i)
                pairs[i], started = started, started + 1
        _place(climb, point)
        evaluate(studies, point)
        _to_roots(climb, point)
        _solve(climb, point)
        for i in range(LANES):
            if pairs[i] >= 0 and _advance(climb, point, i):
                for j in range(5):
                    found[pairs[i], j] = climb.best[_SWAPPED[j] if climb.swapped[i] else j, i]
                found[pairs[i], 5] = climb.value[i] - climb.origin[i]
                found[pairs[i], 6] = climb.swapped[i]
                pairs[i], finished = -1, finished + 1


@inlined
@lean_kernel
def _load_classes(counts: Floats, totals: Floats, studies: Any, climb: Any, i: int) -> Two:
    """Fill in the studies at each side's pooled logit, and return those."""
    y0 = n0 = y1 = n1 = 0.0
    for cell in range(0, len(totals), 2):
        y0, n0 = y0 + totals[cell], n0 + totals[cell] + totals[cell + 1]
        y1, n1 = y1 + counts[cell], n1 + counts[cell] + counts[cell + 1]
    y0, n0 = y0 - y1, n0 - n1
    # The larger side is fitted as side 0, so that a pair and its reverse take the same path.
    climb.swapped[i] = swapped = (n1, y1) > (n0, y0)
    if swapped:
        y0, n0, y1, n1 = y1, n1, y0, n0
    p0, p1 = (y0 + 0.5) / (n0 + 1.0), (y1 + 0.5) / (n1 + 1.0)
    mean0, mean1 = math.log(p0 / (1.0 - p0)), math.log(p1 / (1.0 - p1))
    for k in range(len(studies)):
        study, above = studies[k], (counts[2 * k], counts[2 * k] + counts[2 * k + 1])
        below = totals[2 * k] - above[0], totals[2 * k] + totals[2 * k + 1] - above[1]
        larger, smaller = (above, below) if swapped else (below, above)
        # In the limit, a side that has only one class adds nothing to the likelihood.
        study.y[0, i], study.n[0, i] = larger if 0 < y0 < n0 else (0.0, 0.0)
        study.y[1, i], study.n[1, i] = smaller if 0 < y1 < n1 else (0.0, 0.0)
        study.eta[0, i], study.eta[1, i], study.p[0, i], study.p[1, i] = mean0, mean1, p0, p1
    return mean0, mean1


@inlined
@lean_kernel
def _load_events(counts: Floats, totals: Floats, studies: Any, climb: Any, i: int) -> Two:
    """Fill in the studies at no effect. A study with all its exposure on one side says nothing."""
    lead = 0.0
    for cell in range(1, len(totals), 2):
        lead += 2.0 * counts[cell] - totals[cell]
    climb.swapped[i] = swapped = lead > 0.0
    origin = successes = failures = 0.0
    for k in range(len(studies)):
        study, y, n = studies[k], counts[2 * k], totals[2 * k]
        own, other = counts[2 * k + 1], totals[2 * k + 1] - counts[2 * k + 1]
        if not swapped:
            y, own, other = n - y, other, own
        if not (own > 0.0 and other > 0.0):
            y, n, own, other = 0.0, 0.0, 1.0, 1.0
        p, logit = own / (own + other), math.log(own / other)
        study.y[0, i], study.n[0, i], study.p[0, i] = y, n, p
        study.eta[0, i], study.offset[i], study.eta[1, i] = logit, logit, 0.0
        origin += (y - n) * logit + n * math.log(p)
        successes, failures = successes + y, failures + (n - y)
    if not (successes > 0.0 and failures > 0.0):
        for k in range(len(studies)):
            studies[k].y[0, i] = studies[k].n[0, i] = 0.0
    climb.origin[i] = origin
    return 0.0, 0.0


@inlined
@lean_kernel
def _start(means: Two, studies: Any, climb: Any, i: int) -> None:
    """Start from the `means`, and the moments of the studies' shrunken residuals."""
    a0 = cross = a1 = 0.0
    df0 = df1 = 1e-3
    for k in range(len(studies)):
        study = studies[k]
        e0, h0 = _residual(study.y[0, i], study.n[0, i], study.p[0, i])
        e1, h1 = _residual(study.y[1, i], study.n[1, i], study.p[1, i])
        a0, cross, a1, df0, df1 = a0 + e0 * e0, cross + e0 * e1, a1 + e1 * e1, df0 + h0, df1 + h1
    a0, cross, a1 = a0 / df0 + 0.01, cross / math.sqrt(df0 * df1), a1 / df1 + 0.01
    root = _square_root(a0, cross, a1, math.sqrt(a0 * a1 - cross * cross))
    start = (*means, *root)
    for j in range(5):
        climb.best[j, i] = climb.trial[j, i] = start[j]
        climb.step[j, i] = 0.0
    climb.value[i], climb.error[i], climb.promise[i] = -math.inf, 0.0, 1.0
    climb.radius[i], climb.evaluations[i] = 1.0, 0.0


@inlined
@lean_kernel
def _residual(y: float, n: float, p: float) -> tuple[float, float]:
    """A study's departure from the logit of p if the variance were ½, and its leverage."""
    w = n * p * (1.0 - p)
    scale = 1.0 / (w + 2.0)
    return min(max((y - n * p) * scale, -3.0), 3.0), w * scale


@inlined
@lean_kernel
def _square_root(a0: float, cross: float, a1: float, root_det: float) -> tuple[float, float, float]:
    scale = 1.0 / math.sqrt(a0 + a1 + 2.0 * root_det + 1e-300)
    return (a0 + root_det) * scale, cross * scale, (a1 + root_det) * scale


@lean_kernel
def _place(climb: Any, point: Any) -> None:
    """Move the point to the trial. Of Σ's roots keep the positive: others have false maxima."""
    for i in range(LANES):
        a, b, c = climb.trial[2, i], climb.trial[3, i], climb.trial[4, i]
        a0, cross, a1, root_det = a * a + b * b, b * (a + c), b * b + c * c, abs(a * c - b * b)
        point.theta[0, i], point.theta[1, i] = climb.trial[0, i], climb.trial[1, i]
        point.theta[2, i], point.theta[3, i], point.theta[4, i] = a0, cross, a1
        point.delta[i] = root_det * root_det
        a, b, c = _square_root(a0, cross, a1, root_det)
        climb.trial[2, i], climb.trial[3, i], climb.trial[4, i] = a, b, c


@inlined
@lean_kernel
def _chain(climb: Any, i: int, x: float, y: float, z: float) -> tuple[float, float, float]:
    """From derivatives in the entries of Σ to those in the entries of its root."""
    a, b, c = climb.trial[2, i], climb.trial[3, i], climb.trial[4, i]
    return 2.0 * a * x + b * y, 2.0 * b * (x + z) + (a + c) * y, b * y + 2.0 * c * z


@lean_kernel
def _to_roots(climb: Any, point: Any) -> None:
    g, H = point.gradient, point.information
    for i in range(LANES):
        H[2, 0, i], H[3, 0, i], H[4, 0, i] = _chain(climb, i, H[2, 0, i], H[3, 0, i], H[4, 0, i])
        H[2, 1, i], H[3, 1, i], H[4, 1, i] = _chain(climb, i, H[2, 1, i], H[3, 1, i], H[4, 1, i])
        x = _chain(climb, i, H[2, 2, i], H[3, 2, i], H[4, 2, i])
        y = _chain(climb, i, H[3, 2, i], H[3, 3, i], H[4, 3, i])
        z = _chain(climb, i, H[4, 2, i], H[4, 3, i], H[4, 4, i])
        aa, ab, ac = _chain(climb, i, x[0], y[0], z[0])
        _, bb, bc = _chain(climb, i, x[1], y[1], z[1])
        cc = _chain(climb, i, x[2], y[2], z[2])[2]
        H[2, 2, i], H[3, 2, i], H[4, 2, i] = aa - 2.0 * g[2, i], ab - g[3, i], ac
        H[3, 3, i], H[4, 3, i] = bb - 2.0 * (g[2, i] + g[4, i]), bc - g[3, i]
        H[4, 4, i] = cc - 2.0 * g[4, i]
        g[2, i], g[3, i], g[4, i] = _chain(climb, i, g[2, i], g[3, i], g[4, i])


@lean_kernel
def _solve(climb: Any, point: Any) -> None:
    """Newton's step by elimination, with each pivot raised until its part is within the radius."""
    g, H, step = point.gradient, point.information, climb.newton
    for i in range(LANES):
        climb.slope[i] = climb.decrement[i] = climb.curvature[i] = 0.0
    for j in range(5):
        for i in range(LANES):
            pivot, slope, radius = H[j, j, i], g[j, i], climb.radius[i]
            H[j, j, i] = 1.0 / max(abs(pivot), abs(slope) / radius, _FLAT)
            # A saddle has no slope to leave it by.
            least = min(-pivot, 0.2 * radius) if pivot < -_FLAT else 0.0
            step[j, i] = math.copysign(max(abs(slope) * H[j, j, i], least), slope)
            climb.slope[i] += slope * step[j, i]
            climb.decrement[i] += slope * slope / max(abs(pivot), abs(slope), _FLAT)
            climb.curvature[i] = min(climb.curvature[i], pivot)
        for m in range(j + 1, 5):
            for i in range(LANES):
                g[m, i] -= H[m, j, i] * H[j, j, i] * g[j, i]
            for n in range(j + 1, m + 1):
                for i in range(LANES):
                    H[m, n, i] -= H[m, j, i] * H[j, j, i] * H[n, j, i]
    for j in range(3, -1, -1):
        for m in range(j + 1, 5):
            for i in range(LANES):
                step[j, i] -= H[m, j, i] * H[j, j, i] * step[m, i]


@inlined
@lean_kernel
def _advance(climb: Any, point: Any, i: int) -> bool:
    """Accept or reject the trial and choose the next. Returns whether the climb is over."""
    climb.evaluations[i] += 1.0
    value, error = point.value[i], point.error[i]
    if climb.evaluations[i] >= _MAX_EVALUATIONS:
        return True
    if error > 0.3 * min(climb.promise[i], 1.0) + _EXACT:
        return False  # until the modes have caught up
    length = 0.0
    for j in range(5):
        length = max(length, abs(climb.step[j, i]))
    gain = value - climb.value[i] + error + climb.error[i] + 1e-9 + 1e-14 * abs(value)
    if gain > 0.0:
        climb.value[i], climb.error[i] = value, error
        longest = 1e-300
        for j in range(5):
            climb.best[j, i], climb.step[j, i] = climb.trial[j, i], climb.newton[j, i]
            longest = max(longest, abs(climb.newton[j, i]))
        is_peak = climb.decrement[i] < _TOLERANCE and climb.curvature[i] >= -_FLAT
        if is_peak and error < 0.1 * _TOLERANCE:
            return True
        if gain > 0.7 * climb.promise[i]:
            climb.radius[i] = max(climb.radius[i], 2.0 * length)
        scale, climb.promise[i] = min(climb.radius[i] / longest, 1.0), 0.5 * climb.slope[i]
    elif (
        climb.error[i] > 0.01 * climb.promise[i] + _EXACT
    ):  # The direction may be at fault, so take it again.
        scale, climb.radius[i], climb.error[i] = 0.0, 0.5 * length, math.inf
    else:
        scale, climb.radius[i] = 0.3, 0.3 * length
    climb.promise[i] *= scale
    for j in range(5):
        climb.step[j, i] *= scale
        climb.trial[j, i] = climb.best[j, i] + climb.step[j, i]
    return False
