"""Products of sparse blocks, which stay sparse.

Centring would fill a block, and is seldom needed: the mean of a column can cancel against its
squares only if the column is nearly full. So only those columns are shifted.
"""

import numpy as np
from scipy import sparse

from streampca.arrays import Array, Block
from streampca.moments import kernels

# In a column that is no fuller than this, centring cancels at most two bits of the squares.
_NEARLY_FULL = 0.75
# A value this close to its column's mean differs from it only by rounding.
_SAME = 1e-12


def operands(block: Block) -> tuple[Array, Array, Array]:
    """A block's arrays in the few types that the kernels are compiled for."""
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
    scatter: Array, block: Block, weights: Array | None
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
        kernels.add_lower_product(*operands(block), weights, counts, scatter)
        scatter[np.diag_indices_from(scatter)] += squares
    return shift, sums


def _column_totals(block: Block, weights: Array) -> Array:
    return kernels.column_totals(*operands(block), weights, block.shape[1]).T


def times(block: Block, dense: Array) -> Array:
    out = np.zeros((block.shape[0], dense.shape[1]))
    kernels.add_times(*operands(block), dense, out)
    return out


def add_transposed_times(block: Block, dense: Array, out: Array) -> None:
    kernels.add_transposed_times(*operands(block), dense, out)
