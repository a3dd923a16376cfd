"""The README's examples and the demo run. `make docs` runs the manual's."""

import re
import runpy
from pathlib import Path

from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def test_the_readmes_examples_run_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    readme = ROOT / "README.md"
    blocks = BLOCK.findall(readme.read_text(encoding="utf-8"))
    assert blocks
    exec(compile("\n".join(blocks), readme, "exec"), {})
    pyplot.close("all")


def test_the_demo_prints_both_summaries_and_saves_its_plots(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples" / "demo.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert "basal ~ tsp(genes) + (tsp | study)" in printed
    assert "Surv(t, d) ~ tree(age, donor_age) | cox(age)" in printed
    assert len(list(tmp_path.glob("demo-output/*.png"))) == 5
    pyplot.close("all")
