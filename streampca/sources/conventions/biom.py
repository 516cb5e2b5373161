"""BIOM 2 tables of observations × samples, which are stored once by each of the two."""

from dataclasses import replace
from functools import partial
from math import prod

from streampca.sources.conventions import plain
from streampca.sources.input import Input, Reading
from streampca.sources.labels import Features, plain_values
from streampca.storage.containers.base import Node

_BY_SAMPLE = (1,)
_SIDES = ("observation", "sample")


def claims(root: Node) -> bool:
    return all(
        side in root and f"{side}/ids" in root and f"{side}/matrix" in root for side in _SIDES
    )


def candidates(root: Node) -> list[Node]:
    return [root["sample/matrix"]]


def read(root: Node, node: Node, reading: Reading) -> Input:
    if node.key not in ("observation/matrix", "sample/matrix"):
        return plain.array_input(node, reading)
    shape = tuple(prod(root[f"{side}/ids"].shape or ()) for side in _SIDES)
    (axis,) = reading.layout(shape, node, default=_BY_SAMPLE).sample_axes
    rows, columns = _SIDES[axis], _SIDES[1 - axis]
    by_observation = node.key == "observation/matrix"
    opened = plain.sparse_input(node, reading, by_observation, _BY_SAMPLE, shape=shape)
    return replace(
        opened,
        features=Features(opened.features.shape, plain_values(root[f"{columns}/ids"].read())),
        labels={"obs_names": plain.stored_label(root[f"{rows}/ids"])},
        lookup=partial(plain.find_label, root.reopen, f"{rows}/metadata/", opened.layout),
    )
