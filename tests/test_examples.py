"""Every example in the README, the manual and examples/ runs."""

import re
import runpy
from pathlib import Path

import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(BLOCK.findall(page.read_text())), page, "exec"), {})
    pyplot.close("all")


def test_the_demo_prints_both_summaries_and_saves_its_plots(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples" / "demo.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert "basal ~ tsp(genes) + (tsp | study)" in printed
    assert "Surv(t, d) ~ tree(age, donor_age) | cox(age)" in printed
    assert len(list(tmp_path.glob("demo-output/*.png"))) == 5
    pyplot.close("all")
