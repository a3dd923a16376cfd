"""Generalized linear mixed models that find predictors which replicate across studies."""

import importlib
from types import ModuleType

from hetglmm import datasets
from hetglmm.design.pairs import screen_pairs
from hetglmm.genes.combining import combine_studies
from hetglmm.penalized import PenalizedGLMM
from hetglmm.replication.heterogeneity import Heterogeneity
from hetglmm.results.comparison import compare
from hetglmm.results.mixed import load
from hetglmm.results.penalized import PenalizedGLMMResults
from hetglmm.results.unpenalized import GLMMResults
from hetglmm.unpenalized import GLMM
from hetglmm.validation.leave_out import StudyValidation, leave_one_study_out

glmm = GLMM.from_formula
penalized_glmm = PenalizedGLMM.from_formula

__all__ = [
    "GLMM",
    "GLMMResults",
    "Heterogeneity",
    "PenalizedGLMM",
    "PenalizedGLMMResults",
    "StudyValidation",
    "combine_studies",
    "compare",
    "datasets",
    "glmm",
    "leave_one_study_out",
    "load",
    "penalized_glmm",
    "screen_pairs",
]


def __getattr__(name: str) -> ModuleType:
    if name == "sklearn":  # on first use, since scikit-learn is slow to import
        return importlib.import_module("hetglmm.sklearn")
    raise AttributeError(f"module 'hetglmm' has no attribute {name!r}")
