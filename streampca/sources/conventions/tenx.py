"""10x Genomics' count matrices, which are stored as genes × cells."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from streampca.arrays import Array, Block, as_slice
from streampca.sources.conventions import plain
from streampca.sources.input import Input, Reading
from streampca.sources.labels import plain_values
from streampca.sources.matrix import MatrixView
from streampca.storage.containers.base import Node

_BY_CELL = (1,)


def claims(root: Node) -> bool:
    return bool(_genomes(root))


def candidates(root: Node) -> list[Node]:
    plain.check_seen(root, plain.unreadable_in(root))
    return _genomes(root)


def _genomes(root: Node) -> list[Node]:
    """One group `matrix`, or in old files a group for each genome."""
    groups = (child for child in root.children() if child.shape is None)
    return [group for group in groups if "barcodes" in group and plain.matrix_shape(group)]


def read(root: Node, node: Node, reading: Reading) -> Input:
    if "barcodes" not in node:
        return plain.array_input(node, reading)
    opened = plain.sparse_input(node, reading, by_row=False, default=_BY_CELL)
    if plain.sample_axes_of(node, reading, _BY_CELL) != _BY_CELL:
        return opened
    names = plain_values((node.get("features/name") or node["gene_names"]).read())
    matrix = opened.matrix
    if kinds := node.get("features/feature_type"):
        genes = np.flatnonzero(plain_values(kinds.read()) == "Gene Expression")
        if 0 < len(genes) < len(names):
            names = names[genes]
            matrix = _SomeColumns((matrix.shape[0], len(genes)), matrix.dtype, matrix, genes)
    labels = {"obs_names": plain.stored_label(node["barcodes"])}
    return Input.table(opened.name, matrix, names, labels=labels)


@dataclass(frozen=True, eq=False)
class _SomeColumns(MatrixView):
    kept: Array

    def reading_bytes(self, rows: int, block_rows: int) -> float:
        return 2 * self.stored.reading_bytes(rows, block_rows)

    def blocks(self, rows: range, columns: range, block_rows: int) -> Iterator[Block]:
        for block in self.stored.blocks(rows, range(self.stored.shape[1]), block_rows):
            yield block[:, self.kept[as_slice(columns)]]
