"""NeXus files, which name their signal on its group or, in older files, flag it."""

import posixpath
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from streampca.errors import InputError
from streampca.sources.conventions import cf, plain
from streampca.sources.conventions.packing import Packing, number, packing_of
from streampca.sources.input import Input, Reading
from streampca.storage.containers.base import Node

# How many of the last axes make one sample, by the signal's `interpretation`.
_SAMPLE_RANKS = {"spectrum": 1, "image": 2}
_SAMPLE_RANKS |= {f"{colours}-image": 3 for colours in ("rgb", "rgba", "hsl", "hsla", "cmyk")}


def claims(root: Node) -> bool:
    groups = (one for one in (root, *root.children()) if one.shape is None)
    return any(group.attribute("NX_class") in ("NXentry", "NXdata") for group in groups)


def candidates(root: Node) -> list[Node]:
    group = root
    while (name := group.attribute("default")) and (default := group.get(str(name).strip("/"))):
        if default is group:
            break
        group = default
    signals: dict[str, Node] = {}
    for node in _signals(group):
        if len(node.shape or ()) > 1:
            # Links to one array all name it as their `target`.
            signals.setdefault(str(node.attribute("target", node.key)), node)
    return list(signals.values()) or plain.candidates(root)


def _signals(group: Node) -> Iterator[Node]:
    if group.attribute("NX_class") == "NXdata":
        yield from _own_signals(group)
    elif group.shape is None:
        if not group.key or group.attribute("NX_class") == "NXentry":
            plain.check_seen(group, plain.unreadable_in(group))  # A lost member may be NXdata.
        for child in group.children():
            yield from _signals(child)


def _own_signals(group: Node) -> list[Node]:
    named = group.attribute("signal")
    if named is not None and (signal := group.get(str(named))):
        return [signal]
    flagged = [child for child in group.children() if str(child.attribute("signal")) == "1"]
    if named is not None and not flagged:
        raise InputError(
            f"{group}: its signal '{named}' is gone, or links to a file that is. Restore it, "
            "or choose another array with key= or --key."
        )
    if not flagged:
        plain.check_seen(group, plain.unreadable_in(group))
    return flagged


def read(root: Node, node: Node, reading: Reading) -> Input:
    if node.shape is None:
        return plain.array_input(node, reading)
    rank = _SAMPLE_RANKS.get(node.attribute("interpretation"), 0)
    default = tuple(range(len(node.shape) - rank)) if 0 < rank < len(node.shape) else None
    group = root[posixpath.dirname(node.key)]
    if dims := node.dims:
        axes = cf.coordinate_nodes(root, node, dims)
    else:
        (dims, axes), default = _axes(group, node), default or (0,)
    return cf.read_array(node, reading, dims, axes, default, partial(_packing, group, node))


def _packing(group: Node, signal: Node, field: Node) -> Packing | None:
    """A field's values are (stored + offset) × scaling_factor, where its group has those."""
    prefixes = [f"{posixpath.basename(field.key)}_"]
    if field is signal and group.attribute("NX_class") == "NXdata":
        prefixes.append("")  # The older spelling, which is for the signal alone.
    scale, offset = (_factor(group, prefixes, name) for name in ("scaling_factor", "offset"))
    packing = packing_of(field)
    if scale is None and offset is None:
        return packing
    packing = packing or Packing(field.dtype.newbyteorder("="), (), None, None, None, None)
    scale = np.float64(1 if scale is None else scale)
    return replace(packing, scale=scale, offset=None if offset is None else offset * scale)


def _factor(group: Node, prefixes: list[str], name: str) -> np.number | None:
    for prefix in prefixes:
        field = group.get(prefix + name)
        # A longer array that is just called `offset` is an axis.
        if field and field.shape is not None and (prefix or plain.size(field) == 1):
            return number(field.read(), group, prefix + name)
    return None


def _axes(group: Node, signal: Node) -> tuple[tuple[str, ...], dict[str, Node]]:
    """The signal's axis names, and the arrays that give their values."""
    shape = signal.shape or ()
    given = group.attribute("axes", signal.attribute("axes", ""))
    listed = given.replace(",", ":").split(":") if isinstance(given, str) else given
    names = [name.decode() if isinstance(name, bytes) else str(name) for name in listed]
    names = names if len(names) == len(shape) else ["."] * len(shape)
    dims = tuple(f"dim_{axis}" if name in (".", "") else name for axis, name in enumerate(names))
    found = {dim: group.get(dim) for dim in dims}
    sizes = dict(zip(dims, shape, strict=True))
    return dims, {dim: node for dim, node in found.items() if node and node.shape == (sizes[dim],)}
