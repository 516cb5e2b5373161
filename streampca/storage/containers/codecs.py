"""Decoders that free the GIL and never give more, or less, than the chunk's declared size."""

from collections.abc import Callable
from typing import Any, TypeAlias

import deflate
import numpy as np

from streampca.arrays import Array
from streampca.storage.containers.bounds import declared_size

#: Decodes bytes into a byte array, which they must fill exactly.
Decoder: TypeAlias = Callable[[Any, Array], None]


def copy_bytes(data: Any, out: Array) -> None:
    if len(data) != len(out):
        raise ValueError(f"a chunk holds {len(data):,} bytes where {len(out):,} are declared")
    out[:] = np.frombuffer(data, np.uint8)


def decoder(name: str | None) -> Decoder | None:
    """The decoder of a compressor, or None if it is left to the container's own library."""
    if name is None:
        return copy_bytes
    if name in ("zlib", "gzip"):
        return _inflater(deflate.zlib_decompress if name == "zlib" else deflate.gzip_decompress)
    if name in ("zstd", "blosc", "lz4"):
        import numcodecs

        return _bounded(numcodecs.get_codec({"id": name}))
    return None


def copies(name: str | None) -> int:
    """The stored bytes, and those of libdeflate, which cannot decode into a given array."""
    return 2 if name in ("zlib", "gzip") else 1


def _inflater(inflate: Callable[[Any, int], Any]) -> Decoder:
    def decode(data: Any, out: Array) -> None:
        try:
            copy_bytes(inflate(data, len(out)), out)
        except deflate.DeflateError:
            raise ValueError(f"a chunk does not inflate to its {len(out):,} bytes") from None

    return decode


def _bounded(codec: Any) -> Decoder:
    def decode(data: Any, out: Array) -> None:
        # numcodecs refuses a target that is too small, but leaves a larger one partly unwritten.
        if declared_size(codec.codec_id, memoryview(data)) < len(out):
            raise ValueError(f"a chunk does not inflate to its {len(out):,} bytes")
        codec.decode(data, out)

    return decode


def unshuffle(shuffled: Array, out: Array, itemsize: int) -> None:
    """Undo HDF5's byte shuffle on each row of a byte array."""
    planes = shuffled.reshape(len(shuffled), itemsize, -1)
    # Shifts run in vector registers, where strided byte copies would not.
    while planes.shape[1] > 2:
        planes = _join_pairs(planes, np.empty(planes[:, ::2].shape, f"<u{2 * planes.itemsize}"))
    _join_pairs(planes, out.view(f"<u{itemsize}")[:, np.newaxis])


def _join_pairs(planes: Array, out: Array) -> Array:
    out[...] = planes[:, 1::2]
    out <<= 8 * planes.itemsize
    out |= planes[:, ::2]
    return out
