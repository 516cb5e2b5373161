"""Eigenpairs a batch at a time, for when there is no room for a copy of the matrix."""

import numpy as np

from streampca.arrays import Array
from streampca.errors import BudgetError
from streampca.solvers import krylov
from streampca.solvers.direct import check_room, vector_bytes
from streampca.solvers.rank import Wanted
from streampca.solvers.symmetric import Eigen, Symmetric

# A search for this many fits in the workspace that every plan allows.
_LEAST_BATCH = 16
# Later batches inherit the errors of earlier ones, so a residual must be this share of its value.
_RESIDUAL = 1e-7
# Far more products than any batch has been seen to take.
_MOST_PRODUCTS = 3000


def in_batches(matrix: Symmetric, wanted: Wanted, room: float, spare: int) -> Eigen:
    """Each search keeps clear of the vectors that the earlier ones found."""
    size, values = len(matrix), np.empty(0)
    found: tuple[Array, ...] = ()
    while (count := wanted.count(values)) is None or len(values) < min(size, count + spare):
        needed = count or (wanted.at_least(values) if found else wanted.fixed or 1)
        check_room(needed, vector_bytes(size, needed), room)
        missing = max(_LEAST_BATCH, needed + spare - len(values))
        affordable = krylov.most_within(size, room - 8 * size * len(values))
        batch = min(missing, max(_LEAST_BATCH, affordable), size - len(values))
        more = _next_batch(matrix, batch, found, values[:1].sum())
        values, found = np.append(values, more.values), (*found, more.vectors)
    # Values that are equal but for rounding can come in any order.
    return Eigen(np.minimum.accumulate(values), np.concatenate(found)[: count + spare])


def _next_batch(matrix: Symmetric, count: int, found: tuple[Array, ...], largest: float) -> Eigen:
    search = krylov.Search.start(matrix.lower[-1], count, found)
    while search.products < _MOST_PRODUCTS:
        most_vectors = krylov.basis_for(len(search.block))
        search = krylov.advance(search, matrix.times(search.block), most_vectors, found)
        values, residuals = search.values[:count], search.residuals[:count]
        noise = krylov.NOISE * max(largest, values[0])
        is_close = (residuals <= _RESIDUAL * values + noise).all()
        if search.is_complete or (is_close and search.is_warm):
            return Eigen(values, search.vectors(count))
    raise BudgetError(
        "These components lie among many of nearly equal variance, and telling them apart takes "
        "a copy of the sums. Raise memory, or ask for fewer."
    )
