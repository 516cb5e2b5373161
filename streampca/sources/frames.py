"""pandas and Dask frames: numeric columns are features, and the rest are labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from streampca.arrays import Array, Block, as_slice, steps
from streampca.containers.base import Tally
from streampca.errors import InputError
from streampca.sources.input import Input, Reading
from streampca.sources.labels import Label, plain_values
from streampca.sources.layout import Layout
from streampca.sources.lazy import LazyMatrix
from streampca.sources.matrix import SLAB_BYTES, HeldMatrix, Matrix


def table_dtype(dtypes: Sequence[np.dtype]) -> np.dtype:
    """The float type that holds every column of a table, and its nulls as NaN."""
    return np.result_type(np.float32, *dtypes)


def open_frame(frame: Any, reading: Reading) -> Input:
    vectors = [name for name in frame if _holds_vectors(frame[name])] if len(frame) else []
    if len(vectors) == 1 or reading.key in vectors:
        features = [reading.key or vectors[0]]
        matrix: Matrix = HeldMatrix.of(np.stack(frame[features[0]].to_numpy()))
        return Input.table("X", matrix, labels=_labels(frame, features))
    features, dtype = _numeric_columns(frame, reading)
    numbers = frame if len(features) == frame.shape[1] else frame[features]
    matrix = FrameMatrix(numbers.shape, dtype, numbers)
    return Input.table("X", matrix, _names(features), labels=_labels(frame, features))


def open_dask_frame(frame: Any, reading: Reading) -> Input:
    import dask.array as da

    features, dtype = _numeric_columns(frame, reading)
    numbers = frame[features]
    lengths = numbers.map_partitions(len).compute().tolist()
    blocks = [
        da.from_delayed(part.to_numpy(dtype, na_value=np.nan), (length, len(features)), dtype)
        for part, length in zip(numbers.to_delayed(), lengths, strict=True)
    ]
    array = da.concatenate(blocks)
    others = [name for name in frame.columns if name not in features]
    held = cache(lambda: frame[others].compute())
    labels = {str(name): Label(partial(_lazy_column, held, name)) for name in others}
    return Input.table(
        "X", LazyMatrix.of(array, Layout(array.shape)), _names(features), labels=labels
    )


def _lazy_column(held: Any, name: Any, rows: range) -> Array:
    return plain_values(held()[name].iloc[as_slice(rows)])


def _holds_vectors(column: Any) -> bool:
    return column.ndim == 1 and isinstance(column.iloc[0], list | np.ndarray)


def _numeric_columns(frame: Any, reading: Reading) -> tuple[list[Any], np.dtype]:
    from pandas.api.types import is_numeric_dtype

    set_apart = reading.label_columns(list(frame.columns), "X")
    numeric = [
        (name, np.dtype(getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))))
        for name, dtype in frame.dtypes.items()
        if is_numeric_dtype(dtype) and name not in set_apart
    ]
    if not numeric or any(dtype.kind == "c" for _, dtype in numeric):
        raise InputError("X: the frame needs columns of real numbers, and none of complex ones.")
    return [name for name, _ in numeric], table_dtype(list({dtype for _, dtype in numeric}))


def _names(columns: list[Any]) -> Array | None:
    return np.array(columns, object) if all(isinstance(name, str) for name in columns) else None


def _labels(frame: Any, features: list[Any]) -> dict[str, Label]:
    import pandas as pd

    labels = {}
    if not frame.index.equals(pd.RangeIndex(len(frame))):
        for level, name in enumerate(frame.index.names):
            unnamed = f"level_{level}" if frame.index.nlevels > 1 else "index"
            labels[str(name or unnamed)] = _held(frame.index.get_level_values(level))
    used = set(features)
    return labels | {str(name): _held(frame[name]) for name in frame if name not in used}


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
        plain = all(isinstance(dtype, np.dtype) for dtype in set(self.frame.dtypes))
        nulls = {} if plain else {"na_value": np.nan}
        for part in steps(rows, max(step, int(SLAB_BYTES / self.row_bytes))):
            slab = self.frame.iloc[as_slice(part, self.first_row)].to_numpy(self.dtype, **nulls)
            yield from HeldMatrix.of(slab, part.start).blocks(part, columns, step, tally)
