"""What a coordinate stands for, and whether two of them hold the same places."""

from dataclasses import replace

import numpy as np

from streampca.arrays import Array, is_real
from streampca.sources import times, units
from streampca.sources.labels import Coordinate, Features

_ALIASES = {
    "latitude": ("lat", "lats", "latitude", "nav_lat", "xlat"),
    "longitude": ("lon", "lons", "long", "longitude", "nav_lon", "xlong"),
    "level": ("lev", "level", "levels", "plev", "pressure", "pressure_level", "isobaricinhpa"),
    "time": ("time", "valid_time"),
}
_ALIAS_OF = {alias: role for role, aliases in _ALIASES.items() for alias in aliases}
# CF's spellings of the units that mark a latitude and a longitude, without "s" and "_".
_MARKING_UNITS = {
    "degreenorth": "latitude",
    "degreen": "latitude",
    "degreeeast": "longitude",
    "degreee": "longitude",
}
# A value may be off by this share of the grid's finest spacing, as when it has few digits,
_SPACING_SHARE = 0.01
# or by this share of the largest value, as when it has been through float32.
_FLOAT32_SHARE = 5e-7
# Angles are stored to about four decimals, which is ten metres.
_DEGREE_ROUNDING = 1e-4


def usual_name(name: str) -> str:
    """One spelling for the usual names of an axis."""
    return _ALIAS_OF.get(name.lower(), name.lower())


def declared_role(coordinate: Coordinate) -> str | None:
    """What CF's attributes say that it is."""
    unit = coordinate.attrs.get("units", "").lower().replace("degrees", "degree")
    marked = _MARKING_UNITS.get(unit.replace("_", "").replace(" ", ""))
    return coordinate.attrs.get("standard_name") or marked


def role_of(name: str, coordinate: Coordinate) -> str:
    return declared_role(coordinate) or usual_name(name)


def in_degrees(coordinate: Coordinate) -> Array:
    values = coordinate.values.astype(np.float64)
    return np.rad2deg(values) if coordinate.attrs.get("units", "").startswith("rad") else values


def latitude_of(features: Features) -> Array | None:
    """Each column's latitude in degrees. A name counts only where no attribute marks one."""
    marked = [one for one in features.coords.values() if declared_role(one) == "latitude"]
    named = [one for name, one in features.coords.items() if role_of(name, one) == "latitude"]
    # An axis that is only numbered can have the name too, beside the true latitudes of its cells.
    for one in marked or sorted(named, key=lambda one: -len(one.dims)):
        is_angle = one.attrs.get("units", "deg").lower().startswith(("deg", "rad", "°"))
        if features.dims and is_angle and is_real(one.values.dtype):
            degrees = replace(one, values=in_degrees(one))
            if not (np.abs(degrees.values) > 90 + _DEGREE_ROUNDING).any():
                return degrees.spread(features.dims, features.shape).ravel()
    return None


def comparable(found: Coordinate, wanted: Coordinate, role: str) -> tuple[Array, Array, float]:
    """Both as numbers in which equal places are under 1 apart, and the period of those (or 0)."""
    sides = [_as_dates(side) for side in (found, wanted)]
    if not all(side.values.dtype.kind == "f" for side in sides) and not _is_angle(sides, role):
        return *_as_codes(*sides), 0
    if _is_angle(sides, role):
        first, second = map(in_degrees, sides)
    else:
        first, second = _in_units_of(*sides), sides[1].values.astype(np.float64)
    tolerance = _tolerance(second, _DEGREE_ROUNDING * _is_angle(sides, role))
    wraps = role == "longitude" and np.ptp(np.nan_to_num(second)) <= 360 + tolerance
    return first / tolerance, second / tolerance, 360 / tolerance * wraps


def _is_angle(sides: list[Coordinate], role: str) -> bool:
    return role in ("latitude", "longitude") and all(is_real(one.values.dtype) for one in sides)


def _as_dates(coordinate: Coordinate) -> Coordinate:
    """Times as dates, since each side may count from another day."""
    if not times.is_cf_time(coordinate.attrs):
        return coordinate
    dates = times.decode(coordinate.values.ravel(), coordinate.attrs)
    return Coordinate(coordinate.dims, dates.reshape(coordinate.values.shape))


def _in_units_of(found: Coordinate, wanted: Coordinate) -> Array:
    values = found.values.astype(np.float64)
    own, other = found.attrs.get("units"), wanted.attrs.get("units")
    return units.converted(values, own, other) if own and other else values


def _as_codes(found: Coordinate, wanted: Coordinate) -> tuple[Array, Array]:
    """Texts, dates and ids are equal or they are not. Each distinct one gets an even number."""
    first, second = found.values.ravel(), wanted.values.ravel()
    if is_real(first.dtype) and is_real(second.dtype):
        if found.attrs.get("units") != wanted.attrs.get("units") or "f" in first.dtype.kind:
            first = _in_units_of(found, wanted).ravel()
        if "f" in (first.dtype.kind, second.dtype.kind):  # Whole numbers, with some rounding.
            first, second = np.round(first, 6), np.round(second, 6)
    elif first.dtype.kind != second.dtype.kind or first.dtype.kind == "O":
        first, second = first.astype(str), second.astype(str)
    codes = 2.0 * np.unique(np.concatenate([first, second]), return_inverse=True)[1]
    own, other = np.split(codes, [len(first)])
    return own.reshape(found.values.shape), other.reshape(wanted.values.shape)


def _tolerance(values: Array, least: float) -> float:
    distinct = np.unique(values[np.isfinite(values)])
    rounding = max(least, _FLOAT32_SHARE * np.abs(distinct).max(initial=0), 1e-300)
    if len(distinct) < 2:
        return rounding
    spacing = np.diff(distinct).min()
    # Along an axis, a neighbour must never pass for the same place.
    is_axis = values.ndim == 1 and len(distinct) == len(values)
    return max(_SPACING_SHARE * spacing, min(rounding, spacing / 4) if is_axis else rounding)
