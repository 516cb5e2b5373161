"""Products of sparse blocks, which stay sparse.

Centring would fill a block, and is seldom needed: the mean of a column can cancel against its
squares only if the column is nearly full. So only those columns are shifted.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse

from streampca.arrays import Array, Block, ceil_div
from streampca.moments import sparse_loops, sparse_panels
from streampca.moments.threads import dealt, side_by_side

# In a column that is no fuller than this, centring cancels at most two bits of the squares.
_NEARLY_FULL = 0.75
# A value this close to its column's mean differs from it only by rounding.
_SAME = 1e-12


def operands(block: Block) -> tuple[Array, Array, Array]:
    """A block's arrays in the few types that the loops are compiled for."""
    data = block.data if block.dtype in (np.float32, np.float64) else block.data.astype(np.float64)
    indices = block.indices.astype(np.int32, copy=False).view(np.uint32)
    return block.indptr.astype(np.int64), indices, data


def shift_columns(block: Block, shift: Array) -> Block:
    """Subtract a row that is zero in most columns."""
    columns, count = np.flatnonzero(shift), block.shape[0]
    if not len(columns):
        return block
    parts = np.tile(shift[columns], count), np.tile(columns, count)
    return block - sparse.csr_array((*parts, np.arange(count + 1) * len(columns)), block.shape)


def add_sparse_product(
    scatter: Array, block: Block, weights: Array | None, threads: int = 1
) -> tuple[Array, Array] | None:
    """Add the product of the shifted block. Return the shift and the sums; None if not finite."""
    weights = np.ones(block.shape[0]) if weights is None else weights
    stored, sums, squares, counts = _column_totals(block, weights)
    if not np.isfinite(sums).all():
        return None
    shift, total = np.zeros(block.shape[1]), weights.sum()
    if (full := stored > _NEARLY_FULL * total).any():
        anchor, mean = block[[weights.argmax()]].toarray()[0], sums / total
        # The mean of a constant is not quite that constant, so prefer a stored value close to it.
        shift[full] = np.where(np.isclose(anchor, mean, rtol=_SAME, atol=0), anchor, mean)[full]
        block = shift_columns(block, shift)
        _, sums, squares, counts = _column_totals(block, weights)
    if scatter.ndim == 1:
        scatter += squares
    else:
        _add_lower_product(scatter, block, weights, counts, threads)
        scatter[np.diag_indices_from(scatter)] += squares
    return shift, sums


def _add_lower_product(
    scatter: Array, block: Block, weights: Array, counts: Array, threads: int
) -> None:
    """Each entry gets its terms from one thread in one order, so the threads change no bit."""
    rows = operands(block)
    if len(full := sparse_panels.full_columns(counts, len(weights))):
        is_full = np.zeros(len(scatter), bool)
        is_full[full] = True
        columns = sparse_panels.by_column(*rows, weights, len(scatter))
        add = partial(sparse_panels.add_products, *columns, full, is_full, scatter)
        _share_out(add, ceil_div(len(full), sparse_panels.LANES), threads)
        rows, counts = sparse_panels.without(*rows, is_full), np.where(is_full, 0, counts)
    band = sparse_loops.band_height(len(scatter), len(weights), len(rows[2]))
    add = partial(sparse_loops.add_lower_product, *rows, weights, counts, scatter, band)
    _share_out(add, ceil_div(len(scatter), band), threads)


def _share_out(add: Callable[[Array], None], parts: int, threads: int) -> None:
    side_by_side([partial(add, np.array(own)) for own in dealt(parts, min(threads, parts))])


def _column_totals(block: Block, weights: Array) -> Array:
    return sparse_loops.column_totals(*operands(block), weights, block.shape[1]).T.copy()


def times(block: Block, dense: Array) -> Array:
    out = np.zeros((block.shape[0], dense.shape[1]))
    sparse_loops.add_times(*operands(block), dense, out)
    return out


def add_transposed_times(block: Block, dense: Array, out: Array) -> None:
    sparse_loops.add_transposed_times(*operands(block), dense, out)
