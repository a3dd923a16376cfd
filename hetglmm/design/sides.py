"""The formulas beside the mean: of the zero inflation, and of the dispersion."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from _modelkit.design.frame import Frame
from _modelkit.design.matrix import Design, learn_design
from _modelkit.design.table import Table
from _modelkit.families import Dispersed, ZeroInflated
from _modelkit.formula.syntax import Terms, factors_in, formula_error, sides, split_bars
from hetglmm.design.matrices import DISPERSION, ZERO_INFLATION, Column, Columns, Matrices
from hetglmm.design.response import Response

BARS = {"zero_inflation": ZERO_INFLATION, "dispersion": DISPERSION}


def read_sides(table: Table, given: Mapping[str, Any], outcome: Sequence[str]) -> dict[str, Terms]:
    """The terms of each argument that changes the model. As in glmmTMB, "~ 0" and "~ 1" may not."""
    found = {}
    for name in BARS:
        if (text := given.get(name)) is None:
            continue
        terms = table.terms(_right_side(name, text))
        # Successes and failures may be worked out from the trials, which are a fair predictor.
        itself = table.columns_of(outcome) if len(outcome) == 1 else outcome
        if used := set(table.columns_of(terms.codes)).intersection(itself):
            raise ValueError(f"{min(used)!r} is the response, so {name}= cannot use it.")
        if name == "dispersion" and not (terms.terms or terms.intercept):
            raise ValueError("dispersion= needs a term. For one value in all rows, leave it out.")
        if terms.terms or (terms.intercept and name == "zero_inflation"):
            found[name] = terms
    return found


def _right_side(name: str, text: Any) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name}= takes a formula such as '~ 1' or '~ x', not {text!r:.40}.")
    left, _, right = text.rpartition("~")
    if left.strip() or not right.strip():
        raise ValueError(f"{name}= is a formula without a response, such as '~ x', not {text!r}.")
    fixed, bars = split_bars(sides(f"y ~ {right}")[1])
    if bars:
        problem = f"{name}= takes fixed effects only. Leave the random ones in the main formula."
        raise formula_error(problem, text, "|")
    for code in factors_in(fixed):
        if code == "." or code.startswith(("offset(", "tsp(", "strata(")):
            raise formula_error(f"{name}= takes no {code}. Name its terms one by one.", text, code)
    return fixed


def side_columns(
    terms: Mapping[str, Terms], frame: Frame
) -> tuple[dict[int, Design], list[Columns]]:
    """The design of each, under its `Column.bar`, and its columns."""
    designs, parts = {}, []
    for name, own in terms.items():
        design, values = learn_design(own, frame)
        about = [
            side_column(name, column, column, block.label)
            for block in design.blocks
            for column in block.names
        ]
        designs[BARS[name]] = design
        parts.append(Columns(values, tuple(about)))
    return designs, parts


def side_column(part: str, name: str, source: str, term: str) -> Column:
    return Column(f"{part}:{name}", source, f"{part}:{term}", BARS[part])


def with_sides(matrices: Matrices, parts: Sequence[Columns]) -> Matrices:
    """With these columns, and the family that they make; or an error if it can have none."""
    _check_trials(matrices.response, parts)
    if not parts:
        return matrices
    family, bars = matrices.response.family, {part.about[0].bar for part in parts}
    if ZERO_INFLATION in bars and not ZeroInflated.takes(family):
        raise ValueError(
            f"zero_inflation= is for counts and binomial counts, not the {family.name} family. "
            "Give family='poisson' or 'negativebinomial'. Where any zero is surely an extra one, "
            "fit a binomial model of whether the response is 0, and this one to the other rows."
        )
    if DISPERSION in bars and not Dispersed.takes(family):
        other = {"poisson": "family='negativebinomial'", "binomial": "family='betabinomial'"}
        remedy = f"Use {other[family.name]}" if family.name in other else "Leave out dispersion="
        raise ValueError(f"The {family.name} family has no dispersion to model. {remedy}.")
    about = tuple(column for part in parts for column in part.about)
    return matrices.with_sides(Columns(np.hstack([part.values for part in parts]), about))


def _check_trials(response: Response, parts: Sequence[Columns]) -> None:
    family = response.family
    is_inflated = any(part.about[0].bar == ZERO_INFLATION for part in parts)
    if family.is_binomial and (family.extras or is_inflated) and response.trials.max() <= 1:
        what = "overdispersion" if family.extras else "extra zeros"
        raise ValueError(
            f"{response.name!r} has one trial in each row, which cannot show {what}. Give counts "
            "as cbind(successes, failures), or use the plain binomial family."
        )
