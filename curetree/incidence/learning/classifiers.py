"""scikit-learn's classifiers as learners of the posterior weights."""

import threading
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from _modelkit.numerics.compiled import Floats
from curetree.incidence.learned import Predictor
from curetree.incidence.learning.target import Target
from curetree.incidence.tree.covariates import Coding

_FILTERS = threading.Lock()  # warning filters are shared by all threads


@dataclass(frozen=True)
class Indicators:
    """Numeric columns as they are or standardised, and a column for each level of the others."""

    coding: Coding
    standardised: bool

    def __call__(self, z: Floats) -> Floats:
        coding = self.coding
        if not self.standardised:
            size = len(coding.centre)
            coding = coding._replace(centre=np.zeros(size), scale=np.ones(size))
        return coding.features(z)[1:].T


class Constant(NamedTuple):
    level: float

    def uncured(self, z: Floats) -> Floats:
        return np.full(len(z), self.level)


class Classified(NamedTuple):
    estimator: Any

    def uncured(self, z: Floats) -> Floats:
        return self.estimator.predict_proba(z)[:, 1] if len(z) else np.empty(0)


def check_classifier(estimator: Any) -> None:
    """Refuse what cannot be cloned, fitted and asked for probabilities."""
    if isinstance(estimator, type) or not hasattr(estimator, "get_params"):
        raise TypeError(
            "learner() takes a scikit-learn classifier and then the terms, as in "
            f"learner(RandomForestClassifier(), age, stage), not {estimator!r}."
        )
    if not hasattr(estimator, "predict_proba"):
        raise TypeError(
            f"{type(estimator).__name__} gives no probabilities. learner() needs a classifier with "
            "predict_proba; CalibratedClassifierCV adds that to any classifier."
        )


class Classifier(NamedTuple):
    """The learner. It fits seeded clones, and leaves `estimator` as it was."""

    estimator: Any

    def fit(self, x: Floats, target: Target, seed: int, previous: Any) -> Predictor:
        keyword = _weight_keyword(self.estimator)
        if keyword is None:
            # Draw each patient's status instead, from the same uniforms in every round.
            rng = np.random.default_rng(seed)
            copies = target.weight * target.multiple + rng.random(len(x))
            index = np.repeat(np.arange(len(x)), copies.astype(int))
            label = (rng.random(len(index)) < target.uncured[index]).astype(int)
            keywords = {}
        else:
            weight = target.class_weights
            label, index = np.nonzero(weight > 1e-9)
            keywords = {keyword: weight[label, index]}
        if label.min() == label.max():
            return Constant(float(label[0]))
        estimator = _seeded_clone(self.estimator, seed)
        return Classified(estimator.fit(x[index], label, **keywords))


class Layers(NamedTuple):
    """A network with tanh in its hidden layers, and one logistic output."""

    weights: list[Floats]
    biases: list[Floats]

    def hidden(self, z: Floats) -> Floats:
        for weights, biases in zip(self.weights[:-1], self.biases, strict=False):
            z = np.tanh(z @ weights + biases)
        return z

    def uncured(self, z: Floats) -> Floats:
        return expit(self.hidden(z) @ self.weights[-1] + self.biases[-1])[:, 0]


class Network(NamedTuple):
    """A learner whose later rounds refit only the output layer.

    Trained further in every round, the hidden layers would keep learning noise and never settle.
    """

    estimator: Any

    def fit(self, x: Floats, target: Target, seed: int, previous: Any) -> Predictor:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        if not isinstance(previous, Layers):
            with _FILTERS, warnings.catch_warnings():  # The limit on steps is meant.
                warnings.simplefilter("ignore", ConvergenceWarning)
                first = Classifier(self.estimator).fit(x, target, seed, None)
            if isinstance(first, Classified):
                return Layers(first.estimator.coefs_, first.estimator.intercepts_)
            return first
        weight = target.class_weights
        label, index = np.indices(weight.shape).reshape(2, -1)
        # The weights carry the penalty, whose keyword differs between releases.
        output = LogisticRegression(solver="newton-cholesky", tol=1e-8)
        output.fit(previous.hidden(x)[index], label, weight.ravel() / self.estimator.alpha)
        weights, biases = previous
        return Layers([*weights[:-1], output.coef_.T], [*biases[:-1], output.intercept_])


def _seeded_clone(estimator: Any, seed: int) -> Any:
    """An unset `random_state` would draw on the global one."""
    from sklearn.base import clone

    settings = estimator.get_params()
    unset = [key for key in settings if key.endswith("random_state") and settings[key] is None]
    return clone(estimator).set_params(**dict.fromkeys(unset, seed))


def _weight_keyword(estimator: Any) -> str | None:
    """How `fit` takes weights, if it does. A pipeline passes them to its last step."""
    from sklearn.pipeline import Pipeline
    from sklearn.utils.validation import has_fit_parameter

    if isinstance(estimator, Pipeline):
        name, last = estimator.steps[-1]
        keyword = _weight_keyword(last)
        return keyword and f"{name}__{keyword}"
    return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None
