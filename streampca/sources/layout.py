"""How an n-dimensional array is seen as rows and columns, and where it is cheap to cut."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Protocol

import numpy as np

from streampca.arrays import Array, Box, box_shape


class Bands(Protocol):
    """The runs of rows, or of columns, that are stored together and so are read together."""

    @property
    def largest(self) -> int: ...

    def around(self, position: int) -> range:
        """The band that holds a position."""


@dataclass(frozen=True)
class EvenBands:
    largest: int = 1
    #: Bands start afresh at each multiple of this.
    period: int = 2**62

    @classmethod
    def of(cls, shape: Sequence[int], chunks: Sequence[int]) -> "EvenBands":
        """The bands of chunked axes that are flattened in C order."""
        for axis, size in enumerate(map(min, shape, chunks)):
            if size > 1 and (inner := prod(shape[axis + 1 :])):
                return cls(size * inner, shape[axis] * inner)
        return cls()

    def around(self, position: int) -> range:
        start = position - position % self.period % self.largest
        return range(start, min(start + self.largest, start - start % self.period + self.period))


@dataclass(frozen=True)
class UnevenBands:
    edges: tuple[int, ...]

    @classmethod
    def of(cls, sizes: Sequence[int]) -> "UnevenBands":
        return cls((0, *np.cumsum(sizes, dtype=np.int64).tolist()))

    @cached_property
    def largest(self) -> int:
        return max([1, *(stop - start for start, stop in pairwise(self.edges))])

    def number(self, position: int) -> int:
        return bisect_right(self.edges, position) - 1

    def around(self, position: int) -> range:
        if position >= self.edges[-1]:
            return range(position, position + 1)
        number = self.number(position)
        return range(self.edges[number], self.edges[number + 1])


def whole_bands(span: range, bands: Bands, wanted: int) -> Iterator[range]:
    """Cut a range into runs of whole bands: each at most `wanted` long, or else one band."""
    start = span.start
    while start < span.stop:
        stop = max(bands.around(start + wanted).start, bands.around(start).stop)
        stop = span.stop if start + wanted >= span.stop else min(stop, span.stop)
        yield range(start, stop)
        start = stop


@dataclass(frozen=True)
class Layout:
    """The sample axes, flattened, are the rows. The others, flattened, are the columns."""

    shape: tuple[int, ...]
    sample_axes: tuple[int, ...] = (0,)

    @property
    def feature_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.sample_axes)

    @property
    def rows_lead(self) -> bool:
        return self.sample_axes == tuple(range(len(self.sample_axes)))

    @property
    def matrix_shape(self) -> tuple[int, int]:
        samples, features = self.split(self.shape)
        return prod(samples), prod(features)

    def split(self, per_axis: Sequence) -> tuple[tuple, tuple]:
        """Something given for each axis, as its sample part and its feature part."""
        samples = tuple(per_axis[axis] for axis in self.sample_axes)
        return samples, tuple(per_axis[axis] for axis in self.feature_axes)

    def join(self, samples: Sequence, features: Sequence) -> tuple:
        """The inverse of `split`."""
        both = dict(zip(self.sample_axes + self.feature_axes, (*samples, *features), strict=True))
        return tuple(both[axis] for axis in range(len(self.shape)))

    def regions(self, rows: range, columns: range, block: Array) -> Iterator[tuple[Box, Array]]:
        """The boxes of the array that make up a block, each with its view of that block."""
        samples, features = self.split(self.shape)
        axes = self.join(range(len(samples)), range(len(samples), len(self.shape)))
        for row_slice, row_box in _boxes(samples, rows):
            for column_slice, column_box in _boxes(features, columns):
                view = block[row_slice, column_slice].reshape(box_shape(row_box + column_box))
                yield self.join(row_box, column_box), view.transpose(axes)


def _boxes(shape: tuple[int, ...], span: range) -> Iterator[tuple[slice, Box]]:
    """Cover a flat range with boxes, each with its place in the range."""
    position = span.start
    while position < span.stop:
        # Take whole items of the outermost axis that allows it, and one index of those before.
        box: list[slice] = []
        length = 1
        for axis, size in enumerate(shape):
            inner = prod(shape[axis + 1 :])
            index = position // inner % size
            if position % inner == 0 and span.stop - position >= inner:
                count = min(size - index, (span.stop - position) // inner)
                box += [slice(index, index + count), *(slice(0, n) for n in shape[axis + 1 :])]
                length = count * inner
                break
            box.append(slice(index, index + 1))
        yield slice(position - span.start, position - span.start + length), tuple(box)
        position += length
