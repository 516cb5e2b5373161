"""Row operations that stay fast on narrow blocks and exact on wide integers."""

from functools import lru_cache

import numpy as np

from streampca.arrays import Array, aligned_empty

# NumPy's inner loop runs along a row, so short rows are joined until they are about this long.
_LONG_ROW = 2048
# OpenBLAS has kernels of their own for products of up to this many multiplications.
_SMALL_PRODUCT = 10**6


class Workspace:
    """A buffer that is reused from block to block, since fresh memory costs page faults."""

    def __init__(self, dtype: type) -> None:
        self._buffer: Array = np.empty(0, dtype)

    def __call__(self, shape: tuple[int, ...]) -> Array:
        size = shape[0] * shape[1]
        if len(self._buffer) < size:
            self._buffer = aligned_empty((size,), self._buffer.dtype)
        return self._buffer[:size].reshape(shape)


def _joined(block: Array) -> tuple[Array, Array, int]:
    """The leading rows joined into long ones, the rows left over, and how many make one."""
    count, width = block.shape
    # A multiple of 16 keeps the long rows on cache lines.
    many = 1 if width >= _LONG_ROW or count < 64 else 16 * max(1, _LONG_ROW // (16 * width))
    whole = count - count % many
    return block[:whole].reshape(-1, many * width), block[whole:], many


def subtract(block: Array, shift: Array, out: Array) -> Array:
    """`block − shift`, rounded once to the type of `out`."""
    if not block.size:
        return out
    if block.dtype.itemsize >= 8 and block.dtype != np.float64:
        return _subtract_wide(block, shift, out)
    if block.dtype != out.dtype or not block.flags.c_contiguous:
        out[...] = block
        block = out
    (long, rest, many), (long_out, rest_out, _) = _joined(block), _joined(out)
    shifts = shift.reshape(1, -1).repeat(many, 0)
    np.subtract(long, shifts.ravel(), out=long_out)
    if len(rest):
        np.subtract(rest, shifts[: len(rest)], out=rest_out)
    return out


def _subtract_wide(block: Array, shift: Array, out: Array) -> Array:
    """For types with more digits than float64, whose last ones may be all that varies."""
    if block.dtype.kind == "f":
        return np.subtract(block, shift, out=out, casting="same_kind")
    low = block & 0x7FF
    out[...] = block - low
    out -= shift
    out += low
    return out


def column_sums(block: Array) -> Array:
    """In float64. A product with ones is the fastest way."""
    long, rest, many = _joined(block)
    sums = (_ones(len(long), block.dtype) @ long).reshape(many, -1).astype(np.float64, copy=False)
    sums[: len(rest)] += rest
    return sums.sum(0)


def times(block: Array, narrow: Array, out: Array | None = None) -> Array:
    """`block @ narrow`, as a stack of products so small that BLAS need not copy their operands."""
    count, (width, results) = len(block), narrow.shape
    out = np.empty((count, results), narrow.dtype) if out is None else out
    step = min(256, _SMALL_PRODUCT // max(1, narrow.size) // 16 * 16)
    whole = count - count % step if step else 0
    if whole:
        stacks = (whole // step, step)
        np.matmul(block[:whole].reshape(*stacks, width), narrow, out[:whole].reshape(*stacks, -1))
    np.matmul(block[whole:], narrow, out[whole:])
    return out


def squared_norms(block: Array, weights: Array | None = None) -> Array:
    """Each row's sum of squares. A dot product for each row pays only where rows are long."""
    if weights is None and block.shape[1] >= 24:
        return np.vecdot(block, block)
    return np.square(block) @ (_ones(block.shape[1], block.dtype) if weights is None else weights)


@lru_cache(maxsize=16)
def _ones(count: int, dtype: np.dtype) -> Array:
    return np.ones(count, dtype)


@lru_cache(maxsize=16)
def scattered_rows(count: int, wanted: int) -> Array:
    """Fixed, irregular row numbers, so that no period in the data can line up with them."""
    return np.sort(np.random.default_rng(count).choice(count, min(count, wanted), replace=False))
