"""Chunks that were never written: whether they are gaps, zeros, or the sign of unfinished work."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from streampca.arrays import Array
from streampca.errors import InputError, listing
from streampca.sources.input import Input, Reading
from streampca.sources.layout import Layout
from streampca.storage.containers.written import Runs, Written, chunk_grid

_FILL = "unwritten='fill' (--unwritten fill)"
_SKIP = "unwritten='skip' (--unwritten skip)"


def with_unwritten_settled(one: Input, reading: Reading) -> Input:
    if any(one.matrix.sparse_written):
        return _settled_sparse(one, reading)
    if not (matrix := one.matrix.dense) or not (written := matrix.array.written):
        return one
    one = replace(one, absent_chunks=written.absent)
    fill = np.full(1, written.fill, matrix.array.dtype.newbyteorder("="))
    is_zero = not fill[0]
    is_missing = bool(np.isnan(matrix.decode(fill.copy()) if matrix.decode else fill)[0])
    if reading.unwritten == "skip":
        kept = _whole_rows(written, matrix.layout, is_zero or is_missing)
        dtype = np.result_type(np.float32, matrix.dtype)
        return replace(one, matrix=replace(matrix, dtype=dtype, kept=kept.holds))
    if reading.unwritten == "fill" or is_missing:
        return one
    least = 1 if is_zero else prod(matrix.layout.split(written.grid)[1])
    doubted = _rows_with(least, written, matrix.layout).others()
    if not (doubted := _within(doubted, matrix.shape[0], reading)):
        return one
    rows = listing((f"{run[0]:,} to {run[-1]:,}" for run in doubted), 3)
    among = "some of " * (len(matrix.layout.sample_axes) > 1)
    raise InputError(
        f"{one.name}: it declares chunks that were never written, in {among}rows {rows}, so it may "
        f"be half written. Give {_SKIP} to leave those rows out, or {_FILL} if the chunks stand "
        f"for their fill value, {fill[0]}."
    )


@dataclass(frozen=True, eq=False)
class _Rows:
    """The rows of some of the chunks into which the sample axes are cut."""

    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    chosen: Runs

    def holds(self, rows: range) -> Array:
        indices = np.unravel_index(np.arange(rows.start, rows.stop), self.shape)
        places = tuple(index // size for index, size in zip(indices, self.chunks, strict=True))
        return self.chosen.holds(np.ravel_multi_index(places, chunk_grid(self.shape, self.chunks)))

    def others(self) -> list[range]:
        """Runs that cover the other rows: exactly, if there is one sample axis."""
        grid, runs = chunk_grid(self.shape, self.chunks), []
        for run in self.chosen.others(prod(grid)):
            first = np.multiply(np.unravel_index(run[0], grid), self.chunks)
            end = np.minimum(np.add(np.unravel_index(run[-1], grid), 1) * self.chunks, self.shape)
            start, last = np.ravel_multi_index(tuple(np.column_stack([first, end - 1])), self.shape)
            runs.append(range(start, last + 1))
        return runs


def _numbers(written: Written, axes: tuple[int, ...]) -> Array:
    """The place of each stored chunk along some axes, flattened."""
    places = written.places()
    numbers = np.zeros(len(places), np.int64)
    for axis in axes:
        numbers = numbers * written.grid[axis] + places[:, axis]
    return numbers


def _rows_with(least: int, written: Written, layout: Layout) -> _Rows:
    """The rows that have at least so many stored chunks."""
    numbers, counts = np.unique(_numbers(written, layout.sample_axes), return_counts=True)
    shape, chunks = (layout.split(sizes)[0] or (1,) for sizes in (layout.shape, written.chunks))
    return _Rows(shape, chunks, Runs.of(numbers[counts >= least]))


def _whole_rows(written: Written, layout: Layout, fill_is_harmless: bool) -> _Rows:
    if fill_is_harmless:
        # Columns that no row has, such as the land in an ocean grid, count against no row.
        return _rows_with(len(np.unique(_numbers(written, layout.feature_axes))), written, layout)
    return _rows_with(prod(layout.split(written.grid)[1]), written, layout)


def _within(runs: list[range], count: int, reading: Reading) -> list[range]:
    """The runs that `rows` may select. Among stacked inputs, only its end says anything."""
    if reading.rows is None:
        return runs
    stop = reading.rows.stop
    wanted = range(count if stop is None or stop < 0 else stop)
    wanted = range(count)[reading.rows] if reading.alone else wanted
    return [run for run in runs if run.start < wanted.stop and wanted.start < run.stop]


def _settled_sparse(one: Input, reading: Reading) -> Input:
    data, indices, pointers = one.matrix.sparse_written
    lacking = [member for member in (data, indices, pointers) if member]
    # Zarr leaves out a chunk of zeros: stored zeros, the first column, or empty rows at the start.
    omitted = all(member.omits_fill and member.fill == 0 for member in lacking)
    no_end = pointers and one.matrix.nonzeros and not pointers.present.holds(pointers.grid[0] - 1)
    if (not omitted or no_end or (data and indices)) and reading.unwritten != "fill":
        raise InputError(
            f"{one.name}: its sparse arrays declare chunks that were never written, so it may be "
            "half written, and the rows of a sparse matrix cannot be skipped. Write it again, or "
            f"give {_FILL} if the chunks stand for their fill value."
        )
    return replace(one, absent_chunks=sum(member.absent for member in lacking))
