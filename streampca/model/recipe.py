"""Settings, made concrete for one set of features."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from streampca.arrays import Array, is_sparse
from streampca.errors import InputError, SettingsError, listing
from streampca.settings import STATISTICAL, Settings
from streampca.sources.alignment import Sides, check_meaning, match_columns, meaning_of, spread_over
from streampca.sources.alignment.coordinates import latitude_of
from streampca.sources.alignment.meaning import COUNTS, first_stated, holds_counts
from streampca.sources.input import Habit, Reading
from streampca.sources.labels import Features
from streampca.sources.source import Source
from streampca.sources.tables.rule import NO_VALUES
from streampca.storage.locations import read_errors

# The settings that give each column a value, and so are compared by their effect.
_PER_COLUMN = ("columns", "feature_weight")
#: What starts the name, among a recipe's `attrs`, of a table's column that had only nulls.
BLANK = "blank "


@dataclass(frozen=True, eq=False)
class Recipe:
    """What a model does to its rows, and how it read them."""

    settings: Settings
    features: Features
    habit: Habit
    #: The sorted positions of the columns to use; None for all.
    selected: Array | None = None
    #: A factor for each of all the columns; None for ones.
    column_weights: Array | None = None
    #: The per-row array of the inputs that holds the sample weights.
    weight_key: str | None = None
    #: What the values mean: their variable, units and calendar, as far as its inputs said.
    attrs: dict[str, str] | None = None

    @classmethod
    def of(cls, settings: Settings, features: Features, habit: Habit, **rest: Any) -> "Recipe":
        selected = _selected(settings.columns, features)
        weights = _weights(settings, features, selected)
        weights = None if weights is None else np.nan_to_num(weights)
        return cls(settings, features, habit, selected, weights, **rest)

    @classmethod
    def for_source(cls, source: Source, settings: Settings, sample_weight: Any) -> "Recipe":
        key = sample_weight if isinstance(sample_weight, str) else None
        attrs = first_stated(source.inputs)
        if settings.columns is None:
            attrs |= {
                BLANK + name: why for name, why in source.set_aside.items() if why == NO_VALUES
            }
        recipe = cls.of(settings, source.features, source.habit, weight_key=key, attrs=attrs)
        if recipe.column_weights is not None and not recipe.column_weights.all():
            _check_absent_weights(recipe, source)
        return recipe

    @property
    def width(self) -> int:
        """The number of selected columns."""
        return self.features.count if self.selected is None else len(self.selected)

    def columns(self, seen: Array | None = None) -> Array:
        """The positions, among all the columns, of the selected ones that have values."""
        selected = np.arange(self.width) if self.selected is None else self.selected
        return selected if seen is None else selected[seen]

    def reading(self, given: Reading = Reading()) -> Reading:
        """How to read a later input."""
        weight_key = given.weight_key or self.weight_key
        return replace(given, habit=self.habit, named_features=self.names, weight_key=weight_key)

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(() if self.features.names is None else self.features.names.tolist())

    @property
    def selected_names(self) -> frozenset[str]:
        names = self.features.names
        return frozenset(() if names is None else names[self.columns()].tolist())

    def asking(self, rank: Any) -> "Recipe":
        return replace(self, settings=replace(self.settings, n_components=rank))

    def check_settings(self, given: dict[str, Any], other: str) -> None:
        """Refuse settings that would give the same sums another meaning."""
        theirs = replace(self.settings, **given)
        for name in STATISTICAL:
            own, value = getattr(self.settings, name), getattr(theirs, name)
            if own != value and not self._has_same_effect(name, theirs):
                raise disagreement(name, own, value, other)

    def _has_same_effect(self, name: str, theirs: Settings) -> bool:
        """One mask, or one set of weights, can be spelled in many orders."""
        if name not in _PER_COLUMN or not isinstance(value := getattr(theirs, name), list | dict):
            return False
        twin = Recipe.of(Settings(**{name: value}), self.features, self.habit)  # type: ignore[arg-type]
        return np.array_equal(self._per_column()[name], twin._per_column()[name])

    def check_meaning(self, source: Source, other: str, joining: bool) -> None:
        """Refuse another quantity. Rows that are only projected may have any calendar."""
        own = self._compared_meaning()
        stated_by = dict.fromkeys(own, other)
        for one in source.inputs:
            meaning = meaning_of(one, vouched_for=one.key_is_given)
            vouched_for = "logged" in (self.attrs or {}) and self.habit.key_was_given
            if (
                "log1p" in self.settings.preprocess
                and meaning.pop("logged", "")
                and not vouched_for
            ):
                raise InputError(
                    f"{one.name} has been through log1p, as its uns says, and {other} would apply "
                    "log1p again. If another of its arrays holds the counts, choose that with "
                    "--key; if none does, fit without log1p in preprocess. If X does hold counts, "
                    "say so with --key X."
                )
            is_doubted = "logged" in own and not one.key_is_given
            if is_doubted and (one.stored_dtype.kind in "iu" or holds_counts(one)):
                meaning |= COUNTS
            if not joining:
                meaning.pop("calendar", None)
            # What the model does not state, the first input to state it stands for.
            for name in dict.fromkeys(stated_by.values()):
                facts = {fact: own[fact] for fact in own if stated_by[fact] == name}
                check_meaning(meaning, facts, Sides(one.name, name))
            if joining:
                own, stated_by = meaning | own, dict.fromkeys(meaning, one.name) | stated_by

    def _compared_meaning(self) -> dict[str, str]:
        """A model that takes logarithms was given counts, whatever their `uns` said."""
        ignored = "logged" if "log1p" in self.settings.preprocess else None
        return {name: one for name, one in (self.attrs or {}).items() if name != ignored}

    def order_of(self, other: "Recipe", name: str) -> Array | None:
        """Where another recipe keeps each of these columns, if their sums may be merged."""
        sides = Sides(name, "the first model")
        check_meaning(other._compared_meaning(), self._compared_meaning(), sides, can_name=False)
        order = match_columns(other.features, self.features, sides)
        plain = {key: getattr(other.settings, key) for key in STATISTICAL if key not in _PER_COLUMN}
        self.check_settings(plain, name)
        if other.weight_key != self.weight_key:
            raise disagreement("sample_weight", self.weight_key, other.weight_key, name)
        own, theirs = self._per_column(), other._per_column()
        for key in _PER_COLUMN:
            # Weights that come from a latitude share its rounding.
            by_rule = getattr(self.settings, key) == getattr(other.settings, key) == "coslat"
            given = theirs[key] if order is None else theirs[key][order]
            if not (by_rule or np.array_equal(own[key], given)):
                raise SettingsError(f"{name} and the first model differ in {key}. Fit them alike.")
        return order

    def _per_column(self) -> dict[str, Array]:
        mask = np.zeros(self.features.count)
        mask[self.columns()] = 1
        weights = np.ones(len(mask)) if self.column_weights is None else self.column_weights
        return {"columns": mask, "feature_weight": weights}


def disagreement(name: str, own: Any, theirs: Any, other: str) -> SettingsError:
    return SettingsError(
        f"The model has {name}={own!r:.60}, but {other} has {name}={theirs!r:.60}. "
        "Use the same settings, or fit a new model."
    )


def _selected(columns: Any, features: Features) -> Array | None:
    if columns is None:
        return None
    if isinstance(columns, str) and columns in features.flags:
        mask = np.asarray(features.flags[columns], bool)
    elif isinstance(columns, dict):
        mask = _labelled_mask(columns, features)
    else:
        mask = _mask(np.atleast_1d(columns), features)
    if not mask.any():
        raise SettingsError("columns selects no column. Select at least one.")
    return None if mask.all() else np.flatnonzero(mask)


def _labelled_mask(given: dict[str, Any], features: Features) -> Array:
    if features.names is None and not features.dims:
        return _mask(np.asarray(given["values"]), features)
    return spread_over(given, features, Sides("columns", "the input")).astype(bool)


def _mask(given: Array, features: Features) -> Array:
    count = features.count
    if given.dtype == bool:
        if given.size != count:
            raise SettingsError(
                f"columns is a mask of {given.size}, but there are {count} columns."
            )
        return given.ravel()
    if given.dtype.kind == "U":
        return _named(given.tolist(), features)
    are_numbers = given.dtype.kind in "iu"
    are_positions = are_numbers and bool(((-count <= given) & (given < count)).all())
    spelled = list(map(str, given.ravel().tolist()))
    are_names = are_numbers and features.names is not None and set(spelled) <= set(features.names)
    if given.size and not are_positions:
        if are_names:
            return _named(spelled, features)
        raise SettingsError(f"columns must be names, a mask, or indices from 0 to {count - 1}.")
    mask = np.zeros(count, bool)
    mask[given.astype(np.intp)] = True
    if are_names and not np.array_equal(mask, _named(spelled, features)):
        raise SettingsError(
            f"columns has {listing(spelled)}, which are the positions of some columns and the "
            "names of others. Give names as text, as in columns=[str(name) for name in names], "
            "or give a mask."
        )
    return mask


def _named(wanted: list[str], features: Features) -> Array:
    names = [] if features.names is None else features.names.tolist()
    known, chosen = set(names), set(wanted)
    if absent := [name for name in wanted if name not in known]:
        flags = f" Its annotations are: {listing(features.flags)}." if features.flags else ""
        unnamed = "" if names else " Its columns have no names: give indices."
        raise SettingsError(
            f"columns names {listing(map(repr, absent))}, which the input lacks.{unnamed}{flags}"
        )
    return np.array([name in chosen for name in names])


def _weights(settings: Settings, features: Features, selected: Array | None) -> Array | None:
    given = settings.feature_weight
    if given is None:
        return None
    if given == "coslat":
        return _area_weights(features)
    try:
        weights = spread_over(given, features, Sides("feature_weight", "the input"), selected)
        weights = weights.astype(float)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError):
        raise SettingsError(
            f"feature_weight must be 'coslat', or numbers that broadcast over the features' shape "
            f"{features.shape}."
        ) from None
    if (np.isinf(weights) | (weights < 0)).any():
        raise SettingsError("feature_weight has a negative or infinite value. Use 0 or more.")
    return weights


def _check_absent_weights(recipe: Recipe, source: Source) -> None:
    """A weight may be NaN where the data is missing too, as on the land of an ocean grid."""
    weights, columns = _weights(recipe.settings, recipe.features, recipe.selected), recipe.columns()
    assert weights is not None
    if not len(absent := columns[np.isnan(weights[columns])]) or not source.shape[0]:
        return
    span, row = source.locate(0)
    one, sides = span.input, Sides(span.input.name, source.name)
    order = match_columns(one.features, recipe.features, sides, columns)
    with read_errors(one.name):
        (block,) = one.matrix.blocks(range(row, row + 1), range(one.features.count), 1)
    values = block.toarray()[0] if is_sparse(block) else block[0]
    if len(present := absent[~np.isnan(values[absent if order is None else order[absent]])]):
        raise SettingsError(
            f"feature_weight is NaN for {recipe.features.describe(present[0])}, which has values. "
            "Use 0 or more."
        )


def _area_weights(features: Features) -> Array:
    if (latitude := latitude_of(features)) is None:
        raise SettingsError(
            "feature_weight='coslat' needs a latitude coordinate along the features, from −90 to "
            "90 degrees, and the input has none. Give the weights as numbers."
        )
    # Curvilinear grids leave the latitude of land cells out.
    return np.sqrt(np.cos(np.deg2rad(np.nan_to_num(latitude))).clip(0))
