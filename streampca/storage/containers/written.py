"""Which chunks of an array were ever written."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from streampca.arrays import Array, ceil_div


@dataclass(frozen=True, eq=False)
class Runs:
    """A set of whole numbers, which is light to send where they come in runs."""

    #: The start and the stop of each run, in turn.
    edges: Array

    @classmethod
    def of(cls, numbers: Array) -> "Runs":
        """From sorted, distinct numbers."""
        starts = numbers[np.diff(numbers, prepend=-2) > 1]
        stops = numbers[np.diff(numbers, append=numbers[-1:] + 2) > 1] + 1
        return cls(np.column_stack([starts, stops]).ravel())

    def __len__(self) -> int:
        return int((self.edges[1::2] - self.edges[::2]).sum())

    def holds(self, numbers: Any) -> Array:
        return np.searchsorted(self.edges, numbers, "right") % 2 == 1

    def numbers(self) -> Array:
        starts, lengths = self.edges[::2], self.edges[1::2] - self.edges[::2]
        return np.arange(len(self)) + np.repeat(starts - np.cumsum(lengths) + lengths, lengths)

    def others(self, count: int) -> list[range]:
        """The runs below `count` that it does not hold."""
        edges = [0, *self.edges.tolist(), count]
        return [run for run in map(range, edges[::2], edges[1::2]) if run]


@dataclass(frozen=True, eq=False)
class Written:
    """The chunks that are there, in an array that lacks some."""

    chunks: tuple[int, ...]
    #: The number of chunks along each axis.
    grid: tuple[int, ...]
    #: Their places in that grid, in C order.
    present: Runs
    #: What the others read as.
    fill: Any
    #: Whether writers of this format leave out a chunk that holds only the fill value.
    omits_fill: bool = False

    @classmethod
    def of(
        cls,
        shape: tuple[int, ...],
        chunks: tuple[int, ...],
        places: Any,
        fill: Any,
        omits_fill: bool = False,
    ) -> "Written | None":
        """From each stored chunk's number along each axis. None if no chunk is lacking."""
        if not shape or not prod(shape):
            return None
        grid = chunk_grid(shape, chunks)
        places = np.asarray(places, np.int64).reshape(-1, len(grid))
        inside = places[(places < grid).all(axis=1)]
        present = np.unique(np.ravel_multi_index(tuple(inside.T), grid))
        whole = len(present) == prod(grid)
        return None if whole else cls(chunks, grid, Runs.of(present), fill, omits_fill)

    @property
    def absent(self) -> int:
        return prod(self.grid) - len(self.present)

    def places(self) -> Array:
        """One row for each stored chunk, with its number along each axis."""
        return np.column_stack(np.unravel_index(self.present.numbers(), self.grid))


def chunk_grid(shape: tuple[int, ...], chunks: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(ceil_div, shape, chunks))
