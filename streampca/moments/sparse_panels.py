"""The products of a sparse block's fuller columns, by dense panels.

Multiplying value by value costs a store for each pair. So the fuller columns are written out with
their zeros, `LANES` at a time. Each stored value then multiplies a whole row of that panel, and a
column's sums stay in vector registers. Most lanes hold zero, but a lane is that much cheaper.
"""

from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.moments.sparse_loops import CHAIN, compiled, numba

# isort: split
# These come with Numba, whose absence the import above explains.
from llvmlite import binding, ir

from streampca.moments.kernel.builder import DOUBLE, INDEX, Builder

#: The columns in a panel: eight vector registers of float64.
LANES = 64 if binding.get_host_cpu_features().get("avx512f") else 32
# A row of a panel costs as much as this many pairs of values do, one by one.
_PAIRS_PER_PANEL_ROW = 7.5
# Turning the block into columns costs as much as this many panels do.
_SETUP_PANELS = 2
# With fewer values in a column, moving its sums to their places costs more than a panel saves.
_LEAST_VALUES = 48
# The rows in a panel, which stays in the second-level cache.
_PANEL_ROWS = 1024
_CACHE_LINE = 64


def full_columns(counts: Array, rows: int) -> Array:
    """The columns, in order, that are quicker in panels. There may be none."""
    break_even = max(_PAIRS_PER_PANEL_ROW / LANES * rows, _LEAST_VALUES)
    gains = counts[counts > break_even] / break_even - 1
    if gains.sum() < _SETUP_PANELS * LANES:
        return np.empty(0, np.int64)
    panels = max(1, round(len(gains) / LANES))
    return np.sort(np.argsort(-counts, kind="stable")[: panels * LANES])


@compiled
def by_column(
    pointers: Array, indices: Array, data: Array, weights: Array, width: int
) -> tuple[Array, Array, Array, Array]:
    """Turn each group of `_PANEL_ROWS` rows into columns.

    Returns where they start, and each value's row in its group, itself, and itself weighted.
    """
    count = len(pointers) - 1
    starts = np.zeros((-(-count // _PANEL_ROWS), width + 1), np.int64)
    rows, values = np.empty(len(data), np.uint16), np.empty_like(data)
    weighted = np.empty(len(data))
    for group in range(len(starts)):
        first, last = group * _PANEL_ROWS, min((group + 1) * _PANEL_ROWS, count)
        sizes = np.zeros(width, np.int64)
        for column in indices[pointers[first] : pointers[last]]:
            sizes[column] += 1
        starts[group, 1:] = np.cumsum(sizes)
        starts[group] += pointers[first]
        cursor = starts[group].astype(np.uint64)
        for row in range(first, last):
            for at in range(np.uint64(pointers[row]), np.uint64(pointers[row + 1])):
                place = cursor[indices[at]]
                cursor[indices[at]] = place + np.uint64(1)
                rows[place], values[place] = row - first, data[at]
        for place in range(np.uint64(pointers[first]), np.uint64(pointers[last])):
            weighted[place] = weights[np.uint64(first + rows[place])] * values[place]
    return starts, rows, values, weighted


@compiled
def without(
    pointers: Array, indices: Array, data: Array, is_dropped: Array
) -> tuple[Array, Array, Array]:
    """A block's arrays without the values in some columns."""
    ends, columns, values = np.zeros_like(pointers), np.empty_like(indices), np.empty_like(data)
    kept = np.uint64(0)
    for row in range(len(pointers) - 1):
        for at in range(np.uint64(pointers[row]), np.uint64(pointers[row + 1])):
            # Writing every value is quicker than a branch that cannot be predicted.
            columns[kept], values[kept] = indices[at], data[at]
            kept += np.uint64(not is_dropped[indices[at]])
        ends[row + 1] = kept
    return ends, columns[:kept], values[:kept]


@compiled
def add_products(
    starts: Array,
    rows: Array,
    values: Array,
    weighted: Array,
    full: Array,
    is_full: Array,
    out: Array,
    own_panels: Array,
) -> None:
    """Add the entries of XᵀWX, below its diagonal, that involve the columns of some panels.

    An entry of two full columns belongs to the panel of the earlier one.
    """
    panel, sums = _aligned_rows(_PANEL_ROWS, values), _aligned_rows(len(out), out)
    for number in own_panels:
        columns = full[number * LANES : (number + 1) * LANES].astype(np.uint32)
        others = np.flatnonzero(~is_full | (np.arange(len(out)) > columns[0])).astype(np.uint32)
        for group in range(len(starts)):
            bounds = starts[group]
            for lane, column in enumerate(columns):
                for at in range(bounds[column], bounds[column + 1]):
                    panel[rows[at], lane] = values[at]
            for other in others:
                for start in range(bounds[other], bounds[other + 1], CHAIN):
                    stop = min(start + CHAIN, bounds[other + 1])
                    _add_panel_rows(panel, rows, weighted, sums, other, start, stop)
            panel[:] = 0
        for other in others:
            for lane, column in enumerate(columns):
                if column < other:
                    out[other, column] += sums[other, lane]
                elif not is_full[other]:
                    out[column, other] += sums[other, lane]
                sums[other, lane] = 0


@compiled
def _aligned_rows(count: int, like: Array) -> Array:
    """Rows of `LANES` zeros that start on a cache line."""
    raw = np.zeros(count * LANES + _CACHE_LINE, like.dtype)
    start = (_CACHE_LINE - np.int64(raw.ctypes.data) % _CACHE_LINE) // raw.itemsize
    return raw[start : start + count * LANES].reshape(count, LANES)


@numba.extending.intrinsic
def _add_panel_rows(
    _: Any, panel: Any, rows: Any, factors: Any, sums: Any, to: Any, a: Any, b: Any
) -> Any:
    """`sums[to] += factors[a:b] @ panel[rows[a:b]]`, in float64.

    It is written in LLVM's vectors, since Numba would keep the running sums in memory.
    """

    def write(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        *arrays, target, start, stop = arguments
        panel, rows, factors, sums = (
            context.make_array(kind)(context, builder, array).data
            for kind, array in zip(signature.args, arrays, strict=False)
        )
        code = Builder(builder.block)
        total = code.variable(ir.VectorType(DOUBLE, LANES)(None))
        with code.each(start, stop) as at:
            row = code.zext(code.load(code.at(rows, at)), INDEX)
            lanes = code.widened(code.read(code.at(panel, code.times(row, LANES)), LANES))
            term = code.fmul(code.repeated(code.at(factors, at), LANES), lanes, flags=["contract"])
            code.store(code.fadd(code.load(total), term, flags=["contract"]), total)
        code.add_in_float64(code.load(total), code.at(sums, code.times(target, LANES)))
        builder.position_at_end(code.block)

    return numba.void(panel, rows, factors, sums, *[numba.int64] * 3), write
