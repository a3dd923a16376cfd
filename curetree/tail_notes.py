"""What a summary says of the patients who outlast the events, on whom the cure fraction rests."""

from collections.abc import Iterator

import numpy as np

from _modelkit.compiled import Bools
from _modelkit.values import listing
from curetree.plateau import followup_test
from curetree.problem import Problem
from curetree.solver.aft import Aft
from curetree.solver.parts import Fit
from curetree.tails import baseline_of, gentler_tail, tail_of

_TAIL_RULES = {
    "zero": "The zero tail counts them all as cured, as smcure does.",
    "soft": "The soft tail counts them as likely cured, less so if their hazard is low.",
    "light": "The light tail leaves it mostly to their covariates and follow-up who is cured.",
    "parametric": "The fitted distribution says how many of them may still have an event.",
}


def tail_notes(problem: Problem, fit: Fit) -> Iterator[str]:
    """How many are in the latency's tail, what it makes of them, and whether that is safe."""
    rows, tail, strata = problem.rows, tail_of(fit), problem.latency.columns.strata
    last = rows.time[rows.event > 0][-1]
    if last == rows.time[-1]:
        yield (
            f"The cure fraction is not identified: the longest follow-up ({last:g}) ends in an "
            "event, so the Kaplan-Meier curve has no plateau, and cure cannot be told from a late "
            "event. Do not report the cure fraction or the incidence without longer follow-up."
        )
        return
    baseline, start = baseline_of(fit), f"the last event (at {last:g})"
    if isinstance(fit.latency, Aft):
        start = "the last event on their own accelerated clock"
    elif strata:
        start = "the last event of their stratum"
    late = rows.time > last if baseline is None else baseline.data.row_tail > 0
    if count := int(rows.weight[late].sum()):
        were = "1 patient was" if count == 1 else f"{count:,} patients were"
        yield f"{were} followed beyond {start}, up to {rows.time[late][-1]:g}. {_TAIL_RULES[tail]}"
    else:
        yield f"The cure fraction is not identified: nobody was followed beyond {start}."
    yield from _strata_notes(problem, late)
    yield followup_test(rows).verdict
    if tail != "zero" and problem.latency.tail == "auto":
        yield (
            "The data reject the zero tail: it would call patients cured whose covariates say "
            f"that they are uncured and slow to have an event. So the {tail} tail is used. For "
            "smcure's estimates, give tail='zero'."
        )
    elif tail == "zero" and gentler_tail(rows, fit):
        yield (
            "The data reject the zero tail: it calls patients cured whose covariates say that they "
            "are uncured and slow to have an event, which biases the incidence. Use tail='auto'."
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
