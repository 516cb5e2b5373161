"""Whether two inputs hold the same quantity: one variable, in one unit and one calendar."""

from collections.abc import Mapping
from typing import Any

from streampca.errors import InputError
from streampca.sources import times, units
from streampca.sources.alignment.grids import Sides
from streampca.sources.input import Input

_DESCRIBING = ("units", "long_name", "standard_name", "variable", "logged")


def meaning_of(one: Input, vouched_for: bool = False) -> dict[str, str]:
    """If the user has named the array, what it is called no longer counts against it."""
    stated = ("units",) if vouched_for else _DESCRIBING
    meaning = {name: one.attrs[name] for name in stated if one.attrs.get(name)}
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
        naming_it = f"say so by naming it: --key {key}, or open_source(..., key={key!r})"
        remedy = naming_it if can_name else "add its inputs to the other with update and --key"
        raise InputError(f"{both(naming, 'holds')} If they are the same quantity, {remedy}.")
    if "units" in found.keys() & wanted.keys() and not units.agree(found["units"], wanted["units"]):
        raise InputError(
            f"{both('units', 'is in')} Convert one of them, or correct its attribute 'units'."
        )
    if differ("calendar"):
        raise InputError(
            f"{both('calendar', 'has the calendar')} Convert one of them, as with xarray's "
            "convert_calendar."
        )
