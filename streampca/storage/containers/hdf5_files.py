"""Opening and creating HDF5 files, and reading a box through h5py."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import h5py
import numpy as np

from streampca.arrays import MIB, Array, Box, box_shape
from streampca.storage.locations import Location
from streampca.storage.neighbours import NO_LOCKS


@contextmanager
def open_file(location: Location) -> Iterator[h5py.File]:
    """Open for reading, and close for certain: a remote handle left to the collector can hang."""
    with ExitStack() as stack:
        if location.is_remote:
            remote = location.filesystem.open(
                location.path, block_size=MIB, cache_type="blockcache"
            )
            file = _open(stack.enter_context(remote))
        else:
            file = _open(location.path)
        stack.enter_context(file)
        if is_open_for_writing(file):
            _flush(file)
        yield file


def is_open_for_writing(file: h5py.File) -> bool:
    """Whether this process has it open for writing too."""
    return bool(file.id.get_intent() & h5py.h5f.ACC_RDWR)


def _flush(file: h5py.File) -> None:
    # Flushing the file alone leaves out the chunks that another handle's datasets have cached.
    for dataset in h5py.h5f.get_obj_ids(file.id, h5py.h5f.OBJ_DATASET):
        dataset.flush()
    file.flush()


def _open(file: Any, **options: bool) -> h5py.File:
    try:
        return h5py.File(file, "r", **options)
    except OSError as error:
        if "locking" not in options and (error.errno in NO_LOCKS or "locking flag" in str(error)):
            return _open(file, **options, locking=False)
        # A file with a single writer and many readers opens only for one who asks to be a reader.
        flagged = "already open for write" in str(error) or "SWMR" in str(error)
        if "swmr" not in options and flagged:
            return _open(file, **options, swmr=True)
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


def read_box(dataset: h5py.Dataset, box: Box) -> Array:
    if not has_bit_fields(stored := dataset.id.get_type()):
        return dataset[box]
    values, space = np.zeros(box_shape(box), dataset.dtype), dataset.id.get_space()
    if values.size:
        space.select_hyperslab(tuple(side.start for side in box), values.shape)
        dataset.id.read(h5py.h5s.create_simple(values.shape), space, values, stored)
    return values


def has_bit_fields(kind: Any) -> bool:
    """PyTables stores booleans so. HDF5 cannot convert them, and their bytes need no converting."""
    # NumPy's array must have room for the bytes as they are stored, and hold no pointers.
    fits = not kind.dtype.hasobject and kind.dtype.itemsize == kind.get_size()
    return fits and kind.detect_class(h5py.h5t.BITFIELD)
