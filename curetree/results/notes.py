"""What changes how a fit is read, gravest first."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from _modelkit.design.collinearity import left_out_note
from _modelkit.survival.followup import FollowUp
from _modelkit.survival.kaplan_meier import kaplan_meier
from curetree.fitting.selection import selection_notes
from curetree.plateau import followup_test

if TYPE_CHECKING:
    from curetree.results.cure import MixtureCureResults

NO_ERRORS = "none: use bootstrap()"

_FEW_EVENTS_A_PARAMETER = 5
_LATE_SHARE = 0.1  # of the fall of the Kaplan–Meier curve, in the second half of follow-up
_VISIBLE_GAIN = 0.01  # in the log-likelihood, as it is printed
_FAR_FROM_PLATEAU = 0.05  # in the cure fraction


class FollowUpWarning(UserWarning):
    """Follow-up is too short to tell cure from a late event."""


def unsettled_note(names: list[str]) -> str:
    """What a warning and a summary say of parameters with no finite estimate."""
    return (
        f"The data give no finite estimate of {', '.join(names)}. Usually a subgroup has no "
        "events, or nobody in it was followed beyond the last event. Such a value only shows where "
        "the fit stopped: do not report it. Merge levels, drop terms, or get longer follow-up."
    )


def unidentified_note(results: "MixtureCureResults") -> str | None:
    """What a warning and a summary say if cure cannot be told from a late event at all."""
    rows, others = results._problem.rows, results._sensitivity
    if rows.time[rows.event > 0][-1] == rows.time[-1] and results.tail != "parametric":
        cause = "nobody was followed beyond the last event"
    elif others and others.cure_limits(0.05)[0] == 0 and _still_falls(rows):
        cause = "the data fit as well if nobody is cured and the hazard goes on as it was going"
    else:
        return None
    return (
        f"The cure fraction is not identified: {cause}. Report its interval and not its estimate, "
        "and do not read the incidence without longer follow-up."
    ) + " Intervals and p-values allow for this; std err and z do not." * bool(others)


def _still_falls(rows: FollowUp) -> bool:
    """If not, the estimate is at least the level of a long and nearly flat stretch."""
    curve = kaplan_meier(rows)
    halfway = curve.survival[curve.time <= rows.time[-1] / 2].min(initial=1.0)
    return bool(halfway - curve.survival[-1] > _LATE_SHARE * (1 - curve.survival[-1]))


def maximum_note(results: "MixtureCureResults") -> str | None:
    """What a warning and a summary say of a higher maximum that was passed over."""
    other = results.fit_history.get("other_maximum")
    if not other or other["llf"] < results.llf + _VISIBLE_GAIN:
        return None
    allowed = " The intervals allow for it." * (results._sensitivity is not None)
    return (
        f"These estimates are a local maximum. The log-likelihood is higher ({other['llf']:.2f}) "
        f"at a cure fraction of {other['cure_fraction']:.3f}, where low hazards stand in for cure, "
        f"but not decisively.{allowed} The incidence may lack an interaction or a curve."
    )


def notes(results: "MixtureCureResults", plateau: float) -> Iterator[str]:
    """`plateau` is the end of the Kaplan–Meier curve."""
    problem, common = results._problem, results._common_notes()
    failures = common[: not results.converged]
    yield from failures
    if results.unsettled:
        yield unsettled_note(results.unsettled)
    if follow_up := unidentified_note(results) or _follow_up(results, plateau):
        yield follow_up
    if rival := maximum_note(results):
        yield rival
    events = int(problem.rows.weight @ problem.rows.event)
    if events < _FEW_EVENTS_A_PARAMETER * results.df_model:
        yield (
            f"There are only {events} events for {results.df_model} parameters, so the "
            "estimates may be exaggerated and the intervals inexact."
        )
    if left_out := [*problem.incidence.columns.left_out, *problem.latency.columns.left_out]:
        yield left_out_note(left_out)
    if results._path is not None:
        yield from selection_notes(
            problem.sparsities, results._path, results.replicates is not None
        )
    yield from common[len(failures) :]
    yield from problem.outcome.notes
    if results.tree is not None:
        yield from results.tree.notes


def _follow_up(results: "MixtureCureResults", plateau: float) -> str | None:
    """One note at most, on how far the cure fraction rests on what follows the last event."""
    problem, fraction, sensitivity = results._problem, results.cure_fraction, results._sensitivity
    if problem.latency.tail == "auto" and results.tail == "power":
        return (
            "The data reject the zero tail: it would call patients cured whose covariates say "
            "that they are slow to have an event. So the hazard goes on after the last event as "
            "it was going, and the cure fraction rests on that."
            + " A missing interaction can have the same effect: compare with tree()."
            * problem.incidence.is_regression
        )
    if problem.latency.tail == "zero" and not (test := followup_test(problem.rows)).sufficient:
        return f"{test.verdict} Under tail='zero' the intervals do not allow for that."
    if sensitivity is not None and sensitivity.is_profile:
        lower, upper = sensitivity.cure_limits(0.05)
        assumption = " tail='zero' takes it that events stop." * (results.tail == "zero")
        if fraction - lower > upper - fraction + _FAR_FROM_PLATEAU:
            return (
                f"Follow-up is short: if the hazard goes on as it was going, as few as {lower:.1%} "
                "may be cured. All intervals and p-values allow for that." + assumption
            )
    if (gap := abs(fraction - plateau)) > _FAR_FROM_PLATEAU and problem.rows.entry is None:
        return (
            f"The cure fraction is {gap:.2f} away from the end of the Kaplan-Meier curve, so it "
            "leans on the model as well as on the plateau. Check plot_fit()."
        )
    return None
