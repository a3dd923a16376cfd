"""Ways to deal rows into folds for cross-validation."""

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints


def by_value(keys: Floats, count: int) -> Ints:
    """The fold of each row of `keys`, dealt in their sorted order. Equal rows stay together."""
    return np.unique(keys.round(8), axis=0, return_inverse=True)[1].ravel() % count


def by_group(group: Ints, count: int, rng: np.random.Generator) -> Ints:
    """The fold of each row, with its whole group dealt at random."""
    return rng.permutation(group.max() + 1)[group] % count


def in_turn(stratum: Floats, copies: Floats, count: int, rng: np.random.Generator) -> Floats:
    """Folds by rows: how many of a row's `copies` each holds, with each stratum spread evenly.

    The rows are shuffled, and a row's copies go to one fold after another.
    """
    order = np.lexsort((rng.random(len(stratum)), stratum))
    dealt = np.append(0.0, copies[order].cumsum())
    held = np.empty((count, len(stratum)))
    held[:, order] = np.diff((dealt + np.arange(count)[:, None]) // count)
    return held


def at_random(stratum: Floats, copies: Floats, count: int, rng: np.random.Generator) -> Floats:
    """The same, with the copies themselves shuffled, as if each were a row of its own."""
    held = np.zeros((count, len(stratum)))
    for level in np.unique(stratum):
        among = stratum == level
        left = copies[among].astype(np.int64)
        for fold in range(count):
            drawn = rng.multivariate_hypergeometric(left, left.sum() // (count - fold))
            held[fold, among], left = drawn, left - drawn
    return held
