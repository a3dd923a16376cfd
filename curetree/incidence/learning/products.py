"""Products of two or three covariates, as extra columns for a tree.

Where the sign of an effect turns with other covariates, a tree needs a leaf for every orthant and
has to find the same cut again in each branch. On the product it needs one split.
"""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Floats

MOST_PRODUCTS, MOST_COLUMNS = 3, 20
_SHARPNESS = 4.0  # of the soft sign that stands for a standardised factor in the search
_CENTRES = np.linspace(-1.5, 1.5, 121)
_SEARCHED_ROWS = 5_000


class Product(NamedTuple):
    """Π (column − centre), under a signed root that gives it the scale of one column."""

    columns: tuple[int, ...]
    centres: tuple[float, ...]

    def at(self, x: Floats) -> Floats:
        product = (x[:, self.columns] - self.centres).prod(axis=1)
        return np.sign(product) * np.abs(product) ** (1 / len(self.columns))

    def pairs(self) -> list["Product"]:
        return [
            Product((self.columns[a], self.columns[b]), (self.centres[a], self.centres[b]))
            for a, b in combinations(range(len(self.columns)), 2)
        ]


def find_products(x: Floats, uncured: Floats, weight: Floats) -> list[Product]:
    """The products of standardised columns that explain more of `uncured` than chance would.

    A triple brings its three pairs, which often say where it stops holding.
    """
    if x.shape[1] < 2:
        return []
    every = -(-len(x) // _SEARCHED_ROWS)
    x, uncured, weight = x[::every], uncured[::every], weight[::every]
    root, signs = np.sqrt(weight), np.tanh(_SHARPNESS * x)
    explained = [np.ones(len(x)), *signs.T, *np.tanh(x.T)]
    found: dict[tuple[int, ...], Product] = {}
    for _ in range(MOST_PRODUCTS):
        design = np.transpose(explained) * root[:, None]
        left = root * uncured - design @ np.linalg.lstsq(design, root * uncured, rcond=None)[0]
        columns = _strongest(signs, left * root, left**2)
        if columns is None or columns in found:
            break
        product = _centre(x, columns, left * root, weight)
        found = {one.columns: one for one in (product, *product.pairs())} | found
        explained.append(np.tanh(_SHARPNESS * (x[:, columns] - product.centres)).prod(axis=1))
    return list(found.values())


def _strongest(signs: Floats, residual: Floats, noise: Floats) -> tuple[int, ...] | None:
    """The pair or triple whose score statistic most exceeds the largest that chance gives."""
    count, squares = signs.shape[1], signs**2

    def excess(third: Floats, candidates: int) -> Floats:
        score = (signs.T * (residual * third)) @ signs
        variance = (squares.T * (noise * third**2)) @ squares + 1e-9
        return np.triu(score**2 / variance - 2 * math.log(candidates) - 6.0, 1)

    pairs = excess(np.ones(len(signs)), count**2)
    tables = {(): pairs} | {
        (j,): excess(signs[:, j], count**3) * np.outer(*[np.arange(count) != j] * 2)
        for j in np.argsort(-np.abs(residual @ signs), kind="stable")[:MOST_COLUMNS].tolist()
    }
    third = max(tables, key=lambda key: tables[key].max())
    if tables[third].max() <= 0.0:
        return None
    return tuple(sorted((*third, *divmod(int(tables[third].argmax()), count))))


def _centre(x: Floats, columns: tuple[int, ...], residual: Floats, weight: Floats) -> Product:
    """Move each factor's zero in turn to where the product explains most."""
    factors, centres = x[:, columns], np.zeros(len(columns))
    for j in [*range(len(columns))] * 2:
        others = np.delete(np.tanh(_SHARPNESS * (factors - centres)), j, axis=1).prod(axis=1)
        trials = np.tanh(_SHARPNESS * (factors[:, j] - _CENTRES[:, None])) * others
        trials -= (trials @ weight / weight.sum())[:, None]
        merit = (trials @ residual) ** 2 / (trials**2 @ weight + 1e-9)
        centres[j] = _CENTRES[merit.round(6).argmax()]
    return Product(columns, tuple(centres))
