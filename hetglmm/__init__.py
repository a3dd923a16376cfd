"""Generalized linear mixed models that find predictors which replicate across studies."""

from hetglmm import datasets
from hetglmm.pairs import screen_pairs
from hetglmm.penalized import PenalizedGLMM
from hetglmm.penalized_results import PenalizedGLMMResults
from hetglmm.unpenalized import GLMM, GLMMResults

glmm = GLMM.from_formula
penalized_glmm = PenalizedGLMM.from_formula

__all__ = [
    "GLMM",
    "GLMMResults",
    "PenalizedGLMM",
    "PenalizedGLMMResults",
    "datasets",
    "glmm",
    "penalized_glmm",
    "screen_pairs",
]
