"""The kinds of latency, each as the bridge from named columns to the solver's arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, cast

from _modelkit.arguments import check_choice, check_count
from _modelkit.data.values import listing
from _modelkit.design.matrix import INTERCEPT
from _modelkit.numerics.compiled import Floats
from _modelkit.results.comparison import spans
from _modelkit.survival.followup import FollowUp
from _modelkit.survival.tail import Tail
from curetree import limits
from curetree.design.columns import Columns
from curetree.design.penalty import PENALTY_SETTINGS, read_penalty
from curetree.latency import aft, flexible, gamma, gompertz, location_scale
from curetree.latency.cox import start_cox
from curetree.latency.distribution import Distribution
from curetree.latency.parametric import Parametric, log_time_moments, start_parametric
from curetree.likelihood.em import Estimate, evaluate, maximize
from curetree.likelihood.parts import Latency
from curetree.likelihood.sparsity import Sparsity

WITHDRAWN_TAILS = ("soft", "light")
_MOST_TIED = 0.025  # of the pairs of events, as with two arms and 20 distinct times

FitBeside = Callable[[Latency], Estimate]


class LatencyMethod(ABC):
    """How one kind of latency is fitted. `x` is always on the solver's scale."""

    settings: ClassVar[tuple[str, ...]] = ()  # the keywords that it takes in a formula
    title: str
    accelerated = False  # whether its effects are on times, and not on hazards
    not_ratios: tuple[str, ...] = ()  # the parameters that describe the baseline
    has_likelihood = True  # if not, errors come from the bootstrap alone
    ties: str | None = None  # the rule for tied events, if it has a choice
    sparsity: Sparsity | None = None
    reporting: Floats | None = None  # these two as in `Distribution`
    knots: tuple[float, ...] = ()

    def __init__(self, columns: Columns) -> None:
        self.columns = columns.independent("latency", beside_constant=True)

    def check(self, latency: Latency) -> None:  # noqa: B027
        """Refuse an estimate that is an artefact of the method."""

    @abstractmethod
    def start(self, rows: FollowUp, x: Floats, tail: Tail) -> Latency:
        """Starting values, from `x` in the order of `rows`."""

    def fit(self, rows: FollowUp, start: Latency, fit_beside: FitBeside, regrow: bool) -> Estimate:
        """`fit_beside` fits the whole model from a latency; `regrow` if it learns a structure."""
        return fit_beside(start)


class CoxMethod(LatencyMethod):
    """Cox's proportional hazards among the uncured."""

    settings = ("ties", *PENALTY_SETTINGS)
    ties: str

    def __init__(self, columns: Columns, ties: str = "efron", **penalty: Any) -> None:
        check_choice("ties", ties, ("breslow", "efron"))
        self.columns, self.sparsity = read_penalty(columns, "latency", **penalty)
        self.ties, self.title = ties, f"Cox, {ties.capitalize()} ties"
        if strata := columns.strata:
            self.title += f", {len(strata.labels)} strata"

    def start(self, rows: FollowUp, x: Floats, tail: Tail) -> Latency:
        if self.ties == "efron":
            events, remedy = float(rows.patients @ rows.event), "Use ties='breslow'."
            limits.refuse_over(limits.EFRON_EVENTS, events, "events under Efron's rule", remedy)
        strata = self.columns.strata
        return start_cox(rows, x, tail, self.ties, len(strata.labels) if strata else 0)


class AftMethod(LatencyMethod):
    """Accelerated failure times among the uncured, with errors of any law."""

    title = "accelerated failure time, Gehan ranks"
    accelerated = True
    has_likelihood = False

    def check(self, latency: Latency) -> None:
        assert isinstance(latency, aft.Aft)
        if (tied := aft.held_by_ties(latency)) > _MOST_TIED:
            raise ValueError(
                f"The times are too coarse for aft(), which ranks them: {tied:.0%} of the pairs of "
                "events tie at its estimate, and hold it there whatever the true effect. Use finer "
                "times, or cox()."
            )

    def start(self, rows: FollowUp, x: Floats, tail: Tail) -> Latency:
        return aft.start_aft(rows, x, tail)

    def fit(self, rows: FollowUp, start: Latency, fit_beside: FitBeside, regrow: bool) -> Estimate:
        estimate = aft.settle(rows, fit_beside(start))
        # The first structure was chosen beside a rough β.
        return aft.settle(rows, fit_beside(estimate.fit.latency)) if regrow else estimate


class ParametricMethod(LatencyMethod):
    """A named distribution for the event times of the uncured, which has its own tail."""

    def __init__(self, columns: Columns, distribution: Distribution, is_mixture: bool) -> None:
        self.distribution, self.not_ratios = distribution, (INTERCEPT, *distribution.ancillary)
        self.accelerated, self.is_mixture = not distribution.proportional, is_mixture
        self.reporting, self.knots = distribution.reporting, distribution.knots
        effects = "accelerated time" if self.accelerated else "proportional hazards"
        self.title = f"{distribution.title}, {'varying shape' if columns.beside else effects}"
        if clash := set(columns.names) & set(self.not_ratios):
            raise ValueError(f"A column named {clash.pop()!r} clashes with a parameter. Rename it.")
        self.columns = columns.independent("latency", beside_constant=True)

    def start(self, rows: FollowUp, x: Floats, tail: Tail) -> Parametric:
        start = start_parametric(rows, x, self.distribution, len(self.columns.beside_names))
        return start._replace(is_mixture=self.is_mixture)

    def fit(self, rows: FollowUp, start: Latency, fit_beside: FitBeside, regrow: bool) -> Estimate:
        """The search for a tree needs a mixture, in which cure means the same."""
        if self.is_mixture or not regrow:
            return fit_beside(start)
        incidence, latency, _ = fit_beside(cast(Parametric, start)._replace(is_mixture=True)).fit
        latency = cast(Parametric, latency)._replace(is_mixture=False)
        return maximize(rows, evaluate(rows, incidence, latency))


class ParametricKind(NamedTuple):
    """Stands in the registry for a class: it builds the method of one distribution."""

    law: Distribution | Callable[[tuple[float, ...]], Distribution]  # a function takes the knots
    settings: tuple[str, ...] = ("shape",)
    place_knots: Callable[..., tuple[float, ...]] = lambda rows: ()

    def distribution(self, knots: tuple[float, ...]) -> Distribution:
        return self.law if isinstance(self.law, Distribution) else self.law(knots)

    def method(
        self, columns: Columns, rows: FollowUp, is_mixture: bool, shape: Any = None, **settings: Any
    ) -> ParametricMethod:
        """The terms of `shape` are among the `columns` already."""
        distribution = self.distribution(self.place_knots(rows, **settings))
        if columns.beside and distribution.name in ("weibull", "flexible"):
            terms, shapes = (
                own - own.mean(axis=0) for own in (columns.matrix, columns.beside.matrix)
            )
            if not spans(terms, shapes):
                raise ValueError(
                    f"With {listing(columns.beside.names)} in the shape alone, curves must cross "
                    "at time 1, so the fit would depend on the unit. Give the same as terms too."
                )
        return ParametricMethod(columns, distribution, is_mixture)


def _typical_time(rows: FollowUp) -> tuple[float]:
    return (log_time_moments(rows)[0],)


def _spline_knots(rows: FollowUp, df: int = 3) -> tuple[float, ...]:
    check_count("df", df, least=1)
    limits.refuse_over(limits.SPLINE_DF, df, "degrees of freedom", "Two to six are usual.")
    return flexible.place_knots(rows, df)


# Bare terms in a formula mean the first.
LATENCIES: dict[str, type[CoxMethod | AftMethod] | ParametricKind] = {
    "cox": CoxMethod,
    "aft": AftMethod,
    "exponential": ParametricKind(location_scale.EXPONENTIAL, ()),
    "weibull": ParametricKind(location_scale.WEIBULL),
    "gompertz": ParametricKind(gompertz.gompertz, place_knots=_typical_time),
    "lognormal": ParametricKind(location_scale.LOGNORMAL),
    "loglogistic": ParametricKind(location_scale.LOGLOGISTIC),
    "gamma": ParametricKind(gamma.GAMMA),
    "gengamma": ParametricKind(gamma.GENERALIZED),
    "flexible": ParametricKind(flexible.flexible, ("df", "shape"), _spline_knots),
}


def read_tail(kind: str, tail: str | None, has_cure: bool) -> str:
    """The name of the rule for what follows the last event, checked or by default."""
    if isinstance(LATENCIES[kind], ParametricKind):
        if tail not in (None, "parametric"):
            raise ValueError(
                f"A parametric latency has a tail of its own, so it cannot take tail={tail!r}. "
                "Leave tail out, or use cox() or aft()."
            )
        return "parametric"
    if not has_cure:
        if tail not in (None, "auto", "flat"):
            raise ValueError(
                f"Where nobody is cured the baseline stays flat after the last event, as in any "
                f"Cox model, so it cannot take tail={tail!r}. Leave tail out."
            )
        return "flat"
    if tail is None:
        return "auto"
    if isinstance(tail, str) and tail in WITHDRAWN_TAILS:
        raise ValueError(
            f"There is no tail={tail!r}. Leave tail out to let the data choose, or give "
            "tail='power' to let the hazard go on after the last event."
        )
    check_choice("tail", tail, ("auto", "zero", "power"))
    return tail
