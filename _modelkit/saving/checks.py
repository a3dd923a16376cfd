"""What loading asks of a file, and of its caller. Kernels check no bounds, so these checks must."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from _modelkit.design.collinearity import Aliases
from _modelkit.numerics.compiled import Floats, Ints, floats, ints


class Trust(NamedTuple):
    """What the caller of `load` supplies and vouches for."""

    functions: Mapping[str, Any]
    trusted: frozenset[str]


class Refused(ValueError):
    """A file needs something that only the caller can allow."""


def require(condition: Any, what: str) -> None:
    """Stop at a record that `save` cannot have written."""
    if not condition:
        raise ValueError(f"{what} is not valid")


def numbers(values: Any, *shape: int | None, finite: bool = True) -> Floats:
    """Floats of this shape, in which None stands for any length."""
    array = floats(values)
    fits = array.ndim == len(shape)
    fits = fits and all(n in (None, m) for n, m in zip(shape, array.shape, strict=True))
    require(fits, f"an array of shape {array.shape}")
    require(not finite or np.isfinite(array).all(), "an array with missing or infinite values")
    return array


def positions(values: Any, count: int, *shape: int | None, least: int = 0) -> Ints:
    """Whole numbers of this shape, each a position among `count` things."""
    array = numbers(values, *shape)
    require(((array >= least) & (array < count) & (array % 1 == 0)).all(), "a position")
    return ints(array)


def check_aliases(aliases: Aliases) -> None:
    numbers(aliases.weights, len(aliases.kept), len(aliases.left_out))
    numbers(aliases.slack, len(aliases.left_out))


def check_children(left: Any, right: Any, feature: Any, n_features: int) -> None:
    """Each split of a tree leads to later nodes, by a feature that exists. A leaf's left is −1."""
    size = len(left)
    require(size > 0 and np.shape(left) == np.shape(right) == np.shape(feature), "a tree")
    splits = np.flatnonzero(left != -1)
    positions(feature[splits], n_features, None)
    for children in (left, right):
        require((positions(children[splits], size, None) > splits).all(), "a tree")
