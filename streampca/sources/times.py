"""CF times: numbers with units such as "days since 1970-01-01", and a calendar."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.errors import require

_SECONDS = {
    "days": 86400,
    "hours": 3600,
    "minutes": 60,
    "seconds": 1,
    "milliseconds": 1e-3,
    "microseconds": 1e-6,
    "nanoseconds": 1e-9,
}
_SHORT = {"d": "days", "h": "hours", "hr": "hours", "min": "minutes", "ms": "milliseconds"}
_SHORT |= {"s": "seconds", "sec": "seconds"}
_NUMPY_UNITS = dict(zip(("D", "h", "m", "s", "ms", "us", "ns"), _SECONDS, strict=True))
_REAL_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")


def is_cf_time(attrs: Mapping[str, Any]) -> bool:
    unit, since, _ = attrs.get("units", "").partition(" since ")
    return bool(since) and _plural(unit) in _SECONDS


def _plural(unit: str) -> str:
    unit = unit.strip().lower()
    return _SHORT.get(unit) or _SHORT.get(unit.removesuffix("s"), unit.removesuffix("s") + "s")


def encode(values: Array) -> tuple[Array, dict[str, str]]:
    """NumPy's dates or durations, as whole numbers and their attributes."""
    if np.datetime_data(values.dtype)[0] not in _NUMPY_UNITS:
        values = values.astype(f"{values.dtype.kind}8[s]")
    unit = _NUMPY_UNITS[np.datetime_data(values.dtype)[0]]
    dated = {"units": f"{unit} since 1970-01-01", "calendar": "proleptic_gregorian"}
    return values.view(np.int64), dated if values.dtype.kind == "M" else {"units": unit}


def convert(values: Array, attrs: Mapping[str, Any], units: str) -> Array:
    """The same instants in other units, in one calendar."""
    cftime = require("cftime", "Converting times")
    own_unit, own_epoch = attrs["units"].split(" since ")
    unit, epoch = units.split(" since ")
    calendar = attrs.get("calendar", "standard").lower()
    start = cftime.num2date(0, f"seconds since {own_epoch}", calendar)
    lead = float(cftime.date2num(start, f"seconds since {epoch}", calendar))
    seconds = values.astype(np.float64) * _SECONDS[_plural(own_unit)] + lead
    return seconds / _SECONDS[_plural(unit)]


def decode(values: Array, attrs: Mapping[str, Any]) -> Array:
    """As NumPy's dates, or as text in a model calendar, which NumPy does not have."""
    calendar = attrs.get("calendar", "standard").lower()
    codes = {f"{unit} since 1970-01-01": code for code, unit in _NUMPY_UNITS.items()}
    if attrs["units"] in codes and values.dtype == np.int64 and calendar in _REAL_CALENDARS:
        dates = values.view(f"M8[{codes[attrs['units']]}]")
        return dates.astype(np.result_type(dates.dtype, "M8[s]"))
    seconds = convert(values, attrs, "seconds since 1970-01-01")
    if calendar in _REAL_CALENDARS:
        return np.rint(seconds * 1e6).astype("M8[us]")
    cftime, known = require("cftime", "Converting times"), np.isfinite(seconds)
    texts = np.full(len(seconds), "", object)
    found = cftime.num2date(seconds[known], "seconds since 1970-01-01", calendar)
    texts[known] = [date.isoformat() for date in found]
    return texts
