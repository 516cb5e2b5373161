"""The matrix: a picklable description that reads any range of rows and columns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from streampca.arrays import (
    MIB,
    Array,
    Block,
    aligned_empty,
    as_slice,
    ceil_div,
    copy_into,
    is_sparse,
    steps,
)
from streampca.containers.base import StoredArray, Tally
from streampca.sources.layout import Bands, EvenBands, Layout, whole_bands

# What is read at once where each read has a high fixed cost.
SLAB_BYTES = 16 * MIB


@dataclass(frozen=True, eq=False)
class Matrix(ABC):
    shape: tuple[int, int]
    #: The type of its blocks, in native byte order.
    dtype: np.dtype

    @abstractmethod
    def blocks(self, rows: range, columns: range, step: int, tally: Tally) -> Iterator[Block]:
        """Blocks of at most `step` rows. Each is read-only, and lasts until the next is taken."""

    @property
    def row_bands(self) -> Bands:
        return EvenBands()

    @property
    def column_bands(self) -> Bands:
        return EvenBands()

    @property
    def nonzeros(self) -> int | None:
        """The number of stored values in a sparse matrix; None for a dense one."""
        return None

    @property
    def companions(self) -> tuple[str, ...]:
        """The other files that hold its values."""
        return ()

    @property
    def row_bytes(self) -> float:
        if self.nonzeros is None:
            return self.shape[1] * self.dtype.itemsize
        return 8 + self.nonzeros / max(1, self.shape[0]) * (self.dtype.itemsize + 4)

    def reading_bytes(self, rows: int, step: int) -> float:
        """The memory it takes to read so many rows, in blocks of `step`."""
        return min(rows, max(step, self.row_bands.largest)) * self.row_bytes

    def narrowed(self, rows: range) -> "Matrix":
        """A matrix that can read these rows, and is no heavier to send than it need be."""
        return self


@dataclass(frozen=True, eq=False)
class DenseMatrix(Matrix):
    array: StoredArray
    layout: Layout
    #: Turns stored numbers into values. It may write over its argument.
    decode: Callable[[Array], Array] | None = None
    #: Says which of some rows are kept. The others read as NaN.
    kept: Callable[[range], Array] | None = None

    @classmethod
    def of(
        cls, array: StoredArray, layout: Layout, decode: Callable[[Array], Array] | None = None
    ) -> "DenseMatrix":
        native = array.dtype.newbyteorder("=")
        dtype = decode(np.zeros(1, native)).dtype if decode else native
        return cls(layout.matrix_shape, dtype, array, layout, decode)

    @cached_property
    def row_bands(self) -> Bands:
        return self._bands(0)

    @property
    def column_bands(self) -> Bands:
        return self._bands(1)

    @property
    def companions(self) -> tuple[str, ...]:
        return self.array.companions

    def _bands(self, side: int) -> Bands:
        split = self.layout.split
        return EvenBands.of(split(self.array.shape)[side], split(self.array.chunks)[side])

    def _slab_rows(self, step: int, width: int) -> int:
        if self.array.streams_rows and self.layout.rows_lead:
            return step
        return max(step, SLAB_BYTES // max(1, width * self.array.dtype.itemsize))

    def reading_bytes(self, rows: int, step: int) -> float:
        array, layout, wanted = self.array, self.layout, self._slab_rows(step, self.shape[1])
        slab = min(rows, max(wanted, self.row_bands.largest))
        copies = 1 if layout.rows_lead and array.reads_in_place else 2
        # A chunk that holds whole rows is decoded straight into its place.
        direct = layout.rows_lead and array.chunks[1:] == array.shape[1:] and not self.decode
        chunk_bytes = prod(array.chunks) * array.dtype.itemsize
        return copies * slab * self.row_bytes + (array.chunk_copies + (not direct)) * chunk_bytes

    def blocks(self, rows: range, columns: range, step: int, tally: Tally) -> Iterator[Block]:
        bands, wanted = self.row_bands, self._slab_rows(step, len(columns))
        height = min(len(rows), max(wanted, bands.largest))
        buffer = aligned_empty((height, len(columns)), self.array.dtype.newbyteorder("="))
        with self.array.open(tally) as read:
            for part in whole_bands(rows, bands, wanted):
                slab = buffer[: len(part)]
                for box, view in self.layout.regions(part, columns, slab):
                    read(box, view)
                row = part.start
                for block in split_evenly(slab, step):
                    yield self._values(block, range(row, row + len(block)))
                    row += len(block)

    def _values(self, stored: Array, rows: range) -> Array:
        values = self.decode(stored) if self.decode else stored
        if self.kept:
            values = values.astype(self.dtype, copy=False)
            values[~self.kept(rows)] = np.nan
        return values


@dataclass(frozen=True, eq=False)
class HeldMatrix(Matrix):
    """A 2-D NumPy or CSR array in memory, or the rows of one from `first_row` on."""

    values: Block
    first_row: int = 0

    @classmethod
    def of(cls, values: Block, first_row: int = 0) -> "HeldMatrix":
        shape = (first_row + values.shape[0], values.shape[1])
        return cls(shape, values.dtype.newbyteorder("="), values, first_row)

    @property
    def nonzeros(self) -> int | None:
        return self.values.nnz if is_sparse(self.values) else None

    def narrowed(self, rows: range) -> Matrix:
        held = row_slice(self.values, as_slice(rows, self.first_row))
        return replace(self, values=held, first_row=rows.start)

    def blocks(self, rows: range, columns: range, step: int, tally: Tally) -> Iterator[Block]:
        values = row_slice(self.values, as_slice(rows, self.first_row))
        buffer = None
        for block in split_evenly(values, step):
            if len(columns) < self.shape[1]:
                block = block[:, as_slice(columns)]
            if is_sparse(block) or (block.strides[1] == block.itemsize and block.dtype.isnative):
                yield block
                continue
            if buffer is None:
                buffer = aligned_empty(block.shape, self.dtype)
            copy_into(buffer[: len(block)], block)
            yield buffer[: len(block)]


def row_slice(block: Block, rows: slice) -> Block:
    """A view of some rows. SciPy's own slicing would copy them."""
    if not is_sparse(block):
        return block[rows]
    pointers = block.indptr[rows.start : rows.stop + 1]
    stored = slice(pointers[0], pointers[-1])
    view = type(block)((len(pointers) - 1, block.shape[1]), dtype=block.dtype)
    view.data, view.indices = block.data[stored], block.indices[stored]
    view.indptr = pointers - pointers[0]
    return view


def split_evenly(slab: Block, most: int) -> Iterator[Block]:
    count = slab.shape[0]
    if 0 < count <= most:
        yield slab
    elif count:
        for part in steps(range(count), ceil_div(count, ceil_div(count, most))):
            yield row_slice(slab, as_slice(part))
