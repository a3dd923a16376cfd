"""The Laplace log-likelihood of several factors, with its exact gradient.

docs/crossed-method.md gives the formulas, in the symbols used here.
"""

import math

import numpy as np
from scipy.linalg import lapack

from _modelkit.compiled import Floats
from hetglmm.engine.covariance import gamma_entries, unpack_gamma
from hetglmm.engine.data import GroupedData, Layout, count_params
from hetglmm.engine.families import GAUSSIAN, NEGATIVE_BINOMIAL, SCALED, alpha_terms, family_terms
from hetglmm.engine.likelihood import normalizer
from hetglmm.engine.vectors import lean_kernel
from hetglmm.factors.elimination import Precision

# On the squared length of the Newton step, in posterior standard deviations.
_MODE_TOLERANCE = 1e-18
# Below this the gain of a step is lost in the rounding of the objective, and no guard is needed.
_MODE_NEARBY = 1e-6
_MODE_EVALUATIONS = 200


class SparseLaplace:
    """Called with β, the entries of Γ, and log σ or alpha; keeps what it found at that point.

    With `profile` or `reml`, for linear models, β is replaced by its best value, left in `beta`.
    """

    def __init__(
        self,
        data: GroupedData,
        layout: Layout,
        H: Precision,
        *,
        profile: bool = False,
        reml: bool = False,
    ) -> None:
        self.data, self.layout, self.H = data, layout, H
        self.profile, self.reml = profile or reml, reml
        self.modes = np.zeros(H.size)
        self.gradient = np.zeros(count_params(data, layout))
        self.s, self.w, self.w1 = np.zeros((3, len(data.y)))
        # Those of a profiled β, given the variances.
        self.fixed_information = self.cov_beta = np.zeros((0, 0))

    def __call__(self, params: Floats) -> float:
        """The log-likelihood, or −inf where it overflows."""
        with np.errstate(all="ignore"):
            value = self._evaluate(params)
        if math.isfinite(value) and np.isfinite(self.gradient).all():
            return value
        self.modes, self.H.is_factored = np.zeros(self.H.size), False
        return -math.inf

    def _evaluate(self, params: Floats) -> float:
        data = self.data
        log_sd = params[-1] if data.family in SCALED else 0.0
        self.alpha = float(params[-1]) if data.family == NEGATIVE_BINOMIAL else 0.0
        self.weights = data.weights * np.exp(-2.0 * log_sd)
        self.beta, self.gamma = params[: len(data.Xt)].copy(), unpack_gamma(self.layout, params)
        self.U = data.Zt.T @ self.gamma
        fit = self._solve_linear() if data.family == GAUSSIAN else self._find_modes()
        if not math.isfinite(fit):
            return -math.inf
        value = data.constant - data.nobs * log_sd + fit
        value -= 0.5 * (float(self.modes @ self.modes) + self._differentiate(fit))
        if self.reml:
            value += self._restrict()
        if data.tally.size:
            extra, slope, _ = normalizer(data, params[-1])
            value += extra
            self.gradient[-1] += slope
        self.gradient[gamma_entries(self.layout)] = self.slopes[self.layout.rows, self.layout.cols]
        return float(value)

    def regress(self, columns: Floats, w: Floats) -> tuple[Floats, Floats, Floats]:
        """For columns C: their modes B = H⁻¹UᵀWC, their residuals C − UB, and CᵀV⁻¹C."""
        modes = self.H.solve(self.H.scatter(self.U, columns * w))
        residuals = columns - self.H.gather(self.U, modes)
        return modes, residuals, (residuals * w) @ residuals.T + modes @ modes.T

    def _solve_linear(self) -> float:
        """The modes of a linear model, which one solve finds. Returns Σ log f there."""
        data, self.w = self.data, self.weights
        if not self.H.factor(self.U, self.w):
            return -math.inf
        target = data.y - data.offset
        if self.profile and len(data.Xt):
            modes, residuals, products = self.regress(np.vstack([data.Xt, target]), self.w)
            self.fixed_information = products[:-1, :-1]
            lower, failed = lapack.dpotrf(self.fixed_information, 1)
            if failed:
                return -math.inf
            self._root = lapack.dtrtri(lower, 1)[0]
            self._fixed_modes, self._fixed_residuals = modes[:-1], residuals[:-1]
            self.cov_beta = self._root.T @ self._root
            self.beta = self.cov_beta @ products[-1, :-1]
            contrast = np.append(-self.beta, 1.0)
            self.modes, residual = contrast @ modes, contrast @ residuals
        else:
            self.modes, residual, _ = self.regress(target - self.beta @ data.Xt, self.w)
        self.s, self.eta = self.w * residual, data.y - residual
        return -0.5 * float(self.s @ residual)

    def _find_modes(self) -> float:
        """From the last modes, and from zero if that fails. Returns Σ log f at the maximum."""
        fixed = self.data.offset + self.beta @ self.data.Xt
        fit = self._climb(fixed)
        if not math.isfinite(fit):
            self.modes, self.H.is_factored = np.zeros(self.H.size), False
            fit = self._climb(fixed)
        return fit

    def _climb(self, fixed: Floats) -> float:
        """Newton steps, halved until they climb. The first borrows the last point's factor."""
        data, H, U = self.data, self.H, self.U
        best, decrement, borrowed = -math.inf, math.inf, H.is_factored
        step = np.zeros(H.size)
        for _ in range(_MODE_EVALUATIONS):
            self.eta = fixed + H.gather(U, self.modes)
            fit = _fill_rows(
                data.family, data.y, self.weights, self.eta, self.alpha, self.s, self.w, self.w1
            )
            value = fit - 0.5 * float(self.modes @ self.modes)
            if not (value > best - 1e-14 * abs(best) or decrement < _MODE_NEARBY):
                if best == -math.inf:
                    break
                step *= 0.5
                self.modes -= step
                continue
            exact = not borrowed and H.factor(U, self.w)
            # Away from the mode, some links give rows a negative curvature.
            if not (borrowed or exact or H.factor(U, np.abs(self.w))):
                break
            score = H.scatter(U, self.s) - self.modes
            step, previous = H.solve(score), decrement
            best, decrement, borrowed = value, float(score @ step) if exact else math.inf, False
            self.modes += step
            if decrement < _MODE_TOLERANCE or 0.5 * previous < decrement < _MODE_NEARBY:
                # The last step is taken to first order, which saves a pass of exponentials.
                self._last_move = H.gather(U, step)
                fit += float(self.s @ self._last_move)
                self.s -= self.w * self._last_move
                return fit
        return -math.inf

    def _differentiate(self, fit: float) -> float:
        """Fill in the gradient, and `slopes`: that in every entry of Γ. Returns log det H."""
        data, H, U, s, w = self.data, self.H, self.U, self.s, self.w
        index = H.pattern.unknowns
        V = H.times_inverse(U)
        self.h = h = np.einsum("ic,ic->i", U, V)
        self.slopes = -(data.Zt * w) @ V
        e, m, log_det = s, np.zeros_like(s), H.log_det()
        if data.family != GAUSSIAN:
            skew = 0.5 * self.w1 * h
            log_det += 2.0 * float(skew @ self._last_move)
            a = H.solve(H.scatter(U, skew))
            m = H.gather(U, a)
            e = s - skew + w * m
            self.slopes -= (data.Zt * s) @ a.take(index)
        self.slopes += (data.Zt * e) @ self.modes.take(index)
        self.gradient[: len(data.Xt)] = 0.0 if self.profile else data.Xt @ e
        if data.family in SCALED:
            self.gradient[-1] = h @ w + 2.0 * (m @ s - fit) - data.nobs
        elif data.family == NEGATIVE_BINOMIAL:
            self.gradient[-1] = _alpha_slope(data.y, self.weights, self.eta, self.alpha, h, m)
        return log_det

    def _restrict(self) -> float:
        """What integrating β out adds to the log-likelihood. Adds its derivatives too."""
        if not len(self.beta):
            return 0.0
        residuals = self._root @ self._fixed_residuals
        weighted = residuals * self.w
        for modes, scores in zip(self._root @ self._fixed_modes, weighted, strict=True):
            self.slopes += (self.data.Zt * scores) @ modes.take(self.H.pattern.unknowns)
        self.gradient[-1] += np.vdot(weighted, residuals)
        return float(np.log(math.sqrt(2.0 * math.pi) * self._root.diagonal()).sum())


@lean_kernel
def _fill_rows(
    family: int,
    y: Floats,
    weights: Floats,
    eta: Floats,
    alpha: float,
    s: Floats,
    w: Floats,
    w1: Floats,
) -> float:
    total = 0.0
    for i in range(len(y)):
        terms = family_terms(family, y[i], eta[i], alpha)
        total += weights[i] * terms[0]
        s[i], w[i], w1[i] = weights[i] * terms[1], weights[i] * terms[2], weights[i] * terms[3]
    return total


@lean_kernel
def _alpha_slope(
    y: Floats, weights: Floats, eta: Floats, alpha: float, h: Floats, m: Floats
) -> float:
    total = 0.0
    for i in range(len(y)):
        terms = alpha_terms(y[i], eta[i], alpha)
        total += weights[i] * (terms[0] - m[i] * terms[1] - 0.5 * h[i] * terms[2])
    return total
