"""pandas HDF5 stores, which split a frame into a block for each dtype."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import gcd, prod
from typing import Any

import numpy as np

from streampca.arrays import Array, Box, as_slice, box_shape, is_real
from streampca.errors import InputError
from streampca.sources.conventions import cf, plain
from streampca.sources.conventions.literals import holds_numbers, literal
from streampca.sources.input import Input, Reading
from streampca.sources.labels import Label, plain_values
from streampca.sources.layout import Layout
from streampca.sources.matrix import DenseMatrix
from streampca.sources.tables.choice import table_input
from streampca.sources.tables.columns import SAMPLE_ROWS, Column, Kind
from streampca.sources.tables.rule import MANY_FLOATS, choose
from streampca.storage.containers.base import Node, Reader, Reversed, StoredArray
from streampca.storage.containers.written import Written
from streampca.storage.locations import retrying

# By how the stored name of a column's type starts.
_KINDS = {
    "datetime": Kind.TIME,
    "timedelta": Kind.TIME,
    "category": Kind.CATEGORY,
    "bytes": Kind.TEXT,
    "string": Kind.TEXT,
}


@dataclass(frozen=True)
class _Column:
    """Where a column is: in which array, in which field of its records, and at which position."""

    name: Any
    key: str
    field: str | None
    position: int
    #: NumPy's name for its type, or "category" or "object".
    kind: str

    @property
    def is_numeric(self) -> bool:
        return self.kind.startswith(("float", "int", "uint", "bool"))

    def described(self) -> Column:
        if self.is_numeric or self.kind.startswith("complex"):
            return Column.of(str(self.name), np.dtype(self.kind))
        kinds = (kind for start, kind in _KINDS.items() if self.kind.startswith(start))
        return Column(str(self.name), next(kinds, Kind.OTHER))


def claims(root: Node) -> bool:
    return root.attribute("PYTABLES_FORMAT_VERSION") is not None


def candidates(root: Node) -> list[Node]:
    return plain.matrices(root)


def read(root: Node, node: Node, reading: Reading) -> Input:
    form = node.attribute("pandas_type")
    if form not in ("frame", "frame_table"):
        return cf.read(root, node, reading)
    index, columns = _fixed_columns(node) if form == "frame" else _table_columns(node)
    stored = columns + index
    pickled = _pickled_numbers(root, columns, reading) if form == "frame" else set()
    described = [
        Column(str(one.name), Kind.PICKLED) if one.key in pickled else one.described()
        for one in columns
    ]
    described += [Column(str(one.name), Kind.OTHER, role="the index") for one in index]
    # Here the key has chosen the frame, and does not name a column.
    habit = replace(reading.habit, key=None, key_was_given=False)
    sample = partial(_sample, root, stored)
    choice = choose(described, sample, replace(reading, key=None, habit=habit), node)
    features = [stored[at] for at in choice.features]
    if unread := [one.name for one in features if not one.is_numeric]:
        raise InputError(f"{node}: {unread[0]!r} is not stored as numbers. Convert it with pandas.")
    array = _SideBySide.of(root, features, choice.dtype)
    if root[features[0].key].attribute("shape") is not None:
        # A frame with no rows is stored as a placeholder of one value.
        array = replace(array, shape=(0, len(features)))
    label_at = partial(_label_at, str(node), root.reopen, stored)
    opened = table_input(str(node), DenseMatrix.of(array, Layout(array.shape)), choice, label_at)
    if any(one.name is None for one in features):  # Their names are objects in a pickle.
        opened = replace(opened, features=replace(opened.features, names=None))
    return replace(opened, labels=_level_labels(node) | dict(opened.labels))


def _pickled_numbers(root: Node, columns: list[_Column], reading: Reading) -> set[str]:
    """The blocks of objects that may hold the real features. One pickle has all their columns."""
    floats = sum(one.kind.startswith("float") for one in columns)
    if floats >= MANY_FLOATS or reading.habit.width is not None:
        return set()  # The features are plain to see, and a pickle can only be read whole.
    blocks = {one.key for one in columns if root[one.key].dtype.kind == "O"}
    blocks -= {one.key for one in columns if one.name in (reading.id_columns or ())}
    return {key for key in blocks if any(holds_numbers(bytes(row)) for row in root[key].read())}


def _sample(root: Node, columns: list[_Column], at: int) -> list[Any]:
    column, node = columns[at], root[columns[at].key]
    if node.attribute("shape") is not None:
        return []
    return plain_values(_label_rows(column, node, slice(0, SAMPLE_ROWS))).tolist()


def _fixed_columns(frame: Node) -> tuple[list[_Column], list[_Column]]:
    columns: list[_Column] = []
    for block in range(int(frame.attribute("nblocks"))):
        values = frame[f"block{block}_values"]
        is_block = is_real(values.dtype) and len(values.shape or ()) == 2
        kind = values.attribute("value_type") or (values.dtype.name if is_block else "object")
        names = _fixed_names(frame, f"block{block}_items")
        columns += [_Column(name, values.key, None, at, kind) for at, name in enumerate(names)]
    index = []
    if (axis := frame.get("axis1")) is not None and axis.attribute("shape") is None:
        kind = "object" if axis.dtype.kind == "O" else str(axis.attribute("kind"))
        name = axis.attribute("name")
        index = [_Column("index" if name in (None, "N.") else name, axis.key, None, 0, kind)]
    return index, _in_order(columns, _fixed_names(frame, "axis0"))


def _level_labels(frame: Node) -> dict[str, Label]:
    """A fixed frame's MultiIndex, which holds the values and the codes of each level."""
    labels = {}
    for level in range(int(frame.attribute("axis1_nlevels", 0))):
        values = frame[f"axis1_level{level}"]
        if values.dtype.kind != "O":
            name = values.attribute("name")
            name = f"level_{level}" if name in (None, "N.") else str(name)
            labels[name] = plain.stored_label(frame, partial(_level_rows, level))
    return labels


def _level_rows(level: int, frame: Node, rows: slice) -> Array:
    node = frame[f"axis1_level{level}"]
    values = _as_kind(plain_values(node.read()), str(node.attribute("kind")))
    codes = frame[f"axis1_label{level}"].read(rows)
    if values.dtype.kind in "biu":
        return values[codes]
    return np.append(values, np.array(None).astype(values.dtype))[codes]  # A null's code is −1.


def _fixed_names(frame: Node, key: str) -> list[Any]:
    if frame.attribute(f"{key}_variety") == "multi":
        levels = (
            plain_values(frame[f"{key}_level{level}"].read())[frame[f"{key}_label{level}"].read()]
            for level in range(int(frame.attribute(f"{key}_nlevels")))
        )
        return list(zip(*levels, strict=True))
    if frame[key].dtype.kind == "O":
        raise InputError(
            f"{frame}: its column names, of mixed types, are a pickle, which is never opened. "
            "Save it again after: frame.columns = frame.columns.astype(str)"
        )
    return plain_values(frame[key].read()).tolist()


def _table_columns(frame: Node) -> tuple[list[_Column], list[_Column]]:
    table = frame["table"]
    index_field, *fields = table.dtype.names or ()
    levels = _listed(frame, "levels")
    index = [_Column("index", table.key, index_field, 0, str(table.attribute("index_kind")))]
    columns: list[_Column] = []
    for field in fields:
        categorical = table.attribute(f"{field}_meta") == "category"
        kind = "category" if categorical else str(table.attribute(f"{field}_dtype"))
        count, names = prod(table.dtype[field].shape), _listed(table, f"{field}_kind")
        names = names if len(names) == count else [None] * count
        found = [_Column(name, table.key, field, at, kind) for at, name in enumerate(names)]
        (index if field in levels else columns).extend(found)
    axes = _listed(frame, "non_index_axes")  # As in [(1, ["a", "b"])].
    order = [name for _, names in axes for name in names if name not in levels]
    # With a MultiIndex, the field `index` only counts the rows.
    return index[bool(levels) :], _in_order(columns, order)


def _listed(node: Any, attribute: str) -> list[Any]:
    # The bytes are taken as they are: a pickle's text is not UTF-8.
    pickled = node.handle.attrs.get(attribute)
    value = literal(bytes(pickled)) if isinstance(pickled, bytes) else None
    return value if isinstance(value, list) else []


def _in_order(columns: list[_Column], order: list[Any]) -> list[_Column]:
    """The columns in the frame's own order, where their names give it."""
    by_name = {column.name: column for column in columns}
    known = len(by_name) == len(order) == len(columns) and all(name in by_name for name in order)
    return [by_name[name] for name in order] if known else columns


def _label_at(place: str, reopen: plain.Reopen, columns: list[_Column], at: int) -> Label | None:
    """Objects are stored as pickles, and categories as codes."""
    if columns[at].kind in ("object", "category"):
        return None
    return Label(partial(_read_label, place, reopen, columns[at]))


def _read_label(place: str, reopen: plain.Reopen, column: _Column, rows: range) -> Array:
    def read() -> Array:
        with reopen() as root:
            return plain_values(_label_rows(column, root[column.key], as_slice(rows)))

    return retrying(place, read)


def _label_rows(column: _Column, node: Node, rows: slice) -> Array:
    values = node.read(rows)[column.field or ...]
    values = values[:, column.position] if values.ndim == 2 else values
    return values.astype(bool) if column.kind == "bool" else _as_kind(values, column.kind)


def _as_kind(values: Array, kind: str) -> Array:
    """Dates and durations are stored as whole numbers."""
    name, _, details = kind.partition("[")
    if name not in ("datetime64", "timedelta64"):
        return values
    return values.astype(f"{name}[{details.rstrip(']').partition(',')[0] or 'ns'}]")


@dataclass(frozen=True, eq=False)
class _SideBySide(StoredArray):
    """The numeric columns of a frame, gathered from its blocks."""

    blocks: dict[str, StoredArray]
    #: For each block and field: the positions there, and the columns that they become.
    moves: dict[tuple[str, str | None], tuple[Array, Array]]

    @classmethod
    def of(cls, root: Node, columns: list[_Column], dtype: np.dtype) -> "_SideBySide":
        blocks = {key: _rows_first(root[key]) for key in {column.key for column in columns}}
        pairs: dict[tuple[str, str | None], list[tuple[int, int]]] = {}
        for target, column in enumerate(columns):
            pairs.setdefault((column.key, column.field), []).append((column.position, target))
        moves = {
            place: (np.array(found)[:, 0], np.array(found)[:, 1]) for place, found in pairs.items()
        }
        first = blocks[columns[0].key]
        shape, chunks = (first.shape[0], len(columns)), (first.chunks[0], len(columns))
        return cls(shape, dtype, chunks, blocks, moves, written=_written_in_all(blocks, shape))

    @contextmanager
    def open(self) -> Iterator[Reader]:
        with ExitStack() as stack:
            readers = {key: stack.enter_context(one.open()) for key, one in self.blocks.items()}
            yield partial(self._read, readers)

    def _read(self, readers: dict[str, Reader], box: Box, out: Array) -> None:
        rows, wanted = box
        held = {}
        for key, block in self.blocks.items():
            whole = (rows, *(slice(0, size) for size in block.shape[1:]))
            held[key] = np.empty(box_shape(whole), block.dtype)
            readers[key](whole, held[key])
        for (key, field), (positions, targets) in self.moves.items():
            inside = (wanted.start <= targets) & (targets < wanted.stop)
            values = held[key][field or ...].reshape(len(out), -1)
            columns = _compact(targets[inside] - wanted.start)
            out[:, columns] = values[:, _compact(positions[inside])]


def _written_in_all(blocks: dict[str, StoredArray], shape: tuple[int, int]) -> Written | None:
    """A row is written if it is in every block."""
    if not (lacking := [block.written for block in blocks.values() if block.written]):
        return None
    height = gcd(*(one.chunks[0] for one in lacking))
    starts = np.arange(0, shape[0], height)
    for one in lacking:
        numbers, counts = np.unique(one.places()[:, 0], return_counts=True)
        starts = starts[np.isin(starts // one.chunks[0], numbers[counts == prod(one.grid[1:])])]
    places = np.column_stack([starts // height, np.zeros_like(starts)])
    return Written.of(shape, (height, shape[1]), places, 0)  # PyTables fills with zeros.


def _rows_first(node: Node) -> StoredArray:
    by_column = len(node.shape or ()) == 2 and not node.attribute("transposed", True)
    return Reversed.of(node.stored()) if by_column else node.stored()


def _compact(indices: Array) -> Any:
    """A run of indices as a slice, which copies many times faster."""
    is_run = len(indices) and (np.diff(indices) == 1).all()
    return slice(indices[0], indices[-1] + 1) if is_run else indices
