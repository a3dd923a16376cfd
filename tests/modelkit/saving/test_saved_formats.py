"""Files of every format go on opening, with the answers that they gave when they were saved."""

import copy
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import curetree
import hetglmm
from _modelkit.saving.archive import FORMAT
from tests.saved.cases import (
    CASES,
    answers,
    assert_same,
    fitted,
    has_baseline,
    package,
    with_groups,
    without_groups,
)

ROOT = Path(__file__).parents[3]
FILES = sorted(f for f in ROOT.glob("tests/saved/format-*/*") if f.suffix != ".json")
ELSEWHERE = """
import json, pickle, sys
from pathlib import Path
from tests.saved import cases

found = {}
for file in Path(sys.argv[1]).iterdir():
    load = cases.package(file.stem).load if file.suffix == ".saved" else None
    results = load(file) if load else pickle.loads(file.read_bytes())
    ask = cases.without_groups if file.suffix == ".rowless" else cases.answers
    found[file.name] = ask(file.stem, results)
print(json.dumps(found))
"""


def test_the_current_format_has_a_file_for_every_kind_of_result():
    saved = {file.stem for file in FILES if file.parent.name == f"format-{FORMAT}"}
    assert saved >= set(CASES)


def fields_by_type(*files):
    found = set()
    for file in files:
        with zipfile.ZipFile(file) as archive:
            json.loads(
                archive.read("model.json"),
                object_hook=lambda own: found.add((own["$"], *sorted(own))) if "$" in own else None,
            )
    return found


def test_the_fields_that_are_written_are_those_of_the_current_formats_files(tmp_path):
    """Records are saved field by field, so to rename or add one is to change the format."""
    current = [file for file in FILES if file.parent.name == f"format-{FORMAT}"]
    for file in current:
        name, has_rows = file.name.partition(".")[0], ".rows" in file.suffixes
        package(name).load(file).save(tmp_path / file.name, rows=has_rows, **with_groups(name))
    pinned = fields_by_type(*current)
    assert fields_by_type(*tmp_path.iterdir()) == pinned
    for files in curetree.saving.FILES, hetglmm.saving.FILES:
        assert {kind for kind, *_ in pinned} >= set(files.types)


@pytest.mark.parametrize("name", ["penalized_correlated", "probit_strata"])
def test_a_bootstrap_of_an_old_file_writes_its_notes_afresh(name):
    old = package(name).load(ROOT / f"tests/saved/format-2/{name}.rows.{package(name).__name__}")
    notes = old.bootstrap(4, rng=0).summary().notes
    assert notes == fitted(name).bootstrap(4, rng=0).summary().notes


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}/{file.name}")
def test_an_old_file_gives_its_answers_and_can_be_saved_again(file, tmp_path):
    name, has_rows = file.name.partition(".")[0], ".rows" in file.suffixes
    expected = json.loads(file.with_name(f"{name}.json").read_text())
    of_rows = expected.pop("fitted", None)
    exact = expected.pop("with_rows", {})
    expected |= exact if has_rows else {}
    results = package(name).load(file)
    assert_same(answers(name, results), expected)
    if has_rows:
        np.testing.assert_allclose(results.predict(), of_rows, rtol=1e-7)
    is_tested = any("[0.025" in table.header for table in results.summary().tables)
    assert ("[0.1" in str(results.summary(alpha=0.2))) == is_tested
    results.save(tmp_path / "again", rows=has_rows, **with_groups(name))
    assert_same(answers(name, package(name).load(tmp_path / "again")), expected)


def test_files_and_pickles_answer_in_another_process(tmp_path):
    for name in ("penalized_bootstrap", "glmm_transforms", "tree_bootstrap", "learner"):
        results = copy.copy(fitted(name))
        results.save(tmp_path / f"{name}.saved", **with_groups(name))
        (tmp_path / f"{name}.pickled").write_bytes(pickle.dumps(results))
        results.remove_data()
        (tmp_path / f"{name}.rowless").write_bytes(pickle.dumps(results))
    command = [sys.executable, "-c", ELSEWHERE, tmp_path]
    found = json.loads(subprocess.run(command, cwd=ROOT, check=True, capture_output=True).stdout)
    assert len(found) == 12
    for file, said in found.items():
        ask = without_groups if file.endswith(".rowless") else answers
        name = Path(file).stem
        rounded = has_baseline(name) and not file.endswith(".pickled")
        assert_same(said, ask(name, fitted(name)), rounded)
