"""xarray's DataArray and Dataset."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streampca.arrays import is_real
from streampca.errors import InputError, listing
from streampca.sources.conventions import cf, roles
from streampca.sources.input import Input, Reading, check_real
from streampca.sources.labels import Coordinate, Label, plain_values
from streampca.sources.matrix import DenseMatrix
from streampca.sources.objects.arrays import NAME, matrix_of
from streampca.storage.containers.base import Sliceable

_MASKS = ("_FillValue", "missing_value")
_FACTORS = ("scale_factor", "add_offset")


def open_xarray(data: Any, reading: Reading) -> Input:
    is_dataset = hasattr(data, "data_vars")
    array = _decoded(_chosen_variable(data, reading) if is_dataset else data)
    dims = tuple(map(str, array.dims))
    coords = {str(name): _coordinate(values) for name, values in array.coords.items()}
    layout = reading.layout(array.shape, NAME, dims, cf.default_axes(dims, coords, reading))
    if array.chunks:
        matrix = matrix_of(array.data, layout)
    else:
        check_real(array.dtype, NAME)
        # The variable is sliced, so that a file that xarray opened lazily is never loaded whole.
        matrix = DenseMatrix.of(Sliceable.of(array.variable), layout)
    has_named_axes = dims != tuple(f"dim_{axis}" for axis in range(array.ndim))
    attrs = roles.meaning(array.attrs.get, array.name if has_named_axes else None)
    opened = cf.gridded_input(NAME, matrix, layout, dims, coords, array.dtype, attrs)
    rows = layout.split(dims)[0], layout.split(layout.shape)[0]
    return replace(opened, lookup=partial(_find_variable, data, *rows)) if is_dataset else opened


def _chosen_variable(dataset: Any, reading: Reading) -> Any:
    key = reading.key or reading.habit.key
    if key not in dataset.data_vars:
        key = _only_variable(dataset, reading)
    positions = [
        name
        for name, one in dataset.data_vars.items()
        if name != key and one.ndim and roles.is_position(str(name), one.attrs.get)
    ]
    return dataset.set_coords(positions)[key]


def _only_variable(dataset: Any, reading: Reading) -> Any:
    names = [name for name, one in dataset.data_vars.items() if one.ndim > 1 and is_real(one.dtype)]
    if len(names) > 1 and all(isinstance(name, str) for name in names):
        variables = {name: one.attrs.get for name, one in dataset.variables.items()}
        names = roles.data_variables(names, variables)
    is_ours = len(names) == 1 and roles.is_our_output(dataset[names[0]].attrs.get)
    if len(names) == 1 and (not reading.required_key or (is_ours and not reading.key)):
        return names[0]
    lacking = f"it has no '{reading.required_key}', so " if reading.required_key else ""
    raise InputError(
        f"{NAME}: {lacking}choose one of the dataset's variables with key=: {listing(names, 20)}."
    )


def _decoded(array: Any) -> Any:
    """Decoding moves these attributes to the encoding, so an array that has them is still raw."""
    # But floats that arithmetic has cut off from their file were unpacked by hand.
    is_packed = array.dtype.kind in "iu" or "source" in array.encoding
    applied = (*_MASKS, *_FACTORS, "_Unsigned") if is_packed else _MASKS
    if not (attrs := {name: array.attrs[name] for name in applied if name in array.attrs}):
        return array
    import xarray

    raw = array.variable.copy(deep=False)
    raw.attrs, raw.encoding = attrs, {}
    values = xarray.decode_cf(xarray.Dataset({"__values__": raw}))["__values__"].variable
    return (
        xarray.DataArray(values, name=array.name)
        .assign_coords(array.coords)
        .assign_attrs(array.attrs)
    )


def _find_variable(
    dataset: Any, dims: tuple[str, ...], shape: tuple[int, ...], key: str
) -> Label | None:
    variable = dataset.variables.get(key)
    if variable is None or not variable.ndim or not set(map(str, variable.dims)) <= set(dims):
        return None
    return cf.row_label(_coordinate(variable), dims, shape)


def _coordinate(variable: Any) -> Coordinate:
    values, attrs = variable.values, roles.kept_attributes(variable.attrs.get)
    if calendar := getattr(next(values.flat, None), "calendar", None):
        import cftime

        attrs |= {"units": "seconds since 1970-01-01", "calendar": calendar}
        values = np.asarray(cftime.date2num(values, attrs["units"], calendar), float)
    return Coordinate(tuple(map(str, variable.dims)), plain_values(values), attrs)
