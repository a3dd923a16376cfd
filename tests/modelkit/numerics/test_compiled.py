"""What kernels assume of numba and SciPy."""

import gc
import sys

import numpy as np
from numba.core import event
from numpy.testing import assert_allclose
from scipy.linalg import cython_lapack

import hetglmm
from _modelkit.mixed.grouped.laplace import laplace
from _modelkit.numerics import compiled
from _modelkit.numerics.compiled import lean_kernel
from _modelkit.numerics.lapack import blank_sizes, factor_square


def uncached(decorate):
    namespace = {"__name__": __name__}
    exec("def first(rows):\n    row = rows[0]\n    return row[0]", namespace)
    first = decorate(namespace["first"])
    assert first(np.ones((1, 1))) == 1.0
    return first


def test_a_lean_kernel_has_no_runtime_and_so_counts_no_references():
    def counts(kernel):
        return kernel.overloads[kernel.signatures[0]].target_context.enable_nrt

    assert counts(uncached(compiled.kernel))
    lean = uncached(lambda function: compiled.inlined(lean_kernel(function)))
    assert not counts(lean)
    assert "alwaysinline" in lean.inspect_llvm(lean.signatures[0])


def test_lapack_gets_integers_of_the_width_that_it_declares():
    declared = repr(cython_lapack.__pyx_capi__["dpotrf"])
    assert blank_sizes().itemsize == (4 if "char *, int *" in declared else 8)
    square = np.array([4.0, 2.0, 2.0, 10.0])
    assert factor_square(square, np.zeros((0, 2)), blank_sizes())
    assert_allclose(square[[0, 1, 3]], [2.0, 1.0, 3.0])


def test_the_compile_notice_needs_no_stream(monkeypatch, capsys):
    started = event.Event("numba:compile", event.EventStatus.START, {"dispatcher": factor_square})
    notice = compiled._CompileNotice()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", None)
        notice.on_start(started)
    assert notice.shown
    assert capsys.readouterr() == ("", "")


def test_compiling_leaves_the_garbage_collector_as_it_was():
    for switch in gc.disable, gc.enable:
        switch()
        uncached(compiled.kernel)
        assert gc.isenabled() == (switch is gc.enable)


def test_a_family_compiles_no_engine_again():
    def fit(family):
        table = hetglmm.datasets.simulate_studies(family="poisson", rng=0)
        hetglmm.glmm("I(y + 1) ~ x1 + (1 | study)", table, family=family, link="log").fit()
        return len(laplace.signatures)

    assert fit("poisson") == fit("gamma") == fit("gaussian")
