"""From the text of the options to the values that the engine takes."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from streampca.cli.options import ReadingOptions, ResourceOptions, StatisticsOptions
from streampca.errors import SettingsError
from streampca.settings import Rank, Resources, checked_rank, spells_mask
from streampca.sources.input import Reading
from streampca.sources.labels import Features
from streampca.storage.locations import Location, read_errors


def rank_of(text: str) -> Rank:
    return checked_rank(None if text.lower() in ("all", "none") else _number(text))


def shard_of(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or int(found[1]) >= int(found[2]):
        raise SettingsError(f"--shard is {text!r}. Use I/N, with I from 0 to N − 1, as in 0/8.")
    return int(found[1]), int(found[2])


def resources_of(resources: ResourceOptions) -> Resources:
    return Resources(resources.memory, resources.workers, resources.scheduler, resources.progress)


def reading_of(
    read: ReadingOptions, statistics: StatisticsOptions = StatisticsOptions()
) -> Reading:
    axes = None if read.sample_axes is None else list(map(_number, _items(read.sample_axes)))
    id_columns = None if read.id_columns is None else _items(read.id_columns)
    rows = None if read.rows is None else _slice(read.rows)
    options = None if read.storage_options is None else _json_object(read.storage_options)
    markers = None if read.missing_value is None else list(map(_number, _items(read.missing_value)))
    given = Reading(read.key, axes, id_columns, rows, options, markers, read.unwritten)
    named = frozenset(_items(statistics.columns or ""))
    return replace(given, named_features=named, weight_key=statistics.sample_weight)


def option_files(*groups: ReadingOptions | StatisticsOptions | ResourceOptions) -> list[Location]:
    """The files that options name, as @FILE or as the scheduler's. They are inputs too."""
    given = [(name, str(text)) for group in groups for name, text in vars(group).items()]
    paths = [text[1:] for _, text in given if text.startswith("@")]
    paths += [text for name, text in given if name == "scheduler"]
    return [Location.of(path) for path in map(os.path.expanduser, paths) if os.path.isfile(path)]


def settings_of(statistics: StatisticsOptions, features: Features) -> dict[str, Any]:
    """The settings that were given."""
    given = {name: value for name, value in vars(statistics).items() if value is not None}
    given.pop("sample_weight", None)
    if statistics.columns is not None:
        given["columns"] = _columns(statistics.columns, features)
    if statistics.feature_weight not in (None, "coslat"):
        given["feature_weight"] = _weights(given["feature_weight"])
    return given


def _columns(text: str, features: Features) -> Any:
    """Numbers are indices, unless they are the columns' names, as Entrez gene ids are."""
    items = _items(text)
    names = set() if features.names is None else set(features.names.tolist())
    if all(re.fullmatch(r"-?\d+", item) for item in items):
        numbers = list(map(int, items))
        if spells_mask(numbers) or not names.issuperset(items):
            return numbers
    return text if items == [text] or text in names else items


def _weights(text: str) -> Any:
    if text.startswith("@") and text.lower().endswith(".npy"):
        with read_errors(text[1:]):
            return np.load(os.path.expanduser(text[1:]), allow_pickle=False)
    return list(map(_number, _items(text)))


def _items(text: str) -> list[str]:
    """Items between commas, or with @FILE one on each line."""
    if not text.startswith("@"):
        return [item.strip() for item in text.split(",") if item.strip()]
    with read_errors(text[1:], "cannot be read as UTF-8 text"):
        lines = Path(text[1:]).expanduser().read_text("utf-8-sig").splitlines()
    return [line.strip() for line in lines if line.strip()]


def _number(text: str) -> Any:
    """A number if it spells one, and else the text, for its user to judge."""
    try:
        return int(text) if re.fullmatch(r"[-+]?\d+", text) else float(text)
    except ValueError:
        return text


def _slice(text: str) -> slice:
    if not (found := re.fullmatch(r"(-?\d+)?:(-?\d+)?", text.replace("_", ""))):
        raise SettingsError(f"--rows is {text!r}. Use START:STOP, as in 0:8000 or 8000:.")
    return slice(*(int(end) if end else None for end in found.groups()))


def _json_object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        # The text is not quoted, since it may hold a key.
        raise SettingsError('--storage-options must be a JSON object: {"anon": true}') from None
