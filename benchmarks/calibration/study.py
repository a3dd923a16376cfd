"""What a study of random designs is, and how its worst group is found."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from _modelkit.numerics.parallel import parallel_map
from benchmarks.harness import Row

_PRINTED_ZERO = 5e-4  # a chance of cure below this is printed as 0.000


class Measure(NamedTuple):
    """A score whose mean must lie between `low` and `high` in every group of designs."""

    name: str
    low: float = -math.inf
    high: float = math.inf
    spec: str = ".1%"

    @property
    def target(self) -> str:
        low, high = format(self.low, self.spec), format(self.high, self.spec)
        if math.isinf(self.low):
            return f"{high} or less"
        return f"{low} or more" if math.isinf(self.high) else f"{low} to {high}"


class Trial(NamedTuple):
    """One design: its level of each feature, and the scores that apply to it."""

    features: Mapping[str, str]
    scores: Mapping[Measure, float]


class Study(NamedTuple):
    trial: Callable[[np.random.Generator], Trial]
    designs: int


def coverage(name: str, covered: float, identified: bool) -> dict[Measure, float]:
    """The scores of a 95% interval. It may be too wide only where the data say too little."""
    scores = {Measure(f"Coverage of {name}", low=0.91): covered}
    if identified:
        scores[Measure(f"Coverage of {name}, where identified", high=0.99)] = covered
    return scores


def held(name: str, truth: Any, limits: Any, identified: bool) -> dict[Measure, float]:
    """The `coverage` of a table's limits, or of a pair. Those not printed have no score."""
    if isinstance(limits, pd.DataFrame):
        limits = limits.ci_lower, limits.ci_upper
    (lower, upper), truth = map(np.ravel, limits), np.asarray(truth, dtype=float)
    slack = _PRINTED_ZERO * ("cure" in name)
    holds, printed = (lower - slack <= truth) & (truth <= upper + slack), ~np.isnan(lower + truth)
    return coverage(name, holds[printed].mean(), identified) if printed.any() else {}


def size(name: str, pvalue: float) -> dict[Measure, float]:
    """The score of a 5% test of a true hypothesis. A test that is withheld has none."""
    return {} if math.isnan(pvalue) else {Measure(f"Size of {name}", high=0.08): pvalue < 0.05}


def run(study: Study, seeds: Sequence[int], n_jobs: int) -> pd.DataFrame:
    """A row for each score of each design: `seed`, `measure`, `value` and the features."""

    def attempt(seed: int) -> Trial:
        # Doubtful fits are scored with the rest, in place of a warning for each.
        with warnings.catch_warnings(action="ignore"):
            return study.trial(np.random.default_rng(seed))

    trials = parallel_map(attempt, seeds, label="Designs", n_jobs=n_jobs, prefer="processes")
    return pd.DataFrame(
        {"seed": seed, "measure": measure, "value": float(value), **trial.features}
        for trial, seed in zip(trials, seeds, strict=True)
        for measure, value in trial.scores.items()
    )


def groups(scores: pd.DataFrame, measure: Measure) -> pd.DataFrame:
    """The mean, its error and the count for each level of each feature, the worst first."""
    rows = scores[scores.measure == measure].drop(columns=["seed", "measure"])
    levels = rows.melt("value", var_name="feature", value_name="level")
    table = levels.groupby(["feature", "level"]).value.agg(["mean", "sem", "count"])
    excess = np.maximum(measure.low - table["mean"], table["mean"] - measure.high)
    return table.assign(excess=excess).sort_values("excess", ascending=False)


def worst(scores: pd.DataFrame) -> Iterator[Row]:
    """Each measure's worst group, beside its mean over all designs."""
    for measure in sorted(set(scores.measure)):
        table = groups(scores, measure)
        (feature, level), group = table.index[0], table.iloc[0]
        values = scores.value[scores.measure == measure]
        yield Row(
            measure.name,
            f"{group['mean']:{measure.spec}} ± {group['sem']:{measure.spec}} "
            f"({feature}: {level}; {group['count']:,.0f} designs)",
            measure.target,
            bool(group.excess <= 0),
            f"{values.mean():{measure.spec}} over all {len(values):,}",
        )
