"""Compiled loops over CSR arrays. They trust that the indices are in range and sorted.

Indices are unsigned here, which spares each access the test for a negative one.
"""

import numpy as np

from streampca.arrays import Array
from streampca.errors import require

_compiled = require("numba", "Sparse input").njit(nogil=True, cache=True, fastmath={"contract"})
# The bytes of a dense operand that are kept in cache while every row visits them.
_TILE_BYTES = 2**18


@_compiled
def column_totals(pointers: Array, indices: Array, data: Array, weights: Array, out: Array) -> None:
    """Add each column's weight of stored values, their sum and their sum of squares to its row."""
    for row in range(len(weights)):
        weight = weights[row]
        for at in range(pointers[row], pointers[row + 1]):
            column, value = indices[at], np.float64(data[at])
            out[column, 0] += weight
            out[column, 1] += weight * value
            out[column, 2] += weight * value * value


@_compiled
def add_lower_product(
    pointers: Array, indices: Array, data: Array, weights: Array, out: Array
) -> None:
    """Add the lower triangle of XᵀWX, in bands of `out` that stay in cache as each row visits.

    The upper triangle is scratch space.
    """
    # A visit should find about four values to work on.
    band = min(max(48, 4 * len(out) * len(weights) // max(1, len(data))), 256)
    cursor = pointers[:-1].copy()
    for edge in range(band, len(out) + band, band):
        for row in range(len(weights)):
            start, at, stop = np.uint64(pointers[row]), cursor[row], pointers[row + 1]
            # Two rows of `out` at a time, for half the loads of X.
            while at + 1 < stop and indices[at] < edge:
                a, b = out[indices[at]], out[indices[at + 1]]
                x, y = weights[row] * data[at], weights[row] * data[at + 1]
                for other in range(start, np.uint64(at + 2)):
                    column, value = indices[other], data[other]
                    a[column] += x * value
                    b[column] += y * value
                at += 2
            if at < stop and indices[at] < edge:
                a, x = out[indices[at]], weights[row] * data[at]
                for other in range(start, np.uint64(at + 1)):
                    a[indices[other]] += x * data[other]
                at += 1
            cursor[row] = at


@_compiled
def add_times(pointers: Array, indices: Array, data: Array, dense: Array, out: Array) -> None:
    """Add X·dense to `out`."""
    count = dense.shape[1]
    tile = max(1, _TILE_BYTES // (8 * count))
    cursor = pointers[:-1].astype(np.int64)
    for edge in range(tile, len(dense) + tile, tile):
        for row in range(len(out)):
            at, stop, target = cursor[row], np.int64(pointers[row + 1]), out[row]
            # Four values at a time, for a quarter of the loads and stores of the target.
            while at + 3 < stop and indices[at] < edge:
                a, b = dense[indices[at]], dense[indices[at + 1]]
                c, d = dense[indices[at + 2]], dense[indices[at + 3]]
                w, x, y, z = data[at], data[at + 1], data[at + 2], data[at + 3]
                for j in range(count):
                    target[j] += w * a[j] + x * b[j] + y * c[j] + z * d[j]
                at += 4
            while at < stop and indices[at] < edge:
                a, w = dense[indices[at]], data[at]
                for j in range(count):
                    target[j] += w * a[j]
                at += 1
            cursor[row] = at


@_compiled
def add_transposed_times(
    pointers: Array, indices: Array, data: Array, dense: Array, out: Array
) -> None:
    """Add Xᵀ·dense to `out`."""
    count = dense.shape[1]
    tile = max(1, _TILE_BYTES // (8 * count))
    cursor = pointers[:-1].astype(np.int64)
    for edge in range(tile, len(out) + tile, tile):
        for row in range(len(dense)):
            at, stop, source = cursor[row], np.int64(pointers[row + 1]), dense[row]
            while at < stop and indices[at] < edge:
                target, value = out[indices[at]], data[at]
                for j in range(count):
                    target[j] += value * source[j]
                at += 1
            cursor[row] = at
