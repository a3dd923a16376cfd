"""A model as matrices: where every fit and every resample starts."""

from typing import NamedTuple, Self

from _modelkit.compiled import Floats
from _modelkit.frame import Frame
from curetree.incidences import Method
from curetree.latencies import CoxMethod
from curetree.outcome import Outcome
from curetree.solver.em import Estimate
from curetree.solver.followup import FollowUp, sort_rows
from curetree.tree import Tree


class Problem(NamedTuple):
    """`z` and `x` are on the solver's scale, in the order of `frame`."""

    frame: Frame
    outcome: Outcome
    rows: FollowUp
    incidence: Method
    latency: CoxMethod
    z: Floats
    x: Floats

    @classmethod
    def of(cls, frame: Frame, outcome: Outcome, incidence: Method, latency: CoxMethod) -> Self:
        rows = sort_rows(outcome.time, outcome.event, frame.freq_weights)
        z, x = incidence.prepare(incidence.columns.matrix), latency.prepare(latency.columns.matrix)
        return cls(frame, outcome, rows, incidence, latency, z, x)

    def solve(self, rows: FollowUp, resampled: bool = False) -> Estimate:
        """Fit from scratch to `rows`, which are this problem's under any weights."""
        latency = self.latency.start(rows, self.x[rows.source])
        return self.incidence.fit(rows, self.z[rows.source], latency, resampled)

    def rival(self) -> Estimate | None:
        """Fit from a distant start, if the incidence has one."""
        rows = self.rows
        latency = self.latency.start(rows, self.x[rows.source])
        return self.incidence.rival(rows, self.z[rows.source], latency)


class Solution(NamedTuple):
    """An estimate, and what is needed to report it."""

    estimate: Estimate
    names: list[str]
    to_data_units: Floats  # takes the solver's parameters to the reported ones
    tree: Tree | None
