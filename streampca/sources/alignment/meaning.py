"""Whether two inputs hold the same quantity: one variable, unit, level and calendar."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from streampca.arrays import is_real, is_sparse
from streampca.errors import InputError
from streampca.sources import times, units
from streampca.sources.alignment.coordinates import role_of, usual_name
from streampca.sources.alignment.grids import Sides
from streampca.sources.input import Input
from streampca.sources.labels import Coordinate
from streampca.storage.locations import read_errors

_DESCRIBING = ("units", "long_name", "standard_name", "variable", "logged")
# What starts the name of a scalar coordinate among the other facts, as in "at level".
_AT = "at "
_VERTICAL_OR_HORIZONTAL = ("level", "depth", "height", "altitude", "latitude", "longitude")
# Scalar coordinates are compared to about the digits that float32 keeps.
_ROUNDING = 1e-5
# So many rows and columns are enough to tell counts from logarithms.
_SAMPLE_SIDE = 256
COUNTS = {"counts": "whole numbers"}


def scalar_places(coords: Mapping[str, Coordinate]) -> dict[str, str]:
    """Where a selection of one level or one latitude was made. Members and times do not count."""
    places = {}
    for name, one in coords.items():
        if one.dims or not is_real(one.values.dtype) or not np.isfinite(one.values).all():
            continue
        roles = (role_of(name, one), usual_name(name))
        known = [role for role in roles if role in _VERTICAL_OR_HORIZONTAL]
        if known or "positive" in one.attrs or one.attrs.get("axis") in ("X", "Y", "Z"):
            place = f"{one.values.item():.8g} {one.attrs.get('units', '')}"
            places[_AT + (known or [usual_name(name)])[0]] = place.strip()
    return places


def holds_counts(one: Input) -> bool:
    """Whether these are cells, and their first values are whole numbers and not all zero."""
    matrix = one.matrix
    if "obs_names" not in one.labels or one.attrs.get("logged"):
        return False
    if one.stored_dtype.kind != "f" or matrix.is_lazy or not matrix.shape[0]:
        return one.stored_dtype.kind in "iu"
    rows, columns = (range(min(size, _SAMPLE_SIDE)) for size in matrix.shape)
    with read_errors(one.name):
        for block in matrix.blocks(rows, columns, len(rows)):
            values = block.data if is_sparse(block) else block
            if len(values := values[np.isfinite(values) & (values != 0)]):
                return not (values % 1).any()
    return False


def first_stated(inputs: Sequence[Input]) -> dict[str, str]:
    """Each fact as the first input to state it does."""
    meaning: dict[str, str] = {}
    for one in inputs:
        meaning = meaning_of(one) | meaning
    return meaning | COUNTS if "logged" not in meaning and holds_counts(inputs[0]) else meaning


def meaning_of(one: Input, vouched_for: bool = False) -> dict[str, str]:
    """If the user has named the array, what it is called no longer counts against it."""
    stated = ("units",) if vouched_for else _DESCRIBING
    meaning = {name: one.attrs[name] for name in stated if one.attrs.get(name)}
    meaning |= {name: place for name, place in one.attrs.items() if name.startswith(_AT)}
    dated = (label.attrs for label in one.labels.values() if times.has_epoch(label.attrs))
    if attrs := next(dated, None):
        meaning["calendar"] = times.calendar_of(attrs)
    return meaning


def check_meaning(
    found: Mapping[str, Any], wanted: Mapping[str, Any], sides: Sides, can_name: bool = True
) -> None:
    """Refuse what both sides state, and state differently. `can_name`: the call takes a key."""

    def differ(name: str) -> bool:
        return name in found and name in wanted and found[name].lower() != wanted[name].lower()

    def both(name: str, verb: str) -> str:
        return f"{sides.found} {verb} {found[name]!r}, and {sides.wanted} {verb} {wanted[name]!r}."

    # A standard name says what a variable is, whatever it is called.
    naming = "standard_name" if "standard_name" in found.keys() & wanted.keys() else "variable"
    if "variable" in found and differ(naming):
        key = found["variable"]
        naming_it = (
            f"say so by naming it: give open_source(..., key={key!r}) in place of that input, or "
            f"--key {key} to an update or a transform of that input alone"
        )
        remedy = naming_it if can_name else "add its inputs to the other with update and --key"
        raise InputError(f"{both(naming, 'holds')} If they are the same quantity, {remedy}.")
    if "units" in found.keys() & wanted.keys() and not units.agree(found["units"], wanted["units"]):
        raise InputError(
            f"{both('units', 'is in')} Convert one of them, or correct its attribute 'units'."
        )
    for name in found.keys() & wanted.keys():
        if name.startswith(_AT) and not _is_same_place(found[name], wanted[name], name):
            raise InputError(
                f"{both(name, f'is {name}')} If they belong together all the same, drop that "
                "coordinate from one of them, as with xarray's drop_vars."
            )
    for logged, counts, names in ((found, wanted, sides), (wanted, found, sides[::-1])):
        if "logged" in logged and "counts" in counts:
            raise InputError(
                f"The values of {names[0]} have been through log1p, and those of {names[1]} are "
                "whole numbers. Normalise and log both in the same way, or neither."
            )
    if differ("calendar"):
        raise InputError(
            f"{both('calendar', 'has the calendar')} Convert one of them, as with xarray's "
            "convert_calendar."
        )


def _is_same_place(found: str, wanted: str, name: str) -> bool:
    (own, _, own_unit), (other, _, unit) = found.partition(" "), wanted.partition(" ")
    value = np.array(float(own))
    if name == _AT + "longitude":
        value += 360 * np.round((float(other) - value) / 360)
    elif own_unit and unit and name != _AT + "latitude":
        value = units.converted(value, own_unit, unit)
    return bool(np.isclose(value, float(other), rtol=_ROUNDING, atol=_ROUNDING))
