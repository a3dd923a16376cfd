"""The results of a cure model as a record, and the results that a record gives back."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import block_diag
from scipy.special import ndtri

from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.resampling import t_multiplier
from _modelkit.saving.checks import numbers
from _modelkit.saving.results import Saved, common_record
from _modelkit.saving.rowless import NO_ROWS
from _modelkit.saving.values import Record
from curetree.fitting.problem import Problem, Solution
from curetree.incidence.learned import Learned
from curetree.incidence.tree.rules import Branch, Tree
from curetree.inference import intervals
from curetree.inference.prediction import Query
from curetree.inference.sensitivity import Sensitivity
from curetree.likelihood.em import Estimate, evaluate
from curetree.likelihood.parts import CureFit, Incidence, Latency, Parts
from curetree.likelihood.sparsity import PenaltyPath
from curetree.likelihood.uncertainty import Spread
from curetree.results.cure import MixtureCureResults
from curetree.saving import parts
from curetree.saving.model import model_record, read_model, rows_record
from curetree.saving.predictors import Describer


def describe(results: MixtureCureResults, rows: bool) -> Record:
    """All that `restore` needs."""
    model, problem, fit = results.model, results._problem, results._fit
    z = None if problem.z is NO_ROWS else problem.z
    if z is not None and not rows:
        _refuse_patients_as_strata(problem)
    describer = Describer(model.choices[0].kind == "nn", rows, z)

    def parts_record(one: CureFit | Parts) -> Record:
        incidence = parts.incidence_record(one.incidence, describer)
        latency = parts.latency_record(one.latency, rounded=z is not None and not rows)
        return {"incidence": incidence, "latency": latency}

    kept = None
    if rows:
        log_odds = np.empty(len(problem.frame))
        log_odds[problem.rows.source] = fit.incidence.log_odds
        kept = rows_record(model) | {"log_odds": log_odds}
    return {
        **common_record(results, model_record(model), kept),
        "fit": parts_record(fit),
        "refits": list(map(parts_record, results._refits)),
        "sensitivity": _sensitivity_record(results._sensitivity, parts_record),
        "widened": getattr(results, "_widened", False),
        "covariance_root": results._spread.root,
        "flat_directions": results._spread.flat,
        "tail": results.tail,
        "cure_fraction": results.cure_fraction,
        "cure_fraction_se": results.cure_fraction_se,
        "icq": results.icq,
        "unsettled": results.unsettled,
        "tree": None if results.tree is None else _tree_record(results.tree),
        "path": None if results._path is None else _path_record(results._path),
    }


def _refuse_patients_as_strata(problem: Problem) -> None:
    if (strata := problem.latency.columns.strata) is None:
        return
    sizes = np.bincount(strata.codes[problem.rows.source], problem.rows.weight)
    if len(sizes) > 20 and np.median(sizes) <= 3:
        raise ValueError(
            f"strata({strata.name}) has {len(sizes):,} strata of a few rows each, so their labels "
            "and baselines would show single patients, and the results cannot do without rows. Use "
            "save(path, rows=True), or share summary_frame() instead."
        )


def restore(record: Record) -> MixtureCureResults:
    """The results that `describe` was given."""
    return SavedCureResults(record)


class SavedCureResults(Saved, MixtureCureResults):
    """`MixtureCureResults` from a file, or after `remove_data`."""

    def __init__(self, record: Record) -> None:
        model = read_model(record["model"], record["rows"])
        super().__init__(model, record)
        self._problem = problem = model.problem
        names = model.data.param_names = list(self.params.index)
        self._fit = _read_fit(record["fit"], problem, record["rows"])
        self._refits = [_read_parts(refit, problem) for refit in record["refits"]]
        self._is_learned = isinstance(self._fit.incidence, Learned)
        self._units = _units(problem, self._fit)
        self._spread = Spread(
            numbers(record["covariance_root"], len(self._units), None, finite=False),
            numbers(record["flat_directions"], len(self._units), None),
        )
        self._sensitivity = _read_sensitivity(record, problem, self._fit)
        self._widened = record.get("widened", not problem.incidence.is_regression)
        self._path = None if record["path"] is None else _read_path(record["path"], self._spread)
        self.tree = None if record["tree"] is None else _read_tree(record["tree"])
        self.tail, self.unsettled, self._icq = record["tail"], record["unsettled"], record["icq"]
        self.cure_fraction = record["cure_fraction"]
        self.cure_fraction_se = record["cure_fraction_se"]
        if self._has_rows:
            of_the_solver: dict[str, Any] = dict.fromkeys(Estimate._fields, NO_ROWS)
            estimate = Estimate(**of_the_solver)._replace(fit=self._fit)
            model._solution = Solution(estimate, names, self._units, self.tree)

    @property
    def icq(self) -> float:
        """−2Q + log(n) · parameters, where Q is EM's expected complete-data log-likelihood."""
        return self._icq

    def _for_flexible(self, query: Query, own: intervals.Errors) -> intervals.Errors:
        """Format 1 had only wider limits than the percentiles, and only after a bootstrap."""
        if not self._widened:
            return super()._for_flexible(query, own)
        if not self._refits:
            return own
        predicted = query.answer(query.ingredients(self._fit))

        def limits(alpha: float) -> Floats:
            margin = t_multiplier(len(self._refits), alpha) * own.se
            margin += ndtri(alpha / 2) ** 2 / self.nobs * (own.se > 0)
            ends = np.sort([*own.limits(alpha), predicted - margin, predicted + margin], axis=0)
            return ends[[0, -1]].clip(0.0, np.inf if query.which == "cumhaz" else 1.0)

        return own._replace(limits=limits)

    def _student_limits(self, alpha: float) -> pd.DataFrame:
        """Format 1 had Student's limits after a bootstrap too, though its tests were z tests."""
        margin = t_multiplier(len(self._refits) or np.inf, alpha) * self.bse.mask(self._untested)
        return pd.DataFrame({0: self.params - margin, 1: self.params + margin})

    def _under_power_tail(self, query: Query) -> intervals.Errors | None:
        return super()._under_power_tail(query) if self._has_rows else None


def _read_parts(record: Record, problem: Problem) -> Parts:
    nobody = np.empty((0, len(problem.incidence.columns.names)))
    return Parts(
        parts.read_incidence(record["incidence"], nobody), parts.read_latency(record["latency"])
    )


def _read_fit(record: Record, problem: Problem, saved_rows: Record | None) -> CureFit:
    if saved_rows is None:
        return CureFit(*_read_parts(record, problem), NO_ROWS)
    order = problem.rows.source
    log_odds = numbers(saved_rows["log_odds"], len(order))[order]
    incidence = parts.read_incidence(record["incidence"], problem.z[order], log_odds)
    return _on_rows(problem, incidence, parts.read_latency(record["latency"]))


def _on_rows(problem: Problem, incidence: Incidence, latency: Latency) -> CureFit:
    rows, ties = problem.rows, getattr(problem.latency, "ties", "breslow")
    return evaluate(rows, incidence, parts.with_rows(latency, rows, problem.x[rows.source], ties))


def _sensitivity_record(
    sensitivity: Sensitivity | None, parts_record: Callable[[CureFit | Parts], Record]
) -> Record | None:
    return sensitivity and {
        "z": sensitivity.z,
        "level": sensitivity.level,
        "level_error": sensitivity.level_error,
        "params": sensitivity.params,
        "covariance_roots": sensitivity.roots,
        "fits": list(map(parts_record, sensitivity.parts)),
        "typical": parts_record(sensitivity.typical),
        "summit": parts_record(sensitivity.summit),
        "typical_root": sensitivity.spread.root,
        "alone": sensitivity.alone,
        "is_profile": sensitivity.is_profile,
    }


def _read_sensitivity(whole: Record, problem: Problem, fit: CureFit) -> Sensitivity | None:
    if (record := whole.get("sensitivity")) is None:
        return None

    def read_parts(one: Record) -> Parts:
        nobody = np.empty((0, len(problem.incidence.columns.names)))
        incidence = parts.read_varied(one["incidence"], nobody, fit.incidence.without_rows())
        return Parts(incidence, parts.read_latency(one["latency"]))

    def read_fit(one: Record) -> CureFit:
        if whole["rows"] is None:
            return CureFit(*read_parts(one), NO_ROWS)
        z = problem.z[problem.rows.source]
        incidence = parts.read_varied(one["incidence"], z, fit.incidence)
        return _on_rows(problem, incidence, parts.read_latency(one["latency"]))

    fits, typical = list(map(read_parts, record["fits"])), read_fit(record["typical"])
    count, size = len(fits), len(fit.params)
    root = numbers(record["typical_root"], len(typical.params), None)
    return Sensitivity(
        numbers(record["z"], count),
        numbers(record["level"], count),
        numbers(record["level_error"], count),
        numbers(record["params"], count, size),
        numbers(record["covariance_roots"], count, size, None),
        fits,
        typical,
        read_fit(record["summit"]),
        Spread(root, root[:, :0]),
        record["alone"],
        record["is_profile"],
    )


def _units(problem: Problem, fit: CureFit) -> Floats:
    if problem.incidence.is_regression:
        own = problem.incidence.report(fit.incidence, problem.rows)[1]
    else:
        own = np.eye(len(fit.incidence.params))
    return block_diag(own, problem.latency.to_data_units)


def _tree_record(tree: Tree) -> Record:
    branches = [
        {
            "node": branch.node,
            "depth": branch.depth,
            "condition": branch.condition,
            "rule": branch.rule,
            "blend": branch.blend,
            "size": branch.size,
            "cure_rate": branch.cure,
            "cure_limit": branch.limit,
            "within": list(branch.within),
        }
        for branch in tree.branches
    ]
    return {"branches": branches, "params": list(tree.param_names), "is_typical": tree.is_typical}


def _read_tree(record: Record) -> Tree:
    branches = [
        Branch(
            node=one["node"],
            depth=one["depth"],
            condition=one["condition"],
            rule=one["rule"],
            blend=one["blend"],
            size=one["size"],
            cure=one["cure_rate"],
            limit=one["cure_limit"],
            within=tuple(one["within"]),
        )
        for one in record["branches"]
    ]
    return Tree(tuple(branches), tuple(record["params"]), record["is_typical"])


def _path_record(path: PenaltyPath) -> Record:
    return {
        "lam": path.lams,
        "sizes": path.sizes,
        "llf": path.loglik,
        "ebic": path.bic,
        "converged": path.converged,
        "coef": path.params,
        "chosen": path.best,
        "penalized": path.penalized,
        "dropped": path.dropped,
        "cut_short": path.cut_short,
    }


def _read_path(record: Record, spread: Spread) -> PenaltyPath:
    return PenaltyPath(
        lams=record["lam"],
        sizes=record["sizes"],
        loglik=record["llf"],
        bic=record["ebic"],
        converged=record["converged"],
        params=record["coef"],
        best=record["chosen"],
        penalized=record["penalized"],
        dropped=record["dropped"],
        cut_short=record["cut_short"],
        flat=spread.flat,
    )
