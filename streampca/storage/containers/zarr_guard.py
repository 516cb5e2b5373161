"""Reads through zarr-python that run no code from the store, and inflate no chunk without limit.

zarr-python has no setting for such a limit, so the array is opened again with its compressors
swapped for bounded ones. `_decode_single` looks private, but is the method that zarr's guide to
custom codecs says to write. The tests of inflating chunks fail if the swap ever stops working.
"""

import asyncio
import json
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import zarr
from numcodecs.abc import Codec
from zarr.abc.codec import BytesBytesCodec
from zarr.codecs import ShardingCodec

from streampca.errors import InputError
from streampca.storage.containers import bounds


def refuse_pickles(array: Any, place: object) -> None:
    metadata = array.metadata.to_dict()
    named = [metadata.get(part) for part in ("filters", "compressor", "codecs")]
    if "pickle" in json.dumps(named, default=repr).lower():
        raise InputError(
            f"{place}: its chunks are pickles, which can run code and are never opened. "
            "Write it again with another codec."
        )


class Guard:
    """An array whose compressors are bounded."""

    def __init__(self, array: Any) -> None:
        self._most = bounds.most_bytes(array.chunks, array.dtype)
        self._items = prod(array.chunks)
        metadata = array.metadata
        if metadata.zarr_format == 3:
            metadata = replace(metadata, codecs=self._chain(metadata.codecs))
        else:
            filters = [self._bounded(codec) for codec in metadata.filters or ()]
            if filters and filters[0].codec_id.startswith("vlen"):
                filters.insert(1, _Step(self._checked_texts))
            last = metadata.compressor and self._bounded(metadata.compressor)
            metadata = replace(metadata, filters=filters or None, compressor=last)
        self.array = zarr.Array(zarr.AsyncArray(metadata, array.store_path))

    def _checked_texts(self, data: Any) -> Any:
        """The decoder makes room for as many texts as the chunk's first word says."""
        bounds.check_size(int.from_bytes(bytes(data[:4]), "little"), self._items)
        return data

    def _inflater(self, name: str) -> Any:
        return lambda data: bounds.inflated(name, data, self._most)

    def _bounded(self, codec: Any) -> Any:
        # Raw LZMA cannot be decoded without the settings that its codec holds.
        known = codec.codec_id in bounds.COMPRESSORS and not getattr(codec, "filters", None)
        return _Step(self._inflater(codec.codec_id)) if known else codec

    def _chain(self, codecs: Any) -> tuple[Any, ...]:
        chain: list[Any] = []
        for codec in codecs:
            described = codec.to_dict()
            name = described["name"].removeprefix("numcodecs.")
            if isinstance(codec, ShardingCodec):
                chain.append(replace(codec, codecs=self._chain(codec.codecs)))
            elif name in bounds.COMPRESSORS and not described.get("configuration", {}).get(
                "filters"
            ):
                chain.append(_BytesStep(self._inflater(name)))
            elif name.startswith("vlen"):
                chain += [codec, _BytesStep(self._checked_texts, in_thread=False)]
            else:
                chain.append(codec)
        return tuple(chain)


class _Step(Codec):
    """A function as a version 2 codec that only decodes."""

    codec_id = "streampca"

    def __init__(self, function: Any) -> None:
        self._function = function

    def encode(self, buf: Any) -> Any:
        raise NotImplementedError

    def decode(self, buf: Any, out: Any = None) -> Any:
        return self._function(buf)


@dataclass(frozen=True)
class _BytesStep(BytesBytesCodec):
    """A function as a version 3 codec that only decodes."""

    function: Any = field(repr=False)
    in_thread: bool = True
    is_fixed_size = False

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        data = chunk_data.as_numpy_array()
        if self.in_thread:
            data = await asyncio.to_thread(self.function, data)
        else:
            data = self.function(data)
        return chunk_spec.prototype.buffer.from_bytes(data)

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError
