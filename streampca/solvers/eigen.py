"""The leading eigenpairs of a scatter or Gram matrix in memory, by the cheapest sure way."""

from dataclasses import replace

import numpy as np

from streampca.arrays import Array
from streampca.moments.blas import blas_threads
from streampca.solvers import krylov
from streampca.solvers.batches import in_batches
from streampca.solvers.direct import (
    all_values,
    check_room,
    subset,
    vector_bytes,
    whole,
    whole_bytes,
)
from streampca.solvers.rank import Wanted
from streampca.solvers.symmetric import Eigen, Symmetric
from streampca.stopping import native_call

#: Up to this size, a result has the same bytes for any number of workers.
REPEATABLE_SIZE = 4096
# A search's error, in units of the promise, at which it may stop.
_ENOUGH = 1e-2
# Up to this size products are cheap, so it goes on until the vectors too have about seven digits.
_POLISHED_SIZE, _POLISHED = 4096, 1e-8
# LAPACK is the faster below this size, or for more than one component in so many.
_LEAST_SEARCHED_SIZE, _SIZE_PER_COMPONENT = 512, 12
# A search is judged by its pace once this share of its allowance is spent. It is given up if it
# would fall short even at so many times that pace.
_TRIAL_SHARE, _HOPED_SPEEDUP = 1 / 3, 3


def solve_threads(size: int, workers: int) -> int:
    """The threads for BLAS, which gives other bytes on other counts."""
    return workers if size > REPEATABLE_SIZE else 1


def solve_bytes(size: int, count: int | None, room: float) -> float:
    """The memory that `leading` takes beside the matrix. `count` is None if it is not known."""
    if count and count <= _most_searched(size, room):
        return krylov.search_bytes(size, count)
    least = vector_bytes(size, count or 1)
    return next((need for need in (whole_bytes(size), 8 * size**2 + least) if need <= room), least)


def leading(
    lower: Array, factors: Array, wanted: Wanted, room: float, spare: int = 0, workers: int = 1
) -> Eigen:
    """The eigenpairs of `factors·lower·factors`, with up to `spare` more vectors than wanted.

    Only the lower triangle is read, and nothing is written.
    """
    size = len(lower)
    threads = solve_threads(size, workers)
    # The workers that BLAS may not have share out fixed strips instead.
    matrix = Symmetric(lower, factors, workers // threads)
    with blas_threads(threads):
        if found := _searched(matrix, wanted, room, spare):
            return found
        with native_call(size**3):
            return _decomposed(matrix, wanted, room, spare)


def _most_searched(size: int, room: float) -> int:
    if size < _LEAST_SEARCHED_SIZE:
        return 0
    return min(size // _SIZE_PER_COMPONENT, krylov.most_within(size, room))


def _searched(matrix: Symmetric, wanted: Wanted, room: float, spare: int) -> Eigen | None:
    size, most = len(matrix), _most_searched(len(matrix), room)
    first = wanted.fixed or krylov.FIRST_COUNT
    if first > most or wanted.rank == "mle":
        return None
    goal = _POLISHED if size <= _POLISHED_SIZE else _ENOUGH / 10
    with native_call(size**2 * first):
        search = iterate(matrix.lower, matrix.factors, wanted, most, size, goal, matrix.threads)
    count = search and wanted.count(search.trusted)
    if search and count and search.shortfall(count) < _ENOUGH:
        return Eigen(search.values[:count], search.vectors(min(count + spare, search.width)))
    return None


def _decomposed(matrix: Symmetric, wanted: Wanted, room: float, spare: int) -> Eigen:
    size = len(matrix)
    if whole_bytes(size) <= room:
        return whole(matrix, wanted, spare)
    copy, count, spectrum = 8 * size**2, wanted.fixed, None
    if wanted.rank == "mle":
        check_room(wanted.limit, copy + vector_bytes(size, 1), room)
    if count is None and copy + vector_bytes(size, 1) <= room:
        spectrum = all_values(matrix)
        count = wanted.count(spectrum) or wanted.limit
    # The copy is freed before the vectors are put in order, so they count only once beside it.
    if count and max(copy + vector_bytes(size, count // 2), vector_bytes(size, count)) <= room:
        found = subset(matrix, count + spare)
    else:
        counted = wanted if count is None else replace(wanted, rank=count)
        found = in_batches(matrix, counted, room, spare)
    return found if spectrum is None else Eigen(spectrum, found.vectors)


def iterate(
    lower: Array,
    factors: Array,
    wanted: Wanted,
    most: int,
    steps: int,
    goal: float,
    threads: int = 1,
) -> krylov.Search | None:
    """Search until the goal is met, or until LAPACK would have been the faster."""
    matrix, size = Symmetric(lower, factors, threads), len(lower)
    signature = lower.diagonal() + lower[-1]
    search: krylov.Search | None = krylov.Search.start(signature, wanted.fixed)
    # LAPACK takes about as long as multiplying this many vectors.
    allowance, shortfall = size, np.inf
    while search and not search.is_complete and search.products < steps and allowance > 0:
        width, earlier = len(search.block), shortfall
        search = krylov.advance(search, matrix.times(search.block), krylov.basis_for(width))
        count, allowance = wanted.count(search.trusted), allowance - width
        shortfall = search.shortfall(count) if count else np.inf
        late = allowance < (1 - _TRIAL_SHARE) * size
        if shortfall <= goal or (late and _is_hopeless(earlier, shortfall, allowance / width)):
            break
        search = krylov.widened(search, wanted, most)
    return search


def _is_hopeless(earlier: float, now: float, products_left: float) -> bool:
    hoped_products = _HOPED_SPEEDUP * max(0, products_left)
    return now < earlier < np.inf and now * (now / earlier) ** hoped_products > _ENOUGH
