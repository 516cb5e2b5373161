"""Keeping a small file from taking a great deal of memory in another library's decoder."""

import bz2
import lzma
import zlib
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from streampca.arrays import MIB, ceil_div
from streampca.errors import InputError, size_text

# Labels are loaded whole. Past this size, the file must be large enough to be holding them.
_TRUSTED_BYTES = 256 * MIB
_BEST_RATIO = 1000
# What one text, and one chunk, cost in memory while they are read.
_TEXT_BYTES, _CHUNK_BYTES = 100, 4096
_STREAMS: dict[str, Callable[[], Any]] = {
    "zlib": zlib.decompressobj,
    "gzip": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "bz2": bz2.BZ2Decompressor,
    "lzma": lzma.LZMADecompressor,
}
COMPRESSORS = (*_STREAMS, "zstd", "blosc", "lz4")


def most_bytes(chunks: tuple[int, ...], dtype: np.dtype) -> int:
    """More than any encoding of a chunk takes, at any stage."""
    if dtype.kind in "OT":
        return max(_TRUSTED_BYTES, _TEXT_BYTES * prod(chunks))
    # A filter may widen the values, and a compressor adds to what it cannot shrink.
    return 2 * max(8, dtype.itemsize) * prod(chunks) + MIB


def check_size(size: int, most: int) -> None:
    if size > most:
        raise ValueError("a chunk is far larger than its array declares")


def inflated(name: str, data: Any, most: int) -> Any:
    """Undo one of `COMPRESSORS`, unless that would give more than `most` bytes."""
    data = memoryview(data).cast("B")
    if name in _STREAMS:
        return _streamed(_STREAMS[name], data, most)
    import numcodecs

    check_size(declared_size(name, data), most)
    return numcodecs.get_codec({"id": name}).decode(data)


def _streamed(start: Callable[[], Any], data: Any, most: int) -> bytes:
    parts = []
    while len(data):  # Streams may follow one another.
        stream = start()
        parts.append(stream.decompress(data, most + 1))
        check_size(len(parts[-1]), most)
        if not stream.eof:
            raise ValueError("a chunk ends in the middle of its compressed stream")
        data, most = stream.unused_data, most - len(parts[-1])
    return b"".join(parts)


def declared_size(name: str, data: memoryview) -> int:
    """The most that a "zstd", "blosc" or "lz4" chunk inflates to, by its own headers."""
    if name == "zstd":
        return _zstd_size(data)
    # Blosc trusts the length in its header, and would read past the end of a cut chunk.
    if name == "blosc" and _number(data, 12, 4) != len(data):
        raise ValueError("a Blosc chunk is not as long as its header says")
    return _number(data, 4 if name == "blosc" else 0, 4)


def _zstd_size(data: memoryview) -> int:
    """The most that the frames can inflate to, by RFC 8878."""
    at = total = 0
    while at < len(data):
        if _number(data, at, 4) >> 4 == 0x184D2A5:  # A skippable frame.
            at += 8 + _number(data, at + 4, 4)
            continue
        flags = _number(data, at + 4, 1)
        single_segment = flags >> 5 & 1
        width = (single_segment, 2, 4, 8)[flags >> 6]
        at += 6 - single_segment + (0, 1, 2, 4)[flags & 3]
        declared = _number(data, at, width) + 256 * (width == 2)
        at, at_most = _zstd_blocks(data, at + width)
        at += flags & 4  # The checksum's flag is also its length.
        total += declared if width else at_most
    return total


def _zstd_blocks(data: memoryview, at: int) -> tuple[int, int]:
    """Where a frame's blocks end, and the most that they hold."""
    total = last = 0
    while not last:
        header = _number(data, at, 3)
        last, kind, size = header & 1, header >> 1 & 3, header >> 3
        total += size if kind < 2 else 2**17  # Raw, one repeated byte, or compressed.
        at += 3 + (1 if kind == 1 else size)
    return at, total


def _number(data: Any, at: int, width: int) -> int:
    if at + width > len(data):
        raise ValueError("a chunk ends in the middle of its compressed stream")
    return int.from_bytes(data[at : at + width], "little")


def check_loadable(array: Any, rows: slice, stored_bytes: Callable[[], int], place: object) -> None:
    """Refuse to load rows of an h5py or Zarr array that is declared far larger than it is."""
    if not array.shape:
        return
    shape = (len(range(array.shape[0])[rows]), *array.shape[1:])
    chunks = array.chunks or [max(1, size) for size in shape]
    item = array.dtype.itemsize + _TEXT_BYTES * (array.dtype.kind in "OTSU")
    need = max(prod(shape), prod(chunks)) * item + prod(map(ceil_div, shape, chunks)) * _CHUNK_BYTES
    if need > _TRUSTED_BYTES and need > _BEST_RATIO * (stored := stored_bytes()):
        raise InputError(
            f"{place}: it declares the shape {array.shape}, which would take {size_text(need)} to "
            f"load, and stores only {size_text(stored)}. It is damaged: write it again."
        )
