"""Reading scores back: whose they are, and which component each column belongs to."""

import json
import re
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.engine.execute.feed import Feed
from streampca.errors import InputError, ModelError
from streampca.model.model import Model
from streampca.sources.input import Habit, Input, Reading
from streampca.sources.labels import Features
from streampca.sources.source import Source
from streampca.storage.locations import read_errors

_FACTS = ("model_id", "sample_shape", "sample_axes", "sample_dims", "label_axes")
# How columns name components, each with PC1's number: our files, `set_output`, other programs.
_COLUMN_NAMES = {r"PC(\d+)": 1, r"streamingpca(\d+)": 0, r"(?i)pc[_ ]?(\d+)": 1}
# Ours has a number if the rows' axis took its name. "mode" is the word of the EOF packages.
_AXIS_NAME = r"component(_\d+)?|mode"


def reading(given: Reading = Reading()) -> Reading:
    """How to find the scores in any file that streampca wrote."""
    return replace(given, habit=Habit(key="scores"))


def provenance(one: Input) -> dict[str, Any]:
    """What streampca wrote about some scores; nothing if another program made them."""
    with read_errors(one.name, "its attribute 'streampca' cannot be read"):
        facts = json.loads(one.attrs.get("streampca", "{}"))
        return {name: facts[name] for name in _FACTS} if facts else {}


def check_made_by(source: Source, model: Model) -> None:
    for one in source.inputs:
        if (made_by := provenance(one).get("model_id", model.id)) != model.id:
            raise ModelError(
                f"{one.name}: these scores are another model's (id {made_by}, not {model.id}). "
                "Use the model that made them, or transform again."
            )


def components(source: Source) -> dict[int, int]:
    """The column of each component, counted from 1. Unlabelled scores are the first ones."""
    named = _named_components(source.features)
    numbers = sorted(number for number, _ in named)
    if numbers == list(range(len(numbers))):  # Another program counted from 0.
        named = [(number + 1, column) for number, column in named]
    elif numbers[0] < 1 or len(set(numbers)) < len(numbers):
        raise InputError(
            f"{source.name}: its columns name the components {numbers}. Number them from 1, as "
            "PC1 is, and give each once."
        )
    return dict(sorted(named)) or {column + 1: column for column in range(source.shape[1])}


def _named_components(features: Features) -> list[tuple[int, int]]:
    """Each number with its column. A table may have other numeric columns beside its scores."""
    names = [] if features.names is None else features.names.tolist()
    for pattern, first in _COLUMN_NAMES.items():
        matches = enumerate(re.fullmatch(pattern, str(name)) for name in names)
        if named := [(int(match[1]) + 1 - first, column) for column, match in matches if match]:
            return named
    for name, axis in features.coords.items():
        is_numbered = axis.values.dtype.kind in "iuf" and axis.values.shape == features.shape
        if re.fullmatch(_AXIS_NAME, name) and is_numbered and not (axis.values % 1).any():
            return [(int(number), column) for column, number in enumerate(axis.values.flat)]
    return []


def feed(source: Source, columns: list[int]) -> Feed:
    is_all = columns == list(range(source.shape[1]))
    orders = source.aligned(source.features, source.first.name)
    return Feed(source, source.features, (), None if is_all else np.array(columns), orders)
