"""The HDF5 container: h5py for the tree and the metadata."""

import posixpath
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import h5py
import numpy as np

from streampca.arrays import Array, Box, as_slice, box_shape
from streampca.storage.containers.base import (
    ALL,
    Node,
    Padded,
    StoredArray,
    netcdf_default_fill,
    plain_attribute,
    read_padded,
)
from streampca.storage.containers.bounds import check_loadable
from streampca.storage.containers.hdf5_arrays import describe
from streampca.storage.containers.hdf5_companions import sources_of
from streampca.storage.containers.hdf5_files import (
    create_file,
    has_bit_fields,
    is_open_for_writing,
    open_file,
    read_box,
)
from streampca.storage.containers.hdf5_filters import Vetting, load_filters
from streampca.storage.containers.hdf5_records import netcdf_shape
from streampca.storage.locations import Location

__all__ = ["HDF5Node", "create_file", "node_of", "open_file", "open_hdf5"]

# HDF5's own limit on the links that one name may lead through.
_MOST_LINKS = 16


@contextmanager
def open_hdf5(location: Location) -> Iterator[Node]:
    with ExitStack() as stack:
        file = stack.enter_context(open_file(location))
        root = HDF5Node(location, "", file, _Home(location, stack))
        root.is_being_written = is_open_for_writing(file)
        yield root


def node_of(item: h5py.HLObject) -> Node:
    """The root of a file that the user has open, and that no path leads to."""
    location = Location("", "the open HDF5 file")
    return HDF5Node(location, "", item.file, _Home(location, ExitStack()))


@dataclass(frozen=True)
class _Home:
    """The file that holds a node: the root's, unless a link at a URL has led to another."""

    location: Location
    #: Closes the files that links have led to.
    stack: ExitStack
    dimension_lengths: dict[Any, int] = field(default_factory=dict)


def _follow(group: Any, key: str, home: _Home, links: int = 0) -> tuple[Any, _Home]:
    """A member of a file that is read through a file object, or None.

    There, HDF5 would take the same file object for the target of any external link.
    """
    member = group.file if key.startswith("/") else group
    for name in filter(None, key.split("/")):
        if not isinstance(member, h5py.Group) or links > _MOST_LINKS:
            return None, home
        link = member.get(name, getlink=True)
        if isinstance(link, h5py.ExternalLink):
            if not home.location.path:
                return None, home
            home = replace(home, location=_beside(home.location, link.filename))
            try:
                member = home.stack.enter_context(open_file(home.location))
            except FileNotFoundError:
                return None, home
        if isinstance(link, h5py.ExternalLink | h5py.SoftLink):
            member, home = _follow(member, link.path, home, links + 1)
        else:
            member = member.get(name)
    return member, home


def _beside(url: Location, name: str) -> Location:
    """Where a link leads. A path on the writer's machine can only mean a file in this folder."""
    name = posixpath.basename(name) if posixpath.isabs(name) else name
    scheme, _, path = url.path.partition("?")[0].rpartition("://")
    host, _, path = path.partition("/")
    target = posixpath.normpath(posixpath.join("/", posixpath.dirname(path), name))
    return Location.of(f"{scheme}://{host}{target}", url.storage_options)


class HDF5Node(Node):
    def __init__(
        self, location: Location, key: str, handle: Any, home: _Home, above: tuple = ()
    ) -> None:
        self.location, self.key, self.handle, self.above = location, key, handle, (*above, handle)
        self.shape, self._home = None, home
        self._id = h5py.h5o.open(handle.id, b"/") if isinstance(handle, h5py.File) else handle.id
        self._members: dict[str, Node | None] = {}
        if isinstance(handle, h5py.Dataset):
            self.shape, self.dtype = handle.shape or (), handle.dtype
            if self._has_attributes:
                self.shape = netcdf_shape(handle, home.dimension_lengths)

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
        member, home = self._member(key)
        # A link back to a group above would make the tree endless.
        if not isinstance(member, h5py.Group | h5py.Dataset) or member in self.above:
            return None
        return HDF5Node(self.location, self.child_key(key), member, home, self.above)

    def _member(self, key: str) -> tuple[Any, _Home]:
        if self.location.is_remote or (not self.location.path and self._in_file_object):
            return _follow(self.handle, key, self._home)
        try:
            return self.handle.get(key) if key in self.handle else None, self._home
        except RuntimeError:  # Links that lead round in a circle.
            return None, self._home

    @property
    def _in_file_object(self) -> bool:
        return self.handle.file.driver == "fileobj"

    def names(self) -> list[str]:
        return [] if self.shape is not None else self._names

    def unreadable(self) -> dict[str, str]:
        causes = {}
        for name in self.names():
            if self.get(name) is None and self._member(name)[0] is None:
                link = self.handle.get(name, getlink=True)
                parts = [getattr(link, part, None) for part in ("filename", "path")]
                target = ":".join(filter(None, parts))
                causes[name] = (
                    f"it links to {target}, which cannot be opened" if target else "it is damaged"
                )
        return causes

    @cached_property
    def _names(self) -> list[str]:
        return list(self.handle)

    def read(self, rows: slice = ALL) -> Array:
        dataset = self.handle
        if not self.shape:
            return dataset[()]
        check_loadable(dataset, rows, dataset.id.get_storage_size, self)
        sources_of(dataset, self._home.location, str(self))
        span = range(self.shape[0])[rows]
        box = (as_slice(span), *(slice(0, size) for size in self.shape[1:]))
        if self.shape == dataset.shape:
            return self._read_box(box)
        values = np.empty(box_shape(box), self.dtype)
        read_padded(self._read_into, dataset.shape, self._padding, box, values)
        return values

    def _read_box(self, box: Box) -> Array:
        if load_filters(self.handle, self):
            Vetting(self.handle).box(box)
        return read_box(self.handle, box)

    def _read_into(self, box: Box, out: Array) -> None:
        out[...] = self._read_box(box)

    @property
    def _padding(self) -> Any:
        """What NetCDF gives for the records that a variable lacks."""
        fill = self.attribute("_FillValue", netcdf_default_fill(self.dtype))
        return self.handle.fillvalue if fill is None else fill

    def stored(self) -> StoredArray:
        home = self._home.location
        key = self.handle.name if home.is_remote else self.key
        is_companion = home != self.location
        array = describe(self.handle, home, key, (home.path,) * is_companion)
        if self.shape and self.shape != array.shape:
            return Padded.of(array, self.shape, self._padding)
        return array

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
            return lambda: nullcontext(node_of(self.handle))
        return partial(open_hdf5, self.location)

    @property
    def implied_fill(self) -> Any:
        fill = netcdf_default_fill(self.dtype)
        # In plain HDF5, a fill value such as 65535 is a value like any other.
        older = self.dims is not None and fill is not None and self.handle.fillvalue == fill
        return fill if older or "_NCProperties" in self.handle.file.attrs else None
