"""Smooth changes of a Cox baseline, as parameters beside the others.

What the patients of a centre share moves the whole baseline, and hardly its single jumps. So a few
cosines in the rank of time, and each stratum's level, carry what centres add to its uncertainty.
"""

import numpy as np

from _modelkit.numerics.compiled import Floats
from _modelkit.survival import risksets
from _modelkit.survival.cox import CoxData
from _modelkit.survival.tail import Tail
from curetree.latency.cox import Cox
from curetree.likelihood.parts import Latency, Profiled
from curetree.likelihood.row import Exposure

_COSINES = 6
_MOST_LEVELS = 50  # More strata share the cosines, and no more.


def with_smooth_changes(
    cox: Latency, profiled: Profiled, at_exit: Exposure, at_entry: Exposure | None
) -> tuple[Profiled, Floats]:
    """`profiled`, with the changes as further parameters of unit information; and the slopes in
    them of the cumulative hazards at each exit, and then at each delayed entry.

    They are independent of the others, which the baseline follows. Any other latency has none.
    """
    if not isinstance(cox, Cox):
        return profiled, np.empty((0, 2 * len(at_exit.uncured)))
    assert profiled.pivots is not None and profiled.baseline_covariance is not None
    mass, size, whole = cox.data.steps.mass, len(profiled.score), profiled.baseline_covariance
    changes = _changes(cox.data.steps)
    links = np.where(mass > 0, profiled.pivots[0] - profiled.pivots[2], 0.0)
    information, score = (changes * (links * cox.jumps**2)) @ changes.T, changes @ mass
    found = []
    for sign, exposure in (1.0, at_exit), (-1.0, at_entry):
        if exposure is not None:
            slopes = _slopes(cox, cox.data if sign > 0 else cox.data.until_entry(), changes)
            found.append(slopes)
            score -= sign * slopes @ exposure.uncured
            information -= sign * (slopes * exposure.variance) @ slopes.T
    values, vectors = np.linalg.eigh(information)
    kept = values > 1e-10 * values[-1]
    white = (vectors[:, kept] / np.sqrt(values[kept])) @ vectors[:, kept].T
    changes, score = white @ changes, white @ score

    def move(step: Floats, fraction: float) -> Cox:
        # The baseline's own step in `profiled` includes `score` along the changes.
        moved = profiled.move(step[:size], fraction)
        assert isinstance(moved, Cox)
        factors = np.exp(fraction * (step[size:] - score) @ changes)
        return Cox.of(moved.data, moved.params, moved.jumps * factors)

    def rest(x: Floats, early: Floats, late: Floats) -> Floats:
        covariance = whole(x, early, late)
        data = cox.data._replace(tail=Tail(cox.data.tail.power))
        for change in changes:
            slope = cox._replace(data=data, jumps=cox.jumps * change)
            with np.errstate(invalid="ignore"):
                product = slope.predict(x, early) * slope.predict(x, late)
            covariance = covariance - np.where(np.isfinite(product), product, 0.0)
        return covariance

    wide = np.eye(size + len(score))
    wide[:size, :size] = profiled.information
    wider = profiled._replace(
        score=np.append(profiled.score, score),
        information=wide,
        baseline_decrement=max(profiled.baseline_decrement - score @ score, 0.0),
        move=move,
        baseline_covariance=rest,
    )
    return wider, white @ np.hstack(found)


def _changes(steps: risksets.Steps) -> Floats:
    """Of the log jumps: changes by steps."""
    stratum = steps.stratum
    events = np.bincount(stratum, steps.mass)
    rank = (risksets.cumulate(steps.mass, steps.mass) - steps.mass / 2) / events.clip(1)[stratum]
    changes = np.cos(np.pi * np.arange(_COSINES)[:, None] * rank)
    if 1 < len(events) <= _MOST_LEVELS:
        changes = np.vstack((changes[1:], stratum == np.arange(len(events))[:, None]))
    return changes * (steps.mass > 0)


def _slopes(cox: Cox, data: CoxData, changes: Floats) -> Floats:
    """Of each row's cumulative hazard."""
    totals = [risksets.cumulate(cox.jumps * change, data.steps.mass) for change in changes]
    return np.array(list(map(data.by_row, totals))) * (data.late.stretch * cox.relative_risk)
