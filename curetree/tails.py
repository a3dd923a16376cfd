"""Which tail a fit has, and whether the data ask for a gentler one."""

from curetree.solver.aft import Aft
from curetree.solver.cox import TAILS, Cox
from curetree.solver.em import expectation
from curetree.solver.followup import FollowUp
from curetree.solver.parts import Fit

CHOICES = (*TAILS, "auto")
# In log-likelihood. Where the uncured have all had their events, the gain is about 0.3.
_TOLERATED_GAIN = 1.0
_GENTLER = {"zero": "soft", "soft": "light"}


def baseline_of(fit: Fit) -> Cox | None:
    """The nonparametric part of the latency, which is what has a rule for its tail."""
    latency = fit.latency.errors if isinstance(fit.latency, Aft) else fit.latency
    return latency if isinstance(latency, Cox) else None


def tail_name(baseline: Cox) -> str:
    """The rule that adds this baseline's hazard after the last event."""
    return {added: name for name, added in TAILS.items()}[baseline.data.tail]


def tail_of(fit: Fit) -> str:
    """The name of the rule that `fit` was made under."""
    baseline = baseline_of(fit)
    return "parametric" if baseline is None else tail_name(baseline)


def gentler_tail(rows: FollowUp, fit: Fit) -> str | None:
    """The next rule, if the data are clearly likelier under it at the same estimates."""
    baseline, gentler = baseline_of(fit), _GENTLER.get(tail_of(fit))
    if baseline is None or gentler is None:
        return None
    other = expectation(rows, fit.incidence.log_odds, baseline.with_tail(TAILS[gentler]))
    return gentler if other.loglik - fit.posterior.loglik > _TOLERATED_GAIN else None
