"""Arrays with named axes and coordinates: NetCDF, xarray's Zarr, and plain arrays with neither."""

import posixpath
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.sources.alignment.meaning import scalar_places
from streampca.sources.conventions import plain, roles
from streampca.sources.conventions.packing import Packing, packing_of, unpacked
from streampca.sources.input import Input, Reading, check_real
from streampca.sources.labels import Coordinate, Features, Label, plain_values
from streampca.sources.layout import Layout
from streampca.sources.matrix import DenseMatrix, Matrix
from streampca.storage.containers.base import ALL, Node

# A longer coordinate along the rows is left in its file until it is wanted.
_MOST_HELD = 2**16


def candidates(root: Node) -> list[Node]:
    found = {node.key: node for node in plain.candidates(root)}
    if len(found) < 2:
        return list(found.values())
    variables = {node.key: node.attribute for node in plain.leaves(root)}
    return [found[key] for key in roles.data_variables(list(found), variables)]


def read(root: Node, node: Node, reading: Reading) -> Input:
    if node.shape is None:
        return plain.array_input(node, reading)
    dims = node.dims
    opened = read_array(node, reading, dims, coordinate_nodes(root, node, dims) if dims else {})
    if not dims:
        return opened
    lookup = partial(_find_variable, root.reopen, node.key, opened.layout, dims)
    return replace(opened, lookup=lookup)


def read_array(
    node: Node,
    reading: Reading,
    dims: tuple[str, ...] | None,
    nodes: dict[str, Node],
    default: tuple[int, ...] | None = None,
    packing: Callable[[Node], Packing | None] = packing_of,
) -> Input:
    """A dense array, with the names of its axes and the nodes of its coordinates."""
    check_real(node.dtype, node)
    # Values are not needed to choose the axes, and those along the rows may be many.
    outlines = {name: _outline(name, one) for name, one in nodes.items()}
    default = default or default_axes(dims or (), outlines, reading)
    layout = reading.layout(node.shape or (), node, dims, default)
    matrix = DenseMatrix.of(node.stored(), layout, packing(node))
    if not dims:
        return Input(str(node), matrix, Features(layout.split(layout.shape)[1]), layout, node.dtype)
    long, coords = {}, {}
    for name, outline in outlines.items():
        one = nodes[name]
        if outline.dims == layout.split(dims)[0] and prod(one.shape or ()) > _MOST_HELD:
            label = plain.stored_label(one, partial(_flat_rows, packing(one)))
            long[name] = replace(label, attrs=outline.attrs)
        elif lies_along_one_side(outline.dims, layout, dims):
            coords[name] = replace(outline, values=_values(packing(one), one))
    opened = gridded_input(str(node), matrix, layout, dims, coords, node.dtype, {})
    return replace(opened, labels=long | dict(opened.labels))


def lies_along_one_side(own: tuple[Any, ...], layout: Layout, dims: tuple[str, ...]) -> bool:
    """A coordinate that varies along both rows and columns labels neither, and may be huge."""
    return any(set(map(str, own)) <= set(side) for side in layout.split(dims))


def coordinate_nodes(root: Node, node: Node, dims: tuple[str, ...]) -> dict[str, Node]:
    group, sizes = posixpath.dirname(node.key), dict(zip(dims, node.shape or (), strict=True))
    named = (*dims, *str(node.attribute("coordinates", "")).split())
    found = {posixpath.basename(name): _nearest(root, group, name) for name in named}
    if not any(one and roles.declares_position(one.attribute) for one in found.values()):
        # Many files leave it unsaid that the latitudes beside the data are its own.
        beside = {posixpath.basename(one.key): one for one in root[group].children() if one.shape}
        found |= {
            name: one for name, one in beside.items() if roles.is_position(name, one.attribute)
        }
    return {
        name: one
        for name, one in found.items()
        if one and one.key != node.key and _fits(one, sizes)
    }


def _fits(node: Node, sizes: Mapping[str, int]) -> bool:
    """Whether a node has values along some of these axes, and no others."""
    bare = str(node.attribute("NAME", "")).startswith("This is a netCDF dimension but not")
    if bare or node.shape is None:
        return False
    shape = node.shape[:-1] if _is_spelled_out(node) else node.shape
    return shape == tuple(sizes.get(dim) for dim in _own_dims(node))


def _is_spelled_out(node: Node) -> bool:
    """NetCDF's classic text is an array of letters, with one more axis."""
    return node.dtype == "S1" and len(node.shape or ()) > 1


def _own_dims(node: Node) -> tuple[str, ...]:
    if _is_spelled_out(node):
        return node.dims[:-1] if node.dims else (posixpath.basename(node.key),)
    return node.dims or ()


def _nearest(root: Node, group: str, name: str) -> Node | None:
    """A name is looked up in the array's own group, and then in each group above."""
    key = posixpath.normpath(posixpath.join("/", group, name))
    found = root.get(key)
    return found if found or not group else _nearest(root, posixpath.dirname(group), name)


def _outline(name: str, node: Node) -> Coordinate:
    dims = _own_dims(node) or ((name,) if node.shape else ())
    return Coordinate(dims, np.empty(0), roles.kept_attributes(node.attribute))


def _values(packing: Packing | None, node: Node, rows: slice = ALL) -> Array:
    values = np.asarray(node.read(rows))
    # netCDF4-python joins the letters itself where the variable names their encoding.
    if _is_spelled_out(node) and values.dtype == "S1":
        values = np.ascontiguousarray(values).view(f"S{values.shape[-1]}")[..., 0]
    if node.attribute("dtype") == "bool":  # NetCDF has no booleans: this is xarray's mark.
        return values.astype(bool)
    return plain_values(unpacked(packing, values))


def _flat_rows(packing: Packing | None, node: Node, rows: slice) -> Array:
    if len(node.shape or ()) - _is_spelled_out(node) == 1:
        return _values(packing, node, rows)
    return _values(packing, node).ravel()[rows]


def _find_variable(
    reopen: plain.Reopen, data_key: str, layout: Layout, dims: tuple[str, ...], key: str
) -> Label | None:
    """Another variable along the rows. Its axes are matched by name, not by their lengths."""
    sample_dims, shape = layout.split(dims)[0], layout.split(layout.shape)[0]
    with reopen() as root:
        node = _nearest(root, posixpath.dirname(data_key), key)
        if node is None or not node.shape or not _own_dims(node):
            return plain.find_label(reopen, data_key, layout, key)
        if not _fits(node, dict(zip(sample_dims, shape, strict=True))):
            return None
        outline, packing = _outline(key, node), packing_of(node)
        if outline.dims != sample_dims:
            return row_label(replace(outline, values=_values(packing, node)), sample_dims, shape)
        return replace(plain.stored_label(node, partial(_flat_rows, packing)), attrs=outline.attrs)


def default_axes(
    dims: tuple[str, ...], coords: Mapping[str, Coordinate], reading: Reading
) -> tuple[int, ...]:
    """Time counts the samples. An array with one scalar time is one sample.

    If that array is all the data, a first axis such as an ensemble's members counts them instead.
    """
    times = [axis for axis, dim in enumerate(dims) if roles.is_time(dim, coords.get(dim))]
    named = [axis for axis in times if dims[axis].lower() == "time"]
    if times:
        return ((named or times)[0],)
    scalar = any(not one.dims and roles.is_time(name, one) for name, one in coords.items())
    if scalar and dims and (not reading.alone or roles.is_geographic(dims[0], coords)):
        return ()
    return (0,)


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
        key: row_label(one, sample_dims, sample_shape)
        for key, one in coords.items()
        if set(one.dims) <= set(sample_dims)
        and (one.dims or (not sample_dims and roles.is_time(key, one)))
    }
    features = Features(feature_shape, named, feature_dims, grid, flags)
    attrs = {**attrs, **scalar_places(coords)}
    return Input(name, matrix, features, layout, stored_dtype, sample_dims, labels, attrs=attrs)


def row_label(coordinate: Coordinate, dims: tuple[str, ...], shape: tuple[int, ...]) -> Label:
    """A coordinate along some of the sample axes, as a value for each row."""
    axis = dims.index(coordinate.dims[0]) if len(coordinate.dims) == 1 else None
    return Label(partial(_spread_rows, coordinate, dims, shape), coordinate.attrs, axis)


def _spread_rows(
    coordinate: Coordinate, dims: tuple[str, ...], shape: tuple[int, ...], rows: range
) -> Array:
    return np.atleast_1d(coordinate.spread(dims, shape)).flat[rows.start : rows.stop]
