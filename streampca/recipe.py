"""Settings, made concrete for one set of features."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.errors import SettingsError, listing
from streampca.settings import STATISTICAL, Settings
from streampca.sources.input import Habit, Reading
from streampca.sources.labels import Coordinate, Features, match_columns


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
    #: The units and the long name of the data.
    attrs: dict[str, str] | None = None

    @classmethod
    def of(cls, settings: Settings, features: Features, habit: Habit, **rest: Any) -> "Recipe":
        selected, weights = _selected(settings.columns, features), _weights(settings, features)
        return cls(settings, features, habit, selected, weights, **rest)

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
        own, theirs = self.settings.as_dict(), replace(self.settings, **given).as_dict()
        for name in STATISTICAL:
            if own[name] != theirs[name]:
                raise disagreement(name, own[name], theirs[name], other)

    def order_of(self, other: "Recipe", name: str) -> Array | None:
        """Where another recipe keeps each of these columns, if their sums may be merged."""
        order = match_columns(other.features, self.features, name, "the first model")
        by_position = ("columns", "feature_weight")
        plain = {key: getattr(other.settings, key) for key in STATISTICAL if key not in by_position}
        self.check_settings(plain, name)
        if other.weight_key != self.weight_key:
            raise disagreement("sample_weight", self.weight_key, other.weight_key, name)
        theirs = slice(None) if order is None else order
        for key, own, given in zip(
            by_position, self._per_column(), other._per_column(), strict=True
        ):
            if not np.array_equal(own, given[theirs]):
                raise SettingsError(f"{name} and the first model differ in {key}. Fit them alike.")
        return order

    def _per_column(self) -> tuple[Array, Array]:
        mask = np.zeros(self.features.count, bool)
        mask[self.columns()] = True
        return mask, np.ones(len(mask)) if self.column_weights is None else self.column_weights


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
    else:
        mask = _mask(np.atleast_1d(columns), features)
    if not mask.any():
        raise SettingsError("columns selects no column. Select at least one.")
    return None if mask.all() else np.flatnonzero(mask)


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
    if given.size and (
        given.dtype.kind not in "iu" or given.min() < -count or given.max() >= count
    ):
        raise SettingsError(f"columns must be names, a mask, or indices from 0 to {count - 1}.")
    mask = np.zeros(count, bool)
    mask[given.astype(np.intp)] = True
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


def _weights(settings: Settings, features: Features) -> Array | None:
    given = settings.feature_weight
    if given is None:
        return None
    if given == "coslat":
        latitude = np.deg2rad(_latitude(features).astype(np.float64))
        return np.sqrt(np.cos(latitude).clip(0)).ravel()
    try:
        weights = _spread(given, features).astype(np.float64).ravel()
    except (ValueError, KeyError, TypeError):
        raise SettingsError(
            f"feature_weight must be 'coslat', or numbers that broadcast over the features' shape "
            f"{features.shape}, with their axes or names if it has labels."
        ) from None
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise SettingsError("feature_weight has a negative, NaN or infinite value. Use 0 or more.")
    return weights


def _spread(given: Any, features: Features) -> Array:
    labels = given if isinstance(given, dict) else {"values": given}
    values = np.asarray(labels["values"], np.float64)
    if "dims" in labels and features.dims:
        return Coordinate(tuple(labels["dims"]), values).spread(features.dims, features.shape)
    if "names" in labels and features.names is not None:
        by_name = dict(zip(labels["names"], values, strict=True))
        return np.array([by_name[name] for name in features.names])
    return values if values.shape == (features.count,) else np.broadcast_to(values, features.shape)


def _latitude(features: Features) -> Array:
    for name, coordinate in features.coords.items():
        units = coordinate.attrs.get("units", "").lower().replace("s_", "_")
        named = (
            name.lower() in ("lat", "latitude")
            or coordinate.attrs.get("standard_name") == "latitude"
        )
        if features.dims and (
            named or units in ("degree_north", "degree_n", "degreen", "degreesn")
        ):
            values = coordinate.spread(features.dims, features.shape)
            # Curvilinear grids leave the latitude of land cells out.
            return np.nan_to_num(np.rad2deg(values) if units.startswith("rad") else values)
    raise SettingsError(
        "feature_weight='coslat' needs a latitude coordinate along the features, and the input "
        "has none. Give the weights as numbers."
    )
