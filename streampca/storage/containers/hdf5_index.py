"""An HDF5 dataset's index of chunks: which were written, and where they lie."""

from collections.abc import Callable, Iterator
from itertools import islice, product
from math import prod
from typing import Any

import h5py
import numpy as np

from streampca.arrays import Array
from streampca.storage.containers import bounds
from streampca.storage.containers.written import Written, chunk_grid
from streampca.storage.locations import Location

ENTRY_FIELDS = {"offset": "i8", "size": "u4", "mask": "u4"}
# So many entries are held as Python objects at a time.
_BATCH = 2**14


def fill_of(dataset: h5py.Dataset) -> Any:
    """What h5py gives where nothing was written."""
    properties = dataset.id.get_create_plist()
    never = properties.get_fill_time() == h5py.h5d.FILL_TIME_NEVER
    undefined = properties.fill_value_defined() == h5py.h5d.FILL_VALUE_UNDEFINED
    return 0 if never or undefined or dataset.dtype.kind not in "biuf" else dataset.fillvalue


def written_in(dataset: h5py.Dataset) -> Written | None:
    """None if all of it was written, as far as the file says."""
    shape, chunks = dataset.shape, dataset.chunks
    if not chunks:
        unallocated = not (dataset.is_virtual or dataset.external or dataset.id.get_storage_size())
        return Written.of(shape, shape, [], fill_of(dataset)) if unallocated else None
    if (count := dataset.id.get_num_chunks()) >= prod(chunk_grid(shape, chunks)):
        return None
    corners = [np.empty((0, len(shape)), np.int64)]
    if _grows_sideways(dataset):
        corners += islice(_probed_corners(dataset), count)
    else:
        _in_batches(dataset, lambda found: corners.append(np.array([one[0] for one in found])))
    return Written.of(shape, chunks, np.vstack(corners) // chunks, fill_of(dataset))


def _grows_sideways(dataset: h5py.Dataset) -> bool:
    """For these, in the format of HDF5 1.10 and later, `chunk_iter` gives the wrong corners."""
    return dataset.maxshape.count(None) == 1 and dataset.maxshape[0] is not None


def _probed_corners(dataset: h5py.Dataset) -> Iterator[Any]:
    for corner in product(*map(range, [0] * dataset.ndim, dataset.shape, dataset.chunks)):
        try:
            dataset.id.read_direct_chunk(corner, out=bytearray(1))
        except ValueError:  # It is there, and too large for that one byte: so nothing is read.
            pass
        except (RuntimeError, OSError):
            continue
        yield corner


def _in_batches(dataset: h5py.Dataset, take: Callable[[list[Any]], None]) -> None:
    found: list[Any] = []

    def visit(chunk: Any) -> None:
        found.append(chunk)
        if len(found) == _BATCH:
            take(found)
            found.clear()

    dataset.id.chunk_iter(visit)
    if found:
        take(found)


def has_plain_index(dataset: h5py.Dataset) -> bool:
    """Whether `chunk_iter` can be believed. A header of version 1 marks the oldest format."""
    return not _grows_sideways(dataset) or h5py.h5o.get_info(dataset.id).hdr.version == 1


def chunk_table(dataset: h5py.Dataset, location: Location) -> Array | None:
    """Where each chunk lies; an absent one has size 0. None if the library disagrees."""
    table = np.zeros(chunk_grid(dataset.shape, dataset.chunks), list(ENTRY_FIELDS.items()))
    samples: list[Any] = []
    strays = []

    def enter(found: list[Any]) -> None:
        corners, masks, offsets, sizes = map(np.array, zip(*found, strict=True))
        bounds.check_size(sizes.max(), bounds.most_bytes(dataset.chunks, dataset.dtype))
        if (corners >= dataset.shape).any():
            strays.append(corners)
            return
        where = tuple((corners // dataset.chunks).T)
        table["offset"][where], table["size"][where], table["mask"][where] = offsets, sizes, masks
        samples[:] = found[len(found) // 2], found[-1]

    _in_batches(dataset, enter)
    if strays:
        return None
    user_block = dataset.file.userblock_size
    if not user_block and not _grows_sideways(dataset):
        return table
    # Older HDF5 libraries leave the user block out of a chunk's address.
    for shift in (0, user_block):
        if all(_lies_at(chunk, shift, dataset, location) for chunk in samples):
            table["offset"] += shift
            return table
    return None


def _lies_at(chunk: Any, shift: int, dataset: h5py.Dataset, location: Location) -> bool:
    try:
        expected = dataset.id.read_direct_chunk(chunk.chunk_offset)[1]
    except (RuntimeError, OSError):
        return False
    with location.open() as file:
        file.seek(chunk.byte_offset + shift)
        return file.read(chunk.size) == expected
