"""Files of one table, in some of which a column has only nulls, and so no type."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from streampca.sources.input import Input, Reading, UnknownWidth
from streampca.sources.tables.rule import NO_VALUES
from streampca.storage.locations import Location


def naming_features(one: Input, reading: Reading) -> Reading:
    """A reading in which the columns that are features of one file are so in every other."""
    names = () if one.features.names is None else one.features.names.tolist()
    return replace(reading, named_features=reading.named_features.union(names))


def with_blanks_settled(
    first: Input,
    locations: Sequence[Location],
    reading: Reading,
    open_file: Callable[[Location, Reading], Input],
) -> Input:
    """The first file, with each blank column read as what the next to have values shows it is."""
    blanks = {name for name, reason in first.set_aside.items() if reason == NO_VALUES}
    if first.origin is None or first.origin.key or not blanks:
        return first
    settled = reading
    for location in (one for one in locations if one is not first.origin.location):
        try:
            other = open_file(location, reading)
        except UnknownWidth:
            continue
        if other.origin and other.origin.key in blanks:
            habit = replace(reading.habit, key=other.origin.key, width=other.features.count)
            return open_file(first.origin.location, replace(reading, habit=habit))
        shown = blanks & naming_features(other, reading).named_features
        settled = replace(settled, named_features=settled.named_features | shown)
        if not (blanks := {name for name in blanks if other.set_aside.get(name) == NO_VALUES}):
            break
    return open_file(first.origin.location, settled)
