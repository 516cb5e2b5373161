"""MATLAB 7.3 files. Shapes and axes are MATLAB's own, which HDF5 shows reversed."""

from streampca.errors import InputError
from streampca.sources.conventions import plain
from streampca.sources.input import Input, Reading
from streampca.storage.containers.base import Node, Reversed

_NUMERIC = ("double", "single", "logical", "int", "uint")


def claims(root: Node) -> bool:
    variables = (child for child in root.children() if not child.key.startswith("#"))
    first = next(variables, None)
    return first is not None and first.attribute("MATLAB_class") is not None


def _is_numeric(node: Node) -> bool:
    # Text, dates and the size of an empty array are all stored as integers.
    numeric = str(node.attribute("MATLAB_class", "double")).startswith(_NUMERIC)
    return numeric and not node.attribute("MATLAB_empty")


def candidates(root: Node) -> list[Node]:
    """MATLAB gives scalars and vectors two dimensions too, but they are not matrices."""
    arrays = [node for node in plain.candidates(root) if _is_numeric(node)]
    found = [node for node in arrays if node.key[:1] != "#" and _is_matrix(node)]
    if len(found) != 1:
        return found
    # What cell arrays and tables hold lies under `#refs#`, and may be the data too.
    others = [node for node in arrays if node.key.startswith("#refs#")]
    others += filter(plain.is_complex, plain.leaves(root))
    return found + [node for node in others if plain.size(node) > plain.size(found[0])]


def _is_matrix(node: Node) -> bool:
    shape = node.shape or plain.matrix_shape(node) or ()
    return sum(size != 1 for size in shape) > 1


def read(root: Node, node: Node, reading: Reading) -> Input:
    if not _is_numeric(node):
        kind = "empty" if node.attribute("MATLAB_empty") else node.attribute("MATLAB_class")
        raise InputError(f"{node}: this MATLAB array is {kind}, not numbers. Choose another key.")
    if node.shape is None and "data" not in node:
        raise InputError(f"{node}: this sparse array holds only zeros. Choose another key.")
    if node.shape is None:
        return plain.sparse_input(node, reading, by_row=False, members=("data", "ir", "jc"))
    return plain.plain_input(str(node), Reversed.of(node.stored()), reading)
