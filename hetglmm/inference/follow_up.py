"""New times and events for the rows of a Cox model."""

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints
from _modelkit.survival.censoring import censoring_curve, end_of_follow_up
from _modelkit.survival.followup import FollowUp, entry_times
from hetglmm.design.response import COX
from hetglmm.inference.fitted import MixedFit
from hetglmm.inference.prediction import Effects, fitted_rows, predict_rows


class Redrawn:
    """Each of `rows` starts as it did, and is followed until its event or its censoring.

    So the rows of one patient are drawn apart, each with the right hazard while it lasts.
    """

    def __init__(self, fit: MixedFit, rows: Ints) -> None:
        own, self._rows, self._baseline = fit.matrices.risk_sets, rows, fit.baseline
        event, stratum = fit.matrices.response.y, own.times.stratum
        self._seen = FollowUp(own.times.stop, event, own.weight, rows, own.times.start)
        self._censoring = censoring_curve(self._seen)
        self._design = self._baseline.centred(fitted_rows(fit.matrices), stratum)
        # Complex numbers sort by their real part and then the other, so one search serves all.
        self._keys = self._baseline.stratum + 1j * self._baseline.cumhaz
        self._stratum, entry = stratum[rows], entry_times(self._seen)[rows].clip(min=-1.0)
        times = self._baseline.stratum + 1j * self._baseline.time
        last = times.searchsorted(self._stratum + 1j * entry, "right") - 1
        is_own = (last >= 0) & (self._baseline.stratum[last] == self._stratum)
        self._survived = np.where(is_own, self._baseline.cumhaz[last], 0.0)

    def __call__(self, effects: Effects, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """The times and the event flags."""
        linear = predict_rows(COX, effects, self._design, "linear")[self._rows]
        end = end_of_follow_up(self._seen, self._rows, self._censoring, rng)
        needed = self._survived + rng.exponential(size=len(end)) * np.exp(-linear.clip(-600, 600))
        step = self._keys.searchsorted(self._stratum + 1j * needed, "right")
        is_reached = np.append(self._baseline.stratum, -1)[step] == self._stratum
        onset = np.where(is_reached, np.append(self._baseline.time, 0.0)[step], np.inf)
        return np.minimum(onset, end), (onset <= end).astype(float)
