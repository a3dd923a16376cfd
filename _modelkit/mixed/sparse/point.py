"""The sparse likelihood as a function, with all that it found at the last point."""

import math

import numpy as np

from _modelkit.mixed.data import GroupedData, Layout
from _modelkit.mixed.grouped.likelihood import normalizer
from _modelkit.mixed.sparse.elimination import Precision
from _modelkit.mixed.sparse.laplace import regress, sparse_laplace, sparse_state
from _modelkit.numerics.compiled import Floats


class SparseLaplace:
    """Called with β, the entries of Γ, and log σ or alpha. Leaves its findings in `state`.

    With `profile` or `reml`, for linear models, β is replaced by its best value, `state.beta`.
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
        self.state = sparse_state(data, layout, H, bool(profile or reml), bool(reml))
        self._is_warm = False

    def __call__(self, params: Floats) -> float:
        """The log-likelihood, or −inf where it overflows."""
        value = sparse_laplace(self.data, self.layout, self.H, self.state, params, self._is_warm)
        if self.data.tally.size and math.isfinite(value):
            with np.errstate(all="ignore"):
                extra, slope, _ = normalizer(self.data, params[-1])
            value += extra if math.isfinite(slope) else math.nan
            self.state.gradient[-1] += slope
        self._is_warm = math.isfinite(value)
        return value if self._is_warm else -math.inf

    def move_to(self, data: GroupedData) -> None:
        """Start afresh on rows of the same shape and levels."""
        self.data, self._is_warm = data, False

    def regress(self, columns: Floats) -> tuple[Floats, Floats]:
        """For a stack of columns C: their modes H⁻¹UᵀWC, and CᵀV⁻¹C."""
        n, state = len(self.data.y), self.state
        stack = np.zeros((len(columns), state.stack.shape[1]))
        stack[:, :n] = columns
        for row in stack:
            regress(self.H, state.U, state.w, row, state.move, state.effects[1])
        residuals, modes = stack[:, :n], stack[:, n:]
        return modes, (residuals * np.sign(state.w)) @ residuals.T + modes @ modes.T
