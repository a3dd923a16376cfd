"""Checks of one fit: discrimination, calibration and proportional hazards."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from _modelkit.numerics.compiled import Floats, Ints, floats
from _modelkit.results.score_tests import chi_squared
from _modelkit.survival import scoring
from _modelkit.survival.followup import FollowUp
from _modelkit.survival.kaplan_meier import kaplan_meier
from _modelkit.survival.proportionality import Stratum, drift_score
from curetree.design.specification import Specification
from curetree.fitting.problem import Problem
from curetree.inference.fitted import FittedCure
from curetree.inference.folds import Folds, HeldOut, cross_fit
from curetree.latency.cox import Cox
from curetree.likelihood.parts import CureFit
from curetree.likelihood.row import frailty


class ROC(NamedTuple):
    """How well the probability of being uncured tells the uncured from the cured.

    Attributes
    ----------
    auc, auc_se : float
        The area under the curve, and DeLong's error, which takes the fitted models as given. The
        paper's method has no error.
    curve : pandas.DataFrame
        The false and true positive rates, in `fpr` and `tpr`.
    method : str
    horizon : float
        Patients who are event-free at this time stand for the cured. NaN for the paper's method.
    """

    auc: float
    auc_se: float
    curve: pd.DataFrame
    method: str
    horizon: float

    def __repr__(self) -> str:
        if self.method == "paper":
            return f"AUC {self.auc:.3f} against the model's own guess of who is cured (circular)"
        return (
            f"Cross-fitted AUC {self.auc:.3f} (SE {self.auc_se:.3f}), for an event by "
            f"{self.horizon:g} against none"
        )


def require_plateau(spec: Specification, what: str) -> None:
    """For a check that takes those who stay event-free to be the cured."""
    if not spec.has_cure:
        raise ValueError(
            f"Nobody is cured in this model, so it has no {what}. Use cross_validate()."
        )
    if spec.background is not None:
        raise ValueError(
            f"{what} takes the survivors to be the cured, but with background mortality the cured "
            "die too. Use cross_validate(), or compare() with 0 as the incidence."
        )


def crossfitted_roc(folds: Folds, held: HeldOut, horizon: float) -> ROC:
    """Held-out probabilities against observed outcomes, weighted for censoring."""
    ranks, status = folds.ranks(-held.cure), folds.status(horizon)
    curve = scoring.roc_curve(ranks, status, folds.weight)
    error = curve.auc_se
    if folds.centre is not None:  # DeLong's placements, summed by centre (Obuchowski, 1997)
        case, control = (own / (own @ folds.weight) for own in status)
        beaten, above = (scoring.mid_ranks(ranks, own * folds.weight) for own in (control, case))
        error = folds.error(case * (beaten - curve.auc) + control * (1 - above - curve.auc))
    return ROC(curve.auc, error, _rates(curve), "crossfit", horizon)


def circular_roc(rows: FollowUp, fit: CureFit) -> ROC:
    """The limit of imputing cure status from the fit many times: each row counts as both."""
    uncured = fit.posterior.uncured
    score = fit.posterior.prior.round(12)
    curve = scoring.roc_curve(score, scoring.Status(uncured, 1 - uncured), rows.weight)
    return ROC(curve.auc, np.nan, _rates(curve), "paper", np.nan)


def calibration(folds: Folds, held: HeldOut, horizon: float, groups: int) -> pd.DataFrame:
    """Held-out risk by the horizon beside Kaplan–Meier's, in groups of rising risk."""
    risk = 1 - held.survival[:, 0]
    group = (folds.ranks(risk) * groups).astype(int)
    table = []
    for number in np.unique(group):
        weight = folds.weight * (group == number)
        curve = kaplan_meier(folds.rows.reweighted(floats(np.bincount(folds.source, weight))))
        step = curve.time.searchsorted(horizon, "right")
        observed = [1 - np.append(1.0, values)[step] for values in curve[1:]]
        table.append([np.average(risk, weights=weight), *observed])
    return pd.DataFrame(table, columns=["predicted", "observed", "upper", "lower"])


def check_ph(fitted: FittedCure) -> pd.DataFrame:
    """A test for each term of the latency, and one for all.

    A zero tail that comes too early makes hazard ratios seem to fade, so a drift counts only if it
    shows too in the fit with the fewest cured that follow-up cannot tell from this one.
    """
    if (centres := fitted.spec.centres) is not None:
        raise ValueError(
            "check_ph() takes the patients to be independent. Check the same terms with "
            f"strata({centres.name}) in cox(), and without random effects or cluster=."
        )
    if fitted.spec.weighting is not None:
        raise ValueError("check_ph() takes each patient to count once. Check the unweighted fit.")
    if infinite := [name for name in fitted.estimates.unsettled if name.startswith("latency:")]:
        raise ValueError(
            f"There is no finite estimate of {', '.join(infinite)}, so there is no hazard ratio "
            "to check. Merge levels, or drop terms."
        )
    latency, profile = fitted.estimates.parts.latency, fitted.estimates.sensitivity
    if not isinstance(latency, Cox):
        raise ValueError("check_ph() tests a Cox latency. Fit the same terms in cox(...).")
    used = np.flatnonzero((latency.params != 0) | (fitted.spec.latency.sparsity is None))
    if not len(used):
        raise ValueError("The latency has no covariates, so there is no hazard ratio to check.")
    problem, fit = fitted.problem, fitted.on_rows
    others = [cast(CureFit, profile.summit)] if profile is not None and profile.is_profile else []
    with np.errstate(over="ignore"):
        found = [drift_score(list(_strata(problem, one, used))) for one in (fit, *others)]
    if not (drifts := [drift for drift in found if drift is not None]):
        raise ValueError("The hazard ratios are too extreme to check. Merge strata, or drop terms.")
    columns = problem.latency.columns
    names = [f"latency:{columns.names[j]}" for j in used]
    terms = [*columns.term_columns("latency").items(), ("GLOBAL", names)]
    tests = {}
    for term, owned in terms:
        if (among := np.isin(names, owned)).any():
            tests[term.removeprefix("latency:")] = [
                (u[among], v[among][:, among]) for u, v in drifts
            ]
    return chi_squared(tests)


def hold_out(
    problem: Problem,
    cv: int,
    rng: Any,
    horizon: float | None,
    n_jobs: int | None,
    progress: bool | None,
) -> tuple[Folds, HeldOut, float]:
    """Predictions at the horizon, from fits without each fold."""
    folds = Folds.deal(problem.rows, cv, rng, problem.centres)
    horizon = folds.censoring.horizon(horizon)
    (held,) = cross_fit([problem], folds, np.array([horizon]), n_jobs, progress)
    if held.unconverged:
        cv = len(folds.parts)
        note = f"{held.unconverged} of {cv} folds did NOT converge, and count as they are."
        warnings.warn(note, ConvergenceWarning, stacklevel=3)
    return folds, held, horizon


def _rates(curve: scoring.Curve) -> pd.DataFrame:
    return pd.DataFrame({"fpr": curve.false_positive, "tpr": curve.true_positive})


def _strata(problem: Problem, fit: CureFit, used: Ints) -> Iterator[Stratum]:
    """Those with events: the others say nothing about hazard ratios."""
    rows, incidence, params = problem.rows, fit.incidence, fit.latency.params
    x, log_odds = problem.x[rows.source], incidence.log_odds
    jacobian = incidence.derivatives(np.zeros(len(x))).jacobian[:, incidence.params != 0]
    # A learner has no parameters, so the level and the scale of its log-odds stand in for them.
    jacobian = np.column_stack((jacobian, np.ones(len(x)), log_odds.clip(-20, 20)))
    codes: Floats = x[:, len(params) :].sum(axis=1)  # a stratum's code follows the covariates
    for code in np.unique(codes[rows.event > 0]):
        among = codes == code
        weight = np.zeros(len(x))
        weight[rows.source] = rows.weight * among
        linear = cast(Cox, fit.latency).linear[among]
        own, own_x = rows.reweighted(weight), x[among]
        times = np.unique(own.time[own.event > 0])
        yield Stratum(
            own,
            own_x[:, used],
            np.exp(linear - linear[0]),
            frailty,
            log_odds[among],
            jacobian[among],
            fit.posterior.uncured[among],
            times,
            fit.latency.predict(own_x[:1], times)[0],
        )
