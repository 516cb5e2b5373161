"""Tables that keep dead files beside their live ones: Delta, and those that are refused."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from streampca.errors import InputError, redact
from streampca.sources.formats import suggested_by
from streampca.sources.listing import Listing
from streampca.sources.tables import delta
from streampca.storage.locations import Location, query_of

# Each format's folder of records, and the name of a record in it.
_RECORDS = {
    "Delta": (delta.LOG, delta.LOG_FILE),
    "Iceberg": ("metadata", re.compile(r".*\.metadata\.json(\.gz)?")),
    "Hudi": (".hoodie", re.compile(r"hoodie\.properties")),
    "Paimon": ("snapshot", re.compile(r"snapshot-\d+")),
}
# What these formats call the folders inside a table. Above an input, only these are followed.
_INNER_FOLDER = re.compile(r".*=.*|data|bucket-\d+|\d+|[A-Za-z0-9]{2}")
# Such as a table's log and its change feed, which are no part of its rows.
_PRIVATE_FOLDER = re.compile(r"[._][^=]*")


class _Table(NamedTuple):
    folder: Location
    format: str


@dataclass
class Lakes:
    """The tables that some files lie in. Each log is read once."""

    listing: Listing = field(default_factory=Listing)
    _around: dict[str, _Table | None] = field(default_factory=dict)
    _live: dict[str, dict[str, delta.DeltaFile]] = field(default_factory=dict)

    def files_below(self, folder: Location) -> list[Location] | None:
        """The live files, if the folder is a table or a part of one."""
        if not (table := self._table_around(folder)):
            return None
        start = _start_of_files(folder)
        return [file for name, file in self._files(table).items() if name.startswith(start)]

    def if_live(self, file: Location) -> Location | None:
        """None for a file that lies in a table and is no part of it."""
        if not (table := self._table_of(file)):
            return file
        live = self._files(table).get(file.identity)
        return live and replace(live, path=file.path, shown=file.shown)

    def check_named(self, files: Sequence[Location]) -> None:
        """Several files that are named one by one may come from a glob that a shell expanded."""
        for file in files if len(files) > 1 else ():
            if (table := self._delta_table_of(file)) and file.identity not in self._files(table):
                raise InputError(
                    f"{file} lies in the Delta table {table.folder}, and is not one of its live "
                    "files. Give the table's folder, or put the pattern in quotes."
                )

    def check_held(self, held: Sequence[str], offered: Sequence[Location]) -> None:
        """A file that replaces a held one may have its rows, which would then count twice."""
        for table in dict.fromkeys(filter(None, map(self._delta_table_of, offered))):
            start, live = _start_of_files(table.folder), self._files(table)
            for name in held:
                if name.startswith(start) and name not in live and _may_be_parquet(name):
                    raise InputError(
                        f"The model holds the rows of {name}, which the Delta table {table.folder} "
                        "has since dropped in a compaction, an overwrite or a delete. The new rows "
                        "cannot be told from the old. Fit the model again on the table."
                    )

    def _delta_table_of(self, file: Location) -> _Table | None:
        if isinstance(file, delta.DeltaFile) and file.table:
            return _Table(file.table, "Delta")
        # To look around each URL would cost several round trips.
        table = None if file.is_remote else self._table_of(file)
        return table if table and table.format == "Delta" else None

    def _files(self, table: _Table) -> dict[str, delta.DeltaFile]:
        folder = table.folder
        if table.format != "Delta":
            raise InputError(
                f"{folder}: this is an Apache {table.format} table, whose live files streampca "
                "cannot tell from its dead ones. Export its rows to Parquet with the program that "
                "wrote it, and give those files."
            )
        if folder.path not in self._live:
            files = delta.live_files(folder, self.listing)
            self._live[folder.path] = {file.identity: file for file in files}
        return self._live[folder.path]

    def _table_of(self, file: Location) -> _Table | None:
        folder = _parent(file) if _may_be_parquet(file.name) else None
        return self._table_around(folder) if folder else None

    def _table_around(self, folder: Location) -> _Table | None:
        if folder.path not in self._around:
            self._around[folder.path] = self._table_at(folder) or self._table_above(folder)
        return self._around[folder.path]

    def _table_above(self, folder: Location) -> _Table | None:
        if _PRIVATE_FOLDER.fullmatch(folder.name) or not (parent := _parent(folder)):
            return None
        if self.listing.has_listed(parent) or _INNER_FOLDER.fullmatch(folder.name):
            return self._table_around(parent)
        return None

    def _table_at(self, folder: Location) -> _Table | None:
        for name, (inner, record) in _RECORDS.items():
            if self.listing.has_folder(folder, inner) and any(
                map(record.fullmatch, self.listing.names(folder / inner))
            ):
                return _Table(folder, name)
        return None


def _may_be_parquet(name: str) -> bool:
    kind = suggested_by(os.path.splitext(name)[1].lower())
    return kind is None or kind.comes_in_folders


def _start_of_files(folder: Location) -> str:
    """What the identity of each file below a folder starts with."""
    if folder.is_remote:
        return redact(folder.path).rstrip("/") + "/"
    return os.path.join(folder.identity, "")


def _parent(inner: Location) -> Location | None:
    """None at the top of a disk, a bucket or a server."""
    query = query_of(inner.path) if inner.is_remote else ""
    own = inner.path.removesuffix(query)
    path = os.path.dirname(own)
    if path == own or (inner.is_remote and "://" not in path):
        return None
    shown, name = os.path.split(inner.shown.rstrip("/"))
    shown = shown if shown and name == inner.name else redact(path)
    return Location(path + query, shown, inner.storage_options, None, inner.caches, inner.holder)
