"""Zarr output. Workers write whole chunks of their own, and the metadata goes in last."""

import os
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from math import prod
from typing import Any

import numpy as np
import zarr

from streampca.arrays import Array, Box
from streampca.errors import MissingFileError
from streampca.sources.layout import EvenBands, Layout, whole_bands
from streampca.storage.containers.zarr import store_at
from streampca.storage.locations import Location
from streampca.storage.publish import write_errors
from streampca.writers.tree import TreeWriter

_LABEL_CHUNK = 2**17


class ZarrWriter(TreeWriter):
    def open(self) -> None:
        # The tree is built in memory: with no metadata, an unfinished store cannot pass for whole.
        if not self.location.is_remote:
            os.mkdir(self.location.path)
        self._documents: dict[str, Any] = {}
        attributes = {"model_id": self.output.model.id}
        self._tree = zarr.create_group(
            zarr.storage.MemoryStore(self._documents), attributes=attributes
        )

    def create(
        self,
        name: str,
        dims: tuple[str, ...],
        shape: tuple[int, ...],
        dtype: np.dtype,
        attrs: Mapping[str, str],
    ) -> Any:
        layout, main = self.output.layout, name == self.output.name
        if main:
            samples, features = layout.split(layout.shape)
            chunks = layout.join(_chunks(samples, self.output.task_rows), features)
        described = self._tree.create_array(
            name,
            shape=shape,
            dtype=str if dtype.kind == "O" else dtype,
            chunks=chunks if main else _chunks(shape, _LABEL_CHUNK),
            # Floats hardly compress, and trying would take longer than computing them.
            compressors=None if main else "auto",
            fill_value=np.nan if dtype.kind == "f" else None,
            dimension_names=dims,
            attributes=dict(attrs),
        )
        if main:
            self.shared = partial(_write, self.location, described.metadata, name, layout)
        return _array(self.location, described.metadata, name)

    def ranges(self) -> Iterable[range]:
        layout = self.output.layout
        bands = EvenBands.of(layout.split(layout.shape)[0], layout.split(self.array.chunks)[0])
        return whole_bands(range(layout.matrix_shape[0]), bands, bands.largest)

    def finish(self) -> None:
        with warnings.catch_warnings(action="ignore"):  # That version 3 does not define it yet.
            zarr.consolidate_metadata(self._tree.store)
        for key in sorted(self._documents, key=len, reverse=True):
            _put(self.location / key, self._documents[key].to_bytes())


def _chunks(shape: tuple[int, ...], count: int) -> tuple[int, ...]:
    """Chunks of about `count` items that are runs in C order."""
    return tuple(
        max(1, min(size, count // max(1, prod(shape[axis + 1 :]))))
        for axis, size in enumerate(shape)
    )


def _array(location: Location, metadata: Any, name: str) -> Any:
    path = zarr.storage.StorePath(store_at(location, read_only=False), name)
    return zarr.Array(zarr.AsyncArray(metadata, path, config={"write_empty_chunks": True}))


def _write(
    location: Location, metadata: Any, name: str, layout: Layout, rows: range, block: Array
) -> None:
    with write_errors(location):
        # A worker that does not share the client's disk would write where no one looks.
        if not location.is_remote and not location.exists():
            raise MissingFileError(f"{location}: its draft folder is not there.")
        for box, view in layout.regions(rows, range(block.shape[1]), block):
            _write_chunk(location / name, metadata, box, view)


def _write_chunk(array: Location, metadata: Any, box: Box, values: Array) -> None:
    """With no compressor, a chunk is its bytes, which zarr-python would only copy about."""
    shape = metadata.chunks
    numbers = tuple(side.start // size for side, size in zip(box, shape, strict=True))
    if values.shape != shape:
        values = np.pad(values, [(0, gap) for gap in np.subtract(shape, values.shape)])
    stored = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
    _put(array / metadata.encode_chunk_key(numbers), stored.reshape(-1).view(np.uint8).data)


def _put(file: Location, content: Any) -> None:
    if not file.is_remote:
        os.makedirs(os.path.dirname(file.path), exist_ok=True)
    file.filesystem.pipe_file(file.path, bytes(content) if file.is_remote else content)
