"""Pair screening and mixed models as scikit-learn estimators."""

from hetglmm.sklearn.models import GLMMClassifier, GLMMRegressor
from hetglmm.sklearn.ordinal import GLMMOrdinalClassifier
from hetglmm.sklearn.pairs import TopScoringPairs
from hetglmm.sklearn.survival import GLMMSurvival

__all__ = [
    "GLMMClassifier",
    "GLMMOrdinalClassifier",
    "GLMMRegressor",
    "GLMMSurvival",
    "TopScoringPairs",
]
