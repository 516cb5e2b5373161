"""What a model learns of its columns from later rows, where its first rows did not say."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from streampca.errors import InputError, SettingsError, listing
from streampca.model.recipe import BLANK, Recipe
from streampca.model.sums import Sums
from streampca.sources.alignment import Sides, match_columns
from streampca.sources.alignment.meaning import first_stated
from streampca.sources.labels import Features
from streampca.sources.source import Source


def informed(recipe: Recipe, source: Source) -> Recipe:
    """With the units and labels that it lacked, from a source whose rows it has taken."""
    own = recipe.attrs or {}
    if (stated := first_stated(source.inputs)).keys() - own.keys():
        recipe = replace(recipe, attrs=stated | own)
    found, held = source.features, recipe.features
    if held.is_labelled or not found.is_labelled or found.shape != held.shape:
        return recipe
    # A model file holds the settings, so they must mean the same under the new labels.
    with suppress(InputError, SettingsError):
        twin = Recipe.of(recipe.settings, found, recipe.habit)
        is_in_step = match_columns(found, held, Sides(source.name, "the model")) is None
        if is_in_step and np.array_equal(twin.columns(), recipe.columns()):
            return replace(recipe, features=found)
    return recipe


def filled_blanks(recipe: Recipe, source: Source) -> dict[str, int]:
    """The columns that had only nulls so far, and have numbers in a source, with their places."""
    attrs = recipe.attrs or {}
    blanks = {key.removeprefix(BLANK) for key in attrs if key.startswith(BLANK)} - recipe.names
    if not blanks or recipe.features.names is None:
        return {}
    tables = (one.features.names for one in source.inputs if one.features.names is not None)
    return {name: at for names in tables for at, name in enumerate(names) if name in blanks}


def widened(sums: Sums, shown: dict[str, int], source_name: str) -> Sums:
    """With more columns, which are missing in all the rows so far."""
    recipe = sums.recipe
    assert recipe.features.names is not None
    # The ledger knows a file's rows by the columns that were read then.
    has_files = any(entry.segments for entry in sums.ledger.entries)
    if has_files or recipe.settings.preprocess or recipe.column_weights is not None:
        raise InputError(
            f"{source_name} has numbers in {listing(map(repr, shown))}, which had no values in "
            "the model's first rows and was set aside. Fit again with all the features named in "
            "columns, or name that column in id_columns to leave it out."
        )
    names, seen = recipe.features.names, sums.moments.seen
    for name, at in shown.items():
        place = min(at, len(names))
        names, seen = np.insert(names, place, name), np.insert(seen, place, False)
    habit = replace(recipe.habit, width=len(names))
    wider = replace(recipe, features=Features(names.shape, names), habit=habit)
    return replace(sums, recipe=wider, moments=replace(sums.moments, seen=seen))
