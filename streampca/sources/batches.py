"""Streams of batches."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from streampca.errors import InputError
from streampca.sources.objects import opener_of


def is_batches(data: Any) -> bool:
    """Whether this is a stream of batches, and not one matrix or the names of files."""
    if isinstance(data, str | bytes | os.PathLike | Mapping):
        return False
    if isinstance(data, Iterator):
        return True
    if hasattr(data, "shape") or hasattr(data, "__array__") or opener_of(data):
        return False
    if isinstance(data, Sequence):
        are_paths = (isinstance(item, str | os.PathLike) for item in data)
        if all(are_paths):
            return False
        return _is_one_batch(data) or all(map(_may_be_batch, data))
    return isinstance(data, Iterable)


def each_batch(stream: Any) -> Iterator[Any]:
    """The data of each batch. A loader yields `[x]` or `(x, y)`, whose first item it is."""
    for number, batch in enumerate([stream] if _is_one_batch(stream) else stream):
        if isinstance(batch, Mapping) and not opener_of(batch):
            raise InputError(
                f"Batch {number:,} is a dictionary. Give the item that holds the data, as in "
                f"(batch[{next(iter(batch), 'x')!r}] for batch in batches)."
            )
        if not _leads_with_matrix(batch):
            yield batch
        elif len(batch) > 2 and len({getattr(item, "shape", None) for item in batch}) == 1:
            raise InputError(
                f"Batch {number:,} is {len(batch):,} arrays of one shape. If each is a row, give "
                "(numpy.stack(batch) for batch in batches); if the first is the data, give "
                "(batch[0] for batch in batches)."
            )
        else:
            yield batch[0]


def on_host(tensor: Any) -> Any:
    """NumPy cannot take a PyTorch tensor that has a gradient, or that is on a GPU."""
    return tensor.detach().cpu() if hasattr(tensor, "detach") and hasattr(tensor, "cpu") else tensor


def _may_be_batch(item: Any) -> bool:
    is_named = isinstance(item, str | os.PathLike | Mapping)
    return is_named or _is_matrix(item) or _leads_with_matrix(item)


def _is_matrix(item: Any) -> bool:
    return len(getattr(item, "shape", ())) >= 2


def _leads_with_matrix(batch: Any) -> bool:
    return isinstance(batch, list | tuple) and bool(batch) and _is_matrix(batch[0])


def _is_one_batch(data: Any) -> bool:
    """`(x, y)`, as a training loop gives to `partial_fit`. Two matrices are two batches."""
    return (
        _leads_with_matrix(data)
        and len(data) > 1
        and all(tuple(getattr(item, "shape", ())) == (data[0].shape[0],) for item in data[1:])
    )
