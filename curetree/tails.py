"""Which tail a fit has, and whether the data reject the zero tail."""

from curetree.solver.aft import Aft
from curetree.solver.cox import TAILS, Cox
from curetree.solver.em import expectation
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
    """Whether the data are clearly likelier, at the same estimates, under the soft tail."""
    baseline = baseline_of(fit)
    assert baseline is not None
    softened = expectation(rows, fit.incidence.log_odds, baseline.with_tail(TAILS["soft"]))
    return softened.loglik - fit.posterior.loglik > _TOLERATED_GAIN
