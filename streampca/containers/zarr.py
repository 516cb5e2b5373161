"""The Zarr container: zarr-python for the tree and the metadata."""

import base64
import posixpath
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import fsspec
import numpy as np
import zarr

from streampca.arrays import Array
from streampca.containers.base import ALL, Node, StoredArray
from streampca.containers.bounds import check_loadable
from streampca.containers.zarr_guard import Guard, refuse_pickles
from streampca.errors import InputError
from streampca.locations import Location

METADATA_FILES = ("zarr.json", ".zgroup", ".zarray")


@contextmanager
def open_zarr(location: Location, zipped: bool = False) -> Iterator[Node]:
    folder = ""
    store: Any
    if zipped and location.is_remote:
        raise InputError(f"{location}: a zipped Zarr store must be local. Download or unzip it.")
    if zipped:
        folder, store = _store_folder(location), zarr.storage.ZipStore(location.path, mode="r")
    else:
        store = store_at(location, read_only=True)
    try:
        # Consolidated metadata goes stale, and one unknown type in it blocks the whole group.
        root = zarr.open(store, path=folder, mode="r", use_consolidated=False)
        yield ZarrNode(location, "", root, zipped)
    finally:
        store.close()


def store_at(location: Location, read_only: bool) -> Any:
    if location.is_remote:
        options = dict(location.storage_options or {})
        return zarr.storage.FsspecStore.from_url(location.path, options, read_only=read_only)
    return zarr.storage.LocalStore(location.path, read_only=read_only)


def _store_folder(location: Location) -> str:
    """Zipping a store often nests it in a folder."""
    with zipfile.ZipFile(location.path) as archive:
        names = [name for name in archive.namelist() if posixpath.basename(name) in METADATA_FILES]
    if not names:
        raise InputError(
            f"{location}: this zip holds no Zarr store. If it is a NumPy .npz, unzip it and give "
            "the .npy file inside."
        )
    return posixpath.dirname(min(names, key=lambda name: name.count("/")))


class ZarrNode(Node):
    def __init__(
        self, location: Location, key: str, handle: Any, zipped: bool, root: Node | None = None
    ) -> None:
        """A location with no path stands for a store that the user opened."""
        self.root = root or self
        self.location, self.key, self.handle, self.zipped = location, key, handle, zipped
        self.shape = None
        if isinstance(handle, zarr.Array):
            self.shape, self.dtype = handle.shape, handle.dtype

    def attribute(self, name: str, default: Any = None) -> Any:
        value = self.handle.attrs.get(name, default)
        if name == "_FillValue" and isinstance(value, str) and self.dtype.kind == "f":
            # JSON has no NaN, so xarray writes the bytes of a float64 in base64.
            with suppress(ValueError):
                return float(value)
            return np.frombuffer(base64.b64decode(value), "<f8")[0]
        return value

    def get(self, key: str) -> Node | None:
        if self.shape is not None or not (key := key.strip("/")):
            return None if key else self
        member = self.handle.get(key)
        if member is None:
            return None
        return ZarrNode(self.location, self.child_key(key), member, self.zipped, self.root)

    def names(self) -> list[str]:
        if self.shape is not None:
            return []
        if not self.location.path:  # The user's own store.
            return sorted(self.handle)
        # Listed here, since zarr-python's own listing fails on one member that it cannot open.
        if self.zipped:
            files, folder = fsspec.filesystem("zip", fo=self.location.path), self.handle.path
        else:
            files, folder = self.location.filesystem, (self.location / self.handle.path).path
        members = [entry for entry in files.ls(folder, detail=True) if entry["type"] == "directory"]
        return sorted({posixpath.basename(entry["name"].rstrip("/")) for entry in members})

    def children(self) -> Iterator[Node]:
        for name in self.names():
            # A member of a type that zarr-python does not know must not hide the others.
            with suppress(ValueError, TypeError), warnings.catch_warnings(action="ignore"):
                if (node := self.get(name)) is not None:
                    yield node

    def unreadable(self) -> dict[str, str]:
        causes = {}
        for name in self.names():
            try:
                with warnings.catch_warnings(action="ignore"):
                    self.get(name)
            except (ValueError, TypeError) as error:
                causes[name] = f"zarr cannot open it: {error}"
        return causes

    def read(self, rows: slice = ALL) -> Array:
        refuse_pickles(self.handle, self)
        check_loadable(self.handle, rows, self.handle.nbytes_stored, self)
        return np.asarray(Guard(self.handle).array[rows if self.shape else ()])

    def stored(self) -> StoredArray:
        from streampca.containers.zarr_arrays import describe

        refuse_pickles(self.handle, self)
        return describe(self.handle, self.location if self.location.path else None, self.zipped)

    @property
    def dims(self) -> tuple[str, ...] | None:
        names = getattr(self.handle.metadata, "dimension_names", None)
        names = names or self.attribute("_ARRAY_DIMENSIONS")
        return tuple(names) if names and all(names) else None

    @property
    def reopen(self) -> Callable[[], AbstractContextManager[Node]]:
        if not self.location.path:
            return partial(_already_open, self.root)
        return partial(open_zarr, self.location, self.zipped)

    @property
    def implied_fill(self) -> Any:
        # Only in version 2, and only where xarray wrote it, is the fill value a mask.
        from_xarray = self.handle.metadata.zarr_format == 2 and self.dims is not None
        return self.handle.metadata.fill_value if from_xarray else None


def _already_open(root: Node) -> AbstractContextManager[Node]:
    return nullcontext(root)
