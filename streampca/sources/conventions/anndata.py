"""AnnData in HDF5 and Zarr, from before its encoding tags to now."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.containers.base import ALL, Node
from streampca.errors import require
from streampca.locations import reading as reading_errors
from streampca.sources.conventions import plain
from streampca.sources.input import Input, Reading
from streampca.sources.labels import Features, Label, plain_values


def claims(root: Node) -> bool:
    tagged = root.attribute("encoding-type") == "anndata"
    return tagged or ("obs" in root and "var" in root and "X" in root)


def candidates(root: Node) -> list[Node]:
    if "X" in root and (root["X"].shape or plain.matrix_shape(root["X"])):
        return [root["X"]]
    holders = (root[name] for name in ("layers", "obsm") if name in root)
    return [node for holder in holders for node in plain.matrices(holder)]


def read(root: Node, node: Node, reading: Reading) -> Input:
    opened = plain.array_input(node, reading)
    var_key = {"raw/X": "raw/var", "raw.X": "raw.var"}.get(node.key, "var")
    on_genes = node.key in ("X", "raw/X", "raw.X") or node.key.startswith("layers/")
    by_cell = plain.sample_axes_of(node, reading, (0,)) == (0,)
    if not by_cell or not (on_genes or node.key.startswith("obsm/")):
        return opened
    features = opened.features
    if on_genes:
        var = root[var_key]
        flags = {name: _column(root, var, name, ALL) for name in _flag_names(var)}
        names = plain_values(_column(root, var, _index_name(var), ALL))
        features = Features(features.shape, names, flags=flags)
    return replace(
        opened,
        features=features,
        attrs={"logged": "log1p"} if node.key == "X" and "uns/log1p" in root else {},
        labels={"obs_names": _obs_label(root, _index_name(root["obs"]))},
        lookup=partial(_find_obs, root.reopen),
        frames=partial(_frames, str(root), root.reopen, var_key),
    )


def _column_names(frame: Node) -> list[str]:
    """A frame is a group of columns, or in old files one array of records."""
    if frame.shape is not None:
        return list(frame.dtype.names or ())
    return [name for name in frame.names() if name != "__categories"]


def _index_name(frame: Node) -> str:
    return frame.attribute("_index") or _column_names(frame)[0]


def _flag_names(frame: Node) -> list[str]:
    if frame.shape is not None:
        return [name for name in _column_names(frame) if frame.dtype[name].kind == "b"]
    return [
        column.key.rpartition("/")[2]
        for column in frame.children()
        if (column.shape is not None and column.dtype.kind == "b")
        or column.attribute("encoding-type") == "nullable-boolean"
    ]


def _column(root: Node, frame: Node, name: str, rows: slice) -> Array:
    """A column's values, with categories spelled out and nulls as NaN, False or ""."""
    column = frame.get(name)
    if column is None or column.shape is not None:
        values = frame.read(rows)[name] if column is None else column.read(rows)
        categories = frame.get(f"__categories/{name}") or root.get(f"uns/{name}_categories")
        categories = categories if values.dtype.kind in "iu" else None
    elif "codes" in column:
        values, categories = column["codes"].read(rows), column["categories"]
    else:
        values = column["values"].read(rows)
        null = {"b": False, "i": np.nan, "u": np.nan, "f": np.nan}.get(values.dtype.kind, "")
        return np.where(column["mask"].read(rows), null, values)
    if categories is None:
        return values
    spelled = plain_values((categories.get("values") or categories).read(ALL))
    return np.append(spelled, "" if spelled.dtype == object else np.nan)[values]


def _obs_label(root: Node, name: str) -> Label:
    return plain.stored_label(root, partial(_obs_rows, name))


def _obs_rows(name: str, root: Node, rows: slice) -> Array:
    return _column(root, root["obs"], name, rows)


def _find_obs(reopen: plain.Reopen, key: str) -> Label | None:
    name = key.removeprefix("obs/")
    with reopen() as root:
        return _obs_label(root, name) if name in _column_names(root["obs"]) else None


def _frames(place: str, reopen: plain.Reopen, var_key: str) -> tuple[Any, Any]:
    with reading_errors(place), reopen() as root:
        return _frame(root, root["obs"]), _frame(root, root[var_key])


def _vet(node: Node) -> None:
    """anndata would run a pickle, or inflate without limit, so our own reads go first."""
    if node.shape is not None:
        node.read()
    for child in node.children():
        _vet(child)


def _frame(root: Node, frame: Any) -> Any:
    if frame.shape is None:
        _vet(frame)
        return require("anndata.io", "Copying obs and var").read_elem(frame.handle)
    index, *names = _column_names(frame)
    columns = {name: plain_values(_column(root, frame, name, ALL)) for name in (index, *names)}
    return require("pandas", "Copying obs and var").DataFrame(columns).set_index(index)
