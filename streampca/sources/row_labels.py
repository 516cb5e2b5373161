"""The labels of a source's rows, joined across its inputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.sources import times
from streampca.sources.input import Input
from streampca.sources.labels import Label, plain_values
from streampca.sources.source import Source


def stacked_labels(source: Source) -> dict[str, Label]:
    """The labels that every input has."""
    names = [
        name for name in source.first.labels if all(name in one.labels for one in source.inputs)
    ]
    return {
        name: stacked_label(source, {one: one.labels[name] for one in source.inputs})
        for name in names
    }


def stacked_label(source: Source, parts: dict[Input, Label]) -> Label:
    first, stack = parts[source.first], _Stack(source, parts)
    arrow = stack.read_arrow if all(part.read_arrow for part in parts.values()) else None
    return Label(stack.read, first.attrs, first.axis, arrow)


@dataclass
class _Stack:
    source: Source
    parts: dict[Input, Label]
    _dtype: np.dtype | None = None

    def read(self, rows: range) -> Array:
        """In one type, whichever inputs the rows come from."""
        if self._dtype is None:
            kinds = {self._read(one, range(1)).dtype for one in self.parts if one.matrix.shape[0]}
            mixed = len({"f" if kind.kind in "biuf" else kind.kind for kind in kinds}) != 1
            self._dtype = np.dtype(object) if mixed else np.result_type(*kinds)
        found = [
            self._read(span.input, span.rows).astype(self._dtype)
            for span in self.source.cover(rows)
        ]
        return plain_values(np.concatenate([np.empty(0, self._dtype), *found]))

    def read_arrow(self, rows: range) -> list[Any]:
        readers = (
            (self.parts[span.input].read_arrow, span.rows) for span in self.source.cover(rows)
        )
        return [chunk for read, part in readers if read for chunk in read(part)]

    def _read(self, one: Input, rows: range) -> Array:
        label, units = self.parts[one], self.parts[self.source.first].attrs.get("units")
        values = label.read(rows)
        # Each file may count its time from another day.
        if (
            label.attrs.get("units") != units
            and times.is_cf_time(label.attrs)
            and times.is_cf_time({"units": units or ""})
        ):
            return times.convert(values, label.attrs, str(units))
        return values
