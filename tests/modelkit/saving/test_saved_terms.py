"""A term in an old file means what it meant when the file was saved."""

import json

import pytest
from numpy.testing import assert_allclose
from patsy import PatsyError

import curetree
import hetglmm
from tests.saved.first_edition import FOLDER, NEW_ROWS

PREDICTIONS = json.loads((FOLDER / "predictions.json").read_text())


@pytest.mark.parametrize("name", PREDICTIONS)
def test_old_terms_predict_as_they_did_even_when_saved_again(name, tmp_path):
    load = hetglmm.load if name.endswith("hetglmm") else curetree.load
    load(FOLDER / name).save(tmp_path / name)
    for folder in FOLDER, tmp_path:
        assert_allclose(load(folder / name).predict(NEW_ROWS), PREDICTIONS[name], rtol=1e-12)


def test_an_old_spline_still_refuses_values_beyond_its_range():
    with pytest.raises(PatsyError, match=r"new rows have 9.*lower_bound"):
        hetglmm.load(FOLDER / "curves.hetglmm").predict(NEW_ROWS.assign(x=9.0))
