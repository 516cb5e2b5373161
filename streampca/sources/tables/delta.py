"""The files that a Delta table's log says it has now."""

import json
import re
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from streampca.errors import InputError, listing, require
from streampca.sources.listing import Listing
from streampca.storage.locations import Location, read_errors, retrying

LOG = "_delta_log"
#: A commit or a checkpoint, which is named for its version.
LOG_FILE = re.compile(r"(\d{20})\.(json|checkpoint\..*(json|parquet))")
# These leave the rows in plain Parquet files. The first two do so only until they are used.
_HONOURED = {"deletionVectors", "columnMapping", "timestampNtz", "v2Checkpoint"}
_HONOURED |= {"vacuumProtocolCheck", "typeWidening", "typeWidening-preview"}
_HONOURED |= {"variantType", "variantType-preview"}
_OUTSIDE = re.compile(r"^/|^[A-Za-z][\w+.-]*:/|(^|/)\.\.(/|$)")
# A log is many small files, each of which is a round trip to an object store.
_COPIES_AT_ONCE = 16


@dataclass(frozen=True)
class DeltaFile(Location):
    """A live file. Its folders need not be named for its partitions, so the log gives them."""

    table: Location | None = field(default=None, repr=False, compare=False)
    partitions: dict[str, str] = field(default_factory=dict, repr=False, compare=False)


def live_files(table: Location, folders: Listing) -> list[DeltaFile]:
    deltalake = require("deltalake", f"Reading the Delta table {table}")
    pa = require("pyarrow", "Reading Parquet")
    # deltalake has other storage options than fsspec, and fewer stores. So it is given a copy.
    with tempfile.TemporaryDirectory(prefix="streampca-") as copy:
        _copy_log(table / LOG, Path(copy, LOG), folders)
        with read_errors(table, "its Delta log cannot be read"):
            snapshot = _snapshot(deltalake, copy, table)
            added = pa.table(snapshot.get_add_actions(flatten=True))
            partitions = {
                name: added[f"partition.{name}"].cast(pa.string()).fill_null("").to_pylist()
                for name in (snapshot.metadata().partition_columns if len(added) else ())
            }
    paths = [unquote(path) for path in added["path"].to_pylist()] if len(added) else []
    if any(map(_OUTSIDE.search, paths)):
        raise _refusal(table, "files outside its folder, as a shallow clone does")
    return [
        DeltaFile(
            **_fields(replace(table / path, listed_as_folder=False)),
            table=table,
            partitions={name: values[at] for name, values in partitions.items()},
        )
        for at, path in enumerate(paths)
    ]


def _fields(location: Location) -> dict[str, Any]:
    return {name: getattr(location, name) for name in Location.__dataclass_fields__}


def _copy_log(log: Location, copy: Path, folders: Listing) -> None:
    """From the last checkpoint on, since that stands for all before it."""
    names, first = folders.names(log), 0
    if "_last_checkpoint" in names:
        first = retrying(log, partial(_checkpoint_version, log / "_last_checkpoint"))
    wanted = [name for name in names if LOG_FILE.fullmatch(name) and int(name[:20]) >= first]
    if "_sidecars" in names:
        wanted += [f"_sidecars/{name}" for name in folders.names(log / "_sidecars")]
    (copy / "_sidecars").mkdir(parents=True)

    def fetch(name: str) -> None:
        with (log / name).open() as original, open(copy / name, "wb") as target:
            shutil.copyfileobj(original, target, 2**26)

    with ThreadPoolExecutor(_COPIES_AT_ONCE) as pool:
        list(pool.map(lambda name: retrying(log / name, partial(fetch, name)), wanted))


def _checkpoint_version(pointer: Location) -> int:
    with pointer.open() as file:
        return json.load(file)["version"]


def _snapshot(deltalake: Any, copy: str, table: Location) -> Any:
    """The table's latest version, if its live files hold just its rows, under their own names."""
    try:
        snapshot = deltalake.DeltaTable(copy)
    except deltalake.exceptions.DeltaError as error:
        if re.search(r"(?i)unsupported|not supported|catalog", str(error)):
            raise _refusal(table, f"a reader feature ({error})") from None
        raise
    features = set(snapshot.protocol().reader_features or ())
    if unknown := sorted(features - _HONOURED):
        raise _refusal(table, f"a reader feature ({listing(unknown)})")
    if snapshot.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        raise _refusal(table, "column mapping")
    if "deletionVectors" in features and _has_deletion_vectors(snapshot):
        raise _refusal(table, "deletion vectors")
    return snapshot


def _has_deletion_vectors(snapshot: Any) -> bool:
    try:
        return any(batch.num_rows for batch in snapshot.deletion_vectors())
    except Exception as error:
        # A vector is in the log, or else in a file of its own, which the copy lacks.
        if "deletion_vector_" in str(error):
            return True
        raise


def _refusal(table: Location, feature: str) -> InputError:
    return InputError(
        f"{table}: this Delta table uses {feature}, which streampca does not read. "
        "Export its rows to Parquet with the program that wrote it, and give those files."
    )
