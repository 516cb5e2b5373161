"""AnnData and MuData in HDF5 and Zarr, from before the encoding tags to now."""

import posixpath
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streampca.arrays import Array, is_real
from streampca.errors import require
from streampca.sources.conventions import plain
from streampca.sources.conventions.flags import MOST_CATEGORIES, flags_among
from streampca.sources.input import Input, Reading
from streampca.sources.labels import Features, Label, plain_values
from streampca.storage.containers.base import ALL, Node
from streampca.storage.locations import read_errors


def claims(root: Node) -> bool:
    tagged = root.attribute("encoding-type") == "anndata"
    return tagged or ("obs" in root and "var" in root and "X" in root)


def candidates(root: Node) -> list[Node]:
    if _is_matrix(root.get("X")):
        return [root["X"]]
    plain.check_seen(root, plain.unreadable_in(root))
    holders = (root[name] for name in ("layers", "raw/X", "raw.X", "obsm") if name in root)
    return [node for holder in holders for node in plain.candidates(holder)]


def _is_matrix(node: Node | None) -> bool:
    return node is not None and node.shape != () and plain.is_array(node)


def claims_mudata(root: Node) -> bool:
    tagged = root.attribute("encoding-type") == "MuData"
    return tagged or ("mod" in root and "obs" in root and "var" in root)


def mudata_candidates(root: Node) -> list[Node]:
    plain.check_seen(root["mod"], plain.unreadable_in(root["mod"]))
    return [node for modality in root["mod"].children() for node in candidates(modality)]


def holder_below(root: Node, node: Node) -> Node | None:
    """The AnnData that an array belongs to, if that is a group below the root."""
    key = node.key
    while key := posixpath.dirname(key):
        # `raw` has X and var, but shares the obs of the group above.
        if claims(group := root[key]) and "obs" in group:
            return group
    return None


def read(holder: Node, node: Node, reading: Reading) -> Input:
    opened = plain.array_input(node, reading)
    key = node.key.removeprefix(holder.key).lstrip("/")
    var_key = {"raw/X": "raw/var", "raw.X": "raw.var"}.get(key, "var")
    on_genes = key in ("X", "raw/X", "raw.X") or key.startswith("layers/")
    opened = replace(opened, attrs=meaning(key, "uns/log1p" in holder))
    by_cell = plain.sample_axes_of(node, reading, (0,)) == (0,)
    if not by_cell or not (on_genes or key.startswith("obsm/")):
        return opened
    features = opened.features
    if on_genes:
        var = holder[var_key]
        names = plain_values(_column(holder, var, _index_name(var), ALL))
        features = Features(features.shape, names, flags=flags_among(_possible_flags(holder, var)))
    return replace(
        opened,
        features=features,
        labels={"obs_names": _obs_label(holder, _index_name(holder["obs"]))},
        lookup=partial(_find_obs, holder.reopen, holder.key),
        frames=partial(_frames, str(holder), holder.reopen, holder.key, var_key),
    )


def meaning(key: str, has_log1p: bool) -> dict[str, str]:
    """scanpy notes in `uns` that it has taken the logarithm of X."""
    return {"logged": "log1p"} if key == "X" and has_log1p else {}


def _column_names(frame: Node) -> list[str]:
    """A frame is a group of columns, or in old files one array of records."""
    if frame.shape is not None:
        return list(frame.dtype.names or ())
    return [name for name in frame.names() if name != "__categories"]


def _index_name(frame: Node) -> str:
    return frame.attribute("_index") or _column_names(frame)[0]


def _possible_flags(holder: Node, frame: Node) -> dict[str, Array]:
    """The columns of numbers or of a few categories. Other text is slow to read."""
    if frame.shape is not None:
        records = frame.read()
        found = {name: records[name] for name in _column_names(frame)}
        found = {name: values for name, values in found.items() if is_real(values.dtype)}
    else:
        columns = {
            posixpath.basename(one.key): one for one in filter(_may_be_flag, frame.children())
        }
        found = {
            name: _column(holder, frame, name, ALL) if column.shape is None else column.read()
            for name, column in columns.items()
        }
    return {name: _spelled(holder, frame, name, values) for name, values in found.items()}


def _may_be_flag(column: Node) -> bool:
    if column.shape is not None:
        return len(column.shape) == 1 and is_real(column.dtype)
    if categories := column.get("categories"):
        return plain.size(categories.get("values") or categories) <= MOST_CATEGORIES
    return column.attribute("encoding-type") in ("nullable-boolean", "nullable-integer")


def _column(holder: Node, frame: Node, name: str, rows: slice) -> Array:
    """A column's values, with categories spelled out and nulls as NaN, False or ""."""
    column = frame.get(name)
    if column is None or column.shape is not None:
        values = frame.read(rows)[name] if column is None else column.read(rows)
        return _spelled(holder, frame, name, values)
    if "codes" in column:
        return _categories(column["categories"], column["codes"].read(rows))
    values = column["values"].read(rows)
    null = {"b": False, "i": np.nan, "u": np.nan, "f": np.nan}.get(values.dtype.kind, "")
    return np.where(column["mask"].read(rows), null, values)


def _spelled(holder: Node, frame: Node, name: str, values: Array) -> Array:
    """In older files, whole numbers are codes if categories are stored apart from them."""
    if values.dtype.kind not in "iu":
        return values
    categories = frame.get(f"__categories/{name}") or holder.get(f"uns/{name}_categories")
    return _categories(categories, values) if categories else values


def _categories(categories: Node, codes: Array) -> Array:
    spelled = plain_values((categories.get("values") or categories).read(ALL))
    return np.append(spelled, "" if spelled.dtype == object else np.nan)[codes]


def _obs_label(holder: Node, name: str) -> Label:
    return plain.stored_label(holder, partial(_obs_rows, name))


def _obs_rows(name: str, holder: Node, rows: slice) -> Array:
    return _column(holder, holder["obs"], name, rows)


def _find_obs(reopen: plain.Reopen, holder_key: str, key: str) -> Label | None:
    name = key.removeprefix(f"{holder_key}/").removeprefix("obs/")
    with reopen() as root:
        holder = root[holder_key]
        return _obs_label(holder, name) if name in _column_names(holder["obs"]) else None


def _frames(place: str, reopen: plain.Reopen, holder_key: str, var_key: str) -> tuple[Any, Any]:
    with read_errors(place), reopen() as root:
        holder = root[holder_key]
        return _frame(holder, holder["obs"]), _frame(holder, holder[var_key])


def _vet(node: Node) -> None:
    """anndata would run a pickle, or inflate without limit, so our own reads go first."""
    if node.shape is not None:
        node.read()
    for child in node.children():
        _vet(child)


def _frame(holder: Node, frame: Any) -> Any:
    if frame.shape is None:
        _vet(frame)
        return require("anndata.io", "Copying obs and var").read_elem(frame.handle)
    index, *names = _column_names(frame)
    columns = {name: plain_values(_column(holder, frame, name, ALL)) for name in (index, *names)}
    return require("pandas", "Copying obs and var").DataFrame(columns).set_index(index)
