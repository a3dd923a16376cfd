"""The ways to predict a new study that `leave_one_study_out` compares."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from _modelkit.compiled import Floats
from hetglmm.folds import Fold, renumbered
from hetglmm.intake import Intake
from hetglmm.matrices import Matrices
from hetglmm.penalized import PenalizedGLMM
from hetglmm.selection.meta_lasso import meta_lasso


class Forecast(NamedTuple):
    """What a method makes of one fold."""

    probabilities: Floats
    n_selected: int
    converged: bool


class Trial(NamedTuple):
    """One fold, with what is needed to build models of its training rows."""

    fold: Fold
    intake: Intake
    unpenalized: tuple[str, ...]

    def model(self, rows: Matrices, penalty: str, cov: str = "diagonal") -> PenalizedGLMM:
        """A model of rows that are screened already. One study has no random effects."""
        groupings = self.intake.groupings if rows.groups.any() and rows.random.about else ()
        if not groupings:
            rows = _fixed_part(rows)
        index = pd.RangeIndex(len(rows.groups))
        intake = self.intake._replace(matrices=rows, index=index, groupings=groupings)
        model = PenalizedGLMM(intake, penalty=penalty, cov=cov, unpenalized=self.unpenalized)
        model.unscreened = self.fold.unscreened  # so that EBIC charges for the screening
        return model

    def forecast(self, model: PenalizedGLMM, criterion: str) -> tuple[Forecast, Floats]:
        """The tuned model's forecast, and its fixed effects."""
        point = model._path(model.matrices, None).best(criterion)
        size = self.count(point.beta)
        return Forecast(self.fold.predict(point), size, point.converged), point.beta

    def count(self, effects: Floats) -> int:
        """How many columns other than a constant have an effect in any row of `effects`."""
        varies = np.ptp(self.fold.training.fixed.values, axis=0) > 0.0
        return int(np.count_nonzero(np.atleast_2d(effects).any(axis=0) & varies))

    def informative_studies(self) -> list[Matrices]:
        """The training studies with both outcomes. If there is none, all as one."""
        rows = self.fold.training
        studies = [renumbered(rows, rows.groups == k) for k in np.unique(rows.groups)]
        return [study for study in studies if study.response.varies] or [_as_one_study(rows)]


def _fixed_part(rows: Matrices) -> Matrices:
    return dataclasses.replace(
        rows, random=rows.random.where(np.zeros(len(rows.random.about), bool))
    )


def _as_one_study(rows: Matrices) -> Matrices:
    return dataclasses.replace(rows, groups=np.zeros_like(rows.groups))


def _glmm(trial: Trial) -> Forecast:
    return trial.forecast(trial.model(trial.fold.training, "mcp"), "ebic")[0]


def _glmm_ridge(trial: Trial) -> Forecast:
    return trial.forecast(trial.model(trial.fold.training, "ridge", "shared"), "ebic")[0]


def _pooled(trial: Trial) -> Forecast:
    return trial.forecast(trial.model(_as_one_study(trial.fold.training), "lasso"), "bic")[0]


def _per_study(trial: Trial) -> Forecast:
    fits = [trial.forecast(trial.model(s, "lasso"), "bic") for s in trial.informative_studies()]
    forecasts, effects = zip(*fits, strict=True)
    return Forecast(
        np.mean([forecast.probabilities for forecast in forecasts], axis=0),
        trial.count(np.array(effects)),
        all(forecast.converged for forecast in forecasts),
    )


def _meta_lasso(trial: Trial) -> Forecast:
    rows, held_out = trial.fold.training, trial.fold.held_out
    varies = [rows.response.take(rows.groups == k).varies for k in range(rows.groups.max() + 1)]
    rows = renumbered(rows, np.array(varies)[rows.groups]) if any(varies) else _as_one_study(rows)
    model = trial.model(_fixed_part(rows), "lasso")
    effects, converged = meta_lasso(model._problem(model.matrices))
    probabilities = expit(held_out.offset + effects @ held_out.fixed.values.T).mean(axis=0)
    return Forecast(probabilities, trial.count(effects), converged)


METHODS: dict[str, Callable[[Trial], Forecast]] = {
    "glmm": _glmm,
    "glmm_ridge": _glmm_ridge,
    "pooled": _pooled,
    "per_study": _per_study,
    "meta_lasso": _meta_lasso,
}
