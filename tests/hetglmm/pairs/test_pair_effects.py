"""The direction and the effect in a table of pairs."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import hetglmm
from hetglmm.datasets import simulate_expression
from hetglmm.design.pairs import pair_term
from hetglmm.design.response import BINOMIAL, read_response

EFFECTS = ["direction", "effect", "effect_sd", "n_agree", "n_studies"]


def given(studies, pair="A>B"):
    """Each study has successes and failures with A above B, then the same with A below."""
    counts = np.ravel(studies)
    cells = np.arange(len(counts)).repeat(counts)
    data = pd.DataFrame({"y": 1 - cells % 2, "A": 1 - cells % 4 // 2, "B": 0.5, "s": cells // 4})
    term = pair_term("tsp", data[["A", "B"]], pairs=[tuple(pair.split(">"))])
    response = read_response(data.y.to_numpy(), "y", data.index, BINOMIAL)
    return term.choose(response, np.ones(len(data)), data.s.to_numpy(), 1, False).loc[pair, EFFECTS]


@pytest.mark.parametrize(
    ("studies", "expected"),
    [
        ([[6, 2, 3, 9]], [1, np.log(9), np.nan, 1, 1]),
        ([[2, 6, 9, 3]] * 3, [-1, -np.log(9), 0, 3, 3]),
        ([[4, 0, 3, 9], [2, 0, 5, 5], [0, 0, 4, 4]], [1, np.inf, np.nan, 2, 2]),
        ([[4, 4, 9, 0], [1, 3, 2, 0]], [-1, -np.inf, np.nan, 2, 2]),
        ([[9, 0, 0, 9], [8, 0, 0, 7], [0, 5, 6, 0]], [1, np.nan, np.nan, 2, 3]),
        ([[4, 5, 0, 0], [3, 1, 0, 0]], [0, np.nan, np.nan, 0, 0]),
    ],
    ids=["one study", "alike", "separated", "separated down", "separated both ways", "constant"],
)
def test_hand_worked_tables(studies, expected):
    found = given(studies).astype(float)
    assert_allclose(found, expected, atol=1e-4)
    turned = given(studies, "B>A").astype(float)
    assert_allclose(turned, found * [-1, -1, 1, 1, 1])


def test_effects_are_those_of_the_mixed_model():
    table = simulate_expression(1200, 12, 8, 2, effect=1.0, heterogeneity=1.0, rng=0)
    pairs = hetglmm.screen_pairs(table.iloc[:, 2:], table.basal, table.study, top=2)
    assert (pairs.direction == 1).all()
    for pair in pairs.itertuples():
        data = table.assign(x=1.0 * (table[pair.first] > table[pair.second]))
        fit = hetglmm.glmm("basal ~ x + (x | study)", data).fit()
        sd = np.sqrt(fit.cov_re["study"].loc["x", "x"])
        assert_allclose([pair.effect, pair.effect_sd], [fit.params["x"], sd], atol=1e-3)
        rates = data.groupby(["study", "x"]).basal.mean().unstack()
        assert (pair.n_agree, pair.n_studies) == ((rates[1] > rates[0]).sum(), 8)


def test_given_pairs_keep_their_orientation_and_their_table_is_saved(tmp_path):
    table = simulate_expression(200, 8, 3, 1, rng=1)
    first, second = table.attrs["pairs"][0]
    scope = {"pairs": [(second, first)]}
    fit = hetglmm.glmm("basal ~ tsp(pairs=pairs) + (1 | study)", table, eval_env=scope).fit()
    assert fit.pairs.direction.to_dict() == {f"{second}>{first}": -1}
    fit.pairs.loc[:, "effect"] = fit.record.spec.pairs.loc[:, "effect"] = -np.inf
    fit.save(tmp_path / "fit")
    assert hetglmm.load(tmp_path / "fit").pairs.to_dict() == fit.pairs.to_dict()
    other = hetglmm.glmm(
        "G1 ~ tsp(pairs=pairs)+ (1 | study)", table, family="gaussian", eval_env=scope
    )
    assert other.pairs[["loglik", *EFFECTS]].isna().all(axis=None)
