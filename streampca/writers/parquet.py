"""Parquet output: the labels, and then a column for each result."""

import json
from typing import Any

import numpy as np

from streampca.arrays import Array, copy_into
from streampca.errors import require
from streampca.sources import times
from streampca.sources.labels import Label
from streampca.writers.base import Writer, unused

pa = require("pyarrow", "Writing Parquet")
pq = require("pyarrow.parquet", "Writing Parquet")


class ParquetWriter(Writer):
    def begin(self) -> None:
        output = self.output
        # Gene symbols repeat, and pandas cannot read a file whose column names do.
        taken: set[str] = set()
        names = [unused(name, taken) for name in output.column_names]
        self._labels = {unused(name, taken): label for name, label in output.labels.items()}
        first = range(min(1, output.layout.matrix_shape[0]))
        fields = [(name, _column(label, first).type) for name, label in self._labels.items()]
        fields += [(name, pa.from_numpy_dtype(output.dtype)) for name in names]
        self._schema = pa.schema(
            fields, {**output.attrs, "streampca_labels": json.dumps(list(self._labels))}
        )
        # Dictionaries and compression gain nothing on floats, and would take most of the time.
        packed = list(self._labels)
        compression = dict.fromkeys(names, "none") | dict.fromkeys(packed, "zstd")
        file = pq.ParquetWriter(
            self.location.path,
            self._schema,
            use_dictionary=packed,
            compression=compression,
            write_statistics=packed,
            write_batch_size=2**16,
        )
        self.file = self.handles.enter_context(file)

    def write(self, rows: range, block: Array) -> None:
        # Rows of an odd length keep the transposing copy from thrashing the cache.
        by_column = np.empty((block.shape[1], len(block) | 16), block.dtype)[:, : len(block)]
        copy_into(by_column.T, block)
        columns = [_column(label, rows) for label in self._labels.values()]
        columns += map(pa.array, by_column)
        self.file.write_table(pa.Table.from_arrays(columns, schema=self._schema))


def _column(label: Label, rows: range) -> Any:
    if label.read_arrow and rows:
        return pa.chunked_array(label.read_arrow(rows))
    values = label.read(rows)
    values = times.decode(values, label.attrs) if times.is_cf_time(label.attrs) else values
    return pa.array(values, pa.string() if values.dtype == object else None)
