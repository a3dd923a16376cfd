"""New times and events for the rows of a Cox model."""

from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints
from _modelkit.survival.censoring import censoring_curve, end_of_follow_up
from _modelkit.survival.followup import FollowUp, entry_times
from _modelkit.survival.hazard import Times
from hetglmm.design.response import COX
from hetglmm.inference.fitted import MixedFit
from hetglmm.inference.hazards import Baseline
from hetglmm.inference.prediction import Effects, fitted_rows, predict_rows


class Drawn(NamedTuple):
    rows: Ints  # the fitted row that each comes from
    times: Times
    event: Floats


class Redrawn:
    """`rows` has a fitted row once for each of its repeats."""

    def __init__(self, fit: MixedFit, rows: Ints) -> None:
        self._fit, self._rows, own = fit, rows, fit.matrices.risk_sets
        self._times, weight = own.times.take(rows), own.weight
        self._seen = FollowUp(
            own.times.stop, fit.matrices.response.y, weight, rows, own.times.start
        )
        self._design = fit.baseline.centred(fitted_rows(fit.matrices), own.times.stratum)
        self._is_split = own.times.is_split(weight)
        self._censoring = censoring_curve(self._seen)

    def __call__(self, effects: Effects, rng: np.random.Generator) -> Drawn:
        linear = predict_rows(COX, effects, self._design, "linear").clip(-300, 300)
        draw = self._all_events if self._is_split else self._first_events
        return draw(np.exp(linear), rng)

    def _first_events(self, risk: Floats, rng: np.random.Generator) -> Drawn:
        """Each row starts as it did, and is followed until its event or its censoring."""
        baseline, rows, stratum = self._fit.baseline, self._rows, self._times.stratum
        end = end_of_follow_up(self._seen, rows, self._censoring, rng)
        survived = _cumhaz_at(baseline, stratum, entry_times(self._seen)[rows])
        onset = _time_of(baseline, stratum, survived + rng.exponential(1 / risk[rows]))
        times = self._times._replace(stop=np.minimum(onset, end))
        return Drawn(rows, times, (onset <= end).astype(float))

    def _all_events(self, risk: Floats, rng: np.random.Generator) -> Drawn:
        """Each row is at risk for as long as it was, and is cut at any number of events.

        Rows that continue each other name no patient, whose follow-up an event could end. So the
        risk sets are held, and with them the events that each time expects.
        """
        hazards, own, times = self._fit.hazards, self._fit.matrices.risk_sets, self._times
        jumps = own.jumps(own.weight * risk * own.is_exposed)
        baseline = self._fit.baseline._replace(cumhaz=hazards.summed(jumps))
        limits = entry_times(self._seen)[self._rows], times.stop
        low, high = (_cumhaz_at(baseline, times.stratum, limit) for limit in limits)
        owners = np.arange(len(low)).repeat(rng.poisson(risk[self._rows] * (high - low)))
        onsets = _time_of(baseline, times.stratum[owners], rng.uniform(low[owners], high[owners]))
        events = owners + 1j * onsets.clip(max=times.stop[owners])
        cuts = np.union1d(events, np.arange(len(low)) + 1j * times.stop)
        owners, stop = cuts.real.astype(np.int64), cuts.imag.copy()
        pieces = times.take(owners)
        assert pieces.start is not None
        start = np.where(np.diff(owners, prepend=-1) == 0, np.roll(stop, 1), pieces.start)
        pieces = pieces._replace(start=start, stop=stop)
        return Drawn(self._rows[owners], pieces, np.isin(cuts, events).astype(float))


# Complex numbers sort by their real part and then by the other, so one search serves all strata.


def _cumhaz_at(baseline: Baseline, stratum: Ints, times: Floats) -> Floats:
    keys = baseline.stratum + 1j * baseline.time
    last = keys.searchsorted(stratum + 1j * times.clip(min=-1.0), "right") - 1
    return np.where((last >= 0) & (baseline.stratum[last] == stratum), baseline.cumhaz[last], 0.0)


def _time_of(baseline: Baseline, stratum: Ints, cumhaz: Floats) -> Floats:
    """When each stratum's cumulative hazard passes this one; infinite if it never does."""
    step = (baseline.stratum + 1j * baseline.cumhaz).searchsorted(stratum + 1j * cumhaz, "right")
    is_reached = np.append(baseline.stratum, -1)[step] == stratum
    return np.where(is_reached, np.append(baseline.time, 0.0)[step], np.inf)
