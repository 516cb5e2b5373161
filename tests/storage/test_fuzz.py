"""Our own parsers and decoders give the right answer or a plain error, whatever the bytes."""

import io
import lzma
import pickle
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import numcodecs
import numpy as np
import pytest
from format_kit import counts, table, write_zarr
from hypothesis import given
from hypothesis import strategies as st

from streampca import StreamingPCA, StreamPCAError, open_source
from streampca.sources.conventions.literals import literal
from streampca.sources.sparse import checked_csr
from streampca.storage.containers import bounds, codecs

EDITS = st.lists(st.tuples(st.integers(-400, 400), st.integers(0, 255)), min_size=1, max_size=4)


def edited(data, edits):
    data = bytearray(data)
    for place, byte in edits:
        data[place % len(data)] = byte
    return bytes(data)


@pytest.mark.parametrize("name", bounds.COMPRESSORS)
@given(st.binary(min_size=1, max_size=50), st.sampled_from([1, 30, 9000]), EDITS)
def test_inflating_is_right_and_bounded(name, pattern, repeats, edits):
    plain = pattern * repeats
    packed = bytes(numcodecs.get_codec({"id": name}).encode(plain))
    assert bytes(bounds.inflated(name, packed, len(plain))) == plain
    with pytest.raises(ValueError, match="far larger"):
        bounds.inflated(name, packed, len(plain) - 1)
    # Each library has its own error, and the reader names the file. MemoryError is not among them.
    with suppress(ValueError, RuntimeError, OSError, zlib.error, lzma.LZMAError):
        plain = bounds.inflated(name, edited(packed, edits), 10**6)
    assert len(plain) <= 10**6


@pytest.mark.parametrize("name", ["zlib", "gzip", "zstd", "blosc", "lz4"])
@given(st.binary(min_size=32, max_size=300), st.integers(-16, 16).filter(bool))
def test_a_chunk_of_another_size_is_refused(name, plain, excess):
    packed = bytes(numcodecs.get_codec({"id": name}).encode(plain))
    with pytest.raises((ValueError, RuntimeError)):
        codecs.decoder(name)(packed, np.empty(len(plain) + excess, np.uint8))


NAMES = st.none() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(st.recursive(NAMES, lambda inner: st.lists(inner) | st.lists(inner).map(tuple)))
def test_literals_are_what_pickle_would_give(value):
    assert literal(pickle.dumps([value, value], 0)) == [value, value]


@given(st.lists(st.integers(-2, 9), max_size=12))
def test_sparse_indices_are_checked(indices):
    parts = np.ones(len(indices)), np.array(indices, int), np.array([0, len(indices)])
    if all(0 <= index < 8 for index in indices):
        expected = np.bincount(parts[1], minlength=8)
        np.testing.assert_array_equal(checked_csr(*parts, 8).toarray()[0], expected)
    else:
        with pytest.raises(ValueError, match="outside 0 to 7"):
            checked_csr(*parts, 8)


def damaged(kind, edits):
    path = victim = Path(tempfile.mkdtemp(dir="."), "x")
    if kind in ("npy", "parquet"):
        whole = io.BytesIO()
        np.save(whole, counts()) if kind == "npy" else table(counts()).to_parquet(whole)
        path.write_bytes(whole.getvalue())
    else:
        write_zarr(path, counts(), chunks=(10, 6), shards=(40, 12))
        victim = path / ("zarr.json" if kind == "zarr metadata" else "c/0/0")
    victim.write_bytes(edited(victim.read_bytes(), edits))
    return str(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["npy", "parquet", "zarr metadata", "zarr shard"])
@given(EDITS)
def test_a_damaged_file_fits_or_is_named(kind, edits):
    path = damaged(kind, edits)
    try:
        outcome = StreamingPCA(2).fit(path).n_samples_seen_ == open_source(path).shape[0]
    except StreamPCAError as error:
        outcome = path in str(error) and isinstance(error, ValueError)
    assert outcome
