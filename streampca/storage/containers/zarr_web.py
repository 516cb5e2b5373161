"""Zarr on a plain web server, which may list no folders, ignore ranges, and fail now and then."""

import json
from contextlib import suppress
from typing import Any

from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.buffer import default_buffer_prototype
from zarr.storage import FsspecStore

from streampca.storage.locations import Location

# What servers answer when they are asked for a folder's page and give none.
_NO_PAGE = (400, 401, 403, 404, 405, 501)


class WebStore(FsspecStore):
    """Only a 404 means that a key is absent.

    fsspec takes any failure for absence when it asks for a file's size, or whether it exists.
    So each such answer is checked by asking for the file itself.
    """

    supports_listing = False

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        found = await super().get(key, prototype, byte_range)
        if byte_range is None:
            return found
        if isinstance(byte_range, RangeByteRequest):
            part, size = slice(byte_range.start, byte_range.end), byte_range.end - byte_range.start
        elif isinstance(byte_range, SuffixByteRequest):
            part, size = slice(-byte_range.suffix, None), byte_range.suffix
        else:
            part, size, found = slice(byte_range.offset, None), -1, None
        if found is None:
            found = await super().get(key, prototype)
        # A server that ignores ranges sends the whole file.
        return found if found is None or len(found) == size else found[part]

    async def exists(self, key: str) -> bool:
        if await super().exists(key):
            return True
        return await self.get(key, default_buffer_prototype()) is not None


def folder_page(folder: Location) -> list[dict[str, Any]]:
    """The entries on a folder's page, if the server has such pages."""
    try:
        return folder.filesystem.ls(f"{folder.path.rstrip('/')}/", detail=True)
    except Exception as error:
        if isinstance(error, FileNotFoundError) or getattr(error, "status", None) in _NO_PAGE:
            return []
        raise


def consolidated_keys(root: Location, version: int) -> list[str]:
    """The key of each group and array, by the store's consolidated metadata.

    Only names are taken from it, since the rest goes stale.
    """
    with suppress(FileNotFoundError):
        file = root / (".zmetadata" if version == 2 else "zarr.json")
        document = json.loads(root.filesystem.cat_file(file.path))
        if version == 2:
            return [key.rpartition("/")[0] for key in document["metadata"]]
        return list((document.get("consolidated_metadata") or {}).get("metadata", ()))
    return []
