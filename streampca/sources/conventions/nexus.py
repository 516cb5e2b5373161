"""NeXus files, which name their signal on its group or, in older files, flag it."""

from collections.abc import Iterator

from streampca.containers.base import Node
from streampca.errors import InputError
from streampca.sources.conventions import cf, plain
from streampca.sources.input import Input, Reading


def claims(root: Node) -> bool:
    groups = (child for child in root.children() if child.shape is None)
    return any(group.attribute("NX_class") in ("NXentry", "NXdata") for group in groups)


def candidates(root: Node) -> list[Node]:
    group = root
    while (name := group.attribute("default")) and (default := group.get(str(name).strip("/"))):
        if default is group:
            break
        group = default
    signals = [node for node in _signals(group) if len(node.shape or ()) > 1]
    return signals or plain.matrices(root)


def _signals(group: Node) -> Iterator[Node]:
    if group.attribute("NX_class") == "NXdata":
        named = group.attribute("signal")
        if named is not None and str(named) not in group:
            raise InputError(
                f"{group}: its signal '{named}' is gone, or links to a file that is. Restore it."
            )
        for child in group.children():
            flagged = named is None and str(child.attribute("signal")) == "1"
            if flagged or child.key == group.child_key(str(named)):
                yield child
    elif group.shape is None:
        for child in group.children():
            yield from _signals(child)


def read(root: Node, node: Node, reading: Reading) -> Input:
    if node.shape is None or node.dims:
        return cf.read(root, node, reading)
    # The standard says that a spectrum is the last axis and an image the last two.
    feature_axes = {"spectrum": 1, "image": 2}.get(node.attribute("interpretation"), 0)
    samples = len(node.shape) - feature_axes if 0 < feature_axes < len(node.shape) else 1
    group = root[node.key.rpartition("/")[0]]
    return cf.read_array(node, reading, *_axes(group, node), default=tuple(range(samples)))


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
