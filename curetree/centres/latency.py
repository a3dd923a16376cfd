"""A latency together with the centres' random effects in both parts."""

import dataclasses
import math
from typing import NamedTuple, NoReturn, Self

import numpy as np
from scipy.special import expit

from _modelkit.numerics.compiled import Bools, Floats, Ints, floats
from _modelkit.survival.followup import FollowUp
from curetree.centres.information import Expansion, Slopes, expand_centres
from curetree.centres.laws import LINK_LAWS, TIME_LAWS, Law, Shifts, normal_grid
from curetree.centres.nodes import Posterior, Terms, integrate
from curetree.latency.parametric import Parametric
from curetree.likelihood.information import FLAT
from curetree.likelihood.parts import CureFit, Incidence, Integrated, Latency, Profiled
from curetree.likelihood.row import EStep

LARGEST_SD = 12.0  # on columns of unit size. A climb beyond it is heading for infinity.
_LEAST_DAMPING = 1e-3  # A zero variance leaves Γ free to turn.


class Effects(NamedTuple):
    """What is known of each centre's α. A centre that a fold left out has no known effects."""

    modes: Floats
    is_known: Bools
    # Only for a final fit: the root of the covariance given the parameters, then what the
    # baseline's smooth changes add to it; and the slopes in the parameters.
    roots: Floats | None = None
    following: Floats | None = None


class Integrals(NamedTuple):
    posterior: Posterior
    slopes: Slopes


@dataclasses.dataclass(frozen=True, eq=False)
class Centred(Integrated):
    """The centres' effects are Γα. Each parameter of Γ moves it along one entry of `basis`."""

    inner: Latency
    kinds: tuple[str, str]  # of the incidence and the latency
    split: int  # the incidence's effects lead
    gamma: Floats
    basis: Floats  # orthonormal
    points: tuple[int, ...]  # of the rule, along each effect
    effects: Effects
    terms: Terms | None = None
    integrals: Integrals | None = None

    def but(self, **changes: object) -> Self:
        return dataclasses.replace(self, **{"integrals": None, **changes})  # type: ignore[arg-type]

    def around(self, inner: Latency) -> Self:
        return self.but(inner=inner)

    def held(self) -> Self:
        return self.but(basis=self.basis[:0], integrals=self.integrals)

    @property
    def laws(self) -> tuple[Law, Law]:
        return LINK_LAWS[self.kinds[0]], TIME_LAWS[self.kinds[1]]

    @property
    def params(self) -> Floats:
        return np.append(self.inner.params, np.tensordot(self.basis, self.gamma))

    @property
    def sds(self) -> Floats:
        return np.linalg.norm(self.gamma, axis=1)

    @property
    def cumhaz(self) -> Floats:
        return self.inner.cumhaz

    @property
    def entry_cumhaz(self) -> Floats:
        return self.inner.entry_cumhaz

    @property
    def log_hazard(self) -> Floats:
        return self.inner.log_hazard

    def update(self, rows: FollowUp, uncured: Floats) -> Self:
        """A start, which leaves the effects out."""
        return self.around(self.inner.update(rows, uncured))

    def at(self, params: Floats) -> Self:
        size = len(self.inner.params)
        change = np.tensordot((params - self.params)[size:], self.basis, 1)
        return self.but(inner=self.inner.at(params[:size]), gamma=self.gamma + change)

    def profile(self, *_: object) -> NoReturn:
        raise TypeError("Integrated effects are expanded as a whole.")

    def predict(self, x: Floats, times: Floats) -> Floats:
        """In a centre whose effects are zero."""
        return self.inner.predict(x, times)

    def without_rows(self) -> Self:
        return self.but(inner=self.inner.without_rows(), terms=None)

    def anonymous(self) -> Self:
        """For which every centre is new."""
        return self.but(effects=Effects(self.gamma[:0], np.zeros(0, dtype=bool)))

    def _on_rows(self) -> tuple[Terms, Integrals]:
        assert self.terms is not None and self.integrals is not None
        return self.terms, self.integrals

    def _predictor(self, inner: Latency) -> Floats:
        assert self.terms is not None
        cumhaz = inner.cumhaz
        if len(self.terms.place) > len(cumhaz):
            cumhaz = np.append(cumhaz, inner.entry_cumhaz)
        return self.laws[1].predictor(cumhaz[self.terms.place])

    def joined(self, rows: FollowUp, incidence: Incidence) -> CureFit:
        terms, (link, law), n = self.terms, self.laws, len(rows.time)
        assert terms is not None
        log_odds, posterior = incidence.log_odds, None
        predictors = floats([link.of_log_odds(log_odds)[terms.row], self._predictor(self.inner)])
        # An event whose hazard underflows has lost its predictor.
        is_sound = self.inner.cumhaz[rows.event > 0].min() > 1e-290
        if is_sound and not math.isnan(predictors.sum()) and self.sds.max() <= LARGEST_SD:
            rule = self.gamma, self.points, self.effects.modes
            posterior = integrate(terms, (link.code, law.code), predictors, *rule)
        prior = expit(log_odds)
        if posterior is None:
            return CureFit(
                incidence, self.but(), EStep(prior, prior, prior, prior, 0 * prior, -np.inf)
            )
        slopes = Slopes.of(terms, link, law, posterior, n, rows.entry is not None)
        events = np.flatnonzero(terms.event)
        rest = self.inner.log_hazard[terms.row[events]] - law.standard(predictors[1, events])[1]
        loglik = float(terms.repeats @ posterior.values + terms.counted[events] @ rest)
        uncured = floats(np.bincount(terms.place, posterior.means[5], n)[:n]).clip(max=1.0)
        entered = uncured - slopes.residual / rows.weight
        # A tree grows on rows that have these chances at exit and at entry, and so the true score.
        failed, missed = (1 - _odds(chance) / _odds(prior) for chance in (uncured, entered))
        step = EStep(uncured, prior, entered, np.where(rows.event, 1.0, failed), missed, loglik)
        effects = Effects(posterior.modes, terms.repeats > 0)
        return CureFit(
            incidence, self.but(effects=effects, integrals=Integrals(posterior, slopes)), step
        )

    @property
    def exposure(self) -> Floats:
        return self._on_rows()[1].slopes.at_exit.uncured

    def expansion(self, jacobian: Floats) -> Expansion | None:
        if self.terms is None or self.integrals is None:
            return None
        link, law = self.laws
        rule = self.terms, (link.code, law.code), self.gamma, self.basis
        # A climb ends on an expansion, which `described` needs again.
        key, memo = jacobian.shape, vars(self).setdefault("_expansions", {})
        if key not in memo:
            memo[key] = expand_centres(
                *rule, *self.integrals, self.inner, self._predictor, jacobian
            )
        return memo[key]

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def expanded(self, jacobian: Floats) -> Profiled | None:
        if (whole := self.expansion(jacobian)) is None:
            return None
        split = jacobian.shape[1] + len(self.inner.params)
        reduced, size = Reduced.of(whole, split), split + len(self.basis)
        score = whole.score @ reduced.steps[:, :size]
        information = reduced.steps[:, :size].T @ whole.information @ reduced.steps[:, :size]
        pull = whole.score @ reduced.steps[:, size:]
        # Levenberg's damping keeps a step of Γ within about 1, and fades at the maximum.
        damping = np.zeros(size)
        damping[split:] = _LEAST_DAMPING + np.linalg.norm(score[split:])

        bend = -np.diag(damping)
        bend[:split, :split] += whole.known.bend

        def move(step: Floats, fraction: float) -> Centred:
            changes = step[size:] if len(step) > size else 0.0
            wide = reduced.steps @ np.append(step[:size], pull + changes)
            modes = self.effects.modes + fraction * whole.following @ wide
            return self.but(
                inner=whole.known.move(wide[: len(whole.known.score)], fraction),
                gamma=self.gamma + fraction * np.tensordot(step[split:size], self.basis, 1),
                effects=self.effects._replace(modes=modes),
            )

        return whole.known._replace(
            score=score,
            information=information + np.diag(damping),
            baseline_decrement=whole.known.baseline_decrement + float(pull @ pull),
            move=move,
            bend=bend,
            exact=whole.known.exact and reduced.is_definite,
            n_changes=len(pull),
        )

    def described(self, jacobian: Floats, curvature: Floats | float) -> tuple[Self, float]:
        """With the errors of its effects; and the log of the share of information that is left.

        That share is a ratio of determinants, for all parameters but Γ. Half its log is what the
        restricted likelihood takes from the full one, in a linear model. `curvature` is the
        incidence's own.
        """
        if (whole := self.expansion(jacobian)) is None:
            return self, math.nan
        posterior, count = self._on_rows()[1].posterior, len(whole.known.score)
        first, split = slice(jacobian.shape[1]), jacobian.shape[1] + len(self.inner.params)
        size = split + len(self.basis)
        following = whole.following @ Reduced.of(whole, split).steps
        spread = (posterior.z.T * posterior.heights[:, None]) @ posterior.z
        values, vectors = np.linalg.eigh(posterior.roots @ spread @ posterior.roots)
        roots = vectors * np.sqrt(values.clip(min=0.0))[:, None], following[..., size:]
        effects = self.effects._replace(
            roots=np.concatenate(roots, axis=2), following=following[..., :size]
        )
        both = np.array([whole.known.information, whole.information[:count, :count]])
        both[:, first, first] += curvature
        values, vectors = np.linalg.eigh(both[0])
        white = vectors[:, values > 1e3 * FLAT] / np.sqrt(values[values > 1e3 * FLAT])
        left = np.abs(np.linalg.eigvalsh(white.T @ both[1] @ white)).clip(min=FLAT)
        return self.but(effects=effects, integrals=self.integrals), float(np.log(left).sum())

    def along(self, step: Floats) -> Self:
        """After a small `step` of both parts' parameters, which the centres' effects follow."""
        moved = self.at(self.params + step[len(step) - len(self.params) :])
        if (following := self.effects.following) is None:
            return moved
        modes = self.effects.modes + following[..., : len(step)] @ step
        return moved.but(effects=self.effects._replace(modes=modes))

    @property
    def scales(self) -> Floats:
        """From each effect on a or u to that on the part's own linear predictor."""
        scales, inner = np.ones(len(self.gamma)), self.inner
        if isinstance(inner, Parametric) and not inner.distribution.proportional:
            scales[self.split :] = -math.exp(inner.params[-1])
        return scales

    def loadings(self, Z: Floats) -> Floats:
        """From α to each row's two shifts: rows by two by effects."""
        first, second = slice(self.split), slice(self.split, None)
        return np.stack([Z[:, part] @ self.gamma[part] for part in (first, second)], axis=1)

    def known(self, centre: Ints) -> Bools:
        """Which rows belong to a centre whose effects are known. A new one has the code −1."""
        is_known = np.append(self.effects.is_known, False)
        return is_known[np.minimum(centre, len(is_known) - 1)]

    def shifts(self, Z: Floats, centre: Ints) -> Shifts:
        loadings, known = self.loadings(Z), self.known(centre)
        mean, covariance = np.zeros((len(Z), 2)), loadings @ loadings.mT
        mean[known] = (loadings[known] @ self.effects.modes[centre[known], :, None])[..., 0]
        covariance[known] = 0.0
        return Shifts(*self.laws, mean, covariance)

    def cure_fraction(self, rows: FollowUp, log_odds: Floats) -> tuple[float, float, Floats]:
        terms, link, first = self.terms, self.laws[0], slice(self.split)
        assert terms is not None
        exits = np.argsort(terms.place)[: len(log_odds)]
        Z, share = terms.Zt[first, exits].T, rows.weight / rows.weight.sum()
        loadings, a = Z @ self.gamma[first], link.of_log_odds(log_odds)
        sd = np.linalg.norm(loadings, axis=1)
        cure, in_a, in_sd = np.zeros((3, len(a)))
        for node, weight in zip(*normal_grid(sd), strict=True):
            rest, density = link.tail(a + sd * node)
            cure += weight * rest
            in_a -= weight * density
            in_sd -= weight * node * density
        fraction = float(share @ cure)
        sums = np.bincount(terms.centre[exits], share * (cure - fraction))
        in_gamma = (Z.T * (share * in_sd / np.where(sd > 0, sd, 1.0))) @ loadings
        slopes = share * in_a * link.stretch(a)[0]
        in_params = np.tensordot(self.basis[:, first], in_gamma)
        return (
            fraction,
            float(sums @ sums),
            np.concatenate((slopes, 0 * self.inner.params, in_params)),
        )


class Reduced(NamedTuple):
    """An expansion's parameters in new ones: the model's, which the smooth changes follow, and
    then the changes by themselves, at unit information."""

    steps: Floats
    is_definite: bool

    @classmethod
    def of(cls, whole: Expansion, split: int) -> Self:
        """The changes begin at `split`."""
        changes = np.arange(split, len(whole.known.score))
        others = np.eye(len(whole.score))[:, np.delete(np.arange(len(whole.score)), changes)]
        values, vectors = np.linalg.eigh(whole.information[np.ix_(changes, changes)])
        root = np.zeros((len(whole.score), len(changes)))
        root[changes] = vectors / np.sqrt(np.abs(values).clip(min=1e-3 * FLAT))
        followed = others - root @ (root.T @ whole.information @ others)
        return cls(np.hstack((followed, root)), bool((values > 0).all()))


def _odds(chance: Floats) -> Floats:
    chance = chance.clip(1e-14, 1 - 1e-14)
    return chance / (1 - chance)
