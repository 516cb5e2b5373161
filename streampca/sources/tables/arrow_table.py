"""From a stream of Arrow batches and its schema to an input with labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.sources.input import Input, Reading
from streampca.sources.labels import LARGEST_EXACT, Label
from streampca.sources.matrix import Matrix
from streampca.sources.tables import arrow_values
from streampca.sources.tables.arrow_types import columns_of, pa
from streampca.sources.tables.choice import Choice, table_input
from streampca.sources.tables.columns import Column, Kind
from streampca.sources.tables.rule import choose
from streampca.sources.tables.stream import BatchStream
from streampca.storage.locations import read_errors


@dataclass(frozen=True, eq=False)
class ArrowTable:
    """A stream and its schema, while it is being opened."""

    stream: BatchStream
    schema: Any
    #: Columns that a partitioned folder keeps in its names, as in `day=3/`.
    partitions: Sequence[str] = ()

    @cached_property
    def _notes(self) -> dict[str, Any]:
        return self.schema.pandas_metadata or {}

    @cached_property
    def _names(self) -> list[str]:
        return self.schema.names

    def choose(self, reading: Reading, outside: Sequence[Column] = ()) -> Choice:
        """`outside` are labels that the stream does not hold. They follow its own columns."""
        columns = [
            column._replace(role="a partition") if column.name in self.partitions else column
            for column in columns_of(self.schema, self._notes)
        ]

        def sample(at: int) -> list[Any]:
            return self.stream.sample(self._names[at], columns[at].kind)

        # They are labels whatever names them, since the matrix cannot read them.
        named = reading.named_features
        if any(column.name in named for column in outside):
            reading = replace(reading, named_features=named - {one.name for one in outside})
        return choose([*columns, *outside], sample, reading, self.stream.place)

    def input(
        self,
        reading: Reading,
        matrix: Callable[[BatchStream, list[str], Choice], Matrix],
        outside: dict[str, Label] | None = None,
    ) -> tuple[Input, str]:
        """The input, and the name of its column of vectors if it has one."""
        known = set(self._names)
        partitions = {name: label for name, label in (outside or {}).items() if name not in known}
        counted = _range_index(self._notes, self.stream.bands.edges[-1])
        counted = {name: label for name, label in counted.items() if name not in known}
        roles = dict.fromkeys(counted, "the index") | dict.fromkeys(partitions, "a partition")
        choice = self.choose(
            reading, [Column(name, Kind.OTHER, role=role) for name, role in roles.items()]
        )
        labels, written = counted | partitions, (self.schema.metadata or {}).get(b"streampca")
        # Only the fields that may be labels are kept: there may be thousands of wide files.
        floats = {at for at in choice.features if choice.columns[at].kind is Kind.FLOAT}
        sources = {
            at: self.schema.field(at) for at in range(len(self.schema)) if at not in floats
        } | dict(enumerate((labels[name] for name in roles), len(self.schema)))
        place = self.stream.place
        return table_input(
            f"{place}:{choice.key}" if choice.key else str(place),
            matrix(self.stream, self._names, choice),
            choice,
            partial(_label_at, self.stream, sources),
            attrs={"streampca": written.decode()} if written else {},
        ), choice.key


def _range_index(notes: dict[str, Any], rows: int) -> dict[str, Label]:
    """pandas stores an evenly spaced index as its ends. It is a label unless it only counts."""
    for index in notes.get("index_columns", []):
        if isinstance(index, dict) and index.get("kind") == "range":
            values, name = range(index["start"], index["stop"], index["step"]), index["name"]
            if len(values) == rows and (name is not None or values != range(rows)):
                return {"index" if name is None else str(name): Label(partial(_counted, values))}
    return {}


def _counted(values: range, rows: range) -> Array:
    return values.start + values.step * np.arange(rows.start, rows.stop)


def _label_at(stream: BatchStream, sources: dict[int, Any], at: int) -> Label:
    return source if isinstance(source := sources[at], Label) else stream_label(stream, source)


def stream_label(stream: BatchStream, field: Any) -> Label:
    column = _LabelColumn(stream, field)
    return Label(column.read, read_arrow=column.read_arrow)


@dataclass(eq=False)
class _LabelColumn:
    stream: BatchStream
    field: Any

    def read_arrow(self, rows: range) -> list[Any]:
        with read_errors(self.stream.place):
            chunks = list(self.stream.chunks(self.field.name, rows))
        chunks = chunks or [pa.nulls(0, self.field.type)]
        return [arrow_values.label_chunk(self.field, chunk) for chunk in chunks]

    def read(self, rows: range) -> Array:
        chunks = self.read_arrow(rows)
        kind = getattr(chunks[0].type, "value_type", chunks[0].type)
        whole = pa.types.is_integer(kind) or pa.types.is_boolean(kind)
        has_nulls = whole and self._has_nulls
        if has_nulls and self._outgrows_floats:
            return arrow_values.label_values([one.cast(pa.string()) for one in chunks], False)
        return arrow_values.label_values(chunks, has_nulls)

    @cached_property
    def _outgrows_floats(self) -> bool:
        with read_errors(self.stream.place):
            chunks = self.stream.chunks(self.field.name, range(self.stream.bands.edges[-1]))
            floats = (arrow_values.label_values([chunk], True) for chunk in chunks)
            return any((np.abs(values) >= LARGEST_EXACT).any() for values in floats)

    @cached_property
    def _has_nulls(self) -> bool:
        with read_errors(self.stream.place):
            return self.stream.has_nulls(self.field.name)
