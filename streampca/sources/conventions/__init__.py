"""Conventions over a tree of arrays. Each says which array, which way round and which labels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from streampca.errors import InputError
from streampca.sources.conventions import (
    anndata,
    biom,
    cf,
    hyperspy,
    loom,
    matlab,
    nexus,
    pandas_store,
    plain,
    roles,
    seurat,
    tenx,
)
from streampca.sources.input import Input, Reading
from streampca.storage.containers.base import Node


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
    Convention("MuData", anndata.claims_mudata, anndata.mudata_candidates, anndata.read),
    Convention("AnnData", anndata.claims, anndata.candidates, anndata.read),
    Convention("loom", loom.claims, loom.candidates, loom.read),
    Convention("10x Genomics", tenx.claims, tenx.candidates, tenx.read),
    Convention("h5Seurat", seurat.claims, seurat.candidates, seurat.read),
    Convention("BIOM", biom.claims, biom.candidates, biom.read),
    Convention("pandas", pandas_store.claims, pandas_store.candidates, pandas_store.read),
    Convention("HyperSpy", hyperspy.claims, hyperspy.candidates, hyperspy.read),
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
    if holder := anndata.holder_below(root, node):
        opened = anndata.read(holder, node, reading)
    else:
        opened = convention.read(root, node, reading)
    attrs = roles.meaning(node.attribute, node.key.rpartition("/")[2] if node.dims else None)
    lookup = opened.lookup or partial(plain.find_label, root.reopen, node.key, opened.layout)
    return replace(opened, attrs=attrs | dict(opened.attrs), lookup=lookup), node.key


def choose(root: Node, convention: Convention, reading: Reading) -> Node:
    if root.shape is not None and not reading.key:
        return root
    key = reading.key or reading.habit.key
    named = _named(root, key) if key else None
    if named and plain.is_array(named):
        return named
    if named and reading.required_key:
        return _choose_in_group(named, reading)
    if reading.key:
        raise _no_such_key(root, reading.key, "")
    candidates = convention.candidates(root)
    # Our own outputs name their array themselves.
    if reading.required_key and not any(roles.is_our_output(one.attribute) for one in candidates):
        raise _no_such_key(root, reading.required_key, ", the key that the model was given")
    return _the_only(root, candidates)


def _named(group: Node, key: str) -> Node | None:
    """Layers and modalities go by their bare names too, and old AnnData spells `raw/X` `raw.X`."""
    spellings = (key, f"layers/{key}", f"mod/{key}", key.replace("/", "."))
    return next(filter(None, map(group.get, spellings)), None)


def _choose_in_group(group: Node, reading: Reading) -> Node:
    """A key that names a group stands for that group's own main array."""
    usual = _named(group, reading.habit.key) if reading.habit.key else None
    if usual and plain.is_array(usual):
        return usual
    return _the_only(group, convention_of(group).candidates(group))


def _the_only(group: Node, candidates: list[Node]) -> Node:
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise InputError(f"{group}: several arrays could be the data. {plain.offer(candidates)}")
    raise InputError(
        f"{group}: it has no array of real numbers with two or more dimensions. "
        + plain.offer(list(plain.leaves(group)))
    )


def _no_such_key(root: Node, key: str, origin: str) -> InputError:
    for place, cause in plain.unreadable_below(root).items():
        if f"{key.strip('/')}/".startswith(f"{place}/"):
            return InputError(f"{root}: '{place}' cannot be read: {cause}. Restore it.")
    offer = plain.offer(list(plain.leaves(root)))
    return InputError(f"{root}: it has no array '{key}'{origin}. {offer}")
