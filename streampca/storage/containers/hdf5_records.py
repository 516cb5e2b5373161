"""NetCDF 4's unlimited dimensions, which are as long as the longest variable along them."""

from typing import Any

import h5py


def netcdf_shape(dataset: h5py.Dataset, lengths: dict[Any, int]) -> tuple[int, ...]:
    """A variable's shape as NetCDF has it. `lengths` remembers each dimension of the file."""
    shape = list(dataset.shape or ())
    for axis, most in enumerate(dataset.maxshape if shape else ()):
        if most is None and (scale := _dimension(dataset, axis)) is not None:
            if scale.id not in lengths:
                lengths[scale.id] = _length(scale)
            shape[axis] = max(shape[axis], lengths[scale.id])
    return tuple(shape)


def _dimension(dataset: h5py.Dataset, axis: int) -> h5py.Dataset | None:
    if "DIMENSION_LIST" in dataset.attrs and len(dataset.dims[axis]):
        scale = dataset.dims[axis][0]
    elif axis == 0 and dataset.is_scale:
        scale = dataset
    else:
        return None
    is_netcdf = "_Netcdf4Dimid" in scale.attrs or "_NCProperties" in scale.file.attrs
    return scale if is_netcdf else None


def _length(scale: h5py.Dataset) -> int:
    file, users = scale.file, scale.attrs.get("REFERENCE_LIST", ())
    return max([len(scale), *(file[reference].shape[axis] for reference, axis in users)])
