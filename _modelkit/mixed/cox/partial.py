"""Strata that each lie within one group, whose partial likelihood can be integrated as it is.

To maximise over so many baselines would bias the variances down, however the levels are adjusted.
"""

import numpy as np

from _modelkit.mixed.data import GroupedData
from _modelkit.mixed.grouped.quadrature import Integrated
from _modelkit.mixed.sparse.data import Levels
from _modelkit.numerics.compiled import Floats, Ints, floats
from _modelkit.survival.hazard import RiskSets


def groups_of_strata(levels: Levels, factor: int) -> Ints | None:
    """Each stratum's level of this factor, or None if some have several."""
    if levels.at_risk is None:
        return None
    stratum, codes = levels.at_risk.times.stratum, levels.codes[factor]
    groups = np.zeros(stratum.max() + 1, dtype=np.int64)
    groups[stratum] = codes
    return groups if (groups[stratum] == codes).all() else None


class PartialLikelihoods:
    """Of each stratum: the innermost step of an integral over nested factors."""

    def __init__(self, data: GroupedData, levels: Levels) -> None:
        assert levels.at_risk is not None
        self._risk_sets = RiskSets(levels.at_risk.times, data.y, data.weights)

    def __call__(self, offset: Floats, *unused: object) -> Integrated:
        own, none = self._risk_sets, np.zeros((0, len(offset)))
        risk, mass = own.weight * np.exp(offset), own.steps.mass
        jumps = own.jumps(risk)
        logs = np.log(jumps / mass, out=0.0 * mass, where=own.is_step)
        values = floats(np.bincount(own.times.stratum, own.events * offset))
        values += np.bincount(own.stratum_of_step, mass * logs)
        return Integrated(values, own.events - risk * own.exposure(jumps), none, none)
