"""What every container offers: nodes for metadata, and stored arrays for bulk reads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any, TypeAlias

import numpy as np

from streampca.arrays import MIB, Array, Box, box_shape, copy_into
from streampca.errors import size_text
from streampca.storage.containers.written import Written, chunk_grid
from streampca.storage.locations import Location

#: Fills an array, of any strides and in native byte order, with the values in a box.
Reader: TypeAlias = Callable[[Box, Array], None]
ALL = slice(None)
# A chunk past this size must not be larger than its whole array too.
_LARGEST_CHUNK = 512 * MIB


@dataclass(frozen=True, eq=False)
class StoredArray(ABC):
    """A picklable description of an array, which holds no open handle."""

    shape: tuple[int, ...]
    dtype: np.dtype
    #: The unit that is decoded whole: all ones where any single value can be read.
    chunks: tuple[int, ...]
    #: Which chunks are there, if some were never written.
    written: Written | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        size = prod(self.chunks) * self.dtype.itemsize
        if size > _LARGEST_CHUNK and prod(self.chunks) > prod(self.shape):
            raise ValueError(f"it declares chunks of {size_text(size)} for a shape {self.shape}")

    @abstractmethod
    def open(self) -> AbstractContextManager[Reader]: ...

    @property
    def streams_rows(self) -> bool:
        """Whether a short run along the first axis reads as fast as a long one."""
        return False

    @property
    def reads_in_place(self) -> bool:
        """Whether a box goes straight into the array that is given for it."""
        return self.streams_rows

    @property
    def chunk_copies(self) -> float:
        """How many times its own size a chunk takes while it is decoded."""
        return 3

    @property
    def companions(self) -> tuple[str, ...]:
        """The other files that hold its values."""
        return ()


@dataclass(frozen=True, eq=False)
class Reversed(StoredArray):
    """An array with its axes in the opposite order, as Fortran and MATLAB store them."""

    stored: StoredArray

    @classmethod
    def of(cls, stored: StoredArray) -> "Reversed":
        shape, written = stored.shape[::-1], stored.written
        if written:
            places, chunks = written.places()[:, ::-1], written.chunks[::-1]
            written = Written.of(shape, chunks, places, written.fill, written.omits_fill)
        return cls(shape, stored.dtype, stored.chunks[::-1], stored, written=written)

    @contextmanager
    def open(self) -> Iterator[Reader]:
        with self.stored.open() as read:
            yield lambda box, out: read(box[::-1], out.T)

    @property
    def companions(self) -> tuple[str, ...]:
        return self.stored.companions


@dataclass(frozen=True, eq=False)
class Padded(StoredArray):
    """An array that reads as a fill value past the end of what is stored."""

    stored: StoredArray
    fill: Any

    @classmethod
    def of(cls, stored: StoredArray, shape: tuple[int, ...], fill: Any) -> "Padded":
        if lacking := stored.written:
            chunks, places = lacking.chunks, lacking.places()
        else:
            chunks = stored.chunks
            places = np.argwhere(np.ones(chunk_grid(stored.shape, chunks), bool))
        written = Written.of(shape, chunks, places, lacking.fill if lacking else fill)
        return cls(shape, stored.dtype, stored.chunks, stored, fill, written=written)

    @contextmanager
    def open(self) -> Iterator[Reader]:
        with self.stored.open() as read:
            yield partial(read_padded, read, self.stored.shape, self.fill)


def read_padded(read: Reader, shape: tuple[int, ...], fill: Any, box: Box, out: Array) -> None:
    inside = tuple(
        slice(min(side.start, size), min(side.stop, size))
        for side, size in zip(box, shape, strict=True)
    )
    if inside != box:
        out[...] = fill
    if (part := out[tuple(map(slice, box_shape(inside)))]).size:
        read(inside, part)


@dataclass(frozen=True, eq=False)
class Sliceable(StoredArray):
    """Any object that gives an array when it is sliced."""

    values: Any

    @classmethod
    def of(cls, values: Any) -> "Sliceable":
        chunks = getattr(values, "chunks", None) or (1,) * len(values.shape)
        return cls(tuple(values.shape), np.dtype(values.dtype), chunks, values)

    @contextmanager
    def open(self) -> Iterator[Reader]:
        yield lambda box, out: copy_into(out, np.asarray(self.values[box]))


class Node(ABC):
    """A group or an array in an open container."""

    location: Location
    #: The path from the root, with no leading slash.
    key: str
    #: None for a group.
    shape: tuple[int, ...] | None
    dtype: np.dtype
    #: Whether this process has the file open for writing too.
    is_being_written = False

    @abstractmethod
    def attribute(self, name: str, default: Any = None) -> Any:
        """An attribute, with bytes as text and a lone value out of its array."""

    @abstractmethod
    def get(self, key: str) -> "Node | None": ...

    @abstractmethod
    def names(self) -> list[str]:
        """The names of a group's members."""

    @abstractmethod
    def read(self, rows: slice = ALL) -> Array:
        """Values through the format's own library: for labels, not for bulk reads."""

    @abstractmethod
    def stored(self) -> StoredArray: ...

    @property
    @abstractmethod
    def dims(self) -> tuple[str, ...] | None:
        """The names of an array's axes, if it has them."""

    @property
    @abstractmethod
    def reopen(self) -> Callable[[], AbstractContextManager["Node"]]:
        """A picklable way to open the container's root again."""

    def unreadable(self) -> dict[str, str]:
        """The members of a group that cannot be opened, each with the cause."""
        return {}

    @property
    def implied_fill(self) -> Any:
        """The value that the container itself takes as missing, with no attribute to say so."""
        return None

    def __getitem__(self, key: str) -> "Node":
        node = self.get(key)
        if node is None:
            raise ValueError(f"it has no '{self.child_key(key)}'")
        return node

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def __str__(self) -> str:
        return f"{self.location}:{self.key}" if self.key else str(self.location)

    def child_key(self, name: str) -> str:
        return f"{self.key}/{name}".strip("/")

    def children(self) -> Iterator["Node"]:
        return (node for name in self.names() if (node := self.get(name)) is not None)


def plain_attribute(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.flat[0]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def netcdf_default_fill(dtype: np.dtype) -> Any:
    """What NetCDF stores where nothing was written. In bytes, it is a value like any other."""
    fills: dict[str, Any] = {"i2": -32767, "u2": 65535, "i4": 1 - 2**31, "u4": 2**32 - 1}
    fills |= {"i8": 2 - 2**63, "u8": 2**64 - 2}
    fills |= dict.fromkeys(("f4", "f8"), 9.969209968386869e36)
    return fills.get(dtype.str[1:])
