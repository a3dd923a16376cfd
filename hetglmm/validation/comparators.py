"""The ways to predict a new study that `leave_one_study_out` compares."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from _modelkit.families import Binomial, Ordinal
from _modelkit.numerics.compiled import Floats
from _modelkit.survival.followup import sort_rows
from _modelkit.survival.scoring import Censoring
from hetglmm.design.intake import Intake
from hetglmm.design.matrices import Matrices
from hetglmm.inference.hazards import baseline_of, survival_curves
from hetglmm.inference.prediction import DesignRows, Effects, predict_rows
from hetglmm.penalized import PenalizedGLMM
from hetglmm.results.penalized import PenalizedGLMMResults
from hetglmm.selection.meta_lasso import meta_lasso
from hetglmm.signature import Signature
from hetglmm.tuning.folds import Fold, renumbered
from hetglmm.validation.calibration import intercept_beside
from hetglmm.validation.samples import Ranking

NULL = "null"
MODEL_OPTIONS = ("penalty", "cov", "l1_ratio", "concavity")
FIT_OPTIONS = ("criterion", "lam", "method", "rng")


class Forecast(NamedTuple):
    """What a method makes of one fold.

    For survival, `predicted` is the risk of an event by the horizon, or NaN if there is none.
    For an ordinal response it has rows by levels.
    """

    predicted: Floats
    n_selected: float = np.nan
    converged: bool = True
    signature: Signature | None = None
    ranking: Ranking | None = None  # for survival


class Trial(Fold):
    """The fold that holds one study out, and what builds models of the others."""

    def __init__(
        self,
        intake: Intake,
        study: int,
        unpenalized: tuple[str, ...],
        options: Mapping[str, Any],
        horizon: float,
    ) -> None:
        super().__init__(intake.matrices, intake.matrices.groups == study)
        self.intake, self.unpenalized, self.options = intake, unpenalized, options
        self.horizon = horizon  # NaN unless a risk by then is to be predicted
        (grouping,) = intake.groupings
        self.grouping = grouping._replace(combinations=np.delete(grouping.combinations, study))

    def model(self, rows: Matrices, **settings: Any) -> PenalizedGLMM:
        """A model of some training rows. One study has no random effects."""
        groupings = (self.grouping,) if rows.groups.any() and rows.random.about else ()
        intake = self.intake._replace(
            matrices=rows if groupings else _fixed_part(rows),
            index=pd.RangeIndex(len(rows.groups)),
            groupings=groupings,
            n_jobs=1,
            progress=False,
        )
        return PenalizedGLMM(intake, unpenalized=self.unpenalized, **settings)

    def forecast(self, results: PenalizedGLMMResults) -> Forecast:
        """The fit's predictions, averaged over the effects of a new study."""
        fitted, effects = results.model.matrices, results.record.effects
        rows, ranking = self.new_rows(fitted), None
        if fitted.response.times:
            predicted, ranking = (
                self._risks(fitted, effects, rows),
                self.ranking(fitted, effects.beta),
            )
        else:
            predicted = predict_rows(results.model.family, effects, rows, "marginal")
        if fitted.response.family.is_ordinal:
            predicted = self.on_all_levels(predicted, fitted)
        converged = results.converged and not results.record.estimates.separating
        return Forecast(predicted, len(results.selected), converged, results.signature(), ranking)

    def ranking(self, fitted: Matrices, beta: Floats) -> Ranking:
        """By the fixed effects `beta` of the columns of `fitted`, which are training rows."""
        new = self.new_rows(fitted)
        own = fitted.offset + fitted.fixed.values @ beta, fitted.frequencies
        return Ranking.of(new.offset + new.X @ beta, own)

    def _risks(self, fitted: Matrices, effects: Effects, rows: DesignRows) -> Floats:
        """By the horizon. A stratum that the fit has not followed so long has no baseline there."""
        assert fitted.response.times and self.held_out.response.times
        strata, seen = self.held_out.response.times.stratum, fitted.response.times.stratum
        is_known = np.isin(strata, seen[fitted.frequencies > 0])
        if math.isnan(self.horizon) or not is_known.any():
            return np.full(len(strata), np.nan)
        baseline, strata = baseline_of(fitted, effects), np.where(is_known, strata, seen[0])
        is_known &= self.horizon <= baseline.ends[strata]
        survival = survival_curves(baseline, effects, rows, np.array([self.horizon]), strata)
        return np.where(is_known, 1.0 - survival[:, 0], np.nan)

    def informative_rows(self) -> Matrices:
        """The screened training studies whose response varies. If there is none, all as one."""
        rows = self.screened
        varies = [rows.response.take(rows.groups == k).varies for k in range(rows.groups.max() + 1)]
        kept = np.array(varies)[rows.groups]
        return renumbered(rows, kept) if kept.any() else _as_one_study(rows)


Method = Callable[[Trial], Forecast]


def _fixed_part(rows: Matrices) -> Matrices:
    return dataclasses.replace(
        rows, random=rows.random.where(np.zeros(len(rows.random.about), bool))
    )


def _as_one_study(rows: Matrices) -> Matrices:
    return dataclasses.replace(rows, groups=np.zeros_like(rows.groups), origin=None)


def _glmm(trial: Trial) -> Forecast:
    # A generator is copied, so that the order in which folds run does not matter.
    options = {name: copy.deepcopy(value) for name, value in trial.options.items()}
    settings = {name: options.pop(name) for name in MODEL_OPTIONS if name in options}
    return trial.forecast(trial.model(trial.training, **settings).fit(**options))


def _glmm_ridge(trial: Trial) -> Forecast:
    results = trial.model(trial.training.with_quick_screen(), penalty="ridge", cov="shared").fit()
    return trial.forecast(results)


def _pooled(trial: Trial) -> Forecast:
    return trial.forecast(trial.model(_as_one_study(trial.screened), penalty="lasso").fit("bic"))


def _per_study(trial: Trial) -> Forecast:
    rows = trial.informative_rows()
    studies = (renumbered(rows, rows.groups == k) for k in np.unique(rows.groups))
    fits = [trial.model(study, penalty="lasso").fit("bic") for study in studies]
    forecasts = [trial.forecast(fit) for fit in fits]
    predicted, ranking = np.array([forecast.predicted for forecast in forecasts]), None
    if times := rows.response.times:
        # A study that ends before the horizon would understate the risk by then.
        ends = np.array([times.stop[rows.groups == k].max() for k in np.unique(rows.groups)])
        counted = np.isfinite(predicted) & (ends >= min(trial.horizon, ends.max()))[:, None]
        mean = np.ma.array(predicted, mask=~counted).mean(axis=0).filled(np.nan)
        beta = np.mean([fit.record.effects.beta for fit in fits], axis=0)
        ranking = trial.ranking(trial.screened, beta)
    else:
        mean = predicted.mean(axis=0)
    size = len({name for fit in fits for name in fit.selected})
    return Forecast(mean, size, all(forecast.converged for forecast in forecasts), None, ranking)


def _meta_lasso(trial: Trial) -> Forecast:
    rows = trial.informative_rows()
    model = trial.model(_fixed_part(rows), penalty="lasso")
    effects, converged = meta_lasso(model.spec.options.problem(model.matrices))
    new = trial.new_rows(model.matrices)
    size = np.count_nonzero(effects.any(axis=0) & (np.ptp(rows.fixed.values, axis=0) > 0.0))
    return Forecast(expit(new.offset + effects @ new.X.T).mean(axis=0), int(size), converged)


def _null(trial: Trial) -> Forecast:
    """The mean of the training rows. With an offset such as exposure, their rate.

    For survival, their Kaplan–Meier curve, and for an ordinal response their shares of the levels.
    """
    rows = trial.training
    if times := rows.response.times:
        curve = Censoring(sort_rows(times.stop, rows.response.y, rows.frequencies))
        risk = 1.0 - curve.survival[curve.times.searchsorted(trial.horizon, "right")]
        none = np.zeros(len(trial.held_out.groups))
        ranking = Ranking.of(none, (np.zeros(1), np.ones(1)))
        return Forecast(
            none + (risk if trial.horizon <= times.stop.max() else np.nan), 0, ranking=ranking
        )
    family, counts = rows.response.family, rows.frequencies * rows.response.trials
    if isinstance(family, Ordinal):
        binary, sides = Binomial(family.link), 1.0 * (rows.response.y > np.c_[: len(family.extras)])
        thresholds = [-intercept_beside(binary, above, counts, rows.offset) for above in sides]
        shares = family.probabilities(trial.held_out.offset, thresholds)
        return Forecast(trial.on_all_levels(shares, rows), 0)
    intercept = intercept_beside(family, rows.response.y, counts, rows.offset)
    return Forecast(family.mean(intercept + trial.held_out.offset), 0)


METHODS: dict[str, Method] = {
    "glmm": _glmm,
    "glmm_ridge": _glmm_ridge,
    "pooled": _pooled,
    "per_study": _per_study,
    "meta_lasso": _meta_lasso,
    NULL: _null,
}
