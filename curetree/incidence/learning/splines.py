"""Penalized splines, additive or with the pairwise interactions that the data ask for.

Each term is a block of columns with a normal prior, whose variance maximises Laplace's
approximation to the marginal likelihood. A term that explains nothing shrinks away.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import expit, ndtr

from _modelkit.numerics.compiled import Floats, Ints
from curetree.incidence.learning.target import Target
from curetree.incidence.tree.covariates import Coding

# Quantiles: evenly spaced for a normal covariate, and closer where a skewed one is dense.
KNOTS = ndtr(np.linspace(-2.33, 2.33, 10))
CURVES, PAIRED_CURVES = 7, 3  # the smoothest shapes kept for a column, alone and in an interaction
PASSES, PAIRS_PER_PASS = 2, 3
_LARGEST_VARIANCE, _VANISHED = 400.0, 1e-3
_FAR = 5.0  # standard deviations; an outlier has no more leverage than a value this far out

# The columns of one block, or every product of a column of one with a column of another.
Term = tuple[Ints, ...]


def cubic_splines(knots: Floats) -> Any:
    """B-splines on these knots, which go on in straight lines beyond them."""
    from sklearn.preprocessing import SplineTransformer

    return SplineTransformer(knots=knots[:, None], extrapolation="linear").fit(knots[:, None])


class Curves(NamedTuple):
    """What a column's cubic B-splines add to a line, with a ridge for their roughness penalty."""

    feature: int
    splines: Any  # scikit-learn's SplineTransformer
    mixing: Floats

    @classmethod
    def learn(cls, feature: int, values: Floats, knots: Floats, weight: Floats) -> Self:
        splines = cubic_splines(knots)
        basis = splines.transform(values[:, None])
        size = basis.shape[1]
        rough = np.linalg.pinv(np.diff(np.eye(size), 2, axis=0))
        # With uneven knots, coefficients in a straight line are a curve too.
        shapes = np.column_stack((rough, np.linspace(-2.0, 2.0, size)))
        root = np.sqrt(weight / weight.sum())[:, None]
        line, curved = root * np.vander(values, 2), root * (basis @ shapes)
        trend = np.linalg.lstsq(line, curved, rcond=None)[0]
        _, spread, directions = np.linalg.svd(curved - line @ trend, full_matrices=False)
        mixing = np.vstack((shapes, -trend)) @ directions[:CURVES].T / spread[0]
        return cls(feature, splines, mixing)

    def at(self, values: Floats) -> Floats:
        basis = self.splines.transform(values[:, None])
        return np.column_stack((basis, np.vander(values, 2))) @ self.mixing


@dataclass(frozen=True)
class Basis:
    """The constant, each column's line or levels, and then the curves."""

    coding: Coding
    curves: tuple[Curves, ...]

    @classmethod
    def learn(cls, coding: Coding, z: Floats, weight: Floats) -> Self:
        features, curves = cls(coding, ())(z), []
        for j in np.flatnonzero(coding.numeric).tolist():
            knots = np.quantile(features[:, j], KNOTS, method="inverted_cdf", weights=weight)
            if len(knots := np.unique(knots)) > 2:
                curves.append(Curves.learn(j, features[:, j], knots, weight))
        return cls(coding, tuple(curves))

    def __call__(self, z: Floats) -> Floats:
        features = np.clip(self.coding.features(z).T, -_FAR, _FAR)
        return np.hstack([features, *(one.at(features[:, one.feature]) for one in self.curves)])

    def blocks(self) -> list[list[Ints]]:
        """For each column, the positions of its line or levels, and of any curves."""
        first = self.coding.first
        blocks = [[np.arange(first[j], first[j + 1])] for j in range(len(first) - 1)]
        start = first[-1]
        for one in self.curves:
            blocks[self.coding.column_of[one.feature]].append(
                start + np.arange(one.mixing.shape[1])
            )
            start += one.mixing.shape[1]
        return blocks


def _design(x: Floats, terms: Sequence[Term]) -> Floats:
    parts = [x[:, :1]]
    for first, *second in terms:
        part = x[:, first]
        if second:
            part = (part[:, :, None] * x[:, None, second[0]]).reshape(len(x), -1)
        parts.append(part)
    return np.hstack(parts)


class Surface(NamedTuple):
    """Fitted terms. The intercept leads `coef`."""

    terms: list[Term]
    variances: Floats
    coef: Floats

    def uncured(self, z: Floats) -> Floats:
        return expit(_design(z, self.terms) @ self.coef)

    @property
    def owner(self) -> Ints:
        """Each coefficient's term, counted from 1."""
        widths = [math.prod(map(len, term)) for term in self.terms]
        return np.repeat(np.arange(len(widths) + 1), [1, *widths])

    def adding(self, terms: list[Term]) -> "Surface":
        wider = Surface(
            self.terms + terms, np.append(self.variances, np.ones(len(terms))), self.coef
        )
        return wider._replace(coef=np.pad(self.coef, (0, len(wider.owner) - len(self.coef))))


def _climb(surface: Surface, x: Floats, target: Target, tune: bool) -> Surface:
    """Fisher scoring. With `tune`, each step is followed by MacKay's update of the variances."""
    design, owner, coef = _design(x, surface.terms), surface.owner, surface.coef
    variances = np.append(25.0, surface.variances)
    loglik, score, fisher = target.expand(design @ coef)
    for _ in range(25):
        precision = 1 / variances[owner]
        covariance = np.linalg.inv((design.T * fisher) @ design + np.diag(precision))
        gradient = score @ design - precision * coef
        step, start = covariance @ gradient, loglik - precision @ coef**2 / 2
        for fraction in 0.5 ** np.arange(12):
            trial = coef + fraction * step
            loglik, score, fisher = target.expand(design @ trial)
            if loglik - precision @ trial**2 / 2 >= start:
                break
        coef, settled = trial, gradient @ step < (1e-2 if tune else 1e-5)
        if tune:
            used = np.bincount(owner, 1 - precision * covariance.diagonal())
            tuned = np.bincount(owner, coef**2) / np.maximum(used, 1e-12)
            tuned = np.clip(tuned, 1e-8, _LARGEST_VARIANCE)
            settled &= (used * np.log(tuned / variances) ** 2)[1:].sum() < 1e-2
            variances[1:] = tuned[1:]
        if settled:
            break
    kept = np.append(True, used[1:] > _VANISHED) if tune else np.ones(len(variances), bool)
    terms = [term for term, keep in zip(surface.terms, kept[1:], strict=True) if keep]
    return Surface(terms, variances[kept][1:], coef[kept[owner]])


class Splines(NamedTuple):
    """The learner. Its inputs come from `Basis`."""

    blocks: list[list[Ints]]
    interactions: bool

    def fit(self, x: Floats, target: Target, seed: int, previous: Surface | None) -> Surface:
        if previous is not None:
            return _climb(previous, x, target, tune=False)
        mains: list[Term] = [(block,) for column in self.blocks for block in column]
        level = _climb(Surface([], np.empty(0), np.zeros(1)), x, target, tune=False)
        surface = _climb(level.adding(mains), x, target, tune=True)
        taken: list[tuple[int, int]] = []
        for _ in range(PASSES * self.interactions):
            pairs = self._promising(surface, x, target, taken)
            if not taken:  # main effects can mimic a strong interaction well enough to hide it
                pairs += self._promising(level, x, target, pairs)
            if not pairs:
                break
            taken += pairs
            # A main effect that had vanished may matter beside the interaction.
            present = {term[0][0] for term in surface.terms if len(term) == 1}
            involved = [block for j in sorted({*np.ravel(pairs)}) for block in self.blocks[j]]
            terms: list[Term] = [(block,) for block in involved if block[0] not in present]
            terms += [(a, b) for j, k in pairs for a in self._paired(j) for b in self._paired(k)]
            surface = _climb(surface.adding(terms), x, target, tune=True)
        return surface

    def _paired(self, j: int) -> list[Ints]:
        line, *curves = self.blocks[j]
        return [line, *(block[:PAIRED_CURVES] for block in curves)]

    def _promising(
        self, surface: Surface, x: Floats, target: Target, taken: list[tuple[int, int]]
    ) -> list[tuple[int, int]]:
        """Pairs of columns for which a product has a larger score statistic than chance gives."""
        _, score, fisher = target.expand(_design(x, surface.terms) @ surface.coef)
        positions = [np.concatenate(self._paired(j)) for j in range(len(self.blocks))]
        starts = np.cumsum([0, *map(len, positions)])[:-1]
        x = x[:, np.concatenate(positions)]
        statistic = ((x.T * score) @ x) ** 2 / ((x.T**2 * fisher) @ x**2 + 1e-9)
        best = np.triu(np.maximum.reduceat(np.maximum.reduceat(statistic, starts), starts, 1), 1)
        for pair in taken:
            best[pair] = 0.0
        leading = np.argsort(-best, axis=None, kind="stable")[:PAIRS_PER_PASS]
        chance = 2 * math.log(statistic.size)
        return [divmod(k, len(best)) for k in leading.tolist() if best.flat[k] > chance]
