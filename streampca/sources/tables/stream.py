"""Tables that are read as Arrow batches. A new format of table is a subclass of `BatchStream`."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from streampca.arrays import MIB, Block, aligned_empty, copy_into, overlap
from streampca.errors import InputError
from streampca.sources.layout import Bands, EvenBands, UnevenBands
from streampca.sources.matrix import Matrix, split_evenly
from streampca.sources.tables import arrow_values
from streampca.sources.tables.choice import Choice
from streampca.sources.tables.columns import SAMPLE_ROWS, Kind

_BATCH_BYTES = 8 * MIB
# The dictionary and the page that a decoder holds for each column, at pyarrow's usual sizes.
_COLUMN_BYTES = 3.25 * MIB
_LABEL_ROWS = 2**16
# Vectors may be long, so a search for the first of them takes few at a time.
_SAMPLE_VECTORS = 16


@dataclass(frozen=True, eq=False)
class BatchStream(ABC):
    """A picklable description of a table whose bands can each be read again from their start."""

    #: What messages call it.
    place: Any
    #: The rows of each band.
    bands: UnevenBands

    @abstractmethod
    def read_bands(self, bands: range, names: Sequence[str], size: int) -> Iterator[Any]:
        """Some columns of some bands, in order, as record batches of at most `size` rows."""

    @property
    def loads_whole_bands(self) -> bool:
        return False

    def has_nulls(self, name: str) -> bool:
        return any(chunk.null_count for chunk in self.chunks(name, range(self.bands.edges[-1])))

    def sample(self, name: str, kind: Kind) -> list[Any]:
        """The first values of a column that are not null."""
        size = _SAMPLE_VECTORS if kind is Kind.VECTOR else SAMPLE_ROWS
        for chunk in self.chunks(name, range(self.bands.edges[-1]), size):
            if len(present := arrow_values.stored(chunk).drop_null()):
                return present[: 1 if kind is Kind.VECTOR else size].to_pylist()
        return []

    def chunks(self, name: str, rows: range, size: int = _LABEL_ROWS) -> Iterator[Any]:
        return (batch.column(0) for _, batch in self.batches([name], rows, size))

    def batches(self, names: Sequence[str], rows: range, size: int) -> Iterator[tuple[int, Any]]:
        """Record batches that cover some rows, each with its first row."""
        if not rows:
            return
        first, last = self.bands.number(rows.start), self.bands.number(rows.stop - 1)
        start = self.bands.edges[first]
        for batch in self.read_bands(range(first, last + 1), names, size):
            if wanted := overlap(rows, range(start, start + len(batch))):
                yield wanted.start, batch.slice(wanted.start - start, len(wanted))
            start += len(batch)
            if start >= rows.stop:
                return
        raise ValueError(f"it holds {start:,} rows where more are declared")


@dataclass(frozen=True, eq=False)
class StreamMatrix(Matrix):
    stream: BatchStream
    columns: tuple[str, ...]
    is_list: bool

    @classmethod
    def of(cls, stream: BatchStream, names: list[str], choice: Choice) -> "StreamMatrix":
        chosen = tuple(names[at] for at in choice.features)
        counts = Counter(names)
        if repeated := [name for name in chosen if counts[name] > 1]:
            raise InputError(
                f"{stream.place}: several columns are named {repeated[0]!r}. Rename them."
            )
        shape = (stream.bands.edges[-1], choice.width)
        return cls(shape, choice.dtype, stream, chosen, bool(choice.vector_width))

    @property
    def row_bands(self) -> Bands:
        return self.stream.bands

    @property
    def column_bands(self) -> Bands:
        return EvenBands(self.shape[1] if self.is_list else 1)

    def _batch_rows(self, block_rows: int) -> int:
        # Each column of each batch costs a call, so a batch of many columns must be tall.
        return max(block_rows, int(_BATCH_BYTES / self.row_bytes), 1 if self.is_list else 4096)

    def reading_bytes(self, rows: int, block_rows: int) -> float:
        band_bytes = self.stream.bands.largest * self.row_bytes
        pages = min(4.5 * band_bytes, len(self.columns) * _COLUMN_BYTES)
        fetched = band_bytes if self.stream.loads_whole_bands else 0
        batch = min(self.shape[0], self._batch_rows(block_rows)) * self.row_bytes
        return (7 if self.is_list else 4) * batch + pages + fetched

    def blocks(self, rows: range, columns: range, block_rows: int) -> Iterator[Block]:
        names = list(self.columns if self.is_list else self.columns[columns.start : columns.stop])
        buffer = aligned_empty((min(block_rows, len(rows)), len(columns)), self.dtype)
        for start, batch in self.stream.batches(names, rows, self._batch_rows(block_rows)):
            if self.is_list:
                place = f"{self.stream.place}: {names[0]!r}"
                held = arrow_values.vectors(batch[0], self.shape[1], self.dtype, place, start)
                yield from split_evenly(held[:, columns.start : columns.stop], block_rows)
                continue
            held = arrow_values.side_by_side(batch, self.dtype, self.stream.place)
            for block in split_evenly(held, block_rows):
                copy_into(buffer[: len(block)], block)
                yield buffer[: len(block)]
