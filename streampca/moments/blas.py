"""The two BLAS matters that NumPy leaves open: a bare `syrk`, and how many threads it takes."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock
from typing import Any

import numpy as np

from streampca.arrays import Array, as_slice, steps

_STRIP = 256


@cache
def _routine(name: str) -> Any:
    """A routine of SciPy's BLAS, called through ctypes because that frees the GIL."""
    from scipy import LowLevelCallable
    from scipy.linalg import cython_blas

    exported = LowLevelCallable.from_cython(cython_blas, name)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(
        exported.function, exported.signature.encode()
    )
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 10)(address)


def syrk(
    rows: Array, out: Array, *, factor: float = 1, keep: float = 1, outer: bool = False
) -> None:
    """Set the lower triangle of `out` to `keep·out + factor·rowsᵀ·rows` (`outer`: `rows·rowsᵀ`).

    NumPy's own product cannot add in place, and mirrors the triangle on every call.
    """
    depth, size = rows.shape[::-1] if outer else rows.shape
    contiguous = rows.flags.c_contiguous and out.flags.c_contiguous
    if not contiguous or out.shape != (size, size) or out.dtype != rows.dtype:
        raise TypeError("syrk takes C-ordered arrays of one type and matching shapes")
    if not size:
        return
    name, real = {"f": ("ssyrk", ctypes.c_float), "d": ("dsyrk", ctypes.c_double)}[out.dtype.char]
    n, k, stride = (ctypes.byref(ctypes.c_int(i)) for i in (size, depth, max(1, rows.shape[1])))
    alpha, beta = ctypes.byref(real(factor)), ctypes.byref(real(keep))
    # Fortran sees each array transposed: its upper triangle is our lower one.
    form = b"T" if outer else b"N"
    _routine(name)(b"U", form, n, k, alpha, rows.ctypes.data, stride, beta, out.ctypes.data, n)


def strips(size: int) -> Iterator[slice]:
    return map(as_slice, steps(range(size), _STRIP))


def add_lower(total: Array, part: Array) -> None:
    """Add a lower triangle, and little of the rest."""
    for rows in strips(len(total)):
        total[rows, : rows.stop] += part[rows, : rows.stop]


def mirror(matrix: Array) -> Array:
    """Copy the lower triangle over the upper, in place."""
    for rows in strips(len(matrix)):
        corner = np.tril(matrix[rows, rows])
        matrix[rows, rows] = corner + np.tril(corner, -1).T
        for columns in strips(rows.start):
            matrix[columns, rows] = matrix[rows, columns].copy().T
    return matrix


class _ThreadLimit:
    """BLAS has one limit for the process: the first task in sets it, and the last out lifts it."""

    def __init__(self) -> None:
        self.lock, self.users = Lock(), 0
        self.limiter: Any = None

    @contextmanager
    def __call__(self, threads: int) -> Iterator[None]:
        with self.lock:
            if not self.users:
                self.limiter = _controller().limit(limits=threads)
            self.users += 1
        try:
            yield
        finally:
            with self.lock:
                self.users -= 1
                if not self.users:
                    self.limiter.restore_original_limits()


@cache
def _controller() -> Any:
    from threadpoolctl import ThreadpoolController

    _routine("dsyrk")  # The controller sees only the libraries that are loaded.
    return ThreadpoolController().select(user_api="blas")


blas_threads = _ThreadLimit()
