"""The NetCDF 3 container, through netCDF4-python."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod
from threading import RLock
from typing import Any

import numpy as np

from streampca.arrays import Array, Box, copy_into
from streampca.containers.base import (
    Node,
    Reader,
    StoredArray,
    Tally,
    netcdf_default_fill,
    plain_attribute,
)
from streampca.errors import InputError, require
from streampca.locations import Location

# The NetCDF library is not thread-safe.
NETCDF_LOCK = RLock()


@contextmanager
def open_netcdf3(location: Location) -> Iterator[Node]:
    netcdf = require("netCDF4", f"Reading the NetCDF 3 file {location}")
    if location.is_remote:
        raise InputError(
            f"{location}: a NetCDF 3 file must be local. Download it, or convert it with: "
            "nccopy -k nc4 IN OUT"
        )
    with NETCDF_LOCK, netcdf.Dataset(location.path) as dataset:
        dataset.set_auto_maskandscale(False)
        yield NetCDF3Node(location, "", dataset)


class NetCDF3Node(Node):
    def __init__(self, location: Location, key: str, handle: Any) -> None:
        self.location, self.key, self.handle = location, key, handle
        self.shape = None
        if key:
            self.shape, self.dtype = handle.shape, handle.dtype

    def attribute(self, name: str, default: Any = None) -> Any:
        found = name in self.handle.ncattrs()
        return plain_attribute(self.handle.getncattr(name)) if found else default

    def get(self, key: str) -> Node | None:
        if not (key := key.strip("/")):
            return self
        return NetCDF3Node(self.location, key, self.handle[key]) if key in self.names() else None

    def names(self) -> list[str]:
        return [] if self.key else list(self.handle.variables)

    def read(self, selection: Any = ()) -> Array:
        return np.asarray(self.handle[... if selection == () else selection])

    def stored(self) -> StoredArray:
        _check_length(self.handle.group(), self.location)
        shape = self.handle.shape
        return _Variable(shape, self.dtype, (1,) * len(shape), self.location, self.key)

    @property
    def dims(self) -> tuple[str, ...] | None:
        return self.handle.dimensions

    @property
    def reopen(self) -> Callable[[], AbstractContextManager[Node]]:
        return partial(open_netcdf3, self.location)

    @property
    def implied_fill(self) -> Any:
        return netcdf_default_fill(self.dtype)


def _check_length(dataset: Any, location: Location) -> None:
    """The library reads zeros past the end of a file, so a truncated one must be caught here."""
    variables = dataset.variables
    values = sum(prod(variable.shape) * variable.dtype.itemsize for variable in variables.values())
    # The least that the header can take, by the classic format's grammar.
    header = 32 + sum(8 + len(name) for name in dataset.dimensions) + _attribute_bytes(dataset)
    for name, variable in variables.items():
        header += 28 + len(name) + 4 * variable.ndim + _attribute_bytes(variable)
    with location.open() as file:
        size = file.seek(0, 2)
    if size < header + values:
        raise InputError(
            f"{location}: the file is truncated: it has {size:,} bytes, and its variables need "
            f"{header + values:,}. Copy or write it again."
        )


def _attribute_bytes(holder: Any) -> int:
    values = {name: holder.getncattr(name) for name in holder.ncattrs()}
    return sum(
        12 + len(name) + (len(value) if isinstance(value, str) else np.asarray(value).nbytes)
        for name, value in values.items()
    )


@dataclass(frozen=True, eq=False)
class _Variable(StoredArray):
    location: Location
    key: str

    @contextmanager
    def open(self, tally: Tally) -> Iterator[Reader]:
        def read(box: Box, out: Array) -> None:
            with open_netcdf3(self.location) as root:
                values = root[self.key].read(box)
            copy_into(out, values)

        yield read
