"""The source: the rows of one or more inputs, stacked."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from streampca.arrays import Array, overlap
from streampca.errors import InputError
from streampca.sources.alignment import Sides, match_columns
from streampca.sources.input import Habit, Input, Origin, Reading
from streampca.sources.labels import Features
from streampca.sources.layout import Layout
from streampca.storage.locations import Location


@dataclass(frozen=True, eq=False)
class Span:
    """A run of one input's rows."""

    input: Input
    rows: range


@dataclass(frozen=True, eq=False, repr=False)
class Source:
    """A description of a matrix that is read on demand. `open_source` makes one."""

    spans: tuple[Span, ...]
    habit: Habit = field(default_factory=Habit)
    #: What `open_source` was given, since a model may have to open it with its own habit.
    request: tuple[Any, Reading] | None = None

    @classmethod
    def of(cls, inputs: Sequence[Input], habit: Habit, rows: slice | None = None) -> "Source":
        source = cls(tuple(Span(one, range(one.matrix.shape[0])) for one in inputs), habit)
        return source if rows is None else source.part(range(source.shape[0])[rows])

    @property
    def first(self) -> Input:
        return self.spans[0].input

    @property
    def name(self) -> str:
        more = len(self.inputs) - 1
        return self.first.name + (f" and {more:,} more" if more else "")

    @cached_property
    def inputs(self) -> list[Input]:
        return list(dict.fromkeys(span.input for span in self.spans))

    @cached_property
    def features(self) -> Features:
        """Those of the first input that has labels, or else names for its axes."""
        alike = [one.features for one in self.inputs]
        alike = [one for one in alike if one.count == alike[0].count]
        return max(alike, key=lambda one: 2 if one.is_labelled else bool(one.dims))

    @property
    def set_aside(self) -> dict[str, str]:
        """The columns of its tables that are not features, each with the reason."""
        return {name: why for one in self.inputs for name, why in one.set_aside.items()}

    @cached_property
    def starts(self) -> list[int]:
        """The source row at which each span starts, and then the number of rows."""
        return [0, *accumulate(len(span.rows) for span in self.spans)]

    @property
    def shape(self) -> tuple[int, int]:
        return self.starts[-1], self.features.count

    @cached_property
    def dtype(self) -> np.dtype:
        return np.result_type(*{one.matrix.dtype for one in self.inputs})

    @cached_property
    def origins(self) -> list[Origin]:
        return [one.origin for one in self.inputs if one.origin]

    @property
    def locations(self) -> tuple[Location, ...]:
        """The files and folders that it reads, which no output may replace."""
        own = (origin.location.within or origin.location for origin in self.origins)
        others = (Location.of(path) for origin in self.origins for path in origin.companions)
        behind = (Location.of(path) for one in self.inputs for path in one.backing)
        return (*own, *others, *behind)

    @cached_property
    def is_local(self) -> bool:
        return not any(origin.location.is_remote for origin in self.origins)

    @property
    def is_rereadable(self) -> bool:
        """Whether a second pass would be cheap, and would see the same values."""
        return self.is_local and not any(one.matrix.is_lazy for one in self.inputs)

    @property
    def is_in_memory(self) -> bool:
        return all(one.matrix.is_in_memory and not one.origin for one in self.inputs)

    @cached_property
    def is_sparse(self) -> bool:
        return all(one.matrix.nonzeros is not None for one in self.inputs)

    @cached_property
    def row_bytes(self) -> float:
        return max(one.matrix.row_bytes for one in self.inputs)

    @property
    def stored_bytes(self) -> int:
        return int(sum(len(span.rows) * span.input.matrix.row_bytes for span in self.spans))

    @cached_property
    def band_rows(self) -> int:
        """The most rows that are stored together."""
        return max(min(one.input.matrix.row_bands.largest, len(one.rows)) for one in self.spans)

    @property
    def library_bytes(self) -> float:
        return max(one.matrix.library_bytes for one in self.inputs)

    def reading_bytes(self, rows: int, block_rows: int) -> float:
        return max(one.matrix.reading_bytes(rows, block_rows) for one in self.inputs)

    @cached_property
    def layout(self) -> Layout:
        """The shape of the stacked arrays; plain rows if they do not stack along one axis."""
        first = self.first.layout
        samples, features = first.split(first.shape)
        inner = {
            (one.layout.split(one.layout.shape)[0][1:], (one.sample_dims or ())[1:])
            for one in self.inputs
        }
        unit = int(np.prod(samples[1:]))
        whole = unit and all(
            span.rows.start % unit == len(span.rows) % unit == 0 for span in self.spans
        )
        if samples and len(inner) == 1 and whole:
            stacked = (self.shape[0] // unit, *samples[1:])
            return Layout(first.join(stacked, features), first.sample_axes)
        return Layout((self.shape[0], *features))

    def locate(self, row: int) -> tuple[Span, int]:
        """The span that holds a row of the source, and that row's number in its input."""
        number = min(bisect_right(self.starts, row), len(self.spans)) - 1
        span = self.spans[number]
        return span, span.rows.start + row - self.starts[number]

    def cover(self, rows: range) -> Iterator[Span]:
        """The spans that make up some rows of the source, cut to those rows."""
        for number in range(bisect_right(self.starts, rows.start) - 1, len(self.spans)):
            span, start = self.spans[number], self.starts[number]
            if start >= rows.stop:
                return
            if shared := overlap(rows, range(start, start + len(span.rows))):
                yield Span(span.input, span.rows[shared.start - start : shared.stop - start])

    def part(self, rows: range) -> "Source":
        return replace(self, spans=tuple(self.cover(rows)) or (Span(self.first, range(0)),))

    def band_around(self, row: int) -> range:
        """The rows of the source that are stored together with one."""
        span, inside = self.locate(row)
        band = overlap(span.input.matrix.row_bands.around(inside), span.rows)
        return range(row + band.start - inside, row + band.stop - inside)

    def shard(self, number: int, count: int) -> "Source":
        """One of `count` near-equal parts, cut between chunks."""
        rows = self.shape[0]
        cuts = [rows * index // count for index in (number, number + 1)]
        return self.part(
            range(*(self.band_around(cut).start if cut < rows else rows for cut in cuts))
        )

    def aligned(
        self, wanted: Features, other: str, needed: Array | None = None
    ) -> dict[Input, Array | None]:
        """For each input, where it keeps the wanted columns; None where it is in step."""
        if self.features.is_labelled and not wanted.is_labelled:
            # Where the wanted columns have no labels, the inputs must still agree with each other.
            leader = next(one for one in self.inputs if one.features is self.features)
            order = match_columns(self.features, wanted, Sides(leader.name, other), needed)
            among = self.aligned(self.features, leader.name)
            if order is None:
                return among
            return {one: order if own is None else own[order] for one, own in among.items()}
        orders: dict[Features, Array | None] = {}
        for one in self.inputs:
            if one.features not in orders:
                if needed is None and one.features is not wanted:
                    self._check_types(one)
                sides = Sides(one.name, other)
                orders[one.features] = match_columns(one.features, wanted, sides, needed)
        return {one: orders[one.features] for one in self.inputs}

    def _check_types(self, one: Input) -> None:
        for name in () if one.features.names is None else one.features.names.tolist():
            if reason := self.first.set_aside.get(name):
                raise InputError(
                    f"The column {name!r} holds numbers in {one.name}, but is set aside in "
                    f"{self.first.name} ({reason}). Give it one type, or name it in id_columns."
                )

    def describe(self) -> str:
        """How the shape is read."""
        first, (rows, columns) = self.first, self.shape
        stored = " × ".join(f"{size:,}" for size in first.layout.shape)
        size = f"{rows:,} row{'s' * (rows != 1)} × {columns:,} column{'s' * (columns != 1)}"
        text = f"{self.name}: {size}, {first.stored_dtype.name}"
        if first.matrix.nonzeros is not None:
            text += ", sparse"
        if not first.layout.sample_axes:
            return f"{text} (each {stored} array is one row)"
        if first.layout == Layout(first.matrix.shape) and not first.sample_dims:
            return text
        axes = ", ".join(first.sample_dims or (f"axis {axis}" for axis in first.layout.sample_axes))
        return f"{text} ({stored}, with rows along {axes})"

    def summary(self) -> dict[str, Any]:
        return {
            "reading": self.describe(),
            "n_samples": self.shape[0],
            "n_features": self.shape[1],
            "columns_set_aside": self.set_aside,
        }

    def __repr__(self) -> str:
        return f"<Source {self.describe()}>"
