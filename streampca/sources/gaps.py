"""What an input stores in place of a value: marker numbers, and chunks that were never written."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streampca.arrays import Array, Block, is_sparse
from streampca.errors import InputError
from streampca.sources.input import Input, Reading
from streampca.sources.lazy import as_block
from streampca.sources.matrix import Matrix
from streampca.sources.unwritten import with_unwritten_settled


def with_gaps_marked(one: Input, reading: Reading) -> Input:
    """An input in which whatever is missing reads as NaN."""
    if reading.missing_value:
        one = replace(one, matrix=_marked(one, reading.missing_value))
    return with_unwritten_settled(one, reading)


def _marked(one: Input, markers: Sequence[float]) -> Matrix:
    matrix = one.matrix
    if dense := matrix.dense:
        stored = dense.array.dtype.newbyteorder("=")
        # CF's `_Unsigned` gives the same bits a second name.
        unsigned = getattr(dense.decode, "dtype", stored)
        numbers = np.append(_held_as(markers, stored), _held_as(markers, unsigned).view(stored))
        decode = partial(_masked, numbers, dense.decode)
        return replace(dense, decode=decode, dtype=decode(np.zeros(1, stored)).dtype)
    if matrix.nonzeros is not None and 0 in markers:
        raise InputError(
            f"{one.name}: it is sparse, so its zeros are not stored and cannot mean missing. "
            "Take 0 out of missing_value, or give a dense array."
        )
    numbers = _held_as(markers, matrix.dtype)
    if one.features.names is not None and matrix.dtype == np.float64:
        # A table's float32 columns are widened beside its others, and their markers with them.
        rounded = [marker for marker in markers if marker % 1 or abs(marker) > 2**63]
        numbers = np.append(numbers, _held_as(rounded, np.dtype(np.float32)))
    if not len(numbers):
        return matrix
    dtype = np.result_type(np.float32, matrix.dtype)
    return matrix.converted(partial(_masked_block, numbers), dtype)


def _held_as(markers: Sequence[float], dtype: np.dtype) -> Array:
    """The markers that a type can hold. -999.9 means the float32 that is nearest to it."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            held = np.array(markers, dtype)
        return held[np.isinf(held) == np.isinf(np.array(markers, float))]
    lowest, highest = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array(
        [int(one) for one in markers if lowest <= one <= highest and not one % 1], dtype
    )


def _masked(numbers: Array, decode: Callable[[Array], Array] | None, stored: Array) -> Array:
    missing = np.zeros(stored.shape, bool)
    for number in np.unique(numbers):
        missing |= stored == number
    values = decode(stored) if decode else stored
    # A copy unless it was decoded: the stored numbers may be the user's own array.
    values = values.astype(np.result_type(np.float32, values), copy=not decode)
    values[missing] = np.nan
    return values


def _masked_block(numbers: Array, values: Any) -> Block:
    block = as_block(values)
    if not is_sparse(block):
        return _masked(numbers, None, block)
    data = _masked(numbers, None, block.data)
    return type(block)((data, block.indices, block.indptr), shape=block.shape)
