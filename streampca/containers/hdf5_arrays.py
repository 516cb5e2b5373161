"""Bulk reads of HDF5 datasets.

h5py holds one lock for the whole process. So it only says where the bytes are, and they are read
and inflated here, on every core. Layouts and filters not known here go through h5py.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from threading import Lock
from typing import IO, Any

import h5py
import numpy as np

from streampca.arrays import Array, Box, as_slice, ceil_div, copy_into
from streampca.containers import bounds, codecs
from streampca.containers.base import Reader, StoredArray, Tally
from streampca.containers.chunks import ChunkReader, Tile
from streampca.containers.hdf5 import has_bit_fields, open_file, read_box
from streampca.containers.hdf5_companions import Companions
from streampca.containers.hdf5_filters import CHECKSUM, COMPRESSORS, SHUFFLE, Vetting, load_filters
from streampca.containers.raw import RawArray, read_ranges
from streampca.locations import Location

# The table of a dataset's chunks takes 16 bytes for each.
_MOST_CHUNKS = 2**21
_ENTRY_FIELDS = {"offset": "i8", "size": "u4", "mask": "u4"}
# Below this size, h5py's loop over plain chunks beats a table of them.
_SMALL_CHUNK = 2**14
_TABLE_LOCK = Lock()


def describe(dataset: h5py.Dataset, location: Location, key: str) -> StoredArray:
    shape, dtype = dataset.shape, dataset.dtype
    chunks = dataset.chunks or (1,) * len(shape)
    place = f"{location}:{key}"
    filters = load_filters(dataset, place)
    others = () if location.is_remote else tuple(Companions(place).behind(dataset, location.path))
    # Integers of odd widths and custom floats need HDF5's own conversion.
    if not others and dataset.id.get_type() == h5py.h5t.py_create(dtype, logical=True):
        offset = None if dataset.chunks else dataset.id.get_offset()
        if offset is not None and dataset.id.get_storage_size() == dataset.nbytes:
            return RawArray(shape, dtype, chunks, location, offset)
        if dataset.chunks and (pipeline := _Pipeline.of(filters, dataset)):
            fill, stamp = dataset.fillvalue, location.stamp()
            return ChunkedDataset(shape, dtype, chunks, location, key, stamp, pipeline, fill)
    has_gaps = bool(dataset.chunks) and dataset.id.get_num_chunks() < prod(_grid(dataset))
    return LibraryDataset(shape, dtype, chunks, location, key, others, bool(filters) or has_gaps)


@dataclass(frozen=True, eq=False)
class LibraryDataset(StoredArray):
    """A dataset that h5py reads."""

    location: Location
    key: str
    others: tuple[str, ...]
    #: Whether its chunks need a look first, since they are filtered or some are absent.
    vetted: bool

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
    def open(self, tally: Tally) -> Iterator[Reader]:
        with open_file(self.location) as file:
            dataset = file[self.key]
            load_filters(dataset, self.location)
            converts = not has_bit_fields(dataset.id.get_type())
            vetting = Vetting(dataset) if self.vetted else None

            def read(box: Box, out: Array) -> None:
                if vetting:
                    tally.absent_chunks += vetting.box(box)
                if out.flags.c_contiguous and converts:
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
    def of(cls, filters: list[int], dataset: h5py.Dataset) -> "_Pipeline | None":
        itemsize = dataset.dtype.itemsize
        shuffled, checked = filters[:1] == [SHUFFLE], filters[-1:] == [CHECKSUM]
        middle = filters[shuffled : len(filters) - checked]
        small = not filters and prod(dataset.chunks) * itemsize < _SMALL_CHUNK
        if small or prod(_grid(dataset)) > _MOST_CHUNKS or len(middle) > 1:
            return None
        compressor = COMPRESSORS.get(middle[0], "unknown") if middle else None
        if not codecs.decoder(compressor) or (shuffled and itemsize not in (1, 2, 4, 8)):
            return None
        return cls(shuffled, compressor, checked)


@dataclass(frozen=True, eq=False)
class ChunkedDataset(StoredArray):
    """A dataset whose chunks are read and decoded outside h5py."""

    location: Location
    key: str
    stamp: str
    pipeline: _Pipeline
    fill: Any

    @property
    def streams_rows(self) -> bool:
        return not self.location.is_remote

    @property
    def chunk_copies(self) -> float:
        return codecs.copies(self.pipeline.compressor) + self.pipeline.shuffled

    @contextmanager
    def open(self, tally: Tally) -> Iterator[Reader]:
        with _TABLE_LOCK:
            table = _chunk_table(self.location, self.key, self.stamp)
        with self.location.open() as file:
            fetch = _ChunkFetcher(file, table, self.pipeline, self.dtype.itemsize)
            yield ChunkReader(self.chunks, self.dtype, self.fill, fetch, tally)


class _ChunkFetcher:
    def __init__(self, file: IO[bytes], table: Array, pipeline: _Pipeline, itemsize: int) -> None:
        self.file, self.table, self.pipeline, self.itemsize = file, table, pipeline, itemsize
        self.inflate = codecs.decoder(pipeline.compressor) or codecs.copy_bytes

    def __call__(self, tile: Tile, rows: Array) -> list[int]:
        entries = self.table[tuple(map(as_slice, tile))].ravel()
        present = np.flatnonzero(entries["size"])
        present = present[np.argsort(entries["offset"][present])]
        offsets, sizes, masks = (entries[name][present].tolist() for name in _ENTRY_FIELDS)
        shuffled = self.pipeline.shuffled and self.itemsize > 1
        plain = np.empty_like(rows) if shuffled else rows
        stored = read_ranges(self.file, offsets, sizes)
        for index, mask, data in zip(present.tolist(), masks, stored, strict=True):
            self._decode(data, mask, plain[index])
        if shuffled:
            codecs.unshuffle(plain, rows, self.itemsize)
            never_shuffled = present[entries["mask"][present] & 1 == 1]
            rows[never_shuffled] = plain[never_shuffled]
        return np.flatnonzero(entries["size"] == 0).tolist()

    def _decode(self, data: Array, mask: int, out: Array) -> None:
        """A set bit in the mask says that the filter in that position was skipped."""
        pipeline = self.pipeline
        mask >>= pipeline.shuffled
        if pipeline.checked and not mask >> bool(pipeline.compressor) & 1:
            from numcodecs import Fletcher32

            data = Fletcher32().decode(data)
        (codecs.copy_bytes if mask & 1 else self.inflate)(data, out)


def _grid(dataset: h5py.Dataset) -> tuple[int, ...]:
    return tuple(map(ceil_div, dataset.shape, dataset.chunks))


@lru_cache(maxsize=8)
def _chunk_table(location: Location, key: str, stamp: str) -> Array:
    """Where each chunk lies; an absent one has size 0. The stamp expires the cached table."""
    with open_file(location) as file:
        dataset = file[key]
        table = np.zeros(_grid(dataset), list(_ENTRY_FIELDS.items()))
        found: list[Any] = []

        def enter_found() -> None:
            corners, masks, offsets, sizes = map(np.array, zip(*found, strict=True))
            bounds.check_size(sizes.max(), bounds.most_bytes(dataset.chunks, dataset.dtype))
            where = tuple((corners // dataset.chunks).T)
            table["offset"][where], table["size"][where] = offsets, sizes
            table["mask"][where] = masks
            found.clear()

        def visit(chunk: Any) -> None:
            if len(found) == 2**14:
                enter_found()
            found.append(chunk)

        dataset.id.chunk_iter(visit)
        if found:
            shift = _address_shift(dataset, found[0], location)
            enter_found()
            table["offset"] += shift
    return table


def _address_shift(dataset: h5py.Dataset, chunk: Any, location: Location) -> int:
    """Older HDF5 libraries leave the user block out of a chunk's address."""
    if not (user_block := dataset.file.userblock_size):
        return 0
    with location.open() as file:
        file.seek(chunk.byte_offset)
        found = file.read(chunk.size)
    return 0 if found == dataset.id.read_direct_chunk(chunk.chunk_offset)[1] else user_block
