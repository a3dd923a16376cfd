"""The results of a mixed model as a record, and the results that a record gives back."""

import functools
import math
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from _modelkit.mixed.estimate import GLMMEstimate
from _modelkit.mixed.integrals import MAX_POINTS, MOST_CHOSEN_NODES, PROPAGATION, QUADRATURE, Rule
from _modelkit.mixed.satterthwaite import Satterthwaite
from _modelkit.numerics.compiled import Floats
from _modelkit.saving.checks import numbers, positions, require
from _modelkit.saving.results import Saved, common_record
from _modelkit.saving.rowless import NO_ROWS
from _modelkit.saving.values import Record
from hetglmm.design.grouping import forgotten_note
from hetglmm.design.model import MixedModel
from hetglmm.inference.containment import Containment, Stratum
from hetglmm.inference.intervals import Spread
from hetglmm.inference.prediction import Effects
from hetglmm.inference.prediction_errors import neighbourhood
from hetglmm.penalized import PenalizedGLMM, shape_of
from hetglmm.results.mixed import MixedResults
from hetglmm.results.penalized import PenalizedGLMMResults
from hetglmm.saving.model import fill_model, groups_record, model_record, refuse_labels_in_terms
from hetglmm.saving.rows import rows_record
from hetglmm.selection.cholesky import Entries
from hetglmm.selection.points import PathPoint, SelectionPath
from hetglmm.unpenalized import GLMM, GLMMResults


def describe(results: MixedResults, rows: bool, group_effects: bool = False) -> Record:
    """All that `restore` needs."""
    model, effects = results.model, results._effects
    factors: list[Record] = []
    n_rows = math.inf if model.endog is None else len(model.endog)  # `nobs` sums the weights
    for grouping, own in zip(model.groupings, effects.by_factor(), strict=True):
        # With a group for each row, the labels and effects are the rows' own.
        is_kept = rows or (group_effects and len(own.modes) < n_rows)
        groups = None
        if is_kept and grouping.is_known:
            groups = groups_record(grouping) | {"effects": own.modes}
        about = {"name": grouping.name, "parts": list(grouping.parts), "n_groups": len(own.modes)}
        factors.append(about | {"groups": groups})
    kept = rows_record(model) if rows else None
    labelled = {part for factor in factors if factor["groups"] for part in factor["parts"]}
    if not rows:
        refuse_labels_in_terms(model, factors, labelled)
    if isinstance(results, PenalizedGLMMResults):
        kind = _penalized_record(results)
    else:
        assert isinstance(results, GLMMResults)
        kind = _unpenalized_record(results, rows)
    common = common_record(results, model_record(model, labelled), kept)
    known = results._labelled_factors
    if lost := [f["name"] for f in factors if f["name"] in known and not f["groups"]]:
        for summary in common["summaries"]:
            summary["notes"] = [*summary["notes"], forgotten_note(lost)]
    return {
        **common,
        **kind,
        "fe_params": effects.beta,
        "loadings": effects.loadings,
        "factors": factors,
        "is_singular": results.is_singular,
        "icc": results.icc,
        "r_squared": results.r_squared,
        "separating": results._separating,
        "selects": results._selects,
        "allows_for_skew": results._allows_for_skew,
        "bootstrap": None if results.replicates is None else _bootstrap_record(results),
    }


def restore(record: Record) -> MixedResults:
    """The results that `describe` was given."""
    return {"glmm": SavedGLMMResults, "penalized": SavedPenalizedResults}[record["kind"]](record)


def _bootstrap_record(results: MixedResults) -> Record:
    return {
        "df": results.bootstrap_df,
        "containment": _containment_record(results._bootstrap_containment),
        "sds": {
            name: {"estimate": s.estimate, "noise": s.noise, "n_groups": s.n_groups, "reml": s.reml}
            for name, s in results._spreads.items()
        },
        "selections": results.selections,
        "selection_frequency": results.selection_frequency,
        "gene_frequency": results.gene_frequency,
    }


def _containment_record(containment: Containment) -> Record:
    strata = [stratum._asdict() for stratum in containment.strata]
    return containment._asdict() | {"strata": strata}


def _read_containment(record: Record, each: Floats) -> Containment:
    """A file without one has the degrees of freedom of `each` column."""
    if (saved := record.get("containment")) is None:
        return Containment.of_each(_estimates(each, None))
    p = len(each)
    strata = [
        Stratum(float(own["df"]), numbers(own["root"], p, None), float(own["n_groups"]))
        for own in saved["strata"]
    ]
    return Containment(strata, numbers(saved["root"], p, None), float(saved["rows_left"]))


class _SavedMixed(Saved, MixedResults):
    def __init__(self, model: MixedModel, record: Record) -> None:
        fill_model(model, record)
        super().__init__(model, record)
        self._effects = _read_effects(model, record)
        self.pairs, self._separating = model.pairs, record["separating"]
        self._is_singular, self._did_select = record["is_singular"], record["selects"]
        self._allows_for_skew = bool(record.get("allows_for_skew"))
        self._icc, self._r_squared = record["icc"], record["r_squared"]
        if (bootstrap := record["bootstrap"]) is not None:
            self.bootstrap_df, self.selections = bootstrap["df"], bootstrap["selections"]
            each = self.bootstrap_df.to_numpy()[: len(self._effects.beta)]
            self._bootstrap_containment = _read_containment(bootstrap, each)
            self.selection_frequency = bootstrap["selection_frequency"]
            self.gene_frequency = bootstrap["gene_frequency"]
            self._spreads = {
                name: Spread(sd["estimate"], sd["noise"], sd["n_groups"], sd["reml"])
                for name, sd in bootstrap["sds"].items()
            }

    @property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """Each group's deviations from the fixed effects, for the factors that were saved."""
        # With none saved this says why, where an empty dict would read as "no groups".
        return self._effects_of(self._labelled_factors) or super().random_effects

    @property
    def is_singular(self) -> bool:
        """Whether the random effects' covariance lies on its boundary."""
        return self._is_singular

    @property
    def icc(self) -> pd.Series:
        """Each factor's share of the variance that the fixed effects leave."""
        return self._icc.copy()

    @property
    def r_squared(self) -> pd.Series:
        """Nakagawa's R²: `marginal` for the fixed effects, and `conditional` for all effects."""
        return self._r_squared.copy()

    @property
    def _selects(self) -> bool:
        return self._did_select


def _read_effects(model: MixedModel, record: Record) -> Effects:
    matrices, modes = model.matrices, []
    for factor, columns in zip(record["factors"], matrices.factor_columns, strict=True):
        shape = factor["n_groups"], columns.stop - columns.start
        groups = factor["groups"]
        # No row can reach these zeros, since the groups' labels are absent too.
        modes.append(np.zeros(shape) if groups is None else _estimates(groups["effects"], *shape))
    return Effects(
        _estimates(record["fe_params"], len(matrices.fixed.about)),
        _estimates(record["loadings"], len(matrices.random.about), None),
        block_diag(*modes) if modes else np.empty((1, 0)),
        record["params"].tolist()[len(record["params"]) - len(matrices.response.family.extras) :],
        tuple(own.shape for own in modes),
    )


_estimates = functools.partial(numbers, finite=False)  # A fit that failed may hold anything.


def _unpenalized_record(results: GLMMResults, rows: bool) -> Record:
    satterthwaite = fixed_covariance = None
    # A linear model needs it only for the tests that refit.
    containment = results._containment if rows or not results.model.family.is_linear else None
    if results.model.family.is_linear and results.replicates is None:
        own = results._satterthwaite
        satterthwaite = {
            "basis": own._fixed_map,
            "cov_fixed": own._cov_beta,
            "cov_variances": own._cov_variances,
            "slopes": own._slopes,
        }
        (places, steps, _), (at, *moved) = neighbourhood(results), results._fixed_covariances
        slopes = np.zeros((len(results.params) - len(at), *at.shape))
        for place, step, after in zip(places, steps, moved, strict=True):
            slopes[place - len(at)] = (after - at) / step
        fixed_covariance = {"value": at, "slopes": slopes}
    return {
        "kind": "glmm",
        "reml": results.reml,
        "n_quad": results.n_quad,
        "integration": results.integration,
        "points": list(results.model.rule.points),
        "chose_points": results._asked["n_quad"] == "auto",
        "extreme_variance": results._estimate.extreme_variance,
        "satterthwaite": satterthwaite,
        "fixed_covariance": fixed_covariance,
        "containment": containment and _containment_record(containment),
    }


def _read_rule(record: Record) -> Rule:
    """A file without `points` has `n_quad` along every effect."""
    if record["n_quad"] == 1:
        return Rule()
    method, rank = record.get("integration", QUADRATURE), len(record["model"]["random"])
    points = tuple(map(int, record.get("points", [record["n_quad"]] * rank)))
    is_grid = (
        method == QUADRATURE
        and max(points) <= MAX_POINTS
        and math.prod(points) <= MOST_CHOSEN_NODES
    )
    require(
        len(points) == rank and min(points) > 0 and (is_grid or method == PROPAGATION), "the nodes"
    )
    return Rule(method, points)


class SavedGLMMResults(_SavedMixed, GLMMResults):
    """`GLMMResults` from a file, or after `remove_data`."""

    def __init__(self, record: Record) -> None:
        model = GLMM.__new__(GLMM)
        model.reml, model.rule = record["reml"], _read_rule(record)
        self.reml, self.n_quad, self.integration = model.reml, model.n_quad, model.rule.method
        n_quad = "auto" if record.get("chose_points") else self.n_quad
        self._asked = {"n_quad": n_quad, "reml": self.reml}
        super().__init__(model, record)
        effects, n_random = self._effects, len(model.matrices.random.about)
        self._estimate = GLMMEstimate(
            params=_estimates(self.params, len(model._parameter_names(model.matrices))),
            beta=effects.beta,
            gamma=_estimates(effects.loadings, n_random, n_random),
            covariance=effects.loadings @ effects.loadings.T,
            extras=np.array(effects.extras),
            effects=effects.modes,
            loglik=self.llf,
            cov_params=None,
            singular=self.is_singular,
            converged=self.converged,
            separating=tuple(map(self.fe_params.index.get_loc, self._separating)),
            extreme_variance=record["extreme_variance"],
            record=NO_ROWS,
            rule=model.rule,
        )
        self._saved_satterthwaite = record["satterthwaite"]
        self._saved_covariance = record["fixed_covariance"]
        # A file without degrees of freedom was saved with z tests.
        p = len(effects.beta)
        self._containment = _read_containment(record, record.get("between_df", np.full(p, np.inf)))

    @property
    def _fixed_covariances(self) -> list[Floats]:
        at, slopes = self._saved_covariance["value"], self._saved_covariance["slopes"]
        places, steps, _ = neighbourhood(self)
        return [
            at,
            *(at + step * slopes[k - len(at)] for k, step in zip(places, steps, strict=True)),
        ]

    @functools.cached_property
    def _satterthwaite(self) -> Satterthwaite:
        own, saved = Satterthwaite.__new__(Satterthwaite), self._saved_satterthwaite
        own._fixed_map, own._cov_beta = saved["basis"], saved["cov_fixed"]
        own._cov_variances, own._slopes = saved["cov_variances"], saved["slopes"]
        return own


def _penalized_record(results: PenalizedGLMMResults) -> Record:
    model, shape, entries = results.model, results.model._shape, results.model._entries
    return {
        "kind": "penalized",
        "penalty": model.penalty,
        "fitted_penalty": results.penalty,
        "l1_ratio": shape.l1_ratio,
        "concavity": shape.concavity if math.isfinite(shape.concavity) else None,
        "cov": model.cov,
        "unpenalized": list(model.unpenalized),
        "criterion": results.criterion,
        "method": results.method,
        "seed": results._seed,
        "tuned": results._given_lam is None,
        "lam": list(results.lam),
        "ebic": results.ebic,
        "icq": results.icq,
        "sds": results._point.sds,
        "rank": results.n_factors,
        "rank_limit": results._point.factors,
        "cholesky_entries": None if entries is None else np.array(entries),
        "selected": results.selected,
        "selected_random": results.selected_random,
        "path": results.path,
    }


class SavedPenalizedResults(_SavedMixed, PenalizedGLMMResults):
    """`PenalizedGLMMResults` from a file, or after `remove_data`."""

    def __init__(self, record: Record) -> None:
        model = PenalizedGLMM.__new__(PenalizedGLMM)
        model._shape = shape_of(record["penalty"], record["l1_ratio"], record["concavity"])
        model.penalty, model.cov = record["penalty"], record["cov"]
        model.unpenalized = tuple(record["unpenalized"])
        super().__init__(model, record)
        effects, n_random = self._effects, len(model.matrices.random.about)
        if (entries := record["cholesky_entries"]) is not None:
            model._entries = Entries(*positions(entries, n_random, 2, None))
        self.criterion, self.method = record["criterion"], record["method"]
        self._seed, self._was_tuned = record["seed"], record["tuned"]
        self.lam = tuple(record["lam"])
        self.penalty = str(record.get("fitted_penalty", model.penalty))
        self.ebic, self.icq, self.path = record["ebic"], record["icq"], record["path"]
        self.n_factors = record["rank"]
        self._selected = record["selected"], record["selected_random"]
        of_the_solver: dict[str, Any] = dict.fromkeys(PathPoint._fields, NO_ROWS)
        self._point = PathPoint(**of_the_solver)._replace(
            lam=self.lam,
            beta=effects.beta,
            sds=_estimates(record["sds"], n_random),
            loadings=effects.loadings,
            n_params=self.n_params,
            factors=record["rank_limit"],
        )

    @property
    def selected(self) -> list[str]:
        """The fixed effects that were kept, without the intercept."""
        return list(self._selected[0])

    @property
    def selected_random(self) -> list[str]:
        """The columns whose effect varies between groups, without the intercept."""
        return list(self._selected[1])

    @property
    def _given_lam(self) -> tuple[float, float] | None:
        return None if self._was_tuned else self.lam

    @functools.cached_property
    def _path(self) -> SelectionPath:  # type: ignore[override]
        """The solver's states are not saved, so the path is fitted again from the rows."""
        return self.model._path(self.model.matrices, self._given_lam, self._seed)
