"""Datasets and variables that the user opened with netCDF4-python.

They are read through the user's handle, since no path need lead to what it holds: the dataset
may be in memory, on a server or open for writing.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.sources.input import Input, Reading
from streampca.sources.objects.arrays import NAME
from streampca.sources.objects.stores import read_member
from streampca.storage.containers.base import (
    ALL,
    Node,
    Sliceable,
    StoredArray,
    netcdf_default_fill,
    plain_attribute,
)
from streampca.storage.containers.netcdf3 import NETCDF_LOCK
from streampca.storage.locations import Location


def open_netcdf4(item: Any, reading: Reading) -> Input:
    is_variable = hasattr(item, "shape")
    dataset = item.group() if is_variable else item
    path = f"{dataset.path}/{item.name}" if is_variable else dataset.path
    while dataset.parent is not None:
        dataset = dataset.parent
    with NETCDF_LOCK:
        return read_member(_OpenNode(dataset, "", dataset), path, reading)


class _OpenNode(Node):
    def __init__(self, dataset: Any, key: str, handle: Any) -> None:
        self.location, self.key = Location("", NAME), key
        self.dataset, self.handle = dataset, handle
        self.shape = getattr(handle, "shape", None)
        if self.shape is None:
            self._members = handle.variables | handle.groups
        else:
            self._members, self.dtype = {}, np.dtype(handle.dtype)

    def attribute(self, name: str, default: Any = None) -> Any:
        found = name in self.handle.ncattrs()
        return plain_attribute(getattr(self.handle, name)) if found else default

    def get(self, key: str) -> Node | None:
        name, _, rest = key.strip("/").partition("/")
        if name not in self._members:
            return None if name else self
        return _OpenNode(self.dataset, self.child_key(name), self._members[name]).get(rest)

    def names(self) -> list[str]:
        return list(self._members)

    def read(self, rows: slice = ALL) -> Array:
        return _StoredNumbers(self.handle)[rows if self.shape else ...]

    def stored(self) -> StoredArray:
        shape, chunks = self.shape or (), getattr(self.handle, "chunking", str)()
        chunks = tuple(chunks) if isinstance(chunks, list) else (1,) * len(shape)
        return Sliceable(shape, self.dtype, chunks, _StoredNumbers(self.handle))

    @property
    def dims(self) -> tuple[str, ...] | None:
        return None if self.shape is None else self.handle.dimensions

    @property
    def reopen(self) -> Callable[[], AbstractContextManager[Node]]:
        return lambda: nullcontext(_OpenNode(self.dataset, "", self.dataset))

    @property
    def implied_fill(self) -> Any:
        return netcdf_default_fill(self.dtype)


@dataclass(frozen=True)
class _StoredNumbers:
    """A variable with the library's decoding turned off for each read, and then put back."""

    variable: Any

    def __getitem__(self, index: Any) -> Array:
        variable = self.variable
        with NETCDF_LOCK:
            masks, scales = getattr(variable, "mask", True), getattr(variable, "scale", True)
            variable.set_auto_maskandscale(False)
            try:
                return np.asarray(variable[index])
            finally:
                variable.set_auto_mask(masks)
                variable.set_auto_scale(scales)

    def __reduce__(self) -> tuple[Any, ...]:
        """A handle cannot be sent to a worker, which opens the file for itself."""
        group = self.variable.group()
        return _reopened, (group.filepath(), f"{group.path}/{self.variable.name}")


def _reopened(path: str, key: str) -> _StoredNumbers:
    import netCDF4

    with NETCDF_LOCK:
        return _StoredNumbers(netCDF4.Dataset(path)[key])
