"""One component on its grid: a map or an image."""

from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.plot.basics import PALE
from streampca.plot.geometry import (
    Ruler,
    axis_name,
    geographic,
    is_ordered,
    long_axes,
    place_along,
    ruler_of,
)
from streampca.plot.text import VERBATIM, drawable
from streampca.sources.labels import Features


def draw_grid(ax: Any, features: Features, loadings: Array) -> str:
    """Returns what the title should add. The loadings are NaN where a column was left out."""
    values = loadings.reshape(features.shape)
    if (channels := _colour_axis(features)) is not None:
        _draw_colour_image(ax, np.moveaxis(values, channels, -1).squeeze())
        return "in colour; mid grey is 0"
    down, across = _plane(features)
    index = _strongest_slice(values, (down, across))
    plane = values[index] if down < across else values[index].T
    _add_bar(ax, _draw_plane(ax, features, plane, (down, across), index))
    others = [axis for axis in long_axes(features) if axis not in (down, across)]
    places = ", ".join(place_along(features, axis, index[axis]) for axis in others)
    return places and f"strongest at {places}"


def draw_stations(ax: Any, features: Features, loadings: Array) -> None:
    """Places that lie on no grid."""
    place = geographic(features)
    assert place
    east, north = (one.values.ravel() for one in place)
    size = np.clip(20_000 / len(loadings), 1, 40)
    marks = ax.scatter(east, north, size, loadings, linewidths=0, **_colours(loadings))
    ax.set(xlabel="Longitude", ylabel="Latitude", facecolor=PALE)
    _add_bar(ax, marks)


def _colour_axis(features: Features) -> int | None:
    axes = long_axes(features)
    if len(axes) != 3 or geographic(features):
        return None
    small = [axis for axis in axes if features.shape[axis] <= 4]
    is_rgb = len(small) == 1 and small[0] != axes[1] and features.shape[small[0]] == 3
    return small[0] if is_rgb else None


def _draw_colour_image(ax: Any, values: Array) -> None:
    ax.imshow(np.nan_to_num(0.5 + values / (2 * _reach(values)), nan=0.5).clip(0, 1))
    ax.set(xticks=[], yticks=[])


def _plane(features: Features) -> tuple[int, int]:
    """The axes to draw down and across: those of a map, or else the two longest."""
    if features.dims and (place := geographic(features)):
        dims = list(dict.fromkeys((*place[1].dims, *place[0].dims)))
        axes = [axis for axis in map(features.dims.index, dims) if features.shape[axis] > 1]
        if len(axes) == 2:
            return axes[0], axes[1]
    first, second = sorted(np.argsort(features.shape, kind="stable")[-2:].tolist())
    return first, second


def _strongest_slice(values: Array, plane: tuple[int, int]) -> tuple[Any, ...]:
    energy = np.nansum(np.square(values), plane, keepdims=True)
    best = np.unravel_index(energy.argmax(), energy.shape)
    return tuple(slice(None) if axis in plane else int(at) for axis, at in enumerate(best))


def _draw_plane(
    ax: Any, features: Features, plane: Array, axes: tuple[int, int], index: tuple[Any, ...]
) -> Any:
    down, across = (ruler_of(features, axis) for axis in axes)
    is_map = geographic(features) is not None
    if mesh := _curved_mesh(features, axes, index):
        ax.set(xlabel="Longitude", ylabel="Latitude")
        return ax.pcolormesh(*mesh, plane, shading="nearest", rasterized=True, **_colours(plane))
    if down and across:
        return _draw_ruled(ax, plane, down, across, is_map)
    if features.dims:
        ax.set_ylabel(drawable(axis_name(features, axes[0])), **VERBATIM)
        ax.set_xlabel(drawable(axis_name(features, axes[1])), **VERBATIM)
    ax.locator_params(integer=True)
    aspect = "equal" if max(plane.shape) <= 4 * min(plane.shape) else "auto"
    return ax.imshow(plane, origin="lower" if is_map else "upper", aspect=aspect, **_colours(plane))


def _curved_mesh(
    features: Features, axes: tuple[int, int], index: tuple[Any, ...]
) -> tuple[Array, Array] | None:
    """A curvilinear grid's longitudes and latitudes, unless it folds or has holes."""
    place = geographic(features)
    if not (place and features.dims and place[0].values.ndim > 1):
        return None
    east, north = (one.spread(features.dims, features.shape)[index] for one in place)
    east = np.unwrap(np.unwrap(east, period=360), period=360, axis=0)
    east, north = (east, north) if axes[0] < axes[1] else (east.T, north.T)
    return (east, north) if is_ordered(east, 1) and is_ordered(north, 0) else None


def _draw_ruled(ax: Any, plane: Array, down: Ruler, across: Ruler, is_map: bool) -> Any:
    if down.is_even and across.is_even:  # Much quicker than a mesh, and it does not alias.
        extent = (*across.edges, *down.edges)
        drawn = ax.imshow(plane, origin="lower", extent=extent, aspect="auto", **_colours(plane))
        ax.set(xlim=sorted(across.edges), ylim=sorted(down.edges))
    else:
        drawn = ax.pcolormesh(across.values, down.values, plane, rasterized=True, **_colours(plane))
    if is_map:  # True to shape, short of a strip too thin to read.
        ax.set_box_aspect(np.clip(np.ptp(down.values) / np.ptp(across.values), 0.3, 2))
    ax.set_xlabel(drawable(across.title, 40), **VERBATIM)
    ax.set_ylabel(drawable(down.title, 40), **VERBATIM)
    return drawn


def _reach(values: Array) -> float:
    return float(np.nanmax(np.abs(values), initial=0)) or 1.0


def _colours(values: Array) -> dict[str, Any]:
    from matplotlib import colormaps

    reach = _reach(values)
    return {"cmap": colormaps["RdBu_r"].with_extremes(bad="#b4b9bf"), "vmin": -reach, "vmax": reach}


def _add_bar(ax: Any, drawn: Any) -> None:
    # An inset keeps to the height of the picture, whatever its aspect.
    bar = ax.figure.colorbar(drawn, cax=ax.inset_axes((1.03, 0, 0.04, 1)))
    bar.outline.set_visible(False)
