"""Terms to a design matrix, with patsy's names and contrasts, by a recipe that can be pickled."""

import dataclasses
import itertools
import math
from collections.abc import Container, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from patsy import PatsyError, Treatment
from patsy.contrasts import code_contrast_matrix

from _modelkit import limits
from _modelkit.design.frame import Frame
from _modelkit.design.variable import Variable, learn_variable
from _modelkit.formula.expression import Expression
from _modelkit.formula.syntax import Terms, codings
from _modelkit.numerics.compiled import Floats

INTERCEPT = "Intercept"


class Block(NamedTuple):
    """Columns that are products of the same factors. A numeric factor's contrast is None."""

    term: tuple[str, ...]
    contrasts: dict[str, Floats | None]
    names: list[str]

    @property
    def label(self) -> str:
        return ":".join(self.term) or INTERCEPT


@dataclasses.dataclass(frozen=True)
class Design:
    """How to build the same columns from any rows."""

    variables: dict[str, Variable]
    blocks: list[Block]

    @property
    def names(self) -> list[str]:
        return [name for block in self.blocks for name in block.names]

    @property
    def term_columns(self) -> dict[str, list[str]]:
        """The names of each term's columns."""
        columns: dict[str, list[str]] = {}
        for block in self.blocks:
            columns.setdefault(block.label, []).extend(block.names)
        return columns

    @property
    def expressions(self) -> list[Expression]:
        """What `Table.new_rows` needs to find the complete rows."""
        return [variable.expression for variable in self.variables.values()]

    @property
    def levels(self) -> dict[str, tuple[Hashable, ...]]:
        """The levels of each categorical factor."""
        return {code: v.levels for code, v in self.variables.items() if v.levels is not None}

    def narrowed(self, names: Container[str]) -> "Design":
        """Only the blocks that hold one of `names`, so that new rows need no other variable."""
        blocks = [block for block in self.blocks if any(name in names for name in block.names)]
        needed = {code for block in blocks for code in block.contrasts}
        return Design({code: v for code, v in self.variables.items() if code in needed}, blocks)

    def matrix(self, frame: Frame) -> Floats:
        """The design matrix of new rows."""
        if not len(frame):
            return np.empty((0, len(self.names)))
        return self._build({code: v.data(frame) for code, v in self.variables.items()}, len(frame))

    def _build(self, data: Mapping[str, np.ndarray], n_rows: int) -> Floats:
        n_columns = len(self.names)
        _check_size(n_rows, n_columns)
        matrix = np.empty((n_rows, n_columns))
        start = 0
        for block in self.blocks:
            product: Any = 1.0
            for code, contrast in block.contrasts.items():
                if code in data:
                    columns = data[code] if contrast is None else contrast.take(data[code], axis=0)
                    if isinstance(product, np.ndarray):
                        # The first factor varies fastest, as in patsy and R.
                        columns = (columns[:, :, None] * product[:, None, :]).reshape(n_rows, -1)
                    product = columns
            matrix[:, start : start + len(block.names)] = product
            start += len(block.names)
        return matrix


def learn_design(
    terms: Terms, frame: Frame, *, level_codes: bool = False, deferred: frozenset[str] = frozenset()
) -> tuple[Design, Floats]:
    """The recipe for `terms`, and its matrix on the fitted rows.

    With `level_codes` each categorical is one column of positions in `design.levels`, as trees
    want. A factor in `deferred` counts as a column of ones, for the caller to multiply out.
    """
    variables, data, asked = {}, {}, {}
    for code in terms.codes:
        if code not in deferred:
            variables[code], data[code], asked[code] = learn_variable(code, frame)
    categorical = {code for code, variable in variables.items() if variable.levels is not None}
    numeric = set(terms.codes) - (set() if level_codes else categorical)
    contrasts: dict[tuple[str, bool], tuple[Floats, list[str]]] = {}

    def code_factor(code: str, term: tuple[str, ...], full_rank: bool) -> tuple[Any, Any]:
        if code in deferred:
            return None, ("",)
        levels = variables[code].levels
        if levels is None:
            return None, variables[code].suffixes
        if not level_codes:
            if (code, full_rank) not in contrasts:  # one copy, however many terms use it
                contrasts[code, full_rank] = _contrast(code, levels, asked[code], full_rank)
            return contrasts[code, full_rank]
        if len(term) > 1:
            raise PatsyError(f"Give {code} by itself here, not in {':'.join(term)}.")
        return np.arange(len(levels), dtype=float)[:, None], ("",)

    planned, n_columns = [], 0
    for term, full_rank in codings(terms, frozenset(numeric)):
        present = [code for code in term if code in numeric or code in full_rank]
        coded = {code: code_factor(code, term, full_rank.get(code, False)) for code in present}
        planned.append((term, coded))
        n_columns += math.prod(len(suffixes) for _, suffixes in coded.values())
    _check_size(len(frame), n_columns)
    blocks = []
    for term, coded in planned:
        labels = [[code + suffix for suffix in coded[code][1]] for code in reversed(coded)]
        names = [":".join(reversed(parts)) or INTERCEPT for parts in itertools.product(*labels)]
        blocks.append(Block(term, {code: coded[code][0] for code in coded}, names))
    design = Design(variables, blocks)
    if terms.intercept and INTERCEPT in variables:
        raise ValueError(f"A column named {INTERCEPT!r} clashes with the model's own. Rename it.")
    return design, design._build(data, len(frame))


def _check_size(n_rows: int, n_columns: int) -> None:
    remedy = "Use fewer levels or interactions, or keep the variables that vary most."
    limits.refuse_over(limits.COLUMNS, n_columns, "columns of predictors", remedy)
    remedy = "Use fewer levels or interactions, or fewer rows at a time."
    limits.refuse_over(limits.CELLS, n_rows * n_columns, "numbers (rows times columns)", remedy)


def _contrast(
    code: str, levels: tuple[Hashable, ...], asked: Any, full_rank: bool
) -> tuple[Floats, list[str]]:
    # A lone level makes a constant column, which the model then names and leaves out.
    try:
        coded = code_contrast_matrix(full_rank or len(levels) == 1, list(levels), asked, Treatment)
    except (AttributeError, LookupError, TypeError, ValueError, PatsyError) as error:
        raise PatsyError(f"The contrast of {code} does not suit its levels: {error}") from error
    if len(coded.matrix) != len(levels):
        raise PatsyError(f"The contrast of {code} needs a row for each of {len(levels)} levels.")
    return np.asarray(coded.matrix, dtype=float), coded.column_suffixes
