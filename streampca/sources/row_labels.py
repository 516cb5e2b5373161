"""The labels of a source's rows, joined across its inputs."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from streampca.arrays import Array, is_real
from streampca.sources import times, units
from streampca.sources.input import Input
from streampca.sources.labels import Label, plain_values
from streampca.sources.source import Source


def stacked_labels(source: Source, features: Collection[str] | None = None) -> dict[str, Label]:
    """The labels that every input has, and its discrete columns that are not among `features`."""
    offered = {one: _labels_of(one, features) for one in source.inputs}
    shared = [
        name for name in offered[source.first] if all(name in own for own in offered.values())
    ]
    return {
        name: stacked_label(source, {one: own[name] for one, own in offered.items()})
        for name in shared
    }


def _labels_of(one: Input, features: Collection[str] | None) -> dict[str, Label]:
    unused = [name for name in one.discrete if features and name not in features]
    return {**one.labels, **{name: one.discrete[name] for name in unused}}


def stacked_label(source: Source, labels: dict[Input, Label]) -> Label:
    first, stack = labels[source.first], _Stack(source, labels)
    arrow = stack.read_arrow if all(label.read_arrow for label in labels.values()) else None
    return Label(stack.read, first.attrs, first.axis, arrow)


@dataclass
class _Stack:
    source: Source
    labels: dict[Input, Label]
    _dtype: np.dtype | None = None

    def read(self, rows: range) -> Array:
        """In one type, whichever inputs the rows come from."""
        if self._dtype is None:
            kinds = {self._read(one, range(1)).dtype for one in self.labels if one.matrix.shape[0]}
            mixed = len({"f" if kind.kind in "biuf" else kind.kind for kind in kinds}) != 1
            self._dtype = np.dtype(object) if mixed else np.result_type(*kinds)
        runs = (self._read(span.input, span.rows) for span in self.source.cover(rows))
        found = [
            run if run.dtype == self._dtype else plain_values(run.astype(self._dtype))
            for run in runs
        ]
        return np.concatenate([np.empty(0, self._dtype), *found])

    def read_arrow(self, rows: range) -> list[Any]:
        """In one type too. Each file, and each row group, may have a dictionary of its own."""
        spans = self.source.cover(rows)
        chunks = (chunk for span in spans for chunk in self._arrow(span.input, span.rows))
        return [chunk.cast(self._arrow_type) for chunk in chunks]

    def _arrow(self, one: Input, rows: range) -> list[Any]:
        read = self.labels[one].read_arrow
        return read(rows) if read else []

    @cached_property
    def _arrow_type(self) -> Any:
        import pyarrow as pa

        firsts = (self._arrow(one, range(1))[0] for one in self.labels if one.matrix.shape[0])
        kinds = {getattr(first.type, "value_type", first.type) for first in firsts}
        schemas = [pa.schema({"label": kind}) for kind in kinds]
        try:
            return pa.unify_schemas(schemas, promote_options="permissive").types[0]
        except pa.ArrowTypeError:
            return pa.string()

    def _read(self, one: Input, rows: range) -> Array:
        """Each file may count its time from another day, or as dates."""
        label, wanted = self.labels[one], self.labels[self.source.first].attrs
        values, attrs = label.read(rows), label.attrs
        if attrs.get("units") == wanted.get("units"):
            return values
        if values.dtype.kind == "M":
            values, attrs = times.encode(values)
        if times.has_epoch(attrs) and times.has_epoch(wanted):
            return times.convert(values, attrs, wanted)
        if times.is_cf_time(attrs):
            return times.decode(values, attrs)
        if attrs.get("units") and wanted.get("units") and is_real(values.dtype):
            return units.converted(values.astype(np.float64), attrs["units"], wanted["units"])
        return values
