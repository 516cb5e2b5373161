"""Cutting a source into blocks, tasks and waves. No cut depends on the number of workers."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from math import sqrt

from streampca.arrays import MIB, ceil_div
from streampca.sources.source import Source

# A shorter task is not worth its fixed costs, and a longer one makes a poor unit of progress.
_LEAST_TASK, _MOST_TASK = 4 * MIB, 256 * MIB
# The number of tasks is a multiple of this, which divides evenly among the usual numbers of cores.
_TASK_MULTIPLE = 8
# A pass has about this many waves at most, each of 8 to this many tasks.
_MOST_IN_WAVE = 128
# Past this many tasks, counting them one by one would slow the plan down.
_MOST_COUNTED = 4096
# A block has few enough values to stay in cache, and enough that threads seldom meet at the GIL.
_BLOCK_VALUES, _MOST_BLOCK_ROWS = MIB, 2**16
# A block of long rows is still this tall, unless that would pass the second number of values.
_TALL_BLOCK_ROWS, _MOST_BLOCK_VALUES = 256, 2 * MIB
# A sparse block has this many rows and bytes at most, and this many rows at least.
_SPARSE_ROWS, _SPARSE_BYTES, _LEAST_SPARSE_ROWS = 4096, 8 * MIB, 16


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
        rows, row_bytes = source.shape[0], source.row_bytes
        # More tasks keep the cores even, and longer ones hide their fixed costs: both grow.
        task_bytes = min(max(sqrt(rows * row_bytes * _LEAST_TASK), _LEAST_TASK), _MOST_TASK)
        task_rows = min(max(task_bytes / row_bytes, least_rows), most_rows)
        count = ceil_div(rows, max(1, min(int(task_rows), longest)))
        multiple = min(_TASK_MULTIPLE, 2 ** max(0, count - 1).bit_length())
        return cls(source, ceil_div(count, multiple) * multiple, longest)

    @property
    def task_rows(self) -> int:
        """The rows of the largest task, near enough."""
        even = ceil_div(self.source.shape[0], max(1, self.count))
        return max(even, min(self.source.band_rows, self.longest))

    @property
    def wave(self) -> int:
        """The tasks in a wave. Even a short pass has several waves, for its checkpoints."""
        if self.count < 4 * _TASK_MULTIPLE:
            return 2 if self.count == _TASK_MULTIPLE else 4
        wanted = 2 ** (self.count // _MOST_IN_WAVE).bit_length()
        return min(_MOST_IN_WAVE, max(_TASK_MULTIPLE, wanted))

    @property
    def reads(self) -> int:
        """How often a chunk is read, since the rows stored with it must fit in memory."""
        return max(1, ceil_div(self.source.band_rows, self.longest))

    def number(self) -> int:
        return sum(1 for _ in self.ranges()) if self.count < _MOST_COUNTED else self.count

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
        if band.start > start and (nearer or len(band) > self.longest):
            return band.start
        return band.stop

    def waves(self, start: int = 0) -> Iterator[list[range]]:
        ranges = self.ranges(start)
        return iter(lambda: list(islice(ranges, self.wave)), [])


def longest_task(source: Source, room: float, block_rows: int) -> int:
    """The most rows that one task may take, so that reading them fits in `room`."""
    band, reads = source.band_rows, 1
    while reads < band and source.reading_bytes(ceil_div(band, reads), block_rows) > room:
        reads += 1 if reads < _TASK_MULTIPLE else reads
    # Splitting helps only with the band. If one chunk is too much, the plan will say so.
    return ceil_div(band, reads) if 1 < reads < band else max(1, source.shape[0])


def streaming_rows(source: Source, width: int = 0) -> int:
    """The rows in a block that passes through once, and gives `width` dense values for each."""
    if source.is_sparse:
        fitting = min(int(_SPARSE_BYTES / source.row_bytes), _MOST_BLOCK_VALUES // max(1, width))
        return max(_LEAST_SPARSE_ROWS, min(_SPARSE_ROWS, fitting))
    width = max(width, source.shape[1])
    tall = min(_TALL_BLOCK_ROWS, _MOST_BLOCK_VALUES // width)
    return max(1, tall, min(_MOST_BLOCK_ROWS, _BLOCK_VALUES // width))
