"""What all conventions share: walking a tree, and reading a bare dense or sparse array."""

import posixpath
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from math import prod
from typing import Any, TypeAlias

from streampca.arrays import Array, as_slice, is_real
from streampca.containers.base import Node, StoredArray
from streampca.locations import retrying
from streampca.sources.conventions.packing import unpacked
from streampca.sources.input import Input, Reading, check_real
from streampca.sources.labels import Features, Label, plain_values
from streampca.sources.layout import Layout
from streampca.sources.matrix import DenseMatrix
from streampca.sources.sparse import SparseMatrix

Reopen: TypeAlias = Callable[[], AbstractContextManager[Node]]


def leaves(node: Node) -> Iterator[Node]:
    """Every array below a node. A group that stands for one matrix counts as an array."""
    if node.shape is not None or matrix_shape(node):
        yield node
    else:
        for child in node.children():
            yield from leaves(child)


def matrices(root: Node) -> list[Node]:
    """Every array of real numbers that has two or more dimensions."""
    return [
        node
        for node in leaves(root)
        if node.shape is None or (len(node.shape) > 1 and is_real(node.dtype))
    ]


def matrix_shape(group: Node) -> tuple[Any, ...] | None:
    """The shape of the sparse matrix or the frame that a group stands for, if it does."""
    if group.attribute("pandas_type") in ("frame", "frame_table"):
        return ("rows", "columns")
    if (rows := group.attribute("MATLAB_sparse")) is not None:
        return int(rows), prod(group["jc"].shape or ()) - 1
    if "indptr" not in group:
        return None
    shape = group.attribute("shape", group.attribute("h5sparse_shape"))
    if shape is None and "shape" in group:
        shape = group["shape"].read()
    return None if shape is None else tuple(map(int, shape))


def summary(node: Node) -> str:
    if node.shape is not None:
        shape = node.shape[::-1] if node.attribute("MATLAB_class") else node.shape
        return f"{shape} {'records' if node.dtype.names else node.dtype.name}"
    return "frame" if node.attribute("pandas_type") else f"{matrix_shape(node)} sparse"


def plain_input(
    name: str, array: StoredArray, reading: Reading, default: tuple[int, ...] = (0,)
) -> Input:
    check_real(array.dtype, name)
    layout = reading.layout(array.shape, name, default=default)
    features = Features(layout.split(array.shape)[1])
    return Input(name, DenseMatrix.of(array, layout), features, layout, array.dtype)


def sparse_input(
    group: Node,
    reading: Reading,
    by_row: bool,
    default: tuple[int, ...] = (0,),
    members: tuple[str, str, str] = ("data", "indices", "indptr"),
) -> Input:
    """`by_row` and the axes are those of the matrix as its format describes it."""
    layout = reading.layout(matrix_shape(group) or (), group, default=default)
    data, indices, pointers = (group[name].stored() for name in members)
    check_real(data.dtype, group)
    dtype = data.dtype.newbyteorder("=")
    matrix = SparseMatrix(
        layout.matrix_shape, dtype, data, indices, pointers, by_row == layout.rows_lead
    )
    return Input.table(str(group), matrix)


def sample_axes_of(node: Node, reading: Reading, default: tuple[int, ...]) -> tuple[int, ...]:
    """The axes of a dense or sparse array that count samples, as its format describes it."""
    return reading.layout(node.shape or matrix_shape(node) or (), node, default=default).sample_axes


def array_input(node: Node, reading: Reading) -> Input:
    """A dense array, or a sparse one in SciPy's terms, with no labels."""
    if node.shape is not None:
        return plain_input(str(node), node.stored(), reading)
    encoding = node.attribute("encoding-type") or node.attribute("h5sparse_format")
    encoding = str(encoding or node.attribute("format"))
    if not encoding.startswith(("csr", "csc")):
        raise ValueError(f"'{node.key}' does not say whether it is CSR or CSC")
    return sparse_input(node, reading, by_row=encoding.startswith("csr"))


def stored_label(node: Node, decode: Callable[[Node, slice], Array] | None = None) -> Label:
    """A label that opens its file again when it is read."""
    return Label(partial(_read_label, str(node), node.reopen, node.key, decode or _plain_rows))


def _plain_rows(node: Node, rows: slice) -> Array:
    return node.read(rows) if len(node.shape or ()) == 1 else node.read().ravel()[rows]


def _read_label(
    place: str, reopen: Reopen, key: str, decode: Callable[[Node, slice], Array], rows: range
) -> Array:
    def read() -> Array:
        with reopen() as root:
            return plain_values(decode(root[key], as_slice(rows)))

    return retrying(place, read)


def find_label(reopen: Reopen, data_key: str, layout: Layout, key: str) -> Label | None:
    """A per-row array, by its full key or by its name beside the data."""
    with reopen() as root:
        beside = posixpath.join(posixpath.dirname(data_key), key)
        for candidate in (key, beside, f"col_attrs/{key}"):
            node = root.get(candidate)
            if node is not None and node.shape and prod(node.shape) == layout.matrix_shape[0]:
                return stored_label(node, unpacked_rows)
    return None


def unpacked_rows(node: Node, rows: slice) -> Array:
    return unpacked(node, _plain_rows(node, rows))
