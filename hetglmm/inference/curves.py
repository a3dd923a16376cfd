"""A Cox model's predictions, with their errors. docs/survival.md says what each interval covers."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from _modelkit import limits
from _modelkit.arguments import check_choice
from _modelkit.data.containers import all_as_pandas
from _modelkit.design.arrays import shared_index, vector_table
from _modelkit.design.collinearity import EstimabilityWarning
from _modelkit.design.frame import Frame
from _modelkit.design.outcome import default_times, read_times
from _modelkit.design.table import Table
from _modelkit.numerics.compiled import Bools, Floats, Ints, ints
from _modelkit.results.coefficients import why_withheld, withheld
from _modelkit.results.intervals import Labelled, Prediction
from hetglmm.design.recipe import FormulaRecipe
from hetglmm.design.response import COX
from hetglmm.inference.fitted import MixedFit
from hetglmm.inference.hazards import EVENT, averaged_survival
from hetglmm.inference.prediction import DesignRows, predict_rows, unknown_variance
from hetglmm.inference.prediction_errors import Uncertain, marginal_slopes, quadratic

# Each kind, with that of the other families which treats the groups as it does.
KINDS = {
    "linear": "linear",
    "survival": "mean",
    "cumhaz": "mean",
    "marginal": "marginal",
    "fixed": "fixed",
}


class Query(NamedTuple):
    """A request that has been read. A log relative hazard is a curve of one time."""

    fit: MixedFit
    which: str
    frame: Frame | None
    rows: DesignRows
    strata: Ints | None = None  # these and the rest are for curves alone
    times: Floats | None = None
    steps: Ints | None = None
    unseen: Bools | bool = False  # the rows and times that get no value
    chosen: Ints | slice = slice(None)  # of the fitted rows

    @classmethod
    def of(
        cls, fit: MixedFit, exog: Any, which: str, times: Any, strata: Any, **given: Any
    ) -> Self:
        """The arguments are those of `predict`."""
        check_choice("which", which, KINDS)
        frame, rows = fit.read(exog, KINDS[which], **given)
        if which == "linear":
            if times is not None:
                raise ValueError("which='linear' takes no times. For curves, use which='survival'.")
            return cls(fit, which, frame, rows)
        if which in ("marginal", "fixed"):
            rows = rows._replace(codes=np.full_like(rows.codes, -1))
        baseline, found = fit.baseline, _read_strata(fit, exog, frame, strata)
        end = baseline.ends[ints(found[~np.isnan(found)])].min(initial=baseline.ends.max())
        if times is None:
            times = default_times(np.unique(baseline.time[baseline.time <= end]))
        times = read_times(times)
        remedy = "Ask for fewer times, or for some of the rows at a time."
        limits.refuse_over(limits.PREDICTED_CELLS, len(rows.X) * len(times), "predictions", remedy)
        if (times > end).any():
            where = " in the stratum of some rows" * (len(baseline.ends) > 1)
            warnings.warn(
                f"Nobody was followed beyond {end:g}{where}, so curves stay level from there and "
                "overstate survival. A Cox model cannot extrapolate.",
                EstimabilityWarning,
                stacklevel=4,
            )
        codes = ints(np.nan_to_num(found))
        rows = baseline.centred(rows._replace(offset=rows.offset + 0.0 * found), codes)
        return cls(fit, which, frame, rows, codes).at(times)

    def at(self, times: Floats, ends_with_follow_up: bool = False) -> Self:
        assert self.strata is not None
        unseen = ends_with_follow_up and times > self.fit.baseline.ends[self.strata, None]
        return self._replace(
            times=times, unseen=unseen, steps=self.fit.baseline.steps(times, self.strata)
        )

    def take(self, chosen: Ints) -> Self:
        """Some of the fitted rows, before their times are set."""
        assert self.strata is not None
        X, Z, codes, offset, _ = self.rows
        rows = DesignRows(X[chosen], Z[chosen], codes[:, chosen], offset[chosen])
        return self._replace(rows=rows, strata=self.strata[chosen], chosen=chosen)

    @property
    def logs(self) -> Floats:
        """The log cumulative hazards, or the log relative ones."""
        if self.steps is None:
            return predict_rows(COX, self.fit.effects, self.rows, "linear")[:, None]
        logs = self.fit.baseline.log_cumhaz(self.fit.effects, self.rows, self.steps)
        return np.where(self.unseen, np.nan, logs)

    @property
    def sd(self) -> Floats:
        """Of the effects that are averaged over."""
        return np.sqrt(unknown_variance(self.fit.effects, self.rows)) * (self.which != "fixed")

    def answer(self, logs: Floats, sd: Floats) -> Floats:
        if self.which == "linear":
            return logs
        survival = averaged_survival(logs, sd)
        if self.which != "cumhaz":
            return survival
        with np.errstate(divide="ignore", over="ignore"):
            return np.where(sd[:, None] > 0, 0.0 - np.log(survival), np.exp(logs))

    def label(self, values: Floats) -> Labelled:
        if self.times is None:
            return self.fit.labelled(values[:, 0], self.frame, self.which)
        times = pd.Index(self.times, name="time")
        if self.frame is None:
            return pd.DataFrame(values, self.fit.index[self.chosen], times)
        return self.frame.spread(values, times)

    def predict(self) -> Labelled:
        return self.label(self.answer(self.logs, self.sd))

    def prediction(self) -> Prediction:
        """Limits are those of the log cumulative hazard."""
        logs, sd, fit = self.logs, self.sd, self.fit
        held = sd * (self.which == "marginal")  # In the others, a new group's effects are an error.
        to_answer: Callable[[Floats], Floats] = partial(self.answer, sd=held)
        finite, shift = np.where(np.isfinite(logs), logs, 0.0), np.zeros((len(logs), 1))
        slope = np.ones(logs.shape)
        if self.which == "cumhaz":
            slope = np.exp(logs)
        elif self.which == "marginal":
            mean = partial(EVENT.marginal_mean, sd=held[:, None])
            slope, shift = marginal_slopes(EVENT, mean, finite)
        elif self.which != "linear":
            slope = EVENT.mean_slope(finite)
        errors = _uncertainty(self, shift)

        def limits(alpha: float) -> Floats:
            if withheld(fit).any():
                warnings.warn(why_withheld(fit), EstimabilityWarning, stacklevel=4)
                return np.full((2, *logs.shape), np.nan)
            low, high = (logs + own.reshape(logs.shape) for own in errors.reach(alpha))
            if self.times is not None and self.strata is not None:
                # Beyond follow-up, the data say only that survival is no higher.
                high[(self.times > fit.baseline.ends[self.strata, None]) & ~np.isnan(logs)] = np.inf
            ends = [to_answer(low), to_answer(high)]
            return np.array(ends if self.which in ("linear", "cumhaz") else ends[::-1])

        se = slope * np.sqrt(errors.variance.reshape(logs.shape))
        se = np.where(np.isfinite(logs), se, np.exp(logs))
        return Prediction(self.answer(logs, sd), se, limits, self.label, fit.estimates.cov_type)


def baseline_survival(fit: MixedFit) -> pd.Series | pd.DataFrame:
    """At each event time, where all predictors and effects are 0."""
    assert fit.spec.survival is not None
    baseline, strata = fit.baseline, fit.spec.survival.strata
    times, codes = np.unique(baseline.time), np.arange(len(strata.labels) if strata else 1)
    remedy = "Use predict(which='fixed', times=...)."
    limits.refuse_over(limits.PREDICTED_CELLS, len(codes) * len(times), "strata by times", remedy)
    with np.errstate(divide="ignore"):
        logs = np.log(np.append(baseline.cumhaz, 0.0))[baseline.steps(times, codes)]
    survival = averaged_survival(logs - baseline.level, np.zeros(len(codes)))
    survival[times > baseline.ends[:, None]] = np.nan
    index = pd.Index(times, name="time")
    if strata:
        return pd.DataFrame(survival.T, index, pd.Index(strata.labels, name=strata.name))
    return pd.Series(survival[0], index, name="baseline_survival")


def _read_strata(fit: MixedFit, exog: Any, frame: Frame | None, given: Any) -> Floats:
    """Of the rows in `frame`: NaN where a label is missing."""
    assert fit.spec.survival is not None
    strata, by_formula = fit.spec.survival.strata, isinstance(fit.spec.recipe, FormulaRecipe)
    if given is not None and (by_formula or frame is None or strata is None):
        raise ValueError("strata= is for the new rows of a model built from arrays with strata.")
    if frame is None:
        return fit.matrices.risk_sets.times.stratum.astype(float)
    if strata is None:
        return np.zeros(len(frame))
    if by_formula:
        table = Table(exog)
    elif given is None:
        raise ValueError("This model was fitted with strata, so give strata= for new rows.")
    else:
        exog, given = all_as_pandas(exog, given)
        table = vector_table({"strata": given}, shared_index(exog=exog, strata=given))
    own = table.new_rows([variable.expression for variable in strata.variables], ~frame.kept)
    return own.spread(strata.read(own), "stratum").to_numpy()[frame.kept]


def _uncertainty(query: Query, shift: Floats) -> Uncertain:
    """Of `logs`, flattened. A unit of variance between the groups is worth `shift` in them."""
    fit, rows, stored = query.fit, query.rows, query.fit.baseline_errors
    kept, (places, steps, nearby) = np.flatnonzero(fit.in_model), fit.neighbourhood()
    of_variances = fit.estimates.covariance.among(places)
    covariance = fit.curve_covariance
    between = unknown_variance(fit.effects, rows)
    rises = np.zeros((len(between), len(covariance)))
    for j, (step, effects) in enumerate(zip(steps, nearby, strict=True), start=len(kept)):
        # The step's own square is no slope.
        alone = effects._replace(loadings=effects.loadings - fit.effects.loadings)
        change = unknown_variance(effects, rows) - unknown_variance(alone, rows) - between
        rises[:, j] = change / step
    counted = query.which not in ("marginal", "fixed")
    groups, level, slopes = counted * between, np.zeros(len(between)), np.zeros(rises.shape)
    doubt = counted * np.sqrt(quadratic(rises, covariance))
    n_groups = min((len(own.modes) for own in fit.effects.by_factor()), default=np.inf)
    if not places:  # The number of groups still limits the precision of their variance.
        doubt = groups * np.sqrt(2 / (n_groups - 1))
    if (strata := query.strata) is not None:
        level, slopes = stored.level_variances[strata], stored.level_slopes[strata]
    if (known := (rows.codes >= 0).any(axis=0)).any():
        asked = rows.codes[:, known], rows.Z[known], None if strata is None else strata[known]
        (groups[known], slopes[known]), *moved = fit.sensitivity.of_rows(*asked)
        level[known] = 0.0
        if moved:
            changes = (np.array([own for own, _ in moved]) - groups[known]).T
            doubt[known] = np.sqrt(quadratic(changes / fit.sensitivity.steps, of_variances))
    slopes[:, : len(kept)] += rows.X[:, kept]
    fixed, noise = (level + quadratic(slopes, covariance))[:, None], np.zeros((len(level), 1))
    if strata is not None and query.steps is not None:
        fixed, noise = fixed + np.zeros(query.steps.shape), stored.noise[query.steps]
        shift = np.broadcast_to(shift, fixed.shape)
        for own in pd.Series(strata).groupby(strata).indices.values():
            by_time = stored.slopes[query.steps[own[0]]]
            pull, lift = slopes[own] @ covariance, rises[own] @ covariance
            across = (lift * slopes[own]).sum(axis=1)[:, None] + lift @ by_time.T
            fixed[own] += quadratic(by_time, covariance) + 2 * pull @ by_time.T
            fixed[own] += shift[own] * (2 * across + shift[own] * np.c_[(lift * rises[own]).sum(1)])
    fixed = fixed.clip(min=0.0)
    total = fixed + noise + groups[:, None]
    used = np.where(rows.X[:, kept] != 0, fit.each_df[kept], np.inf).min(axis=1, initial=np.inf)
    least = used if strata is None else used.clip(max=n_groups - 1)
    doubts = doubt[:, None] + fixed * np.sqrt(2 / least)[:, None]
    return Uncertain.of(total.ravel(), doubts.ravel())
