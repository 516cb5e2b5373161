"""What the features' shape and coordinates say about where each one lies."""

from dataclasses import dataclass

import numpy as np

from streampca.arrays import Array
from streampca.sources import times
from streampca.sources.labels import Coordinate, Features

_SIGNS = {
    "latitude": {"lat", "latitude", "nav_lat", "degrees_north", "degree_north", "degrees_n"},
    "longitude": {"lon", "longitude", "nav_lon", "degrees_east", "degree_east", "degrees_e"},
}


@dataclass(frozen=True, eq=False)
class Ruler:
    """The positions along one axis, in order."""

    title: str
    values: Array

    @property
    def is_even(self) -> bool:
        gaps = np.diff(self.values)
        return bool(np.allclose(gaps, gaps.mean(), rtol=1e-2, atol=0))

    @property
    def edges(self) -> tuple[float, float]:
        half = (self.values[-1] - self.values[0]) / (len(self.values) - 1) / 2
        return self.values[0] - half, self.values[-1] + half


def long_axes(features: Features) -> list[int]:
    return [axis for axis, size in enumerate(features.shape) if size > 1]


def geographic(features: Features) -> tuple[Coordinate, Coordinate] | None:
    """The longitudes and the latitudes, if the features vary in both."""
    east, north = (_signed(features, _SIGNS[name]) for name in ("longitude", "latitude"))
    return (east, north) if east and north else None


def _signed(features: Features, signs: set[str]) -> Coordinate | None:
    for name, one in features.coords.items():
        words = name, one.attrs.get("standard_name", ""), one.attrs.get("units", "")
        if signs & {word.lower() for word in words} and _is_numeric(one) and one.values.size > 1:
            return one
    return None


def _is_numeric(coordinate: Coordinate) -> bool:
    return coordinate.values.dtype.kind in "iuf"


def coordinates_along(features: Features, axis: int) -> dict[str, Coordinate]:
    """With the one that is named for the axis first."""
    dim = features.dims[axis] if features.dims else None
    found = [item for item in features.coords.items() if item[1].dims == (dim,)]
    return dict(sorted(found, key=lambda item: item[0] != dim))


def ruler_of(features: Features, axis: int) -> Ruler | None:
    for name, one in coordinates_along(features, axis).items():
        if not _is_numeric(one):
            continue
        values = one.values.astype(np.float64)
        if one is _signed(features, _SIGNS["longitude"]):
            values = np.unwrap(values, period=360)  # A region may straddle the grid's seam.
        if is_ordered(values):
            units = one.attrs.get("units")
            return Ruler(f"{name} ({units})" if units else name, values)
    return _ruler_of_names(features) if len(long_axes(features)) == 1 else None


def _ruler_of_names(features: Features) -> Ruler | None:
    """A table of spectra has its wavelengths as column names."""
    if features.names is None:
        return None
    try:
        values = features.names.astype(np.float64)
    except ValueError:
        return None
    return Ruler("Column", values) if is_ordered(values) else None


def is_ordered(values: Array, axis: int = 0) -> bool:
    if not np.isfinite(values).all():
        return False
    gaps = np.diff(values, axis=axis)
    return bool(gaps.size and ((gaps > 0).all() or (gaps < 0).all()))


def axis_name(features: Features, axis: int) -> str:
    return features.dims[axis] if features.dims else f"axis {axis}"


def place_along(features: Features, axis: int, index: int) -> str:
    """Such as "depth 50"."""
    for name, one in coordinates_along(features, axis).items():
        value = one.values[index : index + 1]
        if times.is_cf_time(one.attrs):
            return f"{name} {str(times.decode(value, one.attrs)[0])[:16]}"
        if name in _SIGNS["latitude"] | _SIGNS["longitude"] and _is_numeric(one):
            value = value.round(3) + 0  # In float32, the equator may lie at −7e-06.
        return f"{name} {value[0]:g}" if _is_numeric(one) else f"{name} {value[0]}"
    return f"{axis_name(features, axis)} {index}"


def feature_name(features: Features, column: int) -> str:
    """Its own name, or else its place."""
    if features.names is not None:
        return str(features.names[column])
    index, axes = np.unravel_index(column, features.shape), long_axes(features)
    if any(coordinates_along(features, axis) for axis in axes):
        return ", ".join(place_along(features, axis, int(index[axis])) for axis in axes)
    return str(tuple(map(int, index))) if len(axes) > 1 else f"column {column}"
