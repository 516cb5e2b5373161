"""Inputs that are Python objects: arrays, frames, open datasets, xarray and AnnData."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from streampca.containers.base import Sliceable
from streampca.errors import InputError, listing
from streampca.locations import Location
from streampca.locations import reading as reading_errors
from streampca.sources.conventions import cf
from streampca.sources.conventions.plain import plain_input
from streampca.sources.files import open_file
from streampca.sources.input import Input, Reading, check_real
from streampca.sources.labels import Coordinate, Features, Label, plain_values
from streampca.sources.layout import Layout
from streampca.sources.lazy import LazyMatrix, as_block
from streampca.sources.matrix import DenseMatrix, HeldMatrix, Matrix
from streampca.sources.tables import frames

NAME = "X"


def is_instance(data: Any, module: str, name: str) -> bool:
    """`isinstance` with no import: an object's own module is loaded already."""
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def opener_of(data: Any) -> Callable[[Any, Reading], Input] | None:
    """How to open an object, or None if it is at most something that NumPy can convert."""
    return next((opener for *kind, opener in _KINDS if is_instance(data, *kind)), None)


def open_object(data: Any, reading: Reading) -> Input:
    return (opener_of(data) or _open_array)(data, reading)


def _open_array(array: Any, reading: Reading) -> Input:
    if not hasattr(array, "shape"):
        array = np.asarray(array)
    if is_instance(array, "dask.array", "Array") and np.isnan(array.shape).any():
        array = array.copy().compute_chunk_sizes()
    if array.ndim > 1 and prod(array.shape[1:]) == reading.habit.width:
        # Rows in memory are rows, however the model's files were laid out.
        reading = replace(reading, habit=replace(reading.habit, sample_axes=None))
    layout = reading.layout(array.shape, NAME)
    features = Features(layout.split(layout.shape)[1])
    return Input(NAME, _matrix(array, layout), features, layout, array.dtype)


def _matrix(array: Any, layout: Layout) -> Matrix:
    check_real(array.dtype, NAME)
    if is_instance(array, "dask.array", "Array"):
        return LazyMatrix.of(array, layout)
    if hasattr(array, "nnz") and array.ndim > 2:
        array = array.transpose(layout.sample_axes + layout.feature_axes)
        array = array.reshape(layout.matrix_shape)
    elif hasattr(array, "nnz") and not layout.rows_lead:
        array = array.T
    with reading_errors(NAME):
        array = as_block(array)
    if hasattr(array, "nnz"):
        return HeldMatrix.of(array)
    if array.ndim == 2 and layout.sample_axes:
        return HeldMatrix.of(array if layout.rows_lead else array.T)
    if layout.rows_lead and array.flags.c_contiguous:
        return HeldMatrix.of(array.reshape(layout.matrix_shape))
    return DenseMatrix.of(Sliceable.of(array), layout)


def _open_h5py(item: Any, reading: Reading) -> Input:
    if item.file.driver not in ("sec2", "windows") or not os.path.exists(item.file.filename):
        dataset = item if hasattr(item, "shape") else item[reading.key]
        return plain_input(NAME, Sliceable.of(dataset), reading)
    key = f"{item.name}/{reading.key or ''}".strip("/")
    return open_file(Location.of(item.file.filename), replace(reading, key=key or None))


def _open_zarr(item: Any, reading: Reading) -> Input:
    from zarr.storage import LocalStore

    from streampca.containers.zarr import ZarrNode
    from streampca.sources.conventions import read_tree

    store, key = item.store, f"{item.path}/{reading.key or ''}".strip("/")
    if type(store) is LocalStore:
        whole = any((store.root / name).exists() for name in ("zarr.json", ".zgroup"))
        location = Location.of(store.root if whole else store.root / item.path)
        return open_file(location, replace(reading, key=key or None) if whole else reading)
    return read_tree(ZarrNode(Location("", NAME), "", item, zipped=False), reading)[0]


def _open_xarray(array: Any, reading: Reading) -> Input:
    array = _only_variable(array, reading) if hasattr(array, "data_vars") else array
    dims = tuple(map(str, array.dims))
    coords = {str(name): _coordinate(values) for name, values in array.coords.items()}
    layout = reading.layout(array.shape, NAME, dims, cf.default_axes(dims, coords, reading))
    if array.chunks:
        matrix = _matrix(array.data, layout)
    else:
        check_real(array.dtype, NAME)
        # The variable is sliced, so that a file that xarray opened lazily is never loaded whole.
        matrix = DenseMatrix.of(Sliceable.of(array.variable), layout)
    has_named_axes = dims != tuple(f"dim_{axis}" for axis in range(array.ndim))
    attrs = cf.meaning(array.attrs.get, array.name if has_named_axes else None)
    return cf.gridded_input(NAME, matrix, layout, dims, coords, array.dtype, attrs)


def _only_variable(dataset: Any, reading: Reading) -> Any:
    key = reading.key or reading.habit.key
    others = {name: one for name, one in dataset.data_vars.items() if name != key}
    dataset = dataset.set_coords(
        [name for name, one in others.items() if cf.is_position(str(name), one.attrs.get)]
    )
    names = [name for name, variable in dataset.data_vars.items() if variable.ndim > 1]
    if key in dataset.data_vars:
        return dataset[key]
    if len(names) == 1 and reading.required_key is None:
        return dataset[names[0]]
    raise InputError(f"{NAME}: choose one of the dataset's variables: {listing(names, 20)}.")


def _coordinate(variable: Any) -> Coordinate:
    values, attrs = variable.values, cf.kept_attributes(variable.attrs.get)
    if calendar := getattr(next(values.flat, None), "calendar", None):
        import cftime

        attrs |= {"units": "seconds since 1970-01-01", "calendar": calendar}
        values = np.asarray(cftime.date2num(values, attrs["units"], calendar), float)
    return Coordinate(tuple(map(str, variable.dims)), plain_values(values), attrs)


def _open_anndata(data: Any, reading: Reading) -> Input:
    key = _anndata_key(data, reading)
    if data.isbacked and not data.is_view and key in ("X", "raw/X"):
        values = open_file(Location.of(data.filename), Reading(key))
    else:
        values = open_object(_anndata_array(data, key), Reading())
    var = data.raw.var if key == "raw/X" else data.var
    on_genes = not key.startswith("obsm/")
    flags = (name for name in var if on_genes and var[name].dtype.kind == "b")
    return Input.table(
        NAME,
        values.matrix,
        plain_values(var.index) if on_genes else values.features.names,
        {name: var[name].to_numpy(bool, na_value=False) for name in flags},
        labels={"obs_names": Label.held(data.obs_names)},
        lookup=partial(_obs_column, data.obs),
        frames=partial(tuple, (data.obs, var)),
        origin=values.origin,
        attrs={"logged": "log1p"} if key == "X" and "log1p" in data.uns else {},
    )


def _obs_column(obs: Any, key: str) -> Label | None:
    return frames.column_label(obs, key.removeprefix("obs/"))


def _anndata_key(data: Any, reading: Reading) -> str:
    keys = ["X"] if data.isbacked or data.X is not None else []
    keys += [f"layers/{name}" for name in data.layers if name is not None]
    keys += ["raw/X"] * (data.raw is not None) + [f"obsm/{name}" for name in data.obsm]
    wanted = (reading.key or reading.habit.key or "X").replace("raw.X", "raw/X")
    fallback = [] if reading.required_key else ["X", *(keys if len(keys) == 1 else ())]
    if key := next((key for key in (wanted, f"layers/{wanted}", *fallback) if key in keys), None):
        return key
    raise InputError(f"{NAME}: it has no '{wanted}'. Choose from: {listing(keys, 20)}.")


def _anndata_array(data: Any, key: str) -> Any:
    holder, _, name = key.partition("/")
    if holder in ("layers", "obsm"):
        return getattr(data, holder)[name]
    return data.raw.X if holder == "raw" else data.X


_KINDS: list[tuple[str, str, Callable[[Any, Reading], Input]]] = [
    ("dask.array", "Array", _open_array),
    ("sparse", "SparseArray", _open_array),
    ("numpy.ma", "MaskedArray", _open_array),
    *frames.TABLE_KINDS,
    ("h5py", "Dataset", _open_h5py),
    ("h5py", "Group", _open_h5py),
    ("zarr", "Array", _open_zarr),
    ("zarr", "Group", _open_zarr),
    ("xarray", "DataArray", _open_xarray),
    ("xarray", "Dataset", _open_xarray),
    ("anndata", "AnnData", _open_anndata),
]
