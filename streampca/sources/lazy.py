"""Dask arrays. Their blocks become dependencies of our tasks, so that no computation nests."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from streampca.arrays import Block, stacked
from streampca.sources.layout import Bands, EvenBands, Layout, UnevenBands
from streampca.sources.matrix import HeldMatrix, Matrix
from streampca.sources.sparse import as_csr

# A lazy sparse array does not say how full it is. Plans take this share.
_ASSUMED_FILL = 0.1


@dataclass(frozen=True, eq=False)
class LazyMatrix(Matrix):
    #: A 2-D Dask array whose blocks are whole rows.
    array: Any
    is_lazy = True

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

    def reading_bytes(self, rows: int, block_rows: int) -> float:
        return 3 * max(rows, self.row_bands.largest) * self.row_bytes

    def blocks(self, rows: range, columns: range, block_rows: int) -> Iterator[Block]:
        """Computes at once. A pass takes the blocks from `work` instead."""
        values = self.array[rows.start : rows.stop].compute()
        return computed([values], rows.start).blocks(rows, columns, block_rows)

    def converted(self, convert: Callable[[Block], Block], dtype: np.dtype) -> Matrix:
        from dask.array.utils import meta_from_array

        meta = meta_from_array(self.array, dtype=dtype)
        return replace(self, dtype=dtype, array=self.array.map_blocks(convert, meta=meta))

    @cached_property
    def work(self) -> "LazyWork":
        return LazyWork.of(self.array)


@dataclass(frozen=True, eq=False)
class LazyWork:
    """The graph that makes the blocks of a Dask array, and which of its results they share."""

    tasks: dict
    block_keys: list
    #: The keys that each step takes.
    needs: dict[Any, set]
    #: The keys whose results a cluster holds already.
    persisted: set
    #: For each result that several blocks need, the last of them.
    last_block: dict[Any, int]

    @classmethod
    def of(cls, array: Any) -> "LazyWork":
        import dask
        from dask.core import get_dependencies, toposort

        given = dict(array.__dask_graph__())
        futures = {key: step for key, step in given.items() if hasattr(step, "client")}
        (array,) = dask.optimize(array)
        tasks = dict(array.__dask_graph__()) | futures  # Optimising leaves the futures out.
        keys = [row[0] for row in array.__dask_keys__()]
        needs = {key: get_dependencies(tasks, key) - {key} for key in tasks}
        users = {key: (number, number) for number, key in enumerate(keys)}
        last_block = {}
        for key in reversed(toposort(tasks, dependencies=needs)):
            first, last = users.get(key, (len(keys), -1))
            if first < last and (needs[key] or callable(tasks[key])):
                last_block[key] = last  # It is computed once, so no block needs what it needs.
                continue
            for needed in needs[key]:
                earlier = users.get(needed, (first, last))
                users[needed] = min(earlier[0], first), max(earlier[1], last)
        return cls(tasks, keys, needs, set(futures), last_block)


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
