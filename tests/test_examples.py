"""The README's examples and the demo run. `make docs` runs the manual's."""

import re
import runpy
from pathlib import Path

import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```\s*^```text\n(.*?)^```", re.MULTILINE | re.DOTALL)
NUMBER = re.compile(r"-?\d+\.\d+")


def test_the_readmes_examples_print_what_it_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    examples = EXAMPLE.findall(readme)
    assert len(examples) == readme.count("```python") > 0
    for code, shown in examples:
        exec(code, {})
        printed = capsys.readouterr().out[: len(shown)]
        assert NUMBER.sub("", printed) == NUMBER.sub("", shown)
        ours, theirs = ([*map(float, NUMBER.findall(text))] for text in (printed, shown))
        assert ours == pytest.approx(theirs, abs=2e-3)
    pyplot.close("all")


def test_the_demo_prints_both_summaries_and_saves_its_plots(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples" / "demo.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert "basal ~ tsp(genes) + (tsp | study)" in printed
    assert "Surv(t, d) ~ tree(age, donor_age) | cox(age)" in printed
    assert len(list(tmp_path.glob("demo-output/*.png"))) == 5
    pyplot.close("all")
