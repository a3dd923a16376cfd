"""No term of the formula carries patients' labels into a file that leaves them out."""

import re
import zipfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import curetree
import hetglmm

RNG = np.random.default_rng(0)
NUMBER = np.repeat(np.arange(40), 6)
VISITS = pd.DataFrame({"number": NUMBER, "id": [f"MRN{k:03}" for k in NUMBER]}).assign(
    x=RNG.normal(size=240),
    y=RNG.normal(size=40)[NUMBER] + RNG.normal(size=240),
    visit=np.tile(np.arange(6), 40),
    arm=np.array(list("ABCD"))[NUMBER % 4],
    bed=NUMBER // 4,
    category=lambda rows: pd.Categorical(rows.id),
)
MEANS = VISITS.groupby("id").x.mean()
SCOPE = {
    "series": MEANS,
    "means": MEANS.to_dict(),
    "by_position": MEANS.to_numpy(),
    "cases": list(MEANS.index[:8]),
    "numbers": [3, 5, 8],
    "first": "MRN003",
    "wards": {label: k % 8 for k, label in enumerate(MEANS.index)},
    "scores": {visit: visit**2 for visit in range(6)},
    "treated": ["A", "B"],
    "cuts": [-1, 10, 20, 39],
    "origin": 20,
    "np": np,
}


def fit(terms, build=hetglmm.glmm, **options):
    return build(f"y ~ {terms}", VISITS, eval_env=SCOPE).fit(**options)


def text_of(path):
    with zipfile.ZipFile(path) as archive:
        return archive.read("model.json").decode()


@pytest.mark.parametrize(
    "terms",
    [
        "id.map(means) + (1 | id)",
        "id.map(series) + (1 | id)",
        "I(id %in% cases) + (1 | id)",
        "I(id == first) + (1 | id)",
        "I(number %in% numbers) + (1 | number)",
        "I(by_position[number]) + (1 | number)",
        "I(x - series.mean()) + (1 | id)",
        "offset(id.map(means)) + (1 | id)",
        "x + (1 | id) + (0 + id.map(means) | visit)",
        "x + (1 | id.map(wards))",
        "id.map(means) + (1 | number)",
        "I(id %in% cases) + (1 | number)",
        "id.map(means) + (1 | arm:id)",
        "id:x + (1 | id)",
        "id:x + (1 | number)",
        "C(number):x + (1 | number)",
        "arm:x + (1 | arm)",
        "arm:C(bed):x + (1 | arm:bed)",
        "I(category == 'MRN003') + (1 | category)",
    ],
)
def test_a_term_that_holds_the_groups_needs_the_rows(terms, tmp_path):
    res, path = fit(terms), tmp_path / "fit"
    for drop_rows in (lambda: res.save(path)), res.remove_data:
        with pytest.raises(ValueError, match=r"term .*column.*rows=True"):
            drop_rows()
    assert not path.exists()
    res.save(path, rows=True)
    assert_allclose(hetglmm.load(path).predict(VISITS), res.predict())


@pytest.mark.parametrize("term", ["C(id)", "id.map(means)"])
def test_a_penalized_fit_is_refused_even_if_it_dropped_the_term(term, tmp_path):
    res = fit(f"x + {term} + (1 | id)", hetglmm.penalized_glmm, lam=(10.0, 0.01))
    with pytest.raises(ValueError, match=re.escape(term)):
        res.save(tmp_path / "fit")


@pytest.mark.parametrize(
    "terms",
    [
        "visit.map(scores) + (1 | number)",
        "I(visit %in% numbers) + I(arm %in% treated) + (1 | number)",
        "I(number * visit.map(scores)) + (1 | id)",
        "C(visit) + cut(number, cuts) + I(number - origin) + (1 | number)",
        "I(number > 9) + poly(number, 2) + (1 | number)",
        "arm + (1 | arm:bed)",
        "C(visit) + arm + (1 | arm:id)",
        "x + (1 | category)",
        "x + (1 | factor(id))",
        "x + (1 | C(category))",
        "I(id %in% c('MRN001', 'MRN002')) + (1 | id)",
    ],
)
def test_other_terms_are_saved_without_a_label_that_the_formula_lacks(terms, tmp_path):
    res, path = fit(terms), tmp_path / "fit"
    res.save(path)
    hetglmm.load(path).save(path)
    assert set(re.findall(r"MRN\d+", text_of(path))) == set(re.findall(r"MRN\d+", terms))
    assert_allclose(hetglmm.load(path).predict(VISITS, "fixed"), res.predict(which="fixed"))


def test_the_groups_effects_bring_their_levels_but_no_table_of_their_values(tmp_path):
    path = tmp_path / "fit"
    fit("id:x + (1 | id)").save(path, group_effects=True)
    with pytest.raises(ValueError, match="levels of the term id"):
        hetglmm.load(path).save(path)
    with pytest.raises(ValueError, match="your variable means"):
        fit("id.map(means) + (1 | id)").save(path, group_effects=True)


@pytest.mark.parametrize("term", ["I(id %in% some)", "I(number %in% some_numbers)"])
def test_a_list_of_patients_is_refused_without_any_grouping_factor(term, tmp_path):
    data = VISITS.assign(number=np.arange(240), id=[f"MRN{k:03}" for k in range(240)])
    onset = np.random.default_rng(1).exponential(size=240)
    data = data.assign(t=np.where(data.y > 0, onset, 50.0), d=data.y > 0)
    scope = {"some": list(data.id[::4]), "some_numbers": list(data.number[::4])}
    for model in (
        hetglmm.glmm(f"y ~ {term} + (1 | arm)", data, eval_env=scope),
        curetree.mixture_cure(f"Surv(t, d) ~ {term} | x", data, eval_env=scope),
        curetree.mixture_cure(f"Surv(t, d) ~ 1 | cox(x, strata({term}))", data, eval_env=scope),
    ):
        with pytest.raises(ValueError, match="identifiers"):
            model.fit().save(tmp_path / "fit")
