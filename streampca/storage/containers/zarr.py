"""The Zarr container: zarr-python for the tree and the metadata.

zarr is slow to import, so this module imports it only when a store is opened.
"""

import base64
import posixpath
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any
from urllib.parse import parse_qsl

import numpy as np

from streampca.arrays import Array
from streampca.errors import InputError
from streampca.storage.containers.base import ALL, Node, StoredArray
from streampca.storage.containers.bounds import check_loadable
from streampca.storage.locations import ZARR_METADATA, Location, query_of

__all__ = ["ZarrNode", "open_zarr", "store_at"]


@contextmanager
def open_zarr(location: Location, zipped: bool = False) -> Iterator[Node]:
    import zarr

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
    from zarr.storage import FsspecStore, LocalStore

    from streampca.storage.containers.zarr_web import WebStore

    if not location.is_remote:
        return LocalStore(location.path, read_only=read_only)
    kind = WebStore if _is_on_web(location) else FsspecStore
    url, options = location.url, dict(location.storage_options or {})
    if kind is WebStore and (query := query_of(url)):
        # Zarr puts each key at the end of the URL, and the query belongs after the key.
        url, options["params"] = url.removesuffix(query), parse_qsl(query[1:], True)
    return kind.from_url(url, options, read_only=read_only)


def _is_on_web(location: Location) -> bool:
    return location.path.rpartition("::")[2].startswith(("http://", "https://"))


def _store_folder(location: Location) -> str:
    """Zipping a store often nests it in a folder."""
    with zipfile.ZipFile(location.path) as archive:
        names = [name for name in archive.namelist() if posixpath.basename(name) in ZARR_METADATA]
    if not names:
        raise InputError(
            f"{location}: this zip holds no Zarr store. If it is a NumPy .npz, unzip it and give "
            "the .npy file inside."
        )
    return posixpath.dirname(min(names, key=lambda name: name.count("/")))


class ZarrNode(Node):
    def __init__(
        self,
        location: Location,
        key: str,
        handle: Any,
        zipped: bool,
        root: "ZarrNode | None" = None,
    ) -> None:
        """A location with no path stands for a store that the user opened."""
        self.root: ZarrNode = root or self
        self.location, self.key, self.handle, self.zipped = location, key, handle, zipped
        self.shape = None
        if hasattr(handle, "shape"):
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
        return [] if self.shape is not None else self._names

    @cached_property
    def _names(self) -> list[str]:
        import fsspec

        from streampca.storage.containers.zarr_web import folder_page

        if not self.location.path:  # The user's own store.
            return sorted(self.handle)
        # Listed here, since zarr-python's own listing fails on one member that it cannot open.
        folder, names = self.location / self.handle.path, set()
        if self.zipped:
            entries = fsspec.filesystem("zip", fo=self.location.path).ls(self.handle.path, True)
        elif _is_on_web(self.location):
            entries = folder_page(folder)
            keys = map(posixpath.split, self.root._consolidated_keys)
            names = {name for group, name in keys if group == self.key and name}
        else:
            entries = folder.filesystem.ls(folder.path, detail=True)
        folders = (
            entry for entry in entries if entry["type"] == "directory" or entry.get("islink")
        )
        return sorted(names | {posixpath.basename(entry["name"].rstrip("/")) for entry in folders})

    @cached_property
    def _consolidated_keys(self) -> list[str]:
        from streampca.storage.containers.zarr_web import consolidated_keys

        return consolidated_keys(self.location, self.handle.metadata.zarr_format)

    def children(self) -> Iterator[Node]:
        for name in self.names():
            # A member of a type that zarr-python does not know must not hide the others.
            with suppress(ValueError, TypeError), warnings.catch_warnings(action="ignore"):
                if (node := self.get(name)) is not None:
                    yield node

    def unreadable(self) -> dict[str, str]:
        causes = {}
        if (
            self is self.root
            and self.shape is None
            and _is_on_web(self.location)
            and not self._names
        ):
            causes["*"] = "the server lists no folders and the store has no consolidated metadata"
        for name in self.names():
            try:
                with warnings.catch_warnings(action="ignore"):
                    self.get(name)
            except (ValueError, TypeError) as error:
                causes[name] = f"zarr cannot open it: {error}"
        return causes

    def read(self, rows: slice = ALL) -> Array:
        from streampca.storage.containers.zarr_guard import Guard, refuse_pickles

        refuse_pickles(self.handle, self)
        check_loadable(self.handle, rows, self._stored_bytes, self)
        return np.asarray(Guard(self.handle).array[rows if self.shape else ()])

    def _stored_bytes(self) -> int:
        if self.handle.store.supports_listing:
            return self.handle.nbytes_stored()
        # With no listing, the first chunk stands for all.
        first = self.handle.metadata.encode_chunk_key((0,) * self.handle.ndim)
        file = self.location / self.child_key(first)
        return file.filesystem.size(file.path) * self.handle.nchunks if self.location.path else 0

    def stored(self) -> StoredArray:
        from streampca.storage.containers.zarr_arrays import describe
        from streampca.storage.containers.zarr_guard import refuse_pickles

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
