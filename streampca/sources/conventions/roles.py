"""What a variable is, by its name and its CF attributes, in a file or in memory."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from streampca.sources.labels import Coordinate

#: Gives an attribute by its name, or None.
Attributes: TypeAlias = Callable[[str], Any]

_KEPT = ("units", "calendar", "standard_name", "long_name", "axis", "positive")
_POINTERS = ("coordinates", "bounds", "climatology", "ancillary_variables", "cell_measures")
_DEGREES = re.compile("degrees?_?(north|east|N|E)")
_VERTICAL = ("lev", "level", "plev", "depth", "height", "pressure_level")
# What xarray calls an array with no name when it writes one.
_UNNAMED = "__xarray_dataarray_variable__"


def kept_attributes(get: Attributes) -> dict[str, Any]:
    return {name: value for name in _KEPT if isinstance(value := get(name), str)}


def is_our_output(get: Attributes) -> bool:
    return get("model_id") is not None or get("streampca") is not None


def meaning(get: Attributes, variable: Any) -> dict[str, Any]:
    """What an array's attributes, and its name if it is a variable's, say that its values are."""
    found = {name: get(name) for name in ("units", "standard_name", "long_name", "streampca")}
    if variable and variable != _UNNAMED and not is_our_output(get):
        found["variable"] = variable
    return {name: value for name, value in found.items() if isinstance(value, str)}


def data_variables(matrices: list[str], variables: Mapping[str, Attributes]) -> list[str]:
    """The matrices that are not the coordinates, bounds or flags of another variable."""
    serving = {
        name.rpartition("/")[2]
        for get in variables.values()
        for pointer in _POINTERS
        for name in str(get(pointer) or "").split()
    }
    names = {key: key.rpartition("/")[2] for key in matrices}
    return [
        key
        for key, name in names.items()
        if name not in serving
        and not name.endswith(("_bnds", "_bounds"))
        and not is_position(name, variables[key])
    ]


def is_position(name: str, get: Attributes) -> bool:
    """Whether a variable is a latitude or a longitude."""
    return name.lower() in ("lat", "lon", "latitude", "longitude") or declares_position(get)


def declares_position(get: Attributes) -> bool:
    in_degrees = _DEGREES.fullmatch(str(get("units"))) is not None
    return in_degrees or str(get("standard_name")) in ("latitude", "longitude")


def is_time(name: str, coordinate: Coordinate | None) -> bool:
    attrs = coordinate.attrs if coordinate else {}
    return (
        name.lower() in ("time", "valid_time")
        or attrs.get("axis") == "T"
        or attrs.get("standard_name") == "time"
        or " since " in attrs.get("units", "")
        or (coordinate is not None and coordinate.values.dtype.kind == "M")
    )


def is_geographic(dim: str, coords: Mapping[str, Coordinate]) -> bool:
    """Whether an axis is one of a map's, or the vertical. A list of stations is neither."""
    own = coords[dim].attrs if dim in coords else {}
    vertical = dim.lower() in _VERTICAL or own.get("axis") == "Z" or "positive" in own
    curvilinear = any(
        dim in one.dims and len(one.dims) > 1 and is_position(name, one.attrs.get)
        for name, one in coords.items()
    )
    return vertical or curvilinear or is_position(dim, own.get)
