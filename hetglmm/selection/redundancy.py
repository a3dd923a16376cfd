"""Shrinkage for variables that carry the same signal, as the markers of one subtype do.

Selection keeps a few of them at full size, and a new study in which one fails is predicted badly.
Where the data favour it, their effects get a normal prior instead, which spreads the weight.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from _modelkit.compiled import Bools, Floats, Ints, ints
from hetglmm.selection import criteria
from hetglmm.selection.descent import Descent, admit
from hetglmm.selection.objective import Fit, Objective, evaluate
from hetglmm.selection.problem import Problem

# Each step of the prior's fit is cubic in the number of variables, so only the strongest are used.
_LARGEST_POOL = 200
_FALSE_DISCOVERY_RATE = 0.05
_PRIOR_STEPS, _PRIOR_TOLERANCE = 30, 0.01


class Prior(NamedTuple):
    """A ridge on the penalized fixed effects of a problem that is narrowed to a pool of them."""

    problem: Problem
    ridge: float
    whole: Fit  # with every variable of the pool
    charges: Floats  # for the search, of each column of X; 0 for one that earns it alone

    def ebic(self, fit: Fit) -> float:
        """−2 log of the likelihood with the shrunken effects integrated out, and other charges."""
        problem, state = self.problem, fit.state
        effects, ratios = _spectrum(problem, fit, self.ridge)
        integrated = fit.strength * self.ridge * effects @ effects + np.log1p(ratios).sum()
        # One parameter, the prior's variance, stands in for the effects.
        counted = math.log(problem.data.nobs) * (effects.size - 1)
        return _bich(problem, fit) - counted + float(integrated + self.charges[state.fixed].sum())


def shared_signal(descent: Descent, null: Fit, sparse: Fit, random: float) -> Prior | None:
    """The prior, if the whole pool under it explains the data better than the fit `sparse`.

    The pool holds the variables of `sparse`, and those that would be selected if they stood alone.
    `random` is the λ on the random effects.
    """
    problem = descent.problem
    candidates = (problem.usable & problem.penalized)[: len(problem.data.Xt)]
    chosen = sparse.state.fixed[candidates[sparse.state.fixed]]
    charges = criteria.search_charges(problem) * candidates
    price = math.log(problem.data.nobs) + charges
    alone = _associated(descent, null, price)
    if np.isin(alone, chosen).all():
        return None
    charges[alone] = 0.0
    prior = _pooled(problem, sparse, alone, charges, random)
    # The whole pool involves no choice, while the sparse fit pays for choosing within it.
    size = prior.problem.n_candidates
    rival = _bich(problem, sparse) + charges[chosen].sum() + chosen.size * math.log(size)
    if chosen.size:
        # Nor may the pool win only because a prior suits the chosen effects too.
        few = _pooled(problem, sparse, chosen, charges, random)
        rival = min(rival, few.ebic(few.whole) + 2.0 * math.log(math.comb(size, chosen.size)))
    if prior.ebic(prior.whole) >= rival:
        return None
    # With so many real signals, a lower bar lets in only a small share of false ones.
    searched = np.maximum(problem.screened_from, problem.n_candidates)
    bar = chdtri(1, _FALSE_DISCOVERY_RATE * alone.size / searched)
    likely = np.union1d(alone, _associated(descent, null, bar))
    charges[likely] = 0.0
    return _pooled(problem, prior.whole, likely, charges, random)


def _associated(descent: Descent, null: Fit, price: Floats) -> Ints:
    """The variables that lower the deviance by `price` as the only one added to the fit `null`."""
    problem, profiled = descent.problem, descent.profile(null)
    excess = (profiled.curvature * profiled.free**2 * problem.penalized)[: price.size] - price
    found = np.flatnonzero(excess > 0.0)
    found = found[np.argsort(-excess[found])[:_LARGEST_POOL]]
    # The score test overrates a rare pair, and screening finds the pairs that it overrates most.
    free = Objective(problem, (0.0, 1e50))

    def is_confirmed(j: int) -> bool:
        fit = free.settle(admit(problem, null, np.array([j]))).fit
        return bool(2.0 * (fit.loglik - null.loglik) > price[j])

    return ints([j for j in found if not problem.screened_from[j] or is_confirmed(int(j))])


def _pooled(problem: Problem, start: Fit, others: Ints, charges: Floats, random: float) -> Prior:
    """The prior for the variables of `start` and `others`."""
    usable: Bools = problem.usable & ~problem.penalized
    usable[start.state.fixed] = usable[others] = True
    narrowed = problem._replace(usable=usable)
    start = admit(narrowed, start, np.setdiff1d(others, start.state.fixed))
    return Prior(narrowed, *_fit_prior(narrowed, start, random), charges)


def _fit_prior(problem: Problem, fit: Fit, random: float) -> tuple[float, Fit]:
    """The ridge that maximises the integrated likelihood, by MacKay's iteration, and its fit.

    It is learnt from the whole pool, since the effects that survive selection look too large.
    """
    ridge = 10.0 / problem.data.nobs
    for _ in range(_PRIOR_STEPS):
        fit = Objective(problem, (0.0, random), ridge).settle(fit).fit
        effects, ratios = _spectrum(problem, fit, ridge)
        freedom = float(np.sum(ratios / (1.0 + ratios)))
        updated = freedom / max(fit.strength * float(effects @ effects), 1e-12)
        if abs(updated - ridge) < _PRIOR_TOLERANCE * ridge:
            break
        ridge = min(max(updated, 1e-12), 1e6)
    return ridge, fit


def _spectrum(problem: Problem, fit: Fit, ridge: float) -> tuple[Floats, Floats]:
    """The shrunken effects, and the eigenvalues of their information over the prior's."""
    state = fit.state
    shrunk, size = problem.penalized[state.fixed], state.fixed.size
    information = evaluate(problem, state, fit.modes).information[:size, :size]
    cross = information[np.ix_(~shrunk, shrunk)]
    explained = cross.T @ np.linalg.pinv(information[np.ix_(~shrunk, ~shrunk)]) @ cross
    values = np.linalg.eigvalsh(information[np.ix_(shrunk, shrunk)] - explained)
    return state.coefficients[shrunk], np.maximum(values, 0.0) / (fit.strength * ridge)


def _bich(problem: Problem, fit: Fit) -> float:
    loglik = fit.loglik - problem.data.nobs * math.log(problem.unit)
    return criteria.likelihood_criteria(problem, fit.state, loglik).bich
