"""`leave_one_study_out`: how well each method predicts a study that it has not seen."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.stats import rankdata
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from _modelkit.arguments import check_choice
from _modelkit.compiled import Floats
from _modelkit.parallel import parallel_map
from _modelkit.summary import Report, incomplete_notes, section
from _modelkit.table import Table, caller_scope
from _modelkit.values import listing
from hetglmm.folds import split
from hetglmm.grouping import require_one_factor
from hetglmm.intake import Intake, from_table
from hetglmm.matrices import Matrices
from hetglmm.response import BINOMIAL
from hetglmm.studies.comparators import METHODS, Forecast, Trial

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SCORES = ["brier", "log_loss", "auc", "median_error"]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class StudyValidation:
    """What `leave_one_study_out` found.

    Attributes
    ----------
    scores : pandas.DataFrame
        By method and held-out study: `brier`, `log_loss`, `auc` (NaN for a study with one
        outcome) and `median_error`, the median absolute error of the probability.
    predictions : pandas.DataFrame
        For each row used: its `study`, the `observed` response, and each method's probability
        from the fit that left that study out.
    fits : pandas.DataFrame
        Indexed as `scores`: `n_selected`, the number of variables used, and `converged`.
    formula : str
    """

    scores: pd.DataFrame
    predictions: pd.DataFrame
    fits: pd.DataFrame
    formula: str
    _errors: pd.DataFrame  # the absolute error of each method, with a row for each outcome
    _notes: tuple[str, ...]

    def __repr__(self) -> str:
        return self.summary().as_text()

    def summary(self) -> Report:
        """Each method's mean scores over the studies, and its Brier score in each."""
        table = self.scores.assign(variables=self.fits["n_selected"])
        means = table.groupby(level="method", sort=False).mean()
        brier = self.scores["brier"].unstack("method").loc[table.index.unique("study"), means.index]
        notes = [
            "Each study is predicted by fits that never saw it, with any screening and all tuning "
            "repeated. Studies count equally in the means.",
            "Lower is better, except for AUC. The median error rewards overconfidence, so judge "
            "by the Brier score and log-loss.",
            *self._notes,
        ]
        if undefined := list(table.index[table["auc"].isna()].unique("study")):
            notes.append(
                f"AUC is undefined in {listing(undefined)}, with one outcome only, so its mean is "
                f"over {len(brier) - len(undefined)} of {len(brier)} studies."
            )
        if not self.fits["converged"].all():
            notes.append(_unconverged(self.fits))
        sections = [
            section("Mean over held-out studies", means, {"variables": ".1f"}),
            section("Brier score in each held-out study", brier),
        ]
        facts = {"Studies": len(brier), "Observations": len(self._errors)}
        return Report("Leave-one-study-out validation", self.formula, facts, sections, notes)

    def plot(self, ax: Any = None) -> "Figure":
        """Box plots of the held-out absolute errors, by study and method."""
        from hetglmm.plots.validation import held_out_errors

        return held_out_errors(self._errors, list(self.scores.index.unique("study")), ax)


def leave_one_study_out(
    formula: str,
    data: Any,
    methods: str | Iterable[str] = tuple(METHODS),
    *,
    subset: Any = None,
    missing: str = "drop",
    freq_weights: Any = None,
    unpenalized: Iterable[str] = (),
    n_jobs: int | None = None,
    progress: bool | None = None,
    eval_env: int | Mapping[str, Any] = 0,
) -> StudyValidation:
    """Predict each study from the others, repeating screening and tuning each time.

    Parameters
    ----------
    formula : str
        With a binary response and a bar that names the study, such as
        ``basal ~ tsp(genes) + (tsp | study)``.
    data, subset, missing, freq_weights, unpenalized, eval_env
        As for `PenalizedGLMM.from_formula`.
    methods : list of str
        "glmm" is the default `PenalizedGLMM`, and "glmm_ridge" has ``penalty="ridge"`` and
        ``cov="shared"``. "pooled" is one lasso for all rows. "per_study" averages the predictions
        of a lasso for each study, and "meta_lasso" those of the Meta-Lasso's studies. The last
        three are tuned by BIC. Within a fold, all use the same screened pairs.
    n_jobs : int, optional
        Folds to run at once. The results do not depend on it.
    progress : bool, optional

    Returns
    -------
    StudyValidation
    """
    names = list(dict.fromkeys([methods] if isinstance(methods, str) else methods))
    for name in names or [""]:
        check_choice("methods", name, METHODS)
    rows = {"subset": subset, "missing": missing, "freq_weights": freq_weights}
    intake = from_table(Table(data, formula, caller_scope(eval_env)), None, 1, False, **rows)
    matrices = intake.matrices
    require_one_factor(intake.groupings, "leave_one_study_out")
    if not intake.groupings:
        raise ValueError("The formula must name the studies in a bar, such as (1 | study).")
    if matrices.response.family != BINOMIAL:
        raise ValueError(
            f"leave_one_study_out scores probabilities, but {matrices.response.name!r} is not "
            "binary. For other responses, tune with PenalizedGLMM.fit(criterion='cv')."
        )
    kept = (unpenalized,) if isinstance(unpenalized, str) else tuple(unpenalized)
    levels = intake.groupings[0].levels
    work = functools.partial(_forecast_study, intake, names, kept)
    folds = parallel_map(
        work, range(len(levels)), label="Studies", n_jobs=n_jobs, progress=progress
    )
    validation = _collect(intake, levels, names, list(folds))
    if not validation.fits["converged"].all():
        warnings.warn(_unconverged(validation.fits), ConvergenceWarning, stacklevel=2)
    return validation


def _forecast_study(
    intake: Intake, methods: list[str], unpenalized: tuple[str, ...], study: int
) -> list[Forecast]:
    trial = Trial(split(intake.matrices, intake.matrices.groups == study), intake, unpenalized)
    return [METHODS[name](trial) for name in methods]


def _collect(
    intake: Intake, levels: pd.Index, methods: list[str], folds: list[list[Forecast]]
) -> StudyValidation:
    matrices, groups = intake.matrices, intake.matrices.groups
    predicted = np.empty((len(groups), len(methods)))
    for k, fold in enumerate(folds):
        predicted[groups == k] = np.transpose([forecast.probabilities for forecast in fold])
    predictions = pd.DataFrame(predicted, intake.index, methods)
    predictions.insert(0, "observed", matrices.response.y)
    predictions.insert(0, "study", levels[groups].to_numpy())

    rows, outcomes = _single_outcomes(matrices)
    members = [groups[rows] == k for k in range(len(levels))]
    scores = [_score(outcomes[m], column[rows[m]]) for column in predicted.T for m in members]
    fits = [fold[j][1:] for j in range(len(methods)) for fold in folds]
    index = pd.MultiIndex.from_product([methods, levels], names=["method", "study"])
    errors = np.abs(outcomes[:, None] - predicted[rows])
    return StudyValidation(
        pd.DataFrame(scores, index, _SCORES),
        predictions,
        pd.DataFrame(fits, index, ["n_selected", "converged"]),
        str(intake.formula),
        pd.DataFrame(errors, levels[groups[rows]], methods),
        (*intake.notes, *incomplete_notes(intake.n_incomplete)),
    )


def _single_outcomes(matrices: Matrices) -> tuple[np.ndarray, Floats]:
    """The row and the 0 or 1 of each trial, since counts and weights stand for several."""
    y, n = matrices.response.y, len(matrices.groups)
    counts = np.outer([0.0, 1.0], y) + np.outer([1.0, 0.0], 1.0 - y)
    repeats = np.rint(counts * matrices.response.trials * matrices.frequencies).astype(np.int64)
    outcomes, rows = np.divmod(np.repeat(np.arange(2 * n), repeats.ravel()), n)
    return rows, outcomes.astype(float)


def _score(y: Floats, probability: Floats) -> list[float]:
    error, events = np.abs(y - probability), y.sum()
    auc = np.nan
    if 0 < events < y.size:
        # Equal rows can differ by rounding, which must not break their tie.
        wins = rankdata(probability.round(13)) @ y - events * (events + 1.0) / 2.0
        auc = wins / (events * (y.size - events))
    log_loss = -np.log(np.maximum(1.0 - error, 1e-15)).mean()
    return [np.mean(error**2), log_loss, auc, np.median(error)]


def _unconverged(fits: pd.DataFrame) -> str:
    failed = [f"{method} without {study}" for method, study in fits.index[~fits["converged"]]]
    return f"These fits did not converge, so their scores are doubtful: {listing(failed)}."
