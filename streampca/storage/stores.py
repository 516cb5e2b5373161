"""What a Zarr store holds beside one output, and would lose if it were replaced."""

import json
import re
from typing import Any

from streampca.storage.locations import ZARR_METADATA, Location

#: Marks a remote store that is still being written, and so may be cleared.
UNFINISHED = ".streampca-unfinished"
_OF_AN_ARRAY = re.compile(r"zarr\.json|\.z(array|attrs|metadata)|c([./]\d+)*|\d+([./]\d+)*")
_OF_A_GROUP = (*ZARR_METADATA, ".zattrs", ".zmetadata", UNFINISHED)
_OUTPUTS = ("scores", "data", "outliers")


def files_below(folder: Location) -> list[str]:
    """Paths within a folder. Its name is never taken for a glob."""
    files = folder.filesystem
    root = files.info(folder.path)["name"].rstrip("/")
    return [name.removeprefix(f"{root}/") for name in files.find(folder.path)]


def other_things(store: Location) -> list[str]:
    """All but a lone array, or an output of streampca with its coordinates."""
    keys = [key for key in files_below(store) if not key.endswith((".DS_Store", "/"))]
    root = _metadata(store)
    if ".zarray" in keys or root.get("node_type") == "array":
        return [key for key in keys if not _OF_AN_ARRAY.fullmatch(key)]
    # An unfinished store has no metadata yet to say which arrays are its own.
    is_draft = UNFINISHED in keys and not root
    own, others = _own_arrays(store, root), set()
    for key in keys:
        name, _, rest = key.partition("/")
        if key in _OF_A_GROUP:
            continue
        if not (name in own or is_draft):
            others.add(name)
        elif not _OF_AN_ARRAY.fullmatch(rest):
            others.add(key)
    return sorted(others)


def _own_arrays(store: Location, root: dict[str, Any]) -> set[str]:
    model_id = root.get("attributes", {}).get("model_id")
    for name in _OUTPUTS if model_id else ():
        array = _metadata(store / name)
        if (attrs := array.get("attributes", {})).get("model_id") == model_id:
            return {name, *array.get("dimension_names", ()), *attrs.get("coordinates", "").split()}
    return set()


def _metadata(node: Location) -> dict[str, Any]:
    try:
        return json.loads(node.filesystem.cat_file((node / "zarr.json").path))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
