"""Events in time, whose hazards are proportional to a baseline of any shape."""

from _modelkit.families.poisson import Poisson
from _modelkit.numerics.compiled import Floats


class Cox(Poisson):
    """The response is the event flag, and η the log relative hazard.

    Given the baseline, a row's likelihood is that of a count whose offset is the log of its
    cumulative baseline hazard. The engines see only that, and `mixed.cox` moves the offset.
    """

    name = "cox"
    aliases = ("coxph",)

    def runaway(self, y: Floats, weights: Floats, eta: Floats) -> None:
        """Single rows do not show a likelihood that rises for ever; the risk sets do."""
