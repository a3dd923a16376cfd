"""What a summary says of the patients who outlast the events, on whom the cure fraction rests."""

from collections.abc import Iterator

import numpy as np

from _modelkit.compiled import Bools
from _modelkit.values import listing
from curetree.plateau import followup_test
from curetree.problem import Problem
from curetree.solver.aft import Aft
from curetree.solver.cox import Cox
from curetree.solver.parts import Fit

_TAIL_RULES = {
    "zero": "The zero tail counts them all as cured, as smcure does.",
    "soft": "The soft tail counts them as likely cured, less so if their hazard is low.",
    "parametric": "The fitted distribution says how many of them may still have an event.",
}


def tail_notes(problem: Problem, fit: Fit) -> Iterator[str]:
    """How many are in the latency's tail, what it makes of them, and whether that is safe."""
    rows, tail, strata = problem.rows, problem.latency.tail, problem.latency.columns.strata
    last = rows.time[rows.event > 0][-1]
    if last == rows.time[-1]:
        yield (
            f"The cure fraction is not identified: the longest follow-up ({last:g}) ends in an "
            "event, so the Kaplan-Meier curve has no plateau, and cure cannot be told from a late "
            "event. Do not report the cure fraction or the incidence without longer follow-up."
        )
        return
    baseline, start = fit.latency, f"the last event (at {last:g})"
    if isinstance(baseline, Aft):
        baseline, start = baseline.errors, "the last event on their own accelerated clock"
    elif strata:
        start = "the last event of their stratum"
    late, cumhaz = baseline.tail_start() if isinstance(baseline, Cox) else (rows.time > last, 0.0)
    if count := int(rows.weight[late].sum()):
        were = "1 patient was" if count == 1 else f"{count:,} patients were"
        yield f"{were} followed beyond {start}, up to {rows.time[late][-1]:g}. {_TAIL_RULES[tail]}"
    else:
        yield f"The cure fraction is not identified: nobody was followed beyond {start}."
    yield from _strata_notes(problem, late)
    yield followup_test(rows).verdict
    doubtful = int(rows.weight[late & (fit.incidence.log_odds > cumhaz)].sum())
    if tail == "zero" and doubtful:
        yield (
            f"The covariates make {doubtful:,} of the patients in the tail more likely uncured "
            "than cured at its start, so the zero tail may bias the incidence. Compare with "
            "tail='soft'."
        )


def _strata_notes(problem: Problem, late: Bools) -> Iterator[str]:
    if (strata := problem.latency.columns.strata) is None:
        return
    counts = np.bincount(strata.codes[problem.rows.source], late)
    if bare := [label for label, count in zip(strata.labels, counts, strict=True) if not count]:
        yield (
            f"There is no plateau where {strata.name} = {listing(bare)}: nobody there was followed "
            "beyond the last event, so cure cannot be told from a late event. Merge strata."
        )
