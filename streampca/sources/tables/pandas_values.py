"""What the columns of a pandas frame hold, and their values as numbers, vectors and labels."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from streampca.arrays import Array, as_slice, is_real
from streampca.errors import InputError, listing
from streampca.sources.labels import LARGEST_EXACT, Label, plain_values
from streampca.sources.tables.columns import NUMERIC, SAMPLE_ROWS, SPARK_FIELDS, Column, Kind

# By the names that pandas gives to what a column of objects holds.
_INFERRED = {
    "floating": Kind.FLOAT,
    "mixed-integer-float": Kind.FLOAT,
    "decimal": Kind.FLOAT,
    "integer": Kind.INTEGER,
    "integer-na": Kind.INTEGER,
    "boolean": Kind.BOOLEAN,
    "complex": Kind.COMPLEX,
    "empty": Kind.BLANK,
    "string": Kind.TEXT,
    "categorical": Kind.CATEGORY,
    **dict.fromkeys(("date", "datetime", "datetime64", "time", "timedelta", "period"), Kind.TIME),
}


def is_plain(dtype: Any) -> bool:
    """Whether a type is NumPy's own, and says all that there is to know."""
    return isinstance(dtype, np.dtype) and dtype.kind != "O"


def column_of(name: str, values: Any) -> Column:
    """Describe a series or an index."""
    from pandas.api.types import infer_dtype

    dtype = values.dtype
    if hasattr(dtype, "pyarrow_dtype"):
        from streampca.sources.tables import arrow_types

        return arrow_types.column_of(arrow_types.pa.field(name, dtype.pyarrow_dtype))
    if dtype.kind != "O":  # Nullable and sparse types wrap one of NumPy's.
        inner = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))
        return Column.of(name, inner.base)
    kind = _INFERRED.get(infer_dtype(values, skipna=True), Kind.OTHER)
    if not isinstance(dtype, np.dtype):
        return Column(name, kind)
    if kind is Kind.BLANK or (kind is Kind.OTHER and values.isna().all()):
        return Column(name, Kind.BLANK, np.dtype(np.float32))
    if kind is Kind.BOOLEAN:
        return Column.of(name, np.dtype(bool))
    return _column_of_objects(name, sample(values)) if kind is Kind.OTHER else Column(name, kind)


def _column_of_objects(name: str, items: list[Any]) -> Column:
    if isinstance(items[0], dict):
        return Column(name, Kind.VECTOR if items[0].keys() == SPARK_FIELDS else Kind.NESTED)
    if not isinstance(items[0], list | tuple | np.ndarray):
        return Column(name, Kind.OTHER)
    try:
        first = _as_array(next((item for item in items if len(item)), ""))
    except (ValueError, TypeError):
        return Column(name, Kind.NESTED)
    if not is_real(first.dtype):
        return Column(name, Kind.NESTED)
    # A Python list that starts with whole numbers is int64, and so is read as float64.
    return Column(name, Kind.VECTOR, first.dtype, width=first.size)


def _as_array(item: Any) -> Array:
    array = np.asarray(item)
    if array.dtype.kind != "O":
        return array
    # Arrow gives a list of lists as an array of arrays, and a list may hold None.
    array = np.array(array.tolist())
    is_text = any(isinstance(value, str | bytes) for value in array.flat)
    return array.astype(np.float64) if array.dtype.kind == "O" and not is_text else array


def sample(values: Any) -> list[Any]:
    first = values.array[:SAMPLE_ROWS].dropna()
    return list(first if len(first) else values.array.dropna()[:SAMPLE_ROWS])


def numbers(frame: Any, dtype: np.dtype) -> Array:
    # Naming a value for nulls forces a copy, and NumPy's own types have none.
    if all(map(is_plain, set(frame.dtypes))):
        return frame.to_numpy(dtype)
    values = np.empty(frame.shape, dtype, order="F")
    for target, (name, column) in zip(values.T, frame.items(), strict=True):
        try:
            target[:] = _floats(column)
        except (ValueError, TypeError) as error:
            raise InputError(f"X: {name!r} must hold numbers: {error}") from error
    return values


def _floats(column: Any) -> Array:
    if is_plain(column.dtype):
        return column.to_numpy()
    if column.dtype.kind in "biuf":
        return column.to_numpy(np.float64, na_value=np.nan)
    return np.where(column.isna(), np.nan, column.to_numpy(object)).astype(np.float64)


def vectors(column: Any, width: int, dtype: np.dtype) -> Array:
    """A row for each vector. A null stands for a row that is wholly missing."""
    place, present = f"X: {column.name!r}", column.notna().to_numpy()
    if not present.any():
        return np.full((len(column), width), np.nan, dtype)
    if hasattr(column.dtype, "pyarrow_dtype") or isinstance(column.iloc[present.argmax()], dict):
        from streampca.sources.tables import arrow_values
        from streampca.sources.tables.arrow_types import pa

        array = pa.array(column)
        whole = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        return arrow_values.vectors(whole, width, dtype, place)
    rows = [_as_array(item).ravel() for item in column.to_numpy()[present]]
    if (lengths := {len(row) for row in rows}) != {width}:
        raise InputError(
            f"{place} has lists of {listing(sorted(lengths | {width}))} values. "
            "Make them equal in length."
        )
    found = np.concatenate(rows).reshape(-1, width)
    if not is_real(found.dtype):
        raise InputError(f"{place} must hold lists of numbers only.")
    dtype = np.result_type(dtype, found.dtype)  # Later rows may be wider than the first.
    if present.all():
        return found.astype(dtype, copy=False)
    filled = np.full((len(column), width), np.nan, dtype)
    filled[present] = found
    return filled


def label_of(values: Any) -> Label:
    """The label for a series or an index."""
    if hasattr(values.dtype, "pyarrow_dtype"):
        from streampca.sources.tables.arrow_objects import array_label, pa

        return array_label(pa.array(values.array))
    converted = _Converted(values)
    has_null_ids = values.dtype.kind in "iu" and not is_plain(values.dtype) and values.hasnans
    return Label(converted.read, read_arrow=converted.read_arrow if has_null_ids else None)


@dataclass(eq=False)
class _Converted:
    values: Any

    @cached_property
    def whole(self) -> Array:
        # Converted whole, since the type of a part would depend on the nulls in that part.
        array = self.values.array
        if getattr(array, "tz", None):
            return np.asarray(array.tz_convert(None))
        if not is_plain(self.values.dtype):
            column = column_of("", self.values)
            if column.kind is Kind.FLOAT or (column.kind in NUMERIC and array.isna().any()):
                floats = _floats(self.values)
                if column.kind is Kind.INTEGER and (np.abs(floats) >= LARGEST_EXACT).any():
                    return plain_values(array.astype(object))
                return floats
            if column.kind in NUMERIC:
                return plain_values(array.tolist())
        return plain_values(array)

    def read(self, rows: range) -> Array:
        return self.whole[as_slice(rows)]

    def read_arrow(self, rows: range) -> list[Any]:
        from streampca.sources.tables.arrow_types import pa

        return [pa.array(self.values.array[as_slice(rows)])]
