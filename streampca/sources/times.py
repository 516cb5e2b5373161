"""CF times: numbers with units such as "days since 1970-01-01", and a calendar."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.errors import InputError, require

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


_SAME_CALENDARS = {"365_day": "noleap", "366_day": "all_leap"}
_SAME_CALENDARS |= dict.fromkeys(_REAL_CALENDARS, "standard")
_MONTHS = {"months": 1, "years": 12}
_UNIX = "seconds since 1970-01-01"


def has_epoch(attrs: Mapping[str, Any]) -> bool:
    return " since " in attrs.get("units", "")


def calendar_of(attrs: Mapping[str, Any]) -> str:
    """One name for the calendars in which a modern date is the same day."""
    calendar = attrs.get("calendar", "standard").lower()
    return _SAME_CALENDARS.get(calendar, calendar)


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


def convert(values: Array, attrs: Mapping[str, Any], wanted: Mapping[str, Any]) -> Array:
    """The same instants, counted in another unit or from another day."""
    if is_cf_time(attrs) and is_cf_time(wanted):
        (own_unit, own_epoch), (unit, epoch) = _in_seconds(attrs), _in_seconds(wanted)
    else:
        (own_unit, own_epoch, own_day), (unit, epoch, day) = _in_months(attrs), _in_months(wanted)
        if not (own_unit and unit and own_day == day):
            raise InputError(
                f"Times in {attrs['units']!r} cannot be given in {wanted['units']!r}, since months "
                "differ in length. Save the inputs with one unit of time."
            )
    return (values.astype(np.float64) * own_unit + (own_epoch - epoch)) / unit


def _in_seconds(attrs: Mapping[str, Any]) -> tuple[float, float]:
    """The length of the unit, and the time from 1970 to the epoch."""
    cftime = require("cftime", "Converting times")
    unit, epoch = attrs["units"].split(" since ")
    calendar = attrs.get("calendar", "standard").lower()
    start = cftime.num2date(0, f"seconds since {epoch}", calendar)
    return _SECONDS[_plural(unit)], float(cftime.date2num(start, _UNIX, calendar))


def _in_months(attrs: Mapping[str, Any]) -> tuple[int, int, int]:
    """The months in the unit (0 if it is not whole months), the epoch's month, and its day."""
    unit, epoch = attrs["units"].split(" since ")
    year, month, day = [*map(int, re.findall(r"\d+", epoch)), 1, 1, 1][:3]
    return _MONTHS.get(_plural(unit), 0), 12 * year + month, day


def decode(values: Array, attrs: Mapping[str, Any]) -> Array:
    """As NumPy's dates, or as text in a model calendar, which NumPy does not have."""
    calendar = attrs.get("calendar", "standard").lower()
    codes = {f"{unit} since 1970-01-01": code for code, unit in _NUMPY_UNITS.items()}
    if attrs["units"] in codes and values.dtype == np.int64 and calendar in _REAL_CALENDARS:
        dates = values.view(f"M8[{codes[attrs['units']]}]")
        return dates.astype(np.result_type(dates.dtype, "M8[s]"))
    seconds = convert(values, attrs, {"units": _UNIX, "calendar": calendar})
    if calendar in _REAL_CALENDARS:
        return np.rint(seconds * 1e6).astype("M8[us]")
    cftime, known = require("cftime", "Converting times"), np.isfinite(seconds)
    texts = np.full(len(seconds), "", object)
    found = cftime.num2date(seconds[known], _UNIX, calendar)
    texts[known] = [date.isoformat() for date in found]
    return texts
