"""What changes how a fit is read, gravest first."""

import warnings
from collections.abc import Iterator
from typing import cast

import numpy as np
from scipy import special
from statsmodels.tools.sm_exceptions import ConvergenceWarning, PerfectSeparationWarning

from _modelkit.data.values import listing
from _modelkit.design.collinearity import left_out_note
from _modelkit.results.notes import NOT_CONVERGED, loss_notes
from curetree.inference.fitted import FAINT_EXCESS, FittedCure
from curetree.latency.parametric import Parametric
from curetree.likelihood.em import NOBODY
from curetree.likelihood.parts import plain
from curetree.likelihood.sparsity import PenaltyPath, Sparsity
from curetree.plateau import insufficiency_note
from curetree.results import centres

_FEW_EVENTS_A_PARAMETER = 5
_VISIBLE_GAIN = 0.01  # in the log-likelihood, as it is printed
_FAR_FROM_PLATEAU = 0.05  # in the cure fraction


class FollowUpWarning(UserWarning):
    """Follow-up is too short to tell cure from a late event."""


def warn_of_doubts(fit: FittedCure) -> None:
    """What a new fit says without being asked."""
    if not fit.estimates.converged:
        remedy = f" {centres.remedy(fit)}" if fit.spec.random else ""
        warnings.warn(NOT_CONVERGED + remedy, ConvergenceWarning, stacklevel=3)
    if fit.estimates.unsettled:
        warnings.warn(_unsettled(fit), PerfectSeparationWarning, stacklevel=3)
    if doubt := _unidentified(fit) or _higher_maximum(fit):
        warnings.warn(doubt, FollowUpWarning, stacklevel=3)


def summary_notes(fit: FittedCure) -> list[str]:
    own = fit.estimates
    if own.recovered_notes is not None:
        return own.recovered_notes
    return [*filter(None, _doubts(fit)), *fit.spec.notes, *(fit.tree.notes if fit.tree else [])]


def _doubts(fit: FittedCure) -> Iterator[str | None]:
    spec, own, events = fit.spec, fit.estimates, fit.observed.n_events
    if not own.converged:
        yield NOT_CONVERGED
    if own.unsettled:
        yield _unsettled(fit)
    yield _unidentified(fit) or (_follow_up(fit) if spec.has_cure else None)
    yield _higher_maximum(fit)
    yield from _distribution(fit)
    if events < _FEW_EVENTS_A_PARAMETER * own.df_model:
        yield (
            f"There are only {events} events for {own.df_model} parameters, so the "
            "estimates may be exaggerated and the intervals inexact."
        )
    if left_out := [*spec.incidence.columns.all_left_out, *spec.latency.columns.all_left_out]:
        yield left_out_note(left_out)
    if own.path is not None:
        yield from _selection(fit, own.path)
    yield from centres.notes(fit)
    yield from loss_notes(fit)


def _selection(fit: FittedCure, path: PenaltyPath) -> Iterator[str]:
    """What the penalties did, and how far the estimates can be trusted."""
    for part, (role, design) in enumerate(fit.spec.parts.items()):
        if (sparsity := design.sparsity) is not None:
            size = len(sparsity.penalized)
            dropped = path.dropped[-size:] if part else path.dropped[:size]
            yield _account(role, sparsity, dropped.sum(), path.lams[path.best, part])
    if path.cut_short:
        yield (
            "The path ended at the largest model that these events can support, while BIC was "
            "still falling. More covariates may matter than were selected."
        )
    if fit.estimates.replicates is not None:
        yield (
            "Each resample selected afresh, and counts a dropped coefficient as 0. The intervals "
            "show how stable the selection is; they are not exact tests of the chosen covariates."
        )


def _account(role: str, sparsity: Sparsity, dropped: int, lam: float) -> str:
    name, candidates, tuned = sparsity.shape.name, sparsity.penalized.sum(), sparsity.lam is None
    refitted = tuned and name != "lasso"
    return (
        f"The {name if name == 'lasso' else name.upper()} penalty keeps {candidates - dropped:,} "
        f"of {candidates:,} candidates in the {role}, at lam = {lam:.3g} "
        f"({'tuned by extended BIC' if tuned else 'as given'}). "
        + ("The others are exactly 0 and are not shown. " if dropped else "")
        + "Those kept are "
        + ("refitted without the penalty." if refitted else "shrunk towards 0 by the penalty.")
    )


def _unsettled(fit: FittedCure) -> str:
    events = "events" if fit.spec.background is None else "more deaths than expected"
    return (
        f"The data give no finite estimate of {', '.join(fit.estimates.unsettled)}. Usually a "
        f"subgroup has no {events}, or nobody in it was followed beyond the last event. Such a "
        "value only shows where the fit stopped: do not report it. Merge levels, drop terms, or "
        "get longer follow-up."
    )


def _unidentified(fit: FittedCure) -> str | None:
    """If cure cannot be told from a late event at all."""
    others = fit.estimates.sensitivity
    if fit.has_faint_excess:
        return FAINT_EXCESS
    if not fit.spec.has_cure:
        return None
    if fit.observed.ends_in_event and fit.estimates.tail != "parametric":
        cause = "nobody was followed beyond the last event"
    elif others and others.cure_limits(0.05)[0] == 0 and fit.observed.still_falls:
        cause = "the data fit as well if nobody is cured and the hazard goes on as it was going"
    elif fit.estimates.cure_fraction < special.expit(-NOBODY):
        return (
            "The fit runs towards no cure, so the cure fraction is not identified and the "
            "incidence means nothing. Fit the model without cure, by writing 0 as the incidence, "
            "or try another latency."
        )
    else:
        return None
    return (
        f"The cure fraction is not identified: {cause}. Report its interval and not its estimate, "
        "and do not read the incidence without longer follow-up."
    ) + " Intervals and p-values allow for this; std err and z do not." * bool(others)


def _distribution(fit: FittedCure) -> Iterator[str]:
    spec, latency = fit.spec, fit.spec.latency
    if latency.kind == "gompertz" and _may_fade(fit):
        whom = "some of the uncured" if spec.has_cure else "some patients"
        yield (
            f"Under a negative Gompertz shape the hazard fades, and {whom} never have the event. "
            + "The cure fraction leaves them out. " * spec.has_cure
            + "Check the curves beyond follow-up."
        )
    if latency.kind == "gengamma" and not fit.estimates.converged:
        yield (
            "The generalized gamma often has no maximum, as its Q runs off to infinity. Use one "
            "of its special cases, or flexible()."
        )
    if shape := latency.columns.beside:
        yield (
            f"The shape depends on {listing(shape.names)}, so no one ratio gives that effect: use "
            "marginal_means(), or predict(which='hazard')."
        )
        alone = set(shape.names) - set(latency.columns.names)
        if latency.kind == "gompertz" and alone:
            yield (
                f"Only the shape has {listing(sorted(alone))}, which assumes that the hazards are "
                "equal at time 0. Give it as a term too."
            )
    if fit.estimates.is_held_rising:
        yield (
            "The spline would give a negative hazard somewhere, and is held at 0 there. So its "
            "log-likelihood can be below flexsurv's, and tests of its gammas do not hold. Try "
            "another df" + ", or a fit for each group." * bool(shape) + "." * (not shape)
        )
    if spec.weighting is not None:
        yield (
            "The weights are taken as known, and are scaled to sum to the effective size. The "
            "log-likelihood and the criteria are on that scale."
        )


def _may_fade(fit: FittedCure) -> bool:
    """Whether Gompertz's shape is negative anywhere within a standard deviation of its columns."""
    law = cast(Parametric, plain(fit.estimates.parts.latency))
    own = law.ancillary
    return bool(law.params[own.start] < np.abs(law.params[own.stop :]).sum())


def _higher_maximum(fit: FittedCure) -> str | None:
    """If one was passed over."""
    other = fit.estimates.fit_history.get("other_maximum")
    if not other or other["llf"] < fit.estimates.llf + _VISIBLE_GAIN:
        return None
    allowed = " The intervals allow for it." * (fit.estimates.sensitivity is not None)
    return (
        f"These estimates are a local maximum. The log-likelihood is higher ({other['llf']:.2f}) "
        f"at a cure fraction of {other['cure_fraction']:.3f}, where low hazards stand in for cure, "
        f"but not decisively.{allowed} The incidence may lack an interaction or a curve."
    )


def _follow_up(fit: FittedCure) -> str | None:
    """One note at most, on how far the cure fraction rests on what follows the last event."""
    spec, observed = fit.spec, fit.observed
    fraction, sensitivity = fit.estimates.cure_fraction, fit.estimates.sensitivity
    if spec.tail == "auto" and fit.estimates.tail == "power":
        return (
            "The data reject the zero tail: it would call patients cured whose covariates say "
            "that they are slow to have an event. So the hazard goes on after the last event as "
            "it was going, and the cure fraction rests on that."
            + " A missing interaction can have the same effect: compare with tree()."
            * spec.incidence.is_regression
        )
    if spec.tail == "zero" and (doubt := insufficiency_note(observed.followup_pvalue)):
        return f"{doubt} Under tail='zero' the intervals do not allow for that."
    if sensitivity is not None and sensitivity.is_profile:
        lower, upper = sensitivity.cure_limits(0.05)
        assumption = " tail='zero' takes it that events stop." * (fit.estimates.tail == "zero")
        if fraction - lower > upper - fraction + _FAR_FROM_PLATEAU:
            return (
                f"Follow-up is short: if the hazard goes on as it was going, as few as {lower:.1%} "
                "may be cured. All intervals and p-values allow for that." + assumption
            )
    # The curve weighs centres by their patients, and leaves out those who failed before entry.
    is_comparable = not (observed.is_delayed or spec.random)
    if (gap := abs(fraction - observed.plateau)) > _FAR_FROM_PLATEAU and is_comparable:
        return (
            f"The cure fraction is {gap:.2f} away from the end of the Kaplan-Meier curve, so it "
            "leans on the model as well as on the plateau. Check plot_fit()."
        )
    return None
