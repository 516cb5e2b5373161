"""The NetCDF 3 container, through netCDF4-python."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress
from math import prod
from threading import RLock
from typing import IO, Any

import numpy as np

from streampca.arrays import Array, Box, copy_into
from streampca.errors import InputError, require
from streampca.storage.containers.base import (
    ALL,
    Node,
    Reader,
    StoredArray,
    netcdf_default_fill,
    plain_attribute,
)
from streampca.storage.locations import Location

# The NetCDF library is not thread-safe.
NETCDF_LOCK = RLock()
# The size of each type, by its number in a header.
_TYPE_BYTES = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), start=1))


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
    variables = list(dataset.variables.values())
    with open(location.path, "rb") as file:
        starts, size = _Header(file).variable_starts(), file.seek(0, 2)
    in_records = [bool(one.ndim) and one.get_dims()[0].isunlimited() for one in variables]
    slabs = [
        prod(one.shape[is_record:]) * one.dtype.itemsize
        for one, is_record in zip(variables, in_records, strict=True)
    ]
    record = list(compress(slabs, in_records))
    # Each variable is padded in each record, unless it is alone there.
    record_bytes = sum(map(_padded, record) if len(record) > 1 else record)
    ends = [
        start + slab + ((len(one) - 1) * record_bytes if is_record else 0)
        for one, start, slab, is_record in zip(variables, starts, slabs, in_records, strict=True)
        if prod(one.shape)
    ]
    if size < max(ends, default=0):
        raise InputError(
            f"{location}: the file is truncated: it has {size:,} bytes, and its variables need "
            f"{max(ends):,}. Copy or write it again."
        )


def _padded(size: int) -> int:
    return size + -size % 4


class _Header:
    """Walks the classic format's header for what the library does not tell: where values begin."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, version = file, file.read(4)[3]
        self.count_bytes, self.address_bytes = (
            (8 if version == 5 else 4),
            (4 if version == 1 else 8),
        )

    def variable_starts(self) -> list[int]:
        self._count()  # The records.
        for _dimension in self._list():
            self._skip(self._count())  # Its name.
            self._count()  # Its length.
        self._skip_attributes()
        starts = []
        for _variable in self._list():
            self._skip(self._count())  # Its name.
            self._skip(self._count() * self.count_bytes)  # Its dimensions.
            self._skip_attributes()
            self._skip(4 + self.count_bytes)  # Its type and size.
            starts.append(self._number(self.address_bytes))
        return starts

    def _skip_attributes(self) -> None:
        for _attribute in self._list():
            self._skip(self._count())  # Its name.
            self._skip(_TYPE_BYTES[self._number(4)] * self._count())

    def _list(self) -> range:
        self._skip(4)  # A tag that says what is listed.
        return range(self._count())

    def _count(self) -> int:
        return self._number(self.count_bytes)

    def _number(self, size: int) -> int:
        if len(data := self.file.read(size)) < size:
            raise EOFError("the file ends inside its header")
        return int.from_bytes(data, "big")

    def _skip(self, size: int) -> None:
        self.file.seek(_padded(size), 1)


@dataclass(frozen=True, eq=False)
class _Variable(StoredArray):
    location: Location
    key: str

    @contextmanager
    def open(self) -> Iterator[Reader]:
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
