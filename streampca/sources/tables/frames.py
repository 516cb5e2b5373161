"""pandas and Dask frames: numeric columns are features, and the rest are labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from streampca.arrays import Array, Block, as_slice, is_real, steps
from streampca.containers.base import Tally
from streampca.errors import InputError, listing
from streampca.sources.input import Input, Reading
from streampca.sources.labels import Label
from streampca.sources.layout import Layout
from streampca.sources.lazy import LazyMatrix
from streampca.sources.matrix import SLAB_BYTES, HeldMatrix, Matrix


def table_dtype(dtypes: Sequence[np.dtype]) -> np.dtype:
    """The float type that holds every column of a table, and its nulls as NaN."""
    return np.result_type(np.float32, *dtypes)


def open_frame(frame: Any, reading: Reading) -> Input:
    if (vectors := _vector_column(frame, reading)) is not None:
        held = HeldMatrix.of(_stacked_vectors(frame.iloc[:, vectors]))
        return Input.table("X", held, labels=_labels(frame, [vectors]))
    features, dtype = _numeric_columns(frame, reading)
    numbers = frame if len(features) == frame.shape[1] else frame.iloc[:, features]
    matrix = FrameMatrix(numbers.shape, dtype, numbers)
    return Input.table("X", matrix, _names(numbers), labels=_labels(frame, features))


def open_dask_frame(frame: Any, reading: Reading) -> Input:
    import dask.array as da

    features, dtype = _numeric_columns(frame, reading)
    numbers = frame.iloc[:, features]
    lengths = numbers.map_partitions(len).compute().tolist()
    array = da.concatenate(
        [
            da.from_delayed(part.pipe(_as_numbers, dtype), (length, len(features)), dtype)
            for part, length in zip(numbers.to_delayed(), lengths, strict=True)
        ]
    )
    others = _LazyLabels(frame.drop(columns=list(numbers.columns)))
    labels = {name: Label(partial(others.read, name)) for name in others.names()}
    matrix = LazyMatrix.of(array, Layout(array.shape))
    return Input.table("X", matrix, _names(numbers), labels=labels)


@dataclass(eq=False)
class _LazyLabels:
    """The columns of a Dask frame that are not features, computed once if they are wanted."""

    frame: Any

    def names(self) -> list[str]:
        # An index with no name may only count the rows of each partition.
        return [str(name) for name in (self.frame.index.name, *self.frame) if name is not None]

    @cached_property
    def _computed(self) -> dict[str, Label]:
        frame = self.frame.compute()
        return _labels(frame.reset_index(drop=frame.index.name is None), [])

    def read(self, name: str, rows: range) -> Array:
        return self._computed[name].read(rows)


def _vector_column(frame: Any, reading: Reading) -> int | None:
    """The position of the column of vectors; None if the numeric columns are the features."""
    found = {
        name: at
        for at, (name, dtype) in enumerate(frame.dtypes.items())
        if dtype.kind == "O" and _holds_vectors(frame.iloc[:, at])
    }
    if (key := reading.key or reading.habit.key) in found:
        return found[key]
    if reading.key or len(found) > 1:
        names = listing(found) or "none"
        raise InputError(f"X: the key must name one of the frame's list columns: {names}.")
    return next(iter(found.values()), None)


def _holds_vectors(column: Any) -> bool:
    first = next((value for value in column.iloc[:1000] if _is_vector(value)), None)
    return first is not None and len(first) > 0 and is_real(np.asarray(first).dtype)


def _is_vector(value: Any) -> bool:
    return isinstance(value, list | np.ndarray)


def _stacked_vectors(column: Any) -> Array:
    """A null stands for a row that is wholly missing."""
    values = column.to_numpy()
    present = np.array([_is_vector(value) for value in values])
    if len(lengths := {len(value) for value in values[present]}) > 1:
        raise InputError(
            f"X: the lists in '{column.name}' have {listing(sorted(lengths))} values. "
            "Make them equal in length."
        )
    vectors = np.stack(values[present])
    if present.all() and is_real(vectors.dtype):
        return vectors
    filled = np.full((len(values), vectors.shape[1]), np.nan)
    filled[present] = vectors
    return filled


def _numeric_columns(frame: Any, reading: Reading) -> tuple[list[int], np.dtype]:
    """Positions, since names may repeat."""
    from pandas.api.types import is_numeric_dtype

    set_apart = reading.label_columns(list(frame.columns), "X")
    numeric = [
        (at, np.dtype(getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))))
        for at, (name, dtype) in enumerate(frame.dtypes.items())
        if is_numeric_dtype(dtype) and name not in set_apart
    ]
    if not numeric or any(dtype.kind == "c" for _, dtype in numeric):
        raise InputError("X: the frame needs columns of real numbers, and none of complex ones.")
    return [at for at, _ in numeric], table_dtype(list({dtype for _, dtype in numeric}))


def _names(frame: Any) -> Array | None:
    columns = list(frame.columns)
    return np.array(columns, object) if all(isinstance(name, str) for name in columns) else None


def _labels(frame: Any, features: list[int]) -> dict[str, Label]:
    import pandas as pd

    labels = {}
    if not frame.index.equals(pd.RangeIndex(len(frame))):
        for level, name in enumerate(frame.index.names):
            unnamed = f"level_{level}" if frame.index.nlevels > 1 else "index"
            labels[str(name or unnamed)] = _held(frame.index.get_level_values(level))
    others = np.delete(np.arange(frame.shape[1]), features)
    return labels | {str(frame.columns[at]): _held(frame.iloc[:, at]) for at in others}


def column_label(frame: Any, name: str) -> Label | None:
    return _held(frame[name]) if name in frame else None


def _held(column: Any) -> Label:
    values = column.array
    return Label.held(values.tz_convert(None) if getattr(values, "tz", None) else values)


@dataclass(frozen=True, eq=False)
class FrameMatrix(Matrix):
    """A frame that is converted a slab at a time, never whole."""

    frame: Any
    first_row: int = 0

    def narrowed(self, rows: range) -> Matrix:
        held = self.frame.iloc[as_slice(rows, self.first_row)]
        return replace(self, frame=held, first_row=rows.start)

    def blocks(self, rows: range, columns: range, step: int, tally: Tally) -> Iterator[Block]:
        for part in steps(rows, max(step, int(SLAB_BYTES / self.row_bytes))):
            slab = _as_numbers(self.frame.iloc[as_slice(part, self.first_row)], self.dtype)
            yield from HeldMatrix.of(slab, part.start).blocks(part, columns, step, tally)


def _as_numbers(frame: Any, dtype: np.dtype) -> Array:
    # Naming a value for nulls forces a copy, and NumPy's own types have none.
    plain = all(isinstance(kind, np.dtype) for kind in set(frame.dtypes))
    return frame.to_numpy(dtype) if plain else frame.to_numpy(dtype, na_value=np.nan)


def _open_convertible(table: Any, reading: Reading) -> Input:
    return open_frame(table.to_pandas(), reading)


#: The module and class of each table in memory, and how to open it.
TABLE_KINDS = [
    ("pandas", "DataFrame", open_frame),
    ("dask.dataframe", "DataFrame", open_dask_frame),
    ("polars", "DataFrame", _open_convertible),
    ("pyarrow", "Table", _open_convertible),
    ("pyarrow", "RecordBatch", _open_convertible),
]
