"""The layout that HDF5, NetCDF and Zarr outputs share: named axes, with coordinates beside."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.sources import times
from streampca.sources.labels import Coordinate
from streampca.sources.layout import Layout
from streampca.writers.base import Writer, write_regions


class TreeWriter(Writer):
    @abstractmethod
    def open(self) -> None: ...

    @abstractmethod
    def create(
        self,
        name: str,
        dims: tuple[str, ...],
        shape: tuple[int, ...],
        dtype: np.dtype,
        attrs: Mapping[str, str],
    ) -> Any:
        """An array that takes slices. The type `object` is text."""

    def begin(self) -> None:
        output = self.output
        self.open()
        self._sample_dims, _ = output.layout.split(output.dims)
        self._sample_shape, _ = output.layout.split(output.layout.shape)
        self._names: list[str] = []
        for name, coordinate in self._column_coordinates().items():
            values, attrs = _storable(coordinate.values, coordinate.attrs)
            self.create(
                self._free(name, coordinate.dims),
                coordinate.dims,
                values.shape,
                values.dtype,
                attrs,
            )[...] = values
        self._labels = {}
        for name, label in output.labels.items():
            values, attrs = _storable(label.read(range(0)), label.attrs)
            axes = slice(None) if label.axis is None else slice(label.axis, label.axis + 1)
            dims, shape = self._sample_dims[axes], self._sample_shape[axes]
            self._labels[name] = self.create(
                self._free(name, dims), dims, shape, values.dtype, attrs
            )
        auxiliary = [name for name in self._names if name not in output.dims]
        attrs = {**output.attrs, **({"coordinates": " ".join(auxiliary)} if auxiliary else {})}
        self.array = self.create(output.name, output.dims, output.layout.shape, output.dtype, attrs)

    def _column_coordinates(self) -> Mapping[str, Coordinate]:
        output, features = self.output, self.output.model.recipe.features
        dims = output.layout.split(output.dims)[1]
        if output.name == "scores":
            return {dims[0]: Coordinate(dims, np.arange(1, output.layout.shape[1] + 1))}
        if output.name == "outliers" or (features.names is not None and not features.coords):
            return {dims[0]: Coordinate(dims, np.array(output.column_names, object))}
        return features.coords

    def _free(self, wanted: str, dims: tuple[str, ...]) -> str:
        """A user's name, made safe as a key and as a word in the `coordinates` attribute."""
        name = (
            wanted
            if (wanted,) == dims
            else re.sub(r"^[\W_]+|[^\w.-]", "_", wanted).lstrip("_") or "label"
        )
        while name in (*self._names, self.output.name, "zarr.json") or (
            name in self.output.dims and (name,) != dims
        ):
            name += "_"
        self._names.append(name)
        return name

    def write(self, rows: range, block: Array) -> None:
        write_regions(self.array, self.output.layout, rows, block)

    def write_labels(self, rows: range) -> None:
        shape = self._sample_shape
        for name, array in self._labels.items():
            label = self.output.labels[name]
            values, _ = _storable(label.read(rows), label.attrs)
            if label.axis is None:
                write_regions(
                    array, Layout(shape, tuple(range(len(shape)))), rows, values[:, np.newaxis]
                )
                continue
            # Each value of an axis is taken from the row where the other axes are at their start.
            indices = np.array(np.unravel_index(rows, shape))
            if len(first := np.flatnonzero(indices.sum(0) == indices[label.axis])):
                array[indices[label.axis, first[0]] : indices[label.axis, first[-1]] + 1] = values[
                    first
                ]


def _storable(values: Array, attrs: Mapping[str, str]) -> tuple[Array, Mapping[str, str]]:
    if values.dtype.kind in "mM":
        return times.encode(values)
    return values, attrs
