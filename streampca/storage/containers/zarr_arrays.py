"""Bulk reads of Zarr arrays.

zarr-python is the reference. Local chunks with the codecs that `_Encoding` allows are read and
decoded in the calling thread, straight into reused buffers. All else goes through zarr-python.
"""

import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import IO, Any

import numpy as np

from streampca.arrays import Array, Box, copy_into
from streampca.storage.containers import bounds, codecs
from streampca.storage.containers.base import Reader, StoredArray
from streampca.storage.containers.chunks import ChunkReader, Tile
from streampca.storage.containers.zarr_guard import Guard
from streampca.storage.containers.zarr_index import ABSENT, Shards, endian, verified, written_in
from streampca.storage.locations import ZARR_METADATA, Location


def describe(array: Any, location: Location | None, zipped: bool = False) -> StoredArray:
    shape, chunks, written = array.shape, array.chunks, written_in(array)
    local = location is not None and not location.is_remote
    encoding = _Encoding.of(array.metadata.to_dict(), array.dtype) if local else None
    shards = Shards.of(array)
    if location is None or encoding is None or (array.shards and not shards):
        return LibraryArray(shape, array.dtype, chunks, array, written=written)
    fill = 0 if array.fill_value is None else array.fill_value
    files = _Files(location.path, zipped, array.path, array.metadata.encode_chunk_key)
    return LocalArray(shape, encoding.dtype, chunks, files, encoding, shards, fill, written=written)


@dataclass(frozen=True)
class _Encoding:
    """The codecs that are undone here: an axis order, a compressor and a checksum."""

    dtype: np.dtype
    order: tuple[int, ...] | None
    compressor: str | None
    checked: bool = False

    @classmethod
    def of(cls, metadata: dict[str, Any], dtype: np.dtype) -> "_Encoding | None":
        if metadata["zarr_format"] == 3:
            return cls._of_codecs(list(metadata["codecs"]), dtype)
        compressor = (metadata["compressor"] or {}).get("id")
        if metadata["filters"] or not codecs.decoder(compressor):
            return None
        reverse = tuple(range(len(metadata["shape"])))[::-1]
        return cls(dtype, reverse if metadata["order"] == "F" else None, compressor)

    @classmethod
    def _of_codecs(cls, chain: list[dict[str, Any]], dtype: np.dtype) -> "_Encoding | None":
        def take(*names: str) -> dict[str, Any] | None:
            return chain.pop(0) if chain and chain[0]["name"] in names else None

        if len(chain) == 1 and (sharding := take("sharding_indexed")):
            chain = list(sharding["configuration"]["codecs"])
        transpose, serializer = take("transpose"), take("bytes")
        compressor, checksum = take("zstd", "blosc", "gzip"), take("crc32c")
        if chain or not serializer:
            return None
        return cls(
            dtype.newbyteorder(endian(serializer)),
            tuple(transpose["configuration"]["order"]) if transpose else None,
            compressor["name"] if compressor else None,
            bool(checksum),
        )


@dataclass(frozen=True)
class _Files:
    """An array's chunk files, in a folder or in a zip."""

    store: str
    zipped: bool
    prefix: str
    encode_key: Callable[[tuple[int, ...]], str]

    @contextmanager
    def opener(self) -> Iterator[Callable[[tuple[int, ...]], IO[bytes]]]:
        def name(numbers: tuple[int, ...]) -> str:
            return f"{self.prefix}/{self.encode_key(numbers)}".lstrip("/")

        if self.zipped:
            with zipfile.ZipFile(self.store) as archive:
                yield lambda numbers: archive.open(name(numbers))
        else:
            # An array that is gone, or not mounted here, is not an array of absent chunks.
            folder = f"{self.store}/{self.prefix}"
            if not any(os.path.exists(f"{folder}/{file}") for file in ZARR_METADATA):
                raise FileNotFoundError(folder)
            yield lambda numbers: _open_chunk(f"{self.store}/{name(numbers)}")


def _open_chunk(path: str) -> IO[bytes]:
    try:
        return open(path, "rb", 0)
    except FileNotFoundError:
        if os.path.islink(path):
            raise ValueError("a chunk is a link to a file that is gone") from None
        raise


@dataclass(frozen=True, eq=False)
class LocalArray(StoredArray):
    files: _Files
    encoding: _Encoding
    shards: Shards | None
    fill: Any

    @property
    def streams_rows(self) -> bool:
        return True

    @property
    def chunk_copies(self) -> float:
        return codecs.copies(self.encoding.compressor) + bool(self.encoding.order)

    @contextmanager
    def open(self) -> Iterator[Reader]:
        with self.files.opener() as open_file:
            most = bounds.most_bytes(self.chunks, self.dtype)
            fetch = _ChunkFetcher(open_file, self.encoding, self.shards, most)
            yield ChunkReader(self.chunks, self.dtype, self.fill, fetch, self.encoding.order)


class _ChunkFetcher:
    def __init__(
        self,
        open_file: Callable[[tuple[int, ...]], IO[bytes]],
        encoding: _Encoding,
        shards: Shards | None,
        most_bytes: int,
    ) -> None:
        self.most_bytes = most_bytes
        self.open_file, self.checked, self.shards = open_file, encoding.checked, shards
        self.inflate = codecs.decoder(encoding.compressor) or codecs.copy_bytes
        self.indexes: dict[tuple[int, ...], Array] = {}

    def __call__(self, tile: Tile, rows: Array) -> list[int]:
        absent = []
        for index, numbers in enumerate(product(*tile)):
            try:
                data = self._in_shard(numbers, self.shards) if self.shards else self._whole(numbers)
            except (FileNotFoundError, KeyError):
                data = None
            if data is None:
                absent.append(index)
                continue
            try:
                self.inflate(verified(data) if self.checked else data, rows[index])
            except (ValueError, RuntimeError) as error:
                raise ValueError(f"chunk {numbers}: {error}") from error
        return absent

    def _whole(self, numbers: tuple[int, ...]) -> bytes:
        with self.open_file(numbers) as file:
            # In a zip, the chunk's file may itself inflate without limit.
            data = (
                file.read(self.most_bytes) if isinstance(file, zipfile.ZipExtFile) else file.read()
            )
        bounds.check_size(len(data) + 1, self.most_bytes)
        return data

    def _in_shard(self, numbers: tuple[int, ...], shards: Shards) -> bytes | None:
        shard, inner = zip(*map(divmod, numbers, shards.grid), strict=True)
        with self.open_file(shard) as file:
            if shard not in self.indexes:
                self.indexes[shard] = shards.index(file)
            offset, size = self.indexes[shard][inner].tolist()
            if offset == ABSENT:
                return None
            bounds.check_size(size, self.most_bytes)
            file.seek(offset)
            return file.read(size)


@dataclass(frozen=True, eq=False)
class LibraryArray(StoredArray):
    """An array that zarr-python reads."""

    array: Any

    @contextmanager
    def open(self) -> Iterator[Reader]:
        guard = Guard(self.array)

        def read(box: Box, out: Array) -> None:
            copy_into(out, np.asarray(guard.array[box]))

        yield read
