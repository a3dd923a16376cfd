"""The sparse likelihood as a function, with all that it found at the last point."""

import functools
import itertools
import math

import numpy as np

from _modelkit.mixed.data import GroupedData, Layout
from _modelkit.mixed.sparse.elimination import Precision
from _modelkit.mixed.sparse.laplace import (
    curved_laplace,
    linear_laplace,
    restrict_at_beta,
    sparse_state,
)
from _modelkit.mixed.terms import add_normalizer, side_terms
from _modelkit.numerics.compiled import Floats, Ints


class SparseLaplace:
    """Called with β, the entries of Γ, and the kernels' extras. Leaves its findings in `state`.

    With `profile` or `reml`, for linear models, β is replaced by its best value, `state.beta`.
    Where σ differs between rows β stays, and the restricted likelihood is the maximum over it.
    """

    difference = 2e-6  # the step of a forward difference, in each parameter's natural unit
    # A likelihood that is found by iteration may stop short while a search is far from the top.
    can_be_rough = is_rough = False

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
        self.state = sparse_state(
            data, layout, H, bool(profile or reml) and data.family.is_linear, bool(reml)
        )
        self._is_warm = False

    def __call__(self, params: Floats) -> float:
        """The log-likelihood, or −inf where it overflows."""
        return self.on(self.data.at(params), params)

    @property
    def guide(self) -> GroupedData:
        """The rows whose working model has about this likelihood's curvature."""
        return self.data

    def on(self, data: GroupedData, params: Floats) -> float:
        """The same of these rows, which differ from `self.data` in their predictors alone."""
        state = self.state
        arguments = data, self.layout, self.H, state, params, data.precision(params)
        if data.density.is_linear:
            return linear_laplace(*arguments)
        value = curved_laplace(*arguments, self._is_warm)
        if math.isfinite(value) and state.reml:
            leverages = np.empty(len(data.y))
            value += restrict_at_beta(data, self.layout, self.H, state, leverages)
        if math.isfinite(value) and data.family.extras:
            value += self._add_extras(data, params)
            if state.reml:
                state.gradient[-len(data.Wt) :] += data.Wt @ leverages
        self._is_warm = math.isfinite(value)
        return value if self._is_warm else -math.inf

    def _add_extras(self, data: GroupedData, params: Floats) -> float:
        """Fill in the slopes in the side predictors, and return the normalizer."""
        b, first = self.state, len(params) - len(data.family.extras)
        self._terms_in = functools.partial(side_terms, data, b.eta, data.precision(params))
        self._side_terms = {side: self._terms_in(side, side) for side in self._columns}
        for side, t in self._side_terms.items():
            own = self._columns[side]
            b.gradient[first + own] = data.Wt[own] @ (t[0] - b.move * t[1] - 0.5 * b.h * t[2])
        value = add_normalizer(data, params, b.gradient)
        return value if math.isfinite(b.gradient.sum()) else math.nan

    def side_slopes(self) -> tuple[Floats, Floats]:
        """While η is held: each row's slope of s in each side extra, and the Hessian of Σ log f."""
        data, columns = self.data, self._columns
        scores, hessian = np.empty(data.Wt.shape), np.empty((len(data.Wt),) * 2)
        for (one, own), (other, beside) in itertools.product(columns.items(), repeat=2):
            if one == other:
                scores[own] = data.Wt[own] * (t := self._side_terms[one])[1]
            elif one < other:
                t = self._terms_in(one, other)
            else:
                continue
            block = (data.Wt[own] * t[4]) @ data.Wt[beside].T
            hessian[own[:, None], beside], hessian[beside[:, None], own] = block, block.T
        return scores, hessian

    @functools.cached_property
    def _columns(self) -> dict[int, Ints]:
        """Those of W that each side predictor has."""
        owners = np.array([extra.side for extra in self.data.family.side_extras])
        return {side: np.flatnonzero(owners == side) for side in dict.fromkeys(owners.tolist())}

    def move_to(self, data: GroupedData) -> None:
        """Start afresh on rows of the same shape and levels."""
        self.data, self._is_warm = data, False
