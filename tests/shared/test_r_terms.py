"""Terms pasted from R give R's design matrix. references/terms.R made the expected values."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from _modelkit.design.matrix import learn_design
from _modelkit.design.table import Table
from _modelkit.formula.syntax import sides
from _modelkit.saving.checks import Trust
from _modelkit.saving.results import SHARED_TYPES
from _modelkit.saving.values import Encoder, decode
from tests.references import FOLDER

EXPECTED = json.loads((FOLDER / "terms.json").read_text())["terms"]
STAGES = pd.CategoricalDtype(["I", "II", "III", "IV"])
DATA = pd.read_csv(FOLDER / "terms.csv", dtype={"text": object, "stage": STAGES})
BEYOND = DATA.head(2).assign(x=[-4, 3.5], age=[20, 95], zeros=[-1, 9])

pytestmark = pytest.mark.filterwarnings("ignore:bs.. covers")


def learned(term):
    table = Table(DATA, term)
    terms = table.terms(sides(f"y ~ {term}")[1])
    frame = table.frame(terms.codes)
    design, matrix = learn_design(terms, frame)
    return design, frame.spread(matrix, design.names)


def on_new_rows(design, rows):
    frame = Table(rows).new_rows(design.expressions)
    return frame.spread(design.matrix(frame), design.names)


def saved_and_loaded(design):
    encoder = Encoder(SHARED_TYPES)
    document = encoder.document({"design": design})
    return decode(document, bytes(encoder.arrays), SHARED_TYPES, Trust({}, frozenset()))["design"]


def assert_columns(matrix, expected):
    columns = matrix.drop(columns="Intercept", errors="ignore").T
    assert_allclose(columns, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("term", EXPECTED)
def test_a_term_gives_the_columns_of_r_and_gives_them_again_when_loaded(term):
    expected = EXPECTED[term]
    design, matrix = learned(term)
    assert_array_equal(np.flatnonzero(matrix.isna().any(axis=1)), expected["dropped"])
    assert_columns(matrix.dropna(), expected["columns"])
    if expected["levels"]:
        (levels,) = design.levels.values()
        # R pads an infinite break with a space, and writes TRUE.
        names = [name.replace(" Inf", "Inf").casefold() for name in expected["levels"]]
        assert [str(level).casefold() for level in levels] == names
    if "rank" in term:
        return
    design = saved_and_loaded(design)
    for rows in [1], [2], [4, 9, 6]:
        assert_allclose(on_new_rows(design, DATA.loc[rows]), matrix.loc[rows], atol=1e-12)
    if "beyond" in expected:
        assert_columns(on_new_rows(design, BEYOND), expected["beyond"])
