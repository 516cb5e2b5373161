"""The HDF5 container: h5py for the tree and the metadata."""

import errno
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import h5py
import numpy as np

from streampca.arrays import MIB, Array, Box, as_slice, box_shape
from streampca.containers.base import (
    ALL,
    Node,
    Sliceable,
    StoredArray,
    netcdf_default_fill,
    plain_attribute,
)
from streampca.containers.bounds import check_loadable
from streampca.containers.hdf5_filters import Vetting, load_filters
from streampca.locations import Location

# What cluster file systems answer when they have no locks; 524 is Linux's own ENOTSUPP.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)


@contextmanager
def open_file(location: Location) -> Iterator[h5py.File]:
    """Open for reading, and close for certain: a remote handle left to the collector can hang."""
    with ExitStack() as stack:
        if location.is_remote:
            remote = location.filesystem.open(
                location.path, block_size=MIB, cache_type="blockcache"
            )
            file = h5py.File(stack.enter_context(remote), "r")
        else:
            file = _open_local(location.path)
        stack.enter_context(file)
        if file.mode != "r":  # This process has it open for writing too.
            _flush(file)
        yield file


def _flush(file: h5py.File) -> None:
    # Flushing the file alone leaves out the chunks that another handle's datasets have cached.
    for dataset in h5py.h5f.get_obj_ids(file.id, h5py.h5f.OBJ_DATASET):
        dataset.flush()
    file.flush()


def _open_local(path: str) -> h5py.File:
    try:
        return h5py.File(path, "r")
    except OSError as error:
        if error.errno in _NO_LOCKS or "locking flag" in str(error):
            return h5py.File(path, "r", locking=False)
        raise


@contextmanager
def create_file(path: str, mode: str = "w") -> Iterator[h5py.File]:
    """A new file in a format that any HDF5 since 1.8 reads; with "r+", one to be filled in."""
    with open(path, f"{mode[0]}+b", buffering=0) as raw:
        guarded = _GuardedFile(raw)
        with h5py.File(guarded, mode, libver=("v108", "v108")) as file:
            yield file
        guarded.check()


class _GuardedFile:
    """Keeps a failed write from HDF5, which cannot close such a file and may crash at exit."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw
        self._error: OSError | None = None

    def write(self, data: Any) -> None:
        rest = memoryview(data).cast("B")
        try:
            while rest and not self._error:
                rest = rest[self._raw.write(rest) :]
        except OSError as error:
            self._error = error

    def truncate(self, size: int) -> None:
        try:
            self._raw.truncate(size)
        except OSError as error:
            self._error = self._error or error

    def check(self) -> None:
        if self._error:
            raise self._error

    def __getattr__(self, name: str) -> Any:
        return getattr(self._raw, name)


@contextmanager
def open_hdf5(location: Location) -> Iterator[Node]:
    with open_file(location) as file:
        root = HDF5Node(location, "", file)
        root.is_being_written = file.mode != "r"
        yield root


def node_of(item: h5py.HLObject) -> Node:
    """The root of a file that the user has open, and that no path leads to."""
    return HDF5Node(Location("", "the open HDF5 file"), "", item.file)


class HDF5Node(Node):
    def __init__(self, location: Location, key: str, handle: Any, above: tuple = ()) -> None:
        self.location, self.key, self.handle, self.above = location, key, handle, (*above, handle)
        self.shape = None
        self._id = h5py.h5o.open(handle.id, b"/") if isinstance(handle, h5py.File) else handle.id
        self._members: dict[str, Node | None] = {}
        if isinstance(handle, h5py.Dataset):
            self.shape, self.dtype = handle.shape or (), handle.dtype

    def attribute(self, name: str, default: Any = None) -> Any:
        if not self._has_attribute(name):
            return default
        stored = self.handle.attrs.get_id(name)
        if stored.shape == () and has_bit_fields(stored.get_type()):
            stored.read(value := np.empty((), stored.dtype), stored.get_type())
        else:
            value = self.handle.attrs[name]
        return default if isinstance(value, h5py.Empty) else plain_attribute(value)

    def get(self, key: str) -> Node | None:
        if self.shape is not None or not (key := key.strip("/")):
            return None if key else self
        if key not in self._members:
            self._members[key] = self._open(key)
        return self._members[key]

    def _has_attribute(self, name: str) -> bool:
        return self._has_attributes and h5py.h5a.exists(self._id, name.encode())

    @cached_property
    def _has_attributes(self) -> bool:
        return bool(h5py.h5a.get_num_attrs(self._id))

    def _open(self, key: str) -> Node | None:
        member = self.handle.get(key) if key in self.handle else None
        # A link back to a group above would make the tree endless.
        if not isinstance(member, h5py.Group | h5py.Dataset) or member in self.above:
            return None
        return HDF5Node(self.location, self.child_key(key), member, self.above)

    def names(self) -> list[str]:
        return [] if self.shape is not None else self._names

    def unreadable(self) -> dict[str, str]:
        links = {name: self.handle.get(name, getlink=True) for name in self.names()}
        return {
            name: f"it links to {getattr(link, 'filename', '')}:{link.path}, which cannot be opened"
            for name, link in links.items()
            if not isinstance(link, h5py.HardLink) and self.handle.get(name) is None
        }

    @cached_property
    def _names(self) -> list[str]:
        return list(self.handle)

    def read(self, rows: slice = ALL) -> Array:
        dataset = self.handle
        if not dataset.shape:
            return dataset[()]
        check_loadable(dataset, rows, dataset.id.get_storage_size, self)
        span = range(len(dataset))[rows]
        box = (as_slice(span), *(slice(0, size) for size in dataset.shape[1:]))
        if load_filters(dataset, self):
            Vetting(dataset).box(box)
        return read_box(dataset, box)

    def stored(self) -> StoredArray:
        from streampca.containers.hdf5_arrays import describe

        if not self.location.path:
            return Sliceable.of(self.handle)
        return describe(self.handle, self.location, self.key)

    @property
    def dims(self) -> tuple[str, ...] | None:
        if self.attribute("CLASS") == "DIMENSION_SCALE" and len(self.shape or ()) == 1:
            return (self.key.rpartition("/")[2],)
        if not self._has_attribute("DIMENSION_LIST"):
            return None
        return tuple(
            scales[0].name.rpartition("/")[2] if len(scales) else f"dim_{axis}"
            for axis, scales in enumerate(self.handle.dims)
        )

    @property
    def reopen(self) -> Callable[[], AbstractContextManager[Node]]:
        if not self.location.path:
            return partial(nullcontext, node_of(self.handle))
        return partial(open_hdf5, self.location)

    @property
    def implied_fill(self) -> Any:
        fill = netcdf_default_fill(self.dtype)
        # In plain HDF5, a fill value such as 65535 is a value like any other.
        older = self.dims is not None and fill is not None and self.handle.fillvalue == fill
        return fill if older or "_NCProperties" in self.handle.file.attrs else None


def read_box(dataset: h5py.Dataset, box: Box) -> Array:
    if not has_bit_fields(stored := dataset.id.get_type()):
        return dataset[box]
    values, space = np.empty(box_shape(box), dataset.dtype), dataset.id.get_space()
    if values.size:
        space.select_hyperslab(tuple(side.start for side in box), values.shape)
        dataset.id.read(h5py.h5s.create_simple(values.shape), space, values, stored)
    return values


def has_bit_fields(kind: Any) -> bool:
    """PyTables stores booleans so. HDF5 cannot convert them, and their bytes need no converting."""
    # NumPy's array must have room for the bytes as they are stored, and hold no pointers.
    fits = not kind.dtype.hasobject and kind.dtype.itemsize == kind.get_size()
    return fits and kind.detect_class(h5py.h5t.BITFIELD)
