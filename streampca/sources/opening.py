"""From whatever the user gives to a source."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from streampca.errors import InputError
from streampca.sources.files import find_files, open_file
from streampca.sources.gaps import with_gaps_marked
from streampca.sources.input import Habit, Input, Reading, UnknownWidth
from streampca.sources.objects import open_object
from streampca.sources.source import Source
from streampca.sources.stacking import made_alike
from streampca.sources.tables.drift import naming_features, with_blanks_settled
from streampca.storage.locations import Location


def open_source(
    path: Any,
    *,
    key: str | None = None,
    sample_axes: int | str | Sequence[int | str] | None = None,
    rows: slice | None = None,
    id_columns: str | Sequence[str] | None = None,
    missing_value: float | Sequence[float] | None = None,
    unwritten: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Source:
    """Describe the matrix in some files, without reading its rows.

    Parameters
    ----------
    path : path, glob, URL or a list of those; or an array, frame or AnnData
        Rows are stacked in the order given, and a glob's matches are sorted.
    key : str, optional
        The array inside each file. Default: the format's main array, or the only matrix.
    sample_axes : axis numbers or names, optional
        The axes that count samples; the others are flattened into features, in C order.
        Default: the format's convention, or else axis 0.
    rows : slice, optional
        The stacked rows to use.
    id_columns : names, optional
        The columns of a table that label its rows and are not features.
    missing_value : number or numbers, optional
        Stored numbers that mean missing, such as -9999.
    unwritten : {"fill", "skip"}, optional
        Read chunks that were never written as the fill value, or leave their rows out.
    storage_options : dict, optional
        Passed to fsspec for URLs.
    """
    reading = Reading(
        key, sample_axes, id_columns, rows, storage_options, missing_value, unwritten, alone=True
    )
    source = as_source(path, reading)
    return replace(source, request=None if isinstance(path, Source) else (path, reading))


def names_files(data: Any) -> bool:
    paths = data if isinstance(data, list | tuple) else [data]
    return bool(paths) and all(isinstance(path, str | os.PathLike) for path in paths)


def as_source(data: Any, reading: Reading) -> Source:
    if isinstance(data, Source):
        data = _reconsidered(data, reading)
        return data if reading.rows is None else data.part(range(data.shape[0])[reading.rows])
    if names_files(data):
        return open_files(find_files(data, reading), reading)
    return stack([open_object(data, reading)], reading)


def _reconsidered(source: Source, reading: Reading) -> Source:
    """A source was opened before it met the settings, or the model, that it is used with."""
    # The weights may be a column that was taken for a feature, and a feature one that was not.
    has_weights = bool(reading.weight_key) and reading.weight_key not in source.first.labels
    lacks_features = not reading.named_features.isdisjoint(source.set_aside)
    has_other_habit = reading.habit.width is not None and reading.habit != source.habit
    if source.request and (has_weights or lacks_features or has_other_habit):
        data, own = source.request
        names = ("habit", "weight_key", "named_features", "alone")
        return as_source(data, replace(own, **{name: getattr(reading, name) for name in names}))
    return source


def open_files(locations: Sequence[Location], reading: Reading) -> Source:
    if not locations:
        raise InputError("No input is left to read. Give one or more data files.")
    reading = replace(reading, alone=reading.alone and len(locations) == 1)
    place, first = _first_with_width(locations, reading)
    first = with_blanks_settled(first, locations, reading, open_file)
    later = replace(naming_features(first, reading), habit=_habit(first, reading))
    inputs = (first if at == place else open_file(one, later) for at, one in enumerate(locations))
    return stack(made_alike(inputs, reading), reading)


def _first_with_width(locations: Sequence[Location], reading: Reading) -> tuple[int, Input]:
    for place, location in enumerate(locations[:-1]):
        with suppress(UnknownWidth):
            return place, open_file(location, reading)
    return len(locations) - 1, open_file(locations[-1], reading)


def stack(inputs: Sequence[Input], reading: Reading) -> Source:
    inputs = [with_gaps_marked(one, reading) for one in inputs]
    if reading.key is not None:
        inputs = [replace(one, key_is_given=True) for one in inputs]
    return Source.of(inputs, _habit(inputs[0], reading), reading.rows)


def _habit(first: Input, reading: Reading) -> Habit:
    earlier = reading.habit
    return Habit(
        first.origin.key if first.origin else reading.key or earlier.key,
        earlier.sample_axes if reading.sample_axes is None else reading.sample_axes,
        earlier.id_columns if reading.id_columns is None else reading.id_columns,
        earlier.width or first.features.count,
        reading.required_key is not None,
        reading.missing_value,
        reading.unwritten,
    )
