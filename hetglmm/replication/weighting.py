"""The variances by which small studies are pooled, where their own would mislead."""

from typing import NamedTuple

import numpy as np

from _modelkit.families import Gamma, Gaussian
from hetglmm.replication.firth import StudyFit
from hetglmm.replication.own import Own, OwnFit
from hetglmm.replication.pooling import Pooled, pool

FEW_DF, _FEW_EVENTS = 5, 30
# A bias of this many standard errors costs a 95% interval under one point of its level.
_HARMLESS = 0.25

BORROWED = (
    f"Groups with under {FEW_DF} residual degrees of freedom are weighted by the residual "
    "variation of all groups, since their own is too rough."
)
ESTIMATED = "The p-value of Q and the lower limit of tau allow for the variances being estimates."
SMOOTHED = (
    "In small groups an estimate's error grows with the estimate, which biases the usual weights. "
    "So each group is weighted by the variance that it would have at the pooled effect."
)
_EVEN = Gaussian("identity"), Gamma("log")  # Their information ignores the mean.


class Weighting(NamedTuple):
    """A meta-analysis, and versions of it that keep the limits for τ honest."""

    pooled: Pooled
    narrow: Pooled  # for the lower limit, and the test that τ is 0
    wide: list[Pooled]  # The upper limit, and the limits for a new study, suit them all.
    notes: list[str]


def usual_weighting(studies: list[Own]) -> Weighting:
    """By each study's own variance."""
    pooled = pool(*np.array([(study.estimate, study.variance) for study in studies]).T)
    return Weighting(pooled, pooled, [pooled], [])


def steady_weighting(studies: list[Own]) -> Weighting:
    """With a note for each way in which it departs from the usual one."""
    estimates, variances, df = np.array([(s.estimate, s.variance, s.df) for s in studies]).T
    fits, notes = [study.fit for study in studies if study.fit], []
    regressions = [fit for fit in fits if isinstance(fit, StudyFit)]  # none if Cox or ordinal
    if regressions and (is_rough := df < FEW_DF).any():
        plain = np.array([fit._replace(alpha=0.0).unit_variance for fit in regressions])
        inflation = np.average(variances / plain, weights=df.clip(max=100))
        variances = np.where(is_rough, inflation * plain, variances)
        df = np.where(is_rough, max(df.sum(), FEW_DF), df)
        notes.append(BORROWED)
    pooled, wide = pool(estimates, variances), []
    if not regressions or regressions[0].sample.family not in _EVEN:
        smoothed, stepped = _at_pooled_effect(fits, pooled, pooled.mean)
        if is_biased := abs(smoothed.mean - pooled.mean) > _HARMLESS * pooled.std_err(True):
            pooled, stepped = _at_pooled_effect(fits, pooled, smoothed.mean)
            notes.append(SMOOTHED)
        # With few events, Firth's estimates vary less than their variances say, which hides τ.
        if is_biased or np.median([study.events for study in studies]) < _FEW_EVENTS:
            wide.append(stepped)
    # Q is too large if an extreme estimate's variance was smoothed down, and the reciprocal of an
    # estimated variance is too large on average.
    narrow = pooled._replace(variances=np.maximum(pooled.variances, variances) / (1 - 2 / df))
    notes += [ESTIMATED] * bool((narrow.variances > pooled.variances).any())
    return Weighting(pooled, narrow, [pooled, *wide], notes)


def _at_pooled_effect(fits: list[OwnFit], usual: Pooled, effect: float) -> tuple[Pooled, Pooled]:
    """With the variances at this effect: the estimates, and single Newton steps from it."""
    moved = [fit.at(effect) for fit in fits]
    ratios = [new.unit_variance / old.unit_variance for new, old in zip(moved, fits, strict=True)]
    smoothed = pool(usual.estimates, usual.variances * ratios)
    steps = np.array([fit.effect + fit.newton_step for fit in moved])
    steps += smoothed.mean - smoothed._replace(estimates=steps).mean  # Only their spread is used.
    return smoothed, smoothed._replace(estimates=steps)
