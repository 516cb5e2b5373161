"""Sparse matrices on disk, stored by row (CSR) or by column (CSC)."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.arrays import MIB, Array, Block, as_slice, ceil_div, split_range
from streampca.sources.layout import Bands, EvenBands
from streampca.sources.matrix import Matrix, split_evenly
from streampca.storage.containers.base import Reader, StoredArray
from streampca.storage.containers.written import Written

# The most values that are read at once, unless a single row has more.
_RUN = MIB


@dataclass(frozen=True, eq=False)
class SparseMatrix(Matrix):
    data: StoredArray
    indices: StoredArray
    pointers: StoredArray
    by_row: bool

    def __post_init__(self) -> None:
        lines = self.shape[0 if self.by_row else 1]
        integral = self.indices.dtype.kind in "iu" and self.pointers.dtype.kind in "iu"
        if self.pointers.shape != (lines + 1,) or self.data.shape != self.indices.shape:
            raise ValueError(f"its sparse arrays do not have the lengths for a shape {self.shape}")
        if self.nonzeros > 4 * self.shape[0] * self.shape[1] + _RUN:  # Even with repeats.
            raise ValueError(f"it declares {self.nonzeros:,} values for a shape {self.shape}")
        if not integral:
            raise ValueError("its sparse index does not hold whole numbers")

    @property
    def nonzeros(self) -> int:
        return self.data.shape[0]

    @property
    def row_bands(self) -> Bands:
        return EvenBands(1 if self.by_row else max(1, self.shape[0]))

    @property
    def column_bands(self) -> Bands:
        return EvenBands(max(1, self.shape[1]) if self.by_row else 1)

    @property
    def companions(self) -> tuple[str, ...]:
        return self.data.companions + self.indices.companions + self.pointers.companions

    @property
    def sparse_written(self) -> tuple[Written | None, Written | None, Written | None]:
        return self.data.written, self.indices.written, self.pointers.written

    def reading_bytes(self, rows: int, block_rows: int) -> float:
        chunks = 3 * (self.data.chunks[0] + self.indices.chunks[0]) * 8
        # Turning columns into rows holds the runs, their stack and its transpose in turn.
        return chunks + (1 if self.by_row else 2.1) * super().reading_bytes(rows, block_rows)

    def blocks(self, rows: range, columns: range, block_rows: int) -> Iterator[Block]:
        if self.by_row:
            for run in self._runs(rows, self.shape[1], block_rows):
                yield _within(run, columns)
        elif rows:
            yield from split_evenly(self._turned(rows, columns), block_rows)

    def _turned(self, rows: range, columns: range) -> Block:
        from scipy import sparse

        runs = self._runs(columns, self.shape[0], len(columns))
        return sparse.vstack([_within(run, rows) for run in runs], format="csr").T.tocsr()

    def _runs(self, lines: range, width: int, block_rows: int) -> Iterator[Block]:
        """Runs of the stored lines, each as a checked CSR array."""
        with ExitStack() as stack:
            data, indices, pointers = (
                _Stream(array, stack.enter_context(array.open()))
                for array in (self.data, self.indices, self.pointers)
            )
            for run in split_range(lines, block_rows):
                bounds = pointers.take(run.start, run.stop + 1).astype(np.int64)
                if bounds[0] < 0 or bounds[-1] > self.nonzeros or (np.diff(bounds) < 0).any():
                    raise ValueError("its sparse row or column pointers are out of order or range")
                while len(bounds) > 1:
                    count = max(1, int(np.searchsorted(bounds, bounds[0] + _RUN, "right")) - 1)
                    start, stop = int(bounds[0]), int(bounds[count])
                    held = data.take(start, stop), indices.take(start, stop)
                    yield checked_csr(*held, bounds[: count + 1] - start, width)
                    bounds = bounds[count:]


def _within(block: Block, columns: range) -> Block:
    return block if len(columns) == block.shape[1] else block[:, as_slice(columns)]


def checked_csr(data: Array, indices: Array, pointers: Array, width: int) -> Block:
    """A CSR array whose indices are in range, sorted and distinct. It changes no argument."""
    from scipy import sparse

    # Compiled loops trust the indices. Seen as unsigned, a negative one is a large one.
    if len(indices) and indices.view(f"u{indices.itemsize}").max() >= width:
        wrong = indices[(indices < 0) | (indices >= width)][0]
        raise ValueError(f"its sparse index holds {wrong}, outside 0 to {width - 1}")
    index_type = np.int32 if max(width, len(indices)) < 2**31 else np.int64
    index = indices.astype(index_type, copy=False), pointers.astype(index_type, copy=False)
    values = data.astype(np.float32) if data.dtype == np.float16 else data
    block = sparse.csr_array((values, *index), shape=(len(pointers) - 1, width))
    if not block.has_canonical_format:
        # Repeated entries add up, and must not overflow or round as they do so.
        block = block.astype(np.float64) if block.dtype != np.float64 else block.copy()
        block.sum_duplicates()
    return block


def as_csr(matrix: Any) -> Block:
    """Any SciPy or pydata sparse matrix, as a checked CSR array."""
    matrix = matrix.to_scipy_sparse() if hasattr(matrix, "to_scipy_sparse") else matrix
    if matrix.format not in ("csr", "csc"):
        matrix = matrix.astype(np.float64 if matrix.dtype.kind != "f" else matrix.dtype).tocsr()
    pointers, by_row = matrix.indptr, matrix.format == "csr"
    if (np.diff(pointers) < 0).any() or pointers[-1] > len(matrix.indices):
        raise ValueError("its sparse row or column pointers are out of order or range")
    stored = slice(pointers[-1])
    lines = checked_csr(matrix.data[stored], matrix.indices[stored], pointers, matrix.shape[by_row])
    return lines if by_row else lines.T.tocsr()


class _Stream:
    """Reads a 1-D array forwards, and keeps the rest of its last chunk for the next read."""

    def __init__(self, array: StoredArray, read: Reader) -> None:
        self.array, self.read = array, read
        self.held, self.start = np.empty(0, array.dtype.newbyteorder("=")), 0

    def take(self, start: int, stop: int) -> Array:
        kept = self.held[start - self.start :]
        if len(kept) < stop - start:
            chunk = self.array.chunks[0]
            end = min(ceil_div(stop, chunk) * chunk, self.array.shape[0])
            grown = np.empty(end - start, kept.dtype)
            grown[: len(kept)] = kept
            self.read((slice(start + len(kept), end),), grown[len(kept) :])
            kept = grown
        self.held, self.start = kept, start
        return kept[: stop - start]
