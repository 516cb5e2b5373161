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

# Arrow's default of 1,024 values at a time spends more on each batch than on copying it.
_BATCH_VALUES = 2**16
# With this bit set, a row's length is no large power of two, at which transposing thrashes a cache.
_ODD_LINE = 16


class ParquetWriter(Writer):
    takes_threads = False

    def begin(self) -> None:
        output, self.write = self.output, self._append
        numbered = (f"x{column}" for column in range(output.layout.matrix_shape[1]))
        wanted = numbered if output.column_names is None else output.column_names
        # Gene symbols repeat, and pandas cannot read a file whose column names do.
        taken: set[str] = set()
        names = [unused(str(name), taken) for name in wanted]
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
            write_batch_size=_BATCH_VALUES,
        )
        self.file = self.handles.enter_context(file)

    def _append(self, rows: range, block: Array) -> None:
        by_column = np.empty((block.shape[1], len(block) | _ODD_LINE), block.dtype)[:, : len(block)]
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
