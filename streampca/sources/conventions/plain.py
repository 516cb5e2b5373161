"""What all conventions share: walking a tree, and reading a bare dense or sparse array."""

import posixpath
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from math import inf, prod
from typing import Any, TypeAlias

from streampca.arrays import Array, as_slice, is_real
from streampca.errors import InputError
from streampca.sources.conventions.packing import packing_of, unpacked
from streampca.sources.input import Input, Reading, check_real
from streampca.sources.labels import Features, Label, plain_values
from streampca.sources.layout import Layout
from streampca.sources.matrix import DenseMatrix
from streampca.sources.sparse import SparseMatrix
from streampca.storage.containers.base import Node, StoredArray
from streampca.storage.locations import retrying

Reopen: TypeAlias = Callable[[], AbstractContextManager[Node]]
# The most arrays that a message lists.
_MOST_OFFERED = 20


def is_array(node: Node) -> bool:
    """A group that stands for one matrix counts as an array, even if it cannot be read."""
    return node.shape is not None or _is_sparse(node) or matrix_shape(node) is not None


def _is_sparse(group: Node) -> bool:
    return "indptr" in group and "indices" in group


def leaves(node: Node) -> Iterator[Node]:
    """Every array below a node."""
    if is_array(node):
        yield node
    else:
        for child in node.children():
            yield from leaves(child)


def matrices(root: Node) -> list[Node]:
    """Every array of real numbers that has two or more dimensions."""
    return [node for node in leaves(root) if _is_matrix(node)]


def _is_matrix(node: Node) -> bool:
    return node.shape is None or (len(node.shape) > 1 and is_real(node.dtype))


def candidates(root: Node) -> list[Node]:
    """The matrices, where nothing names the data. Any member might be it, so all must be seen."""
    check_seen(root, unreadable_below(root))
    arrays = list(leaves(root))
    found = [node for node in arrays if _is_matrix(node)]
    if len(found) != 1:
        return found
    # Complex data cannot be read, but that does not make a small matrix beside it the data.
    return found + [node for node in arrays if is_complex(node) and size(node) > size(found[0])]


def is_complex(node: Node) -> bool:
    if len(node.shape or ()) < 2:
        return False
    return node.dtype.kind == "c" or node.dtype.names == ("real", "imag")


def size(node: Node) -> float:
    """The number of values in a dense array. A group is taken to have more than any."""
    return inf if node.shape is None else prod(node.shape)


def unreadable_in(group: Node) -> dict[str, str]:
    """The keys of a group's members that cannot be opened, each with the cause."""
    return {group.child_key(name): cause for name, cause in group.unreadable().items()}


def unreadable_below(node: Node) -> dict[str, str]:
    if node.shape is not None:
        return {}
    found = unreadable_in(node)
    for child in node.children():
        found |= unreadable_below(child)
    return found


def check_seen(group: Node, unreadable: dict[str, str]) -> None:
    """Refuse to choose an array while a member that may be the data cannot be opened."""
    for key, cause in unreadable.items():
        others = matrices(group)
        raise InputError(
            f"{group}: '{key}' may be the data, but {cause}. Restore it."
            + (f" Other arrays can be read. {offer(others)}" if others else "")
        )


def offer(nodes: list[Node]) -> str:
    lines = [f"\n  {node.key or '/'}  {description_of(node)}" for node in nodes[:_MOST_OFFERED]]
    more = f"\n  and {len(nodes) - len(lines):,} more" if len(nodes) > len(lines) else ""
    return "Choose one with key= or --key:" + "".join(lines) + more if nodes else "It is empty."


def matrix_shape(group: Node) -> tuple[Any, ...] | None:
    """The shape of the sparse matrix or the frame that a group stands for, if it says."""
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


def description_of(node: Node) -> str:
    if node.shape is not None:
        shape = node.shape[::-1] if node.attribute("MATLAB_class") else node.shape
        return f"{shape} {'records' if node.dtype.names else node.dtype.name}"
    if node.attribute("pandas_type"):
        return "frame"
    return f"{known} sparse" if (known := matrix_shape(node)) else "sparse"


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
    shape: tuple[int, ...] | None = None,
) -> Input:
    """`by_row` and the axes are those of the matrix as its format describes it."""
    layout = reading.layout(shape or matrix_shape(group) or (), group, default=default)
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
    if encoding.startswith(("csr", "csc")) and matrix_shape(node):
        return sparse_input(node, reading, by_row=encoding.startswith("csr"))
    # Unless the matrix is square, the number of its pointers tells which way it is stored.
    shape, lines = matrix_shape(node) or (), prod(node["indptr"].shape or ()) - 1
    if shape.count(lines) != 1:
        raise InputError(
            f"{node}: this is a sparse matrix that does not say "
            f"{'whether it is CSR or CSC' if shape else 'what its shape is'}. Give its group the "
            "attributes 'shape' and 'encoding-type' ('csr_matrix' or 'csc_matrix')."
        )
    return sparse_input(node, reading, by_row=shape[0] == lines)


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
    return unpacked(packing_of(node), _plain_rows(node, rows))
