"""Parquet files: numeric columns, or one column of equal-length lists."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import unquote

import numpy as np

from streampca.arrays import MIB, Array, Block, aligned_empty, copy_into, overlap
from streampca.containers.base import Tally
from streampca.errors import InputError, listing, require
from streampca.locations import Location
from streampca.locations import reading as reading_errors
from streampca.sources.input import Input, Reading, UnknownWidth
from streampca.sources.labels import Label, plain_values
from streampca.sources.layout import Bands, EvenBands, UnevenBands
from streampca.sources.matrix import Matrix, split_evenly
from streampca.sources.tables.frames import table_dtype

pa = require("pyarrow", "Reading Parquet")
pq = require("pyarrow.parquet", "Reading Parquet")

_BATCH_BYTES = 8 * MIB
# The dictionary and the page that the decoder holds for each column, at pyarrow's usual sizes.
_COLUMN_BYTES = 3.25 * MIB


def open_parquet(location: Location, reading: Reading) -> tuple[Input, str]:
    with _opened(location) as file:
        schema, metadata = file.schema_arrow, file.metadata
        sizes = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        groups, partitions = UnevenBands.of(sizes), _partition_labels(location)
        set_apart = reading.label_columns([*schema.names, *partitions], location)
        set_apart += _index_columns(schema)
        fields = [field for field in schema if field.name not in set_apart]
        key = _list_column(fields, reading, location)
        if key:
            matrix = _list_matrix(file, location, groups, key, reading.habit.width)
        else:
            matrix = _column_matrix(fields, location, groups, reading.habit.width)
        labels = _column_labels(file, matrix)
    labels |= {name: label for name, label in partitions.items() if name not in labels}
    written = (schema.metadata or {}).get(b"streampca")
    return Input.table(
        f"{location}:{key}" if key else str(location),
        matrix,
        None if key else np.array(matrix.columns, object),
        labels=labels,
        attrs={"streampca": written.decode()} if written else {},
    ), key


def _column_matrix(
    fields: list[Any], location: Location, groups: UnevenBands, expected_width: int | None
) -> "ParquetMatrix":
    numeric = [field for field in fields if _is_number(field.type)]
    # A column of nothing but nulls may have no type. Earlier files show whether it is a feature.
    with_blanks = [one for one in fields if _is_number(one.type) or pa.types.is_null(one.type)]
    numeric = with_blanks if len(with_blanks) == expected_width else numeric
    if not numeric:
        names = listing(field.name for field in fields)
        raise InputError(f"{location}: none of its columns is numeric: {names}.")
    names_used = Counter(field.name for field in numeric)
    if repeated := [name for name, count in names_used.items() if count > 1]:
        raise InputError(f"{location}: several columns are named {repeated[0]!r}. Rename them.")
    dtype = table_dtype([_numpy_type(kind) for kind in {field.type for field in numeric}])
    shape = (groups.edges[-1], len(numeric))
    return ParquetMatrix(shape, dtype, location, tuple(names_used), False, groups)


def _list_matrix(
    file: Any, location: Location, groups: UnevenBands, key: str, expected_width: int | None
) -> "ParquetMatrix":
    if not (width := _list_width(file, key) or expected_width):
        raise UnknownWidth(f"{location}: its list column '{key}' holds no values. Check the key.")
    dtype = table_dtype([_numpy_type(file.schema_arrow.field(key).type.value_type)])
    return ParquetMatrix((groups.edges[-1], width), dtype, location, (key,), True, groups)


@contextmanager
def _opened(location: Location) -> Iterator[Any]:
    # Buffered reads keep a large row group from being loaded whole.
    options = (
        {"pre_buffer": True} if location.is_remote else {"buffer_size": 2**16, "pre_buffer": False}
    )
    with location.open() if location.is_remote else pa.OSFile(location.path) as raw:
        yield pq.ParquetFile(raw, page_checksum_verification=True, **options)


def _index_columns(schema: Any) -> list[str]:
    """A stored pandas index, and the labels that streampca wrote beside scores."""
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    labels = json.loads((schema.metadata or {}).get(b"streampca_labels", "[]"))
    return [name for name in index if isinstance(name, str)] + labels


def _is_number(kind: Any) -> bool:
    checks = pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal
    return any(check(kind) for check in checks)


def _numpy_type(kind: Any) -> np.dtype:
    as_float = pa.types.is_decimal(kind) or pa.types.is_null(kind)
    return np.dtype(float if as_float else kind.to_pandas_dtype())


def _list_column(fields: list[Any], reading: Reading, location: Location) -> str:
    """The column of vectors, or "" if the numeric columns are the features."""
    checks = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
    lists = [
        field.name
        for field in fields
        if any(check(field.type) for check in checks) and _is_number(field.type.value_type)
    ]
    if (key := reading.key or reading.habit.key) and key in lists:
        return key
    if reading.key or len(lists) > 1:
        raise InputError(
            f"{location}: the key must name one of its list columns: {listing(lists) or 'none'}."
        )
    return lists[0] if lists else ""


def _list_width(file: Any, key: str) -> int:
    if size := getattr(file.schema_arrow.field(key).type, "list_size", None):
        return size
    for batch in file.iter_batches(16, columns=[key]):
        if len(present := batch.column(0).drop_null()):
            return len(present[0])
    return 0


def _batches(
    location: Location, groups: UnevenBands, columns: list[str], rows: range, size: int
) -> Iterator[tuple[int, Any]]:
    """Record batches that cover some rows, each with its first row."""
    first, last = groups.number(rows.start), groups.number(rows.stop - 1)
    start = groups.edges[first]
    with _opened(location) as file:
        # With one row group to read there is one task, and so there are cores to spare.
        threads = len(groups.edges) == 2
        for batch in file.iter_batches(size, range(first, last + 1), columns, threads):
            if wanted := overlap(rows, range(start, start + len(batch))):
                yield wanted.start, batch.slice(wanted.start - start, len(wanted))
            start += len(batch)
            if start >= rows.stop:
                return
    raise ValueError(f"it holds {start:,} rows where more are declared")


def _read_column(location: Location, groups: UnevenBands, name: str, rows: range) -> list[Any]:
    with reading_errors(location):
        return [batch.column(0) for _, batch in _batches(location, groups, [name], rows, 2**16)]


def _column_labels(file: Any, matrix: "ParquetMatrix") -> dict[str, Label]:
    used, labels = set(matrix.columns), {}
    for field in file.schema_arrow:
        if field.name in used or pa.types.is_nested(field.type):
            continue
        read = partial(_read_column, matrix.location, matrix.groups, field.name)
        whole = pa.types.is_integer(field.type) or pa.types.is_boolean(field.type)
        as_float = pa.types.is_decimal(field.type) or (whole and _has_nulls(file, field.name))
        name = "index" if field.name == "__index_level_0__" else field.name
        labels[name] = Label(partial(_label_values, read, as_float), read_arrow=read)
    return labels


def _label_values(read: Callable[[range], list[Any]], as_float: bool, rows: range) -> Array:
    column = pa.chunked_array(read(rows))
    kind = pa.float64() if as_float else getattr(column.type, "value_type", column.type)
    return plain_values(column.cast(kind, safe=False).to_numpy())


def _has_nulls(file: Any, name: str) -> bool:
    """By the file's statistics, or by a look at the column where it has none."""
    metadata = file.metadata
    at = next(at for at in range(metadata.num_columns) if file.schema.column(at).path == name)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    counts = [getattr(group.column(at).statistics, "null_count", None) for group in groups]
    if None not in counts:
        return any(counts)
    return any(batch.column(0).null_count for batch in file.iter_batches(columns=[name]))


def _partition_labels(location: Location) -> dict[str, Label]:
    """A partitioned folder keeps some columns in its names, as in `day=3/part-0.parquet`."""
    below = location.path.removeprefix(location.within.path) if location.within else location.shown
    pairs = re.findall(r"(?<![^/\\])([^/\\=]+)=([^/\\]*)(?=[/\\])", below)
    return {unquote(name): Label(partial(_repeated, unquote(value))) for name, value in pairs}


def _repeated(value: str, rows: range) -> Array:
    if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value):
        return np.full(len(rows), int(value))
    return np.full(len(rows), "" if value == "__HIVE_DEFAULT_PARTITION__" else value, object)


@dataclass(frozen=True, eq=False)
class ParquetMatrix(Matrix):
    location: Location
    columns: tuple[str, ...]
    is_list: bool
    groups: UnevenBands

    @property
    def row_bands(self) -> Bands:
        return self.groups

    @property
    def column_bands(self) -> Bands:
        return EvenBands(self.shape[1] if self.is_list else 1)

    def _batch_rows(self, step: int) -> int:
        # Each column of each batch costs a call, so a batch of many columns must be tall.
        return max(step, int(_BATCH_BYTES / self.row_bytes), 1 if self.is_list else 4096)

    def reading_bytes(self, rows: int, step: int) -> float:
        group_bytes = self.groups.largest * self.row_bytes
        pages = min(4.5 * group_bytes, len(self.columns) * _COLUMN_BYTES)
        fetched = group_bytes if self.location.is_remote else 0
        batch = min(self.shape[0], self._batch_rows(step)) * self.row_bytes
        return (7 if self.is_list else 4) * batch + pages + fetched

    def blocks(self, rows: range, columns: range, step: int, tally: Tally) -> Iterator[Block]:
        names = list(self.columns if self.is_list else self.columns[columns.start : columns.stop])
        buffer = aligned_empty((min(step, len(rows)), len(columns)), self.dtype)
        batches = _batches(self.location, self.groups, names, rows, self._batch_rows(step))
        for start, batch in batches:
            if self.is_list:
                vectors = self._vectors(batch.column(0), start)
                yield from split_evenly(vectors[:, columns.start : columns.stop], step)
                continue
            # Rows of an odd length keep the transposing copy from thrashing the cache.
            by_column = np.empty((len(names), len(batch) | 16), self.dtype)[:, : len(batch)]
            for target, column in zip(by_column, batch.columns, strict=True):
                target[:] = self._numbers(column)
            for part in split_evenly(by_column.T, step):
                copy_into(buffer[: len(part)], part)
                yield buffer[: len(part)]

    def _numbers(self, column: Any) -> Array:
        if column.null_count or pa.types.is_decimal(column.type):
            column = column.cast(pa.float64(), safe=False)
        return column.to_numpy(zero_copy_only=False)

    def _vectors(self, lists: Any, start: int) -> Array:
        width = self.shape[1]
        lengths = lists.value_lengths().fill_null(width).to_numpy()
        if len(wrong := np.flatnonzero(lengths != width)):
            raise InputError(
                f"{self.location}: row {start + wrong[0]:,} of '{self.columns[0]}' has "
                f"{lengths[wrong[0]]} values, and the first has {width}. Make them equal in length."
            )
        values = self._numbers(lists.flatten()).astype(self.dtype, copy=False).reshape(-1, width)
        if not lists.null_count:
            return values
        filled = np.full((len(lists), width), np.nan, self.dtype)
        filled[lists.is_valid().to_numpy(zero_copy_only=False)] = values
        return filled
