"""The sparse likelihood as a function, with all that it found at the last point."""

import math

import numpy as np

from _modelkit.mixed.data import GroupedData, Layout
from _modelkit.mixed.sparse.elimination import Precision
from _modelkit.mixed.sparse.laplace import curved_laplace, linear_laplace, sparse_state
from _modelkit.mixed.terms import add_normalizer, side_terms
from _modelkit.numerics.compiled import Floats


class SparseLaplace:
    """Called with β, the entries of Γ, and the kernels' extras. Leaves its findings in `state`.

    With `profile` or `reml`, for linear models, β is replaced by its best value, `state.beta`.
    `side_curvatures` are those of Σ log f in each of the side extras, while η is held.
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
        self.state = sparse_state(data, layout, H, bool(profile or reml), bool(reml))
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
        if math.isfinite(value) and data.family.extras:
            value += self._add_extras(data, params)
        self._is_warm = math.isfinite(value)
        return value if self._is_warm else -math.inf

    def _add_extras(self, data: GroupedData, params: Floats) -> float:
        """Fill in the slopes in the side predictors, and return the normalizer."""
        b, first = self.state, len(params) - len(data.family.extras)
        self.side_curvatures = np.zeros(len(data.Wt))
        for side in range(data.family.n_sides):
            t = side_terms(data, b.eta, data.precision(params), side)
            slopes = t[0] - b.move * t[1] - 0.5 * b.h * t[2]
            for j, (extra, x) in enumerate(zip(data.family.side_extras, data.Wt, strict=True)):
                if extra.side == side:
                    b.gradient[first + j], self.side_curvatures[j] = x @ slopes, x * x @ t[4]
        value = add_normalizer(data, params, b.gradient)
        return value if math.isfinite(b.gradient.sum()) else math.nan

    def move_to(self, data: GroupedData) -> None:
        """Start afresh on rows of the same shape and levels."""
        self.data, self._is_warm = data, False
