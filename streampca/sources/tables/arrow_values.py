"""Arrow arrays as numbers, as rows of vectors, and as labels."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.errors import InputError, require
from streampca.sources.labels import plain_values
from streampca.sources.tables.arrow_types import PERIOD, extension_of, is_list, pa


def stored(array: Any) -> Any:
    """An array without its extension type."""
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def numbers(array: Any) -> Array:
    """With NaN for a null."""
    array = stored(array)
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if array.null_count or not pa.types.is_primitive(array.type):
        array = array.cast(pa.float64(), safe=False)
    return array.to_numpy(zero_copy_only=False)


def side_by_side(batch: Any, dtype: np.dtype, place: object, out: Array | None = None) -> Array:
    """A batch's columns as a matrix, which is stored by column."""
    if out is None:
        # Rows of an odd length keep a later transposing copy from thrashing the cache.
        out = np.empty((batch.num_columns, len(batch) | 16), dtype)[:, : len(batch)].T
    for at, (target, column) in enumerate(zip(out.T, batch.columns, strict=True)):
        try:
            target[:] = numbers(column)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            name = batch.schema.names[at]
            raise InputError(f"{place}: {name!r} must hold numbers: {error}") from error
    return out


def vectors(array: Any, width: int, dtype: np.dtype, place: str, first_row: int = 0) -> Array:
    """A row for each vector. A null stands for a row that is wholly missing."""
    if array.null_count == len(array):
        return np.full((len(array), width), np.nan, dtype)
    kind, array = array.type, stored(array)
    present = np.arange(len(array))
    if array.null_count:
        present = present[array.is_valid().to_numpy(zero_copy_only=False)]
    whole = array.drop_null() if array.null_count else array
    if pa.types.is_struct(whole.type) and whole.type.get_field_index("data") >= 0:
        whole = whole.field("data")
    is_spark = pa.types.is_struct(whole.type)
    lengths, flat = (_spark_lengths(whole), None) if is_spark else _flattened(whole)
    if len(wrong := np.flatnonzero(lengths != width)):
        raise InputError(
            f"{place} has {lengths[wrong[0]]} values in row {first_row + present[wrong[0]]:,}, "
            f"and {width} in the first. Make them equal in length."
        )
    values = _spark_rows(whole, width, place) if is_spark else numbers(flat).reshape(-1, width)
    if order := getattr(kind, "permutation", None):  # A tensor's axes, as its readers see them.
        values = values.reshape(-1, *kind.shape).transpose(0, *(axis + 1 for axis in order))
        values = values.reshape(-1, width)
    if not array.null_count:
        return values.astype(dtype, copy=False)
    filled = np.full((len(array), width), np.nan, dtype)
    filled[present] = values
    return filled


def _lengths(lists: Any) -> Array:
    return lists.value_lengths().fill_null(0).to_numpy()


def _flattened(lists: Any) -> tuple[Array, Any]:
    """The count of numbers in each list, however deep they lie, and all those numbers."""
    lengths, items = _lengths(lists), lists.flatten()
    if not is_list(items.type):
        return lengths, items
    inner, flat = _flattened(items)
    totals = np.concatenate([[0], np.cumsum(inner)])
    return np.diff(totals[np.cumsum(lengths)], prepend=0), flat


def _spark_lengths(structs: Any) -> Array:
    is_sparse = numbers(structs.field("type")) == 0
    sizes = np.where(is_sparse, numbers(structs.field("size")), _lengths(structs.field("values")))
    return np.nan_to_num(sizes).astype(np.int64)


def _spark_rows(structs: Any, width: int, place: str) -> Array:
    is_sparse = numbers(structs.field("type")) == 0
    dense, sparse = structs.filter(~is_sparse), structs.filter(is_sparse)
    rows = np.zeros((len(structs), width))
    if len(dense):
        rows[~is_sparse] = numbers(dense.field("values").flatten()).reshape(-1, width)
    if len(sparse):
        counts, positions = _flattened(sparse.field("indices"))
        positions = numbers(positions)
        paired = np.array_equal(counts, _lengths(sparse.field("values")))
        if not (paired and ((positions >= 0) & (positions < width)).all()):
            raise InputError(f"{place} has a sparse vector with bad indices. Write it again.")
        cells = np.repeat(np.flatnonzero(is_sparse), counts), positions.astype(np.intp)
        rows[cells] = numbers(sparse.field("values").flatten())
    return rows


def label_chunk(field: Any, array: Any) -> Any:
    """A label in a type that means the same in every process."""
    name, settings = extension_of(field)
    if name != PERIOD:
        return stored(array)
    pd = require("pandas", "Reading a column of periods")
    ordinals = stored(array).fill_null(pd.NaT.value).to_numpy()
    periods = pd.PeriodIndex.from_ordinals(ordinals, freq=json.loads(settings)["freq"])
    return pa.array(np.asarray(periods.astype(str)), pa.string(), mask=periods.isna())


def label_values(chunks: Sequence[Any], as_float: bool) -> Array:
    """`as_float` is for whole numbers that have a null in any row, here or elsewhere."""
    column = pa.chunked_array(chunks)
    kind = getattr(column.type, "value_type", column.type)
    kind = pa.float64() if as_float or pa.types.is_decimal(kind) else kind
    return plain_values(column.cast(kind, safe=False).to_numpy())
