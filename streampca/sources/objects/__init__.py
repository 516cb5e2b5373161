"""Inputs that are Python objects: arrays, frames, open datasets, xarray and AnnData."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from streampca.sources.input import Input, Reading
from streampca.sources.objects.anndata import modality, open_anndata, raw_as_anndata
from streampca.sources.objects.arrays import is_instance, open_array
from streampca.sources.objects.backing import files_behind
from streampca.sources.objects.netcdf import open_netcdf4
from streampca.sources.objects.stores import open_h5py, open_zarr
from streampca.sources.objects.xarray import open_xarray
from streampca.sources.tables import frames

__all__ = ["is_instance", "open_object", "opener_of"]


def opener_of(data: Any) -> Callable[[Any, Reading], Input] | None:
    """How to open an object, or None if it is at most something that NumPy can convert."""
    return next((opener for *kind, opener in _KINDS if is_instance(data, *kind)), None)


def open_object(data: Any, reading: Reading) -> Input:
    opened = (opener_of(data) or open_array)(data, reading)
    backing = () if opened.origin else files_behind(data)
    return replace(opened, backing=opened.backing + backing) if backing else opened


def _open_backed_sparse(matrix: Any, reading: Reading) -> Input:
    return open_object(matrix.group, reading)


def _open_anndata(data: Any, reading: Reading) -> Input:
    return open_anndata(data, reading, open_object)


def _open_raw(raw: Any, reading: Reading) -> Input:
    return _open_anndata(raw_as_anndata(raw), reading)


def _open_mudata(data: Any, reading: Reading) -> Input:
    return _open_anndata(*modality(data, reading))


_KINDS: list[tuple[str, str, Callable[[Any, Reading], Input]]] = [
    ("dask.array", "Array", open_array),
    ("sparse", "SparseArray", open_array),
    ("numpy.ma", "MaskedArray", open_array),
    *frames.TABLE_KINDS,
    ("h5py", "Dataset", open_h5py),
    ("h5py", "Group", open_h5py),
    ("zarr", "Array", open_zarr),
    ("zarr", "Group", open_zarr),
    ("xarray", "DataArray", open_xarray),
    ("xarray", "Dataset", open_xarray),
    ("anndata", "AnnData", _open_anndata),
    ("anndata", "Raw", _open_raw),
    ("mudata", "MuData", _open_mudata),
    ("anndata.abc", "CSRDataset", _open_backed_sparse),
    ("anndata.abc", "CSCDataset", _open_backed_sparse),
    ("netCDF4", "Variable", open_netcdf4),
    ("netCDF4", "Dataset", open_netcdf4),
]
