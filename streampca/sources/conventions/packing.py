"""CF packing and masks, decoded as netCDF4-python decodes them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.arrays import Array, is_real
from streampca.containers.base import Node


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
    signed = node.dtype.newbyteorder("=")
    unsigned = signed.kind == "i" and str(node.attribute("_Unsigned")).lower() == "true"
    dtype = np.dtype(f"u{signed.itemsize}") if unsigned else signed

    def stored(value: Any, exactly: bool = False) -> list[Any]:
        return [] if value is None else list(_as_stored(value, signed, exactly).view(dtype))

    fill = node.attribute("_FillValue", node.implied_fill)
    missing = [
        value for value in stored(fill) + stored(node.attribute("missing_value")) if value == value
    ]
    bounds = stored(node.attribute("valid_range"), exactly=True)
    if len(bounds) != 2:
        limits = (stored(node.attribute(name), exactly=True) for name in ("valid_min", "valid_max"))
        bounds = [next(iter(limit), None) for limit in limits]
    factors = [_number(node.attribute(name)) for name in ("scale_factor", "add_offset")]
    if unsigned or missing or any(value is not None for value in bounds + factors):
        return Packing(dtype, tuple(set(missing)), bounds[0], bounds[1], factors[0], factors[1])
    return None


def _number(value: Any) -> Any:
    # As a NumPy scalar, so that its type takes part in choosing the result's.
    return np.asarray(value)[()] if isinstance(value, int | float | np.number) else None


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


def unpacked(node: Node, values: Array) -> Array:
    """Coordinates and labels as values. Whole numbers with nothing masked stay whole."""
    packing = packing_of(node) if is_real(values.dtype) else None
    if packing is None:
        return values
    native = np.array(values, values.dtype.newbyteorder("="), ndmin=1)
    decoded = packing(native).reshape(values.shape)
    # Compared as floats, since large whole numbers round on their way through.
    unchanged = values.dtype.kind in "iu" and np.array_equal(decoded, values.astype(decoded.dtype))
    return values if unchanged else decoded
