"""Arrays and groups that the user opened with h5py or Zarr, read as part of their whole file."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from streampca.sources.conventions import read_tree
from streampca.sources.files import open_file
from streampca.sources.input import Input, Reading
from streampca.sources.objects.arrays import NAME
from streampca.storage.containers.base import Node
from streampca.storage.containers.hdf5 import node_of
from streampca.storage.locations import Location, read_errors


def open_h5py(item: Any, reading: Reading) -> Input:
    if _is_at_its_path(item.file):
        return open_file(Location.of(item.file.filename), _keyed(item.name, reading))
    return read_member(node_of(item), item.name, reading)


def _is_at_its_path(file: Any) -> bool:
    """Since it was opened, it may have been replaced, or the working folder may have changed."""
    if file.driver not in ("sec2", "windows") or not os.path.exists(file.filename):
        return False
    return os.path.samestat(os.fstat(file.id.get_vfd_handle()), os.stat(file.filename))


def open_zarr(item: Any, reading: Reading) -> Input:
    import zarr

    from streampca.storage.containers.zarr import ZarrNode

    store = item.store
    if type(store) is zarr.storage.LocalStore:
        if any((store.root / name).exists() for name in ("zarr.json", ".zgroup")):
            return open_file(Location.of(store.root), _keyed(item.path, reading))
        return open_file(Location.of(store.root / item.path), reading)
    root, path = item, ""
    if item.path:
        with suppress(FileNotFoundError):  # A store need not have a group at its root.
            root, path = zarr.open_group(store, mode="r" if store.read_only else "r+"), item.path
    return read_member(ZarrNode(Location("", NAME), "", root, zipped=False), path, reading)


def read_member(root: Node, path: str, reading: Reading) -> Input:
    """The input at a path in an open container that has no location."""
    with read_errors(root):
        return read_tree(root, _keyed(path, reading))[0]


def _keyed(path: str, reading: Reading) -> Reading:
    """The user's key counts from the item that was given, and a file's from its root."""
    return replace(reading, key=f"{path}/{reading.key or ''}".strip("/") or None)
