"""HDF5 output: contiguous arrays, with dimension scales for the names of their axes."""

from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from streampca.sources.layout import Layout
from streampca.storage.containers.hdf5 import create_file
from streampca.storage.locations import Location
from streampca.writers.base import Write, raw_write
from streampca.writers.text import GZIP_LEVEL, TEXT_ROWS
from streampca.writers.tree import TreeWriter

# How NetCDF marks an axis that has no coordinate, so that xarray opens the file too.
_BARE_AXIS = "This is a netCDF dimension but not a netCDF variable."


def direct_write(location: Location, dataset: h5py.Dataset, layout: Layout) -> Write:
    """Write a contiguous dataset's bytes past HDF5, whose one lock would hold up the tasks."""
    if dataset.size:
        # HDF5 gives it a place at the first write, and must keep no bytes of it to write later.
        dataset[(-1,) * dataset.ndim] = 0
        dataset.file.flush()
    return raw_write(location, dataset.id.get_offset(), layout, dataset.dtype)


class HDF5Writer(TreeWriter):
    def begin(self) -> None:
        super().begin()
        self.write = direct_write(self.location, self.array, self.output.layout)

    def open(self) -> None:
        self.file = self.handles.enter_context(create_file(self.location.path))
        self.file.attrs["model_id"] = self.output.model.id
        self._dims: dict[str, tuple[str, ...]] = {}

    def create(
        self,
        name: str,
        dims: tuple[str, ...],
        shape: tuple[int, ...],
        dtype: np.dtype,
        attrs: Mapping[str, str],
    ) -> Any:
        if dtype.kind == "S":
            stored = h5py.string_dtype(length=dtype.itemsize)
            options = {"chunks": (TEXT_ROWS,), "compression": GZIP_LEVEL}
        else:
            stored, options = h5py.string_dtype() if dtype.kind == "O" else dtype, {}
        dataset = self.file.create_dataset(name, shape, stored, **options)
        dataset.attrs.update(attrs)
        self._dims[name] = dims
        return dataset

    def finish(self) -> None:
        for dim, size in zip(self.dims, self.output.layout.shape, strict=True):
            if dim in self.file:
                self.file[dim].make_scale(dim)
            else:
                self.file.create_dataset(dim, (size,), np.float32).make_scale(_BARE_AXIS)
        for name, dims in self._dims.items():
            for axis, dim in enumerate(dims if dims != (name,) else ()):
                self.file[name].dims[axis].attach_scale(self.file[dim])
