"""loom files, which are stored as genes × cells."""

import html
import posixpath
from dataclasses import replace

import numpy as np

from streampca.arrays import Array, is_real
from streampca.sources.conventions import plain
from streampca.sources.conventions.flags import flags_among
from streampca.sources.input import Input, Reading
from streampca.sources.labels import Features, plain_values
from streampca.storage.containers.base import ALL, Node

_BY_CELL = (1,)
# The format fixes no names. These are loompy's, anndata's and loomR's.
_GENES = ("Gene", "var_names", "gene_names", "Accession")
_CELLS = ("CellID", "obs_names", "cell_names")


def claims(root: Node) -> bool:
    return "row_attrs" in root and "col_attrs" in root and "matrix" in root


def candidates(root: Node) -> list[Node]:
    return [root["matrix"]]


def read(root: Node, node: Node, reading: Reading) -> Input:
    cells = _first(root["col_attrs"], _CELLS)
    labels = {"obs_names": plain.stored_label(cells, _names)} if cells else {}
    if node.key != "matrix" and not node.key.startswith("layers/"):
        opened = plain.array_input(node, reading)
        by_cell = node.key.startswith("col_attrs/") and opened.layout.sample_axes == (0,)
        return replace(opened, labels=labels) if by_cell else opened
    opened = plain.plain_input(str(node), node.stored(), reading, _BY_CELL)
    if opened.layout.sample_axes != _BY_CELL:
        return opened
    shape, genes = opened.features.shape, _first(root["row_attrs"], _GENES)
    numeric = (one for one in root["row_attrs"].children() if one.shape == shape)
    columns = {posixpath.basename(one.key): one.read() for one in numeric if is_real(one.dtype)}
    features = Features(shape, _names(genes, ALL) if genes else None, flags=flags_among(columns))
    return replace(opened, features=features, labels=labels)


def _first(group: Node, names: tuple[str, ...]) -> Node | None:
    return next(filter(None, map(group.get, names)), None)


def _names(node: Node, rows: slice) -> Array:
    """Before version 3, letters beyond ASCII are stored as XML's character references."""
    stored = node.read(rows)
    names = plain_values(stored)
    return np.array(list(map(html.unescape, names)), object) if stored.dtype.kind == "S" else names
