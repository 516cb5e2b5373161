"""Arrays with named axes and coordinates: NetCDF, xarray's Zarr, and plain arrays with neither."""

import posixpath
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.containers.base import Node
from streampca.sources.conventions import plain
from streampca.sources.conventions.packing import packing_of, unpacked
from streampca.sources.input import Input, Reading, check_real
from streampca.sources.labels import Coordinate, Features, Label, plain_values
from streampca.sources.layout import Layout
from streampca.sources.matrix import DenseMatrix, Matrix

_KEPT = ("units", "calendar", "standard_name", "long_name", "axis")
_POINTERS = ("coordinates", "bounds", "climatology", "ancillary_variables", "cell_measures")
_DEGREES = re.compile("degrees?_?(north|east|N|E)")
# What xarray calls an array with no name when it writes one.
_UNNAMED = "__xarray_dataarray_variable__"
# A longer coordinate along the rows is left in its file until it is wanted.
_MOST_HELD = 2**16


def candidates(root: Node) -> list[Node]:
    """The matrices that are not the coordinates, bounds or flags of another array."""
    found = plain.matrices(root)
    if len(found) < 2:
        return found
    serving = {
        name
        for node in plain.leaves(root)
        for pointer in _POINTERS
        for name in str(node.attribute(pointer, "")).split()
    }
    data = [node for node in found if posixpath.basename(node.key) not in serving]
    data = [node for node in data if not node.key.endswith(("_bnds", "_bounds"))]
    return [node for node in data if not is_position(posixpath.basename(node.key), node.attribute)]


def read(root: Node, node: Node, reading: Reading) -> Input:
    if node.shape is None:
        return plain.array_input(node, reading)
    dims = node.dims
    return read_array(node, reading, dims, _coordinate_nodes(root, node, dims) if dims else {})


def read_array(
    node: Node,
    reading: Reading,
    dims: tuple[str, ...] | None,
    nodes: dict[str, Node],
    default: tuple[int, ...] | None = None,
) -> Input:
    """A dense array, with the names of its axes and the nodes of its coordinates."""
    check_real(node.dtype, node)
    # Values are not needed to choose the axes, and those along the rows may be many.
    coords = {name: _coordinate(name, one, np.empty(0)) for name, one in nodes.items()}
    default = default or default_axes(dims or (), coords, reading)
    layout = reading.layout(node.shape or (), node, dims, default)
    matrix = DenseMatrix.of(node.stored(), layout, packing_of(node))
    if not dims:
        return Input(str(node), matrix, Features(layout.split(layout.shape)[1]), layout, node.dtype)
    long = {
        name: replace(plain.stored_label(one, plain.unpacked_rows), attrs=coords[name].attrs)
        for name, one in nodes.items()
        if coords[name].dims == layout.split(dims)[0] and prod(one.shape or ()) > _MOST_HELD
    }
    coords = {
        name: _coordinate(name, one, unpacked(one, np.asarray(one.read())))
        for name, one in nodes.items()
        if name not in long
    }
    opened = gridded_input(str(node), matrix, layout, dims, coords, node.dtype, {})
    return replace(opened, labels=long | dict(opened.labels))


def _coordinate_nodes(root: Node, node: Node, dims: tuple[str, ...]) -> dict[str, Node]:
    found = {}
    group = posixpath.dirname(node.key)
    named = (*dims, *str(node.attribute("coordinates", "")).split())
    for name in (*named, *_unnamed_positions(root[group], named)):
        member = _nearest(root, group, name)
        if member is None or member.shape is None or member.key == node.key:
            continue
        bare = str(member.attribute("NAME", "")).startswith("This is a netCDF dimension but not")
        own = member.dims or ()
        sizes = dict(zip(dims, node.shape or (), strict=True))
        if not bare and member.shape == tuple(sizes.get(dim) for dim in own):
            found[name] = member
    return found


def _unnamed_positions(group: Node, named: tuple[str, ...]) -> list[str]:
    """Latitudes and longitudes that lie beside the data, which does not name them."""
    others = ((name, group.get(name)) for name in group.names() if name not in named)
    return [name for name, one in others if one and is_position(name, one.attribute) and one.dims]


def is_position(name: str, get: Callable[[str], Any]) -> bool:
    return (
        name.lower() in ("lat", "lon", "latitude", "longitude")
        or str(get("standard_name")) in ("latitude", "longitude")
        or _DEGREES.fullmatch(str(get("units"))) is not None
    )


def _nearest(root: Node, group: str, name: str) -> Node | None:
    """A name is looked up in the array's own group, and then in each group above."""
    found = root.get(posixpath.join(group, name))
    return found if found or not group else _nearest(root, posixpath.dirname(group), name)


def _coordinate(name: str, node: Node, values: Array) -> Coordinate:
    dims = node.dims or ((name,) if node.shape else ())
    if node.attribute("dtype") == "bool":  # NetCDF has no booleans: this is xarray's mark.
        values = values.astype(bool)
    return Coordinate(dims, plain_values(values), kept_attributes(node.attribute))


def kept_attributes(get: Callable[[str], Any]) -> dict[str, Any]:
    return {name: value for name in _KEPT if isinstance(value := get(name), str)}


def is_our_output(get: Callable[[str], Any]) -> bool:
    return get("model_id") is not None or get("streampca") is not None


def meaning(get: Callable[[str], Any], variable: str | None) -> dict[str, Any]:
    """What an array's attributes, and its name if it is a variable's, say that its values are."""
    found = {name: get(name) for name in ("units", "standard_name", "long_name", "streampca")}
    if variable != _UNNAMED and not is_our_output(get):
        found["variable"] = variable
    return {name: value for name, value in found.items() if isinstance(value, str)}


def is_time(name: str, coordinate: Coordinate | None) -> bool:
    attrs = coordinate.attrs if coordinate else {}
    return (
        name.lower() in ("time", "valid_time")
        or attrs.get("axis") == "T"
        or attrs.get("standard_name") == "time"
        or " since " in attrs.get("units", "")
        or (coordinate is not None and coordinate.values.dtype.kind == "M")
    )


def default_axes(
    dims: tuple[str, ...], coords: Mapping[str, Coordinate], reading: Reading
) -> tuple[int, ...]:
    """Time counts the samples. An array with one scalar time is one sample."""
    times = [axis for axis, dim in enumerate(dims) if is_time(dim, coords.get(dim))]
    named = [axis for axis in times if dims[axis].lower() == "time"]
    scalar = any(not one.dims and is_time(name, one) for name, one in coords.items())
    if times:
        return ((named or times)[0],)
    return () if scalar and not reading.alone else (0,)


def gridded_input(
    name: str,
    matrix: Matrix,
    layout: Layout,
    dims: tuple[str, ...],
    coords: Mapping[str, Coordinate],
    stored_dtype: np.dtype,
    attrs: Mapping[str, Any],
) -> Input:
    """An input whose coordinates are dealt out to its rows and its columns."""
    sample_dims, feature_dims = layout.split(dims)
    sample_shape, feature_shape = layout.split(layout.shape)
    grid = {
        key: one for key, one in coords.items() if one.dims and set(one.dims) <= set(feature_dims)
    }
    names = grid.get(feature_dims[0]) if len(feature_dims) == 1 else None
    named = names.values if names and names.values.dtype == object else None
    flags = {
        key: one.spread(feature_dims, feature_shape).ravel()
        for key, one in grid.items()
        if one.values.dtype == bool
    }
    labels = {
        key: Label(
            partial(_spread_rows, one, sample_dims, sample_shape),
            one.attrs,
            sample_dims.index(one.dims[0]) if len(one.dims) == 1 else None,
        )
        for key, one in coords.items()
        if set(one.dims) <= set(sample_dims)
        and (one.dims or (not sample_dims and is_time(key, one)))
    }
    features = Features(feature_shape, named, feature_dims, grid, flags)
    return Input(name, matrix, features, layout, stored_dtype, sample_dims, labels, attrs=attrs)


def _spread_rows(
    coordinate: Coordinate, dims: tuple[str, ...], shape: tuple[int, ...], rows: range
) -> Array:
    return np.atleast_1d(coordinate.spread(dims, shape)).flat[rows.start : rows.stop]
