"""`PenalizedGLMM`: selection of fixed and random effects along a tuned path."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from _modelkit.compiled import Floats, floats
from _modelkit.model import check_choice
from _modelkit.penalties import penalty_shape
from _modelkit.table import Table, caller_scope
from _modelkit.values import listing
from hetglmm import identifiability
from hetglmm.engine.data import GroupedData
from hetglmm.intake import Intake, from_arrays, from_table
from hetglmm.matrices import Matrices
from hetglmm.model import MixedModel
from hetglmm.penalized_results import PenalizedGLMMResults
from hetglmm.response import read_family
from hetglmm.selection.criteria import CRITERIA
from hetglmm.selection.path import checked_lambdas, diagonal_path
from hetglmm.selection.points import SelectionPath
from hetglmm.selection.problem import Problem, original_loadings, standardise


class PenalizedGLMM(MixedModel):
    """A mixed model that selects its effects. Most users start from `from_formula`.

    Parameters
    ----------
    endog, exog, groups, exog_re, family, offset, freq_weights, missing
        As for `GLMM`. Without `groups` the model is a penalized GLM.
    penalty, cov, unpenalized, l1_ratio, concavity
        As for `from_formula`.
    """

    def __init__(
        self,
        endog: Any,
        exog: Any = None,
        groups: Any = None,
        exog_re: Any = None,
        family: Any = None,
        *,
        penalty: str = "mcp",
        cov: str = "diagonal",
        unpenalized: Iterable[str] = (),
        l1_ratio: float = 1.0,
        concavity: float | None = None,
        offset: Any = None,
        freq_weights: Any = None,
        missing: str = "drop",
    ) -> None:
        check_choice("cov", cov, ["diagonal"])
        self._shape = penalty_shape(penalty, l1_ratio, concavity)
        self.penalty, self.cov = penalty, cov
        self.unpenalized = (unpenalized,) if isinstance(unpenalized, str) else tuple(unpenalized)
        if not isinstance(endog, Intake):
            rows = {"offset": offset, "freq_weights": freq_weights, "missing": missing}
            endog = from_arrays(endog, exog, groups, exog_re, read_family(family), True, **rows)
        super().__init__(endog)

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
        penalty: str = "mcp",
        cov: str = "diagonal",
        unpenalized: Iterable[str] = (),
        l1_ratio: float = 1.0,
        concavity: float | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
        eval_env: int | Mapping[str, Any] = 0,
    ) -> Self:
        """Build the model from a formula, such as ``basal ~ tsp(genes) + (tsp | study)``.

        Parameters
        ----------
        formula, data, subset, missing, freq_weights, family, n_jobs, progress, eval_env
            As for `GLMM.from_formula`.
        penalty : {"mcp", "scad", "lasso", "ridge"}
        cov : {"diagonal"}
            The form of the random effects' covariance, whichever bar the formula uses.
        unpenalized : list of str
            Terms or columns whose fixed effects are always kept. Intercepts always are.
        l1_ratio : float
            The share of the penalty that selects; the rest is ridge.
        concavity : float, optional
            3 for MCP and 3.7 for SCAD by default.
        """
        table = Table(data, formula, caller_scope(eval_env))
        rows = {"subset": subset, "missing": missing, "freq_weights": freq_weights}
        return cls(
            from_table(table, read_family(family), n_jobs, progress, **rows),
            penalty=penalty,
            cov=cov,
            unpenalized=unpenalized,
            l1_ratio=l1_ratio,
            concavity=concavity,
        )

    def fit(
        self, criterion: str = "ebic", lam: float | tuple[float, float] | None = None
    ) -> PenalizedGLMMResults:
        """Fit over a grid of penalties and keep the best point.

        Parameters
        ----------
        criterion : {"ebic", "icq", "bic", "bich"}
        lam : (float, float), optional
            Fit only this strength of penalty on the (fixed, random) effects. One number will do
            for a model with no random slopes.
        """
        check_choice("criterion", criterion, CRITERIA)
        pair = None
        if lam is not None:
            is_single = np.ndim(lam) == 0 and not np.ptp(self.matrices.random.values, axis=0).any()
            pair = checked_lambdas((lam, 0.0) if is_single else lam)
        return PenalizedGLMMResults(self, self._path(self.matrices, pair), criterion)

    def _path(self, matrices: Matrices, lam: tuple[float, float] | None) -> SelectionPath:
        return self._solve(self._problem(matrices), lam)

    def _solve(self, problem: Problem, lam: tuple[float, float] | None) -> SelectionPath:
        return diagonal_path(problem, lam)

    def _problem(self, matrices: Matrices) -> Problem:
        return standardise(
            matrices.grouped(),
            self._shape,
            fixed_of_random=matrices.fixed_of_random,
            unpenalized=np.flatnonzero(self._is_unpenalized(matrices)),
            screened_from=[
                self.unscreened.n_pairs_screened * bool(c.pair) for c in matrices.fixed.about
            ],
        )

    def _is_unpenalized(self, matrices: Matrices) -> list[bool]:
        wanted = set(map(_squeezed, self.unpenalized))
        return [bool(wanted & {_squeezed(c.name), _squeezed(c.term)}) for c in matrices.fixed.about]

    def _usable(self, matrices: Matrices) -> Matrices:
        terms = list(dict.fromkeys(column.term for column in matrices.fixed.about))
        known = set(map(_squeezed, [*terms, *matrices.fixed.names]))
        if unknown := [name for name in self.unpenalized if _squeezed(name) not in known]:
            raise ValueError(
                f"unpenalized names {listing(unknown)}, but the terms are {listing(terms, 12)}."
            )
        if self.grouping:
            identifiability.check_replication(matrices, self.grouping.name, 1)
        return matrices

    def _covariance_names(self, matrices: Matrices) -> list[str]:
        return [self._label("sd", name) for name in matrices.random.names]

    @functools.cached_property
    def _engine_input(self) -> tuple[GroupedData, list[int]]:
        # The effects are independent at the centre of the data, so Z is shifted to there.
        data = self.matrices.grouped()
        problem = standardise(data, self._shape, self.matrices.fixed_of_random)
        unit_sds: Floats = problem.scales[problem.random_columns] / problem.unit
        shift = original_loadings(problem, np.arange(len(unit_sds)), unit_sds)
        return data._replace(Zt=floats(shift.T @ data.Zt)), [1] * len(unit_sds)


def _squeezed(name: str) -> str:
    return "".join(str(name).split())
