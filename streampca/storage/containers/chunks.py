"""Assembling a box from a regular grid of chunks, for HDF5 and Zarr alike.

Chunks are decoded a tile at a time: as many neighbours as fit in cache. A tile then moves to
its place in a few large copies, however small or narrow its chunks are.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any, TypeAlias

import numpy as np

from streampca.arrays import (
    MIB,
    Array,
    Box,
    aligned_empty,
    as_slice,
    ceil_div,
    copy_into,
    split_range,
)

#: A range of chunk numbers for each axis.
Tile: TypeAlias = tuple[range, ...]
#: Decodes a tile's chunks, in C order, into the rows of a byte array. Returns the absent ones.
Fetch: TypeAlias = Callable[[Tile, Array], list[int]]

TILE_BYTES = MIB


@dataclass
class ChunkReader:
    chunks: tuple[int, ...]
    dtype: np.dtype
    fill: Any
    fetch: Fetch
    #: The axes of a chunk as they are stored, slowest first.
    order: tuple[int, ...] | None = None
    _buffer: Array | None = None

    def __call__(self, box: Box, out: Array) -> None:
        for tile in self._tiles(box):
            sides = zip(box, tile, self.chunks, strict=True)
            copies = list(product(*(_runs(*side) for side in sides)))
            whole = out[tuple(run.target for run in copies[0])]
            if self._can_decode_into(whole, tile):
                self._decode(tile, whole.reshape(prod(map(len, tile)), -1))
                continue
            self._decode(tile, scratch := self._scratch(tile))
            stack = self._stack(tile, scratch)
            for runs in copies:
                _place(stack, runs, out)

    def band(self, box: Box) -> "Band":
        """Decode a 2-D box that lies in one row of chunks. It lasts until the next read."""
        (rows, columns), (height, width) = box, self.chunks
        whole = _numbers(rows, height), _numbers(columns, width)
        chunks = self._scratch(whole)
        for tile in self._tiles(box):
            self._decode(tile, chunks[as_slice(tile[1], whole[1].start)])
        stack = self._stack(whole, chunks)[0, :, rows.start % height :].transpose(1, 0, 2)
        runs = _runs(columns, whole[1], width)
        return Band([(run.target, stack[:, run.chunks, run.part]) for run in runs])

    def _tiles(self, box: Box) -> Iterator[Tile]:
        room = max(1, TILE_BYTES // (prod(self.chunks) * self.dtype.itemsize))
        cuts: list[list[range]] = []
        for side, size in zip(box[::-1], self.chunks[::-1], strict=True):
            numbers = _numbers(side, size)
            cuts.insert(0, list(split_range(numbers, room)))
            room = max(1, room // len(numbers))
        return product(*cuts)

    def _can_decode_into(self, target: Array, tile: Tile) -> bool:
        return (
            self.order is None
            and target.shape == (len(tile[0]) * self.chunks[0], *self.chunks[1:])
            and all(len(numbers) == 1 for numbers in tile[1:])
            and target.dtype == self.dtype
            and target.flags.c_contiguous
        )

    def _scratch(self, tile: Tile) -> Array:
        count = prod(map(len, tile))
        if self._buffer is None or len(self._buffer) < count:
            self._buffer = aligned_empty((count, prod(self.chunks)), self.dtype)
        return self._buffer[:count]

    def _decode(self, tile: Tile, rows: Array) -> None:
        if absent := self.fetch(tile, rows.view(np.uint8)):
            rows[absent] = self.fill

    def _stack(self, tile: Tile, rows: Array) -> Array:
        """The tile's chunks, as an array whose axes are the tile's and then the chunk's."""
        grid = tuple(map(len, tile))
        if self.order is None:
            return rows.reshape(grid + self.chunks)
        stored = rows.reshape(grid + tuple(self.chunks[axis] for axis in self.order))
        return stored.transpose(*range(len(grid)), *(len(grid) + np.argsort(self.order)))


@dataclass(frozen=True)
class Band:
    """Rows that still lie in their decoded chunks.

    Putting a tall band together would cost a trip through memory for each of its chunks. A few
    rows at a time are put together in cache, just before they are used.
    """

    #: Some columns, and their values by row, by chunk and by column of the chunk.
    parts: list[tuple[slice, Array]]

    def copy_rows(self, first: int, out: Array) -> None:
        for columns, values in self.parts:
            source = values[first : first + len(out)]
            target, source = _widened(out[:, columns].reshape(source.shape), source)
            if source.ndim == 2:
                # Memory gives one chunk's rows at a time faster than a few bytes of every chunk.
                target[...] = source.copy("K")
            else:
                copy_into(target, source)


def _numbers(side: slice, size: int) -> range:
    """The chunks that one side of a box touches."""
    return range(side.start // size, ceil_div(side.stop, size))


@dataclass(frozen=True)
class _Run:
    """Along one axis: chunks of a tile that each give the same part, and where the parts go."""

    chunks: slice
    part: slice
    target: slice


def _runs(side: slice, numbers: range, size: int) -> list[_Run]:
    """At most three runs: a cut chunk, whole chunks, and a cut chunk."""
    position, stop = max(side.start, numbers.start * size), min(side.stop, numbers.stop * size)
    runs = []
    while position < stop:
        number, inside = divmod(position, size)
        length = min(size - inside, stop - position)
        count = (stop - position) // size if length == size else 1
        first, at = number - numbers.start, position - side.start
        target = slice(at, at + count * length)
        runs.append(_Run(slice(first, first + count), slice(inside, inside + length), target))
        position += count * length
    return runs


def _place(stack: Array, runs: tuple[_Run, ...], out: Array) -> None:
    source = stack[(*(run.chunks for run in runs), *(run.part for run in runs))]
    source = source.transpose([axis + half for axis in range(len(runs)) for half in (0, len(runs))])
    # Splitting axes never copies, so this is a view of `out`.
    target = out[tuple(run.target for run in runs)].reshape(source.shape)
    copy_into(*_widened(target, source))


def _widened(target: Array, source: Array) -> tuple[Array, Array]:
    """View a short last axis as one wide item, so that NumPy's inner loop is a long one."""
    size = source.shape[-1] * source.itemsize
    packed = source.strides[-1] == target.strides[-1] == source.itemsize
    if size > 256 or not packed or source.dtype != target.dtype:
        return target, source
    item = {2: "u2", 4: "u4", 8: "u8", 16: "c16"}.get(size, f"V{size}")
    return target.view(item)[..., 0], source.view(item)[..., 0]
