"""The kinds of latency, each as the bridge from named columns to the solver's arrays."""

from typing import ClassVar

from _modelkit.compiled import Floats
from _modelkit.model import check_choice
from curetree.columns import Columns
from curetree.solver.cox import TAILS, start_cox
from curetree.solver.followup import FollowUp
from curetree.solver.parts import Latency
from curetree.solver.scaling import Scaling


class CoxMethod:
    """Cox's proportional hazards among the uncured."""

    settings: ClassVar[tuple[str, ...]] = ("ties",)

    def __init__(self, columns: Columns, tail: str, ties: str = "breslow") -> None:
        check_choice("tail", tail, TAILS)
        check_choice("ties", ties, ("breslow", "efron"))
        self.columns = columns.independent("latency", beside_constant=True)
        self.tail, self.ties = tail, ties
        self.title = f"Cox, {ties.capitalize()} ties"
        self.scaling = Scaling.learn(self.columns.matrix, intercept=False, centred=True)

    def prepare(self, matrix: Floats) -> Floats:
        """The solver's version of rows of `columns`."""
        return self.scaling.apply(matrix)

    def start(self, rows: FollowUp, x: Floats) -> Latency:
        """Starting values, from the result of `prepare` in the order of `rows`."""
        return start_cox(rows, x, self.tail, self.ties)


# Bare terms in a formula mean the first.
LATENCIES = {"cox": CoxMethod}
