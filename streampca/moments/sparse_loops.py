"""Compiled loops over CSR arrays. They trust that the indices are in range and sorted.

Indices are unsigned here, which spares each access the test for a negative one.
"""

import numpy as np

from streampca.arrays import Array
from streampca.errors import require

numba = require("numba", "Sparse input")
compiled = numba.njit(nogil=True, cache=True, fastmath={"contract"})
# The bytes of a dense operand that are kept in cache while every row visits them.
_TILE_BYTES = 2**18
# Equal values round the same way each time that they are added, so the error of a sum grows with
# its length. Terms are gathered in a partial sum, which joins the total after about this many.
CHAIN = 256
# A column with no more values than this in a block adds straight to the total, which is cheaper.
_FEW = 32
# Moving a partial row of the product costs as much as one value's visit for every so many entries.
_ENTRIES_PER_VISIT = 32
# A band is as tall as gives a row's visit this many values to work on, within these bounds.
_VALUES_PER_VISIT, _LEAST_BAND, _MOST_BAND = 6, 48, 256


@compiled
def column_totals(
    pointers: Array, indices: Array, data: Array, weights: Array, width: int
) -> Array:
    """For each column: the weight of its stored values, their sum, their squares, their count."""
    totals = np.zeros((width, 4))
    # Full partial sums are set aside in a list, since most of a wide block's columns have none.
    owners, partials = np.empty(len(data) // CHAIN, np.int64), np.empty((len(data) // CHAIN, 4))
    listed = 0
    for row in range(len(weights)):
        weight = weights[row]
        for at in range(np.uint64(pointers[row]), np.uint64(pointers[row + 1])):
            column, value = indices[at], np.float64(data[at])
            totals[column, 0] += weight
            totals[column, 1] += weight * value
            totals[column, 2] += weight * value * value
            totals[column, 3] += 1
            if totals[column, 3] == CHAIN:
                owners[listed] = column
                for kind in range(4):
                    partials[listed, kind], totals[column, kind] = totals[column, kind], 0
                listed += 1
    for entry in range(listed):
        for kind in range(4):
            totals[owners[entry], kind] += partials[entry, kind]
    return totals


@compiled
def _move(partial: Array, total: Array, length: int) -> None:
    for at in range(length):
        total[at] += partial[at]
        partial[at] = 0


def band_height(size: int, rows: int, values: int) -> int:
    """The rows of the product that `add_lower_product` works on at a time."""
    band = _VALUES_PER_VISIT * size * rows // max(1, values)
    return min(max(_LEAST_BAND, band), _MOST_BAND, size)


@compiled
def add_lower_product(
    pointers: Array,
    indices: Array,
    data: Array,
    weights: Array,
    counts: Array,
    out: Array,
    band: int,
    own_bands: Array,
) -> None:
    """Add XᵀWX below its diagonal, in bands of `out` that stay in cache as each row visits.

    `counts` has the number of values in each column. Only `own_bands`, which ascend, are added.
    """
    size, rows = len(out), len(weights)
    is_frequent = counts > min(max(_FEW, size // _ENTRIES_PER_VISIT), CHAIN)
    partials = np.zeros((band if is_frequent.any() else 0, size))
    terms, cursor = np.zeros(size, np.int64), pointers[:-1].copy()
    edge = 0
    for low in own_bands * band:
        if low > edge:  # The bands in between are another thread's.
            for row in range(rows):
                while cursor[row] < pointers[row + 1] and indices[cursor[row]] < low:
                    cursor[row] += 1
        edge = min(low + band, size)
        for first in range(0, rows, CHAIN):
            last = min(first + CHAIN, rows)
            for row in range(first, last):
                start, at, stop = np.uint64(pointers[row]), cursor[row], pointers[row + 1]
                # Two rows of `out` at a time, for half the loads of X.
                while at + 1 < stop and indices[at + 1] < edge:
                    i, j = indices[at], indices[at + 1]
                    a = partials[i - low] if is_frequent[i] else out[i]
                    b = partials[j - low] if is_frequent[j] else out[j]
                    x, y = weights[row] * data[at], weights[row] * data[at + 1]
                    for other in range(start, np.uint64(at)):
                        column, value = indices[other], data[other]
                        a[column] += x * value
                        b[column] += y * value
                    b[i] += y * data[at]
                    terms[i] += 1
                    terms[j] += 1
                    at += 2
                if at < stop and indices[at] < edge:
                    i, x = indices[at], weights[row] * data[at]
                    a = partials[i - low] if is_frequent[i] else out[i]
                    for other in range(start, np.uint64(at)):
                        a[indices[other]] += x * data[other]
                    terms[i] += 1
                    at += 1
                cursor[row] = at
            for own in range(low, edge):
                if is_frequent[own] and (terms[own] >= CHAIN or last == rows):
                    _move(partials[own - low], out[own], own)
                    terms[own] = 0


@compiled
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


@compiled
def add_transposed_times(
    pointers: Array, indices: Array, data: Array, dense: Array, out: Array
) -> None:
    """Add Xᵀ·dense to `out`."""
    count, rows = dense.shape[1], len(dense)
    tile = max(1, _TILE_BYTES // (8 * count))
    cursor = pointers[:-1].astype(np.int64)
    counts = np.zeros(len(out), np.uint32)
    for column in indices:
        counts[column] += 1
    partials, terms = np.zeros((tile, count)), np.zeros(tile, np.int64)
    for low in range(0, len(out), tile):
        edge = min(low + tile, len(out))
        for row in range(rows):
            at, stop = cursor[row], np.int64(pointers[row + 1])
            while at < stop and indices[at] < edge:
                column, value = indices[at], data[at]
                if counts[column] > _FEW:
                    own = np.uint64(column - low)
                    for j in range(count):
                        partials[own, j] += value * dense[row, j]
                    terms[own] += 1
                    if terms[own] == CHAIN:
                        _move(partials[own], out[column], count)
                        terms[own] = 0
                else:
                    for j in range(count):
                        out[column, j] += value * dense[row, j]
                at += 1
            cursor[row] = at
        for column in range(low, edge):
            if counts[column] > _FEW:
                _move(partials[column - low], out[column], count)
                terms[column - low] = 0
