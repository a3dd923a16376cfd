"""The results of a cure model as a record, and the results that a record gives back."""

from typing import Any

import numpy as np
from scipy.linalg import block_diag

from _modelkit.compiled import Floats
from _modelkit.saving.checks import numbers
from _modelkit.saving.results import Saved, common_record
from _modelkit.saving.rowless import NO_ROWS
from _modelkit.saving.values import Record
from curetree.prediction import Parts
from curetree.problem import Problem, Solution
from curetree.results import MixtureCureResults
from curetree.saving import parts
from curetree.saving.model import model_record, read_model, rows_record
from curetree.saving.predictors import Describer
from curetree.solver.em import Estimate, evaluate
from curetree.solver.learned import Learned
from curetree.solver.parts import Fit
from curetree.solver.sparsity import Path
from curetree.solver.uncertainty import Spread
from curetree.tree.rules import Branch, Tree


def describe(results: MixtureCureResults, rows: bool) -> Record:
    """All that `restore` needs."""
    model, problem, fit = results.model, results._problem, results._fit
    z = None if problem.z is NO_ROWS else problem.z
    describer = Describer(model.choices[0].kind == "nn", rows, z)

    def parts_record(one: Fit | Parts) -> Record:
        incidence = parts.incidence_record(one.incidence, describer)
        return {"incidence": incidence, "latency": parts.latency_record(one.latency)}

    kept = None
    if rows:
        log_odds = np.empty(len(problem.frame))
        log_odds[problem.rows.source] = fit.incidence.log_odds
        kept = rows_record(model) | {"log_odds": log_odds}
    return {
        **common_record(results, model_record(model), kept),
        "fit": parts_record(fit),
        "refits": list(map(parts_record, results._refits)),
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


def _read_parts(record: Record, problem: Problem) -> Parts:
    nobody = np.empty((0, len(problem.incidence.columns.names)))
    return Parts(
        parts.read_incidence(record["incidence"], nobody), parts.read_latency(record["latency"])
    )


def _read_fit(record: Record, problem: Problem, saved_rows: Record | None) -> Fit:
    if saved_rows is None:
        return Fit(*_read_parts(record, problem), NO_ROWS)
    rows, ties = problem.rows, getattr(problem.latency, "ties", "breslow")
    log_odds = numbers(saved_rows["log_odds"], len(rows.time))[rows.source]
    return evaluate(
        rows,
        parts.read_incidence(record["incidence"], problem.z[rows.source], log_odds),
        parts.with_rows(parts.read_latency(record["latency"]), rows, problem.x[rows.source], ties),
    )


def _units(problem: Problem, fit: Fit) -> Floats:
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


def _path_record(path: Path) -> Record:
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


def _read_path(record: Record, spread: Spread) -> Path:
    return Path(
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
