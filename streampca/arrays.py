"""The array types and the index arithmetic that every layer shares."""

from collections.abc import Iterator
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
#: Rows in memory: a 2-D NumPy array, or a SciPy CSR array with sorted, distinct indices.
Block: TypeAlias = Any
#: One slice for each axis, each with a start and a stop.
Box: TypeAlias = tuple[slice, ...]

MIB = 2**20
_CACHE_LINE, _HUGE_PAGE = 64, 2 * MIB
_STRIP_VALUES = 2**16


def is_sparse(block: Block) -> bool:
    return not isinstance(block, np.ndarray)


def is_real(dtype: np.dtype) -> bool:
    return dtype.kind in "biuf"


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """An empty array that starts on a cache line, which wide vector loads need to run at speed.

    A large one lies on whole huge pages, and so takes a few page faults in place of thousands.
    """
    size = prod(shape) * np.dtype(dtype).itemsize
    unit = _HUGE_PAGE if size >= _HUGE_PAGE // 2 else _CACHE_LINE
    raw = np.empty((ceil_div(size, unit) + 1) * unit, np.uint8)
    start = -raw.ctypes.data % unit
    return raw[start : start + size].view(dtype).reshape(shape)


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> Array:
    array = aligned_empty(shape, dtype)
    array[...] = 0
    return array


def stacked(blocks: list[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    if any(map(is_sparse, blocks)):
        from scipy import sparse

        return sparse.vstack([sparse.csr_array(block) for block in blocks], format="csr")
    return np.concatenate(blocks)


def row_slice(block: Block, rows: slice) -> Block:
    """A view of some rows. SciPy's own slicing would copy them."""
    if not is_sparse(block):
        return block[rows]
    pointers = block.indptr[rows.start : rows.stop + 1]
    stored = slice(pointers[0], pointers[-1])
    view = type(block)((len(pointers) - 1, block.shape[1]), dtype=block.dtype)
    view.data, view.indices = block.data[stored], block.indices[stored]
    view.indptr = pointers - pointers[0]
    return view


def split_range(span: range, step: int) -> Iterator[range]:
    """Cut a range into runs of `step`; the last may be shorter."""
    for start in range(span.start, span.stop, step):
        yield range(start, min(start + step, span.stop))


def as_slice(span: range, origin: int = 0) -> slice:
    return slice(span.start - origin, span.stop - origin)


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def copy_into(target: Array, source: Array) -> None:
    """Copy, in strips where the two differ in memory order: NumPy alone thrashes the cache."""
    if target.size < 2**14 or target.ndim < 2:
        target[...] = source
        return
    writing, reading = _fastest_axis(target), _fastest_axis(source)
    if writing == reading:
        target[...] = source
        return
    # A strip reads few enough streams, and writes few enough lines, for both to stay in cache.
    target, source = (np.moveaxis(side, (reading, writing), (-2, -1)) for side in (target, source))
    height, width = target.shape[-2:]
    for rows in split_range(range(height), _STRIP_VALUES // min(width, 32)):
        for columns in split_range(range(width), max(32, _STRIP_VALUES // 4 // height)):
            strip = (..., as_slice(rows), as_slice(columns))
            target[strip] = source[strip]


def _fastest_axis(array: Array) -> int:
    long_axes = (axis for axis, size in enumerate(array.shape) if size > 1)
    return min(long_axes, key=lambda axis: abs(array.strides[axis]))
