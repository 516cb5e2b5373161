"""What the rows and the columns of an input are called."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from streampca.arrays import Array, as_slice

#: Floats hold each whole number up to this one. Larger ids with nulls are carried as text.
LARGEST_EXACT = 2**53


@dataclass(frozen=True, eq=False)
class Coordinate:
    """Values along one or more named axes, such as a grid's latitudes."""

    dims: tuple[str, ...]
    values: Array
    attrs: Mapping[str, Any] = field(default_factory=dict)

    def equals(self, other: "Coordinate") -> bool:
        described_alike = (self.dims, self.attrs) == (other.dims, other.attrs)
        are_floats = self.values.dtype.kind == other.values.dtype.kind == "f"
        return described_alike and np.array_equal(self.values, other.values, equal_nan=are_floats)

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

    @property
    def is_labelled(self) -> bool:
        return self.names is not None or bool(self.coords)

    def equals(self, other: "Features") -> bool:
        """Whether the labels are the same to the letter."""
        if (self.shape, self.dims, *self.coords) != (other.shape, other.dims, *other.coords):
            return False
        return np.array_equal(self.names, other.names) and all(  # type: ignore[arg-type]
            one.equals(other.coords[name]) for name, one in self.coords.items()
        )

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
