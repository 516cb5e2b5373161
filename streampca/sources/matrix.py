"""The matrix: a picklable description that reads any range of rows and columns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import ClassVar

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
    row_slice,
    split_range,
)
from streampca.sources.layout import Bands, EvenBands, Layout, whole_bands
from streampca.storage.containers.base import Reader, StoredArray
from streampca.storage.containers.chunks import ChunkReader
from streampca.storage.containers.written import Written

# What is read at once where each read has a high fixed cost.
SLAB_BYTES = 16 * MIB
# SciPy's sparse arrays, and Numba.
_SPARSE_LIBRARIES = 100e6


@dataclass(frozen=True, eq=False)
class Matrix(ABC):
    shape: tuple[int, int]
    #: The type of its blocks, in native byte order.
    dtype: np.dtype

    #: Whether its values lie in this process, or are the blocks of a Dask array.
    is_in_memory: ClassVar[bool] = False
    is_lazy: ClassVar[bool] = False

    @abstractmethod
    def blocks(self, rows: range, columns: range, block_rows: int) -> Iterator[Block]:
        """Blocks of up to `block_rows`. Each is read-only, and lasts until the next is taken."""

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
    def library_bytes(self) -> float:
        """The memory that the libraries which read and multiply it take up."""
        return 0 if self.nonzeros is None else _SPARSE_LIBRARIES

    @property
    def companions(self) -> tuple[str, ...]:
        """The other files that hold its values."""
        return ()

    @property
    def row_bytes(self) -> float:
        if self.nonzeros is None:
            return self.shape[1] * self.dtype.itemsize
        return 8 + self.nonzeros / max(1, self.shape[0]) * (self.dtype.itemsize + 4)

    def reading_bytes(self, rows: int, block_rows: int) -> float:
        """The memory it takes to read so many rows, in blocks of `block_rows`."""
        return min(rows, max(block_rows, self.row_bands.largest)) * self.row_bytes

    def narrowed(self, rows: range) -> "Matrix":
        """A matrix that can read these rows, and is no heavier to send than it need be."""
        return self

    @property
    def dense(self) -> "DenseMatrix | None":
        """Itself, if it decodes one stored array."""
        return None

    @property
    def sparse_written(self) -> tuple[Written | None, Written | None, Written | None]:
        """The chunks of its sparse values, indices and pointers; None for each that lacks none."""
        return None, None, None

    def converted(self, convert: Callable[[Block], Block], dtype: np.dtype) -> "Matrix":
        """With a function applied to each block."""
        return _ConvertedMatrix(self.shape, dtype, self, convert)


@dataclass(frozen=True, eq=False)
class MatrixView(Matrix):
    """A matrix that is stored as another one is."""

    stored: Matrix

    @property
    def is_in_memory(self) -> bool:  # type: ignore[override]
        return self.stored.is_in_memory

    @property
    def row_bands(self) -> Bands:
        return self.stored.row_bands

    @property
    def column_bands(self) -> Bands:
        return self.stored.column_bands

    @property
    def nonzeros(self) -> int | None:
        return self.stored.nonzeros

    @property
    def library_bytes(self) -> float:
        return self.stored.library_bytes

    @property
    def companions(self) -> tuple[str, ...]:
        return self.stored.companions

    @property
    def sparse_written(self) -> tuple[Written | None, Written | None, Written | None]:
        return self.stored.sparse_written

    def narrowed(self, rows: range) -> Matrix:
        return replace(self, stored=self.stored.narrowed(rows))


@dataclass(frozen=True, eq=False)
class _ConvertedMatrix(MatrixView):
    convert: Callable[[Block], Block]

    def blocks(self, rows: range, columns: range, block_rows: int) -> Iterator[Block]:
        yield from map(self.convert, self.stored.blocks(rows, columns, block_rows))

    def reading_bytes(self, rows: int, block_rows: int) -> float:
        return self.stored.reading_bytes(rows, block_rows) + min(rows, block_rows) * self.row_bytes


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

    @property
    def dense(self) -> "DenseMatrix":
        return self

    def _bands(self, side: int) -> Bands:
        split = self.layout.split
        return EvenBands.of(split(self.array.shape)[side], split(self.array.chunks)[side])

    def _slab_rows(self, block_rows: int, width: int) -> int:
        if self.array.streams_rows and self.layout.rows_lead:
            return block_rows
        return max(block_rows, SLAB_BYTES // max(1, width * self.array.dtype.itemsize))

    def reading_bytes(self, rows: int, block_rows: int) -> float:
        array, layout, wanted = self.array, self.layout, self._slab_rows(block_rows, self.shape[1])
        slab = min(rows, max(wanted, self.row_bands.largest))
        copies = 1 if layout.rows_lead and array.reads_in_place else 2
        # A chunk that holds whole rows is decoded straight into its place.
        direct = layout.rows_lead and array.chunks[1:] == array.shape[1:] and not self.decode
        chunk_bytes = prod(array.chunks) * array.dtype.itemsize
        held = copies * slab + 2 * block_rows * self._has_tall_bands(rows, wanted)
        return held * self.row_bytes + (array.chunk_copies + (not direct)) * chunk_bytes

    def _has_tall_bands(self, rows: int, slab_rows: int) -> bool:
        """Whether these rows fill bands that are several chunks wide, and taller than a slab."""
        array = self.array
        is_table = len(array.shape) == 2 and self.layout.sample_axes == (0,)
        return is_table and array.chunks[1] < array.shape[1] and slab_rows < array.chunks[0] <= rows

    def blocks(self, rows: range, columns: range, block_rows: int) -> Iterator[Block]:
        wanted, row = self._slab_rows(block_rows, len(columns)), rows.start
        with self.array.open() as read:
            if (
                isinstance(read, ChunkReader)
                and columns
                and self._has_tall_bands(len(rows), wanted)
            ):
                blocks = self._from_bands(read, rows, columns, block_rows)
            else:
                blocks = self._from_slabs(read, rows, columns, block_rows)
            for block in blocks:
                yield self._values(block, range(row, row + len(block)))
                row += len(block)

    def _from_slabs(
        self, read: Reader, rows: range, columns: range, block_rows: int
    ) -> Iterator[Array]:
        bands, wanted = self.row_bands, self._slab_rows(block_rows, len(columns))
        buffer = self._buffer(min(len(rows), max(wanted, bands.largest)), columns)
        for run in whole_bands(rows, bands, wanted):
            slab = buffer[: len(run)]
            for box, view in self.layout.regions(run, columns, slab):
                read(box, view)
            yield from split_evenly(slab, block_rows)

    def _from_bands(
        self, read: ChunkReader, rows: range, columns: range, block_rows: int
    ) -> Iterator[Array]:
        buffer = self._buffer(block_rows, columns)
        for run in whole_bands(rows, self.row_bands, 1):
            band = read.band((as_slice(run), as_slice(columns)))
            for part in _even_runs(len(run), block_rows):
                band.copy_rows(part.start, block := buffer[: len(part)])
                yield block

    def _buffer(self, height: int, columns: range) -> Array:
        return aligned_empty((height, len(columns)), self.array.dtype.newbyteorder("="))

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
    is_in_memory = True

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

    def blocks(self, rows: range, columns: range, block_rows: int) -> Iterator[Block]:
        values = row_slice(self.values, as_slice(rows, self.first_row))
        buffer = None
        for block in split_evenly(values, block_rows):
            if len(columns) < self.shape[1]:
                block = block[:, as_slice(columns)]
            if is_sparse(block) or (block.strides[1] == block.itemsize and block.dtype.isnative):
                yield block
                continue
            if buffer is None:
                buffer = aligned_empty(block.shape, self.dtype)
            copy_into(buffer[: len(block)], block)
            yield buffer[: len(block)]


def split_evenly(slab: Block, most: int) -> Iterator[Block]:
    count = slab.shape[0]
    if 0 < count <= most:
        yield slab
    elif count:
        for run in _even_runs(count, most):
            yield row_slice(slab, as_slice(run))


def _even_runs(count: int, most: int) -> Iterator[range]:
    return split_range(range(count), ceil_div(count, ceil_div(count, most)))
