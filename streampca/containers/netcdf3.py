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
    ALL,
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
    if location.is_remote:
        raise InputError(
            f"{location}: a NetCDF 3 file must be local. Download it, or convert it with: "
            "nccopy -k nc4 IN OUT"
        )
    with NETCDF_LOCK, _open_dataset(location) as dataset:
        _check_length(dataset, location)
        yield NetCDF3Node(location, "", dataset)


def _open_dataset(location: Location) -> Any:
    dataset = require("netCDF4", f"Reading the NetCDF 3 file {location}").Dataset(location.path)
    dataset.set_auto_maskandscale(False)
    return dataset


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

    def read(self, rows: slice = ALL) -> Array:
        return np.asarray(self.handle[rows if self.shape else ...])

    def stored(self) -> StoredArray:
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
    # The least that the file can take, by the classic format's grammar.
    version = {"NETCDF3_CLASSIC": 1, "NETCDF3_64BIT_OFFSET": 2}.get(dataset.data_model, 5)
    count, address = (8 if version == 5 else 4), (4 if version == 1 else 8)
    header = 12 + 3 * count + _attribute_bytes(dataset, count)
    header += sum(2 * count + _padded(len(name)) for name in dataset.dimensions)
    for name, variable in variables.items():
        header += 4 + address + (3 + variable.ndim) * count + _padded(len(name))
        header += _attribute_bytes(variable, count)
    values = _value_bytes(list(variables.values()))
    with location.open() as file:
        size = file.seek(0, 2)
    if size < header + values:
        raise InputError(
            f"{location}: the file is truncated: it has {size:,} bytes, and its variables need "
            f"{header + values:,}. Copy or write it again."
        )


def _padded(size: int) -> int:
    return size + -size % 4


def _attribute_bytes(holder: Any, count: int) -> int:
    values = {name: holder.getncattr(name) for name in holder.ncattrs()}
    sizes = (len(one) if isinstance(one, str | bytes) else one.nbytes for one in values.values())
    texts = sum(map(_padded, (*map(len, values), *sizes)))
    return 4 + count + len(values) * (4 + 2 * count) + texts


def _value_bytes(variables: list[Any]) -> int:
    """Each variable is padded, in each record if it has records; but a lone one's are not."""
    records = [one for one in variables if one.ndim and one.get_dims()[0].isunlimited()]
    total = 0
    for one in variables:
        if len(records) > 1 and any(one is other for other in records):
            total += len(one) * _padded(prod(one.shape[1:]) * one.dtype.itemsize)
        else:
            total += prod(one.shape) * one.dtype.itemsize
    return total


@dataclass(frozen=True, eq=False)
class _Variable(StoredArray):
    location: Location
    key: str

    @contextmanager
    def open(self, tally: Tally) -> Iterator[Reader]:
        # The lock is taken for each call, so that other threads decode while this one reads.
        with NETCDF_LOCK:
            dataset = _open_dataset(self.location)

        def read(box: Box, out: Array) -> None:
            with NETCDF_LOCK:
                values = dataset[self.key][box]
            copy_into(out, values)

        try:
            yield read
        finally:
            with NETCDF_LOCK:
                dataset.close()
