"""The leading eigenpairs of a scatter or Gram matrix in memory, by the cheapest sure way."""

import os
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from streampca.arrays import Array
from streampca.errors import BudgetError, size_text
from streampca.moments.blas import mirror, strips
from streampca.solvers import krylov
from streampca.solvers.rank import Wanted
from streampca.stopping import native_call

#: Up to this size, a result has the same bytes for any number of workers.
REPEATABLE_SIZE = 4096
# Small products are cheap, so iterate until the vectors too are good to about seven digits.
_POLISHED = 1e-8
_ENOUGH = 1e-2
# The blocks that a step holds beside the basis.
_KRYLOV_TEMPORARIES = 6


@dataclass(frozen=True, eq=False)
class Eigen:
    #: The leading eigenvalues that are known, largest first: at least one for each vector.
    values: Array
    #: Orthonormal rows.
    vectors: Array


def solve_threads(size: int, workers: int) -> int:
    """LAPACK gives other bytes on other thread counts, so the count follows the size alone."""
    if size > REPEATABLE_SIZE:
        return workers
    return 1 if size <= 1024 else min(os.cpu_count() or 1, 4)


def solve_bytes(size: int, count: int | None, room: float) -> float:
    """The memory that `leading` takes beside the matrix. `count` is None if it is not known."""
    if count and _suits_krylov(size, count) and (need := _krylov_bytes(size, count)) <= room:
        return need
    return _whole_bytes(size) if _whole_bytes(size) <= room else _subset_bytes(size, count or 1)


def leading(matrix: Array, factors: Array, wanted: Wanted, room: float, spare: int = 0) -> Eigen:
    """The eigenpairs of `factors·matrix·factors`, with up to `spare` more vectors than wanted.

    Only the lower triangle is read. The upper one is scratch space.
    """
    size = len(matrix)
    counts = range(1, size // 12 + 1)
    most = bisect_right(counts, room, key=partial(_krylov_bytes, size))
    first = wanted.fixed or (24 if isinstance(wanted.rank, float) else size)
    if _suits_krylov(size, first) and first <= most:
        goal = _POLISHED if size <= REPEATABLE_SIZE else _ENOUGH / 10
        with native_call(size**2 * first):
            search = iterate(matrix, factors, wanted, most, steps=size, goal=goal)
        count = search and wanted.count(search.trusted)
        if search and count and search.shortfall(count) < _ENOUGH:
            return Eigen(search.values[:count], search.vectors(min(count + spare, search.width)))
        del search
    with native_call(size**3):
        if _whole_bytes(size) <= room:
            return _whole(matrix, factors, wanted, spare)
        return _subset(matrix, factors, wanted, room, spare)


def iterate(
    matrix: Array, factors: Array, wanted: Wanted, most: int, steps: int, goal: float
) -> krylov.Search | None:
    """Search until the goal is met, or until LAPACK would have been the faster."""
    mirror(matrix)
    search: krylov.Search | None = krylov.Search.start(len(matrix), wanted)
    allowance, shortfall = len(matrix), np.inf
    while search and not search.is_complete and search.steps < steps and allowance > 0:
        width, earlier = len(search.block), shortfall
        image = (search.block * factors) @ matrix
        image *= factors
        search = krylov.advance(search, image, _basis_size(width))
        count, allowance = wanted.count(search.trusted), allowance - width
        shortfall = search.shortfall(count) if count else np.inf
        late = 3 * allowance < 2 * len(matrix)
        if shortfall <= goal or (late and _is_hopeless(earlier, shortfall, allowance / width)):
            break
        search = krylov.widened(search, wanted, most)
    return search


def _is_hopeless(earlier: float, now: float, steps_left: float) -> bool:
    """Whether it would fall short even at three times the pace of its last step."""
    return now < earlier < np.inf and now * (now / earlier) ** (3 * max(0, steps_left)) > _ENOUGH


def _basis_size(block: int) -> int:
    """Each step decomposes a matrix of this size, so wide blocks keep fewer of their past."""
    return max(3 * block, min(6 * block, 1536))


def _suits_krylov(size: int, count: int) -> bool:
    return size >= 512 and count <= size // 12


def _krylov_bytes(size: int, count: int) -> float:
    block = krylov.block_for(count)
    basis = _basis_size(block)
    return 8 * size * (basis + _KRYLOV_TEMPORARIES * block) + krylov.projection_bytes(basis)


def _whole_bytes(size: int) -> float:
    return 3 * 8 * size**2


def _subset_bytes(size: int, count: int) -> float:
    return 8 * size * (2 * count + 512)


def all_values(matrix: Array, factors: Array) -> Array:
    """Every eigenvalue, largest first."""
    with native_call(len(matrix) ** 3):
        return np.linalg.eigvalsh(matrix * factors * factors[:, np.newaxis], "L")[::-1]


def _whole(matrix: Array, factors: Array, wanted: Wanted, spare: int) -> Eigen:
    from scipy.linalg import eigh

    scaled = matrix * factors
    scaled *= factors[:, np.newaxis]
    # The workspace of the fast driver has a size that overflows 32 bits.
    driver = "evd" if len(matrix) < 32_767 else "evr"
    values, vectors = eigh(
        scaled.T, lower=False, overwrite_a=True, check_finite=False, driver=driver
    )
    count = wanted.count(values[::-1]) or wanted.limit
    return Eigen(values[::-1], np.ascontiguousarray(vectors.T[::-1][: count + spare]))


def _subset(matrix: Array, factors: Array, wanted: Wanted, room: float, spare: int) -> Eigen:
    """With no room for a copy, LAPACK works in the matrix's own upper triangle."""
    from scipy.linalg import eigh

    size, options = len(matrix), {"overwrite_a": True, "check_finite": False, "driver": "evr"}
    count, spectrum = wanted.fixed, None
    if count is None:
        with _scaled_above(matrix, factors):
            spectrum = eigh(matrix.T, eigvals_only=True, **options)[::-1]
        count = wanted.count(spectrum) or wanted.limit
    if (need := _subset_bytes(size, count)) > room:
        raise BudgetError(
            f"{count:,} components need {size_text(need)} beside the sums, and the memory budget "
            f"leaves {size_text(max(0, room))}. Raise memory, or ask for fewer."
        )
    with _scaled_above(matrix, factors):
        first = max(0, size - count - spare)
        values, vectors = eigh(matrix.T, subset_by_index=(first, size - 1), **options)
    return Eigen(
        values[::-1] if spectrum is None else spectrum, np.ascontiguousarray(vectors.T[::-1])
    )


@contextmanager
def _scaled_above(matrix: Array, factors: Array) -> Iterator[None]:
    diagonal = matrix.diagonal().copy()
    try:
        mirror(matrix)
        for rows in strips(len(matrix)):
            strip = matrix[rows, rows.start :]
            above = np.triu(np.ones(strip.shape, bool))
            np.multiply(
                strip, np.outer(factors[rows], factors[rows.start :]), out=strip, where=above
            )
        yield
    finally:
        np.fill_diagonal(matrix, diagonal)
        mirror(matrix)
