"""A drawn table gives the same features and labels by every road."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from format_kit import assert_reads, labels, read

from streampca import open_source

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = 23
SPARK = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


def spark_vector(row, is_sparse):
    if not is_sparse:
        return {"type": 1, "values": row.tolist()}
    (indices,) = row.nonzero()
    return {"type": 0, "size": len(row), "indices": indices, "values": row[indices]}


def tensors(rows):
    kind = pa.fixed_shape_tensor(pa.float64(), (2, 3))
    return pa.ExtensionArray.from_storage(kind, pa.array(rows, kind.storage_type))


STORAGES = {
    "list": lambda rows: pa.array(rows, pa.list_(pa.float32())),
    "large list": lambda rows: pa.array(rows, pa.large_list(pa.float64())),
    "fixed list": lambda rows: pa.array(rows, pa.list_(pa.float64(), 6)),
    "nested": lambda rows: pa.array([r if r is None else r.reshape(2, 3).tolist() for r in rows]),
    "tensor": tensors,
    "spark": lambda rows: pa.array(
        [r if r is None else spark_vector(r, at % 3) for at, r in enumerate(rows)], SPARK
    ),
}


def saved(table, random):
    options = {
        "row_group_size": int(random.integers(3, 30)),
        "compression": str(random.choice(["none", "snappy", "zstd"])),
        "data_page_version": str(random.choice(["1.0", "2.0"])),
        "use_dictionary": bool(random.integers(2)),
        "write_statistics": bool(random.integers(2)),
    }
    pq.write_table(table, "x.parquet", **options)
    return "x.parquet"


def in_dask(frame):
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_pandas(frame, npartitions=3, sort=False)


def roads(table, path):
    yield "parquet", path
    yield "arrow", pa.concat_tables([table.slice(0, 9), table.slice(9)])
    yield "batch", table.combine_chunks().to_batches()[0]
    yield "dataset", ds.dataset(path)
    yield "filtered dataset", ds.dataset(path).filter(ds.scalar(True))
    yield "dataset in memory", ds.dataset(table)
    yield "pandas", table.to_pandas()
    yield "pandas on arrow", pd.read_parquet(path, dtype_backend="pyarrow")
    yield "nullable pandas", pd.read_parquet(path, dtype_backend="numpy_nullable")
    yield "dask", in_dask(table.to_pandas())
    if table.schema.pandas_metadata is None:  # polars knows nothing of an index.
        yield "polars", pl.from_arrow(table)
        yield "lazy polars", pl.scan_parquet(path)


def assert_same(road, data, matrix, names, expected_labels):
    source = open_source(data)
    np.testing.assert_array_equal(read(source), matrix, road)
    np.testing.assert_array_equal(read(source, range(5, 17), range(1, 3)), matrix[5:17, 1:3], road)
    found = source.features.names
    assert (found if found is None else found.tolist()) == names, road
    np.testing.assert_equal(labels(source), expected_labels, road)
    assert set(expected_labels) <= set(source.first.set_aside), road


@pytest.mark.parametrize("seed", range(8))
def test_scalars(seed):
    random = np.random.default_rng(seed)
    columns = {}
    for at, kind in enumerate(random.choice(["f4", "f8", "i1", "i8", "u2", "?"], 5)):
        nulls = random.random(ROWS) < random.choice([0, 0.3])
        columns[f"é{at}"] = pa.array(random.integers(0, 3, ROWS).astype(kind), mask=nulls)
    others = {
        "id": pa.array(range(ROWS), mask=np.arange(ROWS) == random.choice([-1, 20])),
        "User_ID": pa.array(random.integers(0, 9, ROWS)),
        "word": pa.array(random.choice(["a", "b"], ROWS).tolist()),
        "when": pa.array(np.arange(ROWS).astype("M8[s]").astype("M8[us]")),
    }
    everything = columns | others | {"tags": pa.array([["a"]] * ROWS)}
    table = pa.table({str(name): everything[name] for name in random.permutation(list(everything))})
    if seed % 2:
        frame = table.to_pandas().set_axis(pd.Index(3 * np.arange(ROWS) ** 2, name="row"))
        table, others = pa.Table.from_pandas(frame), others | {"row": pa.array(frame.index)}
    names = [name for name in table.column_names if name in columns]
    matrix = np.array([columns[name].to_pylist() for name in names], float).T
    expected = {name: one.to_numpy(zero_copy_only=False).tolist() for name, one in others.items()}
    for road, data in roads(table, saved(table, random)):
        assert_same(road, data, matrix, names, expected)


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("storage", STORAGES)
def test_vectors(storage, gaps):
    random = np.random.default_rng(len(storage))
    matrix = random.integers(0, 3, (ROWS, 6)).astype(float)
    if gaps:
        matrix[[0, 11]] = np.nan
    rows = [None if np.isnan(row[0]) else row for row in matrix]
    others = {"id": list(range(ROWS)), "label": random.random(ROWS).tolist()}
    table = pa.table(others | {"features": STORAGES[storage](rows)})
    for road, data in roads(table, saved(table, random)):
        assert_same(road, data, matrix, None, others)


def test_a_tensor_with_permuted_axes():
    values = np.arange(48.0).reshape(2, 2, 3, 4).transpose(0, 3, 2, 1)
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(values)
    assert_reads(pa.table({"v": column}), values)


@pytest.mark.parametrize("form", ["fixed", "table"])
@pytest.mark.parametrize("seed", range(4))
def test_stores(form, seed):
    random = np.random.default_rng(seed)
    names = random.permutation(["é", "温度", "c", "d e", "f"]).tolist()
    kinds = random.choice(["f4", "f8", "i1", "i8", "?"], 5)
    frame = pd.DataFrame(random.integers(0, 3, (ROWS, 5)), columns=names)
    frame = frame.astype(dict(zip(names, kinds, strict=True))).assign(id=range(ROWS), word="a")
    frame.to_hdf("x.h5", key="frame", format=form, complevel=seed)
    source = open_source("x.h5")
    assert_reads(source, pd.read_hdf("x.h5")[names])
    assert source.features.names.tolist() == names
    assert labels(source)["id"] == list(range(ROWS))
    assert {"id", "word"} <= set(source.first.set_aside)
