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
    """Add the lower triangle of XᵀWX, one row of `out` at a time, which stays in cache."""
    width, count = len(out), len(weights)
    # Each row of X waits in the list of the next column in which it has a value.
    first = np.full(width, -1, np.int64)
    following = np.empty(count, np.int64)
    cursor = pointers[:-1].copy()
    for row in range(count):
        if cursor[row] < pointers[row + 1]:
            following[row] = first[indices[cursor[row]]]
            first[indices[cursor[row]]] = row
    for column in range(width):
        target, row = out[column], first[column]
        while row >= 0:
            start, stop = np.uint64(pointers[row]), np.uint64(cursor[row] + 1)
            factor = weights[row] * data[cursor[row]]
            for at in range(start, stop):
                target[indices[at]] += factor * data[at]
            cursor[row], waiting = stop, following[row]
            if stop < pointers[row + 1]:
                following[row] = first[indices[stop]]
                first[indices[stop]] = row
            row = waiting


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
