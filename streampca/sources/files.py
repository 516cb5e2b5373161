"""Finding the files that an input names, and opening them."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from streampca.errors import InputError, MissingFileError
from streampca.sources.conventions import convention_of, read_tree
from streampca.sources.conventions.plain import description_of, leaves
from streampca.sources.formats import format_of, sniffed, suggested_by
from streampca.sources.input import Input, Origin, Reading, stamp_of
from streampca.sources.listing import Listing, has_wildcards, leads_back
from streampca.sources.tables.lakes import Lakes
from streampca.storage.locations import Location, read_errors, retrying

# In a table's folder, these are notes, unfinished files and backups, whatever they hold.
_NOT_ROWS = re.compile(
    r"(?i).*(~|\.(md|txt|json|ya?ml|xml|html|log|py|sql|tmp|temp|part|partial|inprogress|bak|old))"
)
# Rows that streampca cannot read, which must not go missing from a table in silence. The last
# is a numbered file, as in 000001_0.
_OTHER_ROWS = re.compile(
    r"(?i).*\.(csv|tsv|jsonl|ndjson|orc|avro|arrow|feather)(\.\w+)?|[^.]*\d[^.]*"
)


def find_files(
    patterns: Any, reading: Reading, unless_named: Location | None = None
) -> list[Location]:
    """The files that some paths, globs and URLs name. A folder of Parquet files is its files.

    Globs and folders pass over `unless_named`.
    """
    files, named = [], []
    for pattern in patterns if isinstance(patterns, list | tuple) else [patterns]:
        location = Location.of(pattern, reading.storage_options)
        found = _each_once(_files_of(location, unless_named))
        files += found
        named += [file for file in found if file == location]
    Lakes().check_named(named)
    return files


def _files_of(location: Location, unless_named: Location | None) -> list[Location]:
    lakes = Lakes()
    if has_wildcards(location) and not retrying(location, location.exists):
        if files := list(_matching(location, lakes, unless_named)):
            return files
        raise MissingFileError(
            f"{location}: no file matches this pattern. Check the folder and name."
        )
    if location.is_remote:  # Asked once, since each answer is a round trip.
        location = replace(location, listed_as_folder=retrying(location, location.is_folder))
    if not location.is_folder() or retrying(location, partial(sniffed, location)):
        return [location]
    if files := _table_in(location, lakes, unless_named):
        return files
    if lakes.files_below(location) is not None:
        raise InputError(f"{location}: the Delta table's log has no live files in this folder.")
    raise MissingFileError(
        f"{location}: this folder is not a Zarr store and holds no Parquet files. "
        f"To read the files in it, give a pattern such as '{location / '*.h5'}'."
    )


def _matching(pattern: Location, lakes: Lakes, unless_named: Location | None) -> Iterator[Location]:
    # Such a pattern matches the files of each folder that it matches.
    takes_all = "**" in pattern.shown and pattern.shown.endswith(("/*", "**"))
    for match in lakes.listing.matches(pattern):
        if unless_named and match.identity == unless_named.identity:
            continue
        if not match.is_folder():
            if not _is_marker(match, lakes.listing) and (live := lakes.if_live(match)):
                yield live
        elif retrying(match, partial(sniffed, match)):
            yield match
        elif not takes_all:
            yield from _table_in(match, lakes, unless_named)


def _is_marker(file: Location, listing: Listing) -> bool:
    """An empty file with a data file's suffix is no marker: it is not written yet."""
    with read_errors(file):
        return not suggested_by(file.suffix) and listing.is_empty(file)


def _table_in(folder: Location, lakes: Lakes, unless_named: Location | None) -> list[Location]:
    """The files of the table that a folder holds, sorted."""
    lakes.listing.fetch_all_below(folder)
    files = []
    for file in sorted(_below(folder, lakes, ()), key=lambda one: one.path):
        if _NOT_ROWS.fullmatch(file.name) or (
            unless_named and file.identity == unless_named.identity
        ):
            continue
        if not file.is_folder() and _is_marker(file, lakes.listing):
            continue
        kind = suggested_by(file.suffix) or retrying(file, partial(sniffed, file))
        if kind and kind.comes_in_folders:
            files.append(replace(file, within=folder))
        elif kind or _OTHER_ROWS.fullmatch(file.name):
            raise InputError(
                f"{folder}: a folder is read as one table of Parquet files, and {file} is not one. "
                "Move it, or give a pattern that chooses the files, such as "
                f"'{folder / '**' / ('*' + _suffix_to_offer(folder, lakes, file))}'."
            )
    return files


def _suffix_to_offer(folder: Location, lakes: Lakes, stranger: Location) -> str:
    """That of the table's files, if it has any."""
    kinds = ((file, suggested_by(file.suffix)) for file in _below(folder, lakes, ()))
    chosen = next((file for file, kind in kinds if kind and kind.comes_in_folders), stranger)
    return os.path.splitext(chosen.name)[1]


def _below(folder: Location, lakes: Lakes, above: tuple[Location, ...]) -> Iterator[Location]:
    """The files below a folder, and the folders that are inputs themselves."""
    lakes.listing.names(folder)  # Listed first, which spares a request for each kind of log.
    if (live := lakes.files_below(folder)) is not None:
        yield from live
        return
    for child in lakes.listing.children(folder):
        if not child.is_folder():
            yield child
        elif leads_back(child, (*above, folder)):
            continue
        elif lakes.listing.may_be_store(child) and retrying(child, partial(sniffed, child)):
            yield child
        else:
            yield from _below(child, lakes, (*above, folder))


def _each_once(files: list[Location]) -> list[Location]:
    """A file that links also lead to is read once, under its own name."""
    if len(files) == 1:
        return files
    chosen: dict[str, Location] = {}
    for file in files:
        other = chosen.setdefault(file.identity, file)
        if other is not file and _links_in(file) < _links_in(other):
            chosen[file.identity] = file
    return [file for file in files if chosen[file.identity] is file]


def _links_in(file: Location) -> int:
    path = Path(file.path)
    return 0 if file.is_remote else sum(map(os.path.islink, (path, *path.parents)))


def arrays_in(location: Location) -> tuple[str, list[dict[str, Any]]]:
    """The name of a file's format, and the key, shape and type of each of its arrays."""
    return retrying(location, partial(_arrays_in, location))


def _arrays_in(location: Location) -> tuple[str, list[dict[str, Any]]]:
    kind = format_of(location)
    if not kind.open_tree:
        return kind.name, []
    with kind.open_tree(location) as root:
        arrays = [
            {"key": node.key, "shape": node.shape, "description": description_of(node)}
            for node in leaves(root)
        ]
        return f"{kind.name}, {convention_of(root).name}", arrays


def open_file(location: Location, reading: Reading) -> Input:
    return retrying(location, partial(_open_file, location, reading))


def _open_file(location: Location, reading: Reading) -> Input:
    # Stamped first, so that a change from here on cannot go unseen.
    stamp, kind = location.stamp(), format_of(location)
    flushed = False
    if kind.open_tree:
        with kind.open_tree(location) as root:
            opened, key = read_tree(root, reading)
            flushed = root.is_being_written  # Opening it has then changed its stamp.
    else:
        assert kind.open
        opened, key = kind.open(location, reading)
    companions = tuple(dict.fromkeys(opened.matrix.companions))
    if companions or flushed:
        stamp = stamp_of(location, companions)
    return replace(opened, origin=Origin(location, key, stamp, companions, reading.key is None))
