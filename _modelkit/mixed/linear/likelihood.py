"""The likelihood of a model with correlated residuals, as a function of its parameters."""

import math
from typing import NamedTuple

import numpy as np

from _modelkit.families.extras import IDENTITY, LOG, Chain
from _modelkit.mixed.covariance import block_slices
from _modelkit.mixed.linear.structure import Structure
from _modelkit.mixed.linear.subjects import Derivatives, Point, Subjects
from _modelkit.numerics.compiled import Floats, floats


class Evaluation(NamedTuple):
    point: Point
    gradient: Floats
    hessian: Floats
    derivatives: Derivatives


class Surface(NamedTuple):
    """Over the entries of a triangular T, the residuals' log SDs, and their correlations.

    The conditioned random effects have the root Γ = `axes` T.
    """

    data: Subjects
    reml: bool
    axes: Floats

    @property
    def n_entries(self) -> int:
        return len(self.data.frame.layout.rows)

    def gamma(self, params: Floats) -> Floats:
        layout = self.data.frame.layout
        triangle = np.zeros((layout.rank, layout.rank))
        triangle[layout.rows, layout.cols] = params[: self.n_entries]
        return self.axes @ triangle

    def residual(self, params: Floats) -> Floats:
        """The structure's own parameters."""
        own, n_sds = params[self.n_entries :].copy(), self.data.structure.n_sds
        own[:n_sds] = np.exp(own[:n_sds].clip(-300.0, 300.0))
        return own

    def point(self, params: Floats, beta: Floats | None = None) -> Point | None:
        """None where the likelihood is zero."""
        structure, own = self.data.structure, self.residual(params)
        if not (np.isfinite(params).all() and structure.allows(own)):
            return None
        try:
            found = Point(self.data, structure.covariance(own), self.gamma(params), self.reml, beta)
        except np.linalg.LinAlgError:
            return None
        return found if math.isfinite(found.loglik) else None

    def evaluate(self, params: Floats, beta: Floats | None = None) -> Evaluation | None:
        if (point := self.point(params, beta)) is None:
            return None
        layout, structure, own = self.data.frame.layout, self.data.structure, self.residual(params)
        cells, effects = block_slices([structure.n_cells, layout.rank])
        entries, rest = block_slices([self.n_entries, structure.size])
        directions = np.zeros((len(params), effects.stop, effects.stop))
        half = self.axes.T[layout.rows, :, None] * self.gamma(params).T[layout.cols, None, :]
        directions[entries, effects, effects] = half + half.transpose(0, 2, 1)
        directions[rest, cells, cells] = slopes = structure.slopes(own)
        found = point.derivatives(directions)
        hessian, turned = (
            found.hessian.copy(),
            self.axes.T @ found.slope[effects, effects] @ self.axes,
        )
        in_one_column = layout.cols[:, None] == layout.cols
        hessian[entries, entries] += 2.0 * in_one_column * turned[np.ix_(layout.rows, layout.rows)]
        hessian[rest, rest] += structure.curvature(own, slopes, found.slope[cells, cells])
        return Evaluation(point, np.tensordot(directions, found.slope, 2), hessian, found)

    def on_principal_axes(self, params: Floats) -> tuple["Surface", Floats]:
        """The same point with a diagonal T, whose small entries come last in each block."""
        gamma, layout = self.gamma(params), self.data.frame.layout
        axes, sds = np.zeros_like(gamma), np.zeros(len(gamma))
        for block in self.data.frame.blocks:
            axes[block, block], sds[block], _ = np.linalg.svd(gamma[block, block])
        entries = np.diag(sds)[layout.rows, layout.cols]
        return self._replace(axes=axes), np.append(entries, params[self.n_entries :])


def reported_surface(data: Subjects, reml: bool, params: Floats) -> tuple[Surface, Floats]:
    """One whose T is Γ on the data's scale, and where it has these variance parameters."""
    surface = Surface(data, reml, floats(np.linalg.inv(data.frame.random_map)))
    own, first = _logarithms(params, data.structure).params, surface.n_entries
    own[first : first + data.structure.n_sds] -= math.log(data.frame.extra_map[-1, -1])
    return surface, own


def reported_likelihood(data: Subjects, reml: bool, params: Floats) -> tuple[float, Floats, Floats]:
    """With its gradient and Hessian, on the data's scale. The restricted one is free of β."""
    frame, structure, p = data.frame, data.structure, data.n_fixed
    to_beta, (surface, own) = frame.fixed_map, reported_surface(data, reml, params[p:])
    beta = None if reml else floats(np.linalg.solve(to_beta, params[:p] - frame.origin))
    gradient, hessian = np.zeros(len(params)), np.zeros((len(params), len(params)))
    if (found := surface.evaluate(own, beta)) is None:
        return -np.inf, gradient * np.nan, hessian * np.nan
    gradient[p:], hessian[p:, p:] = found.gradient, found.hessian
    if not reml:
        back, projection = np.linalg.inv(to_beta), found.point.projection
        N = projection.N[:, :p]
        gradient[:p] = found.point.scores[:p] @ back
        hessian[:p, :p] = back.T @ (N.T @ projection.A(False) @ N - N[:p]) @ back
        hessian[p:, :p] = found.derivatives.mixed @ back
        hessian[:p, p:] = hessian[p:, :p].T
    _logarithms(params, structure).pull_back(gradient, hessian)
    return found.point.loglik, gradient, hessian


def _logarithms(params: Floats, structure: Structure) -> Chain:
    """Of the residuals' standard deviations, in a copy."""
    return Chain(params, [LOG] * structure.n_sds + [IDENTITY] * (structure.size - structure.n_sds))
