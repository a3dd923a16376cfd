"""Events in time, whose hazards are proportional to a baseline of any shape."""

from _modelkit.families.poisson import Poisson


class Cox(Poisson):
    """The response is the event flag, and η the log relative hazard.

    Given the baseline, a row's likelihood is that of a count whose offset is the log of its
    cumulative baseline hazard. The engines see only that, and `mixed.cox` moves the offset.
    """

    name = "cox"
    aliases = ("coxph",)
