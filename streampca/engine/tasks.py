"""Cutting a source into blocks, tasks and waves. No cut depends on the number of workers."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from math import sqrt

from streampca.arrays import MIB, ceil_div
from streampca.sources.matrix import DenseMatrix
from streampca.sources.source import Source
from streampca.sources.sparse import SparseMatrix

_LEAST_TASK, _MOST_TASK = 4 * MIB, 256 * MIB
# Few enough to stay in cache, and enough that threads seldom meet at the GIL.
_BLOCK_VALUES = 2**20


@dataclass(frozen=True)
class Cuts:
    """The tasks of one pass."""

    source: Source
    #: About this many tasks, of no more rows than `longest`.
    count: int
    longest: int

    @classmethod
    def of(
        cls, source: Source, longest: int, least_rows: int = 1, most_rows: float = 2**62
    ) -> "Cuts":
        rows, row_bytes = source.shape[0], row_bytes_of(source)
        # More tasks keep the cores even, and longer ones hide their fixed costs: both grow.
        task_bytes = min(max(sqrt(rows * row_bytes * _LEAST_TASK), _LEAST_TASK), _MOST_TASK)
        task_rows = min(max(task_bytes / row_bytes, least_rows), most_rows)
        count = ceil_div(rows, max(1, min(int(task_rows), longest)))
        # Counts that divide evenly among the usual numbers of cores.
        count = ceil_div(count, 8) * 8 if count > 4 else 4 if count == 3 else count
        return cls(source, count, longest)

    @property
    def task_rows(self) -> int:
        """The rows of the largest task, near enough."""
        even = ceil_div(self.source.shape[0], max(1, self.count))
        return max(even, min(band_rows_of(self.source), self.longest))

    @property
    def wave(self) -> int:
        """The tasks whose results merge on the workers before the client sees them."""
        if self.count < 32:  # Still several waves, since a checkpoint follows each.
            return 2 if self.count == 8 else 4
        return min(128, max(8, 2 ** (self.count // 128).bit_length()))

    @property
    def rereads(self) -> int:
        """How often a chunk is read, since the rows stored with it must fit in memory."""
        return ceil_div(band_rows_of(self.source), self.longest)

    @property
    def parts(self) -> int:
        """How many tasks can share the rows that one has read, where the chunks allow too few."""
        rows, inputs = self.source.shape[0], self.source.inputs
        held = all(isinstance(one.matrix, DenseMatrix | SparseMatrix) for one in inputs)
        few = held and rows and 4 * self.task_rows > rows
        return max(1, min(8, self.task_rows * self.count // rows)) if few else 1

    def number(self) -> int:
        return sum(1 for _ in self.ranges()) if self.count < 4096 else self.count

    def ranges(self, start: int = 0) -> Iterator[range]:
        rows, left = self.source.shape[0], self.count
        while start < rows:
            wanted = min(self.longest, ceil_div(rows - start, max(1, left)))
            stop = self.end(start, wanted)
            yield range(start, stop)
            start, left = stop, left - 1

    def end(self, start: int, wanted: int) -> int:
        """The edge between chunks that is nearest to `wanted` rows on, and past `start`."""
        rows, first = self.source.shape[0], self.source.band_around(start)
        if len(first) > self.longest:
            return min(first.stop, start + ceil_div(len(first), ceil_div(len(first), self.longest)))
        band = self.source.band_around(ideal := min(start + wanted, rows - 1))
        nearer = ideal - band.start <= band.stop - ideal and start + wanted < rows
        return (
            band.start if band.start > start and (nearer or len(band) > self.longest) else band.stop
        )

    def waves(self, start: int = 0, size: int | None = None) -> Iterator[list[range]]:
        ranges = self.ranges(start)
        return iter(lambda: list(islice(ranges, size or self.wave)), [])


def row_bytes_of(source: Source) -> float:
    return max(one.matrix.row_bytes for one in source.inputs)


def band_rows_of(source: Source) -> int:
    return max(min(span.input.matrix.row_bands.largest, len(span.rows)) for span in source.spans)


def is_sparse_source(source: Source) -> bool:
    return all(one.matrix.nonzeros is not None for one in source.inputs)


def reading_bytes(source: Source, rows: int, step: int) -> float:
    return max(one.matrix.reading_bytes(rows, step) for one in source.inputs)


def longest_task(source: Source, room: float, step: int) -> int:
    """The most rows that one task may take, so that reading them fits in `room`."""
    band, rows = band_rows_of(source), max(1, source.shape[0])
    parts = 1
    while parts < band and reading_bytes(source, ceil_div(band, parts), step) > room:
        parts = parts + 1 if parts < 8 else 2 * parts
    # Splitting helps only with the slab. If one chunk is too much, the plan will say so.
    return ceil_div(band, parts) if 1 < parts < band else rows


def streaming_rows(source: Source, width: int = 0) -> int:
    """The rows in a block that passes through once."""
    if is_sparse_source(source):
        return max(16, min(4096, int(8 * MIB / row_bytes_of(source)), 2 * MIB // max(1, width)))
    width = max(width, source.shape[1])
    return max(1, min(2**16, _BLOCK_VALUES // width), min(256, 2 * MIB // width))
