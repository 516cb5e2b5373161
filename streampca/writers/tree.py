"""The layout that HDF5, NetCDF and Zarr outputs share: named axes, with coordinates beside."""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.sources import times
from streampca.sources.layout import Layout
from streampca.writers import text
from streampca.writers.base import Writer, unused

# So that a name of four-byte characters, with a number after it, is still a legal file name.
_LONGEST_NAME = 60


class TreeWriter(Writer):
    #: Whether text of any length is compressed. If not, repetitive text gets a fixed length.
    compresses_text = False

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
        """An array that takes slices. The type `object` is text, and bytes are repetitive UTF-8."""

    def begin(self) -> None:
        output = self.output
        self._taken = {output.name, "zarr.json"}
        self.dims = tuple(unused(_safe(dim), self._taken) for dim in output.dims)
        self._auxiliary: list[str] = []
        self.open()
        feature_axes = {output.dims[axis]: axis for axis in output.layout.feature_axes}
        for name, coordinate in output.coords.items():
            values, attrs = _storable(coordinate.values, coordinate.attrs)
            axes = [feature_axes[dim] for dim in coordinate.dims]
            self._create_beside(name, axes, values.dtype, attrs)[...] = values
        self.labels = {name: self._create_label(name) for name in output.labels}
        attrs = dict(output.attrs)
        if self._auxiliary:
            attrs["coordinates"] = " ".join(self._auxiliary)
        self.array = self.create(output.name, self.dims, output.layout.shape, output.dtype, attrs)

    def _create_label(self, name: str) -> Any:
        label, axes = self.output.labels[name], self.output.layout.sample_axes
        values, attrs = _storable(label.read(range(0)), label.attrs)
        along = axes if label.axis is None else [axes[label.axis]]
        dtype = values.dtype
        if dtype.kind == "O" and len(axes) == 1 and not self.compresses_text:
            dtype = text.stored_type(label, self.output.layout.matrix_shape[0])
        return self._create_beside(name, along, dtype, attrs)

    def _create_beside(
        self, wanted: str, axes: Sequence[int], dtype: np.dtype, attrs: Mapping[str, str]
    ) -> Any:
        """A coordinate along some axes of the main array."""
        dims = tuple(self.dims[axis] for axis in axes)
        if [self.output.dims[axis] for axis in axes] == [wanted]:
            name = dims[0]
        else:
            name = unused(_safe(wanted), self._taken)
            self._auxiliary.append(name)
        shape = tuple(self.output.layout.shape[axis] for axis in axes)
        return self.create(name, dims, shape, dtype, attrs)

    def write_labels(self, rows: range) -> None:
        shape = self.output.layout.split(self.output.layout.shape)[0]
        for name, array in self.labels.items():
            label = self.output.labels[name]
            values, _ = _storable(label.read(rows), label.attrs)
            if values.dtype == object and array.dtype.kind == "S":
                text.write_fixed(array, rows, values)
                continue
            if label.axis is None:
                only_rows = Layout(shape, tuple(range(len(shape))))
                for box, view in only_rows.regions(rows, range(1), values[:, np.newaxis]):
                    array[box] = view
                continue
            # Each value of an axis is taken from the row where the other axes are at their start.
            indices = np.array(np.unravel_index(rows, shape))
            along = indices[label.axis]
            if len(first := np.flatnonzero(indices.sum(0) == along)):
                array[along[first[0]] : along[first[-1]] + 1] = values[first]


def _safe(name: str) -> str:
    """A user's name, made safe as a key, a file's name and a word in `coordinates`."""
    return re.sub(r"[^\w.-]", "_", name).lstrip("_.-")[:_LONGEST_NAME] or "label"


def _storable(values: Array, attrs: Mapping[str, str]) -> tuple[Array, Mapping[str, str]]:
    return times.encode(values) if values.dtype.kind in "mM" else (values, attrs)
