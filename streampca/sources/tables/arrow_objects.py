"""Arrow tables and datasets, and polars frames."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from streampca.arrays import MIB, stacked
from streampca.sources.input import Input, Reading
from streampca.sources.labels import Label
from streampca.sources.layout import UnevenBands
from streampca.sources.matrix import HeldMatrix
from streampca.sources.tables import arrow_values
from streampca.sources.tables.arrow_table import ArrowTable, stream_label
from streampca.sources.tables.arrow_types import pa
from streampca.sources.tables.choice import Choice
from streampca.sources.tables.stream import BatchStream, StreamMatrix
from streampca.storage.locations import Location, read_errors

# A writer holds one row group of a temporary copy at a time.
_GROUP_BYTES = 32 * MIB
# What a list or a text is taken to weigh, where only its type is known.
_ASSUMED_ITEM_BYTES = 4096
# Arrow's scanner otherwise reads far ahead, whatever the memory budget.
_NO_READAHEAD = {"batch_readahead": 0, "fragment_readahead": 0, "use_threads": False}


@dataclass(frozen=True, eq=False)
class _HeldStream(BatchStream):
    table: Any

    @classmethod
    def of(cls, table: Any) -> "_HeldStream":
        return cls("X", UnevenBands.of([len(table)]), table)

    def read_bands(self, bands: range, names: Sequence[str], size: int) -> Iterator[Any]:
        return iter(self.table.select(names).to_batches(size))

    def chunks(self, name: str, rows: range, size: int = 0) -> Iterator[Any]:
        column = self.table.column(self.table.schema.get_all_field_indices(name)[-1])
        return iter(column.slice(rows.start, len(rows)).chunks)


def array_label(values: Any) -> Label:
    """The label for one Arrow array in memory."""
    table = pa.table({"label": values})
    return stream_label(_HeldStream.of(table), table.field(0))


def open_table(table: Any, reading: Reading) -> Input:
    table = pa.Table.from_batches([table]) if isinstance(table, pa.RecordBatch) else table

    def matrix(stream: BatchStream, names: list[str], choice: Choice) -> HeldMatrix:
        batches = table.select(choice.features).to_batches()
        starts = np.cumsum([0, *map(len, batches)])
        if choice.vector_width and batches:
            rows = [
                arrow_values.vectors(batch[0], choice.width, choice.dtype, f"X: {choice.key!r}", at)
                for at, batch in zip(starts, batches, strict=False)
            ]
            return HeldMatrix.of(stacked(rows))
        values = np.empty((len(table), choice.width), choice.dtype, order="F")
        for start, batch in zip(starts, batches, strict=False):
            arrow_values.side_by_side(batch, choice.dtype, "X", values[start : start + len(batch)])
        return HeldMatrix.of(values)

    return ArrowTable(_HeldStream.of(table), table.schema).input(reading, matrix)[0]


def open_polars_frame(frame: Any, reading: Reading) -> Input:
    return open_table(frame.to_arrow(), reading)


@dataclass(frozen=True, eq=False)
class _DatasetStream(BatchStream):
    fragments: Sequence[Any]
    schema: Any

    def read_bands(self, bands: range, names: Sequence[str], size: int) -> Iterator[Any]:
        for number in bands:
            yield from self.fragments[number].to_batches(
                self.schema, columns=list(names), batch_size=size, **_NO_READAHEAD
            )

    @property
    def loads_whole_bands(self) -> bool:
        return True


def _counted_bands(file: Any) -> list[tuple[Any, int]]:
    """A dataset's file, or its row groups if it has them, each with its number of rows."""
    if not hasattr(file, "split_by_row_group"):
        return [(file, file.count_rows())]
    # Asked to count its rows, a row group answers for its whole file.
    return [(band, band.row_groups[0].num_rows) for band in file.split_by_row_group()]


def open_dataset(dataset: Any, reading: Reading) -> Input:
    import pyarrow.dataset as ds

    with read_errors("X"):
        try:
            files = list(dataset.get_fragments())
        except ValueError:  # A filtered dataset does not give its files.
            return open_scanner(dataset.scanner(**_NO_READAHEAD), reading)
        counted = [band for file in files for band in _counted_bands(file)]
        fragments, bands = [band for band, _ in counted], UnevenBands.of([n for _, n in counted])
        keys = {key for file in files for key in ds.get_partition_keys(file.partition_expression)}
        stream = _DatasetStream("X", bands, fragments, dataset.schema)
        return ArrowTable(stream, dataset.schema, list(keys)).input(reading, StreamMatrix.of)[0]


def open_scanner(scanner: Any, reading: Reading) -> Input:
    import pyarrow.dataset as ds

    # Both are known once the batches have been copied.
    keys: set[str] = set()
    paths: set[str] = set()

    def batches() -> Iterator[Any]:
        for batch, file in scanner.scan_batches():
            keys.update(ds.get_partition_keys(file.partition_expression))
            paths.add(getattr(file, "path", ""))
            yield batch

    with read_errors("X"):
        opened = open_batches(scanner.projected_schema, batches(), reading, keys)
    return replace(opened, backing=tuple(map(os.path.abspath, filter(os.path.isfile, paths))))


def open_batches(
    schema: Any, batches: Iterator[Any], reading: Reading, partitions: Collection[str] = ()
) -> Input:
    """Any stream of record batches, even one that can be read only once."""
    import pyarrow.parquet as pq

    def write(path: str) -> None:
        with pq.ParquetWriter(path, schema, use_dictionary=False) as file:
            for batch in filter(len, batches):
                file.write_batch(batch)

    return _open_copy(write, reading, partitions)


def open_lazy_frame(frame: Any, reading: Reading) -> Input:
    """The query is run once, since a second run may give its rows in another order."""
    import polars as pl

    def item_bytes(kind: Any) -> int:
        if isinstance(kind, pl.Array):
            return 8 * prod(kind.shape)
        return _ASSUMED_ITEM_BYTES if kind.is_nested() or kind in (pl.String, pl.Binary) else 8

    def write(path: str) -> None:
        row_bytes = sum(map(item_bytes, frame.collect_schema().dtypes()))
        rows = max(1, _GROUP_BYTES // max(1, row_bytes))
        frame.sink_parquet(path, compression="lz4", row_group_size=rows)

    return _open_copy(write, reading)


def _open_copy(
    write: Callable[[str], None], reading: Reading, partitions: Collection[str] = ()
) -> Input:
    """Through a temporary Parquet file, which lasts as long as anything can read it."""
    from streampca.sources.tables.parquet import ParquetMatrix, parquet_table

    folder = tempfile.mkdtemp(prefix="streampca-")
    location = Location.of(path := os.path.join(folder, "table.parquet"))
    remove = weakref.finalize(location, shutil.rmtree, folder, ignore_errors=True)
    try:
        write(path)
        table = replace(parquet_table(location, "X"), partitions=list(partitions))
        return table.input(reading, ParquetMatrix.of)[0]
    except BaseException:
        remove()
        raise
