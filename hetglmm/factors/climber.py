"""How the search for a maximum climbs the sparse likelihood."""

from functools import partial

import numpy as np

from _modelkit.compiled import Floats
from hetglmm.engine.conditioning import Frame
from hetglmm.engine.data import Workspace, workspace
from hetglmm.engine.families import GAUSSIAN, NEGATIVE_BINOMIAL
from hetglmm.engine.maximize import climb_by, search_space
from hetglmm.engine.optimum import TOLERANCE, Climber
from hetglmm.factors.curvature import average_information, difference_steps, differenced_hessian
from hetglmm.factors.data import Levels
from hetglmm.factors.elimination import Precision
from hetglmm.factors.laplace import SparseLaplace
from hetglmm.factors.pattern import find_pattern, number_effects

_GUESSED_STEPS = 30
_EXACT_STEPS = 8
# Only steps shorter than this say something about the curvature at their end.
_LOCAL = 0.3
# The noise of a differenced Hessian must not make a flat ridge look like a saddle.
_NOISE = 1e-5


class SparseClimber(Climber):
    """Climbs on a corrected average information, then confirms the maximum with the Hessian.

    A linear model's β is profiled out.
    """

    _beta: Floats
    _hessian: Floats
    _information: Floats

    def __init__(self, levels: Levels, reml: bool, frame: Frame) -> None:
        super().__init__()
        self._numbering = number_effects(levels._replace(owners=levels.owners[frame.kept]))
        self._H = Precision(find_pattern(self._numbering, self._numbering.unknowns(levels.codes)))
        self._reml = reml
        self.move_to(frame)

    def move_to(self, frame: Frame) -> None:
        """Start afresh on this frame's axes."""
        data, self._H.is_factored = frame.data, False
        profile = data.family == GAUSSIAN
        self.point = SparseLaplace(data, frame.layout, self._H, profile=profile, reml=self._reml)
        # The restricted likelihood integrates over β in the data's own units.
        self._shift = np.linalg.slogdet(frame.fixed_map)[1] if self._reml else 0.0
        self._last: tuple[Floats, float, Floats] = np.zeros(0), 0.0, np.zeros(0)
        self._exact: tuple[Floats, float, Workspace] | None = None

    def workspace(self, frame: Frame) -> Workspace:
        """The modes of all factors share one table, as in `Numbering.places`."""
        rowless = frame.data._replace(starts=np.zeros(2, dtype=np.int64))
        work = workspace(rowless, frame.layout, hessian=True)
        return work._replace(modes=np.zeros(self._numbering.places.shape))

    def climb(
        self, frame: Frame, params: Floats, work: Workspace, budget: int
    ) -> tuple[float, bool, int]:
        self.move_to(frame)
        search, constant = search_space(work), frame.data.constant
        self._correction, self._previous = np.zeros_like(work.hessian), (params + np.inf, params)
        guess, confirm = partial(self._guess, work), partial(self._confirm, frame, work)
        guessed = climb_by(guess, params, work, search, 0.1 * TOLERANCE, _GUESSED_STEPS, constant)
        loglik, converged, used = climb_by(
            confirm, params, work, search, TOLERANCE, _EXACT_STEPS, constant
        )
        if np.isfinite(loglik):
            self.height(frame, work, params)
            params[: len(self._beta)] = self._beta
        return loglik, converged, guessed[2] + used

    def height(self, frame: Frame, work: Workspace, params: Floats) -> float:
        if frame.data is not self.point.data:
            self.move_to(frame)
        p = len(frame.origin) * self.point.profile
        if self._exact and self._exact[2] is work and np.array_equal(self._exact[0], params[p:]):
            work.hessian[:] = self._hessian
            return self._exact[1]
        value, gradient = self.slope(params)
        self._exact, point = None, self.point
        if not np.isfinite(value):
            return value
        work.gradient[:], work.eta[:], self._beta = gradient, point.eta, point.beta
        work.modes[:] = np.append(point.modes, 0.0)[self._numbering.places]
        steps, fixed_information = difference_steps(point), point.fixed_information
        steps[:p] = 0.0
        self._hessian = differenced_hessian(self.slope, params, gradient, steps)
        if not np.isfinite(self._hessian).all():
            return -np.inf
        self._hessian[:p, :p] = -fixed_information
        work.hessian[:], self._exact = self._hessian, (params[p:].copy(), value, work)
        return value

    def slope(self, params: Floats) -> tuple[float, Floats]:
        """The value and gradient. As for one factor, the negative binomial is climbed in √alpha."""
        if not np.array_equal(params, self._last[0]):
            point, chain = params.copy(), np.ones(len(params))
            if self.point.data.family == NEGATIVE_BINOMIAL:
                point[-1], chain[-1] = params[-1] ** 2, 2.0 * params[-1]
            value = float(self.point(point) + self._shift)
            self._last = params.copy(), value, chain * self.point.gradient
        return self._last[1:]

    def _confirm(self, frame: Frame, work: Workspace, params: Floats) -> float:
        value = self.height(frame, work, params)
        diagonal = work.hessian.diagonal()
        np.fill_diagonal(work.hessian, diagonal - _NOISE * (np.abs(diagonal) + 1.0))
        return value

    def _guess(self, work: Workspace, params: Floats) -> float:
        """The value and gradient, with a Hessian that symmetric rank-one updates improve."""
        value, gradient = self.slope(params)
        if not np.isfinite(value):
            return value
        information = average_information(self.point)
        step = params - self._previous[0]
        if np.linalg.norm(step) < _LOCAL:
            # The change in the gradient reflects the information halfway along the step.
            miss = self._previous[1] - gradient
            miss -= (0.5 * (information + self._information) + self._correction) @ step
            if abs(miss @ step) > 0.02 * np.linalg.norm(miss) * np.linalg.norm(step):
                self._correction += np.outer(miss, miss) / (miss @ step)
        else:
            self._correction[:] = 0.0
        if np.linalg.eigvalsh(0.8 * information + self._correction)[0] <= 0.0:
            self._correction[:] = 0.0
        self._previous, self._information = (params.copy(), gradient), information
        work.gradient[:], work.hessian[:] = gradient, -information - self._correction
        return value
