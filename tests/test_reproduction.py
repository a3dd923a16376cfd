"""`make reproduce`: its quick mode, its cache, and its test of agreement."""

import importlib

import pandas as pd
import pytest
from scipy.special import expit

from benchmarks.reproduction import command, rashid, running
from benchmarks.reproduction.comparing import compare
from benchmarks.reproduction.plan import TABLES
from benchmarks.reproduction.published import published
from benchmarks.reproduction.writing import every_cell, overview
from hetglmm.datasets import simulate_studies

BY_NAME = {table.name: table for table in TABLES}


def test_a_quick_run_makes_every_table_and_a_second_run_repeats_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(rashid, "BASAL_FILE", tmp_path / "absent")
    options = ["--quick", "--jobs=1", f"--output={tmp_path}", f"--cache={tmp_path / 'cache'}"]
    command.main(options)
    printed = capsys.readouterr().out
    pages = [(tmp_path / f"{paper}.md").read_text("utf-8") for paper in ("rashid", "aselisewine")]
    assert printed == "\n".join(pages) + "\n"
    assert printed.count("<details>") == len(TABLES) - 1
    assert "held-out studies. Skipped: a quick run does not download" in printed
    assert "Failed" not in printed
    assert "| 1 | 300 | 0.0862 |" in printed

    command.main(options)  # even the times are the same, so nothing ran again
    assert capsys.readouterr().out == printed


def test_a_failed_download_skips_the_basal_data(tmp_path, monkeypatch):
    def offline():
        raise ConnectionError

    monkeypatch.setattr(rashid, "BASAL_FILE", tmp_path / "absent")
    monkeypatch.setattr(rashid, "basal", offline)
    assert "could not be downloaded" in command._why_not(BY_NAME["rashid-basal"], quick=False)


@pytest.mark.parametrize("method", BY_NAME["rashid-basal"].methods)
def test_each_method_predicts_a_held_out_study(method, monkeypatch):
    table = simulate_studies(400, 3, 3, effects=[2, 2], sd=0.1, rng=0)
    monkeypatch.setattr(rashid, "basal", lambda: table)
    monkeypatch.setattr(rashid, "_meta_lasso", rashid._meta_lasso.__wrapped__)
    held_out = table[table.study == 2]
    truth = ((held_out.y - expit(2 * held_out.x1 + 2 * held_out.x2)) ** 2).mean()
    assert rashid.held_out_study(method, (2,), 0)["brier"] == pytest.approx(truth, abs=0.02)


@pytest.mark.parametrize("table", TABLES, ids=BY_NAME)
def test_every_published_figure_is_rerun(table):
    planned = {f"{measure} {method}" for measure in table.measures for method in table.methods}
    assert set(published(table.name)) <= planned


def test_a_replicate_is_run_again_only_when_the_code_changes(tmp_path, monkeypatch):
    (tmp_path / "clocked.py").write_text(
        "import time\ndef study(method, cell, seed):\n    return {'at': time.perf_counter()}\n"
    )
    source = tmp_path / "curetree" / "solver" / "kernel.py"
    source.parent.mkdir(parents=True)
    source.write_text("tolerance = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(running, "ROOT", tmp_path)
    study = importlib.import_module("clocked").study

    def finished_at(count):
        replicates = [running.Replicate(study, "logit", (1,), seed) for seed in range(count)]
        scores = running.run(replicates, tmp_path / "cache", 1, "")
        return list(scores.value[scores.measure == "at"])

    first, resumed = finished_at(2), finished_at(3)
    assert resumed[:2] == first
    source.write_text("tolerance = 2")
    assert min(finished_at(3)) > max(resumed)
    assert len(list(tmp_path.glob("cache/clocked/*"))) == 1


def test_figures_beyond_monte_carlo_error_are_marked_and_failures_are_counted():
    # Published: 0.0862 and 0.0312. With 4 replicates of SD 0.01155, the margin is 0.0339.
    centres = {"cart": 0.0862 + 0.035, "tree": 0.02, "logit": 0.0312 + 0.033}
    rows = [
        (method, (1, 300), seed, "uncured_mse", centre + step)
        for method, centre in centres.items()
        for seed, step in enumerate([-0.01, -0.01, 0.01, 0.01])
    ]
    rows.append(("spline", (1, 300), 0, "failed", 1.0))
    scores = pd.DataFrame(rows, columns=["method", "cell", "seed", "measure", "value"])
    table = BY_NAME["aselisewine-1"]._replace(measures=["uncured_mse"])
    figures = compare(table, scores)
    text = every_cell(table, figures, scores)
    cells = (
        "0.0862 | 0.1212 ± 0.0058 † | 0.0200 ± 0.0058 | 0.0417 | none | 0.0312 | 0.0642 ± 0.0058"
    )
    assert f"| 1 | 300 | {cells} |" in text
    assert "Failed, and left out: Spline 1 of 1." in text
    ending = "| 0.0862 | 0.1212 ± 0.0058 | 0.0200 ± 0.0058 | 0 of 1 | 1 of 1 |"
    assert overview([(table, figures, scores)]).endswith(ending)
