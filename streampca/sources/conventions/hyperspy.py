"""HyperSpy's .hspy and .zspy files, whose navigation axes count the samples."""

import posixpath

import numpy as np

from streampca.arrays import Array
from streampca.sources.conventions import cf, plain
from streampca.sources.input import Input, Reading, check_real
from streampca.sources.labels import Coordinate
from streampca.sources.matrix import DenseMatrix
from streampca.storage.containers.base import Node

_UNDEFINED = ("", "_None_", "<undefined>")


def claims(root: Node) -> bool:
    experiments = root.get("Experiments")
    return experiments is not None and any("axis-0" in one for one in experiments.children())


def candidates(root: Node) -> list[Node]:
    experiments = root["Experiments"]
    plain.check_seen(experiments, plain.unreadable_in(experiments))
    return [one["data"] for one in experiments.children() if "axis-0" in one]


def read(root: Node, node: Node, reading: Reading) -> Input:
    group, shape = root[posixpath.dirname(node.key)], node.shape or ()
    axes = [axis for number in range(len(shape)) if (axis := group.get(f"axis-{number}"))]
    if posixpath.basename(node.key) != "data" or not axes or len(axes) != len(shape):
        return cf.read(root, node, reading)
    check_real(node.dtype, node)
    names = [_text(axis, "name") for axis in axes]
    dims = tuple(
        name if name and names.count(name) == 1 else f"dim_{number}"
        for number, name in enumerate(names)
    )
    navigated = tuple(number for number, axis in enumerate(axes) if axis.attribute("navigate"))
    is_marked = len(navigated) < len(axes) and axes[0].attribute("navigate") is not None
    layout = reading.layout(shape, node, dims, navigated if is_marked else (0,))
    coords = {
        dim: Coordinate((dim,), values, {"units": units} if (units := _text(axis, "units")) else {})
        for dim, axis, size in zip(dims, axes, shape, strict=True)
        if (values := _values(axis, size)) is not None
    }
    matrix = DenseMatrix.of(node.stored(), layout)
    return cf.gridded_input(str(node), matrix, layout, dims, coords, node.dtype, {})


def _text(axis: Node, name: str) -> str:
    text = str(axis.attribute(name) or "")
    return "" if text in _UNDEFINED else text


def _values(axis: Node, size: int) -> Array | None:
    """An axis is evenly spaced, or lists its values. One that is a formula is not evaluated."""
    if (listed := axis.get("axis")) and listed.shape == (size,):
        return listed.read()
    scale, offset = axis.attribute("scale"), axis.attribute("offset")
    return None if scale is None or offset is None else offset + scale * np.arange(size)
