"""Making the files of one source alike: one quantity, one set of columns, and labels for rows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from streampca.arrays import Array
from streampca.errors import InputError
from streampca.sources import times
from streampca.sources.alignment import Sides, check_meaning, match_columns, meaning_of
from streampca.sources.input import Input, Reading
from streampca.sources.labels import Features, Label


def made_alike(inputs: Iterator[Input], reading: Reading) -> list[Input]:
    alike = [first := next(inputs)]
    meaning = meaning_of(first)
    for one in inputs:
        sides = Sides(one.name, first.name)
        check_meaning(meaning_of(one, vouched_for=bool(reading.key)), meaning, sides)
        if not reading.key and one.attrs.get("logged") != first.attrs.get("logged"):
            logged, plain = sides if one.attrs.get("logged") else sides[::-1]
            raise InputError(
                f"{logged} has been through log1p, as its uns says, and {plain} does not say so. "
                "Choose the counts with --key, or say that they are alike with --key X."
            )
        alike.append(_with_time_named_as(first, _sharing(one, alike[-1].features, first, sides)))
    if len(alike) > 1 and not any(
        all(name in one.labels for one in alike) for name in first.labels
    ):
        return list(map(_with_file_label, alike))
    return alike


def _sharing(one: Input, previous: Features, first: Input, sides: Sides) -> Input:
    """Thousands of files need not each hold, and align, the same names and grid."""
    if one.features.equals(previous):
        return replace(one, features=previous)
    if one.features.names is None:  # A model may not need the named columns that an input lacks.
        match_columns(one.features, first.features, sides)
    return one


def _with_time_named_as(first: Input, one: Input) -> Input:
    """Archives rename their time axis, as from `time` to `valid_time`."""
    own, wanted = (
        [name for name, label in side.labels.items() if times.has_epoch(label.attrs)]
        for side in (one, first)
    )
    if len(own) != 1 or len(wanted) != 1 or wanted[0] in one.labels:
        return one
    return replace(one, labels={wanted[0]: one.labels[own[0]], **one.labels})


def _with_file_label(one: Input) -> Input:
    """With no label of its own, only its file can say where a row of the output came from."""
    assert one.origin
    return replace(one, labels={"file": Label(partial(_repeated, str(one.origin.location)))})


def _repeated(text: str, rows: range) -> Array:
    return np.broadcast_to(np.array(text, object), len(rows))
