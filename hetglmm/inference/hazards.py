"""The baseline hazard of a fitted Cox model, and the survival curves that follow from it."""

import functools
from typing import NamedTuple

import numpy as np

from _modelkit.design.outcome import on_event_times
from _modelkit.families import Binomial, Family
from _modelkit.mixed.covariance import block_layout
from _modelkit.mixed.integrals import Rule
from _modelkit.mixed.likelihood import Likelihood
from _modelkit.mixed.sparse.data import AtRisk, GroupingFactor, MixedData, mixed_data
from _modelkit.numerics.compiled import Floats, Ints, ints
from _modelkit.survival.risksets import cumulate
from hetglmm.design.counts import Counts
from hetglmm.design.matrices import Matrices
from hetglmm.design.response import COX
from hetglmm.inference.prediction import (
    DesignRows,
    Effects,
    fitted_rows,
    predict_rows,
    unknown_variance,
)

# The chance of an event is that of a binary response with this link, at the log cumulative hazard.
EVENT = Binomial("cloglog")
# A penalized fit may have hundreds of slopes. Beyond so many axes, their modes count as known.
_MOST_AXES = 20


class Baseline(NamedTuple):
    """A step for each event time of each stratum, in that order."""

    stratum: Ints
    time: Floats
    cumhaz: Floats  # of a row whose log relative hazard is `level`
    level: float
    centres: Floats  # strata by columns of Z: where that row's random slopes are measured from
    ends: Floats  # of the longest follow-up in each stratum

    def steps(self, times: Floats, strata: Ints) -> Ints:
        """For each row and time, the last step so far, or −1."""
        grid = np.unique(self.time)
        width, reached = len(grid) + 1, grid.searchsorted(on_event_times(times, grid), "right")
        keys = self.stratum * width + grid.searchsorted(self.time, "right")
        used, each = np.unique(strata, return_inverse=True)
        last = keys.searchsorted(used[:, None] * width + reached, "right") - 1
        return ints(np.where((self.stratum[last] == used[:, None]) & (last >= 0), last, -1)[each])

    def centred(self, rows: DesignRows, strata: Ints) -> DesignRows:
        """The rows, so that their linear predictor is relative to this baseline."""
        return rows._replace(Z=rows.Z - self.centres[strata], offset=rows.offset - self.level)

    def log_cumhaz(self, effects: Effects, rows: DesignRows, steps: Ints) -> Floats:
        """Of `centred` rows, with the effects of new groups at zero."""
        with np.errstate(divide="ignore"):
            logs = np.log(np.append(self.cumhaz, 0.0))
        return predict_rows(COX, effects, rows, "linear")[:, None] + logs[steps]


class Hazards:
    """A Cox model's rows at its effects. `rule` is that of a fit whose Γ is a Cholesky factor.

    Attributes
    ----------
    axes : Floats
        From the columns of Z to those of `factors`, whose Γ has the `entries`.
    """

    def __init__(self, matrices: Matrices, effects: Effects, rule: Rule | None = None) -> None:
        self.matrices, self.risk_sets, self.rule = matrices, matrices.risk_sets, rule or Rule()
        rows, own = fitted_rows(matrices), self.risk_sets
        self.linear = predict_rows(COX, effects, rows, "linear")
        exposed = np.where(own.is_exposed, self.linear, -np.inf)
        self.risk = np.exp(exposed - exposed.max())
        self.counts = Counts.of(matrices, self.linear)
        fixed = rows.offset + rows.X @ effects.beta
        self.level = float(np.average(fixed, weights=own.weight * own.is_exposed))
        self._fixed, self.factors = fixed - self.level, self.counts.matrices.factors
        layout = block_layout(0, matrices.blocks if rule else [])
        self.axes, self.entries = np.eye(layout.rank), effects.loadings[layout.rows, layout.cols]
        if rule is None:
            self._keep_main_axes(effects)

    def _keep_main_axes(self, effects: Effects) -> None:
        """As standard normal effects, of the one factor that a penalized fit may have."""
        Z = self.counts.matrices.random.values
        loadings = effects.loadings[:, effects.loadings.any(axis=0)]
        loadings = loadings @ np.linalg.svd(Z @ loadings, full_matrices=False)[2].T
        self.axes, rest = np.split(loadings, [_MOST_AXES], axis=1)
        if rest.size:
            modes = np.linalg.lstsq(loadings, effects.modes.T)[0][_MOST_AXES:]
            self._fixed = self._fixed + (Z @ rest * modes.T[self.matrices.groups]).sum(axis=1)
        self.entries = np.ones(self.axes.shape[1])
        factor = GroupingFactor(self.matrices.groups, Z @ self.axes, [1] * len(self.entries))
        self.factors = [factor] * bool(len(self.entries))

    def data(self, X: Floats, offset: Floats, family: Family = COX) -> MixedData:
        """With the fixed effects and `offset` held, beside any columns X."""
        own = self.risk_sets
        at_risk = AtRisk(own.times, self.risk, np.zeros(X.shape[1]), ())
        return mixed_data(
            self.matrices.response.y,
            X,
            self.factors,
            family,
            trials=own.is_exposed,
            frequencies=own.weight,
            offset=self._fixed + offset,
            at_risk=at_risk if family == COX else None,
        )

    @functools.cached_property
    def _likelihood(self) -> Likelihood:
        n = len(self.linear)
        return Likelihood(self.data(np.empty((n, 0)), np.zeros(n)), n_quad=self.rule)

    def jumps_at(self, entries: Floats) -> Floats:
        """Those that maximise the likelihood, in which each hazard is averaged over the effects."""
        jumps = np.zeros(len(self.risk_sets.is_step))
        is_sound = np.isfinite(self.counts.expected).all()
        jumps[self.risk_sets.is_step] = self._likelihood.jumps(entries) if is_sound else np.nan
        return jumps

    @functools.cached_property
    def jumps(self) -> Floats:
        return self.jumps_at(self.entries)

    @functools.cached_property
    def ends(self) -> Ints:
        """The last step at each event time of each stratum."""
        return np.flatnonzero(self.risk_sets.is_step & (self.risk_sets.steps.parts > 0))

    def summed(self, by_step: Floats) -> Floats:
        """Up to each of the `ends`."""
        return cumulate(np.ascontiguousarray(by_step), self.risk_sets.steps.mass)[self.ends]

    @functools.cached_property
    def baseline(self) -> Baseline:
        own, ends = self.risk_sets, self.ends
        where = own.stratum_of_step[ends], own.steps.time[ends]
        longest = np.zeros(len(self.counts.centres))
        np.maximum.at(longest, own.times.stratum, own.times.stop)
        return Baseline(*where, self.summed(self.jumps), self.level, self.counts.centres, longest)


def baseline_of(matrices: Matrices, effects: Effects) -> Baseline:
    """For the effects of any fit with at most one grouping factor."""
    return Hazards(matrices, effects).baseline


def survival_curves(
    baseline: Baseline, effects: Effects, rows: DesignRows, times: Floats, strata: Ints
) -> Floats:
    """Rows by times, averaged over the effects of each row's new groups."""
    rows = baseline.centred(rows, strata)
    logs = baseline.log_cumhaz(effects, rows, baseline.steps(times, strata))
    return averaged_survival(logs, np.sqrt(unknown_variance(effects, rows)))


def averaged_survival(log_cumhaz: Floats, sd: Floats) -> Floats:
    """Where each row's log hazard is normal, with that `sd`."""
    with np.errstate(over="ignore"):
        survival = np.exp(-np.exp(log_cumhaz))
    varies = (sd > 0)[:, None] & np.isfinite(log_cumhaz)
    if varies.any():
        sds = np.broadcast_to(sd[:, None], varies.shape)[varies]
        survival[varies] = (1.0 - EVENT.marginal_mean(log_cumhaz[varies], sds)).clip(0.0, 1.0)
    return survival
