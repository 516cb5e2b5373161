"""CF packing and masks, decoded as netCDF4-python decodes them."""

from contextlib import suppress
from dataclasses import dataclass
from math import ceil, floor, inf, isfinite
from typing import Any

import numpy as np

from streampca.arrays import Array, is_real
from streampca.errors import InputError
from streampca.storage.containers.base import Node


@dataclass(frozen=True)
class Packing:
    """Mask on the stored numbers, then scale, then offset."""

    #: The stored type, as `_Unsigned` has it.
    dtype: np.dtype
    missing: tuple[Any, ...]
    lowest: Any
    highest: Any
    scale: Any
    offset: Any

    def __call__(self, stored: Array) -> Array:
        stored = stored.view(self.dtype)
        masks = [stored == value for value in self.missing]
        if self.lowest is not None:
            masks.append(stored < self.lowest)
        if self.highest is not None:
            masks.append(stored > self.highest)
        factors = [factor for factor in (self.scale, self.offset) if factor is not None]
        values = stored.astype(np.result_type(np.float32, stored, *factors), copy=False)
        for mask in masks:
            if mask.any():
                np.putmask(values, mask, np.nan)
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        return values


def packing_of(node: Node) -> Packing | None:
    """None where the stored numbers are the values."""
    if not is_real(node.dtype):
        return None
    signed = node.dtype.newbyteorder("=")
    unsigned = signed.kind == "i" and str(node.attribute("_Unsigned")).lower() == "true"
    dtype = np.dtype(f"u{signed.itemsize}") if unsigned else signed

    def stored(value: Any, exactly: bool = False) -> list[Any]:
        return [] if value is None else list(_as_stored(value, signed, exactly).view(dtype))

    fill = node.attribute("_FillValue", node.implied_fill)
    missing = [
        value for value in stored(fill) + stored(node.attribute("missing_value")) if value == value
    ]
    factors = [number(node.attribute(name), node, name) for name in ("scale_factor", "add_offset")]
    limits = node.attribute("valid_range")
    if np.size(limits) != 2:
        limits = [node.attribute("valid_min"), node.attribute("valid_max")]
    bounds = _packed_limits(limits, dtype, *factors) or stored(node.attribute("valid_range"), True)
    if len(bounds) != 2:
        ends = (stored(node.attribute(name), exactly=True) for name in ("valid_min", "valid_max"))
        bounds = [next(iter(end), None) for end in ends]
    if unsigned or missing or any(value is not None for value in bounds + factors):
        return Packing(dtype, tuple(set(missing)), bounds[0], bounds[1], factors[0], factors[1])
    return None


def number(value: Any, place: object, name: str) -> Any:
    """A factor as a NumPy scalar, so that its type takes part in choosing the result's."""
    if value is None:
        return None
    given = np.ravel(value)
    with suppress(ValueError, TypeError):
        given = given if is_real(given.dtype) else given.astype(float)
        if len(np.unique(given)) == 1:
            return given[0]
    raise InputError(f"{place}: its {name} is not one number. Unpack it, and write it again.")


def _packed_limits(limits: Any, dtype: np.dtype, scale: Any, offset: Any) -> list[Any]:
    """Floats that limit packed whole numbers are in unpacked units, as in old reanalyses.

    Gives them as stored numbers; or nothing, if they are not such limits.
    """
    given = [limit for limit in limits if limit is not None]
    floats = given and all(isinstance(one, float | np.floating) and isfinite(one) for one in given)
    if not floats or dtype.kind not in "iu" or (scale is None and offset is None) or scale == 0:
        return []
    ends = (-inf if limits[0] is None else limits[0], inf if limits[1] is None else limits[1])
    low, high = sorted((float(end) - float(offset or 0)) / float(scale or 1) for end in ends)
    # Half a step is allowed, since a value at a limit was rounded when it was packed.
    low, high = max(low - 0.5, np.iinfo(dtype).min), min(high + 0.5, np.iinfo(dtype).max)
    return [ceil(low), floor(high)] if low <= high else []


def _as_stored(value: Any, dtype: np.dtype, exactly: bool) -> Array:
    """An attribute in the stored type; empty if it cannot be meant as stored numbers."""
    given = np.atleast_1d(value)
    if not is_real(given.dtype):
        return np.empty(0, dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = given.astype(dtype)
    # 1e20 written as a double still means the float32 nearest to it.
    rounds = dtype.kind == "f" and not exactly and not np.isinf(cast).any()
    wraps = dtype.kind == "i" and given.dtype == f"u{dtype.itemsize}"
    return cast if rounds or wraps or (cast == given).all() else np.empty(0, dtype)


def unpacked(packing: Packing | None, values: Array) -> Array:
    """Coordinates and labels as values. Whole numbers with nothing masked stay whole."""
    if packing is None:
        return values
    native = np.array(values, values.dtype.newbyteorder("="), ndmin=1)
    decoded = packing(native).reshape(values.shape)
    # Compared as floats, since large whole numbers round on their way through.
    unchanged = values.dtype.kind in "iu" and np.array_equal(decoded, values.astype(decoded.dtype))
    return values if unchanged else decoded
