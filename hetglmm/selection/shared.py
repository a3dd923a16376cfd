"""Selection when the random slopes that are kept share one standard deviation."""

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints, floats
from hetglmm.selection.descent import Descent
from hetglmm.selection.kernels import newton_target
from hetglmm.selection.objective import LaplaceFit, Objective, Roles, Settled, evaluate


class SharedDescent(Descent):
    """Slopes enter and leave one by one, and each model is then fitted with their SDs tied."""

    def _newton(self, objective: Objective, start: LaplaceFit, rival: float) -> Settled:
        tied = _TiedObjective(objective)
        slopes, params = tied.slopes(start), start.state.params.copy()
        if slopes.size and np.ptp(params[slopes]) > 0.0:
            params[slopes] = np.sqrt(np.mean(params[slopes] ** 2))
            start = evaluate(self.problem, start.state._replace(params=params), start.modes)
        return tied.settle(start, rival)


class _TiedObjective(Objective):
    """The same objective, along the directions that keep the slopes' SDs equal."""

    def __init__(self, objective: Objective) -> None:
        vars(self).update(vars(objective))

    def slopes(self, fit: LaplaceFit) -> Ints:
        """Where the slopes' SDs are among the parameters."""
        state = fit.state
        return state.fixed.size + np.flatnonzero(self.problem.penalized_random[state.random])

    def expand(self, fit: LaplaceFit, roles: Roles) -> tuple[float, Floats, Floats]:
        value, gradient, bend = super().expand(fit, roles)
        if (slopes := self.slopes(fit)).size:
            gradient[slopes] = gradient[slopes].mean()
        return value, gradient, bend

    def _newton_step(
        self, fit: LaplaceFit, bend: Floats, gradient: Floats, signs: Floats
    ) -> Floats:
        labels, slopes = np.arange(gradient.size), self.slopes(fit)
        labels[slopes] = slopes[:1]
        free = np.unique(labels)
        ties, values = floats(labels[:, None] == free), fit.state.params[free]
        information = floats(ties.T @ fit.information @ ties)
        target = newton_target(information, bend @ ties, gradient @ ties, values, signs[free])
        return ties @ (target - values)
