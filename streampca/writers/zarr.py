"""Zarr output. Tasks write whole chunks of their own, and zarr-python writes all the rest."""

import os
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from streampca.arrays import Array, Box
from streampca.errors import MissingFileError
from streampca.sources.layout import EvenBands, Layout, whole_bands
from streampca.storage.locations import Location
from streampca.storage.publish import write_errors
from streampca.writers.base import LABEL_ROWS
from streampca.writers.tree import TreeWriter


class ZarrWriter(TreeWriter):
    takes_processes = compresses_text = True

    def open(self) -> None:
        # A remote store has no hidden draft, so its tree is built here.
        self._folder = Path(self.location.path)
        if self.location.is_remote:
            self._folder = Path(self.handles.enter_context(tempfile.TemporaryDirectory()))
        self._tree = zarr.create_group(self._folder, attributes={"model_id": self.output.model.id})

    def begin(self) -> None:
        super().begin()
        # With no metadata, an unfinished store cannot pass for whole.
        self._metadata = {file: file.read_bytes() for file in self._folder.rglob("zarr.json")}
        for file in self._metadata:
            file.unlink()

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
            self.write = partial(_write, self.location, name, chunks, layout)
        return self._tree.create_array(
            name,
            shape=shape,
            dtype=str if dtype.kind == "O" else dtype,
            chunks=chunks if main else _chunks(shape, LABEL_ROWS),
            # Floats hardly compress, and trying would take longer than computing them.
            compressors=None if main else "auto",
            chunk_key_encoding={"name": "default", "separator": "/"},
            fill_value=np.nan if dtype.kind == "f" else None,
            dimension_names=dims,
            attributes=dict(attrs),
            config={"write_empty_chunks": True},
        )

    def ranges(self) -> Iterable[range]:
        layout = self.output.layout
        bands = EvenBands.of(layout.split(layout.shape)[0], layout.split(self.array.chunks)[0])
        return whole_bands(range(layout.matrix_shape[0]), bands, bands.largest)

    def finish(self) -> None:
        for file, content in self._metadata.items():
            file.write_bytes(content)
        with warnings.catch_warnings(action="ignore"):  # That version 3 does not define it yet.
            zarr.consolidate_metadata(self._tree.store)
        if self.location.is_remote:
            files = [file for file in self._folder.rglob("*") if file.is_file()]
            # Chunks first, then the arrays' metadata, and the root's last.
            for file in sorted(files, key=lambda one: (one.name == "zarr.json", -len(one.parts))):
                _put(self.location / file.relative_to(self._folder).as_posix(), file.read_bytes())


def _chunks(shape: tuple[int, ...], count: int) -> tuple[int, ...]:
    """Chunks of about `count` items that are runs in C order."""
    return tuple(
        max(1, min(size, count // max(1, prod(shape[axis + 1 :]))))
        for axis, size in enumerate(shape)
    )


def _write(
    location: Location,
    name: str,
    chunks: tuple[int, ...],
    layout: Layout,
    rows: range,
    block: Array,
) -> None:
    with write_errors(location):
        # A worker that does not share the client's disk would write where no one looks.
        if not location.is_remote and not location.exists():
            raise MissingFileError(f"{location}: its draft folder is not there.")
        for box, view in layout.regions(rows, range(block.shape[1]), block):
            _write_chunk(location / name, chunks, box, view)


def _write_chunk(array: Location, shape: tuple[int, ...], box: Box, values: Array) -> None:
    """With no compressor, a chunk is its bytes, which zarr-python would only copy about."""
    key = "/".join(str(side.start // size) for side, size in zip(box, shape, strict=True))
    if values.shape != shape:
        values = np.pad(values, [(0, gap) for gap in np.subtract(shape, values.shape)])
    stored = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
    _put(array / f"c/{key}", stored.reshape(-1).view(np.uint8).data)


def _put(file: Location, content: Any) -> None:
    if not file.is_remote:
        os.makedirs(os.path.dirname(file.path), exist_ok=True)
    file.filesystem.pipe_file(file.path, bytes(content) if file.is_remote else content)
