"""Cure models compared on patients that they were not fitted to."""

import itertools
import warnings
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from patsy import EvalEnvironment
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from _modelkit.design.grouping import is_nested
from _modelkit.design.table import caller_scope
from _modelkit.numerics.compiled import Floats
from _modelkit.results.summary import Report, section
from _modelkit.survival import scoring
from curetree.design.centres import Centres
from curetree.fitting.problem import Problem
from curetree.inference.folds import Folds, HeldOut, cross_fit, require_baselines
from curetree.model import MixtureCure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TIMES = 25
_HEADINGS = {
    "brier": "Brier",
    "brier_gap": "gap",
    "brier_gap_se": "gap SE",
    "concordance": "C",
    "auc": "AUC",
    "calibration_ratio": "O/E",
    "calibration_slope": "slope",
}


def cross_validate(
    formulas: str | Iterable[str] | Mapping[Any, str],
    data: Any,
    cv: int = 5,
    rng: Any = None,
    *,
    horizon: float | None = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
    eval_env: Any = 0,
    **options: Any,
) -> "CrossValidation":
    """Score formulas on held-out patients, with the same rows and folds for each.

    Trees are regrown, and penalties and learners tuned afresh, in every fold.

    Parameters
    ----------
    formulas : str, list of str or dict
        With one response. The keys of a dict label the results.
    data : DataFrame or dict
        A row that is incomplete for one formula is left out for all.
    cv : int
        The number of folds. Each gets an equal share of the events. With `cluster`, or random
        effects in any formula, the folds take whole centres, and are no more than the centres.
    rng : numpy.random.Generator or int, optional
        Draws the folds. One seed gives one result, whatever `n_jobs`.
    horizon : float, optional
        The time up to which predictions are judged. By default, the last event time at which a
        fifth of the event-free, and at least 10, are still followed.
    n_jobs : int, optional
        The number of joblib workers.
    progress : bool, optional
        Whether to show a bar; by default, in terminals and notebooks.
    eval_env, **options
        The other arguments of `MixtureCure.from_formula`, such as `subset` or `background`.

    Returns
    -------
    CrossValidation
    """
    labelled = _labelled(formulas)
    options["eval_env"] = EvalEnvironment([caller_scope(eval_env)])
    problems, n_incomplete = _on_shared_rows(list(labelled.values()), data, options)
    folds = Folds.deal(problems[0].rows, cv, rng, _shared_centres(problems))
    for problem in problems:
        require_baselines(problem, folds)
    times = np.linspace(0, folds.censoring.horizon(horizon), _TIMES + 1)[1:]
    held_out = dict(zip(labelled, cross_fit(problems, folds, times, n_jobs, progress), strict=True))
    return CrossValidation(held_out, problems[0], folds, times, n_incomplete)


class CrossValidation:
    """Held-out scores of cure models.

    Attributes
    ----------
    scores : pandas.DataFrame
        One row for each formula. `brier` is the censoring-weighted squared error of the predicted
        survival, averaged over time up to `horizon`: lower is better. `concordance` is Harrell's,
        for the event-free time expected by then. `auc`, `calibration_ratio` (observed over
        expected events) and `calibration_slope` judge the risk of an event by `horizon`.
        `brier_gap` is the distance from the best formula, with its paired error in
        `brier_gap_se`. `unconverged` counts folds.
    brier_curve : pandas.DataFrame
        The Brier score at each time, for each formula.
    predictions : pandas.DataFrame
        Each row's held-out probability of cure under each formula, indexed by fold and row.
    horizon : float
    """

    def __init__(
        self,
        held_out: Mapping[Hashable, HeldOut],
        problem: Problem,
        folds: Folds,
        times: Floats,
        n_incomplete: int,
    ) -> None:
        self.horizon, self.cv = times[-1], len(folds.parts)
        self.nobs = int(folds.rows.patients.sum())
        self._by_centre = folds.centre is not None
        self.n_incomplete, self._time_name = n_incomplete, problem.outcome.time_name
        labels = pd.Index(list(held_out), name="formula", tupleize_cols=False)
        statuses = [folds.status(time) for time in times]
        curves, losses = zip(
            *(_brier(held, folds, statuses) for held in held_out.values()), strict=True
        )
        self.brier_curve = pd.DataFrame(np.transpose(curves), pd.Index(times, name="time"), labels)
        others = [_other_scores(held, folds, statuses[-1]) for held in held_out.values()]
        self.scores = pd.DataFrame(others, labels)
        self.scores.insert(0, "brier", self.brier_curve.mean())
        gaps = np.array(losses) - losses[int(self.scores["brier"].argmin())]
        self.scores["brier_gap"] = mean = gaps @ folds.weight
        self.scores["brier_gap_se"] = list(
            map(folds.error, gaps - mean[:, None] / folds.weight.sum())
        )
        self.scores["unconverged"] = [held.unconverged for held in held_out.values()]
        number = np.repeat(np.arange(self.cv), [part.stop - part.start for part in folds.parts])
        index = [pd.Index(number, name="fold"), problem.frame.index[folds.source].to_flat_index()]
        cure = np.transpose([held.cure for held in held_out.values()])
        self.predictions = pd.DataFrame(cure, pd.MultiIndex.from_arrays(index), labels)
        for note in self._convergence_notes():
            warnings.warn(note, ConvergenceWarning, stacklevel=3)

    def __repr__(self) -> str:
        return self.summary().as_text()

    def summary(self) -> Report:
        """The scores, best first, and how to read them."""
        table = self.scores.sort_values("brier", kind="stable")[list(_HEADINGS)]
        formats = dict.fromkeys(list(_HEADINGS.values())[3:], ".3f")
        formats |= dict.fromkeys(list(_HEADINGS.values())[:3], ".4f")
        facts = {"Patients": f"{self.nobs:,}", "Folds": self.cv, "Horizon": f"{self.horizon:g}"}
        notes = [
            *self._convergence_notes(),
            "Brier is the censoring-weighted squared error of the predicted survival up to the "
            "horizon: lower is better. A gap from the best of under twice its SE may be chance.",
            "C (concordance) and AUC are 0.5 for a coin and 1 at best. O/E (observed over expected "
            "events) and the calibration slope should be 1: a slope under 1 means overfitting.",
        ]
        if self._by_centre:
            notes.append("The folds take whole centres, and each is predicted as a new one.")
        if self.n_incomplete:
            notes.append(f"Incomplete rows left out for every formula: {self.n_incomplete:,}.")
        scores = section("", table.rename(columns=_HEADINGS), formats)
        return Report("Cross-validation of cure models", None, facts, [scores], notes)

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw each formula's Brier score over time, and return the figure."""
        from curetree.plots.validation import plot_brier

        return plot_brier(self.brier_curve, self._time_name, ax)

    def _convergence_notes(self) -> list[str]:
        return [
            f"{label} did NOT converge in {count} of {self.cv} folds, which are scored as they are."
            for label, count in self.scores["unconverged"].items()
            if count
        ]


def _labelled(formulas: Any) -> dict[Hashable, str]:
    if not isinstance(formulas, Mapping):
        formulas = {text: text for text in ([formulas] if isinstance(formulas, str) else formulas)}
    if not formulas or not all(isinstance(text, str) for text in formulas.values()):
        raise ValueError("formulas must be a formula, or a list or dict of one or more, as text.")
    return dict(formulas)


def _on_shared_rows(
    formulas: list[str], data: Any, options: dict[str, Any]
) -> tuple[list[Problem], int]:
    """Each formula on the rows that all can use, and how many rows were incomplete."""
    problems = [MixtureCure.from_formula(text, data, **options).problem for text in formulas]
    shared = np.logical_and.reduce([problem.frame.kept for problem in problems])
    n_incomplete = problems[0].frame.n_incomplete + len(problems[0].frame) - int(shared.sum())
    options = options | {"subset": shared}
    for j, text in enumerate(formulas):
        if len(problems[j].frame) > shared.sum():
            problems[j] = MixtureCure.from_formula(text, data, **options).problem
        pairs: Any = zip(problems[j].rows, problems[0].rows, strict=True)
        if not all(np.array_equal(own, first) for own, first in pairs):
            raise ValueError(
                f"Scores compare only on one response, but {text!r} and {formulas[0]!r} have "
                "different ones. Give every formula the same Surv(...)."
            )
    return problems, n_incomplete


def _shared_centres(problems: list[Problem]) -> Centres | None:
    found = [problem.centres for problem in problems if problem.centres]
    for first, other in itertools.pairwise(found):
        if not (is_nested(first.codes, other.codes) and first.n_centres == other.n_centres):
            raise ValueError(
                f"The folds take whole centres, but the formulas group by {first.design.name!r} "
                f"and by {other.design.name!r}. Give them one factor."
            )
    return found[0] if found else None


def _brier(held: HeldOut, folds: Folds, statuses: list[scoring.Status]) -> tuple[Floats, Floats]:
    """The score at each time, and what one patient of each row adds to its mean."""
    case, control = np.transpose(statuses, (1, 2, 0))
    loss = case * held.survival**2 + control * (1 - held.survival) ** 2
    return folds.weight @ loss, loss.mean(axis=1)


def _other_scores(held: HeldOut, folds: Folds, status: scoring.Status) -> dict[str, float]:
    risk, time_lost = 1 - held.survival[:, -1], 1 - held.survival.mean(axis=1)
    concordant, pairs = np.sum(
        [scoring.concordant_pairs(folds.split(part)[1], time_lost[part]) for part in folds.parts],
        axis=0,
    )
    ranks = folds.ranks(risk)
    slope = scoring.calibration_slope(risk, status, folds.weight) if np.ptp(ranks) else np.nan
    # Delayed entry hides high risks from the sample, and the status weights bring them back.
    everyone = folds.weight * (1 if folds.rows.entry is None else status.case + status.control)
    return {
        "concordance": concordant / pairs if pairs else np.nan,
        "auc": scoring.roc_curve(ranks, status, folds.weight).auc,
        "calibration_ratio": float(folds.weight @ status.case / np.average(risk, weights=everyone)),
        "calibration_slope": slope,
    }
