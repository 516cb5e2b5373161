"""Bulk reads of HDF5 datasets.

h5py is the reference, but it holds one lock for the whole process. So for the two kinds of layout
that `_lies_raw` and `_Pipeline.of` allow, it only says where the bytes are, and they are read and
inflated here, on every core. All else goes through h5py.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from math import prod
from threading import Lock
from typing import IO, Any

import h5py
import numpy as np

from streampca.arrays import Array, Box, as_slice, copy_into
from streampca.storage.containers import codecs
from streampca.storage.containers.base import Reader, StoredArray
from streampca.storage.containers.chunks import ChunkReader, Tile
from streampca.storage.containers.hdf5_companions import sources_of
from streampca.storage.containers.hdf5_files import has_bit_fields, open_file, read_box
from streampca.storage.containers.hdf5_filters import (
    CHECKSUM,
    SHUFFLE,
    Vetting,
    compressor_of,
    filters_of,
    load_filters,
)
from streampca.storage.containers.hdf5_index import (
    chunk_table,
    fill_of,
    has_plain_index,
    written_in,
)
from streampca.storage.containers.raw import RawArray, read_ranges
from streampca.storage.containers.written import chunk_grid
from streampca.storage.locations import Location

# The table of a dataset's chunks takes 16 bytes for each, and so many tables are kept.
_MOST_CHUNKS, _KEPT_TABLES = 2**21, 8
# Below this size, h5py's loop over plain chunks beats a table of them.
_SMALL_CHUNK = 2**14


def describe(
    dataset: h5py.Dataset, location: Location, key: str, linked: tuple[str, ...] = ()
) -> StoredArray:
    """A location with no path stands for a file that the user has open."""
    place, shape, dtype = f"{location}:{key}", dataset.shape, dataset.dtype
    chunks = dataset.chunks or (1,) * len(shape)
    load_filters(dataset, place)
    sources = sources_of(dataset, location, place)
    others = linked + sources.files
    written = sources.written or written_in(dataset)
    reopen: Any = (
        partial(open_file, location) if location.path else partial(nullcontext, dataset.file)
    )
    library = LibraryDataset(shape, dtype, chunks, location, reopen, key, others, written=written)
    # Integers of odd widths and custom floats need HDF5's own conversion.
    usual_type = dataset.id.get_type() == h5py.h5t.py_create(dtype, logical=True)
    if not location.path or others or not usual_type:
        return library
    if _lies_raw(dataset):
        return RawArray(shape, dtype, chunks, location, dataset.id.get_offset())
    if dataset.chunks and (pipeline := _Pipeline.of(dataset)):
        stamp, fill = location.stamp(), fill_of(dataset)
        return ChunkedDataset(shape, dtype, chunks, library, stamp, pipeline, fill, written=written)
    return library


def _lies_raw(dataset: h5py.Dataset) -> bool:
    contiguous = dataset.id.get_create_plist().get_layout() == h5py.h5d.CONTIGUOUS
    allocated = contiguous and dataset.id.get_storage_size() == dataset.nbytes
    return allocated and not dataset.external and dataset.id.get_offset() is not None


@dataclass(frozen=True, eq=False)
class LibraryDataset(StoredArray):
    """A dataset that h5py reads."""

    location: Location
    reopen: Callable[[], AbstractContextManager[h5py.File]]
    key: str
    others: tuple[str, ...]

    @property
    def companions(self) -> tuple[str, ...]:
        return self.others

    @property
    def reads_in_place(self) -> bool:
        return not self.location.is_remote

    @property
    def chunk_copies(self) -> float:
        return 1  # h5py decodes one chunk at a time in the whole process.

    @contextmanager
    def open(self) -> Iterator[Reader]:
        with self.reopen() as file:
            dataset = file[self.key]
            vetting = Vetting(dataset) if load_filters(dataset, self.location) else None
            converts = not has_bit_fields(dataset.id.get_type())

            def read(box: Box, out: Array) -> None:
                if vetting:
                    vetting.box(box)
                if out.flags.c_contiguous and converts:
                    if self.written:  # With no fill value, HDF5 leaves these places as they are.
                        out[...] = 0
                    dataset.read_direct(out, box)
                else:
                    copy_into(out, read_box(dataset, box))

            yield read


@dataclass(frozen=True)
class _Pipeline:
    """The filters that are undone here: a shuffle, a compressor and a checksum, each optional."""

    shuffled: bool
    compressor: str | None
    checked: bool

    @classmethod
    def of(cls, dataset: h5py.Dataset) -> "_Pipeline | None":
        filters = [(number, options) for number, _, options, _ in filters_of(dataset)]
        itemsize, grid = dataset.dtype.itemsize, chunk_grid(dataset.shape, dataset.chunks)
        small = not filters and prod(dataset.chunks) * itemsize < _SMALL_CHUNK
        if small or prod(grid) > _MOST_CHUNKS or not has_plain_index(dataset):
            return None
        shuffled = filters[:1] == [(SHUFFLE, (itemsize,))] and itemsize in (1, 2, 4, 8)
        checked = bool(filters) and filters[-1][0] == CHECKSUM
        middle = filters[shuffled : len(filters) - checked]
        compressor = compressor_of(*middle[0]) if middle else None
        if len(middle) > bool(compressor) or not codecs.decoder(compressor):
            return None
        return cls(shuffled, compressor, checked)


@dataclass(frozen=True, eq=False)
class ChunkedDataset(StoredArray):
    """A dataset whose chunks are read and decoded outside h5py, if its index shows no surprise."""

    library: LibraryDataset
    stamp: str
    pipeline: _Pipeline
    fill: Any

    @property
    def streams_rows(self) -> bool:
        return not self.library.location.is_remote

    @property
    def chunk_copies(self) -> float:
        return codecs.copies(self.pipeline.compressor) + self.pipeline.shuffled

    @contextmanager
    def open(self) -> Iterator[Reader]:
        location, key = self.library.location, self.library.key
        # One thread makes a local dataset's table. None waits on another's remote read.
        with nullcontext() if location.is_remote else _lock_of(location, key):
            table = _table(location, key, self.stamp)
        if table is None:
            with self.library.open() as read:
                yield read
            return
        with location.open() as file:
            fetch = _ChunkFetcher(file, table, self.pipeline, self.dtype.itemsize)
            yield ChunkReader(self.chunks, self.dtype, self.fill, fetch)


class _ChunkFetcher:
    def __init__(self, file: IO[bytes], table: Array, pipeline: _Pipeline, itemsize: int) -> None:
        self.file, self.table, self.pipeline, self.itemsize = file, table, pipeline, itemsize
        self.inflate = codecs.decoder(pipeline.compressor) or codecs.copy_bytes

    def __call__(self, tile: Tile, rows: Array) -> list[int]:
        entries = self.table[tuple(map(as_slice, tile))].ravel().tolist()
        present = sorted((*entry, index) for index, entry in enumerate(entries) if entry[1])
        shuffled = self.pipeline.shuffled and self.itemsize > 1
        plain = np.empty_like(rows) if shuffled else rows
        if present:
            offsets, sizes, masks, indices = zip(*present, strict=True)
            stored = read_ranges(self.file, offsets, sizes)
            for index, mask, data in zip(indices, masks, stored, strict=True):
                self._decode(data, mask, plain[index])
        if shuffled:
            codecs.unshuffle(plain, rows, self.itemsize)
            if never_shuffled := [index for _, _, mask, index in present if mask & 1]:
                rows[never_shuffled] = plain[never_shuffled]
        return [index for index, (_, size, _) in enumerate(entries) if not size]

    def _decode(self, data: Array, mask: int, out: Array) -> None:
        """A set bit in the mask says that the filter in that position was skipped."""
        pipeline = self.pipeline
        mask >>= pipeline.shuffled
        if pipeline.checked and not mask >> bool(pipeline.compressor) & 1:
            from numcodecs import Fletcher32

            data = Fletcher32().decode(data)
        (codecs.copy_bytes if mask & 1 else self.inflate)(data, out)


@lru_cache(maxsize=_KEPT_TABLES)
def _lock_of(location: Location, key: str) -> AbstractContextManager[Any]:
    return Lock()


@lru_cache(maxsize=_KEPT_TABLES)
def _table(location: Location, key: str, stamp: str) -> Array | None:
    """None if h5py must read the chunks after all. The stamp expires the cached table."""
    with open_file(location) as file:
        dataset = file[key]
        table = chunk_table(dataset, location)
        return None if table is None or _may_have_unfiltered_edges(dataset, table) else table


def _may_have_unfiltered_edges(dataset: h5py.Dataset, table: Array) -> bool:
    """A writer may ask that chunks over the edge skip all filters. Only their size shows it."""
    plain_size = prod(dataset.chunks) * dataset.dtype.itemsize
    cut_axes = np.flatnonzero(np.remainder(dataset.shape, dataset.chunks))
    edges = (table.take([-1], axis) for axis in cut_axes if table.size)
    return bool(filters_of(dataset)) and any(
        ((edge["size"] == plain_size) & (edge["mask"] == 0)).any() for edge in edges
    )
