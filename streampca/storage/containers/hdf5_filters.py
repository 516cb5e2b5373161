"""HDF5's filters: loading their plugins, and vetting the chunks that h5py is to decode.

HDF5 lets a chunk inflate without limit, and reads past the end of one that comes out short.
"""

from itertools import product
from math import prod
from typing import Any

import h5py

from streampca.arrays import Box
from streampca.errors import InputError
from streampca.storage.containers import bounds

SHUFFLE, CHECKSUM = h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32
COMPRESSORS = {h5py.h5z.FILTER_DEFLATE: "zlib", 307: "bz2", 32001: "blosc", 32015: "zstd"}
_LZ4, _BITSHUFFLE = 32004, 32008
# Bitshuffle's fifth option: LZ4 or zstd. With any other, it does not compress.
_BITSHUFFLE_CODECS = ((2,), (3,))
# Blosc's seventh option names its inner codec. numcodecs is built without this one.
_SNAPPY = 3


def compressor_of(number: int, options: tuple[int, ...]) -> str | None:
    """The name of a filter that is a compressor which numcodecs or Python can undo."""
    name = COMPRESSORS.get(number)
    return None if name == "blosc" and options[6:7] == (_SNAPPY,) else name


def filters_of(dataset: h5py.Dataset) -> list[tuple[Any, ...]]:
    """Each filter's number, flags, options and name."""
    properties = dataset.id.get_create_plist()
    return [properties.get_filter(index) for index in range(properties.get_nfilters())]


def load_filters(dataset: h5py.Dataset, place: object) -> list[int]:
    """The numbers of a dataset's filters, once each is known to be at hand."""
    filters = filters_of(dataset)
    if dataset.is_virtual or not all(h5py.h5z.filter_avail(entry[0]) for entry in filters):
        import hdf5plugin  # noqa: F401  (importing registers its filters)
    for number, _, _, name in filters:
        if not h5py.h5z.filter_avail(number):
            raise InputError(
                f"{place}: it needs HDF5 filter {number} ({name.decode(errors='replace')}), which "
                "is not installed. Put the filter's plugin on HDF5_PLUGIN_PATH."
            )
    return [entry[0] for entry in filters]


class Vetting:
    """Checks the size that each chunk of a dataset decodes to, as far as its filters are known."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self.id, self.chunks, self.filters = dataset.id, dataset.chunks, filters_of(dataset)
        self.shape = dataset.shape
        self.least = prod(self.chunks) * dataset.id.get_type().get_size()
        self.most = bounds.most_bytes(self.chunks, dataset.dtype)

    def box(self, box: Box) -> None:
        sides = zip(box, self.chunks, strict=True)
        corners = (range(side.start // size * size, side.stop, size) for side, size in sides)
        for corner in product(*corners):
            self._chunk(corner)

    def everything(self) -> None:
        corners: list[tuple[int, ...]] = []
        self.id.chunk_iter(lambda chunk: corners.append(chunk.chunk_offset))
        for corner in corners:
            self._chunk(corner)

    def _chunk(self, corner: tuple[int, ...]) -> None:
        try:
            mask, data = self.id.read_direct_chunk(corner)
        except (RuntimeError, OSError, MemoryError):
            return  # Where this is damage and not absence, the read that follows says so.
        bounds.check_size(len(data), self.most)
        applied = [entry for at, entry in enumerate(self.filters) if not mask >> at & 1]
        try:
            size = self._decoded_size(data, applied)
        except Exception:  # Each decoder has its own.
            if self._may_be_unfiltered(corner, data):
                return
            raise
        wrong = size is not None and not self.least <= size <= self.most
        if wrong and not self._may_be_unfiltered(corner, data):
            raise ValueError(f"the chunk at {corner} does not inflate to its {self.least:,} bytes")

    def _may_be_unfiltered(self, corner: tuple[int, ...], data: bytes) -> bool:
        """A writer may ask that chunks over the edge skip all filters, and no mask shows it."""
        sides = zip(corner, self.chunks, self.shape, strict=True)
        return len(data) == self.least and any(at + size > end for at, size, end in sides)

    def _decoded_size(self, data: bytes, filters: list[tuple[Any, ...]]) -> int | None:
        while filters:
            number, _, options, _ = filters.pop()
            if name := compressor_of(number, options):
                data = bounds.inflated(name, data, self.most)
            elif number in COMPRESSORS:
                size = bounds.declared_size(COMPRESSORS[number], memoryview(data))
                bounds.check_size(size, self.most)
                return None if filters else size
            elif number == CHECKSUM:
                data = data[:-4]
            elif number == _LZ4 or (number == _BITSHUFFLE and options[4:5] in _BITSHUFFLE_CODECS):
                bounds.check_size(size := int.from_bytes(data[:8], "big"), self.most)
                return None if filters else size
            elif number != SHUFFLE or any(entry[0] != CHECKSUM for entry in filters):
                return None
        return len(data)
