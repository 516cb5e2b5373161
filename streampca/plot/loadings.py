"""The components, each in the form that suits the features."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from streampca.arrays import Array, ceil_div
from streampca.errors import SettingsError
from streampca.model.model import Model
from streampca.plot import basics, grids
from streampca.plot.geometry import (
    coordinates_along,
    feature_name,
    geographic,
    long_axes,
    ruler_of,
)
from streampca.plot.text import VERBATIM, drawable
from streampca.sources.labels import Features

_TOP = 12
# Columns with neither names nor places read better as bars up to here, and then as a line.
_FEW_COLUMNS = 24


def components(
    pca: Any,
    component: int | Sequence[int] = 1,
    ax: Any = None,
    *,
    top: int | None = None,
    shape: Sequence[int] | None = None,
) -> Any:
    """A component's loadings: a map, an image, a spectrum, or bars for the largest by name.

    Parameters
    ----------
    pca : fitted StreamingPCA
    component : int or sequence of int, default=1
        Counted from 1. With several, `ax` and the result hold one Axes for each.
    ax : matplotlib.axes.Axes, optional
        Default: new axes in a new figure.
    top : int, optional
        Draw this many of the largest loadings as bars, whatever the features' shape.
    shape : sequence of int, optional
        The shape of one row, for images that were flattened before the fit.
    """
    model, numbers = basics.model_of(pca), np.atleast_1d(component).tolist()
    basics.check_numbers(numbers or [None], model.count)
    if top is not None and top < 1:
        raise SettingsError(f"top is {top!r}. Use a whole number above 0.")
    features = _shaped(model.recipe.features, shape)
    if ax is None:
        ax = _panels(len(numbers)) if np.ndim(component) else basics.new_axes()
    if np.size(ax) != len(numbers):
        raise SettingsError(
            f"ax holds {np.size(ax)} axes for {len(numbers)} components. Give one for each."
        )
    for one, number in zip(np.ravel(ax), numbers, strict=True):
        _draw(one, model, features, int(number), top)
    return ax


def largest(model: Model, number: int, count: int) -> Array:
    """The used columns that weigh most in a component, in order."""
    columns = np.flatnonzero(model.used)
    sizes = np.abs(model.components[number - 1, columns])
    return columns[np.argsort(-sizes, kind="stable")[:count]]


def form_of(features: Features) -> str:
    """One of "grid", "stations", "line" and "bars"."""
    axes = long_axes(features)
    if len(axes) != 1:
        return "grid" if axes else "bars"
    if geographic(features):
        return "stations"
    if ruler_of(features, axes[0]):
        return "line"
    is_named = features.names is not None or coordinates_along(features, axes[0])
    return "bars" if is_named or features.count <= _FEW_COLUMNS else "line"


def _shaped(features: Features, shape: Sequence[int] | None) -> Features:
    if shape is None:
        return features
    if prod(shape) != features.count or min(shape) < 1:
        raise SettingsError(
            f"shape is {tuple(shape)}, and the model has {features.count:,} columns. "
            "Give the shape of one row."
        )
    return Features(tuple(shape))


def _panels(count: int) -> Array:
    columns = min(count, 3)
    rows = ceil_div(count, columns)
    axes = basics.new_axes(rows, columns, figsize=(4 * columns, 3 * rows), squeeze=False).ravel()
    for spare in axes[count:]:
        spare.remove()
    return axes[:count]


def _draw(ax: Any, model: Model, features: Features, number: int, top: int | None) -> None:
    loadings = np.where(model.used, model.components[number - 1], np.nan)
    title = basics.component_name(model, number)
    match "bars" if top else form_of(features):
        case "bars":
            _draw_bars(ax, features, loadings, largest(model, number, top or _TOP))
        case "line":
            _draw_line(ax, features, loadings)
        case "stations":
            grids.draw_stations(ax, features, loadings)
        case _:
            if remark := grids.draw_grid(ax, features, loadings):
                title += f"\n{drawable(remark, 40)}"
    ax.set_title(title, **VERBATIM)


def _draw_bars(ax: Any, features: Features, loadings: Array, columns: Array) -> None:
    values, places = loadings[columns], np.arange(len(columns))
    ax.barh(places, values, color=np.where(values < 0, basics.BLUE, basics.ORANGE))
    ax.set_yticks(places, [drawable(feature_name(features, at)) for at in columns], **VERBATIM)
    ax.axvline(0, color=basics.GREY, linewidth=0.8)
    ax.set(xlabel="Loading", ylim=(len(columns) - 0.4, -0.6))
    ax.locator_params(axis="x", nbins=4)
    ax.tick_params(axis="y", length=0)


def _draw_line(ax: Any, features: Features, loadings: Array) -> None:
    ruler = ruler_of(features, long_axes(features)[0])
    places = ruler.values if ruler else np.arange(len(loadings))
    ax.plot(places, loadings, color=basics.BLUE, linewidth=1.2)
    # A line skips a value that has no neighbour.
    absent = np.pad(np.isnan(loadings), 1, constant_values=True)
    if (alone := ~absent[1:-1] & absent[:-2] & absent[2:]).any():
        ax.plot(places[alone], loadings[alone], ".", color=basics.BLUE, markersize=3)
    ax.axhline(0, color=basics.GREY, linewidth=0.8)
    ax.set_xlabel(drawable(ruler.title if ruler else "Column", 40), **VERBATIM)
    ax.set_ylabel("Loading")
