"""The cache of compiled kernels never gives an old answer, and never fails a call."""

import errno
import importlib
import sys
import tempfile
from pathlib import Path

import numba
import pytest

SOURCES = {
    "__init__": "",
    "settings": "SHIFT = 1.0\n",
    "report": "TITLE = 'a file that no kernel imports'\n",
    "inner": (
        "from _modelkit.numerics.compiled import kernel\n"
        "from toy.settings import (\n    SHIFT,\n)\n"
        "@kernel\ndef shifted(x):\n    return x + SHIFT\n"
    ),
    "outer": (
        "from _modelkit.numerics.compiled import kernel\n"
        "from toy import inner\n"
        "@kernel\ndef doubled(x):\n    return 2 * inner.shifted(x)\n"
    ),
}


def forget_toy():
    for name in [name for name in sys.modules if name.partition(".")[0] == "toy"]:
        del sys.modules[name]


def imported():
    """The outer kernel, as a new process would find it."""
    forget_toy()
    return importlib.import_module("toy.outer").doubled


def run():
    """The outer kernel's value at 1, and whether it came from the cache."""
    doubled = imported()
    return doubled(1.0), bool(doubled.stats.cache_hits)


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def toy(tmp_path, monkeypatch):
    package = tmp_path / "toy"
    package.mkdir()
    for name, source in SOURCES.items():
        (package / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    yield package
    forget_toy()


def test_only_a_change_to_what_a_kernel_imports_compiles_it_again(toy):
    assert run() == (4.0, False)
    edit(toy / "report.py", "a file", "any file")
    assert run() == (4.0, True)
    edit(toy / "inner.py", "x + SHIFT", "x - SHIFT")
    assert run() == (0.0, False)
    edit(toy / "settings.py", "1.0", "5.0")
    assert run() == (-8.0, False)
    assert run() == (-8.0, True)
    assert len(list(toy.glob("__pycache__/*"))) == 1


def test_a_process_that_outlives_an_upgrade_leaves_no_old_kernel_behind(toy):
    old = imported()
    edit(toy / "settings.py", "1.0", "5.0")
    assert old(1.0) == 4.0
    assert run() == (12.0, False)


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:300] + bytes(99) + b[399:]]
)
def test_a_damaged_file_is_replaced(toy, damage):
    run()
    for path in toy.glob("__pycache__/*"):
        path.write_bytes(damage(path.read_bytes()))
    assert run() == (4.0, False)
    assert run() == (4.0, True)


def test_a_full_disk_costs_only_time(toy, monkeypatch):
    def fill(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    run()
    edit(toy / "settings.py", "1.0", "5.0")
    monkeypatch.setattr(Path, "write_bytes", fill)
    assert run() == run() == (12.0, False)
    assert len(list(toy.glob("__pycache__/*"))) == 1


def test_having_no_writable_folder_costs_only_time(toy, monkeypatch):
    def refuse(**_):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setenv("XDG_CACHE_HOME", str(toy / "home"))
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    assert run() == run() == (4.0, False)
