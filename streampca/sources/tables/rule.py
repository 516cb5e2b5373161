"""The one rule that says which columns of a table are its features."""

import re
from collections.abc import Sequence
from math import inf
from typing import Any

from streampca.errors import InputError, listing
from streampca.sources.input import Reading, UnknownWidth
from streampca.sources.tables.choice import Choice
from streampca.sources.tables.columns import (
    NUMERIC,
    Column,
    Kind,
    Sampler,
    vector_length,
)

NO_VALUES = "no values"
# After the plain names come those that pandas, Dask and R give an unnamed index when they save it.
_IDENTIFIER = re.compile(
    r"(.*_)?id|index|__index_level_\d+__|__null_dask_index__|Unnamed: 0(\.\d+)?|", re.IGNORECASE
)
_NUMBER = r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?"
_NUMBER_TEXT = re.compile(rf"\s*{_NUMBER}\s*")
_VECTOR_TEXT = re.compile(rf"\[\s*{_NUMBER}[,\s][-+.,\deE\s]*\]")
# Embeddings often have a few scores or prices beside them. This many floats are data of their own.
MANY_FLOATS = 5
_REASONS = {
    Kind.VECTOR: "lists that were not chosen",
    Kind.BLANK: NO_VALUES,
    Kind.TEXT: "text",
    Kind.TIME: "dates or times",
    Kind.CATEGORY: "categories",
    Kind.NESTED: "nested values",
    Kind.PICKLED: "objects in a pickle",
    Kind.OTHER: "not numbers",
}


def choose(columns: Sequence[Column], sample: Sampler, reading: Reading, place: object) -> Choice:
    """The features: one column of vectors, or else the numeric columns that are not labels."""
    reasons = _labels_by_request(columns, reading, place)
    free = [at for at in range(len(columns)) if at not in reasons]
    scalars = _scalars(columns, free, sample, reading)
    vector = _vector(columns, free, scalars, sample, reading, place)
    if vector is None:
        _check_scalars(columns, free, scalars, sample, reading, place)
        features, width = scalars, None
    else:
        features, width = [vector], _width(columns, vector, sample, reading, place)
        reasons |= dict.fromkeys(scalars, f"beside the vectors in {columns[vector].name!r}")
    chosen = set(features)
    others = (at for at in range(len(columns)) if at not in chosen)
    set_aside = {at: reasons.get(at) or _reason(columns, at, sample, reading) for at in others}
    return Choice(columns, features, width, set_aside)


def _labels_by_request(
    columns: Sequence[Column], reading: Reading, place: object
) -> dict[int, str]:
    """The columns that the user, or the table itself, has set apart."""
    names = [column.name for column in columns]
    # A frame's columns may be named by numbers.
    given = None if reading.id_columns is None else tuple(map(str, reading.id_columns))
    if given:
        Reading(id_columns=given).label_columns(names, place)
    ids = set(map(str, reading.habit.id_columns) if given is None else given)
    reasons = {}
    for at, column in enumerate(columns):
        if column.name == reading.weight_key:
            reasons[at] = "the weights"
        elif column.name in ids:
            reasons[at] = "named in id_columns"
        elif column.role and (
            column.name not in reading.named_features or names.count(column.name) > 1
        ):
            reasons[at] = column.role
    return reasons


def _scalars(
    columns: Sequence[Column], free: list[int], sample: Sampler, reading: Reading
) -> list[int]:
    """The features, if they are not a column of vectors."""
    named = reading.named_features
    numbers: list[int] = []
    ids: list[int] = []
    blanks: list[int] = []
    for at in free:
        name, kind = columns[at][:2]
        if name in named and kind not in (Kind.VECTOR, Kind.NESTED, Kind.COMPLEX, Kind.TIME):
            numbers.append(at)
        elif kind in NUMERIC:
            is_id = _IDENTIFIER.fullmatch(name) and _is_whole(kind, at, sample)
            (ids if is_id else numbers).append(at)
        elif kind is Kind.BLANK:
            blanks.append(at)
    if not named:
        # A model with no names, or an earlier file, may show by its width that these count.
        for doubtful in (blanks, ids):
            if len(numbers) + len(doubtful) == reading.habit.width:
                return sorted(numbers + doubtful)
    return numbers


def _is_whole(kind: Kind, at: int, sample: Sampler) -> bool:
    """One null is enough for pandas to turn a column of integers into floats."""
    if kind is Kind.FLOAT:
        return all(value != value or float(value).is_integer() for value in sample(at))
    return kind is Kind.INTEGER


def _vector(
    columns: Sequence[Column],
    free: list[int],
    scalars: list[int],
    sample: Sampler,
    reading: Reading,
    place: object,
) -> int | None:
    """The position of the column of vectors; None if the scalars are the features."""
    vectors = {columns[at].name: at for at in free if columns[at].kind is Kind.VECTOR}
    blanks = {columns[at].name: at for at in free if columns[at].kind is Kind.BLANK}
    if (key := reading.key or reading.habit.key) and key in (keyed := blanks | vectors):
        return keyed[key]
    if not reading.key:
        if not vectors or any(columns[at].name in reading.named_features for at in scalars):
            return None
        if not reading.required_key:
            return _plausible(columns, vectors, scalars, sample, reading, place)
    raise InputError(
        f"{place}: it has no list column {key!r}, and the key must name one of its list columns: "
        f"{listing(vectors) or 'none'}."
    )


def _plausible(
    columns: Sequence[Column],
    vectors: dict[str, int],
    scalars: list[int],
    sample: Sampler,
    reading: Reading,
    place: object,
) -> int | None:
    """The only reading that is plausible, where no key or name decides."""
    widths = {name: _own_width(columns, at, sample) for name, at in vectors.items()}
    fitting = [name for name, width in widths.items() if width == reading.habit.width]
    if len(fitting) + (len(scalars) == reading.habit.width) == 1:
        return vectors[fitting[0]] if fitting else None
    name, width = max(widths.items(), key=lambda item: item[1])
    rivals = bool(width) and _are_rivals(columns, scalars, width)
    if len(vectors) == 1 and not rivals:
        return vectors[name]
    found, advice = f"the lists in {listing(vectors)}", f"To read the lists, set key to {name!r}."
    if len(scalars) > 1:
        names = listing(columns[at].name for at in scalars)
        found += f", or its {len(scalars):,} numeric columns ({names})"
        advice += f" To read the numeric columns, name {listing(map(repr, vectors))} in id_columns."
    raise InputError(f"{place}: its features could be {found}. {advice}")


def _are_rivals(columns: Sequence[Column], scalars: list[int], width: float) -> bool:
    """Whether the scalars are too many to be mere labels of vectors so long."""
    floats = sum(columns[at].kind is Kind.FLOAT for at in scalars)
    return len(scalars) >= max(2, width) or floats >= MANY_FLOATS


def _own_width(columns: Sequence[Column], at: int, sample: Sampler) -> int:
    if columns[at].kind is Kind.BLANK:
        return 0
    return columns[at].width or next(filter(None, map(vector_length, sample(at))), 0)


def _width(
    columns: Sequence[Column], at: int, sample: Sampler, reading: Reading, place: object
) -> int:
    if width := _own_width(columns, at, sample) or reading.habit.width:
        return width
    raise UnknownWidth(
        f"{place}: its list column {columns[at].name!r} holds no values. Check the key, "
        "or name that column in id_columns."
    )


def _check_scalars(
    columns: Sequence[Column],
    free: list[int],
    scalars: list[int],
    sample: Sampler,
    reading: Reading,
    place: object,
) -> None:
    is_settled = reading.habit.width is not None or reading.named_features
    for at in free:
        name, kind = columns[at][:2]
        if kind is Kind.COMPLEX:
            raise InputError(
                f"{place}: {name!r} holds complex numbers, and PCA needs real numbers. "
                "Name it in id_columns to leave it out."
            )
        if kind is Kind.PICKLED and not is_settled and not _are_rivals(columns, scalars, inf):
            raise InputError(
                f"{place}: {name!r} is in a pickle that holds numbers, and no pickle is ever run. "
                "Save the frame as Parquet, or name that column in id_columns to leave it out."
            )
        texts = sample(at) if kind is Kind.TEXT and not is_settled else []
        width = (
            len(re.findall(_NUMBER, max(texts, key=len))) if _all_match(_VECTOR_TEXT, texts) else 0
        )
        if width and not _are_rivals(columns, scalars, width):
            raise InputError(
                f"{place}: {name!r} holds vectors written as text. Store them as lists, or name "
                "it in id_columns to leave it out. (Dask turns lists into text unless its "
                "setting dataframe.convert-string is False.)"
            )
    if not scalars:
        # Another file of the same input may show what a column of nulls is.
        error = UnknownWidth if any(one.kind is Kind.BLANK for one in columns) else InputError
        found = (f"{columns[at].name} ({_reason(columns, at, sample, reading)})" for at in free)
        raise error(
            f"{place}: it has no numeric columns to use as features. "
            f"Its columns are: {listing(found) or 'all labels'}."
        )


def _reason(columns: Sequence[Column], at: int, sample: Sampler, reading: Reading) -> str:
    kind = columns[at].kind
    if kind in NUMERIC:
        return "an identifier"
    # Only the first of many files is worth a look at its text.
    if kind is Kind.TEXT and reading.habit.width is None and _all_match(_NUMBER_TEXT, sample(at)):
        return "numbers stored as text"
    return _REASONS.get(kind, _REASONS[Kind.OTHER])


def _all_match(pattern: re.Pattern[str], values: list[Any]) -> bool:
    texts = [value for value in values if value not in ("", "NA", "nan")]
    return bool(texts) and all(isinstance(text, str) and pattern.fullmatch(text) for text in texts)
