"""Text labels that repeat, such as each row's file, which must not cost more than the results."""

import h5py
import numpy as np

from streampca.arrays import Array, split_range
from streampca.sources.labels import Label
from streampca.writers.base import LABEL_ROWS

#: Text is judged by this many values, and compressed in chunks of this many.
TEXT_ROWS = 4096
#: How HDF5 and NetCDF compress it. The lowest level is the fastest, and is enough for repeats.
GZIP_LEVEL = 1
# It is repetitive if each value comes this many times on average.
_REPEATS = 8
# Each value is padded to the longest, so this bounds the memory of a block of labels.
_WIDEST_BYTES = 256


def is_repetitive(values: Array) -> bool:
    if values.dtype != object or len(values) < TEXT_ROWS:
        return False
    return len(set(values[:TEXT_ROWS])) * _REPEATS <= TEXT_ROWS


def stored_type(label: Label, rows: int) -> np.dtype:
    """Bytes of one length, if they suit a text label. HDF5 can compress no other kind of text."""
    if rows < TEXT_ROWS or not is_repetitive(label.read(range(TEXT_ROWS))):
        return np.dtype(object)
    blocks = map(label.read, split_range(range(rows), LABEL_ROWS))
    width = max(len(text.encode()) for block in blocks for text in set(block))
    # NetCDF would take a width of 1 for letters, and not for texts.
    return np.dtype(f"S{max(2, width)}" if width <= _WIDEST_BYTES else object)


def write_fixed(array: h5py.Dataset, rows: range, values: Array) -> None:
    """As UTF-8, each distinct text encoded once. NetCDF's array has an axis for the letters."""
    numbers = {text: number for number, text in enumerate(set(values))}
    width = array.shape[1] if array.ndim > 1 else array.dtype.itemsize
    distinct = np.array([text.encode() for text in numbers], f"S{width}")
    fixed = distinct[np.fromiter(map(numbers.__getitem__, values), np.intp, len(values))]
    # Given as the file's own type, or HDF5 would make room for a final NUL in each single letter.
    shape, place = (len(rows), *array.shape[1:]), array.id.get_space()
    place.select_hyperslab((rows.start, 0)[: array.ndim], shape)
    array.id.write(h5py.h5s.create_simple(shape), place, fixed, array.id.get_type())
