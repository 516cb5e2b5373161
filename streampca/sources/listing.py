"""Walking folders and matching globs. A folder that cannot be seen into is an error.

`glob` and fsspec's walks pass over such folders in silence, so neither is used.
"""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch, fnmatchcase
from functools import partial
from typing import Any

from streampca.errors import InputError, MissingFileError, redact
from streampca.storage.locations import ZARR_METADATA, Location, query_of, read_errors, retrying

_WILDCARD = re.compile(r"[*?[]")
# What Spark, Hadoop, Hive, Delta Lake and file systems keep beside the data.
_BOOKKEEPING = re.compile(
    r"\..*|.*(_\$folder\$|\._COPYING_|\.crc)|lost\+found|__MACOSX|__pycache__|__magic.*"
    r"|_(temporary|tmp|temp|staging|task_tmp|started|committed|SUCCESS)([._-][^=]*)?"
    r"|_(metadata|common_metadata|spark_metadata|delta_log|change_data)"
    r"|_(symlink_format_manifest|impala_insert_staging)"
)
# These list all that is below a folder in one request, and report any failure.
_OBJECT_STORES = ("s3://", "s3a://", "gs://", "gcs://", "abfs://", "abfss://", "az://")


@dataclass(frozen=True)
class Entry:
    name: str
    is_folder: bool
    is_link: bool = False
    #: Known only for remote files.
    size: int | None = None


@dataclass
class Listing:
    """The folders that one input leads through. Each is listed once."""

    _seen: dict[str, dict[str, Entry]] = field(default_factory=dict)
    #: The folders below which all has been fetched.
    _whole: set[str] = field(default_factory=set)
    _sizes: dict[str, int | None] = field(default_factory=dict)

    def matches(self, pattern: Location) -> list[Location]:
        """The files and folders that a glob names, sorted."""
        root, segments = _split(pattern)
        try:
            self._entries(root)
        except MissingFileError:
            return []
        found = self._matches(root, [*segments, "*"] if segments[-1] == "**" else segments, ())
        if pattern.shown.endswith("/"):
            found = (one for one in found if one.is_folder())
        return sorted(set(found), key=lambda one: one.path)

    def _matches(
        self, folder: Location, segments: list[str], above: tuple[Location, ...]
    ) -> Iterator[Location]:
        segment, rest = segments[0], segments[1:]
        if segment in (".", "..") and rest:
            yield from self._matches(folder / segment, rest, ())
            return
        if segment == "**":
            self.fetch_all_below(folder)
            if above and self._entries(folder).keys() & set(ZARR_METADATA):
                return  # A store is one input.
            yield from self._matches(folder, rest, above)
        fits = fnmatchcase if folder.is_remote else fnmatch
        is_spelled_out = segment.startswith((".", "_")) or not _WILDCARD.search(segment)
        for entry in self._entries(folder).values():
            if not (entry.name == segment or fits(entry.name, segment)):
                continue
            if _BOOKKEEPING.fullmatch(entry.name) and not is_spelled_out:
                continue
            # A dangling link with a file's suffix is no folder that the pattern leads through.
            could_be_folder = entry.is_link and ("." not in entry.name or "=" in entry.name)
            if rest and not (entry.is_folder or could_be_folder):
                continue
            child = self._child(folder, entry)
            if not rest:
                yield child
            elif entry.is_folder and not leads_back(child, (*above, folder)):
                yield from self._matches(
                    child, segments if segment == "**" else rest, (*above, folder)
                )

    def children(self, folder: Location) -> Iterator[Location]:
        """What a table's folder holds, less what Arrow and Spark would pass over."""
        for entry in self._entries(folder).values():
            is_private = entry.name.startswith("_") and "=" not in entry.name
            if not (is_private or _BOOKKEEPING.fullmatch(entry.name)):
                yield self._child(folder, entry)

    def names(self, folder: Location) -> list[str]:
        return list(self._entries(folder))

    def has_listed(self, folder: Location) -> bool:
        return folder.path in self._seen

    def has_folder(self, folder: Location, name: str) -> bool:
        """Asked without listing the folder, which may be large, or closed to the user."""
        if self.has_listed(folder):
            entry = self._entries(folder).get(name)
            return bool(entry and entry.is_folder)
        if not folder.is_remote:
            return (folder / name).is_folder()
        return retrying(folder, partial(_is_visible_folder, folder / name))

    def may_be_store(self, folder: Location) -> bool:
        """Whether it has a writer's own files, without which no format takes a folder whole."""
        return any(name in ZARR_METADATA or name[0] in "._" for name in self._entries(folder))

    def is_empty(self, file: Location) -> bool:
        return (self._sizes.get(file.path) if file.is_remote else os.path.getsize(file.path)) == 0

    def _child(self, folder: Location, entry: Entry) -> Location:
        child = replace(folder / entry.name, listed_as_folder=entry.is_folder)
        if entry.is_link and not os.path.exists(child.path):
            raise InputError(
                f"{child}: this link leads to {os.readlink(child.path)}, which cannot be reached. "
                "Restore that, or remove the link."
            )
        self._sizes[child.path] = entry.size
        return child

    def _entries(self, folder: Location) -> dict[str, Entry]:
        if folder.path not in self._seen:
            lister = _remote_entries if folder.is_remote else _local_entries
            self._seen[folder.path] = _by_name(retrying(folder, partial(lister, folder)))
        return self._seen[folder.path]

    def fetch_all_below(self, folder: Location) -> None:
        """Spare an object store a request for each folder."""
        if not folder.path.startswith(_OBJECT_STORES) or folder.path in self._whole:
            return
        files = folder.filesystem
        found = retrying(folder, partial(files.find, folder.path, detail=True))
        root, below = _stripped(folder), defaultdict(list)
        for name, info in found.items():
            *folders, last = name.removeprefix(root).removeprefix("/").split("/")
            path = folder.path
            for inner in folders:
                below[path].append(Entry(inner, True))
                path = f"{path}/{inner}"
            below[path].append(Entry(last, info["type"] == "directory", size=info["size"]))
        for path, entries in below.items():
            self._seen[path] = _by_name(entries)
            self._whole.add(path)


def has_wildcards(location: Location) -> bool:
    return bool(_WILDCARD.search(redact(location.path) if location.is_remote else location.shown))


def leads_back(folder: Location, above: tuple[Location, ...]) -> bool:
    """Whether a folder is a link to one that the walk came through, or to a parent of one."""
    if folder.is_remote or not os.path.islink(folder.path):
        return False
    target = os.path.join(folder.identity, "")
    return any(os.path.join(one.identity, "").startswith(target) for one in above)


def _is_visible_folder(url: Location) -> bool:
    try:
        return (not url.is_web or url.exists()) and url.filesystem.isdir(url.path)
    except PermissionError:  # Keys may be good for one prefix only.
        return False


def _by_name(entries: list[Entry]) -> dict[str, Entry]:
    # An object store may mark a folder with an empty object: of its name, or of no name.
    ordered = sorted(entries, key=lambda entry: (entry.is_folder, entry.name))
    return {entry.name: entry for entry in ordered if entry.name}


def _local_entries(folder: Location) -> list[Entry]:
    with read_errors(folder, "this folder cannot be listed"), os.scandir(folder.path) as found:
        return [
            Entry(
                one.name, os.path.isdir(one) if one.is_symlink() else one.is_dir(), one.is_symlink()
            )
            for one in found
        ]


def _remote_entries(folder: Location) -> list[Entry]:
    root = _stripped(folder)
    found: list[dict[str, Any]] = folder.filesystem.ls(root + "/" * folder.is_web, detail=True)
    entries = []
    for info in found:
        name = posixpath.relpath(f"/{info['name']}", f"/{root}")
        # A folder's page also links to other places, and to itself in other orders.
        if name not in (".", "..") and "/" not in name and not (folder.is_web and "?" in name):
            entries.append(Entry(name, info["type"] == "directory", size=info["size"]))
    return entries


def _stripped(folder: Location) -> str:
    """The path as its file system's listings spell it."""
    return folder.filesystem._strip_protocol(folder.path).rstrip("/")


def _split(pattern: Location) -> tuple[Location, list[str]]:
    """The folder at which a glob starts, and the segments of the glob below it."""
    if pattern.is_remote:
        segments, query = (
            redact(pattern.path).partition("://")[2].split("/"),
            query_of(pattern.path),
        )
        first = next(at for at, segment in enumerate(segments) if _WILDCARD.search(segment))
        url = pattern.path.removesuffix(query).removesuffix("/".join(segments[first:]))
        url = url.removesuffix("/") if first else url
        if url.startswith(("s3a://", "gcs://", "gs://", "memory://")):
            url = pattern.filesystem.unstrip_protocol(_stripped(replace(pattern, path=url)))
        return replace(
            pattern, path=url + query, shown=redact(pattern.caches + url + pattern.holder)
        ), segments[first:]
    # Brackets in the name of a folder that exists are a segment of that name.
    folder, segments = os.path.expanduser(pattern.shown).rstrip("/"), []
    while folder and not os.path.isdir(folder):
        folder, name = os.path.split(folder)
        segments.insert(0, name)
    return Location.of(folder), segments
