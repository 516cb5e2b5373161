"""Parquet, pandas stores and frames."""

import os
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from format_kit import assert_fits, assert_reads, counts, labels, table
from support import assert_exact

from streampca import StreamingPCA, open_source
from streampca.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore")
X = counts()
DAYS = pd.date_range("2020-01-01", periods=len(X), unit="s", name="day")


def mixed():
    """Columns of several types, which a store regroups."""
    frame = table(X).astype({"c1": "i8", "c4": "f8", "c7": "u1", "c9": "i8"}).set_index(DAYS)
    frame.insert(2, "name", [f"é{at}" for at in range(len(X))])
    return frame.assign(seen=DAYS)


def stored(frame, form):
    if form == "parquet":
        frame.to_parquet("x.parquet", row_group_size=9)
        return "x.parquet"
    if form in ("frame", "dask"):
        return frame if form == "frame" else dd.from_pandas(frame, npartitions=3)
    options = {"format": "table", "data_columns": True} if form == "columns" else {"format": form}
    frame.to_hdf("x.h5", key="a/frame", complevel=int(form != "fixed"), **options)
    return "x.h5"


@pytest.mark.parametrize("form", ["parquet", "frame", "dask", "fixed", "table", "columns"])
def test_numeric_columns_are_features_in_their_own_order(form):
    data = stored(mixed(), form)
    assert_reads(data, X)
    assert DAYS.tolist() in labels(data).values()
    source = open_source(data, id_columns="c1")
    assert labels(source)["c1"] == X[:, 1].tolist()
    pca = StreamingPCA(3).fit(source, sample_weight="c11")
    assert_exact(pca, np.delete(X, [1, 11], 1), sample_weight=X[:, 11].astype(float))
    assert pca.transform(data).shape == (len(X), 3)


@pytest.mark.parametrize("form", ["fixed", "table"])
def test_stores_with_several_levels_of_names(form):
    frame = table(X).astype({"c1": "i8", "c4": "f8"})
    columns = pd.MultiIndex.from_product([["nose", "tail", "paw"], list("xyzt")])
    assert_reads(stored(frame.set_axis(columns, axis=1), form), X)
    index = pd.MultiIndex.from_arrays([list("ab" * 20), DAYS], names=["group", "day"])
    path = stored(frame.set_axis(index), form)
    assert_reads(path, X)
    assert labels(path) == {"group": list("ab" * 20), "day": DAYS.tolist()}


@pytest.mark.parametrize("form", ["fixed", "table", "frame"])
def test_numbered_and_boolean_columns(form):
    frame = pd.DataFrame(X).astype({3: bool, 5: "i2"})
    assert_reads(stored(frame, form), frame)


def test_frames_with_repeated_names_and_lists_of_words():
    frame = table(X).rename(columns={"c1": "c0"}).assign(tags=[["a", "b"]] * len(X))
    assert_reads(frame, X)


@pytest.mark.parametrize("form", ["parquet", "frame"])
def test_a_list_column_with_nulls(form):
    frame = pd.DataFrame({"id": range(len(X)), "vector": [None, *X[1:]]})
    data = stored(frame, form)
    assert_reads(data, np.vstack([np.full(12, np.nan), X[1:]]))
    assert labels(data) == {"id": list(range(len(X)))}
    data = stored(frame.assign(tokens=[[1] * (1 + at) for at in range(len(X))]), form)
    with pytest.raises(InputError, match="vector, tokens"):
        open_source(data)
    with pytest.raises(InputError, match="equal in length"):
        StreamingPCA().fit(open_source(data, key="tokens"))


def test_parquet_nulls_are_missing():
    columns = {
        "a.b": [1, None, 3],
        "a": [True, False, None],
        "decimal": [Decimal("1.5"), None, Decimal("2.5")],
        "half": pa.array(np.array([1, 2, 3], "f2"), mask=np.array([True, False, False])),
        "id": [7, 8, None],
    }
    pq.write_table(pa.table(columns), "x.parquet", write_statistics=False)
    source, nan = open_source("x.parquet", id_columns=["id"]), np.nan
    assert_reads(source, [[1, 1, 1.5, nan], [nan, 0, nan, 2], [3, nan, 2.5, 3]])
    np.testing.assert_array_equal(labels(source)["id"], [7, 8, nan])


def test_a_partitioned_folder():
    frame = table(X).assign(year=np.repeat([2020, 2021], 20), site="a b")
    frame.to_parquet("data", partition_cols=["year", "site"])
    frame.to_parquet("data/_unfinished.parquet")
    source = open_source("data", id_columns=["year"])
    assert_fits(source, X)
    assert labels(source) == frame[["year", "site"]].to_dict("list")


def test_files_may_be_empty_and_differ_in_order_and_types():
    os.mkdir("lists")
    for name, rows in {"a": [], "b": list(X)}.items():
        lists = pa.array(rows, pa.list_(pa.float32()))
        pq.write_table(pa.table({"v": lists}), f"lists/{name}.parquet")
    assert_reads("lists", X)
    table(X[:20]).assign(id=np.arange(20, dtype="i1")).to_parquet("a.parquet")
    table(X[20:].astype(int)).iloc[:, ::-1].assign(id=range(500, 520)).to_parquet("b.parquet")
    source = open_source("?.parquet", id_columns="id")
    assert_fits(source, X).transform_to(source, "scores.parquet")
    assert pd.read_parquet("scores.parquet")["id"].tolist() == [*range(20), *range(500, 520)]


def test_a_later_files_column_may_be_all_null():
    table(X).to_parquet("a.parquet")
    table(X).assign(c3=None).to_parquet("b.parquet")
    assert_reads("?.parquet", np.vstack([X, np.where(np.arange(12) == 3, np.nan, X)]))


@pytest.mark.parametrize("form", ["fixed", "table"])
@pytest.mark.parametrize("library", ["zlib", "blosc:lz4", "blosc2", "bzip2"])
def test_compressed_stores(form, library):
    table(X).to_hdf("x.h5", key="frame", format=form, complib=library, complevel=5)
    assert_reads("x.h5", X)


@pytest.mark.parametrize("blank", range(3))
@pytest.mark.parametrize("is_vector", [False, True])
def test_any_file_may_have_a_column_of_nulls(blank, is_vector):
    frame = pd.DataFrame({"label": 1.5, "c3": list(X)}) if is_vector else table(X)
    for at in range(3):
        part = frame.assign(note=None if at < 2 else "a", id=7.0 if at else 7, never=None)
        (part.assign(c3=None) if at == blank else part).to_parquet(f"{at}.parquet")
    gaps = np.where((np.arange(12) == 3) | is_vector, np.nan, X)
    assert_reads("?.parquet", np.vstack([gaps if at == blank else X for at in range(3)]))
