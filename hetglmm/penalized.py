"""`PenalizedGLMM`: selection of fixed and random effects along a tuned path."""

import copy
import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd

from _modelkit import limits
from _modelkit.arguments import check_choice
from _modelkit.data.values import listing
from _modelkit.design.inherited import check_keywords
from _modelkit.design.model import parameter_vector
from _modelkit.design.table import Table, caller_scope
from _modelkit.design.updating import Source
from _modelkit.mixed.data import GroupedData
from _modelkit.mixed.estimate import evaluate
from _modelkit.numerics.compiled import Floats, floats
from _modelkit.numerics.interrupts import plain_interrupts
from _modelkit.numerics.penalties import PenaltyShape, penalty_shape
from hetglmm.design import identifiability
from hetglmm.design.grouping import require_one_factor
from hetglmm.design.intake import Intake, from_arrays, from_table
from hetglmm.design.matrices import Matrices
from hetglmm.design.model import MixedModel
from hetglmm.design.response import BINOMIAL, GAUSSIAN, POISSON, Response, read_family
from hetglmm.results.penalized import PenalizedGLMMResults
from hetglmm.selection.cholesky import Entries, nonzero_entries
from hetglmm.selection.correlated import CORRELATED, correlated_path
from hetglmm.selection.criteria import CRITERIA
from hetglmm.selection.diffuse import decide
from hetglmm.selection.doubts import with_doubts
from hetglmm.selection.mcecm import mcecm_path
from hetglmm.selection.path import checked_lambdas, diagonal_path
from hetglmm.selection.points import PathPoint, SelectionPath, Verdict
from hetglmm.selection.problem import Problem, original_loadings, standardise
from hetglmm.selection.ridge import ridge_path
from hetglmm.selection.shared import SharedDescent
from hetglmm.tuning.folds import cross_validated, held_out_lambda
from hetglmm.tuning.vote import Ballot, decide_vote, voting_columns

_OWN_SCREEN = ("auto", "vote")


class PenalizedGLMM(MixedModel):
    """A mixed model that selects its effects. Most users start from `from_formula`.

    Parameters
    ----------
    endog, exog, groups, exog_re, family, link, offset, weights, freq_weights, missing
        As for `GLMM`. Without `groups` the model is a penalized GLM.
    penalty, cov, unpenalized, l1_ratio, concavity
        As for `from_formula`.
    """

    _entries: Entries | None = None
    _screened_elsewhere = 0  # how many pairs the columns were chosen from, in a pipeline

    def __init__(
        self,
        endog: Any,
        exog: Any = None,
        groups: Any = None,
        exog_re: Any = None,
        family: Any = None,
        *,
        penalty: str = "auto",
        cov: str = "diagonal",
        unpenalized: Iterable[str] = (),
        l1_ratio: float = 1.0,
        concavity: float | None = None,
        link: str | None = None,
        offset: Any = None,
        weights: Any = None,
        freq_weights: Any = None,
        missing: str = "drop",
    ) -> None:
        check_choice("cov", cov, ["diagonal", *CORRELATED, "shared"])
        self._shape = shape_of(penalty, l1_ratio, concavity)
        self.penalty, self.cov = penalty, cov
        self.unpenalized = (unpenalized,) if isinstance(unpenalized, str) else tuple(unpenalized)
        if not isinstance(endog, Intake):
            rows = {"offset": offset, "freq_weights": freq_weights, "missing": missing}
            known = read_family(family, link)
            endog = from_arrays(endog, exog, groups, exog_re, known, True, weights=weights, **rows)
        check_response(endog.matrices.response, "PenalizedGLMM")
        if penalty in _OWN_SCREEN:
            endog = endog._replace(matrices=endog.matrices.with_quick_screen())
        super().__init__(endog)
        if penalty == "vote" and (self._is_correlated or not self._can_vote(self.matrices)):
            raise ValueError(
                "penalty='vote' needs a penalized tsp(genes) term whose pairs are screened, and "
                "cov='diagonal' or 'shared'. For other columns, use penalty='ridge'."
            )

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        subset: Any = None,
        missing: str = "drop",
        freq_weights: Any = None,
        family: Any = None,
        *,
        penalty: str = "auto",
        cov: str = "diagonal",
        unpenalized: Iterable[str] = (),
        l1_ratio: float = 1.0,
        concavity: float | None = None,
        link: str | None = None,
        weights: Any = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
        eval_env: int | Mapping[str, Any] = 0,
    ) -> Self:
        """Build the model from a formula, such as ``basal ~ tsp(genes) + (tsp | study)``.

        Parameters
        ----------
        formula, data, subset, missing, freq_weights, family, n_jobs, progress, eval_env
            As for `GLMM.from_formula`.
        penalty : {"auto", "mcp", "scad", "lasso", "ridge", "vote"}
            "auto" selects by MCP, unless the data show that the signal is spread over many
            variables. It then fits a ridge, or for screened pairs a vote, in which they have equal
            weights. `results.penalty` says which.
        cov : {"diagonal", "unstructured", "factor", "shared"}
            The form of the random effects' covariance, whichever bar the formula uses.
        unpenalized : list of str
            Terms or columns whose fixed effects are always kept. Intercepts always are.
        l1_ratio : float
            The share of the penalty that selects; the rest is ridge.
        concavity : float, optional
            3 for MCP and 3.7 for SCAD by default.
        link, weights
            As for `GLMM.from_formula`, but only canonical links, and only weights that are the
            trials behind binomial proportions.
        """
        table = Table(data, formula, caller_scope(eval_env))
        rows = {"subset": subset, "missing": missing, "freq_weights": freq_weights}
        settings: dict[str, Any] = {
            "penalty": penalty,
            "cov": cov,
            "l1_ratio": l1_ratio,
            "concavity": concavity,
        }
        intake = from_table(table, read_family(family, link), n_jobs, progress, weights, **rows)
        model = cls(intake, unpenalized=unpenalized, **settings)
        settings |= {"family": family, "link": link, "unpenalized": model.unpenalized}
        model.source = Source.of(table, **rows, **settings, weights=weights)
        return model

    def fit(
        self,
        criterion: str = "ebic",
        lam: float | tuple[float, float] | None = None,
        method: str = "laplace",
        rng: int | np.random.Generator | None = None,
        **unknown: Any,
    ) -> PenalizedGLMMResults:
        """Fit over a grid of penalties and keep the best point.

        Parameters
        ----------
        criterion : {"ebic", "icq", "bic", "bich", "cv"}
            "cv" leaves out whole groups, and repeats any screening without them.
        lam : (float, float), optional
            Fit only this strength of penalty on the (fixed, random) effects. One number will do
            for a model with no random slopes. With it, or with "mcecm", "auto" means MCP.
        method : {"laplace", "mcecm"}
            Monte Carlo ECM replaces the Laplace approximation by sampling, and is slower.
        rng : int or numpy.random.Generator, optional
            For the draws of "mcecm". By default a fixed seed.
        """
        check_keywords("fit", unknown)
        check_choice("criterion", criterion, [*CRITERIA, "cv"])
        seed = self._seed(method, rng)
        if self.penalty == "vote" and (lam is not None or seed is not None):
            raise ValueError(
                "A vote has one slope, learned on held-out rows. Leave out lam and method."
            )
        pair = None
        if lam is not None:
            is_single = np.ndim(lam) == 0 and not np.ptp(self.matrices.random.values, axis=0).any()
            pair = checked_lambdas((lam, 0.0) if is_single else lam)
        return PenalizedGLMMResults(self, self._path(self.matrices, pair, seed), criterion)

    def _seed(self, method: str, rng: int | np.random.Generator | None) -> int | None:
        """The seed of the Monte Carlo method, or None for the deterministic one."""
        check_choice("method", method, ["laplace", "mcecm"])
        if method == "laplace":
            return None
        if self.cov == "shared" or self._shape.l1_ratio == 0.0:
            raise ValueError(
                "method='mcecm' fits neither a pure ridge penalty nor cov='shared'. "
                "Use method='laplace'."
            )
        return int(np.random.default_rng(0 if rng is None else rng).integers(2**63))

    @plain_interrupts()
    def _path(
        self, matrices: Matrices, lam: tuple[float, float] | None, seed: int | None = None
    ) -> SelectionPath:
        if self.penalty == "vote":
            return Ballot(matrices, self._problem).path()
        problem = self._problem(matrices)
        if (
            lam is None
            and self._shape.l1_ratio == 0.0
            and matrices.origin
            and problem.screened_from.any()
        ):
            strength = held_out_lambda(matrices.origin, self._ridge_at)
            return dataclasses.replace(self._solve(problem, (strength, strength)), tuned=True)
        path = self._trace(problem, lam, seed)
        chooses = self.penalty == "auto" and lam is None and seed is None
        return self._decided(matrices, path) if chooses else path

    def _trace(
        self, problem: Problem, lam: tuple[float, float] | None, seed: int | None
    ) -> SelectionPath:
        path = self._solve(problem, lam)
        return path if seed is None else mcecm_path(path, seed)

    def _decided(self, matrices: Matrices, sparse: SelectionPath) -> SelectionPath:
        """The `sparse` path, or the diffuse fit if the data ask for that."""
        problem, sparse = sparse.problem, with_doubts(sparse)
        if problem.screened_from.any():
            if not self._is_correlated and self._can_vote(matrices):
                return decide_vote(matrices, self._problem, sparse)
        elif problem.n_candidates and not self._is_correlated:
            return decide(sparse, lambda: self._problem(matrices, penalty_shape("ridge")))
        return dataclasses.replace(sparse, verdict=Verdict(False, {}, sparse))

    def _can_vote(self, matrices: Matrices) -> bool:
        columns = voting_columns(matrices)
        return columns.size > 0 and not np.array(self._is_unpenalized(matrices))[columns].any()

    def _ridge_at(self, matrices: Matrices, lam: float) -> PathPoint:
        return self._solve(self._problem(matrices), (lam, lam)).best("ebic")

    def _scored(
        self, path: SelectionPath, criterion: str, unscreened: Matrices, seed: int | None
    ) -> SelectionPath:
        """`path`, cross-validated on its rows `unscreened` if `criterion` needs that."""
        if criterion != "cv" or "cv" in path.scores:
            return path
        if len(path.points) == 1:
            return dataclasses.replace(path, scores={"cv": np.full(1, np.nan)})
        lam = None if path.tuned else path.points[0].lam
        return cross_validated(
            path, unscreened, lambda rows: self._trace(self._problem(rows), lam, seed)
        )

    def _solve(self, problem: Problem, lam: tuple[float, float] | None) -> SelectionPath:
        if self._is_correlated:
            return correlated_path(problem, lam, self.cov)
        if problem.shape.l1_ratio == 0.0:
            return ridge_path(problem, lam, shared=self.cov == "shared")
        if self.cov == "shared":
            return diagonal_path(problem, lam, SharedDescent)
        return diagonal_path(problem, lam)

    def _problem(self, matrices: Matrices, shape: PenaltyShape | None = None) -> Problem:
        return standardise(
            matrices.grouped(),
            shape or self._shape,
            fixed_of_random=matrices.fixed_of_random,
            unpenalized=np.flatnonzero(self._is_unpenalized(matrices)),
            screened_from=[
                self.unscreened.n_pairs_screened if c.pair else self._screened_elsewhere
                for c in matrices.fixed.about
            ],
        )

    def _is_unpenalized(self, matrices: Matrices) -> list[bool]:
        wanted = set(map(_squeezed, self.unpenalized))
        return [bool(wanted & {_squeezed(c.name), _squeezed(c.term)}) for c in matrices.fixed.about]

    def _usable(self, matrices: Matrices) -> Matrices:
        require_one_factor(self.groupings, "PenalizedGLMM")
        n_effects = len(matrices.fixed.about) + len(matrices.random.about)
        remedy = "Keep the columns that vary most, or screen genes with tsp()."
        limits.refuse_over(limits.COLUMNS, n_effects, "fixed and random columns", remedy)
        terms = list(dict.fromkeys(column.term for column in matrices.fixed.about))
        known = set(map(_squeezed, [*terms, *matrices.fixed.names]))
        if unknown := [name for name in self.unpenalized if _squeezed(name) not in known]:
            raise ValueError(
                f"unpenalized names {listing(unknown)}, but the terms are {listing(terms, 12)}."
            )
        if self.grouping:
            identifiability.check_replication(matrices, self.grouping.name, 1)
            identifiability.check_variation_within(matrices, self.grouping.name)
        return matrices

    def _on(self, intake: Intake) -> Self:
        shape = self._shape
        return type(self)(
            intake,
            penalty=self.penalty,
            cov=self.cov,
            unpenalized=self.unpenalized,
            l1_ratio=shape.l1_ratio,
            concavity=shape.concavity if np.isfinite(shape.concavity) else None,
        )

    def _covariance_names(self, matrices: Matrices) -> list[str]:
        return [self._label("sd", name) for name in matrices.random.names]

    @property
    def _is_correlated(self) -> bool:
        return self.cov in CORRELATED and len(self.matrices.random.names) > 1

    def _entry_names(self, matrices: Matrices, entries: Entries) -> list[str]:
        names = matrices.random.names
        return [self._label("chol", names[i], names[j]) for i, j in zip(*entries, strict=True)]

    def _names_with(self, entries: Entries) -> list[str]:
        """The parameters' names, with `entries` of the Cholesky factor for the covariance."""
        names, p = self._parameter_names(self.matrices), len(self.matrices.fixed.names)
        rest = names[p + len(self.matrices.random.names) :]
        return [*names[:p], *self._entry_names(self.matrices, entries), *rest]

    def _at(self, point: PathPoint) -> Self:
        """The model whose parameters are those of `point`.

        The whole Cholesky factor of 500 effects has 125,000 entries, so only the nonzero count.
        """
        if not self._is_correlated:
            return self
        model = copy.copy(self)
        model.source = self.source
        model.data, model._entries = copy.copy(self.data), nonzero_entries(point.loadings)[0]
        model.param_names = model.data.param_names = self._names_with(model._entries)
        return model

    def _evaluate(self, params: Any, hessian: bool = False) -> tuple[float, Floats, Floats]:
        entries = self._entries
        if self._is_correlated and isinstance(params, pd.Series):
            # Labels say which entries are meant, so the model can take those of any of its fits.
            triangle = Entries(*np.tril_indices(len(self.matrices.random.names)))
            named = pd.Index(self._entry_names(self.matrices, triangle)).isin(params.index)
            entries = Entries(*np.array(triangle)[:, named]) if named.any() else entries
        if entries is None:
            vector = parameter_vector(params, self.param_names)
            return evaluate(*self._engine_input, vector, hessian=hessian)
        data, vector = self.matrices.grouped(), parameter_vector(params, self._names_with(entries))
        return evaluate(data, entries.layout(np.arange(len(data.Xt))), vector, hessian=hessian)

    @functools.cached_property
    def _engine_input(self) -> tuple[GroupedData, list[int]]:
        # The effects are independent at the centre of the data, so Z is shifted to there.
        data = self.matrices.grouped()
        problem = standardise(data, self._shape, self.matrices.fixed_of_random)
        unit_sds: Floats = problem.scales[problem.random_columns] / problem.unit
        shift = original_loadings(problem, np.arange(len(unit_sds)), unit_sds)
        return data._replace(Zt=floats(shift.T @ data.Zt)), [1] * len(unit_sds)


def shape_of(penalty: str, l1_ratio: float, concavity: float | None) -> PenaltyShape:
    """The penalty that traces the path. Beside a vote, MCP selects the other terms."""
    check_choice("penalty", penalty, ["auto", "mcp", "scad", "lasso", "ridge", "vote"])
    if penalty in _OWN_SCREEN and l1_ratio == 0.0:
        raise ValueError("l1_ratio=0 selects nothing. For that, use penalty='ridge'.")
    return penalty_shape("mcp" if penalty in _OWN_SCREEN else penalty, l1_ratio, concavity)


def check_response(response: Response, caller: str) -> None:
    """Refuse a family or weights that no penalized fit takes."""
    family = response.family
    if family not in (BINOMIAL, POISSON, GAUSSIAN):
        raise ValueError(
            f"{caller} fits logistic, Poisson and linear models, not the "
            f"{family.name} family with the {family.link} link. Use GLMM for that."
        )
    if family != BINOMIAL and (response.trials != 1).any():
        raise ValueError(
            f"{caller} takes weights= only as the trials of a binomial response. Use "
            "freq_weights= for repeated rows, offset() for exposures, or GLMM."
        )


def _squeezed(name: str) -> str:
    return "".join(str(name).split())
