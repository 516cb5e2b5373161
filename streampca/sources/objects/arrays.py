"""Arrays in memory: NumPy's, masked, sparse and Dask's."""

import sys
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from streampca.sources.input import Input, Reading, check_real
from streampca.sources.labels import Features
from streampca.sources.layout import Layout
from streampca.sources.lazy import LazyMatrix, as_block
from streampca.sources.matrix import DenseMatrix, HeldMatrix, Matrix
from streampca.storage.containers.base import Sliceable
from streampca.storage.locations import read_errors

NAME = "X"


def is_instance(data: Any, module: str, name: str) -> bool:
    """`isinstance` with no import: an object's own module is loaded already."""
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def open_array(array: Any, reading: Reading) -> Input:
    if not hasattr(array, "shape"):
        array = np.asarray(array)
    if hasattr(array, "ncattrs"):  # A variable of netCDF4's MFDataset: NumPy would drop its mask.
        array = array[:]
    if is_instance(array, "dask.array", "Array") and np.isnan(array.shape).any():
        array = array.copy().compute_chunk_sizes()
    if array.ndim > 1 and prod(array.shape[1:]) == reading.habit.width:
        # Rows in memory are rows, however the model's files were laid out.
        reading = replace(reading, habit=replace(reading.habit, sample_axes=None))
    layout = reading.layout(array.shape, NAME)
    features = Features(layout.split(layout.shape)[1])
    return Input(NAME, matrix_of(array, layout), features, layout, array.dtype)


def matrix_of(array: Any, layout: Layout) -> Matrix:
    check_real(array.dtype, NAME)
    if is_instance(array, "dask.array", "Array"):
        return LazyMatrix.of(array, layout)
    if hasattr(array, "nnz") and array.ndim > 2:
        array = array.transpose(layout.sample_axes + layout.feature_axes)
        array = array.reshape(layout.matrix_shape)
    elif hasattr(array, "nnz") and not layout.rows_lead:
        array = array.T
    with read_errors(NAME):
        array = as_block(array)
    if hasattr(array, "nnz"):
        return HeldMatrix.of(array)
    if array.ndim == 2 and layout.sample_axes:
        return HeldMatrix.of(array if layout.rows_lead else array.T)
    if layout.rows_lead and array.flags.c_contiguous:
        return HeldMatrix.of(array.reshape(layout.matrix_shape))
    return DenseMatrix.of(Sliceable.of(array), layout)
