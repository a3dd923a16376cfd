"""How a baseline hazard goes on after its last event, where no data speak."""

import math
from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints, lean_kernel
from _modelkit.survival.risksets import Steps, cumulate

_LONGEST_STRETCH = 100.0  # in log hazard; no patient lasts a fraction of it


class Late(NamedTuple):
    """A tail at some times."""

    beyond: Floats  # the log of each time over that of the last event; 0 up to there
    stretch: Floats
    added: Floats

    def hazard(self, baseline: Floats) -> Floats:
        """The cumulative hazards, from the sums of the jumps."""
        return baseline * self.stretch + self.added


class Tail(NamedTuple):
    """After the last event τ, the baseline is H₀(τ) · (t / τ)^power + added.

    By default the baseline stays flat. Only saved files have a finite addition other than 0.
    """

    power: float = 0.0
    added: float = 0.0

    def at(self, beyond: Floats) -> Late:
        if not self.power:
            return Late(beyond, np.ones(beyond.shape), np.where(beyond > 0, self.added, 0.0))
        stretch = np.exp(np.minimum(self.power * beyond, _LONGEST_STRETCH))
        return Late(beyond, stretch, np.where(self.power * beyond > _LONGEST_STRETCH, np.inf, 0.0))


ZERO = Tail(added=np.inf)
STEADY = Tail(power=1.0)


def power_tail(steps: Steps, jumps: Floats, logged: bool) -> Tail:
    """The slope of log H₀ on log t over the later half of each stratum's events.

    Where no stratum has two event times to give one, the hazard stays steady.
    """
    total = cumulate(jumps, steps.mass)
    spread, rise = _later_moments(steps.time, steps.mass, steps.parts, total, logged)
    return Tail(rise / spread) if spread > 1e-20 and 0 < rise < np.inf else STEADY


@lean_kernel
def _later_moments(
    time: Floats, mass: Floats, parts: Ints, total: Floats, logged: bool
) -> tuple[float, float]:
    """The sums of squares of log time, and of its products with log hazard, within strata."""
    spread, rise, last = 0.0, 0.0, len(time) - 1
    while last > 0:
        first, events = last, 0.0
        while mass[first] > 0.0:
            first, events = first - 1, events + mass[first]
        seen, mean_x, mean_y, k = 0.0, 0.0, 0.0, last
        # Back to the time before the median event, so that heavy ties still leave two times.
        while k > first and (logged or time[k] > 0.0):
            weight, past_half = mass[k] * parts[k], seen > events / 2 * (1 + 1e-9)
            dx = (time[k] if logged else math.log(time[k])) - mean_x
            dy = math.log(total[k]) - mean_y
            share, seen = weight / (seen + weight), seen + weight
            spread += weight * (1.0 - share) * dx * dx
            rise += weight * (1.0 - share) * dx * dy
            mean_x, mean_y = mean_x + share * dx, mean_y + share * dy
            k = first if past_half else k - parts[k]
        last = first - 1
    return spread, rise
