"""A family's parameters beside the mean, and the three scales that each is seen on.

Results report one, the kernels take another, and the optimizer searches along a third. σ is
reported as itself, and is otherwise a logarithm. The negative binomial's alpha is searched for as
its root, so that the Poisson limit is an ordinary point.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Floats


class Transform(NamedTuple):
    """From some scale to the kernels' own. Outside its range each function is not finite."""

    forward: Callable[[float], tuple[float, float, float]]  # with its slope and curvature
    back: Callable[[float], float]


IDENTITY = Transform(lambda x: (x, 1.0, 0.0), lambda x: x)
LOG = Transform(
    lambda x: (math.log(x), 1.0 / x, -1.0 / x / x) if x > 0.0 else (math.nan,) * 3,
    lambda x: float(np.exp(x)),
)
SQUARE = Transform(lambda x: (x * x, 2.0 * x, 2.0), lambda x: math.sqrt(x) if x >= 0 else math.nan)


class Extra(NamedTuple):
    """One such parameter. All but σ are coefficients of a side predictor."""

    name: str
    reported: Transform = IDENTITY
    searched: Transform = IDENTITY
    neutral: float = 0.0  # the reported value at which the variance is the variance function
    side: int = 0  # which of the row's side predictors it belongs to
    is_coefficient: bool = False  # free and near normal, so that it is tested as a fixed effect is

    @property
    def reaches_zero(self) -> bool:
        """Whether zero is a boundary, and as for a standard deviation a stationary point."""
        return self.searched is SQUARE

    def to_searched(self, reported: float) -> float:
        """NaN if the value is impossible."""
        return self.searched.back(self.reported.forward(reported)[0])

    def to_reported(self, searched: float) -> tuple[float, float]:
        """The value, and its slope."""
        own, slope, _ = self.searched.forward(searched)
        value = self.reported.back(own)
        return value, slope / self.reported.forward(value)[1]


SIGMA = Extra("sd(Residual)", reported=LOG, neutral=1.0)


class Chain:
    """A parameter vector with its last entries transformed, and the chain rule back."""

    def __init__(self, params: Floats, transforms: Sequence[Transform]) -> None:
        self.params, self._changes = params, []
        for back, transform in enumerate(transforms[::-1], start=1):
            if transform is not IDENTITY:
                self.params = self.params.copy()
                self.params[-back], slope, curvature = transform.forward(float(params[-back]))
                self._changes.append((-back, slope, curvature))

    @property
    def slopes(self) -> Floats:
        """Of each new parameter in the old one."""
        slopes = np.ones(len(self.params))
        self.pull_back(slopes)
        return slopes

    def pull_back(self, gradient: Floats, hessian: Floats | None = None) -> None:
        """Turn derivatives in the new parameters into those in the old, in place."""
        for place, slope, curvature in self._changes:
            if hessian is not None and hessian.size:
                hessian[place] *= slope
                hessian[:, place] *= slope
                hessian[place, place] += curvature * gradient[place]
            gradient[place] *= slope
