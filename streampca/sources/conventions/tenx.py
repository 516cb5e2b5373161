"""Count matrices that are stored as genes × cells: 10x Genomics and loom."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from streampca.arrays import Array, Block, as_slice
from streampca.containers.base import Node, Tally
from streampca.sources.conventions import plain
from streampca.sources.input import Input, Reading
from streampca.sources.labels import Features, plain_values
from streampca.sources.layout import Bands
from streampca.sources.matrix import Matrix

_BY_CELL = (1,)


def claims(root: Node) -> bool:
    return bool(candidates(root))


def candidates(root: Node) -> list[Node]:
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
class _SomeColumns(Matrix):
    whole: Matrix
    kept: Array

    @property
    def nonzeros(self) -> int | None:
        return self.whole.nonzeros

    @property
    def column_bands(self) -> Bands:
        return self.whole.column_bands

    def reading_bytes(self, rows: int, step: int) -> float:
        return 2 * self.whole.reading_bytes(rows, step)

    def blocks(self, rows: range, columns: range, step: int, tally: Tally) -> Iterator[Block]:
        for block in self.whole.blocks(rows, range(self.whole.shape[1]), step, tally):
            yield block[:, self.kept[as_slice(columns)]]


def claims_loom(root: Node) -> bool:
    return "row_attrs" in root and "col_attrs" in root and "matrix" in root


def loom_candidates(root: Node) -> list[Node]:
    return [root["matrix"]]


def read_loom(root: Node, node: Node, reading: Reading) -> Input:
    if node.key != "matrix" and not node.key.startswith("layers/"):
        return plain.array_input(node, reading)
    opened = plain.plain_input(str(node), node.stored(), reading, _BY_CELL)
    if opened.layout.sample_axes != _BY_CELL:
        return opened
    genes = root.get("row_attrs/Gene") or root.get("row_attrs/var_names")
    cells = root.get("col_attrs/CellID") or root.get("col_attrs/obs_names")
    size = opened.features.shape
    # loom has no booleans, so a flag is a column of zeros and ones.
    annotations = (
        one for one in root["row_attrs"].children() if one.shape == size and one.dtype.kind in "biu"
    )
    values = {one.key.rpartition("/")[2]: one.read() for one in annotations}
    flags = {name: one == 1 for name, one in values.items() if np.isin(one, (0, 1)).all()}
    names = plain_values(genes.read()) if genes else None
    return replace(
        opened,
        features=Features(opened.features.shape, names, flags=flags),
        labels={"obs_names": plain.stored_label(cells)} if cells else {},
    )
