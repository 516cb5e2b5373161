"""Parquet files."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from urllib.parse import unquote

import numpy as np

from streampca.arrays import Array
from streampca.errors import require
from streampca.sources.input import Input, Reading
from streampca.sources.labels import Label
from streampca.sources.layout import UnevenBands
from streampca.sources.tables.arrow_table import ArrowTable
from streampca.sources.tables.columns import Kind
from streampca.sources.tables.delta import DeltaFile
from streampca.sources.tables.stream import BatchStream, StreamMatrix
from streampca.storage.locations import Location

pa = require("pyarrow", "Reading Parquet")
pq = require("pyarrow.parquet", "Reading Parquet")


class ParquetMatrix(StreamMatrix):
    """Plans know it by this name, and leave room for the decoder's libraries."""


def open_parquet(location: Location, reading: Reading) -> tuple[Input, str]:
    logged = location.partitions if isinstance(location, DeltaFile) else {}
    values = logged | _partitions_in_names(location)
    labels = {name: Label(partial(_repeated, value)) for name, value in values.items()}
    table = replace(parquet_table(location, location), partitions=tuple(logged))
    return table.input(reading, ParquetMatrix.of, labels)


def parquet_table(location: Location, place: object) -> ArrowTable:
    with _opened(location) as file:
        schema, metadata = file.schema_arrow, file.metadata
        sizes = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        stream = ParquetStream(place, UnevenBands.of(sizes), location, _text_ends(file, schema))
    return ArrowTable(stream, schema)


# What pyarrow takes up once it is loaded.
_PYARROW_BYTES = 80e6


@dataclass(frozen=True, eq=False)
class ParquetStream(BatchStream):
    location: Location
    #: The least and the greatest value of each text column, which show what it holds for free.
    text_ends: dict[str, list[Any]] = field(repr=False)

    @property
    def library_bytes(self) -> float:
        return _PYARROW_BYTES

    def read_bands(self, bands: range, names: Sequence[str], size: int) -> Iterator[Any]:
        # With one row group to read there is one task, and so there are cores to spare.
        threads = len(self.bands.edges) == 2
        with _opened(self.location) as file:
            for batch in file.iter_batches(size, bands, names, threads):
                # To pyarrow, the name "a.b" also means the field b of a record a.
                yield batch if batch.num_columns == len(names) else batch.select(names)

    @property
    def loads_whole_bands(self) -> bool:
        return self.location.is_remote

    def sample(self, name: str, kind: Kind) -> list[Any]:
        return self.text_ends.get(name) or super().sample(name, kind)

    def has_nulls(self, name: str) -> bool:
        """By the file's statistics, or by a look at the column where it has none."""
        with _opened(self.location) as file:
            at = next(at for at, column in enumerate(file.schema) if column.path == name)
            groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
            counts = [getattr(group.column(at).statistics, "null_count", None) for group in groups]
        return super().has_nulls(name) if None in counts else any(counts)


@contextmanager
def _opened(location: Location) -> Iterator[Any]:
    # Buffered reads keep a large row group from being loaded whole.
    options = (
        {"pre_buffer": True} if location.is_remote else {"buffer_size": 2**16, "pre_buffer": False}
    )
    with location.open() if location.is_remote else pa.OSFile(location.path) as raw:
        yield pq.ParquetFile(raw, page_checksum_verification=True, **options)


def _text_ends(file: Any, schema: Any) -> dict[str, list[Any]]:
    texts = {pa.string(), pa.large_string()}
    if not file.metadata.num_row_groups or not any(kind in texts for kind in schema.types):
        return {}
    group, ends = file.metadata.row_group(0), {}
    for at, column in enumerate(file.schema):
        if column.logical_type.type == "STRING":
            found = group.column(at).statistics
            if found is not None and found.has_min_max:
                pair = found.min_raw, found.max_raw
                ends[column.path] = [end.decode(errors="replace") for end in pair]
    return ends


def _partitions_in_names(location: Location) -> dict[str, str]:
    """A partitioned folder keeps some columns in its names, as in `day=3/part-0.parquet`."""
    below = location.path.removeprefix(location.within.path) if location.within else location.shown
    pairs = re.findall(r"(?<![^/\\])([^/\\=]+)=([^/\\]*)(?=[/\\])", below)
    return {unquote(name): unquote(value) for name, value in pairs}


def _repeated(value: str, rows: range) -> Array:
    if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value):
        return np.full(len(rows), int(value))
    return np.full(len(rows), "" if value == "__HIVE_DEFAULT_PARTITION__" else value, object)
