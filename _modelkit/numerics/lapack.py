"""SciPy's LAPACK and BLAS, called from kernels in place and without allocation.

Fortran takes every argument by address, so each routine borrows `sizes`: four integers of the width
that SciPy was built with.
"""

import ctypes
from typing import Any

import numpy as np
from llvmlite import binding
from numba import extending, types
from numpy.typing import NDArray

from _modelkit.numerics.compiled import Floats, lean_kernel

Sizes = NDArray[np.signedinteger]


def blank_sizes() -> Sizes:
    """Room for the integer arguments of any routine here."""
    return np.zeros(4, dtype=_INTEGER)


def _integer_type() -> type[np.signedinteger]:
    """Ask LAPACK for its version, and see how many bytes of the answer it writes."""
    address = extending.get_cython_function_address("scipy.linalg.cython_lapack", "ilaver")
    version = np.full((3, 2), -1, dtype=np.int32)
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(address)(*(part.ctypes.data for part in version))
    return np.int32 if version[0, 1] == -1 else np.int64


def _routine(library: str, name: str, n_arguments: int) -> Any:
    """Linked by name, since a kernel that held the address could not be cached."""
    address = extending.get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    binding.add_symbol(f"hetglmm_{name}", address)
    return types.ExternalFunction(f"hetglmm_{name}", types.void(*[types.voidptr] * n_arguments))


_INTEGER = _integer_type()
_dpotrf = _routine("lapack", "dpotrf", 5)
_dpotri = _routine("lapack", "dpotri", 5)
_dsyev = _routine("lapack", "dsyev", 9)
_dsyrk = _routine("blas", "dsyrk", 10)
_dsymm = _routine("blas", "dsymm", 12)
_L, _N, _U, _T, _V = (np.array([ord(letter)], dtype=np.uint8) for letter in "LNUTV")
_ZERO, _ONE, _MINUS_ONE = np.zeros(1), np.ones(1), -np.ones(1)


@lean_kernel
def factor_square(columns: Floats, panel: Floats, sizes: Sizes) -> bool:
    """The lower Cholesky factor of a square by columns less panelᵀpanel, if there is one."""
    sizes[0], sizes[1] = panel.shape[1], len(panel)
    n, k, lower, square = sizes.ctypes, sizes[1:].ctypes, _L.ctypes, columns.ctypes
    _dsyrk(lower, _N.ctypes, n, k, _MINUS_ONE.ctypes, panel.ctypes, n, _ONE.ctypes, square, n)
    _dpotrf(lower, n, square, n, k)
    return bool(sizes[1] == 0)


@lean_kernel
def invert_square(columns: Floats, panel: Floats, product: Floats, sizes: Sizes) -> None:
    """Turn that factor into the lower triangle of the inverse, and multiply the panel by it."""
    sizes[0], sizes[1] = panel.shape[1], len(panel)
    n, k, lower, square = sizes.ctypes, sizes[1:].ctypes, _L.ctypes, columns.ctypes
    _dpotri(lower, n, square, n, sizes[2:].ctypes)
    one, zero = _ONE.ctypes, _ZERO.ctypes
    _dsymm(lower, lower, n, k, one, square, n, panel.ctypes, n, zero, product.ctypes, n)


@lean_kernel
def eigenvectors(matrix: Floats, values: Floats, spare: Floats, sizes: Sizes) -> None:
    """Replace the rows of a symmetric matrix by its eigenvectors. `spare` is thrice as long."""
    sizes[0], sizes[1] = len(matrix), len(spare)
    n, room, status = sizes.ctypes, sizes[1:].ctypes, sizes[2:].ctypes
    _dsyev(_V.ctypes, _L.ctypes, n, matrix.ctypes, n, values.ctypes, spare.ctypes, room, status)


@lean_kernel
def row_products(rows: Floats, count: int, out: Floats, sizes: Sizes) -> None:
    """Write the inner products of the first `count` rows to the lower triangle of `out`."""
    sizes[0], sizes[1], sizes[2] = count, rows.shape[1], out.shape[1]
    n, k, stride = sizes.ctypes, sizes[1:].ctypes, sizes[2:].ctypes
    one, zero = _ONE.ctypes, _ZERO.ctypes
    _dsyrk(_U.ctypes, _T.ctypes, n, k, one, rows.ctypes, k, zero, out.ctypes, stride)
