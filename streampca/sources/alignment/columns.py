"""Finding one set of columns in another: by name, by place on a grid, or else by order."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.errors import InputError, listing
from streampca.sources.alignment.grids import Sides, match_cells
from streampca.sources.labels import Coordinate, Features

_SAME_COLUMNS = (
    "Give inputs with the same columns. A new fit can instead name the shared ones in columns, "
    "unless preprocess has a step that sees whole rows, as total and l2 do."
)


def match_columns(
    found: Features, wanted: Features, sides: Sides, needed: Array | None = None
) -> Array | None:
    """For each wanted column, its position among those found; None if they are in step.

    With `needed`, only those positions must be found (the others give -1), and named columns
    beyond the wanted ones are allowed.
    """
    if found is wanted:
        return None
    if found.names is not None and wanted.names is not None:
        same = np.array_equal(found.names, wanted.names)
        return None if same else _match_names(found.names, wanted.names, sides, needed)
    found, wanted = _names_as_axis(found, wanted), _names_as_axis(wanted, found)
    has_places = bool(found.coords and wanted.coords)
    if not (found.dims and wanted.dims and (has_places or found.count == wanted.count)):
        _check_shapes(found, wanted, sides)
        return None
    order = match_cells(found, wanted, sides)
    return None if (order == np.arange(len(order))).all() else order


def spread_over(given: Any, features: Features, sides: Sides, needed: Array | None = None) -> Array:
    """A mask or weights, as `settings.plain_labelled` holds them, with a value for each column.

    Named columns beyond the `needed` ones may be absent, and then get 0.
    """
    values = np.asarray(given["values"] if isinstance(given, dict) else given)
    own = _features_of(given, values.shape) if isinstance(given, dict) else Features(values.shape)
    if own.names is not None and features.names is not None:
        needed = np.arange(features.count) if needed is None else needed
        order = _match_names(own.names, features.names, sides, needed)
        return np.where(order < 0, 0, values[order])
    own, features = _names_as_axis(own, features), _names_as_axis(features, own)
    if own.dims and features.dims:
        return values.ravel()[match_cells(own, features, sides, spread=True)]
    flat = values.shape == (features.count,)
    return values if flat else np.broadcast_to(values, features.shape).ravel()


def _features_of(given: dict[str, Any], shape: tuple[int, ...]) -> Features:
    coords = {
        name: Coordinate(tuple(one["dims"]), _typed(one["values"]), one["attrs"])
        for name, one in given.get("coords", {}).items()
    }
    names = np.array(given["names"], object) if "names" in given else None
    return Features(shape, names, tuple(given.get("dims", ())) or None, coords)


def _typed(values: list[Any]) -> Array:
    array = np.asarray(values)
    return array.astype(object) if array.dtype.kind == "U" else array


def _names_as_axis(own: Features, other: Features) -> Features:
    """Names, where the other side has a grid. Those of a spectrum's columns may spell its axis."""
    if own.names is None or own.dims or not (other.dims and other.coords):
        return own
    if all(re.fullmatch(rf"x?{at}", name) for at, name in enumerate(own.names.tolist())):
        return own  # They only count the columns, as in a reconstruction that was written flat.
    try:
        values = own.names.astype(np.float64)
    except ValueError:
        values = own.names
    dims = other.dims if len(other.dims) == 1 else ("column",)
    return replace(own, dims=dims, coords={dims[0]: Coordinate(dims, values)})


def _match_names(found: Array, wanted: Array, sides: Sides, needed: Array | None) -> Array:
    positions = {name: position for position, name in enumerate(_numbered(found))}
    order = np.array([positions.get(name, -1) for name in _numbered(wanted)])
    checked = slice(None) if needed is None else needed
    if len(absent := wanted[checked][order[checked] < 0]):
        raise InputError(
            f"{sides.found} lacks columns that {sides.wanted} has: {listing(map(repr, absent))}. "
            + _SAME_COLUMNS
        )
    if needed is None and len(extra := np.delete(found, order)):
        raise InputError(
            f"{sides.found} has columns that {sides.wanted} lacks: {listing(map(repr, extra))}. "
            + _SAME_COLUMNS
        )
    return order


def _numbered(names: Array) -> list[tuple[str, int]]:
    """Names with the count of their earlier repeats: gene symbols are not unique."""
    seen: Counter[str] = Counter()
    numbered = []
    for name in names.tolist():
        numbered.append((name, seen[name]))
        seen[name] += 1
    return numbered


def _check_shapes(found: Features, wanted: Features, sides: Sides) -> None:
    if found.count != wanted.count:
        raise InputError(
            f"{sides.found} has {found.count} features, but {sides.wanted} is expecting "
            f"{wanted.count} features as input. Check the key and the sample axes."
        )
    shapes = [tuple(size for size in side.shape if size > 1) for side in (found, wanted)]
    if min(map(len, shapes)) > 1 and shapes[0] != shapes[1]:
        raise InputError(
            f"{sides.found} has rows of shape {found.shape}, and {sides.wanted} has rows of shape "
            f"{wanted.shape}. Their axes have no names to match: transpose one of them."
        )
