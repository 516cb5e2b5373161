"""A virtual dataset's mappings, held to the sources as they are now."""

from contextlib import suppress
from math import prod
from typing import Any

import h5py
import numpy as np

from streampca.arrays import Array
from streampca.containers.written import Written


def is_endless(space: Any) -> bool:
    """Whether a selection follows its source as far as that has grown."""
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    _, _, count, block = space.get_regular_hyperslab()
    return h5py.h5s.UNLIMITED in count + block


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
    if space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and not is_endless(space):
        with suppress(RuntimeError, ValueError):
            start, stride, count, block = (sizes[0] for sizes in space.get_regular_hyperslab())
            return np.add.outer(start + stride * np.arange(count), np.arange(block)).ravel()
    return np.arange(length)


def backed_rows(
    mapping: Any, length: int, source: h5py.Dataset, written: Written | None
) -> tuple[Array, Any]:
    """The mapped indices of the first axis that have stored chunks, and the fill of any others."""
    rows = first_axis(mapping.vspace, length)
    if not written or written.fill != written.fill:  # NaN shows for itself.
        return rows, None
    taken = first_axis(mapping.src_space, len(source))
    if len(taken) != len(rows):  # The axes do not correspond, as where each source is one frame.
        return (rows, None) if len(written.present) else (rows[:0], written.fill)
    stored = np.isin(taken // written.chunks[0], written.places()[:, 0])
    return rows[stored], None if stored.all() else written.fill
