"""Streams of batches."""

from collections.abc import Iterator
from typing import Any


def is_batches(data: Any) -> bool:
    """Whether this is a stream of batches, which can be read only once."""
    if isinstance(data, list | tuple):
        return bool(data) and all(len(getattr(batch, "shape", ())) >= 2 for batch in data)
    return isinstance(data, Iterator)
