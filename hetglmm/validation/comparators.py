"""The ways to predict a new study that `leave_one_study_out` compares."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from _modelkit.numerics.compiled import Floats
from hetglmm.design.intake import Intake
from hetglmm.design.matrices import Matrices
from hetglmm.inference.prediction import predict_rows
from hetglmm.penalized import PenalizedGLMM
from hetglmm.results.penalized import PenalizedGLMMResults
from hetglmm.selection.meta_lasso import meta_lasso
from hetglmm.signature import Signature
from hetglmm.tuning.folds import Fold, renumbered
from hetglmm.validation.calibration import intercept_beside

NULL = "null"
MODEL_OPTIONS = ("penalty", "cov", "l1_ratio", "concavity")
FIT_OPTIONS = ("criterion", "lam", "method", "rng")


class Forecast(NamedTuple):
    """What a method makes of one fold."""

    predicted: Floats
    n_selected: float = np.nan
    converged: bool = True
    signature: Signature | None = None


class Trial(Fold):
    """The fold that holds one study out, and what builds models of the others."""

    def __init__(
        self, intake: Intake, study: int, unpenalized: tuple[str, ...], options: Mapping[str, Any]
    ) -> None:
        super().__init__(intake.matrices, intake.matrices.groups == study)
        self.intake, self.unpenalized, self.options = intake, unpenalized, options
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
        rows = self.new_rows(results.model.matrices)
        predicted = predict_rows(results.model.family, results.record.effects, rows, "marginal")
        converged = results.converged and not results.record.estimates.separating
        return Forecast(predicted, len(results.selected), converged, results.signature())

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
    return Forecast(
        np.mean([forecast.predicted for forecast in forecasts], axis=0),
        len({name for fit in fits for name in fit.selected}),
        all(forecast.converged for forecast in forecasts),
    )


def _meta_lasso(trial: Trial) -> Forecast:
    rows = trial.informative_rows()
    model = trial.model(_fixed_part(rows), penalty="lasso")
    effects, converged = meta_lasso(model.spec.options.problem(model.matrices))
    new = trial.new_rows(model.matrices)
    size = np.count_nonzero(effects.any(axis=0) & (np.ptp(rows.fixed.values, axis=0) > 0.0))
    return Forecast(expit(new.offset + effects @ new.X.T).mean(axis=0), int(size), converged)


def _null(trial: Trial) -> Forecast:
    """The mean of the training rows. With an offset such as exposure, their rate."""
    rows = trial.training
    family, counts = rows.response.family, rows.frequencies * rows.response.trials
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
