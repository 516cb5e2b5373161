"""Arrays that lie in a file as plain bytes in C order: contiguous HDF5, and `.npy`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import IO, Any

import numpy as np

from streampca.arrays import MIB, Array, Box, box_shape, copy_into
from streampca.errors import InputError
from streampca.storage.containers.base import Reader, Reversed, StoredArray
from streampca.storage.locations import Location

# Version 3 differs from 2 only in how it spells the field names of records.
_NPY_HEADERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
    (3, 0): np.lib.format.read_array_header_2_0,
}


@dataclass(frozen=True, eq=False)
class RawArray(StoredArray):
    location: Location
    offset: int

    @property
    def streams_rows(self) -> bool:
        return not self.location.is_remote

    @contextmanager
    def open(self) -> Iterator[Reader]:
        with self.location.open() as file:
            yield lambda box, out: self._read(file, box, out)

    def _read(self, file: Any, box: Box, out: Array) -> None:
        direct = out.flags.c_contiguous and out.dtype == self.dtype
        target = out if direct else np.empty(out.shape, self.dtype)
        offsets = self.run_offsets(box)
        runs = target.reshape(len(offsets), -1).view(np.uint8)
        if len(offsets) > 1 and (self.location.is_remote or runs.shape[1] < 4096):
            sizes = [runs.shape[1]] * len(offsets)
            for run, data in zip(runs, read_ranges(file, offsets, sizes), strict=True):
                run[:] = data
        else:
            for run, offset in zip(runs, offsets, strict=True):
                read_exactly(file, offset, run)
        if not direct:
            copy_into(out, target)

    def run_offsets(self, box: Box) -> list[int]:
        """Where each unbroken run of the box's bytes begins."""
        sides = box_shape(box)
        last_cut = max((a for a, side in enumerate(sides) if side != self.shape[a]), default=0)
        strides = [prod(self.shape[a + 1 :]) * self.dtype.itemsize for a in range(len(sides))]
        offsets = [self.offset + box[last_cut].start * strides[last_cut]]
        for side, stride in zip(box[:last_cut], strides, strict=False):
            offsets = [at + i * stride for at in offsets for i in range(side.start, side.stop)]
        return offsets


def read_exactly(file: Any, offset: int, out: Array) -> None:
    """Fill a byte array from a file, without the GIL and without h5py's lock."""
    file.seek(offset)
    done = 0
    while done < len(out):
        count = file.readinto(out[done:].data)
        if not count:
            raise EOFError(f"the file ends before byte {offset + len(out):,}")
        done += count


def read_ranges(file: IO[bytes], offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[Array]:
    """The bytes of each range. Neighbours are read together, since each read has a fixed cost."""
    remote = hasattr(file, "fs")
    widest_gap, longest = (MIB, 16 * MIB) if remote else (4096, MIB // 4)
    first = 0
    while first < len(offsets):
        start, end, last = offsets[first], offsets[first] + sizes[first], first + 1
        while last < len(offsets) and 0 <= offsets[last] - end <= widest_gap:
            if end - start >= longest:
                break
            end, last = offsets[last] + sizes[last], last + 1
        data = np.empty(end - start, np.uint8)
        read_exactly(file, start, data)
        for index in range(first, last):
            yield data[offsets[index] - start :][: sizes[index]]
        first = last


def open_npy(location: Location) -> StoredArray:
    with location.open() as file:
        if (version := np.lib.format.read_magic(file)) not in _NPY_HEADERS:
            raise ValueError(f"it declares version {version} of .npy, which NumPy does not write")
        shape, fortran_order, dtype = _NPY_HEADERS[version](file)
        offset, size = file.tell(), file.seek(0, 2)
    needed = offset + prod(shape) * dtype.itemsize
    if size < needed and not dtype.hasobject:
        raise InputError(
            f"{location}: the file is truncated: it has {size:,} bytes, and its shape {shape} "
            f"needs {needed:,}. Copy or write it again."
        )
    stored_shape = shape[::-1] if fortran_order else shape
    array = RawArray(stored_shape, dtype, (1,) * len(shape), location, offset)
    return Reversed.of(array) if fortran_order else array
