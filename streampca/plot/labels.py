"""Finding the per-row values that colour the points, and reading them for a sample."""

from contextlib import suppress
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.errors import InputError, SettingsError, StreamPCAError, listing
from streampca.plot.text import readable, shortened
from streampca.sources.files import arrays_in
from streampca.sources.labels import Label
from streampca.sources.row_labels import stacked_label
from streampca.sources.source import Source

_ROWS_AT_ONCE = 2**17


def find_label(source: Source, key: str) -> Label | None:
    try:
        return stacked_label(source, {one: one.per_row(key) for one in source.inputs})
    except InputError:
        return None


def label_names(source: Source) -> list[str]:
    first, others = source.first, []
    with suppress(StreamPCAError):  # The list is only advice, in another error.
        if first.frames:
            others = list(map(str, first.frames()[0].columns))
        elif first.origin:
            arrays, per_row = arrays_in(first.origin.location)[1], first.matrix.shape[:1]
            others = [array["key"] for array in arrays if array["shape"] == per_row]
    return list(dict.fromkeys([*first.labels, *others]))


def no_such_label(source: Source, key: str, elsewhere: str = "") -> InputError:
    return InputError(
        f"{source.name}: it has no label {key!r} with one value for each row. "
        f"Its labels are: {listed(label_names(source))}.{elsewhere}"
    )


def listed(names: list[str]) -> str:
    return listing((readable(shortened(name, 40)) for name in names), 30) or "none"


def given_label(values: Any, rows: int) -> Label:
    if np.shape(values) != (rows,):
        raise SettingsError(
            f"color has the shape {np.shape(values)}, and there are {rows:,} rows. Give one value "
            "for each row, or the key of a label."
        )
    if getattr(getattr(values, "dtype", None), "tz", None):
        values = getattr(values, "array", values).tz_convert(None)
    return Label.held(values)


def values_at(label: Label, rows: Array) -> Array:
    """The values of some sorted rows, with no more than a run of the others in memory."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows // _ROWS_AT_ONCE)) + 1) if len(rows) else []
    found = [label.read(range(int(run[0]), int(run[-1]) + 1))[run - run[0]] for run in runs]
    return np.concatenate(found) if found else np.empty(0)
