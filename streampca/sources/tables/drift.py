"""Files of one table, in some of which a column has only nulls, and so no type."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from streampca.sources.input import Input, Reading
from streampca.sources.tables.rule import NO_VALUES


def read_alike(
    inputs: Sequence[Input], reading: Reading, reopen: Callable[[int, Reading], Input]
) -> list[Input]:
    """The inputs, with each blank column read as what the other files show it to be."""
    blanks = {
        at: names
        for at, one in enumerate(inputs)
        if (names := {name for name, reason in one.set_aside.items() if reason == NO_VALUES})
    }
    if not blanks:
        return list(inputs)
    named = (one.features.names for one in inputs if one.features.names is not None)
    features = frozenset(name for names in named for name in names.tolist())
    by_key = {one.origin.key: one for one in inputs if one.origin and one.origin.key}
    alike = list(inputs)
    for at, names in blanks.items():
        if key := next((key for key in by_key if key in names), None):
            habit = replace(reading.habit, key=key, width=by_key[key].features.count)
            alike[at] = reopen(at, replace(reading, habit=habit))
        elif shown := names & features:
            alike[at] = reopen(at, replace(reading, named_features=reading.named_features | shown))
    return alike
