"""Mixed models side by side."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from _modelkit.design.grouping import is_nested
from _modelkit.design.matrix import INTERCEPT
from _modelkit.design.model import needed
from _modelkit.mixed.choice import best_method
from _modelkit.mixed.covariance import block_slices
from _modelkit.mixed.integrals import PROPAGATION, QUADRATURE, Rule
from _modelkit.numerics.compiled import Floats, Ints
from _modelkit.results.comparison import check_same_rows, comparison_table, spans
from hetglmm.design.counts import beside_baseline
from hetglmm.design.matrices import Matrices
from hetglmm.design.sides import BARS
from hetglmm.design.specification import Specification
from hetglmm.inference.repeated import RepeatedFit
from hetglmm.results import residual_nesting
from hetglmm.results.mixed import MixedResults
from hetglmm.results.unpenalized import GLMMResults


def compare(*results: MixedResults) -> pd.DataFrame:
    """Information criteria, and a likelihood-ratio test of each fit against the one before it.

    A test needs two nested fits without penalties or screening. Any other pair gets a `note`
    instead. A test of a variance allows for the boundary at zero, and one of fixed effects for how
    few groups or rows they are learned from. REML fits are refitted by maximum likelihood unless
    all are by REML with the same fixed effects, and fits by different integrals by the same one.

    Parameters
    ----------
    *results : GLMMResults or PenalizedGLMMResults
        Two or more fits to the same rows and response.

    Returns
    -------
    pandas.DataFrame
        By formula: `method`, `n_params`, `llf`, `aic`, `bic`, `chi2`, `df`, `pvalue` and `note`.
    """
    if len(results) < 2 or not all(isinstance(fit, MixedResults) for fit in results):
        raise TypeError("compare takes two or more fitted mixed models: compare(first, second).")
    for fit in results[1:]:
        _check_rows(results[0], fit)
    restricted = _share_a_restricted_likelihood(results)
    fits = [f.model.fit(reml=False) if f.model.reml and not restricted else f for f in results]
    fits = _by_one_integral(fits)
    table = comparison_table(fits, _objection, _added_variances, _units)
    table.insert(0, "method", list(map(_method, results, fits)))
    terms = [_beside_formula(fit.record.spec) for fit in fits]
    table.index = (table.index + pd.Index(terms)).rename(table.index.name)
    return table


def _beside_formula(spec: Specification) -> str:
    """What else tells a model from another."""
    parts = [str(spec.residual.term)] if spec.residual else []
    for name, bar in BARS.items():
        terms = [column.term.partition(":")[2] for column in spec.sides if column.bar == bar]
        shown = [term for term in dict.fromkeys(terms) if term != INTERCEPT]
        parts += [f"{name} ~ {' + '.join(shown) or 1}"] * bool(terms)
    return "".join(f", {part}" for part in parts)


def _by_one_integral(fits: list[MixedResults]) -> list[MixedResults]:
    """Fits that chose their own integral, refitted by the one that any of the others needs.

    An approximation that leaves the estimates alone may still be far off in the log-likelihood.
    """
    mixed = [
        f for f in fits if isinstance(f, GLMMResults) and f.record.spec.groupings and f.converged
    ]
    mixed = [fit for fit in mixed if not fit.model.family.plain.is_linear]
    rules = [(needed(fit.record.rows).engine_data.levels, fit.model.rule) for fit in mixed]
    if all(rule == Rule() for _, rule in rules) or not any(
        fit.record.chose_its_rule for fit in mixed
    ):
        return fits
    methods = {
        best_method(levels, None if rule == Rule() else rule, fit.model.family)
        for (levels, rule), fit in zip(rules, mixed, strict=True)
    }
    method = PROPAGATION if PROPAGATION in methods else QUADRATURE
    stale = [f for f in mixed if f.model.rule.method != method or not f.record.chose_its_rule]
    return [fit.model.fit(Rule(method)) if fit in stale else fit for fit in fits]


def _method(given: MixedResults, used: MixedResults) -> str:
    if not isinstance(used, GLMMResults):
        return "penalized"
    if used is given:
        return "REML" if used.reml else "ML"
    return "refitted by " + ("ML" if given.model.reml else used.integration)


def _outcomes(fit: MixedResults) -> pd.DataFrame:
    """Each row's label, response and frequency, in an order of their own."""
    matrices = fit.model.matrices
    columns = {
        "label": pd.util.hash_pandas_object(fit.record.index).to_numpy(),
        "y": matrices.response.y,
        "frequency": matrices.frequencies,
        # A Gaussian or gamma model's weights are part of the model, and the others' of the data.
        "trials": (matrices.response.trials > 0) * 1.0
        if fit.model.family.plain.is_scaled
        else matrices.response.trials,
    }
    if times := matrices.response.times:
        columns |= {"stop": times.stop, "start": 0.0 if times.start is None else times.start}
    return pd.DataFrame(columns).sort_values(list(columns))


def _aligned(fit: MixedResults) -> Matrices:
    return fit.model.matrices.take(_outcomes(fit).index.to_numpy())


def _beside_baseline(matrices: Matrices, columns: Floats) -> Floats:
    fixed = matrices.fixed._replace(values=columns)
    return beside_baseline(dataclasses.replace(matrices, fixed=fixed))


def _check_rows(one: MixedResults, other: MixedResults) -> None:
    first, second = _outcomes(one), _outcomes(other)
    check_same_rows(first["label"], second["label"])
    if one.model.family.is_discrete != other.model.family.is_discrete:
        raise ValueError(
            f"A {one.model.family.name} and a {other.model.family.name} likelihood cannot be "
            "compared, since one holds densities and the other probabilities."
        )
    if not np.array_equal(first, second):
        raise ValueError(
            "The fits have different responses or weights, so their likelihoods cannot be "
            "compared. Give them the same left side, untransformed, and the same weights."
        )
    a, b = (fit.model.matrices.response.times for fit in (one, other))
    if a and b:
        strata = a.stratum[first.index], b.stratum[second.index]
        if a.ties != b.ties or not (is_nested(*strata) and is_nested(*strata[::-1])):
            raise ValueError(
                "The fits have different strata or rules for ties, so their partial likelihoods "
                "cannot be compared. To judge a stratum, use check_ph() on it as a term."
            )


def _share_a_restricted_likelihood(fits: Sequence[MixedResults]) -> bool:
    """It changes with the units of a fixed column, so the same span is not enough."""
    if not all(fit.model.reml for fit in fits):
        return False
    first, *others = map(_aligned, fits)
    return all(
        np.array_equal(first.offset, other.offset) and _fixed_set(first) == _fixed_set(other)
        for other in others
    )


def _fixed_set(matrices: Matrices) -> set[bytes]:
    return {column.tobytes() for column in matrices.fixed.values.T}


def _objection(smaller: MixedResults, larger: MixedResults) -> str | None:
    if not (isinstance(smaller, GLMMResults) and isinstance(larger, GLMMResults)):
        return "a fit is penalized"
    if smaller.record.selects or larger.record.selects:
        return "the response chose the pairs"
    small, large = _aligned(smaller), _aligned(larger)
    families = small.response.family.plain, large.response.family.plain
    nested = (
        families[1].includes(families[0])
        and all(map(spans, _side_columns(large), _side_columns(small)))
        and np.array_equal(small.response.trials, large.response.trials)
        and spans(
            beside_baseline(large),
            _beside_baseline(small, np.c_[small.fixed.values, small.offset - large.offset]),
        )
        and residual_nesting.holds_residuals(small, large)
        and _added_effects(small, large) is not None
    )
    if not nested:
        return "not nested"
    # At the end of its range a part has no effect, so nothing is known of its other coefficients.
    if any(
        not a.size and b.shape[1] > 1
        for a, b in zip(*map(_side_columns, (small, large)), strict=True)
    ):
        return "compare with '~ 1' in the added part first"
    are_fixed = not (smaller.record.chose_its_rule or larger.record.chose_its_rule)
    if are_fixed and smaller.record.spec.groupings and smaller.n_quad != larger.n_quad:
        return "n_quad differs"
    return None


def _side_columns(matrices: Matrices) -> list[Floats]:
    """Those of the zero inflation and of the dispersion, which may be one for all rows."""
    bars = np.array([column.bar for column in matrices.sides.about] if matrices.sides else [])
    zeros, dispersion = (matrices.W[:, bars == bar] for bar in BARS.values())
    if not dispersion.size and matrices.response.family.plain.dispersion:
        dispersion = np.ones((len(zeros), 1))
    return [zeros, dispersion]


def _units(smaller: MixedResults, larger: MixedResults) -> tuple[float, float]:
    """The groups or rows that the added fixed effects are learned from, and what they leave."""
    small, large = _aligned(smaller), _aligned(larger)
    X, held = beside_baseline(large), beside_baseline(small)
    if spans(held, X):
        return np.inf, np.inf
    assert isinstance(larger, GLMMResults)
    norms = np.linalg.norm(X, axis=0)
    # The contrasts that are zero in the smaller model.
    axes = np.linalg.qr(np.linalg.lstsq(X / norms, held)[0], "complete")[0]
    contrasts = axes[:, held.shape[1] :].T * norms
    if isinstance(larger.record, RepeatedFit):
        return residual_nesting.units(larger.record, contrasts)
    return larger.record.containment.units(contrasts)


def _added_variances(smaller: MixedResults, larger: MixedResults) -> int:
    """How many variances of the larger model, or chances of extra zeros, are 0 in the smaller."""
    small, large = _aligned(smaller), _aligned(larger)
    pairs = zip(_side_columns(small), _side_columns(large), strict=True)
    return (_added_effects(small, large) or 0) + sum(bool(b.size) and not a.size for a, b in pairs)


def _added_effects(small: Matrices, large: Matrices) -> int | None:
    """How many more random effects `large` has, or None if it lacks some of `small`'s."""
    hosts, small = _blocks(large), residual_nesting.beside_residuals(small, large)
    for codes, Z in _blocks(small):
        if not any(
            is_nested(codes, others) and is_nested(others, codes) and spans(host, Z)
            for others, host in hosts
        ):
            return None
    return max(len(large.random.about) - len(small.random.about), 0)


def _blocks(matrices: Matrices) -> list[tuple[Ints, Floats]]:
    """Each run of correlated columns, with the groups over which it varies."""
    return [
        (own.groups, own.random.values[:, block])
        for own in matrices.by_factor()
        for block in block_slices(own.blocks)
    ]
