"""HDF5, Zarr and .npy, in every layout that their libraries write."""

import os
import shutil
import tempfile
import zipfile
from collections import Counter
from math import prod

import h5py
import hdf5plugin
import numcodecs
import numpy as np
import pytest
import zarr
from format_kit import assert_fits, assert_reads, counts, read, write_zarr
from hypothesis import given
from hypothesis import strategies as st
from support import make_data, write_h5
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec

from streampca import InputError, StreamingPCA, open_source

pytestmark = pytest.mark.filterwarnings("ignore")

TYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
HDF5_FILTERS = [
    {},
    {"shuffle": True},
    {"fletcher32": True},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True, "fletcher32": True},
    {"compression": "lzf", "shuffle": True},
    hdf5plugin.Blosc(),
    {**hdf5plugin.Zstd(), "shuffle": True},
    hdf5plugin.LZ4(),
    hdf5plugin.Bitshuffle(),
    hdf5plugin.Bitshuffle(cname="none"),
    hdf5plugin.BZip2(),
]
ZARR_CODECS = [
    {"compressors": None},
    {},
    {"compressors": [GzipCodec(), Crc32cCodec()]},
    {"compressors": BloscCodec(), "serializer": BytesCodec(endian="big")},
    {"compressors": [Crc32cCodec(), GzipCodec()]},
    {"zarr_format": 2, "order": "F"},
    {"zarr_format": 2, "compressors": None, "filters": [numcodecs.Zlib()]},
    *(
        {"zarr_format": 2, "compressors": {"id": name}, "filters": filters}
        for name in ("zlib", "gzip", "bz2", "lzma", "lz4", "zstd", "blosc")
        for filters in (None, [numcodecs.Shuffle(1)])
    ),
]


@st.composite
def arrays(draw):
    """An array, its chunks and its sample axes."""
    shape = tuple(draw(st.lists(st.integers(1, 7), min_size=2, max_size=4)))
    dtype = draw(st.sampled_from("<>")) + draw(st.sampled_from(TYPES))
    values = np.random.default_rng(0).integers(0, 2 if "?" in dtype else 100, shape)
    chunks = tuple(draw(st.integers((size + 2) // 3, size)) for size in shape)
    axes = draw(st.permutations(range(len(shape))))[: draw(st.integers(1, len(shape) - 1))]
    return values.astype(dtype), chunks, axes


def assert_any_part_reads(data, stored, values, axes):
    moved = np.moveaxis(values, axes, range(len(axes)))
    X = moved.reshape(prod(moved.shape[: len(axes)]), -1)
    source = open_source(stored, sample_axes=axes, unwritten="fill")
    assert_reads(source, X)
    ends = (sorted(data.draw(st.sets(st.integers(0, n), min_size=2, max_size=2))) for n in X.shape)
    rows, columns = (range(*pair) for pair in ends)
    np.testing.assert_array_equal(read(source, rows, columns), X[np.ix_(rows, columns)])


@given(arrays(), st.sampled_from([None, *HDF5_FILTERS]), st.sampled_from([0, 512]), st.data())
def test_any_hdf5_dataset(array, filters, user_block, data):
    values, chunks, axes = array
    path = tempfile.mkdtemp(dir=".") + "/x.h5"
    with h5py.File(path, "w", userblock_size=user_block) as file:
        options = {} if filters is None else {"chunks": chunks, **filters}
        file.create_dataset("X", data=values, **options)
    assert_any_part_reads(data, path, values, axes)


@given(arrays(), st.sampled_from(ZARR_CODECS), st.booleans(), st.booleans(), st.data())
def test_any_zarr_array(array, codecs, sharded, in_memory, data):
    values, chunks, axes = array
    if "zarr_format" not in codecs:
        order = data.draw(st.permutations(range(values.ndim)))
        codecs = {**codecs, "filters": [TransposeCodec(order=order)] * data.draw(st.booleans())}
        codecs["shards"] = tuple(2 * size for size in chunks) if sharded else None
    store = zarr.storage.MemoryStore() if in_memory else tempfile.mkdtemp(dir=".")
    write_zarr(store, values, chunks=chunks, **codecs)
    assert_any_part_reads(data, zarr.open(store) if in_memory else store, values, axes)


@given(arrays(), st.sampled_from("CF"), st.data())
def test_any_npy_file(array, order, data):
    values, _, axes = array
    np.save("x.npy", np.asarray(values, order=order))
    assert_any_part_reads(data, "x.npy", values, axes)


@pytest.mark.parametrize(
    "filters",
    [*HDF5_FILTERS, {"scaleoffset": 2, "compression": "gzip"}, hdf5plugin.Blosc2()],
    ids=range(len(HDF5_FILTERS) + 2),
)
def test_hdf5_filters_on_chunks_of_many_tiles(filters):
    write_h5("x.h5", make_data(9000, 40, dtype="f4"), chunks=(700, 9), **filters)
    with h5py.File("x.h5") as file:
        np.testing.assert_array_equal(read("x.h5", step=8000), file["X"][...])


@pytest.mark.parametrize("dtype", ["?", "i1", ">u2", "i8", "f2", np.longdouble])
def test_every_real_type_fits(dtype):
    X = counts().astype(dtype)
    assert_fits(write_h5("x.h5", X), X)


def test_compact_and_unallocated_datasets():
    layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    layout.set_layout(h5py.h5d.COMPACT)
    with h5py.File("x.h5", "w", userblock_size=512) as file:
        file.create_dataset("compact", data=counts(), dcpl=layout)
        file.create_dataset("unallocated", (4, 3), "f4", fillvalue=7)
    assert_reads(open_source("x.h5", key="compact"), counts())
    assert_reads(open_source("x.h5", key="unallocated", unwritten="fill"), np.full((4, 3), 7))


def test_a_plain_fill_value_is_not_a_mask():
    X = np.array([[65535, 1], [2, 65535]], "u2")
    assert_reads(write_h5("x.h5", X, fillvalue=65535), X)
    assert_reads(write_zarr("x.zarr", X, fill_value=65535, zarr_format=2), X)


def test_virtual_external_and_linked_datasets():
    X = counts()
    os.mkdir("run")
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    for part in (0, 1):
        write_h5(f"run/{part}.h5", X[part::2], **hdf5plugin.Bitshuffle())
        layout[part::2] = h5py.VirtualSource(f"{part}.h5", "X", (20, 12))
    with h5py.File("run/x.h5", "w") as file:
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("external", data=X, external=[("x.bin", 8, h5py.h5f.UNLIMITED)])
        file["linked"] = h5py.ExternalLink("0.h5", "X")
        file["loop"] = h5py.SoftLink("/")
    for key, expected in {"virtual": X, "external": X, "linked": X[::2]}.items():
        assert_fits(open_source("run/x.h5", key=key), expected)


@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_a_chunk_may_skip_filters(compression):
    X = counts()
    write_h5("x.h5", X, chunks=(10, 12), shuffle=True, compression=compression, fletcher32=True)
    with h5py.File("x.h5", "r+") as file:
        file["X"].id.write_direct_chunk((10, 0), X[10:20].tobytes(), 0b111)
        file["X"].id.write_direct_chunk((20, 0), numcodecs.Shuffle(4).encode(X[20:30]), 0b110)
    assert_reads("x.h5", X)


def with_gaps(kind):
    if kind in ("gzip", "lzf", None):
        options = {"chunks": (5, 6), "fillvalue": 2, "compression": kind}
        with h5py.File("x.h5", "w") as file:
            file.create_dataset("X", (40, 12), "f4", **options)[:15] = counts(15)
        return "x.h5"
    store = zarr.storage.MemoryStore() if "memory" in kind else "x.zarr"
    shards = (10, 12) if "shards" in kind else None
    options = {"chunks": (5, 6), "fill_value": 2, "shards": shards}
    zarr.create_array(store, shape=(40, 12), dtype="f4", **options)[:15] = counts(15)
    return zarr.open(store)


@pytest.mark.parametrize("kind", ["gzip", "lzf", None, "zarr", "shards", "memory", "memory shards"])
def test_absent_chunks_are_filled_and_counted(kind):
    with pytest.raises(InputError, match="never written, in rows 15 to 39"):
        open_source(data := with_gaps(kind))
    source = open_source(data, unwritten="fill")
    assert_fits(source, np.vstack([counts(15), np.full((25, 12), 2)]))
    assert source.first.absent_chunks == 10
    assert_fits(open_source(data, unwritten="skip"), counts(15))


@pytest.mark.parametrize("by_path", [False, True])
def test_a_file_that_this_process_is_writing(by_path):
    with h5py.File("x.h5", "w") as file:
        dataset = file.create_dataset("X", data=counts(), compression="gzip")
        assert_fits("x.h5" if by_path else dataset, counts())
        dataset[...] = counts(seed=1)
        assert_fits("x.h5" if by_path else dataset, counts(seed=1))


@pytest.mark.parametrize("version", [2, 3])
def test_stale_consolidated_metadata_is_ignored(version):
    array = zarr.create_group("x.zarr", zarr_format=version).create_array("X", data=counts(10))
    zarr.consolidate_metadata("x.zarr")
    array.append(counts(30))
    assert_reads("x.zarr", np.vstack([counts(10), counts(30)]))


def test_the_last_of_a_zips_repeated_names_counts():
    with zarr.storage.ZipStore("x.zip", mode="w", compression=zipfile.ZIP_DEFLATED) as store:
        array = zarr.create_group(store).create_array("a/X", data=counts(), chunks=(9, 5))
        array[...] = counts(seed=1)
    assert_reads("x.zip", counts(seed=1))


class CountingStore(zarr.storage.WrapperStore):
    def __init__(self, store):
        super().__init__(store)
        self.reads = Counter()

    async def get(self, key, prototype, byte_range=None):
        self.reads[key] += key.startswith("c/")
        return await super().get(key, prototype, byte_range)


@pytest.mark.parametrize("chunks", [(7001, 16), (50_000, 5)])
def test_each_chunk_is_read_once(chunks):
    X = make_data(200_000, 16)
    store = CountingStore(write_zarr(zarr.storage.MemoryStore(), X, chunks=chunks))
    array = zarr.open_array(store)
    summary = StreamingPCA(3).fit(array).summary_
    assert (summary["passes"], summary["rows_read"]) == (1, len(X))
    assert list((+store.reads).values()) == [1] * array.nchunks


@pytest.mark.parametrize("name", ["my data/é ü.H5", "run[1]/x [a].ZARR", "~/x.NPY", "a%20b#c.h5"])
def test_awkward_paths_are_ordinary(name, monkeypatch):
    monkeypatch.setenv("HOME", os.path.abspath("home"))
    path = os.path.expanduser(name)
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    pca = StreamingPCA(3).fit(counts())
    pca.transform_to(counts(), name)
    assert_reads(name, pca.transform(counts()))
    shutil.move(path, path + ".moved")
    assert_reads(os.path.join(os.path.dirname(name), "*.moved"), pca.transform(counts()))
