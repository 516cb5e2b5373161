"""The two BLAS matters that NumPy leaves open: a bare `syrk`, and how many threads it takes."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from threading import Lock
from typing import Any

import numpy as np

from streampca.arrays import Array, as_slice, split_range
from streampca.moments.threads import dealt, side_by_side

# A triangle is handled in strips of this many rows, which stay in cache.
_STRIP = 256
_LINE_VALUES = 8
# A wider product is made in bands of this many rows, which threads can share and not change a bit.
_WIDEST_SYRK = 1024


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
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (exported.signature.count(",") + 1))(address)


def syrk(
    rows: Array,
    out: Array,
    *,
    factor: float = 1,
    keep: float = 1,
    outer: bool = False,
    threads: int = 1,
) -> None:
    """Set the lower triangle of `out` to `keep·out + factor·rowsᵀ·rows` (`outer`: `rows·rowsᵀ`).

    NumPy's own product cannot add in place, and mirrors the triangle on every call.
    """
    depth, size = rows.shape[::-1] if outer else rows.shape
    has_whole_rows = rows.shape[1] < 2 or rows.strides[1] == rows.itemsize
    contiguous = has_whole_rows and out.flags.c_contiguous
    if not contiguous or out.shape != (size, size) or out.dtype != rows.dtype:
        raise TypeError("syrk takes C-ordered arrays of one type and matching shapes")
    kind, real = {"f": ("s", ctypes.c_float), "d": ("d", ctypes.c_double)}[out.dtype.char]
    alpha, beta = ctypes.byref(real(factor)), ctypes.byref(real(keep))
    k, stride, out_stride = map(
        _integer, (depth, max(1, rows.shape[1], rows.strides[0] // rows.itemsize), size)
    )
    # Fortran sees each array transposed: its upper triangle is our lower one.
    forms = (b"T", b"N") if outer else (b"N", b"T")

    def add_band(band: slice) -> None:
        n, own = _integer(band.stop - band.start), (rows[band] if outer else rows[:, band])
        operand, corner = (own.ctypes.data, stride), (out[band, band].ctypes.data, out_stride)
        _routine(f"{kind}syrk")(b"U", forms[0], n, k, alpha, *operand, beta, *corner)
        if band.start:
            earlier, left = (rows.ctypes.data, stride), (out[band].ctypes.data, out_stride)
            sizes = _integer(band.start), n, k
            _routine(f"{kind}gemm")(*forms, *sizes, alpha, *earlier, *operand, beta, *left)

    def add_bands(numbers: list[int]) -> None:
        for number in numbers:
            add_band(bands[number])

    bands = list(map(as_slice, split_range(range(size), _WIDEST_SYRK)))
    hands = dealt(len(bands), max(1, min(threads, len(bands))))
    side_by_side([partial(add_bands, hand) for hand in hands])


def add_squares(scatter: Array, rows: Array, factor: float = 1, threads: int = 1) -> None:
    """Add `factor·rowsᵀ·rows` to a scatter matrix, or to a diagonal."""
    if scatter.ndim == 2:
        syrk(rows, scatter, factor=factor, threads=threads)
    else:
        scatter += factor * np.einsum("ij,ij->j", rows, rows)


def _integer(value: int) -> Any:
    return ctypes.byref(ctypes.c_int(value))


def zero_square(size: int) -> Array:
    """On a cache line, for the kernel; and taking memory only as it is written to."""
    raw = np.zeros(size * size + _LINE_VALUES)
    start = -raw.ctypes.data // 8 % _LINE_VALUES
    return raw[start : start + size * size].reshape(size, size)


def strips(size: int) -> Iterator[slice]:
    return map(as_slice, split_range(range(size), _STRIP))


def add_lower(total: Array, part: Array) -> None:
    """Add a lower triangle, and little of the rest; or a diagonal."""
    for rows in strips(len(total)):
        place = (rows, slice(rows.stop))[: total.ndim]
        total[place] += part[place]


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
