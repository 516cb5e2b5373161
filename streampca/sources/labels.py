"""What the rows and the columns of an input are called."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from streampca.arrays import Array, as_slice
from streampca.errors import InputError, listing


@dataclass(frozen=True, eq=False)
class Coordinate:
    """Values along one or more named axes, such as a grid's latitudes."""

    dims: tuple[str, ...]
    values: Array
    attrs: Mapping[str, Any] = field(default_factory=dict)

    def spread(self, dims: tuple[str, ...], shape: tuple[int, ...]) -> Array:
        """Its value at each point of a grid that has its axes."""
        order = np.argsort([dims.index(dim) for dim in self.dims])
        index = tuple(slice(None) if dim in self.dims else np.newaxis for dim in dims)
        return np.broadcast_to(self.values.transpose(order)[index], shape)


@dataclass(frozen=True, eq=False)
class Label:
    """One value for each row, read when it is wanted."""

    read: Callable[[range], Array]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    #: The sample axis that it runs along, where there are several.
    axis: int | None = None
    #: Reads it as Arrow chunks, so that Parquet keeps its types and nulls.
    read_arrow: Callable[[range], list[Any]] | None = None

    @classmethod
    def held(cls, values: Any) -> "Label":
        return cls(_Held(values).read)


@dataclass(eq=False)
class _Held:
    values: Any

    @cached_property
    def converted(self) -> Array:
        # Converted whole, since the type of a part would depend on the nulls in that part.
        return plain_values(self.values)

    def read(self, rows: range) -> Array:
        return self.converted[as_slice(rows)]


@dataclass(frozen=True, eq=False)
class Features:
    """The columns: their shape before flattening, and their names or their grid."""

    shape: tuple[int, ...]
    names: Array | None = None
    dims: tuple[str, ...] | None = None
    coords: Mapping[str, Coordinate] = field(default_factory=dict)
    #: Named masks, such as AnnData's `highly_variable`.
    flags: Mapping[str, Array] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return prod(self.shape)

    def describe(self, column: int) -> str:
        """A column, for a message."""
        if self.names is not None:
            return f"column {column} ({str(self.names[column])!r})"
        if len(self.shape) > 1:
            return f"column {column} {tuple(map(int, np.unravel_index(column, self.shape)))}"
        return f"column {column}"


def plain_values(values: Any) -> Array:
    """Labels as a NumPy array in which all text is `str` objects."""
    array = np.asarray(values)
    if array.dtype.kind not in "SUTO":
        return array
    return np.array(list(map(_text, array.ravel().tolist())), object).reshape(array.shape)


def _text(item: Any) -> str:
    if isinstance(item, bytes):
        item = item.decode(errors="replace")
    if isinstance(item, str):
        return str(item).replace("\0", "\ufffd")  # HDF5's text cannot hold a NUL.
    absent = item is None or (isinstance(item, float) and item != item)
    # pandas' own nulls are known by name, so that pandas need not be imported.
    return "" if absent or type(item).__name__ in ("NAType", "NaTType") else str(item)


def match_columns(
    found: Features, wanted: Features, place: str, other: str, needed: Array | None = None
) -> Array | None:
    """For each wanted column, its position among those found; None if they are in step.

    With `needed`, only those positions must be found (the others give -1), and named columns
    beyond the wanted ones are allowed.
    """
    if found is wanted:
        return None
    if found.names is not None and wanted.names is not None:
        same = np.array_equal(found.names, wanted.names)
        return None if same else _match_names(found.names, wanted.names, place, other, needed)
    if found.count != wanted.count:
        raise InputError(
            f"{place} has {found.count} features, but {other} is expecting {wanted.count} features "
            "as input. Check the key and the sample axes."
        )
    _check_grid(found, wanted, place, other)
    return None


def _match_names(
    found: Array, wanted: Array, place: str, other: str, needed: Array | None
) -> Array:
    positions = {name: position for position, name in enumerate(_numbered(found))}
    order = np.array([positions.get(name, -1) for name in _numbered(wanted)])
    checked = slice(None) if needed is None else needed
    if len(absent := wanted[checked][order[checked] < 0]):
        raise InputError(
            f"{place} lacks columns that {other} has: {listing(map(repr, absent))}. "
            "Give inputs with the same columns."
        )
    if needed is None and len(extra := np.delete(found, order)):
        raise InputError(
            f"{place} has columns that {other} lacks: {listing(map(repr, extra))}. "
            "Give inputs with the same columns."
        )
    return order


def _numbered(names: Array) -> list[tuple[str, int]]:
    """Names with the count of their earlier repeats: gene symbols are not unique."""
    seen: Counter[str] = Counter()
    numbered = []
    for name in names.tolist():
        numbered.append((name, seen[name]))
        seen[name] += 1
    return numbered


def _check_grid(found: Features, wanted: Features, place: str, other: str) -> None:
    """The same number of cells on another grid would be a silent misread."""
    advice = "Put the inputs on one grid, with its axes in one order and direction."
    shapes = [tuple(size for size in side.shape if size > 1) for side in (found, wanted)]
    if min(map(len, shapes)) > 1 and shapes[0] != shapes[1]:
        raise InputError(
            f"{place} has rows of shape {found.shape}; {other}, {wanted.shape}. {advice}"
        )
    if found.dims != wanted.dims and set(found.dims or ()) == set(wanted.dims or ()):
        raise InputError(f"{place} has the axes {found.dims}; {other}, {wanted.dims}. {advice}")
    for name in found.coords.keys() & wanted.coords.keys():
        if not _same_values(found.coords[name].values, wanted.coords[name].values):
            raise InputError(f"{place} has other values of '{name}' than {other}. {advice}")


def _same_values(first: Array, second: Array) -> bool:
    if first.shape == second.shape and first.dtype.kind in "fiu" and second.dtype.kind in "fiu":
        # Loose enough for one grid stored in float32 here and in float64 there.
        return np.allclose(first, second, rtol=1e-6, atol=1e-9, equal_nan=True)
    return np.array_equal(first, second)
