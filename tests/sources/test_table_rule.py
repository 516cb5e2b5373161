"""Which columns of a table are its features."""

import gc
import os
import subprocess
import sys
import tempfile

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from format_kit import assert_fits, assert_reads, counts, labels, table

from streampca import StreamingPCA, open_source
from streampca.errors import InputError
from streampca.sources.input import Habit, Reading
from streampca.sources.opening import as_source

pytestmark = pytest.mark.filterwarnings("ignore")
X = counts()
IDS = list(range(100, 140))


def as_file(frame):
    frame.to_parquet("x.parquet")
    return "x.parquet"


@pytest.fixture(
    params=[pd.DataFrame, pa.Table.from_pandas, as_file], ids=["frame", "arrow", "file"]
)
def road(request):
    return request.param


def test_vectors_beside_many_scalars_are_ambiguous(road):
    data = road(table(X).assign(geo=list(X[:, :2])))
    with pytest.raises(InputError, match=r"lists in geo, or its 12 numeric columns \(c0"):
        open_source(data)
    assert_reads(open_source(data, key="geo"), X[:, :2])
    assert_reads(open_source(data, id_columns="geo"), X)
    for earlier, values in [(table(X), X), (X, X), (X[:, :2], X[:, :2])]:
        pca = StreamingPCA(2).fit(earlier)
        np.testing.assert_allclose(pca.transform(data), pca.transform(values), atol=1e-4)


def test_a_given_key_holds_for_later_tables(road):
    pca = StreamingPCA(2).fit(open_source(road(pd.DataFrame({"title": list(X)})), key="title"))
    with pytest.raises(InputError, match="title"):
        pca.transform(road(pd.DataFrame({"body": list(X)})))


def test_every_other_column_has_a_reason(road):
    others = {"id": IDS, "zip": "02139", "word": "a", "blank": None, "kind": pd.Categorical(IDS)}
    months = pd.period_range("2020-01", periods=len(X), freq="M")
    source = open_source(road(table(X).assign(**others, month=months)))
    assert_reads(source, X)
    assert source.first.set_aside == {
        "id": "an identifier",
        "zip": "numbers stored as text",
        "word": "text",
        "blank": "no values",
        "kind": "categories",
        "month": "dates or times",
    }
    assert labels(source)["month"] == months.astype(str).tolist()


def test_periods_are_labels_in_a_process_without_pandas_types():
    as_file(table(X).assign(month=pd.period_range("2020-01", periods=len(X), freq="M")))
    code = "import streampca; print(streampca.open_source('x.parquet').shape)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "(40, 12)"


def test_named_columns_are_features_whatever_they_look_like(road):
    data = road(table(X).assign(id=IDS, text="1.5", price_id=0.5))
    named = as_source(data, Reading(named_features=frozenset({"id", "text"})))
    assert_reads(named, np.c_[X, IDS, [1.5] * 40, [0.5] * 40])
    assert_reads(data, np.c_[X, [0.5] * 40])
    nameless = as_source(road(table(X).assign(id=IDS)), Reading(habit=Habit(width=13)))
    assert_reads(nameless, np.c_[X, IDS])


def test_scores_carry_whole_numbers_that_the_model_does_not_use(road):
    data = road(table(X).assign(id=IDS, label=7, flag=True))
    StreamingPCA(2, columns=["c0", "c1"]).fit(data).transform_to(data, "z.parquet")
    scores = pd.read_parquet("z.parquet").drop(columns=["PC1", "PC2"])
    assert scores.to_dict("list") == {"id": IDS, "label": [7] * 40, "flag": [True] * 40}


def test_an_evenly_spaced_index_is_a_label(road):
    assert labels(road(table(X).set_axis(pd.RangeIndex(100, 140, name="n")))) == {"n": IDS}


def test_numbered_columns_are_matched_by_their_numbers():
    frame = pd.DataFrame(X)
    pca = StreamingPCA(2).fit(frame)
    np.testing.assert_allclose(pca.transform(frame.iloc[:, ::-1]), pca.transform(X), atol=1e-4)
    pca = StreamingPCA(2).fit(table(X))
    np.testing.assert_allclose(pca.transform(frame), pca.transform(X), atol=1e-4)
    with pytest.raises(InputError, match="sort_index"):
        StreamingPCA(2).fit(X).transform(frame.iloc[:, ::-1])


def test_table_stores_are_stacked_by_name():
    table(X[:20]).to_hdf("a.h5", key="frame", format="table")
    table(X[20:]).iloc[:, ::-1].to_hdf("b.h5", key="frame", format="table")
    assert_fits(open_source("?.h5"), X)
    pca = StreamingPCA(2).fit(X)
    np.testing.assert_allclose(pca.transform("a.h5"), pca.transform(X[:20]), atol=1e-4)


def test_a_folder_through_dask_and_arrow():
    frame = table(X).assign(id=IDS, part=np.arange(40) // 10)
    frame.to_parquet("data", partition_cols=["part"])
    assert_fits(dd.read_parquet("data")[["c0", "c1", "c2"]], X[:, :3])
    for data in (dd.read_parquet("data"), ds.dataset("data", partitioning="hive")):
        assert_fits(data, X)
        assert labels(data) == frame[["id", "part"]].to_dict("list")


def test_vectors_that_dask_made_text_are_refused():
    frame = dd.from_pandas(pd.DataFrame({"label": IDS, "v": X.tolist()}), npartitions=2)
    with pytest.raises(InputError, match="vectors written as text"):
        open_source(frame)


def test_the_copy_of_a_lazy_frame_goes_with_its_source(monkeypatch):
    os.mkdir("scratch")
    monkeypatch.setattr(tempfile, "tempdir", os.path.abspath("scratch"))
    source = open_source(pl.from_numpy(X).lazy())
    gc.collect()
    assert_reads(source, X)
    del source
    gc.collect()
    assert os.listdir("scratch") == []


@pytest.mark.parametrize("vectors", [list(X), X.tolist(), X.astype(int).tolist()])
def test_a_store_with_pickled_vectors_does_not_give_its_labels_instead(vectors):
    frame = pd.DataFrame({"label": IDS, "word": ["a", np.nan] * 20})
    frame.assign(tags=[["a"]] * 40).to_hdf("words.h5", key="frame")
    assert_reads("words.h5", IDS)
    frame.assign(v=vectors).to_hdf("x.h5", key="frame")
    with pytest.raises(InputError, match="pickle"):
        open_source("x.h5")
    assert_reads(open_source("x.h5", id_columns="v"), IDS)
