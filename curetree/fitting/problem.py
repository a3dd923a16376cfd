"""A model as matrices: where every fit and every resample starts."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from _modelkit.design.frame import Frame
from _modelkit.design.outcome import Outcome, refuse_instant_events, with_ties
from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.interrupts import plain_interrupts
from _modelkit.survival.followup import FollowUp, sort_rows
from _modelkit.survival.tail import ZERO, Tail
from curetree.centres.fitting import settle, start_centres
from curetree.centres.nodes import Terms
from curetree.design.centres import Centres
from curetree.design.combinations import check_combination
from curetree.design.incidences import INCIDENCES
from curetree.design.latencies import LATENCIES, LatencyMethod, ParametricKind, read_tail
from curetree.design.learners import linear_fit
from curetree.design.method import IncidenceMethod
from curetree.design.sample import Sample
from curetree.design.specification import PartDesign, Specification
from curetree.fitting.cure_profile import ITERATIONS, TOLERANCE, Ridge
from curetree.fitting.path import Sparsities, follow_path
from curetree.fitting.working import Working, with_efron_ties
from curetree.incidence.learned import with_verdict_of
from curetree.latency.extrapolation import extrapolate, fading, is_decisive, tail_of
from curetree.latency.parametric import log_time_moments
from curetree.likelihood.em import Estimate, are_apart, cures_nobody, evaluate, maximize
from curetree.likelihood.parts import Latency, like
from curetree.likelihood.uncertainty import invert_information

_NO_EVENTS = (
    "The fit takes those patients as cured, and has no hazard from which to predict their curves. "
    "Merge strata."
)


class Choice(NamedTuple):
    """One part's kind, with its keywords."""

    kind: str
    settings: Mapping[str, Any]


class Problem(NamedTuple):
    """A specification with its rows. `z` and `x` are on the solver's scale, in `frame`'s order."""

    spec: Specification
    choices: tuple[Choice, Choice]
    frame: Frame
    outcome: Outcome
    rows: FollowUp
    incidence: IncidenceMethod
    latency: LatencyMethod
    z: Floats
    x: Floats
    centres: Centres | None = None

    @classmethod
    def of(
        cls,
        sample: Sample,
        choices: tuple[Choice, Choice],
        tail: str | None,
        formula: str | None = None,
        spec: Specification | None = None,
        is_mixture: bool = True,
    ) -> Self:
        """A saved fit gives its `spec`, since its coefficients belong to the scales in that."""
        (frame, outcome, *columns), centres, (first, second) = sample[:4], sample.centres, choices
        has_cure, kind = bool(sample.incidence.names), LATENCIES[second.kind]
        check_combination(sample, {"incidence": first, "latency": second}, is_mixture)
        is_mixture = bool(is_mixture or not has_cure)
        incidence = INCIDENCES[first.kind](columns[0], **first.settings)
        tail = read_tail(second.kind, tail, has_cure)
        if second.kind == "cox":
            outcome = with_ties(outcome, frame.index)
        else:
            refuse_instant_events(outcome, frame.index)
        rows = _sorted_rows(sample, outcome)
        latency: LatencyMethod
        if isinstance(kind, ParametricKind):
            latency = kind.method(columns[1], rows, is_mixture, **second.settings)
        else:
            latency = kind(columns[1], **second.settings)
        strata, weight = latency.columns.strata, rows.by_caller(rows.weight)
        spec = spec or Specification(
            formula,
            [outcome.time_name, outcome.event_name],
            PartDesign.of_incidence(first.kind, incidence, weight),
            PartDesign.of_latency(second.kind, latency, weight),
            tail,
            np.unique(rows.time[rows.event > 0]),
            frame.n_incomplete,
            [*outcome.notes, *(strata.notes(outcome.event, _NO_EVENTS) if strata else [])],
            centres and centres.design,
            sample.background,
            sample.weighting,
            is_mixture,
            0.0 if tail == "parametric" else _bandwidth(rows, len(strata.labels) if strata else 1),
            sample.frequencies,
        )
        if not latency.has_likelihood and (rows.entry is not None or incidence.sparsity):
            raise ValueError(
                "aft() has no likelihood, so it takes neither delayed entry nor a penalized "
                "incidence. Use cox(), or a parametric latency such as lognormal()."
            )
        z = spec.incidence.prepare(incidence.columns.coded)
        x = spec.latency.prepare(latency.columns.coded)
        return cls(spec, choices, frame, outcome, rows, incidence, latency, z, x, centres)

    @property
    def sample(self) -> Sample:
        """The rows again, with the columns that were kept."""
        rows, spec = self.rows, self.spec
        hazard, case = (
            None if values is None else rows.by_caller(values)
            for values in (rows.background, rows.case)
        )
        parts = self.incidence.columns, self.latency.columns, self.centres
        return Sample(
            self.frame, self.outcome, *parts, spec.background, hazard, spec.weighting, case
        )

    @property
    def sparsities(self) -> Sparsities:
        return self.incidence.sparsity, self.latency.sparsity

    def with_centres(self, rows: FollowUp, latency: Latency) -> Latency:
        """A latency of `rows`, with starting values for any random effects."""
        if (design := self.spec.random) is None or (centres := self.centres) is None:
            return latency
        own = self.frame.frequencies[rows.source], centres.matrix[rows.source], design.split
        terms = Terms.of(rows, centres.codes[rows.source], centres.n_centres, *own)
        kinds = self.spec.incidence.kind, self.spec.latency.kind
        return start_centres(latency, kinds, terms, design.blocks)

    @plain_interrupts()
    def solve(self, rows: FollowUp, seed: int = 0) -> Estimate:
        """Fit from scratch to `rows`, which are this problem's under any weights."""
        if self.spec.tail in ("zero", "parametric", "flat"):
            return self.solve_under(Tail() if self.spec.tail == "flat" else ZERO, rows, seed=seed)
        z, estimate = self.z[rows.source], None
        if self.incidence.is_regression or any(self.sparsities) or self.spec.random:
            estimate = self.solve_under(ZERO, rows, seed=seed, twice=False)
            zero = Working.of(rows, z, estimate, self.incidence.is_regression).estimate.fit
        else:
            # A flexible incidence bends to either tail, so the test is made beside a linear one.
            latency = self.latency.start(rows, self.x[rows.source], ZERO)
            zero = linear_fit(rows, z, self.incidence.columns.variables, latency)
        zero = with_efron_ties(rows, zero)
        power = Ridge(rows, zero).top.fit
        if self.spec.tail == "auto" and not is_decisive(zero, power, fading(rows, power)):
            estimate = estimate or self.solve_under(ZERO, rows, seed=seed, twice=False)
            return self._higher(rows, estimate, maximize)
        if any(self.sparsities) or not self.latency.has_likelihood:
            return self.solve_under(tail_of(power), rows, seed=seed)
        if self.spec.random:
            if not (estimate and estimate.fit is zero):
                power = self.solve_under(tail_of(power), rows, seed=seed, twice=False).fit
            return settle(rows, power, extrapolate)
        if estimate and estimate.fit is zero:
            return self._higher(rows, extrapolate(rows, power), extrapolate)
        estimate = self.solve_under(tail_of(power), rows, seed=seed, twice=False)
        estimate = with_verdict_of(estimate, extrapolate(rows, estimate.fit))
        return self._higher(rows, estimate, extrapolate)

    @plain_interrupts()
    def solve_under(
        self, tail: Tail, rows: FollowUp, resampled: bool = False, seed: int = 0, twice: bool = True
    ) -> Estimate:
        """The same under a given tail. Unless `twice`, a second maximum is not looked for."""
        start = self.latency.start(rows, self.x[rows.source], tail)
        if any(self.sparsities):
            z = self.z[rows.source]
            return follow_path(rows, z, start, self.sparsities, self.incidence, resampled, seed)
        if self.spec.random:
            estimate = self._with_effects(rows, start, resampled)
            return self._higher(rows, estimate, maximize) if twice else estimate

        def fit_beside(latency: Latency) -> Estimate:
            return self.incidence.fit(rows, self.z[rows.source], latency, resampled, seed)

        estimate = self.latency.fit(rows, start, fit_beside, not self.incidence.is_regression)
        return self._higher(rows, estimate, maximize) if twice else estimate

    def _with_effects(self, rows: FollowUp, start: Latency, resampled: bool) -> Estimate:
        """A regression starts from its fit without the centres. A tree must grow beside them."""
        z = self.z[rows.source]
        if self.incidence.is_regression:
            fit = self.incidence.fit(rows, z, start, resampled).fit
            fit = evaluate(rows, fit.incidence, self.with_centres(rows, fit.latency))
        else:
            fit = self.incidence.fit(rows, z, self.with_centres(rows, start), resampled).fit
        return settle(rows, fit)

    def _higher(self, rows: FollowUp, first: Estimate, climb: Callable[..., Estimate]) -> Estimate:
        """`first`, or the maximum from a distant start, with the other as its `rival`.

        Low hazards can stand in for cure at that second maximum, which a baseline's likelihood
        favours a little by its very form. So there, and where it has no finite coefficients, it
        must win decisively.
        """
        if first.path is not None or not self.latency.has_likelihood:
            return first
        if not self.spec.is_mixture and cures_nobody(first.fit):  # which is where that start leads
            return first
        latency = self.latency.start(rows, self.x[rows.source], tail_of(first.fit))
        start = self.incidence.distant_start(rows, self.z[rows.source], latency)
        if start is None:
            return first
        if self.spec.random:
            # Without the centres the search is far quicker, and it seldom finds anything.
            alone = self._replace(spec=self.spec._replace(centres=None))
            found = alone.solve_under(tail_of(first.fit), rows)
            if first.converged and found.converged and found.rival is None:
                return first
            start = evaluate(rows, start.incidence, like(first.fit.latency, start.latency))
        second = climb(rows, start, tolerance=TOLERANCE, max_iterations=ITERATIONS)
        if not are_apart(first, second) or (first.converged and is_decisive(second.fit, first.fit)):
            return first
        second = settle(rows, second.fit, climb) if self.spec.random else climb(rows, second.fit)
        if not (second.converged and are_apart(first, second)):
            return first
        if not first.converged:
            return second if second.fit.objective >= first.fit.objective else first
        wins = is_decisive(first.fit, second.fit) or (
            self.spec.tail == "parametric"
            and second.fit.objective > first.fit.objective + 1e-6
            and not invert_information(second).flat.size
        )
        return second._replace(rival=first.fit) if wins else first._replace(rival=second.fit)


def _sorted_rows(sample: Sample, outcome: Outcome) -> FollowUp:
    rows = sort_rows(outcome.time, outcome.event, sample.frame.freq_weights, outcome.entry)
    if sample.background_hazard is not None:
        rows = rows._replace(background=sample.background_hazard[rows.source])
    if sample.case is None:
        return rows
    return rows._replace(
        weight=rows.weight * sample.case[rows.source], case=sample.case[rows.source]
    )


def _bandwidth(rows: FollowUp, n_strata: int) -> float:
    """It shrinks faster than the best for estimation would, so that bias stays under the error."""
    return log_time_moments(rows)[1] * float(rows.weight @ rows.event / n_strata) ** -0.3
