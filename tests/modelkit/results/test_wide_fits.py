"""Nothing that follows a sparse fit holds a square over the columns that it dropped."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import curetree
import hetglmm
from _modelkit.results import hypotheses

WIDTH = 3000
MODELS = {
    "intercept": (hetglmm, "y ~ cols(genes) + (1 | study)"),
    "slopes": (hetglmm, "y ~ cols(genes) + (cols(genes) | study)"),
    "cure": (curetree, "Surv(t, y) ~ logit(cols(genes), penalty='mcp') | cox(g0)"),
}


def use(name, width, path):
    rng, genes = np.random.default_rng(0), [f"g{j}" for j in range(width)]
    table = pd.DataFrame(rng.normal(size=(120, width)), columns=genes)
    y = 3 * (table.g0 + table.g1) + rng.logistic(size=120) > 0
    table = table.assign(y=y, study=np.arange(120) % 4, t=np.where(y, rng.random(120), 9.0))
    package, formula = MODELS[name]
    if package is curetree:
        results = curetree.mixture_cure(formula, table).fit()
    else:
        results = hetglmm.penalized_glmm(formula, table, penalty="mcp").fit(lam=(0.2, 0.5))
    results.save(path)
    for fit in results, package.load(path):
        assert "g1" in str(fit.summary()) and "g1" in str(fit.table())
        assert fit.get_prediction(table[:10].drop(columns="t")).predicted.notna().all()
    return results


@pytest.mark.filterwarnings("ignore:The groups of")
@pytest.mark.parametrize("name", MODELS)
def test_memory_is_linear_in_the_columns(name, tmp_path):
    use(name, 5, tmp_path / "fit")  # compiles
    tracemalloc.start()
    try:
        results = use(name, WIDTH, tmp_path / "fit")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(results.selected) < 10
    assert peak < 8 * WIDTH**2


def test_dropped_terms_of_one_size_share_one_test(monkeypatch):
    rng, genes = np.random.default_rng(0), [f"g{j}" for j in range(30)]
    table = pd.DataFrame(rng.normal(size=(120, 30)), columns=genes)
    y = 3 * table.g0 + rng.logistic(size=120) > 0
    table = table.assign(y=y, site=np.arange(120) % 4, t=np.where(y, rng.random(120), 9.0))
    formula = f"Surv(t, y) ~ logit(C(site), {', '.join(genes)}, penalty='mcp') | 1"
    results = curetree.mixture_cure(formula, table).fit()
    made, joint_test = [], hypotheses.joint_test
    monkeypatch.setattr(
        hypotheses, "joint_test", lambda *args, **kw: made.append(args) or joint_test(*args, **kw)
    )
    tests = results.wald_test_terms().table
    assert list(tests.index) == [f"incidence:{name}" for name in ["Intercept", "C(site)", *genes]]
    assert list(tests.df_constraint) == [1, 3] + [1] * 30
    assert tests.pvalue.isna().all()
    assert len(made) <= len(results.selected) + 3 < 10
