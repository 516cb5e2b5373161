"""Conventions over a tree of arrays. Each says which array, which way round and which labels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from streampca.containers.base import Node
from streampca.errors import InputError
from streampca.sources.conventions import anndata, cf, matlab, nexus, pandas_store, plain, tenx
from streampca.sources.input import Input, Reading


@dataclass(frozen=True)
class Convention:
    name: str
    #: Whether a file follows it.
    claims: Callable[[Node], bool]
    #: The arrays that could be the main one.
    candidates: Callable[[Node], list[Node]]
    read: Callable[[Node, Node, Reading], Input]


CONVENTIONS = (
    Convention("MATLAB", matlab.claims, matlab.candidates, matlab.read),
    Convention("AnnData", anndata.claims, anndata.candidates, anndata.read),
    Convention("loom", tenx.claims_loom, tenx.loom_candidates, tenx.read_loom),
    Convention("10x Genomics", tenx.claims, tenx.candidates, tenx.read),
    Convention("pandas", pandas_store.claims, pandas_store.candidates, pandas_store.read),
    Convention("NeXus", nexus.claims, nexus.candidates, nexus.read),
    # Plain arrays are CF data that happens to have no attributes.
    Convention("arrays", lambda root: True, cf.candidates, cf.read),
)


def convention_of(root: Node) -> Convention:
    return next(convention for convention in CONVENTIONS if convention.claims(root))


def read_tree(root: Node, reading: Reading) -> tuple[Input, str]:
    """The input in an open container, and its key."""
    if root.attribute("format") == "streampca":
        raise InputError(
            f"{root}: this is a streampca model, not data. Check the arguments' order."
        )
    convention = convention_of(root)
    node = choose(root, convention, reading)
    opened = convention.read(root, node, reading)
    attrs = cf.meaning(node.attribute, node.key.rpartition("/")[2] if node.dims else None)
    lookup = opened.lookup or partial(plain.find_label, root.reopen, node.key, opened.layout)
    return replace(opened, attrs=attrs | dict(opened.attrs), lookup=lookup), node.key


def choose(root: Node, convention: Convention, reading: Reading) -> Node:
    if root.shape is not None and not reading.key:
        return root
    if key := reading.key or reading.habit.key:
        # AnnData's layers go by their bare names, and its old files spell `raw/X` with a dot.
        node = root.get(key) or root.get(f"layers/{key}") or root.get(key.replace("/", "."))
        if node is not None and (node.shape is not None or plain.matrix_shape(node)):
            return node
    if reading.key:
        raise InputError(
            f"{root}: it has no array '{reading.key}'. {_offer(list(plain.leaves(root)))}"
        )
    candidates = convention.candidates(root)
    if reading.required_key and not any(cf.is_our_output(one.attribute) for one in candidates):
        raise InputError(
            f"{root}: it has no array '{reading.required_key}', the key that the model was given. "
            + _offer(plain.matrices(root))
        )
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise InputError(f"{root}: several arrays could be the data. {_offer(candidates)}")
    _open_members(root)
    raise InputError(
        f"{root}: it has no array of real numbers with two or more dimensions. "
        + _offer(list(plain.leaves(root)))
    )


def _open_members(group: Node) -> None:
    """Listings skip a member that cannot be opened. Where nothing else is there, say why."""
    for member in filter(None, map(group.get, group.names())):
        _open_members(member)


def _offer(nodes: list[Node]) -> str:
    lines = [f"\n  {node.key or '/'}  {plain.summary(node)}" for node in nodes[:20]]
    more = f"\n  and {len(nodes) - 20:,} more" if len(nodes) > 20 else ""
    return "Choose one with key= or --key:" + "".join(lines) + more if nodes else "It is empty."
