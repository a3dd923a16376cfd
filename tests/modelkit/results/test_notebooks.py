"""What a notebook shows."""

import nbclient
import nbformat

SETUP = """
import curetree, hetglmm
from matplotlib import pyplot
res = curetree.mixture_cure("Surv(t, d) ~ age | 1", curetree.datasets.load_bmt()).fit()
studies = hetglmm.datasets.simulate_studies(200, 2, 5, sd=1.0, rng=0)
mixed = hetglmm.glmm("y ~ x1 + (1 | study)", studies).fit()
"""
PLOTS = [
    "res.plot_importance()",
    "figure = res.plot_importance()",
    "res.plot_importance(pyplot.subplots()[1])",
    "res.plot_fit()",
    "mixed.plot_effects()",
    "mixed.plot_random_effects()",
    "mixed.plot_diagnostics()",
]


def test_importing_says_nothing_and_each_plot_shows_once(monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    cells = [nbformat.v4.new_code_cell(code) for code in (SETUP, *PLOTS)]
    setup, *plots = nbclient.execute(nbformat.v4.new_notebook(cells=cells)).cells
    assert not any("Warning" in output.get("text", "") for output in setup.outputs)
    for cell in plots:
        assert sum("image/png" in output.get("data", {}) for output in cell.outputs) == 1
