"""pandas and Dask frames, and the list of all the tables that are Python objects."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from importlib import import_module
from numbers import Integral
from typing import Any

import numpy as np

from streampca.arrays import Array, Block, as_slice, split_range
from streampca.errors import InputError
from streampca.sources.input import Input, Reading
from streampca.sources.labels import Label
from streampca.sources.layout import Layout
from streampca.sources.lazy import LazyMatrix
from streampca.sources.matrix import SLAB_BYTES, HeldMatrix, Matrix
from streampca.sources.tables import pandas_values
from streampca.sources.tables.choice import Choice, table_input
from streampca.sources.tables.columns import Column, Kind, index_name
from streampca.sources.tables.partitions import computed_once, may_vary
from streampca.sources.tables.rule import choose


def open_frame(frame: Any, reading: Reading) -> Input:
    import pandas as pd

    only_counts = frame.index.name is None and frame.index.equals(pd.RangeIndex(len(frame)))
    values_at = partial(_values_at, frame)
    choice = _choose(frame, 0 if only_counts else frame.index.nlevels, values_at, reading)
    features = _narrowed(frame, choice.features)
    if choice.vector_width:
        matrix: Matrix = HeldMatrix.of(_converted(features, choice.vector_width, choice.dtype))
    else:
        matrix = FrameMatrix(features.shape, choice.dtype, features)
    opened = table_input("X", matrix, choice, partial(_label_at, values_at))
    return _with_numbered_columns(opened, frame, choice, reading)


def open_dask_frame(frame: Any, reading: Reading) -> Input:
    import dask
    import dask.array as da

    @cache
    def values_at(at: int) -> Any:
        """A column's first partition that has a value: Dask does not know what objects are."""
        for partition in _narrowed(frame, [at]).to_delayed():
            values = _values_at(partition.compute(), 0)
            if values.notna().any():
                break
        return values

    # An index with no name may only count the rows of each partition.
    choice = _choose(frame, int(frame.index.name is not None), values_at, reading)
    # Dask may fuse partitions, so the lengths are of the very partitions that will be read.
    has_labels = bool(choice.set_aside) or any(one.kind is not Kind.FLOAT for one in choice.columns)
    kept = computed_once(frame) if may_vary(frame, trust_functions=not has_labels) else None
    partitions_of = partial(_partitions, frame, kept)
    partitions = partitions_of(choice.features)
    lengths = dask.compute(*map(dask.delayed(len), partitions))
    convert = dask.delayed(partial(_cast, width=choice.vector_width, dtype=choice.dtype))
    array = da.concatenate(
        [
            da.from_delayed(convert(partition), (length, choice.width), choice.dtype)
            for partition, length in zip(partitions, lengths, strict=True)
        ]
    )
    nested = (Kind.VECTOR, Kind.NESTED)
    others = [at for at in choice.set_aside if choice.columns[at].kind not in nested]
    label_at = partial(_dask_label_at, _DaskLabels(partitions_of, others))
    opened = table_input("X", LazyMatrix.of(array, Layout(array.shape)), choice, label_at)
    return _with_numbered_columns(opened, frame, choice, reading)


def _partitions(frame: Any, kept: list[Any] | None, positions: list[int]) -> list[Any]:
    """Some columns of a Dask frame, as delayed pandas frames."""
    import dask

    if kept is None:
        return _narrowed(frame, positions).to_delayed()
    return list(map(dask.delayed(partial(_narrowed, positions=positions)), kept))


def _choose(frame: Any, levels: int, values_at: Callable[[int], Any], reading: Reading) -> Choice:
    """The frame's columns are followed by the levels of its index."""
    dtypes = frame.dtypes.tolist()
    plain = {one: Column.of("", one) for one in set(dtypes) if pandas_values.is_plain(one)}
    columns = [
        Column(name, known.kind, known.dtype)
        if (known := plain.get(dtype))
        else pandas_values.column_of(name, _typed(frame, at, dtype, values_at))
        for at, (name, dtype) in enumerate(
            zip(map(str, frame.columns.tolist()), dtypes, strict=True)
        )
    ]
    names = frame.index.names if levels > 1 else [frame.index.name][:levels]
    for level, name in enumerate(names):
        columns.append(Column(index_name(name, level, levels), Kind.OTHER, role="the index"))
    return choose(columns, lambda at: pandas_values.sample(values_at(at)), reading, "X")


def _typed(frame: Any, at: int, dtype: Any, values_at: Callable[[int], Any]) -> Any:
    """Values that show a column's kind. None need be computed if its type does."""
    import pandas as pd

    needs_values = isinstance(frame, pd.DataFrame) or dtype == np.dtype(object)
    return values_at(at) if needs_values else pd.Series([], dtype=dtype)


def _values_at(frame: Any, at: int) -> Any:
    count = len(frame.columns)
    return frame.iloc[:, at] if at < count else frame.index.get_level_values(at - count)


def _narrowed(frame: Any, positions: list[int]) -> Any:
    """Some columns by position, since names may repeat. Levels of the index come last."""
    count = len(frame.columns)
    own = [at for at in positions if at < count]
    narrowed = frame if own == list(range(count)) else frame.iloc[:, own]
    for level in (at - count for at in positions if at >= count):
        index = (
            frame.index.get_level_values(level)
            if getattr(frame.index, "nlevels", 1) > 1
            else frame.index
        )
        narrowed = narrowed.assign(**{f"level {level} of the index": index})
    return narrowed


def _converted(features: Any, width: int | None, dtype: np.dtype) -> Array:
    if width:
        return pandas_values.vectors(features.iloc[:, 0], width, dtype)
    return pandas_values.numbers(features, dtype)


def _cast(features: Any, width: int | None, dtype: np.dtype) -> Array:
    return _converted(features, width, dtype).astype(dtype, copy=False)


def _with_numbered_columns(opened: Input, frame: Any, choice: Choice, reading: Reading) -> Input:
    """Columns called 0, 1, 2… are matched by those names, unless the model knows them by none."""
    if choice.vector_width or reading.habit.width is None:
        return opened
    names = frame.columns.tolist()
    numbers = [names[at] for at in choice.features if at < len(names)]
    if not all(isinstance(name, Integral) for name in numbers):
        return opened
    if not reading.named_features.isdisjoint(map(str, numbers)):
        return opened
    if numbers == (counted := list(range(choice.width))):
        return replace(opened, features=replace(opened.features, names=None))
    if sorted(numbers) == counted:
        raise InputError(
            "X: its columns are numbered out of order, and the model has no such names to match "
            "them by. Give X.sort_index(axis=1) to take them by number, or X.to_numpy() to take "
            "them as they stand."
        )
    return opened


def _label_at(values_at: Callable[[int], Any], at: int) -> Label:
    return pandas_values.label_of(values_at(at))


@dataclass(eq=False)
class _DaskLabels:
    """Some columns of a Dask frame, computed together and once if any is wanted."""

    partitions_of: Callable[[list[int]], list[Any]]
    #: In rising order, so that the index comes last.
    positions: list[int]

    @cached_property
    def _labels(self) -> dict[int, Label]:
        import dask
        import pandas as pd

        parts = dask.compute(*self.partitions_of(self.positions))
        held = pd.concat([part for part in parts if len(part)] or parts, ignore_index=True)
        return {
            at: pandas_values.label_of(held.iloc[:, place])
            for place, at in enumerate(self.positions)
        }

    def read(self, at: int, rows: range) -> Array:
        return self._labels[at].read(rows)


def _dask_label_at(others: _DaskLabels, at: int) -> Label:
    held = others if at in others.positions else _DaskLabels(others.partitions_of, [at])
    return Label(partial(held.read, at))


@dataclass(frozen=True, eq=False)
class FrameMatrix(Matrix):
    """A frame that is converted a slab at a time, never whole."""

    frame: Any
    first_row: int = 0
    is_in_memory = True

    def narrowed(self, rows: range) -> Matrix:
        held = self.frame.iloc[as_slice(rows, self.first_row)]
        return replace(self, frame=held, first_row=rows.start)

    def blocks(self, rows: range, columns: range, block_rows: int) -> Iterator[Block]:
        for run in split_range(rows, max(block_rows, int(SLAB_BYTES / self.row_bytes))):
            held = self.frame.iloc[as_slice(run, self.first_row)]
            slab = pandas_values.numbers(held, self.dtype)
            yield from HeldMatrix.of(slab, run.start).blocks(run, columns, block_rows)


def _through_arrow(opener: str, table: Any, reading: Reading) -> Input:
    """pyarrow is imported only once such a table is met."""
    return getattr(import_module("streampca.sources.tables.arrow_objects"), opener)(table, reading)


#: The module and class of each table that is a Python object, and how to open it.
TABLE_KINDS: list[tuple[str, str, Callable[[Any, Reading], Input]]] = [
    ("pandas", "DataFrame", open_frame),
    ("dask.dataframe", "DataFrame", open_dask_frame),
    ("polars", "DataFrame", partial(_through_arrow, "open_polars_frame")),
    ("polars", "LazyFrame", partial(_through_arrow, "open_lazy_frame")),
    ("pyarrow", "Table", partial(_through_arrow, "open_table")),
    ("pyarrow", "RecordBatch", partial(_through_arrow, "open_table")),
    ("pyarrow.dataset", "Dataset", partial(_through_arrow, "open_dataset")),
    ("pyarrow.dataset", "Scanner", partial(_through_arrow, "open_scanner")),
]
