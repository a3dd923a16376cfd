"""What a saved file holds, what loading it may run, and files that are not what they should be."""

import io
import json
import os
import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest
import sklearn.base
import skops.io
from scipy import special, stats
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import curetree
import hetglmm
from _modelkit.saving import archive
from tests.saved.cases import CASES, fitted, new_patients, package, patients


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def members(path):
    with zipfile.ZipFile(path) as file:
        return {name: file.read(name) for name in file.namelist()}


def rewrite(path, name, change):
    """Let `change` alter a member in place: its parsed JSON, or its bytes."""
    contents = members(path)
    is_json = name.endswith(".json")
    value = json.loads(contents[name]) if is_json else bytearray(contents[name])
    change(value)
    contents[name] = json.dumps(value) if is_json else bytes(value)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        for member, content in contents.items():
            file.writestr(member, content)


def typed(path, kind):
    found = []
    json.loads(members(path)["model.json"], object_hook=lambda d: found.append(d) or d)
    return [fields for fields in found if fields.get("$") == kind]


@pytest.mark.parametrize("name", CASES)
def test_by_default_there_are_no_row_labels_and_no_array_of_rows(name, path):
    def has_rows():
        shapes = [array["shape"] for array in typed(path, "array")]
        return b"patient-1-" in members(path)["model.json"], any(160 in shape for shape in shapes)

    fitted(name).save(path)
    assert has_rows() == (False, False)
    fitted(name).save(path, rows=True)
    assert has_rows() == (True, True)


def test_without_rows_the_size_does_not_grow_with_them(path):
    sizes = []
    for n in (200, 2000):
        hetglmm.glmm("basal ~ x + (1 | study)", patients(n)).fit().save(path)
        sizes.append(sum(map(len, members(path).values())))
    assert sizes[1] < 1.02 * sizes[0]


@pytest.mark.parametrize(
    ("build", "bars"),
    [
        (hetglmm.glmm, "(1 | person)"),
        (hetglmm.glmm, "(x | factor(person))"),
        (hetglmm.glmm, "(1 | C(person)) + (1 | person:stage)"),
        (hetglmm.penalized_glmm, "(x | person)"),
    ],
)
def test_by_default_no_group_is_saved_and_each_is_new(build, bars, path):
    table = patients().assign(person=lambda t: "person-" + t["site"].astype(str))
    table = table.astype({"person": "category"})
    results = build(f"size ~ x + {bars}", table).fit().bootstrap(3, rng=0)
    results.save(path)
    contents = b"".join(members(path).values())
    assert b"person-" not in contents
    for effects in results.random_effects.values():
        for value in effects.to_numpy()[effects != 0]:
            assert value.tobytes() not in contents and repr(float(value)).encode() not in contents
    loaded = hetglmm.load(path)
    with pytest.warns(UserWarning, match="treat every one of them as new"):
        assert np.allclose(loaded.predict(table), results.predict(table, "marginal"))
    *notes, last = loaded.summary().notes
    assert notes == results.summary().notes and "as new" in last
    with pytest.raises(ValueError, match="group_effects=True"):
        _ = loaded.random_effects
    results.remove_data()
    assert b"person-" not in pickle.dumps(results)


def test_an_effect_for_each_row_counts_as_rows(path):
    table = patients().rename_axis("id").reset_index()
    results = hetglmm.glmm("count ~ x + (1 | id) + (1 | study)", table, family="poisson").fit()
    results.save(path, group_effects=True)
    assert b"patient-1-" not in members(path)["model.json"]
    new = table.drop(columns="id")
    loaded = hetglmm.load(path)
    assert np.allclose(loaded.predict(new), results.predict(new))
    assert list(loaded.random_effects) == ["study"]
    assert np.allclose(loaded.random_effects["study"], results.random_effects["study"])


def test_an_effect_for_each_weighted_row_counts_as_rows(path):
    table = patients().rename_axis("id").reset_index().assign(copies=2)
    model = hetglmm.glmm("count ~ x + (1 | id)", table, family="poisson", freq_weights="copies")
    results = model.fit()
    results.save(path, group_effects=True)
    assert b"patient-1-" not in members(path)["model.json"]
    (marks,) = hetglmm.load(path).plot_effects().axes[0].get_lines()[1:]
    assert np.allclose(marks.get_xdata(), results.fe_params["x"])


def test_the_categories_of_a_column_do_not_give_away_identifiers(path):
    table = patients().rename_axis("id").reset_index().astype({"id": "category"})
    results = hetglmm.glmm(f"size ~ x + I(id == {table['id'][0]!r})", table).fit()
    with pytest.raises(ValueError, match="categories of 'id'"):
        results.save(path)
    table["person"] = pd.Categorical(table["site"].astype(str)).add_categories("elsewhere")
    results = hetglmm.glmm("size ~ x + (1 | factor(person))", table).fit()
    results.save(path, group_effects=True)
    assert b"elsewhere" not in members(path)["model.json"]
    assert np.allclose(hetglmm.load(path).predict(table), results.predict(table))


def test_a_tilde_means_the_home_folder(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    results = hetglmm.glmm("size ~ x", patients()).fit()
    results.save("~/model")
    assert (tmp_path / "model").is_file()
    assert np.allclose(hetglmm.load("~/model").params, results.params)


def test_a_variable_of_the_callers_that_holds_rows_is_saved_only_with_them(path):
    table = patients()
    scope = {"ages": table["age"]}
    formula = "size ~ bs(age, knots=np.quantile(ages, [0.3, 0.7]))"
    results = hetglmm.glmm(formula, table, eval_env=scope).fit()
    with pytest.raises(ValueError, match="your variable ages, whose 160 entries"):
        results.save(path)
    results.save(path, rows=True)
    assert np.allclose(hetglmm.load(path).predict(table), results.predict())


def cure_with(estimator):
    return curetree.mixture_cure("Surv(t, d) ~ learner(estimator, x, w) | 1", patients()).fit()


class Memory(ClassifierMixin, BaseEstimator):
    def fit(self, X, y, sample_weight):
        self.seen_, self.share_ = X, np.average(y, weights=sample_weight)
        return self

    def predict_proba(self, X):
        return np.tile([1 - self.share_, self.share_], (len(X), 1))


@pytest.mark.parametrize(
    "estimator",
    [
        KNeighborsClassifier(40, algorithm="brute"),
        make_pipeline(StandardScaler(), CalibratedClassifierCV(SVC(), cv=2, ensemble=False)),
        Memory(),
    ],
    ids=["neighbours", "support vectors", "unknown"],
)
def test_a_learner_that_keeps_rows_is_saved_only_with_them(estimator, path):
    results = cure_with(estimator)
    for call in (lambda: results.save(path), results.remove_data):
        with pytest.raises(ValueError, match="keeps patients' rows"):
            call()
    assert not path.exists()
    results.save(path, rows=True)
    trusted = []
    if isinstance(estimator, Memory):
        trusted = [f"{Memory.__module__}.Memory"]
        with pytest.raises(ValueError, match=r"load\(path, trusted=\[.*Memory"):
            curetree.load(path)
    loaded = curetree.load(path, trusted=trusted)
    assert loaded.predict(new_patients()).equals(results.predict(new_patients()))


@pytest.mark.parametrize(
    "estimator",
    [RandomForestClassifier(3, max_depth=2), HistGradientBoostingClassifier(max_iter=3)],
    ids=["forest", "binned boosting"],
)
def test_ensembles_of_trees_load_unasked_and_hold_no_weights_of_rows(estimator, path):
    results = cure_with(estimator)
    results.save(path)
    assert curetree.load(path).predict(new_patients()).equals(results.predict(new_patients()))
    for learner in typed(path, "learner"):
        start, (size,) = learner["skops"]["start"], learner["skops"]["shape"]
        inner = members(io.BytesIO(members(path)["arrays.bin"][start : start + size]))
        arrays = [np.load(io.BytesIO(inner[name])) for name in inner if name.endswith(".npy")]
        # Each fold's 128 patients make over 128 weighted rows. Bins have up to 127 edges.
        assert max(array.size for array in arrays if array.dtype.kind == "f") < 128


def test_a_learner_that_this_scikit_learn_cannot_read_names_both_releases(path, monkeypatch):
    def changed_layout(self, state):
        raise KeyError("nodes")

    results = cure_with(DecisionTreeClassifier(max_depth=1))
    with monkeypatch.context() as earlier:
        earlier.setattr(sklearn.base, "__version__", "1.0.2")
        results.save(path)
    monkeypatch.setattr(DecisionTreeClassifier, "__setstate__", changed_layout)
    both = f"saved under scikit-learn 1.0.2, and scikit-learn {sklearn.__version__} cannot read"
    with pytest.raises(ValueError, match=both):
        curetree.load(path)


def test_a_learner_loads_where_scikit_learn_has_since_added_a_setting(path, monkeypatch):
    def earlier_state(self, state=DecisionTreeClassifier.__getstate__):
        return {name: value for name, value in state(self).items() if name != "ccp_alpha"}

    results = cure_with(DecisionTreeClassifier(max_depth=1))
    with monkeypatch.context() as earlier:
        earlier.setattr(DecisionTreeClassifier, "__getstate__", earlier_state)
        results.save(path, rows=True)
    assert curetree.load(path).predict(new_patients()).equals(results.predict(new_patients()))


def test_a_learners_tree_that_points_outside_itself_is_refused(path, monkeypatch):
    def spoilt(estimator, dumps=skops.io.dumps):
        estimator.tree_.children_left[0] = 10_000
        return dumps(estimator)

    monkeypatch.setattr(skops.io, "dumps", spoilt)
    cure_with(DecisionTreeClassifier(max_depth=1)).save(path)
    with pytest.raises(ValueError, match="position is not valid"):
        curetree.load(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda tree: tree["nodes"].pop(),
        lambda tree: tree["nodes"].reverse(),
        lambda tree: tree["coef"].update(shape=[len(tree["nodes"]), 1]),
        lambda tree: tree["coef"].update(start=10**9),
        lambda tree: tree["coef"].update(dtype="O"),
        lambda tree: tree["coef"].update({"$": "os.system"}),
    ],
)
def test_a_tree_that_does_not_add_up_is_refused(change, path):
    fitted("tree").save(path)
    rewrite(path, "model.json", lambda record: change(record["estimates"]["parts"]["incidence"]))
    with pytest.raises(ValueError, match=r"does not hold results as save\(\) writes them"):
        curetree.load(path)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("glmm", lambda spec, own: own["effects"]["loadings"].update(shape=[1, 4])),
        ("glmm", lambda spec, own: own["effects"]["modes"].update(shape=[5, 2])),
        ("glmm", lambda spec, own: own["covariance"]["values"].update(shape=[2, 2])),
        ("glmm", lambda spec, own: own["containment"]["root"].update(shape=[1, 1])),
        ("glmm", lambda spec, own: spec["random"]["items"][0].update(factor=3)),
        (
            "glmm",
            lambda spec, own: spec["groupings"]["items"][0]["part_levels"]["items"][0][
                "items"
            ].pop(),
        ),
        ("glmm", lambda spec, own: spec.update(family=["binomial", "os.system"])),
        ("glmm", lambda spec, own: spec.update(unheard_of=1)),
        (
            "glmm_quadrature",
            lambda spec, own: spec["options"]["rule"]["points"].update(items=[10**9]),
        ),
        ("penalized_correlated", lambda spec, own: spec["options"]["entries"].update(rows=[9])),
        ("logit_cox", lambda spec, own: spec["latency"]["scaling"]["centre"].update(shape=[3])),
        ("logit_cox", lambda spec, own: own["spread"]["root"].update(shape=[1, 1])),
    ],
)
def test_records_that_do_not_fit_together_are_refused(name, change, path):
    fitted(name).save(path, rows=True)
    rewrite(path, "model.json", lambda record: change(record["spec"], record["estimates"]))
    with pytest.raises(ValueError, match=r"does not hold results as save\(\) writes them"):
        package(name).load(path)


def test_kept_rows_in_a_group_that_does_not_exist_are_refused(path):
    fitted("glmm").save(path, rows=True)
    start = json.loads(members(path)["model.json"])["rows"]["groups"]["start"]
    rewrite(path, "arrays.bin", lambda content: content.__setitem__(start, 99))
    with pytest.raises(ValueError, match="position is not valid"):
        hetglmm.load(path)


@pytest.mark.parametrize(
    "code",
    [
        "open(MARK, 'w').write(str(x))",
        "x.to_csv(MARK)",
        "np.save(MARK, x)",
        "x.apply('to_csv', path_or_buf=MARK)",
        "__import__('os').mkdir(MARK) + x",
        "x.__class__.to_csv(x, MARK)",
        "(lambda: x.to_csv(MARK))()",
    ],
)
def test_a_file_cannot_choose_code_to_run(code, path):
    mark = path.with_name("mark.npy")
    fitted("glm").save(path)

    def plant(record):
        (design,) = record["spec"]["recipe"]["designs"]["items"]
        term = design["variables"]["x"]["expression"]
        term["code"] = code.replace("MARK", repr(str(mark)))

    rewrite(path, "model.json", plant)
    with pytest.raises(ValueError, match="may not run unasked"):
        hetglmm.load(path).predict(new_patients())
    assert not mark.exists()


def test_your_own_functions_and_unknown_methods_need_your_word(path):
    def squash(values):
        return np.tanh(values)

    results = hetglmm.glmm("size ~ squash(x) + stats.norm.cdf(w)", patients()).fit()
    results.save(path)
    functions = {"squash": squash, "stats": stats}
    with pytest.raises(ValueError, match=r"load\(path, functions=\{'squash': squash\}\)"):
        hetglmm.load(path)
    with pytest.raises(ValueError, match=r"trusted=\['stats.norm.cdf\(w\)'\]"):
        hetglmm.load(path, functions=functions)
    loaded = hetglmm.load(path, functions=functions, trusted=["stats.norm.cdf(w)"])
    expected = results.predict(new_patients())
    assert loaded.predict(new_patients()).equals(expected)
    results.remove_data()
    assert results.predict(new_patients()).equals(expected)


@pytest.mark.parametrize(
    "term",
    [
        "ln(dose) + special.expit(x)",
        "study.map(scores)",
        "study.isin(early)",
        "I((visit - start).dt.days)",
        "I((visit - visit.min()) / pd.Timedelta(days=7))",
        "C(day) + C(month)",
        "C(band, Treatment(1))",
        "te(cr(x, df=3), cc(w, df=3), constraints='center')",
        "Q('HLA-A') + ifelse(x > 0, 'up', 'down') + I(w^2)",
        "C(nullable) + flag",
    ],
)
def test_ordinary_terms_and_labels_need_nothing_from_the_caller(term, path):
    table, start = patients(), pd.Timestamp("2020-01-01", tz="Europe/Paris")
    table["visit"] = start + pd.to_timedelta(40 * table["site"], "D")
    table["day"], table["band"] = table["visit"].dt.date.where(table["x"] > 0, start.date()), 0
    table["month"] = pd.PeriodIndex(np.where(table["w"] > 0, "2020-01", "2020-02"), freq="M")
    table["band"] = pd.qcut(table["age"], 3)
    table["nullable"], table["flag"] = (table["site"] % 4).astype("Int8"), table["x"] > 0
    scope = {"ln": np.log, "special": special, "pd": pd, "start": start, "early": {"A", "B"}}
    scope["scores"] = dict(zip("ABCDEF", [1, 2, 2, 3, 5, 8.5], strict=True))
    results = hetglmm.glmm(f"size ~ {term} + (1 | visit)", table, eval_env=scope).fit()
    results.save(path, group_effects=True)
    assert np.allclose(hetglmm.load(path).predict(table[:9]), results.predict()[:9], rtol=1e-12)


def test_kept_rows_keep_their_index_weights_and_gaps(path):
    table = patients().assign(n=np.arange(160) % 3, x=lambda t: t["x"].mask(t["site"] == 0))
    table.index = pd.MultiIndex.from_arrays([table["study"], range(160)], names=["a", None])
    results = curetree.mixture_cure("Surv(t, d) ~ x + study | w", table, freq_weights="n").fit()
    results.save(path, rows=True)
    loaded = curetree.load(path)
    pd.testing.assert_series_equal(loaded.posterior_uncured, results.posterior_uncured)
    assert str(loaded.summary(0.2)) == str(results.summary(0.2))


def test_a_file_that_is_cut_short_or_has_any_byte_changed_is_refused_or_unharmed(path):
    fitted("glm").save(path)
    whole, expected = path.read_bytes(), fitted("glm").params
    for length in range(0, len(whole), 97):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="cut short or damaged"):
            hetglmm.load(path)
    for place in range(0, len(whole), 7):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            assert hetglmm.load(path).params.equals(expected)
        except ValueError as error:
            assert str(path) in str(error)


def test_foreign_files_are_refused(path):
    numpy_file = io.BytesIO()
    np.savez(numpy_file, x=np.ones(3))
    for content in (pickle.dumps(fitted("glm")), b"t,d\n1,0\n", numpy_file.getvalue()):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"not a file that save\(\) wrote"):
            hetglmm.load(path)
    with pytest.raises(FileNotFoundError):
        hetglmm.load(path.with_name("absent"))


@pytest.mark.parametrize(("name", "other"), [("glm", curetree), ("tree", hetglmm)])
def test_the_other_packages_file_and_a_newer_format_name_the_remedy(name, other, path):
    fitted(name).save(path)
    with pytest.raises(ValueError, match=f"Open it with {package(name).__name__}.load"):
        other.load(path)
    rewrite(path, "format.json", lambda header: header.update(format=archive.FORMAT + 1))
    with pytest.raises(ValueError, match="Upgrade hetglmm-curetree"):
        package(name).load(path)


def test_the_limit_is_on_the_unpacked_size(path, monkeypatch):
    fitted("glm").save(path)
    rewrite(path, "arrays.bin", lambda content: content.extend(bytes(2_000_000)))
    monkeypatch.setitem(archive.LIMITS, "arrays.bin", 1_000_000)
    assert path.stat().st_size < 20_000
    with pytest.raises(ValueError, match=r"too large to load.*the limit is 1,000,000"):
        hetglmm.load(path)
    monkeypatch.setitem(archive.LIMITS, "arrays.bin", 2_000)
    with pytest.raises(ValueError, match=r"too large to save.*without rows"):
        fitted("glm").save(path, rows=True)


@pytest.mark.parametrize("failure", [OSError("The disk is full."), KeyboardInterrupt()])
def test_a_failure_while_saving_leaves_the_earlier_file_and_nothing_else(
    failure, path, monkeypatch
):
    def fail(descriptor):
        raise failure

    fitted("glm").save(path)
    earlier = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        fitted("glmm").save(path)
    assert path.read_bytes() == earlier
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_saving_over_a_private_file_keeps_it_private(path):
    path.touch(0o600)
    fitted("glm").save(str(path), rows=True)
    assert path.stat().st_mode & 0o777 == 0o600
