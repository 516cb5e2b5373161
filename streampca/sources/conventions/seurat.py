"""h5Seurat files. Shapes and axes are R's own: an assay is features × cells."""

import posixpath
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from streampca.arrays import Array
from streampca.errors import InputError
from streampca.sources.conventions import plain
from streampca.sources.input import Input, Reading
from streampca.sources.labels import Features, Label, plain_values
from streampca.storage.containers.base import Node, Reversed


def claims(root: Node) -> bool:
    return "assays" in root and ("cell.names" in root or root.attribute("active.assay") is not None)


def candidates(root: Node) -> list[Node]:
    """The active assay's counts and its normalised values, which only the user can choose from."""
    assays = root["assays"].get(str(root.attribute("active.assay", ""))) or root["assays"]
    found = plain.candidates(assays)
    return [node for node in found if posixpath.basename(node.key) in ("counts", "data")] or found


def read(root: Node, node: Node, reading: Reading) -> Input:
    assay = root["/".join(node.key.split("/")[:2])] if node.key.startswith("assays/") else None
    shape, cell_axes = _shape(node, assay), (1,) if assay else (0,)
    if node.shape is None:
        opened = plain.sparse_input(node, reading, by_row=False, default=cell_axes, shape=shape)
    else:
        opened = plain.plain_input(str(node), Reversed.of(node.stored()), reading, cell_axes)
    by_cell = reading.layout(shape, node, default=cell_axes).sample_axes == cell_axes
    if not by_cell or not (assay or node.key.endswith("/cell.embeddings")):
        return opened
    cells = root.get("cell.names")
    return replace(
        opened,
        features=_features(assay, node, opened.features) if assay else opened.features,
        labels={"obs_names": plain.stored_label(cells)} if cells else {},
        lookup=partial(_find_metadata, root.reopen),
    )


def _shape(node: Node, assay: Node | None) -> tuple[int, ...]:
    if node.shape is not None:
        return node.shape[::-1]
    if (dims := node.attribute("dims")) is not None:
        return tuple(map(int, dims))
    if assay is None or "features" not in assay:
        raise InputError(f"{node}: this sparse matrix lacks the attribute 'dims', its shape.")
    return prod(assay["features"].shape or ()), prod(node["indptr"].shape or ()) - 1


def _features(assay: Node, node: Node, bare: Features) -> Features:
    scaled = assay.get("scaled.features") if node.key.endswith("/scale.data") else None
    if (stored := scaled or assay.get("features")) is None:
        return bare
    names, variable = plain_values(stored.read()), assay.get("variable.features")
    if variable is None or not variable.shape:
        return Features(bare.shape, names)
    chosen = set(plain_values(variable.read()))
    flags = {"variable.features": np.array([name in chosen for name in names])}
    return Features(bare.shape, names, flags=flags)


def _find_metadata(reopen: plain.Reopen, key: str) -> Label | None:
    """A frame is a group of columns, or one array of records."""
    name = key.removeprefix("meta.data/")
    with reopen() as root:
        frame = root.get("meta.data")
        if frame and name in (frame.names() if frame.shape is None else frame.dtype.names or ()):
            return plain.stored_label(frame, partial(_column, name))
    return None


def _column(name: str, frame: Node, rows: slice) -> Array:
    if frame.shape is not None:
        return frame.read(rows)[name]
    column = frame[name]
    if column.shape is None:  # A factor, whose codes count from 1. R's null is negative.
        levels = np.append("", plain_values(column["levels"].read()))
        return levels[np.maximum(column["values"].read(rows), 0)]
    values = column.read(rows)
    return values == 1 if column.attribute("s3class") == "logical" else values
