"""Which tail a fit has, and whether the data reject the zero tail."""

import numpy as np

from curetree.solver.aft import Aft
from curetree.solver.cox import TAILS, Cox
from curetree.solver.followup import FollowUp
from curetree.solver.parts import Fit

CHOICES = (*TAILS, "auto")
# In log-likelihood. Where the uncured have all had their events, the gain is about 0.3.
_TOLERATED_GAIN = 1.0


def baseline_of(fit: Fit) -> Cox | None:
    """The nonparametric part of the latency, which is what has a rule for its tail."""
    latency = fit.latency.errors if isinstance(fit.latency, Aft) else fit.latency
    return latency if isinstance(latency, Cox) else None


def tail_of(fit: Fit) -> str:
    """The name of the rule that `fit` was made under."""
    if (baseline := baseline_of(fit)) is None:
        return "parametric"
    return next(name for name, added in TAILS.items() if added == baseline.data.tail)


def rejects_zero_tail(rows: FollowUp, fit: Fit) -> bool:
    """Whether a zero-tail fit's own estimates make the data clearly likelier under the soft tail.

    Only the patients in the tail differ: each has probability 1 − π, or else 1 − π + π Sᵤ.
    """
    baseline = baseline_of(fit)
    assert baseline is not None
    late, cumhaz = baseline.tail_start()
    if rows.entry is not None:  # Those who entered in the tail say nothing under either rule.
        late = late & np.isfinite(baseline.entry_cumhaz)
    log_odds = fit.incidence.log_odds - cumhaz - TAILS["soft"] * baseline.relative_risk
    return bool(rows.weight[late] @ np.logaddexp(0.0, log_odds[late]) > _TOLERATED_GAIN)
