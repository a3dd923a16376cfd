"""What `GLMM` and `PenalizedGLMM` share: their rows, and the likelihood as a function."""

import functools
from typing import Any

import pandas as pd

from _modelkit.compiled import Floats
from _modelkit.model import Model, parameter_vector
from hetglmm.engine.data import GroupedData
from hetglmm.engine.estimate import evaluate
from hetglmm.intake import Intake
from hetglmm.matrices import Matrices
from hetglmm.response import GAUSSIAN

RESIDUAL_SD = "sd(Residual)"


class MixedModel(Model):
    """Rows, pairs and likelihood. Subclasses say how the covariance is parameterised."""

    def __init__(self, intake: Intake) -> None:
        self.unscreened = intake.matrices
        screened, self.pairs = intake.matrices.screened(intake.n_jobs, intake.progress)
        self.grouping, self.recipe, self.notes = intake.grouping, intake.recipe, list(intake.notes)
        self.formula, self.n_incomplete = intake.formula, intake.n_incomplete
        self.matrices = self._usable(screened)
        response, fixed = self.matrices.response, self.matrices.fixed
        self.family = response.family
        super().__init__(
            pd.Series(response.y, index=intake.index, name=response.name),
            pd.DataFrame(fixed.values, index=intake.index, columns=fixed.names, copy=False),
        )
        self.param_names = self.data.param_names = self._parameter_names(self.matrices)

    def loglike(self, params: Any) -> float:
        """The marginal log-likelihood, by Laplace's approximation, which is exact if Gaussian."""
        return float(self._evaluate(params)[0])

    def score(self, params: Any) -> Floats:
        """The gradient of `loglike`."""
        return self._evaluate(params)[1]

    def hessian(self, params: Any) -> Floats:
        """The second derivatives of `loglike`."""
        return self._evaluate(params, hessian=True)[2]

    @functools.cached_property
    def _engine_input(self) -> tuple[GroupedData, list[int]]:
        """The rows and the correlated blocks for which `params` are the engine's parameters."""
        return self.matrices.grouped(), self.matrices.blocks

    def _evaluate(self, params: Any, hessian: bool = False) -> tuple[float, Floats, Floats]:
        vector = parameter_vector(params, self.param_names)
        return evaluate(*self._engine_input, vector, hessian=hessian)

    def _usable(self, matrices: Matrices) -> Matrices:
        """The matrices to fit, or an error if the rows cannot support them."""
        return matrices

    def _parameter_names(self, matrices: Matrices) -> list[str]:
        residual = [RESIDUAL_SD] if matrices.response.family == GAUSSIAN else []
        return [*matrices.fixed.names, *self._covariance_names(matrices), *residual]

    def _covariance_names(self, matrices: Matrices) -> list[str]:
        raise NotImplementedError

    def _label(self, kind: str, *effects: str) -> str:
        """The name of a covariance parameter, such as `sd(x | study)`."""
        return f"{kind}({', '.join(effects)} | {self.grouping.name if self.grouping else ''})"
