"""A table's columns, described alike whichever library holds them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from streampca.sources.labels import Label

#: Enough values to tell what a column holds.
SAMPLE_ROWS = 256
FLOAT64 = np.dtype(np.float64)
#: The fields of Spark ML's vector. `type` is 0 for a sparse one and 1 for a dense one.
SPARK_FIELDS = frozenset({"type", "size", "indices", "values"})

#: Gives some of the first values of the column at a position, as Python objects, without nulls.
Sampler: TypeAlias = Callable[[int], list[Any]]


class Kind(Enum):
    FLOAT = auto()
    INTEGER = auto()
    BOOLEAN = auto()
    COMPLEX = auto()
    VECTOR = auto()
    #: Nothing but nulls, and so no type.
    BLANK = auto()
    TEXT = auto()
    TIME = auto()
    CATEGORY = auto()
    #: Records, and lists of anything but numbers.
    NESTED = auto()
    #: Numbers or vectors in a pickle, which is never run.
    PICKLED = auto()
    OTHER = auto()


NUMERIC = (Kind.FLOAT, Kind.INTEGER, Kind.BOOLEAN)
_NUMPY_KINDS = {
    "f": Kind.FLOAT,
    "i": Kind.INTEGER,
    "u": Kind.INTEGER,
    "b": Kind.BOOLEAN,
    "c": Kind.COMPLEX,
    "M": Kind.TIME,
    "m": Kind.TIME,
    "S": Kind.TEXT,
    "U": Kind.TEXT,
}


class Column(NamedTuple):
    name: str
    kind: Kind
    #: The type of its numbers, if it is read as numbers.
    dtype: np.dtype = FLOAT64
    #: Why the table itself calls it a label, as it does its index.
    role: str = ""
    #: A vector's length, where its type gives it.
    width: int = 0

    @classmethod
    def of(cls, name: str, dtype: np.dtype, role: str = "") -> "Column":
        kind = _NUMPY_KINDS.get(dtype.kind, Kind.OTHER)
        return cls(name, kind, dtype if kind in NUMERIC else FLOAT64, role)


def table_dtype(columns: Iterable[Column]) -> np.dtype:
    """The float type that holds every one of some columns, and their nulls as NaN."""
    return np.result_type(np.float32, *{column.dtype for column in columns})


def index_name(name: Any, level: int, levels: int) -> str:
    """What pandas calls a level of an index when it makes a column of it."""
    if name is not None:
        return str(name)
    return f"level_{level}" if levels > 1 else "index"


def vector_length(value: Any) -> int:
    """Of a list, an array of any rank, a Spark vector, or a tensor of variable shape."""
    if isinstance(value, list):
        return sum(map(vector_length, value))
    if not isinstance(value, dict):
        return getattr(value, "size", 1)
    if "data" in value:
        return len(value["data"])
    return int(value["size"]) if value["type"] == 0 else len(value["values"])


@dataclass(frozen=True, eq=False)
class LabelsOnDemand(Mapping[str, Label]):
    """A table of counts has thousands of whole-number columns, and few are wanted as labels."""

    positions: Mapping[str, int]
    label_at: Callable[[int], Label]

    def __getitem__(self, name: str) -> Label:
        return self.label_at(self.positions[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.positions)

    def __len__(self) -> int:
        return len(self.positions)
