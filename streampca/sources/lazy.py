"""Dask arrays. Their blocks become dependencies of our tasks, so that no computation nests."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from streampca.arrays import Block, stacked
from streampca.containers.base import Tally
from streampca.sources.layout import Bands, EvenBands, Layout, UnevenBands
from streampca.sources.matrix import HeldMatrix, Matrix
from streampca.sources.sparse import as_csr

# A lazy sparse array does not say how full it is. Plans take this share.
_ASSUMED_FILL = 0.1


@dataclass(frozen=True, eq=False)
class LazyMatrix(Matrix):
    #: A 2-D Dask array whose blocks are whole rows.
    array: Any

    @classmethod
    def of(cls, array: Any, layout: Layout) -> "LazyMatrix":
        samples = len(layout.sample_axes)
        if not layout.rows_lead:
            array = array.transpose(layout.sample_axes + layout.feature_axes)
        if not samples:
            array = array[np.newaxis]
        if any(len(sizes) > 1 for sizes in array.chunks[1:]):
            array = array.rechunk((_row_chunks(array), *[-1] * (array.ndim - 1)))
        array = array.reshape(layout.matrix_shape) if array.ndim > 2 else array
        return cls(layout.matrix_shape, array.dtype.newbyteorder("="), array)

    @cached_property
    def row_bands(self) -> UnevenBands:
        return UnevenBands.of(self.array.chunks[0])

    @property
    def column_bands(self) -> Bands:
        return EvenBands(self.shape[1])

    @property
    def nonzeros(self) -> int | None:
        from dask.array.utils import meta_from_array

        dense = isinstance(meta_from_array(self.array), np.ndarray)
        return None if dense else int(_ASSUMED_FILL * self.shape[0] * self.shape[1])

    def reading_bytes(self, rows: int, step: int) -> float:
        return 3 * max(rows, self.row_bands.largest) * self.row_bytes

    def blocks(self, rows: range, columns: range, step: int, tally: Tally) -> Iterator[Block]:
        """Computes at once. Tasks take `dependencies` and `computed` instead."""
        values = self.array[rows.start : rows.stop].compute()
        return computed([values], rows.start).blocks(rows, columns, step, tally)

    @cached_property
    def _graph(self) -> tuple[dict, list]:
        import dask

        (array,) = dask.optimize(self.array)
        return dict(array.__dask_graph__()), [row[0] for row in array.__dask_keys__()]

    def dependencies(self, rows: range) -> tuple[dict, list, int]:
        """The graph and the keys of the blocks that hold some rows, and the first block's row."""
        from dask.optimization import cull

        graph, keys = self._graph
        first, last = map(self.row_bands.number, (rows.start, rows.stop - 1))
        wanted = keys[first : last + 1]
        return cull(graph, wanted)[0], wanted, self.row_bands.edges[first]


def _row_chunks(array: Any) -> Any:
    """The array's own, unless whole rows would make them too large."""
    row_bytes = array.nbytes // max(1, array.shape[0])
    return array.chunks[0] if max(array.chunks[0]) * row_bytes <= 2**28 else "auto"


def computed(values: list[Any], first_row: int) -> HeldMatrix:
    """The computed blocks of a lazy matrix, as a matrix."""
    return HeldMatrix.of(stacked([as_block(one) for one in values]), first_row)


def as_block(values: Any) -> Block:
    if hasattr(values, "nnz"):
        return as_csr(values)
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(np.result_type(values.dtype, np.float32)), np.nan)
    return np.asarray(values)
