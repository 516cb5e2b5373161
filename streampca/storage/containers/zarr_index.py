"""Which chunks of a Zarr array are in its store: from one listing, and each shard's index."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, product
from math import prod
from typing import IO, Any

import numpy as np
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.buffer import default_buffer_prototype

# A store's connections belong to zarr's own event loop, and no public name runs a call on it.
from zarr.core.sync import sync
from zarr.storage import LocalStore

from streampca.arrays import Array
from streampca.storage.containers import bounds
from streampca.storage.containers.written import Written, chunk_grid

ABSENT = 2**64 - 1
_CHECKSUM_BYTES = 4
_LARGEST_INDEX = 2**28
# Enough requests at once to hide a round trip, and few enough for a small web server.
_AT_ONCE = 16
_NUMBER = re.compile(r"\d+")


def endian(codec: dict[str, Any]) -> Any:
    return ">" if codec.get("configuration", {}).get("endian") == "big" else "<"


def verified(data: Any) -> Any:
    from numcodecs import CRC32C

    return CRC32C(location="end").decode(data)


@dataclass(frozen=True)
class Shards:
    #: The chunks in one shard, along each axis.
    grid: tuple[int, ...]
    index_first: bool
    checked: bool

    @classmethod
    def of(cls, array: Any) -> "Shards | None":
        """None unless it has shards whose index is plain little-endian numbers."""
        if array.shards is None:
            return None
        sharding = array.metadata.to_dict()["codecs"][0]["configuration"]
        index, *rest = sharding["index_codecs"]
        names = [codec["name"] for codec in (index, *rest)]
        if endian(index) != "<" or names not in (["bytes"], ["bytes", "crc32c"]):
            return None
        grid = chunk_grid(array.shards, array.chunks)
        bounds.check_size(16 * prod(grid), _LARGEST_INDEX)
        return cls(grid, sharding["index_location"] == "start", bool(rest))

    @property
    def index_bytes(self) -> int:
        return 16 * prod(self.grid) + _CHECKSUM_BYTES * self.checked

    def index(self, file: IO[bytes]) -> Array:
        if not self.index_first:
            file.seek(max(0, file.seek(0, os.SEEK_END) - self.index_bytes))
        return self.entries(file.read(self.index_bytes))

    def entries(self, index: bytes) -> Array:
        """The offset and length of each chunk in a shard."""
        if len(index) < self.index_bytes:
            raise ValueError("a shard is shorter than its index")
        numbers = np.frombuffer(verified(index) if self.checked else index, "<u8")
        return numbers.reshape(*self.grid, 2)


def written_in(array: Any) -> Written | None:
    if not array.shape or not prod(array.shape):
        return None
    unit = array.shards or array.chunks
    places: Any = _stored_files(array, chunk_grid(array.shape, unit))
    if places and (shards := Shards.of(array)):
        unit, places = array.chunks, np.vstack(list(_in_shards(array, shards, places)))
    fill = 0 if array.fill_value is None else array.fill_value
    return Written.of(array.shape, unit, places, fill, omits_fill=True)


def _stored_files(array: Any, grid: tuple[int, ...]) -> list[tuple[int, ...]]:
    key_of = array.metadata.encode_chunk_key
    if (keys := _listing(array)) is None:
        answers = _ask_each(
            lambda place: (array.store_path / key_of(place)).exists(), product(*map(range, grid))
        )
        return [place for place, exists in answers if exists]
    depth = key_of((0,) * len(grid)).count("/") + 1
    names = ("/".join(key.rsplit("/", depth)[-depth:]) for key in keys)
    named = ((tuple(map(int, _NUMBER.findall(name))), name) for name in names)
    return [place for place, name in named if len(place) == len(grid) and key_of(place) == name]


def _listing(array: Any) -> Iterable[str] | None:
    """None where the store has no listing to give."""
    store = array.store
    if isinstance(store, LocalStore):
        # zarr's own listing passes over linked folders, and those that may not be read.
        walk = os.walk(store.root / array.path, onerror=_raise, followlinks=True)
        return (f"{top}/{name}".replace(os.sep, "/") for top, _, names in walk for name in names)

    async def keys() -> list[str]:
        return [key async for key in store.list_prefix(f"{array.path}/".lstrip("/"))]

    try:
        # A true listing holds the array's metadata at least.
        return (sync(keys()) or None) if store.supports_listing else None
    except PermissionError:
        return None


def _raise(error: OSError) -> None:
    raise error


def _in_shards(array: Any, shards: Shards, places: list[tuple[int, ...]]) -> Iterator[Array]:
    size, key_of = shards.index_bytes, array.metadata.encode_chunk_key
    part = RangeByteRequest(0, size) if shards.index_first else SuffixByteRequest(size)

    def fetch(place: tuple[int, ...]) -> Awaitable[Any]:
        return (array.store_path / key_of(place)).get(default_buffer_prototype(), part)

    for place, index in _ask_each(fetch, places):
        offsets = shards.entries(b"" if index is None else index.to_bytes())[..., 0]
        yield np.argwhere(offsets != ABSENT) + np.multiply(place, shards.grid)


def _ask_each(ask: Callable[[Any], Awaitable[Any]], places: Iterable[Any]) -> Iterator[Any]:
    """Each place with the store's answer."""

    async def together(batch: list[Any]) -> list[Any]:
        return await asyncio.gather(*map(ask, batch))

    rest = iter(places)
    while batch := list(islice(rest, _AT_ONCE)):
        yield from zip(batch, sync(together(batch)), strict=True)
