"""Eigenpairs by LAPACK, which works in a copy of the matrix."""

import numpy as np

from streampca.arrays import Array
from streampca.errors import BudgetError, size_text
from streampca.moments.blas import strips
from streampca.solvers.rank import Wanted
from streampca.solvers.symmetric import Eigen, Symmetric

# From this size on, the workspace of divide and conquer has a size that overflows 32 bits.
_OVERFLOWING_SIZE = 32_767
# Below this size, one call of LAPACK's own driver is the quickest.
_LEAST_STAGED_SIZE = 256
# Reflections are applied this many at a time, which makes them products of matrices.
_REFLECTIONS = 128
#: The vectors' worth of workspace that any way of solving may take, beside its results.
WORKING_VECTORS = 512


def whole_bytes(size: int) -> float:
    """A copy, all the vectors, and as much again to work in."""
    return 3 * 8 * size**2 if size < _OVERFLOWING_SIZE else np.inf


def vector_bytes(size: int, count: int) -> float:
    """The vectors, once as they are found and once in order, and the workspace."""
    return 8 * size * (2 * count + WORKING_VECTORS)


def check_room(count: int, need: float, room: float) -> None:
    if need > room:
        raise BudgetError(
            f"{count:,} components need {size_text(need)} beside the sums, and the memory budget "
            f"leaves {size_text(max(0, room))}. Raise memory, or ask for fewer."
        )


def all_values(matrix: Symmetric) -> Array:
    """Every eigenvalue, largest first."""
    from scipy.linalg import eigvalsh

    return eigvalsh(matrix.for_lapack(), lower=False, overwrite_a=True, check_finite=False)[::-1]


def subset(matrix: Symmetric, count: int) -> Eigen:
    """Only the vectors that are wanted, which takes one copy of the matrix."""
    from scipy.linalg import eigh

    size = len(matrix)
    values, vectors = eigh(
        matrix.for_lapack(),
        lower=False,
        overwrite_a=True,
        check_finite=False,
        subset_by_index=(max(0, size - count), size - 1),
    )
    return Eigen(values[::-1], np.ascontiguousarray(vectors.T[::-1]))


def whole(matrix: Symmetric, wanted: Wanted, spare: int) -> Eigen:
    """Every eigenvalue, and the vectors that are wanted.

    Reflections make the matrix tridiagonal, and are then undone on only the vectors that are kept.
    """
    from scipy.linalg import eigh_tridiagonal, lapack

    size = len(matrix)
    if size < _LEAST_STAGED_SIZE:
        values, vectors = np.linalg.eigh(matrix.for_lapack(), "U")
        count = wanted.count(values[::-1]) or wanted.limit
        return Eigen(values[::-1], np.ascontiguousarray(vectors.T[::-1][: count + spare]))
    workspace = int(lapack.dsytrd_lwork(size)[0])
    reflectors, diagonal, beside, strengths, _ = lapack.dsytrd(
        matrix.for_lapack(), lwork=workspace, overwrite_a=True
    )
    values, vectors = eigh_tridiagonal(diagonal, beside)
    count = wanted.count(values[::-1]) or wanted.limit
    vectors = np.ascontiguousarray(vectors.T[::-1][: count + spare])
    _reflect_back(matrix, vectors, reflectors.T[1:], strengths)
    return Eigen(values[::-1], vectors)


def _reflect_back(matrix: Symmetric, vectors: Array, reflectors: Array, strengths: Array) -> None:
    """Apply each I − strength·rᵀr in turn. Row i of `reflectors` has r's entries before its 1."""
    groups = []
    for start in range(0, len(strengths), _REFLECTIONS):
        own = strengths[start : start + _REFLECTIONS]
        rows = reflectors[start : start + len(own), : start + len(own)]
        rows[:, start:] = np.tril(rows[:, start:], -1) + np.eye(len(own))
        # Together they are I − rowsᵀ·mixing·rows.
        coupling = np.eye(len(own)) + own[:, np.newaxis] * np.triu(rows @ rows.T, 1)
        groups.append((rows, np.linalg.inv(coupling) * own))

    def reflect(some: slice) -> None:
        for rows, mixing in groups:
            reached = vectors[some, : rows.shape[1]]
            reached -= (reached @ rows.T @ mixing) @ rows

    matrix.share(reflect, strips(len(vectors)))
