"""A virtual dataset's mappings, held to the sources as they are now."""

from math import prod
from typing import Any

import h5py
import numpy as np

from streampca.arrays import Array
from streampca.storage.containers.written import Written


def is_endless(space: Any, axis: int | None = None) -> bool:
    """Whether a selection follows its source as far as that has grown, along one axis or any."""
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    _, _, count, block = space.get_regular_hyperslab()
    return h5py.h5s.UNLIMITED in (count + block if axis is None else (count[axis], block[axis]))


def outruns(mapping: Any, source: h5py.Dataset) -> bool:
    """Whether a mapping asks for more than its source has. HDF5 would give fill values."""
    if is_endless(mapping.vspace):
        return False
    if mapping.src_space.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return mapping.vspace.get_select_npoints() > prod(source.shape)
    last = mapping.src_space.get_select_bounds()[1]
    return len(last) != source.ndim or any(np.greater_equal(last, source.shape))


def first_axis(space: Any, length: int) -> Array:
    """The indices that a selection takes along the first axis, or may take if it is irregular."""
    if space.get_select_type() == h5py.h5s.SEL_NONE:
        return np.arange(0)
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return np.arange(length)
    start, stride, count, block = (sizes[0] for sizes in space.get_regular_hyperslab())
    starts = np.arange(start, length, stride)[: min(count, length)]
    rows = np.add.outer(starts, np.arange(min(block, length))).ravel()
    return rows[rows < length]


def backed_rows(
    mapping: Any, length: int, source: h5py.Dataset, written: Written | None
) -> tuple[Array, Any]:
    """The mapped indices of the first axis that have stored chunks, and the fill of any others."""
    rows = first_axis(mapping.vspace, length)
    taken = first_axis(mapping.src_space, (source.shape or (1,))[0])
    if is_endless(mapping.vspace, 0) and is_endless(mapping.src_space, 0):
        rows = rows[: len(taken)]  # This source may lag behind the others.
    if not written or written.fill != written.fill:  # NaN shows for itself.
        return rows, None
    if len(taken) != len(rows):  # The axes do not correspond, as where each source is one frame.
        return (rows, None) if len(written.present) else (rows[:0], written.fill)
    stored = np.isin(taken // written.chunks[0], written.places()[:, 0])
    return rows[stored], None if stored.all() else written.fill
